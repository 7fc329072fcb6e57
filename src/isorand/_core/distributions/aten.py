"""Samplers with the parameters, dtypes and supports of PyTorch's random operators.

PyTorch lets a sample overflow or be NaN where isorand's methods raise, so most have no constraints.
"""

import math
from dataclasses import replace

from isorand._core.distributions.base import (
    Constraint,
    Distribution,
    ParameterKind,
    require_non_negative,
    require_probability,
)
from isorand._core.distributions.bernoulli import BERNOULLI, sample_bernoulli
from isorand._core.distributions.binomial import BINOMIAL, sample_binomial
from isorand._core.distributions.exponential import EXPONENTIAL, sample_standard_exponential
from isorand._core.distributions.gamma import STANDARD_GAMMA, sample_standard_gamma
from isorand._core.distributions.geometric import GEOMETRIC
from isorand._core.distributions.integers import sample_bounded_integer
from isorand._core.distributions.normal import LOGNORMAL, NORMAL
from isorand._core.distributions.poisson import POISSON
from isorand._core.distributions.standard_cauchy import sample_standard_cauchy
from isorand._core.dsl import I64, U64, Value, fma, maximum, minimum, where
from isorand._core.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    UINT8,
)
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.casts import floor

_REAL, _DOUBLE, _INTEGER = ParameterKind.REAL, ParameterKind.DOUBLE, ParameterKind.INTEGER
_SMALLEST_NORMALS = {
    FLOAT64: 2.0**-1022,
    FLOAT32: 2.0**-126,
    FLOAT16: 2.0**-14,
    BFLOAT16: 2.0**-126,
}


def _create_variant(base: Distribution, *constraints: Constraint) -> Distribution:
    """Return a private copy of `base` that has only `constraints`."""
    return replace(base, name=f"aten_{base.name}", constraints=constraints, algorithm="")


def sample_keep_mask(context: SamplingContext, p: Value) -> Value:
    """Sample Bernoulli(p) as the elements that the fused dropout keeps at a rate of 1 - p."""
    return 1 - sample_bernoulli(context, 1 - p)


def sample_cauchy(context: SamplingContext, median: Value, sigma: Value) -> Value:
    return fma(sample_standard_cauchy(context), sigma, median)


def sample_integral_float(context: SamplingContext, low: Value, high: Value) -> Value:
    """Sample an int64 from [low, high], and round it to the float type."""
    distance = sample_bounded_integer(context, high.convert_to(U64) - low.convert_to(U64), U64)
    return (low.convert_to(U64) + distance).bitcast_to(I64).convert_to(context.float_type)


def sample_positive_gamma(context: SamplingContext, shape: Value) -> Value:
    """Clamp to the output's smallest normal value, so that the sample's logarithm is finite."""
    return maximum(sample_standard_gamma(context, shape), _SMALLEST_NORMALS[context.dtype])


def sample_clamped_binomial(context: SamplingContext, n: Value, p: Value) -> Value:
    """A negative `n` counts as 0, and `p` is clamped to [0, 1]."""
    return sample_binomial(context, floor(maximum(n, 0)), minimum(maximum(p, 0), 1))


def sample_ranking_key(
    context: SamplingContext, weight: Value, max_weight: Value, index: Value
) -> Value:
    """Sample weight / E for a standard exponential E: Efraimidis and Spirakis, 2006.

    A zero weight gets the key -index, so that the order of the keys has no ties.
    """
    key = weight / max_weight * 2.0**200 / sample_standard_exponential(context)
    return where(weight > 0, key, -1 - index)


ATEN_NORMAL = _create_variant(NORMAL, Constraint(("scale",), "be at least 0", lambda _, x: x >= 0))
ATEN_LOGNORMAL = _create_variant(LOGNORMAL)
ATEN_EXPONENTIAL = _create_variant(EXPONENTIAL)
ATEN_POISSON = _create_variant(POISSON, POISSON.constraints[0])
ATEN_GEOMETRIC = replace(
    _create_variant(GEOMETRIC),
    dtypes=(*(x for x in INTEGER_DTYPES if x.kind == "i"), UINT8, *FLOAT_DTYPES),
)
ATEN_BERNOULLI = replace(
    _create_variant(BERNOULLI, require_probability("p")), sampler=sample_keep_mask
)
ATEN_GAMMA = replace(
    _create_variant(STANDARD_GAMMA, require_non_negative("shape")), sampler=sample_positive_gamma
)
ATEN_BINOMIAL = replace(
    _create_variant(
        BINOMIAL,
        Constraint(("n",), "be below 2**63", lambda _, n: n < 2.0**63),
        Constraint(("p",), "not be NaN", lambda _, p: p == p),
    ),
    sampler=sample_clamped_binomial,
    parameters={"n": _DOUBLE, "p": _DOUBLE},
    describe_discrete=None,
)
ATEN_CAUCHY = Distribution("aten_cauchy", sample_cauchy, {"median": _REAL, "sigma": _REAL})
INTEGRAL_FLOAT = Distribution(
    "integral_float", sample_integral_float, {"low": _INTEGER, "high": _INTEGER}, uses_one_word=True
)
RANKING_KEY = Distribution(
    "ranking_key",
    sample_ranking_key,
    dict.fromkeys(("weight", "max_weight", "index"), _DOUBLE),
    (
        require_non_negative("weight"),
        Constraint(("max_weight",), "be above 0 and finite", lambda _, x: (x > 0) & (x < math.inf)),
    ),
    dtypes=(FLOAT64,),
)
