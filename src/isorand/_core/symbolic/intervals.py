"""Interval arithmetic, which decides the comparisons that earlier ones imply."""

from functools import cache, reduce
from math import gcd
from typing import Any, NamedTuple

from isorand._core.symbolic.expressions import (
    Expression,
    Operand,
    Operator,
    create_sum,
    get_terms,
    subtract_operands,
)

_MAX_EXPONENT = 126  # expressions are evaluated as signed 128-bit integers


class Interval(NamedTuple):
    """Both bounds are inclusive."""

    low: int
    high: int

    def intersect_with(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))


def _multiply_intervals(a: Interval, b: Interval) -> Interval:
    products = [x * y for x in a for y in b]
    return Interval(min(products), max(products))


def _propagate_intervals(operator: Operator, operands: list[Interval]) -> Interval:
    first, last = operands[0], operands[-1]
    match operator:
        case Operator.BINDING:
            return Interval(-(2**63), 2**63 - 1)
        case Operator.SUM:
            terms = [first, *map(_multiply_intervals, operands[1::2], operands[2::2])]
            return Interval(*map(sum, zip(*terms, strict=True)))
        case Operator.PRODUCT:
            return reduce(_multiply_intervals, operands)
        case Operator.QUOTIENT:
            quotients = [x // max(y, 1) for x in first for y in last]
            return Interval(min(quotients), max(quotients))
        case Operator.REMAINDER:
            return Interval(0, last.high - 1)
        case Operator.POWER_OF_TWO:
            return Interval(*(1 << min(max(x, 0), _MAX_EXPONENT) for x in first))
        case Operator.BIT_LENGTH:
            return Interval(*(max(x, 0).bit_length() for x in first))
        case Operator.SELECT:
            return Interval(min(operands[1].low, last.low), max(operands[1].high, last.high))


@cache
def _split_affine(value: Expression) -> tuple[Any, int, int]:
    """Return (base, scale, shift) such that `value == base * scale + shift`.

    All affine functions of one expression have the same `base`.
    """
    terms = dict(get_terms(value))
    shift = terms.pop(1, 0)
    scale = gcd(*terms.values()) * (1 if next(iter(terms.values())) > 0 else -1)
    return create_sum({x: coefficient // scale for x, coefficient in terms.items()}), scale, shift


class LowerBound(NamedTuple):
    """The condition `base >= bound`."""

    base: Expression
    bound: int

    @property
    def test(self) -> Operand:
        """An expression that is non-negative exactly if the condition holds."""
        return subtract_operands(self.base, self.bound)


@cache
def solve_inequality(value: Expression, bound: int) -> tuple[LowerBound, bool]:
    """Return a condition, and the truth value at which it is equivalent to `value >= bound`.

    Monotonic functions are inverted, so that the condition bounds a binding wherever possible.
    """
    base, scale, shift = _split_affine(value)
    bound = -((shift - bound) // scale) if scale > 0 else (bound - shift) // scale + 1
    argument, parameter = base.operands[0], base.operands[-1]
    if base.operator is Operator.QUOTIENT and isinstance(parameter, int):
        condition, polarity = solve_inequality(argument, bound * parameter)
    elif base.operator is Operator.BIT_LENGTH and 0 < bound <= _MAX_EXPONENT:
        condition, polarity = solve_inequality(argument, 1 << (bound - 1))
    elif base.operator is Operator.POWER_OF_TWO and bound > 0:
        condition, polarity = solve_inequality(argument, (bound - 1).bit_length())
    else:
        condition, polarity = LowerBound(base, bound), True
    return condition, polarity == (scale > 0)


class Assumptions:
    """The outcomes of the comparisons so far, and the intervals that follow from them."""

    def __init__(self) -> None:
        self._assumed: dict[Expression, Interval] = {}
        self._computed: dict[Expression, Interval] = {}

    def compute_interval(self, value: Operand) -> Interval:
        if isinstance(value, int):
            return Interval(value, value)
        if (interval := self._computed.get(value)) is None:
            operands = list(map(self.compute_interval, value.operands))
            interval = _propagate_intervals(value.operator, operands)
            base, scale, shift = _split_affine(value)
            if base in self._assumed:
                bounds = sorted(x * scale + shift for x in self._assumed[base])
                interval = interval.intersect_with(Interval(*bounds))
            self._computed[value] = interval
        return interval

    def evaluate_condition(self, condition: LowerBound) -> bool | None:
        """Return None if the assumptions do not decide `condition`."""
        low, high = self.compute_interval(condition.base)
        return None if low < condition.bound <= high else low >= condition.bound

    def assume_condition(self, condition: LowerBound, outcome: bool) -> None:
        (base, bound), (low, high) = condition, self.compute_interval(condition.base)
        self._assumed[base] = Interval(bound, high) if outcome else Interval(low, bound - 1)
        self._computed.clear()
