"""The exponential function, from exp(n log 2 + r) = 2^n exp(r) with |r| <= log(2) / 2."""

from isorand._core.dsl import (
    F64,
    U32,
    Type,
    Value,
    constant,
    fma,
    get_current_trace,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.outlining import outline_function
from isorand._core.dsl.vectors import concatenate_lanes, split_lanes
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import LN_2

# The rounding error of LN_2 in each float type, by bit width.
LN_2_RESIDUAL = {32: float.fromhex("-0x1.05c61p-29"), 64: float.fromhex("0x1.abc9e3b39803fp-56")}
# For |x| above these limits, exp(x) underflows to 0 or overflows to infinity.
_SATURATION_LIMIT = {32: 105, 64: 746}
_AVX512_BITS = 512
_CURRENT_ROUNDING_MODE = 4  # _MM_FROUND_CUR_DIRECTION


@outline_function
def exp(x: Value) -> Value:
    """Return exp(x) within 1.1 ulp, with gradual underflow. `x` must not be NaN."""
    x = clamp_exp_argument(x)
    mantissa, exponent = _compute_reduced_exp(x)
    if has_scale_instruction(x):
        return _scale_with_avx512(mantissa, round_product(x, 1 / LN_2)[0])
    return scale_by_power_of_two(mantissa, exponent)


def has_scale_instruction(x: Value) -> bool:
    """Return whether `x` fills AVX-512 registers, which one instruction multiplies by 2^n."""
    return get_current_trace().target.vector_bits == _AVX512_BITS <= x.lane_count * x.type.bits


def _scale_with_avx512(mantissa: Value, n: Value) -> Value:
    """Return `mantissa * 2^n` for the float `n`, rounded once as by `scale_by_power_of_two`."""
    type, lane_count = mantissa.type, _AVX512_BITS // mantissa.type.bits
    name = f"llvm.x86.avx512.mask.scalef.p{'d' if type == F64 else 's'}.512"
    options = [constant(-1, Type("u", lane_count)).ir, constant(_CURRENT_ROUNDING_MODE, U32).ir]
    pairs = zip(*(split_lanes(x, n.lane_count // lane_count) for x in (mantissa, n)), strict=True)
    nodes = [
        get_current_trace().call_function(name, a.ir.type, [a.ir, b.ir, a.ir, *options])
        for a, b in pairs
    ]
    return concatenate_lanes([Value(node, type, lane_count) for node in nodes])


def clamp_exp_argument(x: Value) -> Value:
    """Clamp `x` to an interval beyond which exp(x) is 0 or infinity. NaN gives the lower limit."""
    return minimum(maximum(x, -_SATURATION_LIMIT[x.type.bits]), _SATURATION_LIMIT[x.type.bits])


def scale_by_power_of_two(mantissa: Value, exponent: Value) -> Value:
    """Return `mantissa * 2^n`, with gradual underflow and overflow to infinity.

    The low bits of `exponent` equal those of n, and |n| is at most twice the exponent bias minus 2.
    """
    type = mantissa.type
    # 2^n may be out of range when the result is not, so it is applied as two factors.
    exponent = exponent + 2 * type.exponent_bias
    first_exponent, second_exponent = exponent >> 1, exponent - (exponent >> 1)
    return (
        mantissa
        * (first_exponent << type.mantissa_bits).bitcast_to(type)
        * (second_exponent << type.mantissa_bits).bitcast_to(type)
    )


@outline_function
def expm1(x: Value) -> Value:
    """Return exp(x) - 1 within 5 ulp. `x` must not be NaN."""
    lower, upper = -(x.type.mantissa_bits + 3) * LN_2, (x.type.exponent_bias + 1.25) * LN_2
    r, n = reduce_exp_argument(minimum(maximum(x, lower), upper))
    expm1_r = fma(evaluate_polynomial(r, get_coefficients(f"exp{x.type.bits}")) * r, r, r)
    # Use 2^(n - 1), because 2^n may overflow.
    half_scale = ((n + (x.type.exponent_bias - 1)) << x.type.mantissa_bits).bitcast_to(x.type)
    return where(half_scale == 0.5, expm1_r, fma(half_scale, expm1_r, half_scale - 0.5) * 2)


def is_exp_out_of_range(x: Value) -> Value:
    """Return whether exp(x) may be outside the range of normal floats."""
    return abs(x) > (x.type.exponent_bias - 2) * LN_2


def exp_in_range(x: Value) -> Value:
    """Return the same bits as `exp`, a third faster, unless `is_exp_out_of_range(x)`."""
    return add_to_exponent(*_compute_reduced_exp(x))


def add_to_exponent(mantissa: Value, exponent: Value) -> Value:
    """Return `scale_by_power_of_two(mantissa, exponent)`, if it and `mantissa` are normal."""
    type = mantissa.type
    return (mantissa.bitcast_to(exponent.type) + (exponent << type.mantissa_bits)).bitcast_to(type)


def round_product(x: Value, factor: float) -> tuple[Value, Value]:
    """Return n = round(x * factor) as a float, and an integer whose low bits equal those of n.

    Requires |n| < 2^(mantissa_bits - 1).
    """
    magic_bias = 3 << (x.type.mantissa_bits - 1)  # adding it rounds to an integer
    shifted = fma(x, factor, magic_bias)
    return shifted - magic_bias, shifted.bitcast_to(x.type.unsigned)


def reduce_exp_argument(x: Value) -> tuple[Value, Value]:
    """Return r, and an integer whose low bits equal those of n, where x = n log 2 + r."""
    n, exponent = round_product(x, 1 / LN_2)
    return fma(n, -LN_2_RESIDUAL[x.type.bits], fma(n, -LN_2, x)), exponent


def _compute_reduced_exp(x: Value) -> tuple[Value, Value]:
    """Return exp(r), and n in the encoding of `reduce_exp_argument`."""
    r, n = reduce_exp_argument(x)
    return evaluate_polynomial(r, [1, 1, *get_coefficients(f"exp{x.type.bits}")]), n
