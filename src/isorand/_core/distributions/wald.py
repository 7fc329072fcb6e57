"""Inverse Gaussian: Michael, Schucany and Haas, Amer. Statist. 30(2), 1976.

The two roots of the paper's quadratic are written as mean / d and mean * d, which does not cancel
for any scale / mean. The larger root is selected with probability 1 / (d + 1).
"""

from typing import NamedTuple

from isorand._core.distributions.base import FallbackSource, define_continuous, require_positive
from isorand._core.distributions.normal import sample_normal_and_uniform
from isorand._core.dsl import Value, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext

# Above this y, d = 2y to the last bit, and y^2 can overflow.
_LARGE_Y = 2.0**60


class WaldRoot(NamedTuple):
    """The quadratic of one sample, and the selected root."""

    z: Value  # a standard normal
    y: Value  # z^2 mean / (2 scale)
    d: Value
    uses_larger_root: Value


def sample_wald_root(context: SamplingContext, mean: Value, scale: Value) -> WaldRoot:
    z, u = sample_normal_and_uniform(context)
    y = z * z * (mean / scale * 0.5)
    d = y + 1 + where(y > _LARGE_Y, y, sqrt(y * (y + 2)))
    may_use_larger_root = u.lower_bound * (d + 1) < 1
    is_ambiguous = may_use_larger_root & ((u.lower_bound + u.interval_width) * (d + 1) > 1)
    uses_larger_root = context.branch_to_slow_path(
        is_ambiguous, lambda: u.sample_exact_value() * (d + 1) < 1, may_use_larger_root
    )
    return WaldRoot(z, y, d, uses_larger_root)


def sample_wald(context: SamplingContext, mean: Value, scale: Value) -> Value:
    z, y, d, uses_larger_root = sample_wald_root(context, mean, scale)
    return where(
        uses_larger_root, mean * d, where(y > _LARGE_Y, scale, mean) / where(y > _LARGE_Y, z * z, d)
    )


WALD = define_continuous(
    "wald",
    sample_wald,
    require_positive("mean"),
    require_positive("scale"),
    has_short_fast_path=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm="Michael, Schucany and Haas's transformation",
)
