"""Control flow for SIMD code.

All lanes execute the same instructions. The trace's execution mask (`active_mask`) selects the
lanes whose results are used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from isorand._core.dsl.trace import get_current_trace
from isorand._core.dsl.types import BOOL, U32, Type
from isorand._core.dsl.values import Operand, Value, constant, unify_operands, where

Result = TypeVar("Result", bound=Value | tuple[Value, ...])


class Variable:
    """A mutable value in a stack slot, for results that cross branches and loop iterations."""

    def __init__(self, type: Type, lane_count: int = 1) -> None:
        self.type, self.lane_count = type, lane_count
        self._stack_slot = get_current_trace().allocate_stack_slot(type.to_llvm(lane_count))

    @classmethod
    def from_value(cls, value: Value, lane_count: int = 1) -> "Variable":
        """Create a variable initialised to `value`, with at least `lane_count` lanes."""
        variable = cls(value.type, max(lane_count, value.lane_count))
        variable.set_value(value)
        return variable

    def get_value(self) -> Value:
        return Value(get_current_trace().builder.load(self._stack_slot), self.type, self.lane_count)

    def set_value(self, value: Operand) -> None:
        """Assign `value` to all lanes, regardless of the execution mask."""
        get_current_trace().builder.store(
            unify_operands(value, self.get_value())[0].ir, self._stack_slot
        )

    def set_active_lanes(self, value: Operand) -> None:
        """Assign `value` to the active lanes, and leave the other lanes unchanged."""
        active_mask = get_current_trace().active_mask
        self.set_value(
            value if active_mask is None else where(active_mask, value, self.get_value())
        )


@contextmanager
def emit_if(condition: Value, likely: bool | None = None) -> Iterator[None]:
    """Emit the `with` block under a scalar `condition`. `likely` is a branch-weight hint."""
    with get_current_trace().builder.if_then(condition.ir, likely):
        yield


def emit_if_else(
    condition: Value, emit_then: Callable[[], object], emit_else: Callable[[], object]
) -> None:
    """Emit an if/else on a scalar `condition`, tracing one callback for each branch."""
    with get_current_trace().builder.if_else(condition.ir) as (then_block, else_block):
        with then_block:
            emit_then()
        with else_block:
            emit_else()


@contextmanager
def emit_loop() -> Iterator[Callable[[Value], None]]:
    """Emit an unbounded loop whose body is the `with` block.

    Yields `exit_loop_unless(condition)`, which leaves the loop if the scalar `condition` is false.
    """
    trace = get_current_trace()
    builder = trace.builder
    header_block, exit_block = builder.append_basic_block(), builder.append_basic_block()

    def exit_loop_unless(condition: Value) -> None:
        continue_block = builder.append_basic_block()
        builder.cbranch(condition.ir, continue_block, exit_block)
        builder.position_at_end(continue_block)

    builder.branch(header_block)
    builder.position_at_end(header_block)
    trace.loop_depth += 1
    yield exit_loop_unless
    trace.loop_depth -= 1
    builder.branch(header_block)
    builder.position_at_end(exit_block)


@contextmanager
def emit_range_loop(start: Value, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Emit a loop over `range(start, stop, step)`, and yield its index."""
    counter = Variable.from_value(start)
    with emit_loop() as exit_loop_unless:
        index = counter.get_value()
        exit_loop_unless(index < stop)
        yield index
        counter.set_value(index + step)


def save_insertion_point() -> Any:
    """End the current basic block and return it, for a later `Trace.use_insertion_point`."""
    builder = get_current_trace().builder
    saved_block, next_block = builder.block, builder.append_basic_block()
    builder.branch(next_block)
    builder.position_at_end(next_block)
    return saved_block


def mask_active_lanes(mask: Value) -> Value:
    """Return `mask` with the inactive lanes cleared."""
    active_mask = get_current_trace().active_mask
    return mask if active_mask is None else mask & active_mask


