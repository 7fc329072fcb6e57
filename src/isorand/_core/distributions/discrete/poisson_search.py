"""Faster forms of `estimate_by_search` for one Poisson sample, from float32 scalars."""

import math
from functools import reduce

from isorand._core.dsl import F32, U32, Value, fma
from isorand._core.dsl.control import reduce_any, select_scalar_branch
from isorand._core.dsl.vectors import count_true_lanes, make_constant_vector
from isorand._core.math.casts import clamp_to_unit_interval, convert_integral_float
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients

# The steps of the CDF between two branches, and in all. At mean 16, the rest has probability 8e-7.
_CHUNK_LENGTH, _STEP_COUNT = 4, 40


def search_fitted_cdf(mean: Value, level: Value, slope: float) -> tuple[Value, Value]:
    """On a CPU, search without a branch for a `mean` below 1.

    Each lane evaluates one step of the CDF within 2^-19, as a polynomial. A larger count than they
    cover is ambiguous.
    """
    columns = zip(*get_coefficients("poisson_cdf32"), strict=True)
    cdf = evaluate_polynomial(mean, [make_constant_vector(x, F32) for x in columns])
    ramps = fma(cdf, -slope, level)
    is_passed = ramps >= make_constant_vector([*[1] * (ramps.lane_count - 1), math.inf], F32)
    return count_true_lanes(is_passed), reduce_any(is_passed != (ramps > 0))


def search_unrolled(mean: Value, level: Value, first_mass: Value) -> tuple[Value, Value]:
    """On a GPU, search with constant reciprocals, and sum only the last chunk's ramps."""

    def search_chunk(start: int, ramp: Value, mass: Value) -> tuple[Value, ...]:
        """Return the start and the ramps of the chunk that has the first ramp below 1.

        `mass` is that of the count `start`, and `ramp` is the preceding count's.
        """
        ramps, factor = [ramp - mass], 1.0
        for count in range(start + 1, start + _CHUNK_LENGTH):
            mass, factor = mass * mean, factor / count
            ramps.append(fma(mass, -factor, ramps[-1]))
        result, stop = (level.make_constant(start), *ramps), start + _CHUNK_LENGTH
        if stop == _STEP_COUNT:
            return result
        return select_scalar_branch(
            ramps[-1] >= 1,
            lambda: search_chunk(stop, ramps[-1], mass * mean * (factor / stop)),
            lambda: result,
        )

    # The dependency on `level` keeps the masses out of a device function's set-up, where each would
    # take a register.
    start, *ramps = search_chunk(0, level, fma(level, 0, first_mass))
    *clamped, last = map(clamp_to_unit_interval, ramps)
    ramp_sum = reduce(lambda total, x: total + x, clamped, start)
    square_sum = reduce(lambda total, x: fma(x, x, total), clamped, start)
    return convert_integral_float(ramp_sum, U32), ramp_sum + last != square_sum
