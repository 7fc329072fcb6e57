"""The elasticity G = d log x / d log a of a Gamma(a) quantile x, at a constant CDF.

With the CDF P and the density p, G = -a (dP/da) / (x p). It is positive, and it remains accurate
where x underflows: as x tends to 0, G tends to digamma(a + 1) - log x.

float32 evaluates one fitted formula without branches. float64 has three regimes of fixed cost,
which x / (a + 2) selects: a fitted polynomial for most variates, and in the tails the derivatives
of the power series of P and of Legendre's continued fraction for 1 - P.
"""

from isorand._core.dsl import F32, F64, Value, fma, maximum, select_branch, where
from isorand._core.dsl.control import iterate_countdown
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import log_in_range

# The range of log(x / (a + 2)) that `fit_central_gamma_elasticity` in tools/fit.py covers.
_FIT_CENTER, _FIT_HALF_WIDTH = -0.5, 1.5
# These converge to float64 precision at the ends of that range.
_SERIES_TERM_COUNT, _FRACTION_TERM_COUNT = 18, 22


def compute_gamma_elasticity(shape: Value, variate: Value, log_factor: Value) -> Value:
    """Return G at x = `variate` exp(`log_factor`), for a finite `shape` >= 0.

    `log_factor` is 0, unless x is so small that only its logarithm affects G. The relative error is
    at most 3e-6 in float32, for tail probabilities above 1e-20, and 4e-15 in float64.
    """
    w = 1 / (shape + (1 if variate.type == F32 else 2))
    ratio = maximum(variate * w, 2.0 ** (1 - variate.type.exponent_bias))
    log_ratio = log_in_range(ratio) + log_factor
    ratio = where(log_factor < 0, 0, ratio)
    if variate.type == F32:
        return _evaluate_fitted_formula(w, ratio, log_ratio)
    s, t = log_ratio - _FIT_CENTER, fma(w, 4, -1)

    def evaluate_center() -> Value:
        polynomial = _evaluate_bivariate(t, s, get_coefficients("gamma_elasticity64"))
        return polynomial / fma(ratio, 1 - w, 1 - w)

    def evaluate_tail() -> Value:
        # digamma(a + 1) - log x
        weight = evaluate_polynomial(t, get_coefficients("digamma_minus_log64")) - log_ratio
        return select_branch(
            s > 0,
            lambda: _evaluate_continued_fraction(shape, variate, weight),
            lambda: _evaluate_power_series(w, ratio, weight),
        )

    return select_branch(abs(s) <= _FIT_HALF_WIDTH, evaluate_center, evaluate_tail)


def _evaluate_bivariate(outer: Value, inner: Value, coefficients: list[list[float]]) -> Value:
    """Return the sum of `coefficients[i][j] * outer^i * inner^j`."""
    return evaluate_polynomial(outer, [evaluate_polynomial(inner, row) for row in coefficients])


def _evaluate_fitted_formula(w: Value, ratio: Value, log_ratio: Value) -> Value:
    """Evaluate the formula of `fit_gamma_elasticity` in tools/fit.py."""
    # `log_ratio` belongs to the rounded `ratio`, so this quotient is accurate near 1.
    leading = where(ratio == 1, 1, log_ratio) / where(ratio == 1, 1, ratio - 1)
    v = 2 / (ratio + 2)
    s, t = fma(v, -2, 1), fma(w, 2, -1)
    p, q = (_evaluate_bivariate(s, t, x) for x in get_coefficients("gamma_elasticity32"))
    return fma(fma(leading, p, v * q), w, leading)


def _evaluate_power_series(w: Value, ratio: Value, weight: Value) -> Value:
    """Return `weight` S - dS/da, where S = 1 + x / (a + 1) (1 + x / (a + 2) (1 + ...)).

    S is accumulated as a fraction, whose factors are scaled by w = 1 / (a + 2) against overflow.
    The derivatives in the loop's state are divided by w.
    """
    base_factor = fma(w, -2, 1)  # a w

    def add_term(index: Value, *state: Value) -> tuple[Value, ...]:
        numerator, denominator, numerator_derivative, denominator_derivative = state
        factor = fma(index.convert_to(F64), w, base_factor)
        denominator_derivative = fma(factor, denominator_derivative, denominator)
        denominator = denominator * factor
        return (
            fma(ratio, numerator, denominator),
            denominator,
            fma(ratio, numerator_derivative, denominator_derivative),
            denominator_derivative,
        )

    numerator, denominator, numerator_derivative, denominator_derivative = iterate_countdown(
        _SERIES_TERM_COUNT, add_term, *map(w.make_constant, (1, 1, 0, 0))
    )
    inverse = 1 / denominator
    return fma(
        numerator * inverse,
        fma(denominator_derivative, inverse * w, weight),
        -(numerator_derivative * (inverse * w)),
    )


def _evaluate_continued_fraction(shape: Value, x: Value, weight: Value) -> Value:
    """Return (1 - a `weight` - a K'/K) / K, for K = x + 1 - a - 1 (1 - a) / (x + 3 - a - ...).

    K / x is accumulated as a fraction, and K' is dK/da.
    """
    inverse = 1 / x
    inverse_square, offset = inverse * inverse, x - shape

    def compute_partial_denominator(k: Value) -> Value:
        return (offset + fma(k, 2, -1)) * inverse

    def add_term(index: Value, *state: Value) -> tuple[Value, ...]:
        numerator, denominator, numerator_derivative, denominator_derivative = state
        k = index.convert_to(F64)
        b, c_derivative = compute_partial_denominator(k), k * inverse_square
        c = (shape - k) * c_derivative
        derivative = fma(b, numerator_derivative, c * denominator_derivative)
        derivative = fma(c_derivative, denominator, fma(numerator, -inverse, derivative))
        return fma(b, numerator, c * denominator), numerator, derivative, numerator_derivative

    last_denominator = compute_partial_denominator(x.make_constant(_FRACTION_TERM_COUNT + 1))
    numerator, denominator, numerator_derivative, denominator_derivative = iterate_countdown(
        _FRACTION_TERM_COUNT, add_term, last_denominator, *map(x.make_constant, (1, 0, 0))
    )
    log_derivative = numerator_derivative / numerator - denominator_derivative / denominator
    return fma(shape * inverse, -(weight + log_derivative), inverse) * (denominator / numerator)
