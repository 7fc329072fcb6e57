"""The float32 exponential quantile from tables of 17 rows, with the bits of the one of 256 rows.

Halving p adds log 2 to -log(p), so all binades share one cubic for each interval. Its variable
differs by a power of two, which is exact, and its constant term by a rounded multiple of log 2.
Only the last interval before p = 1 has a cubic of its own.
"""

from functools import cache

import numpy as np

from isorand._core.dsl import F32, I32, U32, Value, fma, where
from isorand._core.dsl.memory import LookupTable
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import LN_2

INTERVAL_COUNT = 16  # in each binade
_INTERVAL_BITS = F32.mantissa_bits - 4
_TOP_EXPONENT = 31
# A multiple of this below 16 is a float32, so the high parts of constant terms add exactly.
_HIGH_PART_UNIT = 2.0**-20


def _split_constant(constant: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = np.round(constant / _HIGH_PART_UNIT) * _HIGH_PART_UNIT
    return high, constant - high


@cache
def _factor_table() -> list[list[float]]:
    """Return a row for each interval and one for the last cubic: 2 parts of c0, and c1 to c3.

    The cubics' variable counts the floats to the end of the interval.
    """
    table = np.array(get_coefficients("exponential_quantile"), np.float32)
    depths = np.arange(len(table) // INTERVAL_COUNT)  # of each binade, below the top one
    binades = table.reshape(len(depths), INTERVAL_COUNT, -1)[
        (F32.exponent_bias + _TOP_EXPONENT - depths) % len(depths)
    ]
    # Each binade's rounded constant term bounds the unrounded one of the top binade.
    constants = binades[:, :, 0]
    lower, upper = (
        (constants.astype(float) + np.nextafter(constants, limit)) / 2 - depths[:, None] * LN_2
        for limit in np.array([0, np.inf], np.float32)
    )
    lower[0, -1], upper[0, -1] = -np.inf, np.inf
    unrounded = np.append((lower.max(0) + upper.min(0)) / 2, constants[0, -1])
    spacing, powers = 2.0 ** (_TOP_EXPONENT - F32.mantissa_bits), np.arange(1, 4)
    slopes = [*binades[1, :, 1:] * (spacing / 2) ** powers, binades[0, -1, 1:] * spacing**powers]
    return np.column_stack([*_split_constant(unrounded), slopes]).tolist()  # type: ignore[no-any-return]


def evaluate_factored_cubics(scaled_p: Value) -> Value:
    """Implement `look_up_exponential_quantile`."""
    *rows, last_row = _factor_table()
    rows, bits = rows + [last_row] * INTERVAL_COUNT, scaled_p.bitcast_to(I32)
    is_last = scaled_p >= (2 - 1 / INTERVAL_COUNT) * 2**_TOP_EXPONENT
    interval = scaled_p.bitcast_to(U32) >> _INTERVAL_BITS & INTERVAL_COUNT - 1
    index = where(is_last, INTERVAL_COUNT, interval)
    high, low = LookupTable("exponential_constants", F32, [[*x[:2], 0, 0] for x in rows])[index][:2]
    slopes = LookupTable("exponential_slopes", F32, [[*x[2:], 0] for x in rows])[index][:3]
    # `depth` counts binades below the top one, times `binade_length`.
    binade_length = 2**F32.mantissa_bits
    top_bits = (F32.exponent_bias + _TOP_EXPONENT + 1) * binade_length - 1
    depth = (top_bits - bits & -binade_length).convert_to(F32)
    ln_2_high, ln_2_low = (float(x) / binade_length for x in _split_constant(np.array(LN_2)))
    constant = fma(depth, ln_2_high, high) + fma(depth, ln_2_low, low)
    distance = (~bits & 2**_INTERVAL_BITS - 1).convert_to(F32)
    return evaluate_polynomial(distance, [constant, *slopes])
