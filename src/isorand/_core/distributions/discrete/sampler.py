"""Selecting inversion or rejection, and converting the count to the output dtype."""

from collections.abc import Callable

from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.distributions.discrete.inversion import invert_cdf
from isorand._core.distributions.discrete.rejection import sample_by_rejection
from isorand._core.dsl import (
    F64,
    I64,
    Value,
    get_current_trace,
    minimum,
    select_branch,
    update_masked_lanes,
    where,
)
from isorand._core.dtypes import DType
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.casts import convert_integral_float


def convert_count(k: Value, dtype: DType) -> Value:
    """Convert `k`, an unsigned integer or an integral float64, for an output of `dtype`.

    It saturates on overflow, which the constraints in `overflow.py` limit to probability 2**-64.
    """
    if dtype.kind == "f":
        return k.convert_to(dtype.compute_dtype.storage_type)
    if k.type != F64:
        fits = dtype.max_value >= 2**k.type.bits - 1
        return (k if fits else minimum(k, dtype.max_value)).convert_to(dtype.storage_type)
    if dtype.itemsize < 8:
        return convert_integral_float(minimum(k, dtype.max_value), dtype.storage_type)
    return update_masked_lanes(
        k >= 2**52, lambda: _convert_large_count(k), convert_integral_float(k, I64)
    )


def _convert_large_count(k: Value) -> Value:
    """Return `k.convert_to(I64)` for a float64 `k` of at least 2^52."""
    if get_current_trace().target.vector_bits != 256:
        return k.convert_to(I64)
    # AVX2 has no instruction for the conversion, but it has variable shifts.
    bits, width = k.bitcast_to(I64), F64.mantissa_bits
    shifted = (bits & 2**width - 1 | 2**width) << (bits >> width) - (F64.exponent_bias + width)
    return where(k < 2**63, shifted, 2**63 - 1)


def sample_discrete(
    context: SamplingContext,
    distribution: DiscreteDistribution,
    undo_reflection: Callable[[Value], Value] = lambda k: k,
) -> Value:
    """Sample k from `distribution`, and return `undo_reflection(k)` in the output's type."""
    word = context.sample_u32()

    def use_inversion() -> Value:
        return convert_count(
            undo_reflection(invert_cdf(context, distribution, word)), context.dtype
        )

    def use_rejection() -> Value:
        return convert_count(
            undo_reflection(sample_by_rejection(context, distribution)), context.dtype
        )

    if context.regime:
        return use_rejection() if context.regime == "large" else use_inversion()
    return select_branch(
        distribution.has_large_variance(), use_rejection, use_inversion, likely=False
    )
