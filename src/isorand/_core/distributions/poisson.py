"""Poisson(lam), for the same range of lam as NumPy."""

import math
from typing import Any

from isorand._core.distributions.base import Constraint, ParameterKind, define_discrete
from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.distributions.discrete.sampler import sample_discrete
from isorand._core.distributions.overflow import TAIL_Z_SCORE, create_overflow_constraint
from isorand._core.dsl import Value
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.log_pmf import log_poisson_pmf

MAX_RATE = 9.223372006484771e18  # ten standard deviations below 2^63


def describe_poisson(lam: Value) -> DiscreteDistribution:
    one = lam.make_constant(1)
    return DiscreteDistribution(
        mean=lam,
        variance=lam,
        max_count=lam.make_constant(math.inf),
        cumulant_ratios=(one, one, one),
        log_pmf_at_zero=lambda: -lam,
        pmf_ratio=lambda k: (lam.convert_to(k.type), k + 1),
        log_pmf=lambda k, deviation: log_poisson_pmf(k, lam, deviation),
        is_poisson=True,
    )


def sample_poisson(context: SamplingContext, lam: Value) -> Value:
    return sample_discrete(context, describe_poisson(lam))


def _is_overflow_negligible(max_count: float, lam: Any) -> Any:
    """The limit of the binomial constraint as p tends to 0."""
    return lam <= max_count - TAIL_Z_SCORE * math.sqrt(max_count)


POISSON = define_discrete(
    "poisson",
    sample_poisson,
    {"lam": ParameterKind.DOUBLE},
    Constraint(("lam",), "lie in [0, 9.2e18]", lambda _, lam: (lam >= 0) & (lam <= MAX_RATE)),
    create_overflow_constraint(("lam",), _is_overflow_negligible, safe_max_count=2**63 - 1),
    describe_discrete=describe_poisson,
    algorithm="exact inverse CDF, or Hörmann's transformed rejection",
)
