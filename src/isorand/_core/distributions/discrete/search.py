"""Estimating the inverse CDF by a float32 search from 0, for a small mean."""

import math
import operator
from collections.abc import Callable

from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.distributions.discrete.poisson_search import search_fitted_cdf, search_unrolled
from isorand._core.dsl import (
    BOOL,
    F32,
    I32,
    U32,
    Operand,
    Value,
    Variable,
    constant,
    emit_loop,
    fma,
    get_current_trace,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.control import mask_active_lanes, reduce_any, select_scalar_branch
from isorand._core.dsl.vectors import (
    count_true_lanes,
    extract_lane,
    make_constant_vector,
    reduce_lanes,
    scan_lanes,
)
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.casts import clamp_to_unit_interval, convert_integral_float, floor
from isorand._core.math.exponential import exp_in_range

# An upper bound on the error of the sequential search's float32 CDF.
MAX_SEARCH_ERROR = 2.0**-16
_MIN_SLOPE = 0.5 / MAX_SEARCH_ERROR
_EXPONENT_MASK = 0xFF << F32.mantissa_bits
_SEARCH_LANE_COUNT = 8
# Above these means the squeeze's branch is mispredicted too often to beat the search.
_MAX_POISSON_SQUEEZE_MEAN, _MAX_SQUEEZE_MEAN = 0.06, 0.4


def estimate_by_search(
    context: SamplingContext, distribution: DiscreteDistribution, word: Value
) -> tuple[Value, Value]:
    """Count the steps of the CDF below u. Return the count and whether it is ambiguous.

    Each step is replaced by a linear ramp whose half-width bounds the CDF's error, so the sum has a
    fractional part exactly when u is that close to a step.

    An ambiguous count is the start of `invert_by_tail_sum`, whose rounding depends on it. So it
    always comes from the sequential search, `log_pmf_at_zero` and `_MIN_SLOPE`, whichever search
    found the ambiguity.
    """
    trace = get_current_trace()
    has_simd = trace.target.has_simd
    # The set-up of parameters that all lanes share is hoisted, so an estimate would save nothing.
    has_lane_parameters = distribution.mean.lane_count == trace.lane_count
    is_estimated = has_lane_parameters and (has_simd or not context.has_costly_fallbacks)
    estimator = distribution.estimate_log_pmf_at_zero if is_estimated else None
    log_pmf_at_zero = estimator or distribution.log_pmf_at_zero

    def search_for_start() -> Value:
        level = _compute_level(word, _MIN_SLOPE)
        first_mass = _compute_mass(distribution.log_pmf_at_zero, _MIN_SLOPE)
        return _search_sequentially(context, distribution, level, first_mass)[0]

    mean, is_single = distribution.mean.convert_to(F32), trace.lane_count == 1
    if has_simd and is_single:
        count, is_ambiguous = _search_one_sample(distribution, word, log_pmf_at_zero)
        return context.branch_to_fallback(is_ambiguous, search_for_start, count), is_ambiguous
    slope = _compute_max_slope(mean) if context.has_costly_fallbacks else _MIN_SLOPE
    level, first_mass = _compute_level(word, slope), _compute_mass(log_pmf_at_zero, slope)
    if first_mass.lane_count < level.lane_count:
        count, is_ambiguous = _search_shared_cdf(context, distribution, level, first_mass)
    elif context.has_costly_fallbacks and distribution.is_poisson and is_single:
        count, is_ambiguous = search_unrolled(mean, level, first_mass)
    else:
        count, is_ambiguous = _search_sequentially(context, distribution, level, first_mass)
        if not (estimator or context.has_costly_fallbacks):  # this was `search_for_start`
            return count, is_ambiguous
    return context.branch_to_fallback(is_ambiguous, search_for_start, count), is_ambiguous


def _compute_level(word: Value, slope: Operand) -> Value:
    """Masses are scaled by `slope`, and each ramp is this level - `slope` * CDF(k)."""
    return fma((word >> 8).bitcast_to(I32).convert_to(F32), slope * 2.0**-24, 0.5)


def _compute_mass(compute_log_mass: Callable[[], Value], slope: Operand) -> Value:
    return exp_in_range(compute_log_mass().convert_to(F32)) * slope


def _compute_max_slope(mean: Value) -> Value:
    """Return a power of two from `_MIN_SLOPE` to 8 times that, which suits the error at `mean`.

    The float32 CDF is within 2^-20 (1 + `mean`). Steeper ramps leave fewer ambiguous counts.
    """
    exponent_bits = minimum((mean + 1).bitcast_to(U32), _get_bits(8)) & _EXPONENT_MASK
    return (_get_bits(8 * _MIN_SLOPE) + _get_bits(1) - exponent_bits).bitcast_to(F32)


def _get_bits(x: float) -> Value:
    return constant(x, F32).bitcast_to(U32)


def _search_sequentially(
    context: SamplingContext, distribution: DiscreteDistribution, level: Value, first_mass: Value
) -> tuple[Value, Value]:
    """`estimate_by_search` in which each lane stops at its first ramp below 1."""
    lane_count = get_current_trace().lane_count
    mass = Variable.from_value(first_mass, lane_count)
    ramp = Variable.from_value(
        where(mask_active_lanes(constant(True, BOOL)), level - mass.get_value(), 0)
    )
    ramp_sum, k = (
        Variable.from_value(constant(0, F32), lane_count),
        Variable.from_value(constant(0, F32)),
    )
    with emit_loop() as exit_loop_unless:
        ramp_sum.set_value(ramp_sum.get_value() + clamp_to_unit_interval(ramp.get_value()))
        # Only a lane with ramp >= 1 is certain to have a count above k.
        exit_loop_unless(reduce_any(ramp.get_value() >= 1))
        numerator, denominator = distribution.pmf_ratio(k.get_value())
        mass.set_value(mass.get_value() * (numerator * context.approximate_reciprocal(denominator)))
        ramp.set_value(where(ramp.get_value() >= 1, ramp.get_value() - mass.get_value(), 0))
        k.set_value(k.get_value() + 1)
    estimate = floor(ramp_sum.get_value())
    return convert_integral_float(estimate, U32), estimate != ramp_sum.get_value()


def _search_shared_cdf(
    context: SamplingContext, distribution: DiscreteDistribution, level: Value, first_mass: Value
) -> tuple[Value, Value]:
    """`estimate_by_search` for scalar parameters, where each ramp is `level` minus a scalar CDF.

    A lane does not stop at its first fractional ramp, so several could add up to an integer. The
    sum of the squares is smaller whenever any is fractional.
    """
    # Positive floats have the order of their bits, whose maximum takes fewer instructions.
    max_level = reduce_lanes(level.bitcast_to(I32), maximum).bitcast_to(F32)
    is_active, zero = reduce_any(mask_active_lanes(constant(True, BOOL))), constant(0, F32)
    max_level = where(is_active, max_level, -math.inf)
    mass, cdf, k = map(Variable.from_value, (first_mass, first_mass, zero))
    ramp_sum, square_sum = (Variable.from_value(zero, level.lane_count) for _ in range(2))
    with emit_loop() as exit_loop_unless:
        ramp = clamp_to_unit_interval(level - cdf.get_value())
        ramp_sum.set_value(ramp_sum.get_value() + ramp)
        square_sum.set_value(fma(ramp, ramp, square_sum.get_value()))
        exit_loop_unless(max_level - cdf.get_value() >= 1)
        numerator, denominator = distribution.pmf_ratio(k.get_value())
        mass.set_value(mass.get_value() * (numerator * context.approximate_reciprocal(denominator)))
        cdf.set_value(cdf.get_value() + mass.get_value())
        k.set_value(k.get_value() + 1)
    estimate = ramp_sum.get_value()
    return convert_integral_float(estimate, U32), estimate != square_sum.get_value()


def _search_one_sample(
    distribution: DiscreteDistribution, word: Value, log_pmf_at_zero: Callable[[], Value]
) -> tuple[Value, Value]:
    """`estimate_by_search` for one sample on a CPU, by the cheapest method for its mean."""
    level, mean = _compute_level(word, _MIN_SLOPE), distribution.mean

    def search_masses() -> tuple[Value, Value]:
        return _search_in_lanes(distribution, level, _compute_mass(log_pmf_at_zero, _MIN_SLOPE))

    def search_cdf() -> tuple[Value, Value]:
        if not distribution.is_poisson:
            return search_masses()
        return select_scalar_branch(
            mean < 1,
            lambda: search_fitted_cdf(mean.convert_to(F32), level, _MIN_SLOPE),
            search_masses,
        )

    # A squeeze: P(0) >= 1 - mean, by Markov's inequality.
    is_zero = select_scalar_branch(
        mean < (_MAX_POISSON_SQUEEZE_MEAN if distribution.is_poisson else _MAX_SQUEEZE_MEAN),
        lambda: level < fma(mean.convert_to(F32), -_MIN_SLOPE, _MIN_SLOPE - 1),
        lambda: constant(False, BOOL),
    )
    zero = constant(0, U32), constant(False, BOOL)
    return select_scalar_branch(is_zero, lambda: zero, search_cdf)


def _search_in_lanes(
    distribution: DiscreteDistribution, level: Value, first_mass: Value
) -> tuple[Value, Value]:
    """Search for one sample, with a step of the CDF in each lane.

    A scalar loop would mispredict its exit, and so could not overlap with the next sample.
    """
    level = where(mask_active_lanes(constant(True, BOOL)), level, -math.inf)
    indices = make_constant_vector(range(_SEARCH_LANE_COUNT), F32)
    remainder, mass = Variable.from_value(level - first_mass), Variable.from_value(first_mass)
    k = Variable.from_value(constant(0, F32))
    masks = remainder.get_value() >= 1, remainder.get_value() > 0
    counts = [Variable.from_value(mask.convert_to(U32)) for mask in masks]
    with emit_loop() as exit_loop_unless:
        numerator, denominator = distribution.pmf_ratio(k.get_value() + indices)
        products = scan_lanes(numerator / denominator, operator.mul, 1)
        ramps = remainder.get_value() - mass.get_value() * scan_lanes(products, operator.add, 0)
        for count, mask in zip(counts, (ramps >= 1, ramps > 0), strict=True):
            count.set_value(count.get_value() + count_true_lanes(mask))
        remainder.set_value(extract_lane(ramps, _SEARCH_LANE_COUNT - 1))
        exit_loop_unless(remainder.get_value() >= 1)
        mass.set_value(mass.get_value() * extract_lane(products, _SEARCH_LANE_COUNT - 1))
        k.set_value(k.get_value() + _SEARCH_LANE_COUNT)
    estimate, upper_bound = (count.get_value() for count in counts)
    return estimate, estimate != upper_bound  # whether a ramp lies between 0 and 1
