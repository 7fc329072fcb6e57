"""The exact inverse CDF: an estimate, and a float64 tail sum where that is ambiguous."""

from functools import partial

from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.distributions.discrete.expansion import estimate_by_expansion, evaluate_expansion
from isorand._core.distributions.discrete.search import estimate_by_search
from isorand._core.dsl import (
    BOOL,
    F64,
    I32,
    U32,
    Value,
    apply_sign,
    constant,
    fma,
    get_current_trace,
    maximum,
    minimum,
    select_branch,
    update_masked_lanes,
    where,
)
from isorand._core.dsl.control import iterate_masked, select_scalar_branch
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import refine_tail_uniform
from isorand._core.math.casts import convert_integral_float
from isorand._core.math.exponential import exp
from isorand._core.math.quantile import MIN_TABLE_INPUT, compute_refined_normal_quantile

# Above these variances the tail sum is long, so a float64 estimate is tried before it. Up to the
# second, it is used only in the range of the normal quantile table, where its error bound holds.
_MIN_ESTIMATE_VARIANCE, _MIN_TAIL_ESTIMATE_VARIANCE = 2**9, 2**14
_COUNT_BITS = 29  # enough for inversion, since the mean is at most four times the variance


def invert_cdf(context: SamplingContext, distribution: DiscreteDistribution, word: Value) -> Value:
    """Return the exact inverse CDF, as U32, of the uniform whose leading 32 bits are `word`."""
    # A search that needs an estimate of P(0) has so long a set-up that a GPU's main loop omits it.
    is_omitted = distribution.estimate_log_pmf_at_zero and not get_current_trace().target.has_simd

    def invert_without_guide() -> Value:
        select_vector = partial(select_branch, likely=False if is_omitted else None)
        select = select_scalar_branch if word.lane_count == 1 else select_vector
        estimate, is_ambiguous = select(
            distribution.has_small_mean(),
            lambda: estimate_by_search(context, distribution, word),
            lambda: estimate_by_expansion(context, distribution, word),
        )
        return context.branch_to_slow_path(
            is_ambiguous,
            lambda: invert_exactly(distribution, refine_tail_uniform(context, word, F64), estimate),
            estimate,
        )

    if context.look_up_guide is None:
        k = invert_without_guide()
    else:
        k, is_ambiguous = context.look_up_guide(word)
        k = context.branch_to_fallback(is_ambiguous, invert_without_guide, k)
    return k & (1 << _COUNT_BITS) - 1  # lets LLVM remove the saturation for integer dtypes


def invert_exactly(distribution: DiscreteDistribution, s: Value, estimate: Value) -> Value:
    """Return the exact inverse CDF of `s`, a uniform in the form of `sample_signed_uniform`."""

    def estimate_in_float64() -> tuple[Value, Value]:
        return evaluate_expansion(
            distribution, -apply_sign(compute_refined_normal_quantile(abs(s)), s)
        )

    is_large = distribution.variance > _MIN_TAIL_ESTIMATE_VARIANCE
    is_central = abs(s) >= MIN_TABLE_INPUT / 2**32
    refined_estimate, is_ambiguous = update_masked_lanes(
        is_large | (is_central & (distribution.variance > _MIN_ESTIMATE_VARIANCE)),
        estimate_in_float64,
        (estimate, constant(True, BOOL)),
    )
    # The sum's rounding depends on its start, so a different one would change a few samples.
    start = where(is_large, refined_estimate, estimate)
    return update_masked_lanes(
        is_ambiguous, lambda: invert_by_tail_sum(distribution, s, start), refined_estimate
    )


def invert_by_tail_sum(distribution: DiscreteDistribution, s: Value, estimate: Value) -> Value:
    """Invert the CDF by summing the left tail if s > 0, and otherwise the right tail.

    From `estimate`, k moves outward until the tail beyond it is at most |s|, then back inward.
    """
    p, direction = abs(s), where(s > 0, s.make_constant(-1), 1)
    # Below a mean of 2^-200 no uniform is small enough to give 1, and the ratios would underflow.
    max_count = where(distribution.mean > 2.0**-200, distribution.max_count, 0)
    outer_end, inner_end = where(s > 0, 0, max_count), where(s > 0, max_count, 0)

    def compute_outward_ratio(k: Value) -> tuple[Value, Value]:
        """Return the numerator and denominator of P(k + direction) / P(k)."""
        numerator, denominator = distribution.pmf_ratio(where(s > 0, k - 1, k))
        return where(s > 0, denominator, numerator), where(s > 0, numerator, denominator)

    def step_outward(k: Value, *_: Value) -> tuple[tuple[Value, ...], Value]:
        """Return the next k, P(k) and the mass beyond k, and whether that mass exceeds p."""
        k = minimum(maximum(k + direction, 0), max_count)
        mass = exp(distribution.log_pmf(k, k - distribution.mean))
        # The terms and their sum share a denominator, so that the loop needs no division.
        scale = 1 / compute_outward_ratio(k)[1]

        def add_term(
            j: Value, term: Value, total: Value, common_denominator: Value
        ) -> tuple[tuple[Value, ...], Value]:
            numerator, denominator = (x * scale for x in compute_outward_ratio(j))
            term = where(j == outer_end, 0, term * numerator)
            total = fma(total, denominator, term)
            state = j + direction, term, total, common_denominator * denominator
            return state, term > total * 2.0**-56

        total, common_denominator = iterate_masked(
            add_term, k, k.make_constant(1), k.make_constant(0), k.make_constant(1)
        )[2:]
        tail = where(total > 0, mass * total / common_denominator, 0)
        return (k, mass, tail), p < tail

    def step_inward(k: Value, mass: Value, tail: Value) -> tuple[tuple[Value, ...], Value]:
        should_move = (p >= tail + mass) & (k != inner_end)
        numerator, denominator = compute_outward_ratio(k - direction)
        next_k = where(should_move, k - direction, k)
        return (next_k, mass * denominator / numerator, tail + mass), should_move

    start = where(estimate < 2**_COUNT_BITS, estimate, 0).bitcast_to(I32).convert_to(F64)
    return convert_integral_float(
        iterate_masked(step_inward, *iterate_masked(step_outward, start, p, p))[0], U32
    )
