"""Logarithmic series: geometric with success probability (1 - p)^u.

u is uniform on (0, 1). See Kemp, Appl. Stat. 30(3), 1981.
"""

from isorand._core.distributions.base import Constraint, ParameterKind, define_discrete
from isorand._core.distributions.geometric import sample_trial_count
from isorand._core.distributions.overflow import create_overflow_constraint
from isorand._core.dsl import Value
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import sample_open_uniform
from isorand._core.math.exponential import exp_in_range
from isorand._core.math.logarithm import log1p

# With y = (1 - p) m, P(X > m) <= exp(-y) / (y log(m / y)). From this y on, that is below 2**-64 for
# every m from 65504, the largest float16.
_MIN_TAIL_EXPONENT = 38.8


def sample_logseries(context: SamplingContext, p: Value) -> Value:
    success_probability = exp_in_range(sample_open_uniform(context) * log1p(-p))
    return sample_trial_count(context, log1p(-success_probability))


LOGSERIES = define_discrete(
    "logseries",
    sample_logseries,
    {"p": ParameterKind.DOUBLE},
    Constraint(("p",), "lie in [0, 1)", lambda _, p: (p >= 0) & (p < 1)),
    create_overflow_constraint(
        ("p",),
        lambda max_count, p: 1 - p >= _MIN_TAIL_EXPONENT / max_count,
        safe_max_count=2**63 - 1,  # since 1 - p >= 2**-53
    ),
    algorithm="Kemp's transformation",
)
