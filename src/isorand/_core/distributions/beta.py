"""Beta(a, b) = X / (X + Y), for X ~ Gamma(a) and Y ~ Gamma(b).

If a shape is below 1, X and Y can underflow, so their ratio is computed in log space.
"""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_positive
from isorand._core.distributions.gamma import (
    FactoredGamma,
    compute_log_boost_ratio,
    sample_factored_gamma,
)
from isorand._core.dsl import Value, maximum, minimum, update_masked_lanes, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.exponential import exp

# Above this shape, X + Y could overflow float32.
_MAX_UNSCALED_SHAPE = 2**100


def compute_smaller_fraction(gamma_a: FactoredGamma, gamma_b: FactoredGamma) -> tuple[Value, Value]:
    """Return min(X, Y) / (X + Y), and whether X < Y."""
    a, b = gamma_a.shape, gamma_b.shape

    def apply_boost_ratio() -> tuple[Value, Value]:
        """Return X and Y, both divided by the larger of their boost factors."""
        log_ratio = compute_log_boost_ratio(gamma_a, gamma_b)
        factor = exp(-abs(log_ratio))
        return (
            gamma_a.g * where(log_ratio < 0, factor, 1),
            gamma_b.g * where(log_ratio < 0, 1, factor),
        )

    # Scale before the division: scaling after it would round a subnormal result twice.
    scale = where(maximum(a, b) > _MAX_UNSCALED_SHAPE, a.make_constant(0.25), 1)
    variates = update_masked_lanes(
        (a < 1) | (b < 1), apply_boost_ratio, (gamma_a.g, gamma_b.g), likely=False
    )
    x, y = (g * scale for g in variates)
    return minimum(x, y) / (x + y), x < y


def sample_beta(context: SamplingContext, a: Value, b: Value) -> Value:
    gamma_a, gamma_b = sample_factored_gamma(context, a), sample_factored_gamma(context, b)
    # The smaller of X / (X + Y) and Y / (X + Y) has the smaller absolute rounding error.
    smaller_fraction, is_x_smaller = compute_smaller_fraction(gamma_a, gamma_b)
    return where(is_x_smaller, smaller_fraction, 1 - smaller_fraction)


BETA = define_continuous(
    "beta",
    sample_beta,
    require_positive("a"),
    require_positive("b"),
    has_high_register_pressure=True,
    has_short_fast_path=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="a ratio of gamma variates",
)