def reduce_any(mask: Value) -> Value:
    """Return a scalar that is true if any lane of `mask` is set."""
    return mask if mask.lane_count == 1 else get_current_trace().target.reduce_any(mask)


@contextmanager
def apply_mask(mask: Value) -> Iterator[None]:
    """Deactivate the lanes outside `mask` for the duration of the `with` block.

    An inactive lane neither prolongs a loop nor causes a branch to be taken.
    """
    trace = get_current_trace()
    outer_mask = trace.active_mask
    trace.active_mask = mask_active_lanes(mask)
    try:
        yield
    finally:
        trace.active_mask = outer_mask


class Speculation:
    """The assumption that no lane takes an unlikely branch.

    Code that is traced under a speculation omits the unlikely branches. If `is_used` is true after
    tracing, the caller must test `has_failed` at run time and, if it is set, discard the results
    and run the unspeculated code.
    """

    def __init__(self, covers_shared: bool) -> None:
        # Branches on scalar masks are usually cheap enough not to speculate on.
        self.includes_scalar_masks = covers_shared
        self.has_failed = Variable.from_value(constant(False, BOOL))
        self.is_used = False
        # The final value of `is_used`, for code that is emitted before that value is known.
        self.is_used_variable = Variable(BOOL)

    def assume_false(self, mask: Value) -> None:
        """Set `has_failed` at run time if any active lane of `mask` is set."""
        self.has_failed.set_value(self.has_failed.get_value() | reduce_any(mask_active_lanes(mask)))


@contextmanager
def speculate_branches(includes_scalar_masks: bool) -> Iterator[Speculation]:
    """Trace the `with` block under a new `Speculation`, and yield it."""
    get_current_trace().speculation = speculation = Speculation(includes_scalar_masks)
    entry_block = save_insertion_point()
    yield speculation
    get_current_trace().speculation = None
    with get_current_trace().use_insertion_point(entry_block):
        speculation.is_used_variable.set_value(constant(speculation.is_used, BOOL))


def _speculate_mask(mask: Value, likely: bool | None) -> Value:
    """Return the constant `likely` if the current speculation covers `mask`, otherwise `mask`.

    The caller still traces both branches, so that they consume the same random words either way.
    """
    speculation = get_current_trace().speculation
    if (
        speculation is None
        or likely is None
        or (mask.lane_count == 1 and not speculation.includes_scalar_masks)
    ):
        return mask
    speculation.is_used = True
    speculation.assume_false(~mask if likely else mask)
    return constant(likely, BOOL)


def select_branch(
    mask: Value,
    compute_true: Callable[[], Result],
    compute_false: Callable[[], Result],
    likely: bool | None = None,
) -> Result:
    """Return a lazy `where`: each branch is evaluated only if an active lane selects it."""
    mask = _speculate_mask(mask, likely)
    # A single if/else is faster, unless masks have to cross it in vector registers.
    if mask.lane_count == 1 and get_current_trace().target.vector_bits not in (128, 256):
        return select_scalar_branch(mask, compute_true, compute_false)
    true_result, false_result = (
        _evaluate_if_any(mask, compute_true),
        _evaluate_if_any(~mask, compute_false),
    )
    selected = [
        where(mask, a, b)
        for a, b in zip(flatten_result(true_result), flatten_result(false_result), strict=True)
    ]
    return unflatten_result(true_result, selected)


def select_scalar_branch(
    condition: Value, compute_true: Callable[[], Result], compute_false: Callable[[], Result]
) -> Result:
    """Emit an if/else on a scalar `condition`, and return the result of the branch taken."""
    results, end_blocks = [], []

    def trace_branch(compute_result: Callable[[], Result]) -> None:
        results.append(compute_result())
        end_blocks.append(save_insertion_point())

    emit_if_else(condition, lambda: trace_branch(compute_true), lambda: trace_branch(compute_false))
    variables = []
    for values in zip(*map(flatten_result, results), strict=True):
        variables.append(Variable(values[0].type, max(value.lane_count for value in values)))
        for end_block, value in zip(end_blocks, values, strict=True):
            with get_current_trace().use_insertion_point(end_block):
                variables[-1].set_value(value)
    return unflatten_result(results[0], [variable.get_value() for variable in variables])


