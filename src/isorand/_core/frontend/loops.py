"""The loops of a sampler. A body is traced once, or again if it promotes the state's types."""

from collections.abc import Callable, Iterator
from typing import Any

from isorand._core.frontend.builder import ProgramBuilder, get_current_builder, reject_usage
from isorand._core.frontend.side_effects import reject_side_effects
from isorand._core.frontend.values import (
    TracedValue,
    add_operand,
    convert_operand,
    promote_operands,
)
from isorand._core.programs.program import Opcode
from isorand._core.validation import format_value


def _flatten_state(state: Any, template: Any) -> list["TracedValue | float"]:
    """Return the numbers of `state`, which must have the structure of `template`."""
    if isinstance(template, dict):
        if isinstance(state, dict) and state.keys() == template.keys():
            return [x for key in template for x in _flatten_state(state[key], template[key])]
    elif isinstance(template, tuple | list):
        if isinstance(state, tuple | list) and len(state) == len(template):
            return [x for pair in zip(state, template, strict=True) for x in _flatten_state(*pair)]
    elif not isinstance(state, dict | tuple | list) and (state is None) == (template is None):
        return [] if state is None else [convert_operand(state)]
    reject_usage(
        "the body of a loop must return a state with the structure of the initial one; expected "
        f"a structure like {format_value(template)}, got {format_value(state)}"
    )


def _unflatten_state(template: Any, values: Iterator[TracedValue]) -> Any:
    if isinstance(template, dict):
        return {key: _unflatten_state(item, values) for key, item in template.items()}
    if isinstance(template, tuple | list):
        items = [_unflatten_state(item, values) for item in template]
        return getattr(type(template), "_make", type(template))(items)
    return None if template is None else next(values)


def _add_condition(builder: ProgramBuilder, condition: Any, description: str) -> int:
    operand = convert_operand(condition)
    if (dtype := promote_operands(builder, [operand])) != "bool":
        reject_usage(
            f"{description} must be a boolean; got {dtype}. Write a comparison, as in x > 0"
        )
    return add_operand(builder, operand, "bool")


def _add_state(builder: ProgramBuilder, initial_value: "TracedValue | float", dtype: str) -> int:
    return builder.add_node(Opcode.STATE, dtype, add_operand(builder, initial_value, dtype))


def _finish_loop(
    builder: ProgramBuilder, header: int, states: list[int], next_values: list[int]
) -> Iterator[TracedValue]:
    """Append the loop, whose scope must be closed, and return its final state."""
    builder.add_node(Opcode.LOOP, "bool", header, *next_values)
    nodes = [builder.add_node(Opcode.FINAL_STATE, builder.nodes[x].dtype, x) for x in states]
    return map(TracedValue, nodes)


def _trace_loop(
    builder: ProgramBuilder,
    name: str,
    count: tuple[int, ...],
    trace_iteration: Callable[[TracedValue, Any], Any],
    initial_state: Any,
) -> Any:
    initial_values = _flatten_state(initial_state, initial_state)
    dtypes = [promote_operands(builder, [value]) for value in initial_values]
    while True:
        header = builder.add_node(Opcode.ITERATION, "int64", *count, name=name)
        with builder.open_scope(header):
            states = [_add_state(builder, *x) for x in zip(initial_values, dtypes, strict=True)]
            state = _unflatten_state(initial_state, map(TracedValue, states))
            results = _flatten_state(trace_iteration(TracedValue(header), state), initial_state)
            pairs = list(zip(map(TracedValue, states), results, strict=True))
            previous_dtypes, dtypes = dtypes, [promote_operands(builder, pair) for pair in pairs]
            next_values = [add_operand(builder, *x) for x in zip(results, dtypes, strict=True)]
        if dtypes == previous_dtypes:
            final_values = _finish_loop(builder, header, states, next_values)
            return _unflatten_state(initial_state, final_values)
        builder.discard_nodes(header)


