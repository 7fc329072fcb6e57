"""Triangular on the open interval (left, right), by the inverse CDF."""

from isorand._core.distributions.base import Constraint, Distribution, ParameterKind
from isorand._core.distributions.uniform import map_to_interval, require_finite_interval
from isorand._core.dsl import F64, U32, U64, Value, fma, maximum, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import sample_uniform_and_complement


def sample_triangular(context: SamplingContext, left: Value, mode: Value, right: Value) -> Value:
    float_type = context.float_type
    u, complement = sample_uniform_and_complement(context)

    def invert_cdf(length_scale: Value, inverse_scale: Value) -> Value:
        start, peak, stop = (x * length_scale for x in (left, mode, right))
        # Lengths are in units of a power of two near the width, so that products stay in range.
        exponent = maximum(((stop - start).bitcast_to(U64) >> 52).convert_to(U32), 2)
        inverse_unit, length_unit = (
            (x.convert_to(U64) << 52).bitcast_to(F64) for x in (0x7FF - exponent, exponent - 1)
        )
        width, left_width, right_width = (
            (x * inverse_unit).convert_to(float_type)
            for x in (stop - start, peak - start, stop - peak)
        )
        is_left = u * width < left_width
        squared_distance = where(
            is_left, u * width * left_width, complement * (width * right_width)
        )
        distance = sqrt(squared_distance) * length_unit.convert_to(float_type)
        return where(
            is_left,
            fma(distance, inverse_scale, left.convert_to(float_type)),
            fma(distance, -inverse_scale, right.convert_to(float_type)),
        )

    return map_to_interval(context, invert_cdf, left, right)


TRIANGULAR = Distribution(
    "triangular",
    sample_triangular,
    dict.fromkeys(("left", "mode", "right"), ParameterKind.DOUBLE),
    (
        *require_finite_interval("left", "right"),
        Constraint(("left", "right"), "satisfy left < right", lambda _, left, right: left < right),
        Constraint(
            ("left", "mode", "right"),
            "satisfy left <= mode <= right",
            lambda _, left, mode, right: (left <= mode) & (mode <= right),
        ),
    ),
    algorithm="inverse CDF",
)
