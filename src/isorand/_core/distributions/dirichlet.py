"""The unnormalized gamma variates of a Dirichlet vector, stored as logs near underflow."""

import math

from isorand._core.distributions.base import (
    Constraint,
    Distribution,
    ParameterKind,
    require_non_negative,
)
from isorand._core.distributions.gamma import sample_factored_gamma
from isorand._core.dsl import Value, update_masked_lanes, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.logarithm import log

# Below these values of alpha, the log of a variate could overflow.
_MIN_ALPHA = {"float32": 1e-35, "float64": 1e-305}


def sample_gamma_or_log(context: SamplingContext, alpha: Value) -> Value:
    """Sample Gamma(alpha). Return its log if it is below 2^26 times the smallest normal float.

    The sign distinguishes the two forms: a variate is positive, and such a log is negative.
    """
    factored = sample_factored_gamma(context, alpha)
    variate = factored.multiply_by(1)

    def compute_log() -> Value:
        return where(alpha == 0, -math.inf, log(factored.g) - factored.e / alpha)

    return update_masked_lanes(
        variate < 2.0 ** (27 - alpha.type.exponent_bias), compute_log, variate
    )


_MIN_ALPHA_CONSTRAINT = Constraint(
    ("alpha",),
    "be 0 or at least 1e-305, or in narrower types 1e-35",
    lambda dtype, alpha: (alpha == 0) | (alpha >= _MIN_ALPHA[dtype.compute_dtype.name]),
)
GAMMA_OR_LOG = Distribution(
    "dirichlet",
    sample_gamma_or_log,
    {"alpha": ParameterKind.REAL},
    (require_non_negative("alpha"), _MIN_ALPHA_CONSTRAINT),
)
