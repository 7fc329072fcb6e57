"""Correctly rounded division and square root for the several SIMD lanes of one GPU thread.

PTX's div.rn and sqrt.rn each expand to a branch for extreme operands, which serializes a thread's
lanes. Here the lanes' Newton iterations are interleaved and share one branch. The last iteration
rounds correctly because its residual is exact (Markstein, IBM J. Res. Dev. 34, 1990).
"""

from collections.abc import Callable

from isorand._core.dsl import F32, F64, U32, U64, Value, Variable, emit_if, fma, get_current_trace
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.vectors import concatenate_lanes, extract_lane

# The operands that the square root iteration handles, as (first high word, number of high words):
# the finite values from 2^-101 in float32, and from 2^-970 in float64.
_SQRT_RANGE_F32 = 0x0D000000, 0x72800000
_SQRT_RANGE_F64 = 0x03500000, 0x7CA00000


def compute_approximation(operation: str, x: Value) -> Value:
    """Approximate "rcp" or "rsqrt" of `x` to at least 20 bits. A float64's low word is 0."""
    name = f"llvm.nvvm.{operation}.approx.ftz.{'f' if x.type == F32 else 'd'}"
    nodes = [
        get_current_trace().call_function(name, x.type.to_llvm(), [extract_lane(x, i).ir])
        for i in range(x.lane_count)
    ]
    return concatenate_lanes([Value(node, x.type) for node in nodes])


def _get_high_word(x: Value) -> Value:
    return x.bitcast_to(U32) if x.type == F32 else (x.bitcast_to(U64) >> 32).convert_to(U32)


def _replace_low_word(x: Value, word: Value) -> Value:
    return ((_get_high_word(x).convert_to(U64) << 32) | word.convert_to(U64)).bitcast_to(F64)


def _select_result(
    is_in_range: Value, fast_result: Value, emit_default: Callable[[], Value]
) -> Value:
    """Return `fast_result` if every lane is in range, and otherwise `emit_default()`."""
    result, is_extreme = Variable.from_value(fast_result), reduce_any(~is_in_range)
    # If the kernel has a non-speculative second loop anyway, only that loop needs the branch.
    if speculation := get_current_trace().speculation:
        speculation.assume_false(~is_in_range)
        is_extreme = is_extreme & ~speculation.is_used_variable.get_value()
    with emit_if(is_extreme, likely=False):
        result.set_value(emit_default())
    return result.get_value()


def compute_quotient(a: Value, b: Value, emit_default: Callable[[], Value]) -> Value:
    """Return a / b. `emit_default` emits the ordinary instruction, for extreme operands."""
    y = compute_approximation("rcp", b)
    if b.type == F64:
        # Setting the last bit keeps the result correct for a divisor whose mantissa is all ones.
        y = _replace_low_word(y, _get_high_word(y).make_constant(1))
        error = fma(-b, y, 1)
        y = fma(y, fma(error, error, error), y)
    y = fma(y, fma(-b, y, 1), y)
    q = a * y
    q = fma(fma(-b, q, a), y, q)
    # Read as float32, high words keep their order, and those of very large float64s are NaN.
    high_a, high_b, high_q = (_get_high_word(x).bitcast_to(F32) for x in (a, b, q))
    is_in_range = (abs(high_a) >= 2.0**-100) & (abs(fma(high_b, 0, high_q)) >= 2.0**-124)
    return _select_result(is_in_range, q, emit_default)


def compute_sqrt(x: Value, emit_default: Callable[[], Value]) -> Value:
    """Return sqrt(x). `emit_default` emits the ordinary instruction, for extreme operands."""
    range_start, range_length = _SQRT_RANGE_F32 if x.type == F32 else _SQRT_RANGE_F64
    y, range_offset = compute_approximation("rsqrt", x), _get_high_word(x) - range_start
    if x.type == F64:
        y = _replace_low_word(y, range_offset)  # any low word works, and this one is in a register
        error = fma(x, -(y * y), 1)
        y = fma(fma(error, 0.375, 0.5), y * error, y)
    g = x * y
    return _select_result(range_offset < range_length, fma(fma(-g, g, x), y * 0.5, g), emit_default)
