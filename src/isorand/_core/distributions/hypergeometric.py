"""Hypergeometric: the number of good items in a sample taken without replacement.

By symmetry, the sampler counts the rarer of the two item classes (the marked items), in the smaller
of the sample and its complement.
"""

from typing import Any

from isorand._core.distributions.base import Constraint, ParameterKind, define_discrete
from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.distributions.discrete.sampler import sample_discrete
from isorand._core.distributions.overflow import TAIL_EXPONENT, create_overflow_constraint
from isorand._core.dsl import F64, I32, I64, U32, Value, get_current_trace, maximum, minimum, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.log_pmf import (
    estimate_log_disjoint_probability,
    log_poisson_pmf,
    log_poisson_pmf_at_mean,
)

MAX_ITEM_COUNT = 10**9  # the exclusive limit on ngood and nbad, as in NumPy


def describe_hypergeometric(ngood: Value, nbad: Value, nsample: Value) -> DiscreteDistribution:
    good, bad, sample_size = (x.convert_to(I32).convert_to(F64) for x in (ngood, nbad, nsample))
    # The opaque constant keeps LLVM from hoisting this long setup out of a GPU kernel's loops,
    # where its results would occupy too many registers.
    total = maximum(
        good + bad, get_current_trace().target.prepare_min_max_constant(good.make_constant(1))
    )
    marked, n = minimum(good, bad), minimum(sample_size, good + bad - sample_size)
    p, f = marked / total, n / total
    mean, min_unmarked_unsampled = n * p, total - marked - n
    v, w, skew = p * (1 - p), f * (1 - f), (1 - 2 * p) * (1 - 2 * f)

    def compute_log_pmf(k: Value, deviation: Value) -> Value:
        """Treat the 2 x 2 contingency table as four Poisson counts, conditioned on the margins."""
        log_margins = (
            log_poisson_pmf_at_mean(marked)
            + log_poisson_pmf_at_mean(total - marked)
            - log_poisson_pmf_at_mean(total)
        )
        log_margins = log_margins + log_poisson_pmf_at_mean(n) + log_poisson_pmf_at_mean(total - n)
        result = log_poisson_pmf(k, mean, deviation) + log_poisson_pmf(
            min_unmarked_unsampled + k, min_unmarked_unsampled + mean, deviation
        )
        for margin in (marked, n):
            result = result + log_poisson_pmf(margin - k, margin - mean, -deviation)
        return result - log_margins

    def compute_pmf_ratio(k: Value) -> tuple[Value, Value]:
        numerator = (marked.convert_to(k.type) - k) * (n.convert_to(k.type) - k)
        return numerator, (k + 1) * (min_unmarked_unsampled.convert_to(k.type) + k + 1)

    return DiscreteDistribution(
        mean=mean,
        variance=v * w * total * total / maximum(total - 1, 1),
        max_count=minimum(marked, n),
        # The last two are limits as `total` grows. The expansion's error bound covers that.
        cumulant_ratios=(
            skew * total / maximum(total - 2, 1),
            1 - 6 * (v + w) + 30 * v * w,
            skew * (1 - 12 * (v + w) + 84 * v * w),
        ),
        log_pmf_at_zero=lambda: compute_log_pmf(mean.make_constant(0), -mean),
        pmf_ratio=compute_pmf_ratio,
        log_pmf=compute_log_pmf,
        estimate_log_pmf_at_zero=lambda: estimate_log_disjoint_probability(total, marked, n),
    )


def sample_hypergeometric(
    context: SamplingContext, ngood: Value, nbad: Value, nsample: Value
) -> Value:
    good, bad, sample_size = (x.convert_to(U32) for x in (ngood, nbad, nsample))

    def undo_reflection(k: Value) -> Value:
        marked = where(
            2 * sample_size > good + bad, minimum(good, bad) - k.convert_to(U32), k.convert_to(U32)
        )
        return where(good > bad, sample_size - marked, marked)

    return sample_discrete(context, describe_hypergeometric(ngood, nbad, nsample), undo_reflection)


def _add_counts(ngood: Any, nbad: Any) -> Any:
    """Return `ngood + nbad`, if both are below `MAX_ITEM_COUNT` and not negative."""
    total = ngood + nbad
    if isinstance(total, Value) and get_current_trace().target.has_simd:
        # The truncation lets LLVM add in 64 bits. It would scalarize an addition of I128 vectors.
        return total.convert_to(I64).convert_to(total.type)
    return total


def _is_overflow_negligible(max_count: float, ngood: Any, nbad: Any, nsample: Any) -> Any:
    """Bernstein's inequality, which applies since the count is a sum of independent Bernoullis."""
    inverse_total = 1 / (ngood + nbad + 2.0**-60)  # the constant only prevents a division by 0
    mean = nsample * ngood * inverse_total
    max_variance = mean * (nbad * inverse_total) * ((ngood + nbad - nsample + 1) * inverse_total)
    margin = max_count - mean
    min_square = (max_variance + margin * (1 / 3)) * (2 * TAIL_EXPONENT)
    is_bounded = (ngood <= max_count) | (nsample <= max_count)
    return is_bounded | ((margin >= 0) & (margin * margin >= min_square))


HYPERGEOMETRIC = define_discrete(
    "hypergeometric",
    sample_hypergeometric,
    dict.fromkeys(("ngood", "nbad", "nsample"), ParameterKind.INTEGER),
    *(
        Constraint((name,), "lie in [0, 10**9)", lambda _, n: (n >= 0) & (n < MAX_ITEM_COUNT))
        for name in ("ngood", "nbad")
    ),
    Constraint(
        ("ngood", "nbad", "nsample"),
        "satisfy 0 <= nsample <= ngood + nbad",
        lambda _, ngood, nbad, nsample: (nsample >= 0) & (nsample <= _add_counts(ngood, nbad)),
    ),
    create_overflow_constraint(
        ("ngood", "nbad", "nsample"), _is_overflow_negligible, safe_max_count=MAX_ITEM_COUNT
    ),
    describe_discrete=describe_hypergeometric,
    algorithm="exact inverse CDF, or Hörmann's transformed rejection",
)
