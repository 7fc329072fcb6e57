"""`SymbolicInteger`, and the enumeration of every path through a function that compares them.

A comparison returns a `bool`. If earlier comparisons do not imply its outcome, the function runs
once for each outcome, so it must be deterministic and free of side effects.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from isorand._core.symbolic.expressions import (
    Expression,
    Operand,
    Operator,
    add_operands,
    compute_quotient,
    compute_remainder,
    create_expression,
    multiply_operands,
    select_operand,
    subtract_operands,
)
from isorand._core.symbolic.intervals import Assumptions, solve_inequality

Result = TypeVar("Result")
MAX_ENUMERATED_VALUES = 64
MAX_PATH_COUNT = 10_000


class Path:
    """One run of a function. The first undecided comparisons have the given `outcomes`."""

    def __init__(self, outcomes: Sequence[bool]) -> None:
        self.assumptions, self._outcomes = Assumptions(), outcomes
        self.tests: list[Operand] = []  # of each undecided comparison; later ones are assumed true

    def read_binding(self, slot: int) -> Any:
        """Return the int64 in binding `slot`. It is typed as `Any`, to stand in for an `int`."""
        return SymbolicInteger(create_expression(Operator.BINDING, slot), self)

    def is_non_negative(self, value: Operand) -> bool:
        low, high = self.assumptions.compute_interval(value)
        if isinstance(value, int) or not low < 0 <= high:
            return low >= 0
        condition, polarity = solve_inequality(value, 0)
        outcome = self.assumptions.evaluate_condition(condition)
        if outcome is None:
            index = len(self.tests)
            outcome = index >= len(self._outcomes) or self._outcomes[index]
            self.tests.append(condition.test)
            self.assumptions.assume_condition(condition, outcome)
        return outcome == polarity

    def are_all_zero(self, values: Sequence["SymbolicInteger | int"]) -> bool:
        """Test it with two paths, where a pair of comparisons for each value would have more."""
        test: Operand = 0
        for value in map(get_operand, values):
            test = select_operand(value, select_operand(multiply_operands(value, -1), test, -1), -1)
        return self.is_non_negative(test)


def explore_paths(
    function: Callable[[Path], Result], merge_results: Callable[[Operand, Result, Result], Result]
) -> Result:
    """Run `function` on each path, and reduce the tree of results.

    `merge_results(test, a, b)` combines the result `a` for `test >= 0` with `b` for `test < 0`.
    """
    path_count = 0

    def explore_subtree(outcomes: list[bool]) -> Result:
        nonlocal path_count
        if (path_count := path_count + 1) > MAX_PATH_COUNT:
            raise RuntimeError(f"the function has more than {MAX_PATH_COUNT} paths")
        result = function(path := Path(outcomes))
        for depth in reversed(range(len(outcomes), len(path.tests))):
            sibling = [*outcomes, *[True] * (depth - len(outcomes)), False]
            result = merge_results(path.tests[depth], result, explore_subtree(sibling))
        return result

    return explore_subtree([])


def get_operand(value: "SymbolicInteger | int") -> Operand:
    return value.expression if isinstance(value, SymbolicInteger) else int(value)


def are_identical(a: int, b: int) -> bool:
    """Return `a == b`, except that symbolic integers must be equal for all values of the bindings.

    Use it where equality only enables an optimization, so that it does not multiply the paths.
    """
    return get_operand(a) == get_operand(b)


def is_symbolic(value: object) -> bool:
    return type(value) is SymbolicInteger


def _make_operator(function: Callable[[Operand, Operand], Operand], reflected: bool = False) -> Any:
    def apply_operator(self: "SymbolicInteger", other: object) -> Any:
        if not isinstance(other, SymbolicInteger | int):
            return NotImplemented
        a, b = self.expression, get_operand(other)
        return self.wrap_operand(function(b, a) if reflected else function(a, b))

    return apply_operator


def _make_comparison(is_greater: bool, is_strict: bool) -> Any:
    def compare_values(self: "SymbolicInteger", other: object) -> Any:
        if not isinstance(other, SymbolicInteger | int):
            return NotImplemented
        a, b = self.expression, get_operand(other)
        difference = subtract_operands(a, b) if is_greater else subtract_operands(b, a)
        return self.path.is_non_negative(add_operands(difference, -int(is_strict)))

    return compare_values


def _compute_power_of_two(exponent: Operand) -> Operand:
    if isinstance(exponent, int):
        return 1 << exponent
    return create_expression(Operator.POWER_OF_TWO, exponent)


def _shift_left(value: Operand, count: Operand) -> Operand:
    return multiply_operands(value, _compute_power_of_two(count))


def _shift_right(value: Operand, count: Operand) -> Operand:
    return compute_quotient(value, _compute_power_of_two(count))


def _raise_to_power(base: Operand, exponent: Operand) -> Operand:
    if base != 2:
        raise TypeError(f"the base of a symbolic exponent must be 2; got {base}")
    return _compute_power_of_two(exponent)


def _apply_mask(value: Operand, mask: Operand) -> Operand:
    if not isinstance(mask, int) or (max(mask, ~mask) + 1).bit_count() != 1:
        raise TypeError(f"the mask of a symbolic integer must be 2**k - 1 or -2**k; got {mask}")
    low_bits = compute_remainder(value, max(mask, ~mask) + 1)
    return low_bits if mask >= 0 else subtract_operands(value, low_bits)


class SymbolicInteger:
    """An integer that is known only when a plan is executed. Divisors must be positive."""

    __slots__ = ("expression", "path")

    def __init__(self, expression: Expression, path: Path) -> None:
        self.expression, self.path = expression, path

    def wrap_operand(self, operand: Operand) -> "SymbolicInteger | int":
        return operand if isinstance(operand, int) else SymbolicInteger(operand, self.path)

    __add__ = __radd__ = _make_operator(add_operands)
    __mul__ = __rmul__ = _make_operator(multiply_operands)
    __sub__ = _make_operator(subtract_operands)
    __rsub__ = _make_operator(subtract_operands, reflected=True)
    __floordiv__ = _make_operator(compute_quotient)
    __rfloordiv__ = _make_operator(compute_quotient, reflected=True)
    __mod__ = _make_operator(compute_remainder)
    __rmod__ = _make_operator(compute_remainder, reflected=True)
    __lshift__ = _make_operator(_shift_left)
    __rlshift__ = _make_operator(_shift_left, reflected=True)
    __rshift__ = _make_operator(_shift_right)
    __rrshift__ = _make_operator(_shift_right, reflected=True)
    __rpow__ = _make_operator(_raise_to_power, reflected=True)
    __and__ = __rand__ = _make_operator(_apply_mask)
    __ge__, __gt__ = _make_comparison(True, False), _make_comparison(True, True)
    __le__, __lt__ = _make_comparison(False, False), _make_comparison(False, True)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SymbolicInteger | int):
            return NotImplemented
        low, high = self.path.assumptions.compute_interval(get_operand(self - other))
        if low < 0 < high:
            return self.path.are_all_zero([self - other])
        return bool(self >= other and self <= other)

    def __hash__(self) -> int:
        # It includes the path, since a memoized function's result may depend on comparisons.
        return hash((self.expression, self.path))

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Return each possible value, on a path of its own."""
        low, high = self.path.assumptions.compute_interval(self.expression)
        if high - low >= MAX_ENUMERATED_VALUES:
            raise TypeError(
                f"a symbolic integer converts to int only if it has at most "
                f"{MAX_ENUMERATED_VALUES} possible values; got the range [{low}, {high}]"
            )
        return next((value for value in range(low, high) if self <= value), high)

    def bit_length(self) -> "SymbolicInteger":
        magnitude = get_operand(abs(self))
        return SymbolicInteger(create_expression(Operator.BIT_LENGTH, magnitude), self.path)
