"""Conversions between compute types and the storage types of array elements."""

from isorand._core.dsl import (
    F16,
    F32,
    F64,
    U16,
    U32,
    U64,
    Type,
    Value,
    apply_sign,
    constant,
    get_current_trace,
    minimum,
    where,
)
from isorand._core.dsl.values import call_intrinsic
from isorand._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType

_NAN_BITS = {FLOAT64: 0x7FF8 << 48, FLOAT32: 0x7FC0 << 16, FLOAT16: 0x7E00, BFLOAT16: 0x7FC0}
_FLOAT32_INFINITY_BITS = 0x7F800000
_FLOAT16_INFINITY_BITS = 0x7C00
_FLOAT16_SIGN_BIT = 0x8000
_FLOAT16_MIN_NORMAL = 2.0**-14
# The exponent bias and the mantissa width of float32, minus those of float16.
_BIAS_DIFFERENCE = 112
_EXTRA_MANTISSA_BITS = 13


def round_to_even(x: Value) -> Value:
    # Kernels run in round-to-nearest mode. Without SSE4.1, llvm.roundeven would call a C23 function
    # that only glibc has.
    return call_intrinsic("rint", x)


def floor(x: Value) -> Value:
    return call_intrinsic("floor", x)


def clamp_to_unit_interval(x: Value) -> Value:
    """Clamp `x` to [0, 1]. The sign of the result for -0 depends on the target."""
    return call_intrinsic("minnum", call_intrinsic("maxnum", x, 0), 1)


def convert_integral_float(x: Value, type: Type) -> Value:
    """Convert an integer-valued float in [0, 2^mantissa_bits) to the integer `type`.

    This is faster than `Value.convert_to`, which saturates.
    """
    mantissa = (x + 2.0**x.type.mantissa_bits).bitcast_to(x.type.unsigned) & (
        (1 << x.type.mantissa_bits) - 1
    )
    return mantissa.convert_to(type)


def convert_signed_integral_float(x: Value) -> Value:
    """Convert an integer-valued float64 with |x| <= 2^51 to a two's complement U64."""
    magic_bias = constant(3 << 51, F64)
    return (x + magic_bias).bitcast_to(U64) - magic_bias.bitcast_to(U64)


def convert_fixed_point(
    x: Value, bit_count: int, signed: bool = False, centered: bool = False
) -> Value:
    """Return `x / 2^bit_count` as a float64, rounded once, for a U64 `x` below `2^bit_count`.

    AVX2 has no instruction for this conversion. If `signed`, 1 is subtracted from results of 1/2 or
    more. If `centered`, 1/2 is added to `x`.
    """
    x = x ^ signed << bit_count - 1
    # Insert each 32-bit word into the low mantissa bits of a power of two, then subtract that power
    # of two.
    high, low = (
        (word | F64.exponent_bias + exponent << F64.mantissa_bits).bitcast_to(F64)
        - (2.0**exponent + offset)
        for word, exponent, offset in (
            (x >> 32, 84 - bit_count, signed / 2),
            (x & 0xFFFFFFFF, 52 - bit_count, -centered * 2.0 ** -(bit_count + 1)),
        )
    )
    return high + low


def convert_to_storage(x: Value, dtype: DType) -> Value:
    """Convert `x`, which must not be NaN, to the storage type of `dtype`, rounding to nearest."""
    if dtype is BFLOAT16:
        bits = x.convert_to(F32).bitcast_to(U32)
        native_result = get_current_trace().target.convert_to_bfloat16(x.convert_to(F32))
        return (
            ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).convert_to(U16)
            if native_result is None
            else native_result
        )
    if dtype is FLOAT16:
        x_float32 = x.convert_to(F32)
        return (
            x_float32.convert_to(F16).bitcast_to(U16)
            if get_current_trace().target.has_float16_conversion
            else _encode_float16(x_float32)
        )
    return x.convert_to(dtype.storage_type)


def convert_from_storage(element: Value, dtype: DType) -> Value:
    """Convert `element` from the storage type of `dtype` to its compute type."""
    if dtype is BFLOAT16:
        return (element.convert_to(U32) << 16).bitcast_to(F32)
    if dtype is FLOAT16:
        return (
            element.bitcast_to(F16).convert_to(F32)
            if get_current_trace().target.has_float16_conversion
            else _decode_float16(element)
        )
    return element


def _encode_float16(x: Value) -> Value:
    """Return the bits of the float16 nearest to the float32 `x`, without hardware conversion."""
    magnitude = abs(x)
    bits = magnitude.bitcast_to(U32)
    # Rebias the exponent, and round the mantissa to nearest with ties to even.
    normal = (
        bits - (_BIAS_DIFFERENCE << 23) + 0xFFF + ((bits >> _EXTRA_MANTISSA_BITS) & 1)
    ) >> _EXTRA_MANTISSA_BITS
    # The ulp of this sum is 2^-24, the spacing of float16 subnormals.
    subnormal = (magnitude + 0.5).bitcast_to(U32)
    result = where(
        magnitude < _FLOAT16_MIN_NORMAL, subnormal & 0x7FF, minimum(normal, _FLOAT16_INFINITY_BITS)
    )
    return (result | ((x.bitcast_to(U32) >> 16) & _FLOAT16_SIGN_BIT)).convert_to(U16)


def _decode_float16(element: Value) -> Value:
    """Convert float16 bits to a float32, without hardware conversion."""
    bits = element.convert_to(U32)
    shifted = (bits & 0x7FFF) << _EXTRA_MANTISSA_BITS
    non_finite = (shifted | _FLOAT32_INFINITY_BITS).bitcast_to(F32)
    magnitude = where(
        shifted >= _FLOAT16_INFINITY_BITS << _EXTRA_MANTISSA_BITS,
        non_finite,
        shifted.bitcast_to(F32) * 2.0**_BIAS_DIFFERENCE,
    )
    return apply_sign(magnitude, (bits << 16).bitcast_to(F32))


def find_next_above(x: Value, dtype: DType) -> Value:
    """Return the smallest value of the float `dtype` above the float64 `x`, in its compute type."""
    nearest = (
        convert_from_storage(convert_to_storage(x, dtype), dtype) + 0.0
    )  # adding 0.0 turns -0 into +0
    bits = convert_to_storage(nearest, dtype).bitcast_to(dtype.storage_type.unsigned)
    successor = convert_from_storage(
        where(nearest < 0, bits - 1, bits + 1).bitcast_to(dtype.storage_type), dtype
    )
    return where(nearest.convert_to(F64) > x, nearest, successor)


def find_next_below(x: Value, dtype: DType) -> Value:
    """Return the largest value of the float `dtype` below the float64 `x`, in its compute type."""
    return -find_next_above(-x, dtype)


def get_invalid_sentinel(dtype: DType) -> Value:
    """Return the element that is written for an invalid parameter: NaN, -1 or False."""
    bits = _NAN_BITS.get(dtype, 0 if dtype.kind == "b" else -1)
    return constant(bits, dtype.storage_type.unsigned).bitcast_to(dtype.storage_type)


def convert_with_canonical_nan(x: Value, dtype: DType) -> Value:
    """`convert_to_storage` for a float that may be NaN, whose bits would depend on the target."""
    # The test is on integers, because LLVM removes a float test that replaces the NaN of a square
    # root with another NaN.
    infinity_bits = 2 * x.type.exponent_bias + 1 << x.type.mantissa_bits
    is_nan = abs(x).bitcast_to(x.type.signed) > infinity_bits
    return where(is_nan, get_invalid_sentinel(dtype), convert_to_storage(x, dtype))
