"""Poisson counts as the inverse CDF of one word, which preserves Sobol stratification."""

from collections.abc import Callable
from functools import partial

from isorand._core.distributions.discrete.expansion import compute_cornish_fisher
from isorand._core.distributions.discrete.inversion import invert_cdf
from isorand._core.distributions.discrete.sampler import convert_count
from isorand._core.distributions.poisson import describe_poisson
from isorand._core.dsl import (
    F64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_range_loop,
    fma,
    get_current_trace,
    minimum,
    update_masked_lanes,
)
from isorand._core.dsl.vectors import extract_lane, shuffle_lanes
from isorand._core.dtypes import DType
from isorand._core.engines.sampling_context import ExactContext
from isorand._core.kernels.guide_table import GuideTable
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_signed_integral_float, floor
from isorand._core.math.fitted import evaluate_polynomial
from isorand._core.math.quantile import compute_normal_quantile


class _SingleWordSource:
    """Supplies the retry bits of a coordinate: its low word, then the midpoint of its interval."""

    def __init__(self, word: Value) -> None:
        self._word = word

    def get_retry_block(self, site: int, attempt: Value) -> tuple[Value, ...]:
        midpoint, zero = constant(2**31, U32), constant(0, U32)
        return (
            (self._word.convert_to(U32), midpoint) if self._word.type == U64 else (midpoint, zero)
        )


def create_poisson_converter(
    context: KernelContext, method: str, dtype: DType, lam: Value, element_count: Value
) -> Callable[[Value], Value]:
    """`element_count` is that of the draw, and decides whether to build a guide table."""
    distribution, on_gpu = describe_poisson(lam), context.target.thread_count > 1

    def invert_by_expansion(word: Value) -> Value:
        """Above `MAX_INVERSION_VARIANCE`, the CDF's error is less than 1e-14."""
        bits = word.type.bits
        z = compute_normal_quantile(
            fma(word.bitcast_to(word.type.signed).convert_to(F64), 2**-bits, 2 ** -(bits + 1))
        )
        base = floor(lam)
        offset = floor(
            evaluate_polynomial(z, compute_cornish_fisher(distribution, F64)[0])
            + (lam - base + 0.5)
        )
        return convert_count(base.convert_to(U64) + convert_signed_integral_float(offset), dtype)

    if method == "large_poisson":
        return invert_by_expansion
    context.target.limit_registers(128)  # with fewer, the fast path spills
    guide_table = GuideTable(
        context.target, distribution, minimum(element_count, 2**31).convert_to(U32), swizzle=on_gpu
    )

    def invert_without_table(word: Value) -> Value:
        get_current_trace().lane_count, get_current_trace().is_outlining = word.lane_count, True
        sampling_context = ExactContext(_SingleWordSource(word), dtype, F64)  # type: ignore[arg-type]
        k = invert_cdf(sampling_context, distribution, get_high_word(word))
        get_current_trace().is_outlining = False
        return k

    def invert_exactly(word: Value) -> Value:
        k, is_ambiguous = guide_table.lookup_cell(get_high_word(word))
        k, is_ambiguous = update_masked_lanes(
            is_ambiguous | ~guide_table.is_built,
            lambda: guide_table.search_cdf(get_high_word(word)),
            (k, is_ambiguous.make_constant(False)),
        )
        # On a GPU, inverting all lanes at once would leave no registers for the fast path.
        run_slow_path = (
            partial(_map_lanes, invert_without_table) if on_gpu else invert_without_table
        )
        return convert_count(
            update_masked_lanes(is_ambiguous, lambda: run_slow_path(word), k), dtype
        )

    return invert_exactly


def get_high_word(word: Value) -> Value:
    return (word >> word.type.bits - 32).convert_to(U32)


def _map_lanes(function: Callable[[Value], Value], word: Value) -> Value:
    """Emit a loop that applies `function` to one lane of `word` at a time."""
    trace = get_current_trace()
    saved_settings, trace.active_mask = (trace.lane_count, trace.active_mask), None
    words, results = (
        Variable.from_value(word),
        Variable.from_value(constant(0, U32), word.lane_count),
    )
    with emit_range_loop(constant(0, U32), word.lane_count):
        result = function(extract_lane(words.get_value(), 0))
        rotated_lanes = range(1, word.lane_count + 1)
        words.set_value(shuffle_lanes(rotated_lanes, words.get_value()))
        results.set_value(
            shuffle_lanes(
                rotated_lanes, results.get_value(), result.broadcast_lanes(word.lane_count)
            )
        )
    trace.lane_count, trace.active_mask = saved_settings
    return results.get_value()
