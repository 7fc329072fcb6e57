"""Normal and exponential quantile functions, and the normal survival function.

An upper quantile is the x that is exceeded with probability p. The `look_up_*` functions compute
upper quantiles outside the tails, in float32. They take `scaled_p` = 2^32 p, which has the
magnitude of a random word, and evaluate a piecewise cubic that is indexed by its leading bits.
"""

import math
from collections.abc import Callable

from isorand._core.dsl import (
    F32,
    F64,
    U32,
    Value,
    Variable,
    apply_sign,
    emit_if,
    fma,
    get_current_trace,
    minimum,
    sqrt,
    update_masked_lanes,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import LookupTable, precompute_value
from isorand._core.dsl.outlining import outline_function
from isorand._core.dsl.vectors import concatenate_lanes, split_lanes
from isorand._core.math.exponential import exp_in_range
from isorand._core.math.factored_quantile import INTERVAL_COUNT, evaluate_factored_cubics
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import log_in_range, log_signed_uniform

# The smallest |scaled_p| that the lookup tables cover.
MIN_TABLE_INPUT = 2.0**16
SQRT_2_PI = float.fromhex("0x1.40d931ff62706p+1")
# The midpoint of the central polynomial's interval, [0, 6.25], in w = -log(4 p (1 - p)).
_GILES_CENTER = 3.125
# At these inputs, P(Z > x) approaches the smallest normal float.
_MAX_SURVIVAL_INPUT_FLOAT32 = 12.5
_MAX_SURVIVAL_INPUT_FLOAT64 = 37
# The normal table has 8 intervals in each of 16 binades. The common half starts at 2^23.
_NORMAL_INTERVAL_BITS = F32.mantissa_bits - 3
_HALF_ROW_COUNT = 64
_FIRST_COMMON_EXPONENT = F32.exponent_bias + 23
_FIRST_COMMON_ROW = _FIRST_COMMON_EXPONENT % 16 * 8


def _evaluate_piecewise_cubic(
    table_name: str, x: Value, binade_count: int = 16
) -> tuple[Value, Value]:
    """Evaluate the piecewise cubic `table_name` at `x`; return its value and its interval's end.

    The table divides each of `binade_count` binades into equal intervals.
    """
    x = precompute_value(x)  # the row index needs it in the earlier loop anyway
    cubics, bits = LookupTable(table_name, F32, get_coefficients(table_name)), x.bitcast_to(U32)
    row_count = len(cubics.rows)
    shift = F32.mantissa_bits - (row_count // binade_count).bit_length() + 1
    interval_end = (bits | (1 << shift) - 1).bitcast_to(F32)
    cubic = evaluate_polynomial(abs(interval_end - x), cubics[(bits >> shift) & (row_count - 1)])
    return cubic, interval_end


def uses_half_tables(scaled_p: Value) -> bool:
    """Return whether the normal table is read as two halves, each of which fits in registers.

    The common half covers |scaled_p| from 2^23 to 2^31, which is all but 1 in 256 random words.
    """
    target = get_current_trace().target
    fills_register = scaled_p.lane_count * F32.bits >= target.vector_bits
    return target.max_register_rows >= _HALF_ROW_COUNT and fills_register


def _evaluate_normal_half(x: Value, first_row: int) -> tuple[Value, Value]:
    """Return `_evaluate_piecewise_cubic("normal_quantile", x)`, for the half from `first_row`."""
    rows, bits = get_coefficients("normal_quantile"), x.bitcast_to(U32)
    interval_end = (bits | (1 << _NORMAL_INTERVAL_BITS) - 1).bitcast_to(F32)
    half = [
        rows[(first_row + (i - first_row) % _HALF_ROW_COUNT) % len(rows)]
        for i in range(_HALF_ROW_COUNT)
    ]
    cubics = LookupTable(f"normal_quantile_from_{first_row}", F32, half)
    cubic = evaluate_polynomial(abs(interval_end - x), cubics[bits >> _NORMAL_INTERVAL_BITS])
    return cubic, interval_end


def _rebias_exponent(x: Value) -> Value:
    """Return the bits of `x`, with an exponent that is 0 in the common half's first binade."""
    return x.bitcast_to(U32) - (_FIRST_COMMON_EXPONENT << F32.mantissa_bits)


def _evaluate_normal_halves(x: Value) -> tuple[Value, Value]:
    """Evaluate one register of lanes, and read the rare half only if a lane needs it."""
    common_cubic, interval_end = _evaluate_normal_half(x, _FIRST_COMMON_ROW)
    is_rare = _rebias_exponent(x) & _HALF_ROW_COUNT << _NORMAL_INTERVAL_BITS != 0
    cubic = Variable.from_value(common_cubic)
    with emit_if(reduce_any(is_rare), likely=False):
        rare_cubic, _ = _evaluate_normal_half(x, _FIRST_COMMON_ROW + _HALF_ROW_COUNT)
        cubic.set_value(where(is_rare, rare_cubic, common_cubic))
    return cubic.get_value(), interval_end


def look_up_common_normal_quantile(scaled_p: Value) -> tuple[Value, Value]:
    """Return `look_up_normal_quantile` in the common half, and a mask of the other lanes.

    Requires `uses_half_tables(scaled_p)`.
    """
    cubic, factor = _evaluate_normal_half(scaled_p, _FIRST_COMMON_ROW)
    high_exponent_mask = 2**31 - (_HALF_ROW_COUNT << _NORMAL_INTERVAL_BITS)
    return cubic * factor, _rebias_exponent(scaled_p) & high_exponent_mask != 0


def look_up_normal_quantile(scaled_p: Value) -> Value:
    """Return the upper normal quantile of |p|, with the sign of p, for 2^-16 <= |p| <= 1/2.

    The result x is within 3e-7 max(1, |x|), and is never 0.
    """
    # The tabulated cubics are divided by `factor`, which has the sign of p: on a GPU, a
    # multiplication is cheaper than a copysign.
    if uses_half_tables(scaled_p):
        register_count = scaled_p.lane_count * F32.bits // get_current_trace().target.vector_bits
        results = map(_evaluate_normal_halves, split_lanes(scaled_p, register_count))
        cubic, factor = map(concatenate_lanes, zip(*results, strict=True))
    else:
        cubic, factor = _evaluate_piecewise_cubic("normal_quantile", scaled_p)
    return cubic * factor


def compute_normal_tail_quantile(p: Value) -> Value:
    """Return the upper normal quantile of |p| within 4 ulp, for 2^-126 <= |p| <= 2^-16."""
    r = sqrt(-log_signed_uniform(abs(p)))
    return fma(r, math.sqrt(2), evaluate_polynomial(1 / r - 0.2, get_coefficients("normal_tail")))


def look_up_exponential_quantile(scaled_p: Value) -> Value:
    """Return x = -log(p) within 2e-7 max(1, x), for 2^-16 <= p < 1. The result is positive."""
    if min(get_current_trace().target.max_register_rows, scaled_p.lane_count) >= INTERVAL_COUNT:
        return evaluate_factored_cubics(scaled_p)
    return _evaluate_piecewise_cubic("exponential_quantile", scaled_p)[0]


def compute_box_muller_radius(u: Value) -> Value:
    """Return the Box-Muller radius sqrt(-2 log u) within 3 ulp, for non-subnormal `u` in (0, 1]."""

    def compute_directly() -> Value:
        return sqrt(log_in_range(u) * -2)

    if u.type == F64:
        return compute_directly()
    table_result = _evaluate_piecewise_cubic(
        "radius", where(u < 0.5, u, fma(u, -(2**16), 2**16)), binade_count=32
    )[0]
    return update_masked_lanes(abs(u - 0.5) >= 0.5 - 2**-16, compute_directly, table_result)


def compute_normal_quantile(
    s: Value, update_tail: Callable[..., Value] = update_masked_lanes
) -> Value:
    """Return the standard normal quantile of the signed probability `s`.

    The result x satisfies P(Z < x) = s for s in [2^-126, 1/2], and P(Z > x) = -s for negative s.
    The error is at most 3e-7 max(1, |x|) in float32, and 2e-15 |x| in float64. `update_tail` has
    the signature of `update_masked_lanes`, and emits the branch to the float32 tails.
    """
    s = precompute_value(s) if s.type == F32 else s  # for the table lookup
    p = abs(s)
    if s.type == F32:
        table_result = look_up_normal_quantile(s * 2**32)
        return -update_tail(
            p < MIN_TABLE_INPUT / 2**32,
            lambda: apply_sign(compute_normal_tail_quantile(s), s),
            table_result,
        )
    ratio, is_tail = compute_central_quantile_ratio(p)
    central_result = ratio * fma(p, -2, 1)
    return -apply_sign(
        update_masked_lanes(is_tail, lambda: compute_refined_normal_quantile(p), central_result), s
    )


def compute_central_quantile_ratio(p: Value) -> tuple[Value, Value]:
    """Return the upper normal quantile of `p` divided by 1 - 2p, and whether `p` is in a tail.

    The ratio is invalid in the tails, which have probability 0.00048 each. `p` must be in (0, 1).
    """
    # The change of variable is from Giles, "Approximating the erfinv function", 2011.
    t = -_GILES_CENTER - log_in_range(fma(-p, p, p) * 4)
    coefficients = get_coefficients(f"normal_centre{p.type.bits}")
    return evaluate_polynomial(t, coefficients), t > _GILES_CENTER


def compute_refined_normal_quantile(p: Value) -> Value:
    """Return the upper normal quantile of a float64 `p` in [2^-126, 1/2].

    This emits less code than `compute_normal_quantile`, but runs more slowly.
    """
    return abs(
        refine_normal_quantile(-compute_normal_quantile(p.convert_to(F32)).convert_to(F64), p)
    )


def _compute_survival_factors(x: Value) -> tuple[Value, Value]:
    """Return exp(-x^2 / 2) and P(Z > x) / exp(-x^2 / 2), in float64."""
    square = x * x
    rounding_error = fma(x, x, -square)
    gaussian = exp_in_range(square * -0.5) * fma(rounding_error, -0.5, 1)
    return gaussian, compute_scaled_survival(x)


def compute_scaled_survival(x: Value) -> Value:
    """Return P(Z > x) / exp(-x^2 / 2), for `x` from 0 to where P(Z > x) underflows to 0."""
    inverse, coefficients = 1 / (x + 4), get_coefficients(f"survival{x.type.bits}")
    return evaluate_polynomial((x - 4) * inverse, coefficients) * inverse


def compute_scaled_mills_ratio(x: Value) -> tuple[Value, Value]:
    """Return m = x P(Z > x) / pdf(x) and 1 - m, for a float64 `x` in [0, infinity]."""
    ratio = _compute_survival_factors(minimum(x, _MAX_SURVIVAL_INPUT_FLOAT64))[1] * SQRT_2_PI * x
    inverse_square, is_moderate = 1 / (x * x), x < _MAX_SURVIVAL_INPUT_FLOAT64
    series = evaluate_polynomial(inverse_square, [1, -3, 15, -105, 945, -10395, 135135])
    complement = where(is_moderate, 1 - ratio, series * inverse_square)
    return where(is_moderate, ratio, 1 - complement), complement


@outline_function
def compute_normal_survival(x: Value) -> Value:
    """Return P(Z > x) for x >= 0. The result saturates near the smallest normal float.

    In float64 the error is at most 16 ulp. In float32 the backward error (in `x`) is at most 3e-7
    max(1, x), or 4e-6 x for x > 8.
    """
    if x.type == F32:
        return exp_in_range(
            evaluate_polynomial(
                minimum(x, _MAX_SURVIVAL_INPUT_FLOAT32), get_coefficients("log_survival32")
            )
        )
    gaussian, ratio = _compute_survival_factors(minimum(x, _MAX_SURVIVAL_INPUT_FLOAT64))
    return gaussian * ratio


def refine_normal_quantile(x: Value, p: Value) -> Value:
    """Refine `x`, a float32-accurate upper quantile of `p`, by one step of Halley's method.

    The float64 result is within 2e-15 max(1, x).
    """
    gaussian, ratio = _compute_survival_factors(x)
    step = (ratio - p / gaussian) * SQRT_2_PI
    return fma(fma(step * x, 0.5, 1), step, x)