def run_loop(count: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """Inside a sampler, run ``state = body(index, state)`` for each index in ``range(count)``.

    `body` is traced, not run for each index, so all that it changes must be in its state.

    Parameters
    ----------
    count : int
        The number of iterations, which may differ between samples.
    body : callable
        ``body(index, state)`` returns the next state, with the same structure.
    state : number, None, or nested tuples, lists and dicts of those
        The initial state.

    Returns
    -------
    number, None, tuple, list or dict
        The final state.

    Raises
    ------
    TypeError
        If `count` is not an integer, or `body` changes an outer variable or the structure of the
        state.

    See Also
    --------
    run_while_loop, sample_until_accepted

    Examples
    --------
    >>> @isorand.define_sampler
    ... def simulate_walk(rng, step_count):
    ...     return isorand.run_loop(step_count, lambda index, x: x + rng.normal(), 0.0)
    >>> isorand.default_rng(42).draw_samples(simulate_walk, 100, size=3)
    array([ 8.14305344,  5.57986662, -4.80666231])
    """
    builder = get_current_builder(name := "run_loop")
    if not callable(body):
        reject_usage(
            f"body must be a function, as in run_loop(count, body, state); got {format_value(body)}"
        )
    operand = convert_operand(count)
    if isinstance(operand, float) and operand.is_integer():
        operand = int(operand)
    if (dtype := promote_operands(builder, [operand])).startswith("float"):
        reject_usage(
            f"the count of run_loop must be an integer; got {dtype}. Pass an int to the sampler, "
            "or convert with count.astype(np.int64)"
        )
    with reject_side_effects(name, body):
        return _trace_loop(builder, name, (add_operand(builder, operand, "int64"),), body, state)


def run_while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Inside a sampler, run ``state = body(state)`` for as long as ``condition(state)`` is true.

    A sample that needs more than the sampler's ``max_iterations`` makes the draw raise
    `RuntimeError`.

    Parameters
    ----------
    condition : callable
        ``condition(state)`` returns a boolean, which may differ between samples.
    body : callable
        ``body(state)`` returns the next state, with the same structure.
    state : number, None, or nested tuples, lists and dicts of those
        The initial state.

    Returns
    -------
    number, None, tuple, list or dict
        The final state.

    Raises
    ------
    TypeError
        If `condition` does not return a boolean, or a function changes an outer variable or the
        structure of the state.

    See Also
    --------
    run_loop, sample_until_accepted

    Examples
    --------
    >>> @isorand.define_sampler
    ... def simulate_exit_value(rng, limit):
    ...     return isorand.run_while_loop(lambda x: abs(x) < limit, lambda x: x + rng.normal(), 0.0)
    >>> isorand.default_rng(42).draw_samples(simulate_exit_value, 5.0, size=3)
    array([ 5.02248758,  5.65555842, -6.70415798])
    """
    builder = get_current_builder(name := "run_while_loop")

    def trace_iteration(_: TracedValue, current_state: Any) -> Any:
        mask = _add_condition(builder, condition(current_state), "the result of condition")
        builder.add_node(Opcode.CONDITION, "bool", mask)
        return body(current_state)

    with reject_side_effects(name, condition, body):
        return _trace_loop(builder, name, (), trace_iteration, state)


def sample_until_accepted(attempt: Callable[[], tuple[Any, Any]]) -> Any:
    """Inside a sampler, repeat an attempt until it is accepted: rejection sampling.

    A sample that needs more attempts than the sampler's ``max_iterations`` makes the draw raise
    `RuntimeError`.

    Parameters
    ----------
    attempt : callable
        ``attempt()`` returns ``(value, is_accepted)``. The value is a number, or nested tuples,
        lists and dicts of numbers.

    Returns
    -------
    number, tuple, list or dict
        The first accepted value.

    Raises
    ------
    TypeError
        If `attempt` does not return a value and a boolean, or changes an outer variable.

    Examples
    --------
    >>> @isorand.define_sampler
    ... def sample_disk_point(rng):
    ...     def attempt_point():
    ...         x, y = rng.uniform(-1, 1), rng.uniform(-1, 1)
    ...         return (x, y), x * x + y * y < 1
    ...     return isorand.sample_until_accepted(attempt_point)
    >>> isorand.default_rng(42).draw_samples(sample_disk_point, size=2)
    array([[-0.12940571, -0.80421317],
           [ 0.15442652, -0.50284563]])
    """
    builder = get_current_builder(name := "sample_until_accepted")
    header = builder.add_node(Opcode.ITERATION, "int64", name=name)
    with builder.open_scope(header):
        is_pending = _add_state(builder, True, "bool")
        builder.add_node(Opcode.CONDITION, "bool", is_pending)
        with reject_side_effects(name, attempt):
            result = attempt()
        if not isinstance(result, tuple | list) or len(result) != 2:
            reject_usage(f"attempt must return (value, is_accepted); got {format_value(result)}")
        value, is_accepted = result
        next_values = [
            (~TracedValue(_add_condition(builder, is_accepted, "is_accepted"))).get_node()
        ]
        states = [is_pending]
        for operand in _flatten_state(value, value):
            dtype = promote_operands(builder, [operand])
            states.append(_add_state(builder, 0, dtype))
            next_values.append(add_operand(builder, operand, dtype))
    final_values = _finish_loop(builder, header, states, next_values)
    next(final_values)
    return _unflatten_state(value, final_values)