def update_masked_lanes(
    mask: Value, compute_update: Callable[[], Result], default: Result, likely: bool | None = None
) -> Result:
    """Return `compute_update()` in the lanes of `mask`, and `default` in the other lanes.

    Unlike `select_branch`, this costs only one test if no lane of `mask` is set.
    """
    mask, lane_count = _speculate_mask(mask, likely), get_current_trace().lane_count
    variables = [Variable.from_value(value, lane_count) for value in flatten_result(default)]
    with _emit_masked_block(mask):
        for variable, value in zip(variables, flatten_result(compute_update()), strict=True):
            variable.set_value(where(mask, value, variable.get_value()))
    return unflatten_result(default, [variable.get_value() for variable in variables])


@contextmanager
def _emit_masked_block(mask: Value) -> Iterator[None]:
    """Emit the `with` block under `mask`, skipping it if no active lane of `mask` is set."""
    if mask.lane_count == 1:
        with emit_if(mask):
            yield
    else:
        with emit_if(reduce_any(mask_active_lanes(mask))), apply_mask(mask):
            yield


def _evaluate_if_any(mask: Value, function: Callable[[], Result]) -> Result:
    """Return `function()` if an active lane of `mask` is set, otherwise zeros."""
    entry_block = save_insertion_point()
    with _emit_masked_block(mask):
        result = function()
        variables = [Variable.from_value(value) for value in flatten_result(result)]
    with get_current_trace().use_insertion_point(entry_block):
        for variable in variables:
            variable.set_value(0)
    return unflatten_result(result, [variable.get_value() for variable in variables])


def flatten_result(result: Value | tuple[Value, ...]) -> tuple[Value, ...]:
    """Return `result` as a tuple of values."""
    return result if isinstance(result, tuple) else (result,)


def unflatten_result(template: Result, values: list[Value]) -> Result:
    """Invert `flatten_result`: return `values` with the structure of `template`."""
    result: Any = tuple(values) if isinstance(template, tuple) else values[0]
    return result  # type: ignore[no-any-return]


def iterate_masked(
    step: Callable[..., tuple[tuple[Value, ...], Value]], *initial_state: Value
) -> tuple[Value, ...]:
    """Iterate `step` independently in each lane, and return the final state.

    `step(*state)` returns the next state and a mask of the lanes that need another iteration.
    """
    lane_count = get_current_trace().lane_count
    state = [Variable.from_value(value, lane_count) for value in initial_state]
    running_mask = Variable.from_value(mask_active_lanes(constant(True, BOOL)), lane_count)
    with emit_loop() as exit_loop_unless:
        with apply_mask(running_mask.get_value()):
            next_state, continue_mask = step(*(variable.get_value() for variable in state))
            for variable, value in zip(state, next_state, strict=True):
                variable.set_active_lanes(value)
        running_mask.set_value(running_mask.get_value() & continue_mask)
        exit_loop_unless(reduce_any(running_mask.get_value()))
    return tuple(variable.get_value() for variable in state)


def iterate_countdown(
    count: int, step: Callable[..., tuple[Value, ...]], *initial_state: Value
) -> tuple[Value, ...]:
    """Apply `step(index, *state)` for the U32 `index` from `count` down to 1; return the state."""
    state = [Variable.from_value(x, get_current_trace().lane_count) for x in initial_state]
    with emit_range_loop(constant(0, U32), count) as iteration:
        next_state = step(count - iteration, *(variable.get_value() for variable in state))
        for variable, value in zip(state, next_state, strict=True):
            variable.set_value(value)
    return tuple(variable.get_value() for variable in state)
