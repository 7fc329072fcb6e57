"""A narrow interval of scores around the top-p threshold of a dense row.

A row is dense if top-p keeps entries of many leaves. Two passes over it leave only a few leaves for
the selection in `kernels.truncation_thresholds`. The first fills a histogram of the weights. The
second takes the interval from that, stores each leaf's weight above it, and lists the leaves that
have a score in it. The selection verifies the interval with exact sums, so it never affects a
result.

On a GPU, several blocks share a row. A job is one pass over one segment, and blocks claim jobs in
order from a counter. A block thus waits only for jobs that running blocks have claimed, and cannot
deadlock however the blocks are scheduled. The block that completes the last job continues the row.
"""

import math
import operator
from enum import IntEnum
from typing import NamedTuple

from isorand._core.dsl import (
    F32,
    I32,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer, update_atomically
from isorand._core.dsl.values import bit_length
from isorand._core.dsl.vectors import reduce_lanes
from isorand._core.dtypes import UINT64
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.quantized_weights import TopPTarget, WeightQuantizer
from isorand._core.kernels.rows import Row
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup
from isorand._core.kernels.token_leaves import LEAF_SIZE
from isorand._core.kernels.token_tree import TokenTree
from isorand._core.kernels.weight_histogram import BIN_BITS, MAX_BIN_COUNT, WeightHistogram

# For a language model, top-p usually keeps only entries that each weigh at least 1 / 2048 of what
# it drops.
SPARSE_DIVISOR = 2048
MIN_DENSE_ROW_LENGTH = 6 * SPARSE_DIVISOR  # that nearly always holds for a shorter row
# A leaf is heavy if it weighs this share of what top-p drops. A lighter leaf counts in proportion.
_HEAVY_LEAF_SHARE = 4 / SPARSE_DIVISOR
# A row is dense if it has this many heavy leaves, or if this share of its leaves is heavy. A CPU
# gains less from the two passes than a GPU does.
_GPU_HEAVY_LEAF_LIMITS, _CPU_HEAVY_LEAF_LIMITS = (1000, 0.5), (1536, 0.75)
_GPU_LIGHT_SHARE = 0.85  # on a GPU, also if those counts amount to this share of the row's weight
# Bin 0 holds the weights above this multiple of the lowest possible threshold, so that the other
# bins divide 8 binades. In a very long row they divide more, up to a share of what top-p drops.
_BINNED_WEIGHT_RATIO, _MIN_FIRST_BIN_SHARE = 250, 2 / SPARSE_DIVISOR
_EDGE_MARGIN = 2.0**-14  # relative; it exceeds the rounding error of a weight
_COMPLETED_JOB = 2**32


class _Field(IntEnum):
    """The U64 words that precede the bins."""

    JOB_COUNTS = 0  # of claimed jobs in the low half, and of completed ones in the high half
    AMOUNT_ABOVE = 1
    LEAF_COUNT = 2


_HEADER_WORD_COUNT = 4  # keeps the bins aligned
BRACKET_WORD_COUNT = _HEADER_WORD_COUNT + MAX_BIN_COUNT


class Bracket(NamedTuple):
    """The scores in [`lower_bound`, `upper_bound`), which is empty unless the row is dense."""

    lower_bound: Value
    upper_bound: Value
    amount_above: Value  # the quantized weight of the scores from `upper_bound` up
    leaf_count: Value  # U32; the length of the tree's list


class _BinScale(NamedTuple):
    """Bins of F32 weights in descending order, which are uniform in the weights' U32 bits."""

    max_bits: Value  # bin 0 holds all larger weights
    shift: Value

    @classmethod
    def from_dropped_weight(cls, dropped_weight: Value, length: Value) -> "_BinScale":
        # The entries below 1 / length of the dropped weight cannot sum to it.
        min_weight = dropped_weight * (1 - 2**-8) / length.convert_to(U32).convert_to(F32)
        min_first_weight = dropped_weight * _MIN_FIRST_BIN_SHARE
        max_weight = maximum(min_weight * _BINNED_WEIGHT_RATIO, min_first_weight)
        max_bits = minimum(max_weight, 1).bitcast_to(U32)
        width = max_bits - min_weight.bitcast_to(U32)
        return cls(max_bits, maximum(bit_length(width), BIN_BITS) - BIN_BITS)

    def compute_indices(self, weights: Value) -> Value:
        distances = self.max_bits.bitcast_to(I32) - weights.convert_to(F32).bitcast_to(I32)
        return maximum((distances >> self.shift.bitcast_to(I32)) + 1, 0).bitcast_to(U32)

    def compute_lower_edge(self, index: Value) -> Value:
        return (self.max_bits - (index << self.shift)).bitcast_to(F32)


def clear_bracket(group: ThreadGroup, address: Value, tile: Value, tile_count: Value) -> None:
    """Store 0 in the share of a row's words, at `address`, that belongs to `tile`."""
    share = (constant(BRACKET_WORD_COUNT, U32) // tile_count.convert_to(U32) + 1).convert_to(U64)
    stop = minimum((tile + 1) * share, BRACKET_WORD_COUNT)
    with group.iterate_range(tile * share, stop, group.get_lane_count(1)) as lane_range:
        Row(address, UINT64).store_range(lane_range, constant(0, U64))


class BracketSearch:
    """The search in one row, whose `BRACKET_WORD_COUNT` cleared words are at `address`."""

    def __init__(
        self,
        tree: TokenTree,
        histogram: WeightHistogram,
        address: Value,
        max_score: Value,
        target: TopPTarget,
    ) -> None:
        self._tree, self._group, self._weighting = tree, tree.group, tree.scores.weighting
        self._histogram, self._max_score, self._target = histogram, max_score, target
        self._words, self._quantizer = Row(address, UINT64), WeightQuantizer(tree.scores.length)
        self._bounds = [Variable.from_value(max_score) for _ in range(2)]
        self._amount_above = Variable.from_value(constant(0, U64))
        self._leaf_count = Variable.from_value(constant(0, U32))

    def get_bracket(self) -> Bracket:
        fields = *self._bounds, self._amount_above, self._leaf_count
        return Bracket._make(x.get_value() for x in fields)

    def is_row_dense(self) -> Value:
        tree, target, on_gpu = self._tree, self._target, self._group.size > 1
        heavy_weight = target.dropped_weight * _HEAVY_LEAF_SHARE
        max_count, max_share = _GPU_HEAVY_LEAF_LIMITS if on_gpu else _CPU_HEAVY_LEAF_LIMITS
        leaf_count = tree.layout.leaf_count.convert_to(I32).convert_to(F32)
        limit = minimum(leaf_count * max_share, max_count) * heavy_weight
        if on_gpu:  # the few leaves of each lane count as one, which saves a pass
            capped_weights = minimum(target.partial_weights, heavy_weight)
            limit = minimum(limit, target.total_weight * _GPU_LIGHT_SHARE)
            return self._group.reduce_values(capped_weights, operator.add) > limit
        total = Variable.from_value(constant(0, F32), tree.lane_count)
        with tree.iterate_untruncated_weights(self._max_score) as (_, weights):
            total.set_value(total.get_value() + minimum(weights.convert_to(F32), heavy_weight))
        return reduce_lanes(total.get_value(), operator.add) > limit

    def run_jobs(self, segments: Axis) -> Value:
        """Run jobs until none is left. Return whether this worker completed the last one."""
        segment_count, segment_length = segments.length, segments.stride
        length, increment = self._tree.scores.length, Variable.from_value(constant(1, U64))
        scale = _BinScale.from_dropped_weight(self._target.dropped_weight, length)
        with emit_loop() as exit_loop_unless:
            counts = self._claim_job(increment.get_value(), segment_count)
            job = counts % _COMPLETED_JOB - 1
            exit_loop_unless(job < 2 * segment_count)
            is_first_pass = job < segment_count
            start = where(is_first_pass, job, job - segment_count) * segment_length
            stop = minimum(start + segment_length, length)
            emit_if_else(
                is_first_pass,
                lambda: self._fill_histogram(scale, start, stop),
                lambda: self._split_entries(scale, start, stop),
            )
            increment.set_value(1 + _COMPLETED_JOB)
        has_run_job = increment.get_value() > 1
        is_last: Value = has_run_job & (counts // _COMPLETED_JOB == 2 * segment_count)
        with emit_if(is_last):
            self._amount_above.set_value(self._load_field(_Field.AMOUNT_ABOVE))
            self._leaf_count.set_value(self._load_field(_Field.LEAF_COUNT).convert_to(U32))
        return is_last

    def _load_field(self, field: _Field) -> Value:
        return Buffer.from_address(self._words.address, U64).load_value(field.value, volatile=True)

    def _add_to_field(self, field: _Field, amount: Value) -> Value:
        return update_atomically("add", self._words.get_address(field.value), amount)

    def _claim_job(self, increment: Value, segment_count: Value) -> Value:
        """Return the job counts after `increment`. For a second pass, wait for the histogram."""
        group = self._group
        result = group.block.allocate_buffer("job_counts", U64, 1)
        group.synchronize_threads()
        with emit_if(group.is_first_thread):
            with emit_if(increment > 1):
                group.target.order_global_accesses()
            counts = self._add_to_field(_Field.JOB_COUNTS, increment) + increment
            result.store_value(0, counts)
            with emit_if(counts % _COMPLETED_JOB > segment_count):
                latest_counts = Variable.from_value(counts)
                with emit_loop() as exit_loop_unless:
                    exit_loop_unless(latest_counts.get_value() // _COMPLETED_JOB < segment_count)
                    latest_counts.set_value(self._load_field(_Field.JOB_COUNTS))
                group.target.order_global_accesses()
        group.synchronize_threads()
        return result.load_value(0)

    def _fill_histogram(self, scale: _BinScale, start: Value, stop: Value) -> None:
        """Add the entries in `range(start, stop)` to the row's bins."""
        group, histogram = self._group, self._histogram

        def compute_terms(lane_range: LaneRange) -> tuple[Value, Value, Value]:
            x = self._tree.scores.load_scores(lane_range)
            weights = self._weighting.compute_weight(x, self._max_score)
            indices = scale.compute_indices(weights)
            return indices, self._quantizer.quantize_weight(weights), indices < MAX_BIN_COUNT

        histogram.clear_bins(constant(MAX_BIN_COUNT, U32))
        histogram.add_range(start, stop, compute_terms)
        group.synchronize_threads()
        with group.iterate_vectors(constant(MAX_BIN_COUNT, U32), 1) as index:
            amount = histogram.bins.load_value(index)
            with emit_if(amount != 0):
                address = self._words.get_address(index.convert_to(U64) + _HEADER_WORD_COUNT)
                update_atomically("add", address, amount)

    def _split_entries(self, scale: _BinScale, start: Value, stop: Value) -> None:
        """Find the interval from the complete histogram, and apply it to `range(start, stop)`."""
        bins = Buffer.from_address(self._words.get_address(_HEADER_WORD_COUNT), U64)
        found = self._histogram.find_bin(
            bins, constant(MAX_BIN_COUNT, U32), lambda _: self._target.kept_amount, 8
        )
        with emit_if(found.shortfall == 0):
            index = found.bin_index.convert_to(U32)
            weights = (
                scale.compute_lower_edge(index) * (1 - _EDGE_MARGIN),
                where(index == 0, 2, scale.compute_lower_edge(index - 1) * (1 + _EDGE_MARGIN)),
            )
            for bound, weight in zip(self._bounds, weights, strict=True):
                bound.set_value(self._weighting.compute_min_score(weight, self._max_score))
            self._split_leaves(start, stop)

    def _split_leaves(self, start: Value, stop: Value) -> None:
        tree, amount = self._tree, Variable.from_value(constant(0, U64))
        lower_bound, upper_bound = (x.get_value() for x in self._bounds)
        # The last segment also stores the weights of the padding.
        is_last_segment = stop == tree.scores.length
        stop_leaf = where(is_last_segment, tree.layout.leaf_count, stop // LEAF_SIZE)
        with emit_if(is_last_segment):
            padding = tree.layout.leaf_count, tree.layout.padded_leaf_count
            with self._group.iterate_range(*padding, 1) as leaves:
                tree.layout.leaf_weights.set_element(leaves.first, lower_bound.make_constant(0))
        first_leaf = (start // LEAF_SIZE).convert_to(U32)
        with tree.leaves.iterate_batches(first_leaf, stop_leaf.convert_to(U32)) as batch:
            x = batch.scores
            weights = where(x < upper_bound, 0, self._weighting.compute_weight(x, self._max_score))
            amounts = self._quantizer.quantize_weight(weights)
            amount.set_value(amount.get_value() + reduce_lanes(amounts, operator.add))
            # An infinite sum marks a leaf of the list, whose weight is computed again later.
            weight = tree.leaves.sum_leaves(
                where(
                    x < upper_bound, where(x < lower_bound, x.make_constant(0), math.inf), weights
                )
            )
            with emit_if(batch.has_leaf):
                tree.layout.leaf_weights.set_element(batch.leaf.convert_to(U64), weight)
                with emit_if(weight == math.inf, likely=False):
                    index = self._add_to_field(_Field.LEAF_COUNT, constant(1, U64))
                    tree.layout.leaf_list.set_element(index, batch.leaf)
        warp_amount = tree.warp.reduce_values(amount.get_value(), operator.add)
        with emit_if(tree.warp.is_first_thread):
            self._add_to_field(_Field.AMOUNT_ABOVE, warp_amount)
