"""The smallest score of a row that top-k, top-p and min-p keep, computed without sorting.

The leaves' summaries give a lower bound on the threshold, and the scores above it are candidates.
A radix selection then narrows a range of their bit patterns, with histograms of counts or of
quantized weights.
"""

import math

from isorand._core.dsl import (
    BOOL,
    F32,
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_range_loop,
    maximum,
    minimum,
    select_branch,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.values import bit_length
from isorand._core.dtypes import BFLOAT16, FLOAT16, DType
from isorand._core.kernels.quantized_weights import TopPTarget, WeightQuantizer, round_up_share
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.token_candidates import CandidateSet, iterate_set_lanes, pack_lanes
from isorand._core.kernels.token_tree import TokenTree, Truncation
from isorand._core.kernels.token_weights import Filters, select_larger, select_smaller
from isorand._core.kernels.top_p_bracket import SPARSE_DIVISOR, Bracket
from isorand._core.kernels.weight_histogram import WeightHistogram

# A row whose candidates can overflow has more bins, so that those of the next pass fit.
_DIGIT_BITS, _LONG_ROW_DIGIT_BITS = 8, 10
# The k-th largest of this many maxima of disjoint subsets bounds the k-th largest score.
_PARTIAL_MAXIMUM_COUNT = 4 * BLOCK_SIZE
_MAX_UNBOUNDED_LEAF_COUNT = 32  # reading this few leaves costs less than finding that bound
# Top-p first reads the entries that each weigh 1 / `SPARSE_DIVISOR` of what it must drop. A failed
# attempt multiplies that share by a factor: the second one if it found under half of the weight.
_RETRY_FACTOR, _FLAT_RETRY_FACTOR = 1 / 8, 1 / 32
# The smallest difference between the keys of two scores, if it is not 1.
_KEY_SPACINGS = {BFLOAT16: 2**16, FLOAT16: 2**13}


def _encode_key(x: Value) -> Value:
    """Map the float `x` to an unsigned integer with the same ordering."""
    bits, sign_bit = (x + 0.0).bitcast_to(x.type.signed), x.type.bits - 1
    return (bits ^ (bits >> sign_bit | 1 << sign_bit)).bitcast_to(x.type.unsigned)


def _decode_key(key: Value) -> Value:
    """Invert `_encode_key`."""
    bits, sign_bit = key.bitcast_to(key.type.signed), key.type.bits - 1
    return (bits ^ (~bits >> sign_bit | 1 << sign_bit)).bitcast_to(Type("f", key.type.bits))


class _RadixSelector:
    """Selection among the scores that reach a lower bound."""

    def __init__(
        self, tree: TokenTree, histogram: WeightHistogram, max_score: Value, stored_dtype: DType
    ) -> None:
        self._tree, self._group, self._weighting = tree, tree.group, tree.scores.weighting
        self._max_score, self._key_spacing = max_score, _KEY_SPACINGS.get(stored_dtype, 1)
        self._histogram, self._quantizer = histogram, WeightQuantizer(tree.scores.length)
        self.candidates = CandidateSet(tree, max_score)

    def _decode_lower_bound(self, key: Value) -> Value:
        """Return the score of `key`, or the smallest score with a positive weight."""
        zero_weight_score = self._max_score.make_constant(self._weighting.zero_weight_score)
        return _decode_key(maximum(key, _encode_key(zero_weight_score) + 1))

    def list_leaves(self, threshold: Value) -> None:
        """List the leaves that keep an entry, for a `threshold` that needs no selection."""
        self.candidates.reset_counters()
        self._group.synchronize_threads()
        self.candidates.list_leaves(self._decode_lower_bound(_encode_key(threshold)))

    def find_top_k_bound(self, k: Value) -> Value:
        """Return a score that at least `k` entries reach, or else `zero_weight_score`."""
        group, layout = self._group, self._tree.layout
        fill, leaf_count = self._weighting.zero_weight_score, layout.leaf_count.convert_to(U32)
        zero_weight_score = self._max_score.make_constant(fill)
        lane_count = group.get_lane_count(_PARTIAL_MAXIMUM_COUNT // BLOCK_SIZE)
        count = minimum(leaf_count, _PARTIAL_MAXIMUM_COUNT)
        smallest = Variable.from_value(self._max_score, lane_count)
        with group.iterate_vectors(count, lane_count) as slot:
            maxima = Variable.from_value(zero_weight_score, lane_count)
            with emit_range_loop(slot, leaf_count, _PARTIAL_MAXIMUM_COUNT) as first:
                loaded = self._tree.load_summaries(layout.maxima, first, lane_count, fill)
                maxima.set_value(select_larger(loaded, maxima.get_value()))
            self.candidates.scores.store_value(slot, maxima.get_value())
            nonzero = where(maxima.get_value() > zero_weight_score, maxima.get_value(), math.inf)
            smallest.set_value(select_smaller(nonzero, smallest.get_value()))
        self.candidates.count.set_value(count)
        lower_bound = group.reduce_values(smallest.get_value(), select_smaller)
        bound, shortfall = self.select_threshold(lower_bound, k, max_excess=(k >> 1) + 8)
        return where(shortfall == 0, bound, zero_weight_score)

    def _compute_amount(self, x: Value, is_counting: Value) -> Value:
        return select_branch(
            is_counting,
            lambda: constant(1, U64).broadcast_lanes(x.lane_count),
            lambda: self._quantizer.quantize_weight(
                self._weighting.compute_weight(x, self._max_score)
            ),
        )

    def _fill_histogram(
        self, low: Value, high: Value, shift: Value, is_counting: Value, has_sums: Value | None
    ) -> None:
        """Add the scores with keys in [`low`, `high`] to bins, in descending order.

        It first gathers them if necessary, unless `has_sums` is None.
        """
        group, zero_weight_score = self._group, self._weighting.zero_weight_score

        def add_scores(x: Value) -> None:
            distances = high - _encode_key(x)
            with emit_if(reduce_any(mask := (distances <= high - low) & (x > zero_weight_score))):
                indices = (distances >> shift).convert_to(U32)
                amounts = self._compute_amount(x, is_counting)
                if group.size > 1:
                    self._histogram.add_amounts(indices, amounts, mask)
                else:  # few lanes may be set
                    with iterate_set_lanes(pack_lanes(mask), indices, amounts) as (index, amount):
                        self._histogram.add_amounts(index, amount, constant(True, BOOL))

        if has_sums is not None:
            with emit_if(~self.candidates.is_complete.get_value()):
                bounds = self._decode_lower_bound(low), _decode_key(high)
                self.candidates.gather_scores(*bounds, has_sums, add_scores)
        with self.candidates.iterate_scores() as x:
            add_scores(x)
        group.synchronize_threads()

    def select_threshold(
        self,
        lower_bound: Value,
        amount: Value,
        is_counting: Value | None = None,
        filters: Filters | None = None,
        max_excess: Value | None = None,
        max_key: Value | None = None,
    ) -> tuple[Value, Value]:
        """Return a threshold that keeps the fewest scores with `amount`, and the shortfall.

        `amount` is a count if `is_counting`, and otherwise a quantized weight. If it is 0, it is
        top-p's share of the total. Only scores from `lower_bound` up take part, and that is the
        threshold if they fall short. With `max_excess` in place of `is_counting` and `filters`,
        only the candidates are counted, and the threshold may keep that many more of them.
        With `max_key`, the scores with larger keys take no part.
        """
        histogram, length = self._histogram, self._tree.scores.length
        is_complete = self.candidates.is_complete
        is_counting = constant(True, BOOL) if is_counting is None else is_counting
        max_key = _encode_key(self._max_score) if max_key is None else max_key
        low, high, remaining = map(Variable.from_value, (_encode_key(lower_bound), max_key, amount))
        has_narrowed, has_partial_candidates = (
            Variable.from_value(constant(False, BOOL)) for _ in range(2)
        )
        has_sums = filters and filters.need_total_weight(length)
        digit_bits = minimum(bit_length(length) + 1, _DIGIT_BITS)
        digit_bits = where(length > self.candidates.capacity, _LONG_ROW_DIGIT_BITS, digit_bits)
        digit_bits = digit_bits.convert_to(low.type)

        def get_amount(total: Value) -> Value:
            required = remaining.get_value()
            if filters is None:
                return required
            return where(required == 0, round_up_share(total, filters.top_p), required)

        with emit_loop() as exit_loop_unless:
            width = high.get_value() - low.get_value()
            shift = maximum(bit_length(width), digit_bits) - digit_bits
            bin_count = (width >> shift).convert_to(U32) + 1
            self.candidates.reset_counters()
            histogram.clear_bins(bin_count)
            is_partial_read = has_narrowed.get_value() & ~is_complete.get_value()
            has_partial_candidates.set_value(has_partial_candidates.get_value() | is_partial_read)
            self._fill_histogram(low.get_value(), high.get_value(), shift, is_counting, has_sums)
            found = histogram.find_bin(histogram.bins, bin_count, get_amount)
            exit_loop_unless(found.shortfall == 0)
            high.set_value(high.get_value() - (found.bin_index.convert_to(width.type) << shift))
            width = minimum((1 << shift) - 1, high.get_value() - low.get_value())
            low.set_value(high.get_value() - width)
            remaining.set_value(found.remaining_amount)
            has_narrowed.set_value(True)
            # The whole bin is kept if even its lightest score is needed. The weights are monotonic
            # only up to rounding, hence the margin.
            min_amount = self._compute_amount(_decode_key(low.get_value()), is_counting)
            limit = min_amount - (min_amount >> 10) if max_excess is None else max_excess
            excess = found.bin_amount - found.remaining_amount
            exit_loop_unless((width >= self._key_spacing) & (excess >= limit))
        # The candidates from one bin do not serve another selection.
        is_complete.set_value(is_complete.get_value() & ~has_partial_candidates.get_value())
        return _decode_key(low.get_value()), found.shortfall


def find_truncation(
    tree: TokenTree,
    histogram: WeightHistogram,
    max_score: Value,
    filters: Filters,
    stored_dtype: DType,
    is_valid: Value,
    target: TopPTarget,
    bracket: Bracket | None,
) -> Truncation:
    """Apply `filters` to a row of `stored_dtype`, and list the leaves that they keep."""
    selector = _RadixSelector(tree, histogram, max_score, stored_dtype)
    weighting, length = tree.scores.weighting, tree.scores.length
    is_active = is_valid & filters.are_active(length)
    threshold = Variable.from_value(max_score.make_constant(weighting.zero_weight_score))
    with emit_if(is_active):
        with emit_if(filters.min_p > 0):
            threshold.set_value(weighting.compute_min_score(filters.min_p, max_score))
        min_p_threshold = threshold.get_value()
        emit_if_else(
            filters.has_top_k(length) | (filters.top_p < 1),
            lambda: threshold.set_value(
                _find_threshold(
                    selector, tree, max_score, filters, min_p_threshold, target, bracket
                )
            ),
            lambda: selector.list_leaves(min_p_threshold),
        )
    fields = threshold, selector.candidates.list_length, selector.candidates.is_bracketed
    return Truncation(is_active, *(x.get_value() for x in fields))


def _find_threshold(
    selector: _RadixSelector,
    tree: TokenTree,
    max_score: Value,
    filters: Filters,
    min_p_threshold: Value,
    target: TopPTarget,
    bracket: Bracket | None,
) -> Value:
    """Return the largest of the top-k, top-p and min-p thresholds."""
    weighting, length = tree.scores.weighting, tree.scores.length
    leaf_count, is_bracketed = tree.layout.leaf_count, selector.candidates.is_bracketed
    has_top_k, has_top_p = filters.has_top_k(length), filters.top_p < 1
    k = filters.top_k.convert_to(U64)
    threshold = Variable.from_value(max_score.make_constant(weighting.zero_weight_score))
    is_k_small = k <= minimum(leaf_count, _PARTIAL_MAXIMUM_COUNT)
    with emit_if(has_top_k & is_k_small & (leaf_count > _MAX_UNBOUNDED_LEAF_COUNT)):
        threshold.set_value(selector.find_top_k_bound(k))
    kept_amount = target.kept_amount
    if bracket:
        is_nonempty = bracket.lower_bound < bracket.upper_bound
        is_bracketed.set_value(is_nonempty & (bracket.amount_above < kept_amount))
        selector.candidates.list_length.set_value(bracket.leaf_count)
    share = Variable.from_value(constant(1 / SPARSE_DIVISOR, F32))
    is_counting = Variable.from_value(has_top_k)
    # A loop, so that the selection is emitted once. With top-k, the iterations are top-k and top-p.
    # Without it, they are top-p's attempts: in the bracket, and then with lower and lower bounds.
    with emit_loop() as exit_loop_unless:
        with emit_if(~has_top_k):
            threshold.set_value(min_p_threshold)
            selector.candidates.is_complete.set_value(False)
            # The entries below 1 / length of the dropped weight cannot sum to it, except by
            # rounding.
            is_last_attempt = share.get_value() * length.convert_to(F32) < _FLAT_RETRY_FACTOR
            with emit_if(~is_last_attempt & ~is_bracketed.get_value()):
                weight = minimum(target.dropped_weight * share.get_value(), 1)
                bound = weighting.compute_min_score(weight, max_score)
                threshold.set_value(maximum(bound, min_p_threshold))
        is_final = Variable.from_value(has_top_k | (threshold.get_value() <= min_p_threshold))
        amount = Variable.from_value(where(is_counting.get_value(), k, kept_amount))
        max_key = Variable.from_value(_encode_key(max_score))
        if bracket:
            with emit_if(is_bracketed.get_value()):
                threshold.set_value(bracket.lower_bound)
                max_key.set_value(
                    minimum(_encode_key(bracket.upper_bound) - 1, max_key.get_value())
                )
                amount.set_value(kept_amount - bracket.amount_above)
                is_final.set_value(False)
        selected, shortfall = selector.select_threshold(
            threshold.get_value(),
            amount.get_value(),
            is_counting.get_value(),
            filters,
            max_key=max_key.get_value(),
        )
        threshold.set_value(selected)
        needs_retry = (shortfall != 0) & ~is_final.get_value()
        exit_loop_unless(where(is_counting.get_value(), has_top_p, needs_retry))
        is_bracketed.set_value(False)
        is_counting.set_value(False)
        is_flat = shortfall > kept_amount >> 1
        factor = where(is_flat, constant(_FLAT_RETRY_FACTOR, F32), _RETRY_FACTOR)
        share.set_value(share.get_value() * factor)
    return maximum(threshold.get_value(), min_p_threshold)
