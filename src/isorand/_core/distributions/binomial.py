"""Binomial(n, p). For p > 1/2, sample Binomial(n, 1 - p) and subtract it from n."""

from typing import Any

from isorand._core.distributions.base import (
    Constraint,
    ParameterKind,
    define_discrete,
    require_probability,
)
from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.distributions.discrete.sampler import sample_discrete
from isorand._core.distributions.overflow import TAIL_Z_SCORE, create_overflow_constraint
from isorand._core.dsl import F64, I64, U64, Value, fma, minimum, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.log_pmf import log_poisson_pmf, log_poisson_pmf_at_mean
from isorand._core.math.logarithm import log1p


def describe_binomial(trial_count: Value, success_probability: Value) -> DiscreteDistribution:
    n, p = (
        trial_count.convert_to(I64).convert_to(F64),
        minimum(success_probability, 1 - success_probability),
    )
    mean, pq, third_cumulant_ratio, odds = n * p, p * (1 - p), 1 - 2 * p, p / (1 - p)

    def compute_log_pmf(k: Value, deviation: Value) -> Value:
        log_joint = log_poisson_pmf(k, mean, deviation) + log_poisson_pmf(
            n - k, n - mean, -deviation
        )
        return log_joint - log_poisson_pmf_at_mean(n)

    return DiscreteDistribution(
        mean=mean,
        variance=n * pq,
        max_count=n,
        cumulant_ratios=(
            third_cumulant_ratio,
            fma(pq, -6, 1),
            third_cumulant_ratio * fma(pq, -12, 1),
        ),
        log_pmf_at_zero=lambda: n * log1p(-p),
        pmf_ratio=lambda k: ((n.convert_to(k.type) - k) * odds.convert_to(k.type), k + 1),
        log_pmf=compute_log_pmf,
    )


def sample_binomial(context: SamplingContext, n: Value, p: Value) -> Value:
    return sample_discrete(
        context,
        describe_binomial(n, p),
        lambda k: where(p > 0.5, n.convert_to(U64) - k.convert_to(U64), k.convert_to(U64)),
    )


def _is_overflow_negligible(max_count: float, n: Any, p: Any) -> Any:
    """P(X > m) is at most the normal tail at z, where z^2 = (m - n p)^2 / (m (1 - p)).

    This follows from Zubkov and Serov, Theory Probab. Appl. 57(3), 2013.
    """
    margin = max_count - n * p
    min_square = (1 - p) * (TAIL_Z_SCORE * TAIL_Z_SCORE * max_count)
    return (n <= max_count) | ((margin >= 0) & (margin * margin >= min_square))


BINOMIAL = define_discrete(
    "binomial",
    sample_binomial,
    {"n": ParameterKind.INTEGER, "p": ParameterKind.DOUBLE},
    Constraint(("n",), "lie in [0, 2**63)", lambda _, n: (n >= 0) & (n < 2**63)),
    require_probability("p"),
    create_overflow_constraint(("n", "p"), _is_overflow_negligible, safe_max_count=2**63 - 1),
    describe_discrete=describe_binomial,
    algorithm="exact inverse CDF, or Hörmann's transformed rejection",
)
