"""Conversion of coordinates to output elements. No element is 1 or leaves its cell."""

from collections.abc import Callable, Sequence

from isorand._core.dsl import F32, F64, I32, U32, U64, Type, Value, clamp, fma, maximum, where
from isorand._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import (
    convert_fixed_point,
    convert_integral_float,
    convert_to_storage,
    find_next_above,
    find_next_below,
    floor,
)
from isorand._core.math.quantile import compute_normal_quantile

_DROPPED_BIT_COUNTS = {FLOAT16: 13, BFLOAT16: 16}  # the low bits of a float32 that each dtype lacks


def _truncate_to_unit_interval(x: Value, real_type: Type) -> Value:
    """Return a multiple of 2^-24 in float32, or of 2^-52 in float64 unless `x` is a float64."""
    if real_type == F32:
        high_bits = convert_integral_float(floor(x * 2**24), U32) if x.type == F64 else x >> 8
        return high_bits.bitcast_to(I32).convert_to(F32) * 2**-24
    if x.type == F64:
        return x
    fraction = x.convert_to(U64) << 20 if x.type == U32 else x >> 12
    return (fraction | 0x3FF << 52).bitcast_to(F64) - 1


def _compute_signed_tail_probability(
    x: Value, real_type: Type, half_step: Value, shift: Value
) -> Value:
    """Return `x` below 1/2 and `x - 1` above. A coordinate of 0 counts as `half_step`.

    `shift` is added to a 32-bit coordinate first.
    """
    if x.type == F64:
        return where(x < 0.5, where(x == 0, 2**-54, x), x - 1).convert_to(real_type)
    if x.type == U64:
        s = convert_fixed_point(x, 64, signed=True)
    else:
        s = fma(x.bitcast_to(I32).convert_to(real_type), 2**-32, shift.convert_to(real_type))
    return where(s == 0, maximum(half_step, 2 ** -(x.type.bits + 1)).convert_to(real_type), s)


def create_coordinate_converter(
    _: KernelContext, method: str, dtype: DType, parameters: Sequence[Value]
) -> Callable[[Value], Value]:
    """For a sequence of words, `parameters` holds the normal quantile's `half_step` and `shift`."""
    real_type = dtype.compute_dtype.storage_type

    def convert_to_uniform(x: Value) -> Value:
        u = _truncate_to_unit_interval(x, real_type)
        if dtype in _DROPPED_BIT_COUNTS:
            u = (u.bitcast_to(U32) & -(1 << _DROPPED_BIT_COUNTS[dtype])).bitcast_to(F32)
        return convert_to_storage(u, dtype)

    def convert_to_normal(x: Value) -> Value:
        return convert_to_storage(
            compute_normal_quantile(
                _compute_signed_tail_probability(x, real_type, parameters[0], parameters[1])
            ),
            dtype,
        )

    return {"random": convert_to_uniform, "normal": convert_to_normal}[method]


def create_latin_converter(
    context: KernelContext, method: str, dtype: DType, parameters: Sequence[Value]
) -> Callable[[Value], Value]:
    """Keep each converted coordinate in its cell; `parameters[0]` is the cell count.

    Every cell must contain a value of `dtype`.
    """
    if method == "normal" or dtype is FLOAT64:
        return create_coordinate_converter(context, method, dtype, parameters)
    cell_count = parameters[0]

    def truncate_within_cell(x: Value) -> Value:
        truncated = _truncate_to_unit_interval(x, F32)
        is_below_cell = truncated.convert_to(F64) * cell_count < floor(x * cell_count)
        return where(is_below_cell, truncated + 2**-24, truncated)

    def round_within_cell(x: Value) -> Value:
        # The factor includes the cell's start and excludes its end, whatever the rounding error.
        cell_index, cell_width = floor(x * cell_count), (1 - 2**-40) / cell_count
        first = find_next_above(cell_index * cell_width, dtype)
        last = find_next_below((cell_index + 1) * cell_width, dtype)
        return convert_to_storage(clamp(x.convert_to(F32), first, last), dtype)

    return truncate_within_cell if dtype is FLOAT32 else round_within_cell
