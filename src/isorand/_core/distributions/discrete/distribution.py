"""The description of a discrete distribution, and the limits that select its algorithm."""

from collections.abc import Callable
from typing import NamedTuple

from isorand._core.dsl import Value

# Below this mean, a sequential search from 0 is short and the expansion is too inaccurate.
MIN_EXPANSION_MEAN = 16
MAX_INVERSION_VARIANCE = 2**26


class DiscreteDistribution(NamedTuple):
    """A distribution on 0 to `max_count`, reflected if necessary so that its skewness is >= 0.

    All values are float64.
    """

    mean: Value
    variance: Value
    max_count: Value
    # The third, fourth and fifth cumulants, each divided by the variance.
    cumulant_ratios: tuple[Value, Value, Value]
    # () -> log P(0)
    log_pmf_at_zero: Callable[[], Value]
    # k -> the numerator and denominator of P(k + 1) / P(k), in k's type
    pmf_ratio: Callable[[Value], tuple[Value, Value]]
    # (k, k - mean) -> log P(k)
    log_pmf: Callable[[Value, Value], Value]
    # () -> log P(0) within 1e-7 for a small mean, if that is much cheaper than `log_pmf_at_zero`
    estimate_log_pmf_at_zero: Callable[[], Value] | None = None
    is_poisson: bool = False

    def has_small_mean(self) -> Value:
        return self.mean < MIN_EXPANSION_MEAN

    def has_large_variance(self) -> Value:
        return self.variance > MAX_INVERSION_VARIANCE
