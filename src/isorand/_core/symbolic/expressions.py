"""Integer expressions of a call's bindings, with Python's semantics.

Sums and products are expanded, and expressions are interned. So two polynomials are equal exactly
if they are the same object, which is how a plan recognizes a stride as a product of lengths.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from enum import IntEnum
from functools import cache
from typing import Any, TypeAlias


class Operator(IntEnum):
    """The comment on each member shows its operands."""

    BINDING = 0  # slot: the int64 in that slot
    SUM = 1  # constant, then a coefficient and a monomial for each term
    PRODUCT = 2  # factors, none of which is a sum or a product
    QUOTIENT = 3  # dividend, positive divisor
    REMAINDER = 4  # dividend, positive divisor
    POWER_OF_TWO = 5  # non-negative exponent
    BIT_LENGTH = 6  # non-negative value
    SELECT = 7  # test, the result if test >= 0, the result otherwise


Operand: TypeAlias = "Expression | int"
# The coefficient of each monomial. The monomial of the constant term is 1.
Terms: TypeAlias = "Mapping[Operand, int]"


class Expression:
    """Create instances with `create_expression`, which interns them."""

    __slots__ = ("operands", "operator", "sort_key")

    def __init__(self, operator: Operator, operands: tuple[Operand, ...]) -> None:
        self.operator, self.operands = operator, operands
        # The same in every process, so that emitted code is too.
        self.sort_key: int = hash((int(operator), *map(_get_sort_key, operands)))


def _get_sort_key(operand: Operand) -> int:
    # Doubling distinguishes -1 from -2, whose hashes are equal.
    return operand.sort_key if isinstance(operand, Expression) else 2 * operand


@cache
def create_expression(operator: Operator, *operands: Operand) -> Expression:
    return Expression(operator, operands)


def get_terms(value: Operand) -> Terms:
    if isinstance(value, int):
        return {1: value}
    if value.operator is not Operator.SUM:
        return {value: 1}
    operands: tuple[Any, ...] = value.operands
    constant, *rest = operands
    return dict(zip([1, *rest[1::2]], [constant, *rest[::2]], strict=True))


def create_sum(terms: Terms) -> Operand:
    constant = terms.get(1, 0)
    monomials = sorted((x for x in terms if terms[x] and x != 1), key=_get_sort_key)
    if not monomials:
        return constant
    if not constant and [terms[x] for x in monomials] == [1]:
        return monomials[0]
    pairs = (operand for x in monomials for operand in (terms[x], x))
    return create_expression(Operator.SUM, constant, *pairs)


def _get_factors(monomial: Operand) -> tuple[Operand, ...]:
    if isinstance(monomial, int):
        return ()
    return monomial.operands if monomial.operator is Operator.PRODUCT else (monomial,)


def _create_monomial(factors: Iterable[Operand]) -> Operand:
    ordered = sorted(factors, key=_get_sort_key)
    if len(ordered) > 1:
        return create_expression(Operator.PRODUCT, *ordered)
    return ordered[0] if ordered else 1


@cache
def add_operands(a: Operand, b: Operand) -> Operand:
    terms = Counter(get_terms(a))
    terms.update(get_terms(b))
    return create_sum(terms)


@cache
def multiply_operands(a: Operand, b: Operand) -> Operand:
    terms: Counter[Operand] = Counter()
    for x, x_coefficient in get_terms(a).items():
        for y, y_coefficient in get_terms(b).items():
            monomial = _create_monomial(_get_factors(x) + _get_factors(y))
            terms[monomial] += x_coefficient * y_coefficient
    return create_sum(terms)


def subtract_operands(a: Operand, b: Operand) -> Operand:
    return add_operands(a, multiply_operands(b, -1))


def _divide_exactly(dividend: Operand, divisor: Operand) -> "Operand | None":
    """Return the quotient if `divisor` is one term that divides each term of `dividend`."""
    divisor_terms = [term for term in get_terms(divisor).items() if term[1]]
    if len(divisor_terms) != 1:
        return 1 if dividend is divisor else None
    ((divisor_monomial, divisor_coefficient),) = divisor_terms
    terms = {}
    for monomial, coefficient in get_terms(dividend).items():
        factors = Counter(_get_factors(monomial))
        factors.subtract(_get_factors(divisor_monomial))
        if coefficient % divisor_coefficient or (coefficient and -factors):
            return None
        if coefficient:
            terms[_create_monomial(factors.elements())] = coefficient // divisor_coefficient
    return create_sum(terms)


@cache
def compute_quotient(dividend: Operand, divisor: Operand) -> Operand:
    quotient = _divide_exactly(dividend, divisor)
    return create_expression(Operator.QUOTIENT, dividend, divisor) if quotient is None else quotient


@cache
def compute_remainder(dividend: Operand, divisor: Operand) -> Operand:
    is_exact = _divide_exactly(dividend, divisor) is not None
    return 0 if is_exact else create_expression(Operator.REMAINDER, dividend, divisor)


def select_operand(test: Operand, if_non_negative: Operand, if_negative: Operand) -> Operand:
    if isinstance(test, int):
        return if_non_negative if test >= 0 else if_negative
    if if_non_negative == if_negative:
        return if_negative
    return create_expression(Operator.SELECT, test, if_non_negative, if_negative)


def list_subexpressions(
    roots: Iterable[Operand], excluded: Container[Expression] = ()
) -> list[Expression]:
    """Return each expression in `roots` and outside `excluded`, once and after its operands."""
    visited: dict[Expression, None] = {}

    def visit_operand(operand: Operand) -> None:
        if isinstance(operand, Expression) and operand not in visited and operand not in excluded:
            for child in operand.operands:
                visit_operand(child)
            visited[operand] = None

    for root in roots:
        visit_operand(root)
    return list(visited)
