"""Emitting a program as DSL code, for one vector of samples.

All lanes run each loop in lockstep, so an iteration's index, and with it every counter word other
than the position, is a scalar. A value stays a scalar for as long as its operands are scalars,
which lets LLVM hoist a distribution's set-up out of loops.
"""

import operator
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import NamedTuple

from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dsl import (
    BOOL,
    I32,
    I64,
    U32,
    U64,
    Type,
    Value,
    Variable,
    apply_mask,
    constant,
    emit_if,
    emit_loop,
    get_current_trace,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.control import mask_active_lanes, reduce_any
from isorand._core.dsl.memory import gather_lanes
from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.engines.counter_layout import GroupWordSource, PositionWordSource
from isorand._core.engines.draw_layout import MAX_STEP_COUNT, ScopeWords, derive_step_stream
from isorand._core.engines.sampling_context import FastPathContext, SamplingContext
from isorand._core.kernels.parameters import widen_number
from isorand._core.kernels.target import KernelTarget
from isorand._core.math.casts import (
    convert_from_storage,
    convert_to_storage,
    convert_with_canonical_nan,
    get_invalid_sentinel,
)
from isorand._core.math.ufuncs import UFUNCS
from isorand._core.programs.distribution import ProgramDistribution
from isorand._core.programs.draw_tiles import DrawTile, is_any_active_in_warp, select_tiled_draws
from isorand._core.programs.draws import Draw
from isorand._core.programs.program import FUNCTION_SCOPE, Node, Opcode

FAILURE_CODE_BITS = 16


class Samples(NamedTuple):
    results: tuple[Value, ...]  # in the output's storage type; NaN, -1 or False after a failure
    failure_codes: Value | None  # U32: each lane's first failure, or 0. None if there can be none.


def encode_failure(index: Value, failure_codes: Value) -> Value:
    """Return the word that a kernel reports. The lowest one is that of the lowest `index`."""
    return index.convert_to(U64) << FAILURE_CODE_BITS | failure_codes.convert_to(U64)


def _convert_value(value: Value, type: Type) -> Value:
    if type == BOOL and value.type != BOOL:
        return value != 0
    if value.type == BOOL and type.kind == "f":
        return where(value, constant(1, type), 0)
    return value.convert_to(type)


class _Scope(NamedTuple):
    """One iteration of a loop, or the function."""

    words: ScopeWords
    step_nodes: list[int]
    iteration: Value  # a scalar U32
    # Inside a loop without a count: each lane's I32 count of iterations of the loops nested in the
    # outermost such loop. They share its limit.
    nested_iteration_count: Variable | None

    def get_step_index(self, node_index: int) -> Value:
        return self.iteration * len(self.step_nodes) + self.step_nodes.index(node_index)


class _ProgramEmitter:
    def __init__(
        self,
        distribution: ProgramDistribution,
        target: KernelTarget,
        context: SamplingContext,
        values: Sequence[Value],
    ) -> None:
        self._target = target
        # The threads of a warp then run each loop together. Scalars are equal in all of them.
        self._is_warp_converged = target.warp_size > 1 and isinstance(context, FastPathContext)
        self._tiles: dict[int, DrawTile] = {}  # by the node index of the draw
        self._program, self._failures = distribution.program, distribution.failures
        self._context, self._lane_count = context, get_current_trace().lane_count
        self._parameters: Mapping[str, Value] = dict(
            zip(distribution.parameters, values, strict=True)
        )
        self._values: dict[int, Value] = {}
        self._variables: dict[int, Variable] = {}
        self._failure_codes = Variable.from_value(constant(0, U32), self._lane_count)
        self._deferring_context: FastPathContext | None = None
        if isinstance(context, FastPathContext) and not self._program.is_expensive:
            self._deferring_context = context

    def emit_function(self, needs_canonical_nan: bool) -> Samples:
        program, words = self._program, self._context.words
        assert isinstance(words, ScopeWords)
        scope = _Scope(words, program.list_steps(FUNCTION_SCOPE), constant(0, U32), None)
        for node_index in program.list_scope(FUNCTION_SCOPE):
            self._emit_node(node_index, scope)
        results = [self._convert_result(index, needs_canonical_nan) for index in program.results]
        if not self._failures or self._deferring_context:
            return Samples(tuple(results), None)
        codes, sentinel = self._failure_codes.get_value(), get_invalid_sentinel(program.dtype)
        return Samples(tuple(where(codes == 0, x, sentinel) for x in results), codes)

    def _convert_result(self, node_index: int, needs_canonical_nan: bool) -> Value:
        dtype, node = self._program.dtype, self._program.nodes[node_index]
        value = self._values[node_index].broadcast_lanes(self._lane_count)
        if dtype.kind != "f":
            return value.convert_to(dtype.storage_type)
        if node.opcode == Opcode.DRAW and node.dtype == dtype.name:
            return value
        if value.type.kind != "f":
            return convert_to_storage(
                _convert_value(value, dtype.compute_dtype.storage_type), dtype
            )
        if value.type == dtype.storage_type and not needs_canonical_nan:
            return value
        return convert_with_canonical_nan(value, dtype)

    def _emit_node(self, node_index: int, scope: _Scope) -> None:
        node = self._program.nodes[node_index]
        if node.opcode == Opcode.LOOP:
            self._emit_loop(node_index, scope)
        elif node.opcode == Opcode.DRAW:
            self._values[node_index] = self._emit_draw(node_index, scope)
        elif node.opcode == Opcode.FINAL_STATE:
            self._values[node_index] = self._variables[node.operands[0]].get_value()
        else:
            self._values[node_index] = self._compute_value(node_index, node)

    def _compute_value(self, node_index: int, node: Node) -> Value:
        operands = [self._values[index] for index in node.operands]
        match node.opcode:
            case Opcode.ARGUMENT:
                return _convert_value(self._parameters[node.name], node.type)
            case Opcode.CONSTANT:
                return constant(node.number, node.type)
            case Opcode.UFUNC:
                return UFUNCS[node.name][operands[0].type.kind](*operands)
            case Opcode.WHERE:
                return where(*operands)
            case Opcode.LOOKUP:
                return self._look_up_element(node_index, node, operands)
        self._check_constraints(node_index)
        return _convert_value(operands[0], node.type)

    def _find_failure_codes(self, node_index: int) -> list[int]:
        return [code for code, x in enumerate(self._failures, 1) if x.node_index == node_index]

    def _record_failures(self, conditions: Mapping[int, Value]) -> Value:
        """Fail the active lanes that violate a condition, with its code. Return the valid lanes."""
        is_valid = reduce(operator.and_, conditions.values())
        if self._deferring_context:
            self._deferring_context.defer_lanes(~is_valid)
            return is_valid
        with emit_if(reduce_any(mask_active_lanes(~is_valid)), likely=False):
            for code, condition in conditions.items():
                codes = self._failure_codes.get_value()
                self._failure_codes.set_active_lanes(where(~condition & (codes == 0), code, codes))
        return is_valid

    def _evaluate_constraints(self, node_index: int) -> dict[int, Value]:
        """Return the lanes that satisfy each of the node's constraints, by failure code."""
        conditions = {}
        for code in self._find_failure_codes(node_index):
            _, _, constraint, operands = self._failures[code - 1]
            assert constraint is not None
            dtype = DTYPES_BY_NAME[self._program.nodes[node_index].dtype]
            values = [widen_number(self._values[index], kind) for index, kind in operands]
            conditions[code] = constant(True, BOOL) & constraint.predicate(dtype, *values)
        return conditions

    def _check_constraints(self, node_index: int) -> Value | None:
        """Return the lanes that satisfy the node's constraints, or None if the kernel has none."""
        conditions = self._evaluate_constraints(node_index)
        return self._record_failures(conditions) if conditions else None

    def _look_up_element(self, node_index: int, node: Node, indices: Sequence[Value]) -> Value:
        """A negative index counts from the end. An index out of range reads the first element."""
        (table,) = (x for x in self._program.arguments if x.name == node.name)
        lengths, strides = (
            [self._parameters[name].convert_to(U64) for name in table.get_axis_names(field)]
            for field in ("length", "stride")
        )
        byte_offset, is_in_range = constant(0, U64), constant(True, BOOL)
        for index, length, stride in zip(indices, lengths, strides, strict=True):
            wrapped_index = index.convert_to(U64) + where(index < 0, length, 0)
            byte_offset = byte_offset + wrapped_index * stride
            is_in_range = is_in_range & (wrapped_index < length)
        self._record_failures(dict.fromkeys(self._find_failure_codes(node_index), is_in_range))
        address = self._parameters[table.name].convert_to(U64) + where(is_in_range, byte_offset, 0)
        dtype = DTYPES_BY_NAME[table.dtype]
        element = convert_from_storage(gather_lanes(address, dtype.storage_type), dtype)
        return _convert_value(element, node.type)

    def _create_draw(self, node_index: int, scope: _Scope) -> Draw:
        node = self._program.nodes[node_index]
        is_first = node.scope == FUNCTION_SCOPE and node_index == scope.step_nodes[0]
        return Draw(
            DISTRIBUTIONS[node.name],
            DTYPES_BY_NAME[node.dtype],
            None if is_first else scope.get_step_index(node_index),
            [self._values[index] for index in node.operands],
        )

    def _emit_draw(self, node_index: int, scope: _Scope) -> Value:
        node, words = self._program.nodes[node_index], scope.words
        draw = self._create_draw(node_index, scope)
        with ExitStack() as masks:
            if (is_valid := self._check_constraints(node_index)) is not None:
                masks.enter_context(apply_mask(is_valid))
            if tile := self._tiles.get(node_index):
                result = tile.load_samples(scope.iteration)
            elif isinstance(words, PositionWordSource):
                result = draw.emit_exact_path(words)
            elif self._deferring_context:
                result, draw_mask = draw.emit_fast_path(words)
                sample_mask = self._deferring_context.fallback_mask
                sample_mask.set_value(sample_mask.get_value() | draw_mask)
            else:
                result = draw.emit_both_paths(words)
        return result != 0 if node.type == BOOL else result

    def _get_count(self, header_index: int) -> Value:
        """Return a loop's count as I32, with 0 for a negative one and after a failure."""
        count = self._values[self._program.nodes[header_index].operands[0]].convert_to(I64)
        if (is_valid := self._check_constraints(header_index)) is not None:
            count = where(is_valid, count, 0)
        if count.lane_count == self._lane_count:  # a failed draw may have returned any count
            count = where(self._failure_codes.get_value() == 0, count, 0)
        return maximum(count, 0).convert_to(I32)

    def _apply_condition(self, node_index: int, running: Variable, total_count: Value) -> Value:
        """Return the lanes that run the body of a loop without a count."""
        node = self._program.nodes[node_index]
        is_running = running.get_value() & self._values[node.operands[0]]
        if any(x.node_index > node.scope and x.node_index != node_index for x in self._failures):
            is_running = is_running & (self._failure_codes.get_value() == 0)
        is_within_limit = total_count < self._program.get_iteration_limit(node.scope)
        with apply_mask(is_running):
            self._record_failures(
                dict.fromkeys(self._find_failure_codes(node_index), is_within_limit)
            )
        running.set_value(is_running & is_within_limit)
        return running.get_value()

    def _is_any_active(self, mask: Value) -> Value:
        if self._is_warp_converged:
            return is_any_active_in_warp(self._target, mask)
        return reduce_any(mask_active_lanes(mask))

    def _fill_draw_tiles(self, header_index: int, scope: _Scope, count: Value) -> None:
        """In the first iteration of each tile, compute the tiled draws of the loop."""
        indices, row_count = select_tiled_draws(self._program)
        for index in (x for x in indices if self._program.nodes[x].scope == header_index):
            assert isinstance(scope.words, GroupWordSource)
            tile = self._tiles[index] = DrawTile(
                self._target, self._program.nodes[index], row_count
            )
            with emit_if(scope.iteration % row_count == 0):
                # `_emit_draw` records the failures, so that they stay in the program's order.
                conditions = self._evaluate_constraints(index).values()
                with apply_mask(reduce(operator.and_, conditions, constant(True, BOOL))):
                    tile.fill_rows(
                        self._create_draw(index, scope),
                        scope.words,
                        len(scope.step_nodes),
                        count - scope.iteration.convert_to(I32),
                    )

    def _emit_loop(self, node_index: int, outer: _Scope) -> None:
        program, lane_count = self._program, self._lane_count
        header_index, *next_indices = program.nodes[node_index].operands
        state_indices = program.list_scope(header_index, Opcode.STATE)
        for index in state_indices:
            initial_value = self._values[program.nodes[index].operands[0]]
            self._variables[index] = Variable.from_value(initial_value, lane_count)
        count = self._get_count(header_index) if program.nodes[header_index].operands else None
        is_masked = count is None or count.lane_count > 1
        running = Variable.from_value(mask_active_lanes(self._failure_codes.get_value() == 0))
        stream = derive_step_stream(outer.words.stream, outer.get_step_index(node_index))
        counter, nested_count = Variable.from_value(constant(0, U32)), outer.nested_iteration_count
        if count is None and nested_count is None:
            nested_count = Variable.from_value(constant(0, I32), lane_count)
        with emit_loop() as exit_loop_unless, ExitStack() as masks:
            iteration = counter.get_value()
            words = outer.words._replace(stream=stream)
            scope = _Scope(words, program.list_steps(header_index), iteration, nested_count)
            self._values[header_index] = iteration.convert_to(I64)
            self._values |= {index: self._variables[index].get_value() for index in state_indices}

            def restrict_lanes(mask: Value) -> None:
                exit_loop_unless(self._is_any_active(mask))
                masks.enter_context(apply_mask(mask))

            if count is None:
                masks.enter_context(apply_mask(running.get_value()))
            elif is_masked:
                restrict_lanes(iteration.convert_to(I32) < count)
            else:
                exit_loop_unless(iteration.convert_to(I32) < count)
            if count is not None and self._is_warp_converged:
                self._fill_draw_tiles(header_index, scope, count)
            for index in program.list_scope(header_index):
                opcode = program.nodes[index].opcode
                if opcode == Opcode.CONDITION:
                    assert nested_count is not None
                    total_count = nested_count.get_value()
                    if outer.nested_iteration_count is None:
                        total_count = total_count + iteration.convert_to(I32)
                    restrict_lanes(self._apply_condition(index, running, total_count))
                elif opcode not in (Opcode.ITERATION, Opcode.STATE):
                    self._emit_node(index, scope)
            for index, next_index in zip(state_indices, next_indices, strict=True):
                variable = self._variables[index]
                assign = variable.set_active_lanes if is_masked else variable.set_value
                assign(self._values[next_index])
            if (total := outer.nested_iteration_count) is not None:
                total.set_active_lanes(minimum(total.get_value() + 1, MAX_STEP_COUNT))
            counter.set_value(iteration + 1)


def emit_samples(
    distribution: ProgramDistribution,
    target: KernelTarget,
    context: SamplingContext,
    values: Sequence[Value],
    active_mask: Value | None = None,
    needs_canonical_nan: bool = True,
) -> Samples:
    """Emit one sample for each lane of `active_mask`. `values` are the widened parameters.

    With a `FastPathContext`, a program that is not expensive defers each lane that needs a slow
    path or fails, and returns no failure codes. All threads of a warp must then run it.
    """
    trace = get_current_trace()
    speculation = trace.speculation
    # A failed speculation would repeat every draw, and double the code.
    trace.speculation = None if distribution.program.is_expensive else speculation
    with ExitStack() as masks:
        if active_mask is not None:
            masks.enter_context(apply_mask(active_mask))
        emitter = _ProgramEmitter(distribution, target, context, values)
        samples = emitter.emit_function(needs_canonical_nan)
    trace.speculation = speculation
    return samples
