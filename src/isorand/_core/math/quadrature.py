"""Gauss-Legendre quadrature with a fixed number of nodes."""

from collections.abc import Callable

from isorand._core.dsl import F64, Type, Value, fma
from isorand._core.dsl.control import iterate_countdown
from isorand._core.dsl.memory import LookupTable
from isorand._core.math.fitted import get_coefficients

# By the precision's bit width: the decay, as an exponent, at which an integrand may be truncated.
# The rule integrates a decaying exponential or half Gaussian over that range to the precision.
MAX_DECAY = {32: 18.0, 64: 38.0}


def average_over_interval(
    integrand: Callable[[Value], tuple[Value, ...]],
    component_count: int,
    length: Value,
    precision: Type,
) -> tuple[Value, ...]:
    """Return the mean on [0, `length`] of each component of `integrand`."""
    name = f"gauss_legendre{precision.bits}"
    rule = LookupTable(name, F64, get_coefficients(name))

    def add_node(index: Value, *sums: Value) -> tuple[Value, ...]:
        node, weight = (x.convert_to(length.type) for x in rule.load_row(index - 1))
        terms = zip(integrand(node * length), sums, strict=True)
        return tuple(fma(term, weight, total) for term, total in terms)

    return iterate_countdown(len(rule.rows), add_node, *[length.make_constant(0)] * component_count)
