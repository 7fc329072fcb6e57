"""The row sums of a Dirichlet vector's gradient.

For the sample z and its gradient g, the gradient of log x[j], for the gamma variate x[j], is
z[j] (g[j] - sum(z g)). That difference cancels if z[j] is near 1, so the sum is split into a
`pivot`, which is g[j] for such a component and otherwise 0, and the `remainder` sum(z (g - pivot)).
"""

import math
import operator
from collections.abc import Callable

from isorand._core.dsl import F64, U64, Value, Variable, constant, emit_if, maximum, minimum, where
from isorand._core.dsl.values import bit_length
from isorand._core.kernels.rows import RowsArgument
from isorand._core.kernels.summation import convert_to_element
from isorand._core.kernels.thread_groups import SINGLE_THREAD, LaneRange, ThreadGroup
from isorand._core.kernels.tracing import KernelContext

_MIN_DOMINANT_COMPONENT = 0.75
_TERM_COUNT = 3
_LoadTerms = Callable[[LaneRange], tuple[Value, ...]]


def _sum_sequentially(group: ThreadGroup, length: Value, load_terms: _LoadTerms) -> list[Value]:
    sums = [Variable.from_value(constant(0, F64)) for _ in range(_TERM_COUNT)]
    with group.iterate_range(0, length, 1) as lane_range:
        for total, term in zip(sums, load_terms(lane_range), strict=True):
            total.set_value(total.get_value() + term)
    return [total.get_value() for total in sums]


def _sum_in_any_order(group: ThreadGroup, length: Value, load_terms: _LoadTerms) -> list[Value]:
    """Split each term into two fixed-point parts, whose sums are exact in any order."""
    lane_count = group.get_lane_count(2)

    def create_accumulators() -> list[Variable]:
        return [Variable.from_value(constant(0, F64), lane_count) for _ in range(_TERM_COUNT)]

    maxima = create_accumulators()
    with group.iterate_range(0, length, lane_count) as lane_range:
        for running_max, term in zip(maxima, load_terms(lane_range), strict=True):
            running_max.set_value(maximum(minimum(abs(term), math.inf), running_max.get_value()))
    # Each unit is a power of two that brings the largest term below 4.
    exponents = [
        minimum(maximum(group.reduce_values(x.get_value(), maximum).bitcast_to(U64) >> 52, 1), 2045)
        for x in maxima
    ]
    coarse = (0x3FF + 4 + bit_length(length) << 52).bitcast_to(F64) * 1.5
    rounding_constants = coarse, coarse * (0x3FF - 50 + bit_length(length) << 52).bitcast_to(F64)
    sums = list(zip(create_accumulators(), create_accumulators(), strict=True))
    with group.iterate_range(0, length, lane_count) as lane_range:
        for parts, exponent, term in zip(sums, exponents, load_terms(lane_range), strict=True):
            remainder = term * (2046 - exponent << 52).bitcast_to(F64)
            for total, rounding_constant in zip(parts, rounding_constants, strict=True):
                part = remainder + rounding_constant - rounding_constant
                total.set_value(total.get_value() + part)
                remainder = remainder - part
    totals = [[group.reduce_values(x.get_value(), operator.add) for x in parts] for parts in sums]
    return [
        (high + low) * (exponent << 52).bitcast_to(F64)
        for (high, low), exponent in zip(totals, exponents, strict=True)
    ]


def compute_row_centers(
    context: KernelContext,
    out: RowsArgument,
    samples: RowsArgument,
    grad_output: RowsArgument,
    length: Value,
    group_size: int,
) -> None:
    """Write the pivot and the remainder of each row. `group_size` must depend only on `length`."""
    group = ThreadGroup(context, group_size)
    with group.iterate_items() as row:
        rows = samples[row], grad_output[row]

        def load_terms(lane_range: LaneRange) -> tuple[Value, ...]:
            z, g = (x.load_range(lane_range).convert_to(F64) for x in rows)
            is_dominant = z > _MIN_DOMINANT_COMPONENT
            minor = where(is_dominant, 0, z)
            return minor, minor * g, where(is_dominant, g, 0)

        sum_terms = _sum_sequentially if group_size == SINGLE_THREAD else _sum_in_any_order
        minor_mass, minor_sum, pivot = sum_terms(group, length, load_terms)
        # Dividing by the mass removes the samples' rounding error from a constant gradient.
        remainder = where(minor_mass < 0.5, minor_sum - pivot * minor_mass, minor_sum / minor_mass)
        with emit_if(group.is_first_thread):
            for column, x in enumerate((pivot, remainder)):
                out[row].set_element(constant(column, U64), convert_to_element(x, out.dtype))
