"""Ratios of modified Bessel functions, by Perron's continued fraction.

Gautschi and Slavik, Math. Comp. 32, 1978. It converges quickly for every order and argument.
"""

from isorand._core.dsl import Value, fma
from isorand._core.dsl.control import iterate_countdown

_TERM_COUNTS = {32: 22, 64: 50}


def compute_bessel_ratio(order: Value, x: Value) -> tuple[Value, Value]:
    """Return r = I(order, x) / I(order - 1, x) and 1 - r, each with full relative precision.

    `order` must be at least 1, `x` at least 0, and their sum finite.
    """
    half_x, total = x * 0.5, order + x

    def add_term(index: Value, tail: Value) -> tuple[Value, ...]:
        k = index.convert_to(x.type)
        return ((order + (k - 0.5)) * (half_x / (fma(k, 0.5, total) - tail)),)

    (tail,) = iterate_countdown(_TERM_COUNTS[x.type.bits], add_term, x.make_constant(0))
    remainder = order - tail
    return half_x / (remainder + half_x), remainder / (remainder + half_x)
