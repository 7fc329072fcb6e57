"""A compiler pass that finds where several threads may reach a generator.

It rejects a draw from a generator that all iterations of a `prange` loop share. It also marks each
loop at run time, for two reasons. A native draw then detects sharing that the pass cannot see, as
in a callee. And the exit raises the error of a failed draw, which Numba drops in a worker thread.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from numba import pndindex, prange
from numba.core import cgutils, errors, ir, types
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.rewrites import Rewrite, register_rewrite
from numba.extending import intrinsic

from isorand._core.integrations.numba.callbacks import LOOP_ERROR_SYMBOL, SHARED_IN_LOOP_MESSAGE
from isorand._core.integrations.numba.generator_type import (
    TYPE_NAME,
    WORD,
    GeneratorType,
    call_symbol,
)
from isorand._core.integrations.numba.layout import LOOP_ID_UNIT, LoopState
from isorand._core.integrations.numba.lowering import get_loop_state_pointer, raise_pending_error
from isorand._core.integrations.numba.methods import SAMPLING_METHODS


def _call_with_thread_key(context: Any, builder: Any, name: str, *arguments: Any) -> Any:
    key = builder.load(get_loop_state_pointer(context, builder, LoopState.thread_key))
    return call_symbol(builder, name, key, *arguments)


@intrinsic
def _get_loop_id(_typing_context: Any) -> Any:
    """Return the identifier of the loop that this thread is running, or 0."""

    def emit_call(context: Any, builder: Any, *_: Any) -> Any:
        return _call_with_thread_key(context, builder, "PyThread_tss_get")

    return types.int64(), emit_call


@intrinsic
def _set_loop_id(_typing_context: Any, loop_id: Any) -> Any:
    def emit_call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        _call_with_thread_key(context, builder, "PyThread_tss_set", *arguments)
        return WORD(0)

    return types.int64(types.int64), emit_call


@intrinsic
def _create_loop_id(_typing_context: Any, outer_id: Any) -> Any:
    """A nested loop is a part of the outermost one, and has its identifier."""

    def emit_call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        counter = get_loop_state_pointer(context, builder, LoopState.next_loop_id)
        new_id = builder.atomic_rmw("add", counter, WORD(2 * LOOP_ID_UNIT), "monotonic")
        return builder.select(cgutils.is_null(builder, arguments[0]), new_id, arguments[0])

    return types.int64(types.int64), emit_call


def _load_failure_mark(context: Any, builder: Any, *_: Any) -> Any:
    """Return a nonzero number that changes with each failed draw."""
    failure_count = get_loop_state_pointer(context, builder, LoopState.failure_count)
    return builder.add(builder.load_atomic(failure_count, "seq_cst", 8), WORD(1))


@intrinsic
def _get_failure_mark(_typing_context: Any) -> Any:
    return types.int64(), _load_failure_mark


@intrinsic
def _exit_loop(_typing_context: Any, entry_mark: Any, loop_id: Any, outer_id: Any) -> Any:
    """`entry_mark` is 0 on a path that bypasses the loop. The result is always 0."""

    def emit_exit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        entry_mark, loop_id, outer_id = arguments
        with builder.if_then(cgutils.is_not_null(builder, entry_mark)):
            _call_with_thread_key(context, builder, "PyThread_tss_set", outer_id)
            mark = _load_failure_mark(context, builder)
            with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", mark, entry_mark)):
                # Numba leaves an exception set if an iteration has failed on this thread.
                api = context.get_python_api(builder)
                gil_state = api.gil_ensure()
                with api.err_push():
                    has_failed = call_symbol(builder, LOOP_ERROR_SYMBOL, loop_id, outer_id)
                api.gil_release(gil_state)
                with builder.if_then(cgutils.is_not_null(builder, has_failed)):
                    raise_pending_error(context, builder)
        return WORD(0)

    return types.int64(types.int64, types.int64, types.int64), emit_exit


@intrinsic
def _share_generators(_typing_context: Any, value_type: Any) -> Any:
    def emit_call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        context.data_model_manager[value_type].as_data(builder, *arguments)
        return WORD(0)

    return types.int64(value_type), emit_call


@register_rewrite("after-inference")
class GeneratorSharingPass(Rewrite):  # type: ignore[misc]
    """Works in its constructor, because `match` and `apply` see one block and not a loop."""

    def __init__(self, state: Any) -> None:
        self._state, self._blocks = state, state.func_ir.blocks
        for block in self._blocks.values():
            self._share_stored_generators(block)
        if state.flags.auto_parallel.enabled and self._has_generators(state.typemap):
            for loop in list(self._find_parallel_loops()):
                body = (x for label in loop.body for x in self._blocks[label].body)
                if self._has_generators(x.name for y in body for x in y.list_vars()):
                    self._reject_shared_draws(loop)
                    self._mark_loop(loop)

    def _has_generators(self, names: Iterable[str]) -> bool:
        """A container's or a jitclass's type name includes those of its members."""
        return TYPE_NAME in str({self._state.typemap[name] for name in names})

    def _share_stored_generators(self, block: Any) -> None:
        """A `StructRef` stores its fields without `GeneratorModel.as_data`."""
        for store in list(block.find_insts(ir.SetAttr)):
            is_struct = isinstance(self._state.typemap[store.target.name], types.StructRef)
            if is_struct and self._has_generators([store.value.name]):
                index = next(i for i, x in enumerate(block.body) if x is store)
                result = self._create_variable(block, types.int64)
                call = self._create_call(block, _share_generators, result, store.value)
                block.body[index:index] = call

    def _is_parallel(self, loop: Any) -> bool:
        if len(loop.entries) != 1 or len(loop.exits) != 1:  # Numba runs it on one thread
            return False
        calls = self._blocks[min(loop.entries)].find_exprs("call")
        callees = (getattr(self._state.typemap[x.func.name], "typing_key", None) for x in calls)
        return any(callee is prange or callee is pndindex for callee in callees)

    def _find_parallel_loops(self) -> Iterator[Any]:
        """Yield the outermost ones, since Numba runs the others on one thread."""
        loops = [*filter(self._is_parallel, compute_cfg_from_blocks(self._blocks).loops().values())]
        return (loop for loop in loops if not any(loop.body < other.body for other in loops))

    def _reject_shared_draws(self, loop: Any) -> None:
        blocks = [self._blocks[label] for label in loop.body]
        local_names = {x.target.name for block in blocks for x in block.find_insts(ir.Assign)}
        for attribute in (x for block in blocks for x in block.find_exprs("getattr")):
            name = attribute.value.name
            is_generator = isinstance(self._state.typemap[name], GeneratorType)
            if is_generator and attribute.attr in SAMPLING_METHODS and name not in local_names:
                raise errors.TypingError(SHARED_IN_LOOP_MESSAGE, attribute.loc)

    def _create_variable(self, block: Any, variable_type: Any) -> Any:
        variable = block.scope.redefine("$isorand_loop", block.loc)
        self._state.typemap[variable.name] = variable_type
        return variable

    def _create_call(self, block: Any, function: Any, result: Any, *arguments: Any) -> list[Any]:
        context, location = self._state.typingctx, block.loc
        function_type = context.resolve_value_type(function)
        callee = self._create_variable(block, function_type)
        call = ir.Expr.call(callee, list(arguments), (), location)
        argument_types = tuple(self._state.typemap[x.name] for x in arguments)
        self._state.calltypes[call] = function_type.get_call_type(context, argument_types, {})
        reference = ir.Global(function.__name__, function, location)
        return [ir.Assign(reference, callee, location), ir.Assign(call, result, location)]

    def _mark_loop(self, loop: Any) -> None:
        labels = min(self._blocks), *loop.entries, *loop.exits
        first_block, entry_block, exit_block = map(self._blocks.get, labels)
        variables = [self._create_variable(first_block, types.int64) for _ in range(4)]
        mark, outer_id, loop_id, unused_result = variables
        entry_block.body[-1:-1] = [
            *self._create_call(entry_block, _get_failure_mark, mark),
            *self._create_call(entry_block, _get_loop_id, outer_id),
            *self._create_call(entry_block, _create_loop_id, loop_id, outer_id),
        ]
        # Numba has no hook at the start of a worker's chunk, so each iteration sets the identifier.
        for label in loop.body.intersection(self._blocks[loop.header].terminator.get_targets()):
            block = self._blocks[label]
            block.body[:0] = self._create_call(block, _set_loop_id, unused_result, loop_id)
        exit_block.body[:0] = self._create_call(
            exit_block, _exit_loop, mark, mark, loop_id, outer_id
        )
        location = first_block.loc
        first_block.body[:0] = [
            ir.Assign(ir.Const(0, location, False), x, location) for x in (mark, outer_id, loop_id)
        ]
