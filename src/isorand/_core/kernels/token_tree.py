"""The tree of weight sums from which a token is drawn, in the workspace of one row.

A leaf is `LEAF_SIZE` consecutive entries, a branch is `fanout` consecutive leaves, and the root
holds all branches. One pass over the scores summarizes each leaf relative to its own maximum. All
later steps read those summaries, and only the few leaves that they select. Every float sum has a
fixed order, which is the same for each target and group size.
"""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

from isorand._core.dsl import (
    BOOL,
    I32,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dsl.control import reduce_any, select_scalar_branch
from isorand._core.dsl.memory import Buffer, load_value
from isorand._core.dsl.vectors import (
    concatenate_lanes,
    make_constant_vector,
    reduce_lanes,
    split_lanes,
)
from isorand._core.dtypes import UINT32, DType
from isorand._core.engines.counter_layout import PositionWordSource
from isorand._core.kernels.exponential_race import (
    CHILDREN_PER_BLOCK,
    WeightLoader,
    count_thread_children,
    sample_path,
)
from isorand._core.kernels.rows import Row
from isorand._core.kernels.target import WARP_SIZE
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.token_leaves import LEAF_SIZE, TILE_SIZE, LeafBatch, LeafLoader
from isorand._core.kernels.token_weights import Scores, load_score, select_larger

HEADER_LENGTH = 8  # the elements that precede a tree's weights, for `kernels.categorical`
_BRANCH_STEP = 8 * CHILDREN_PER_BLOCK  # the leaf weights of a branch whose loads overlap on a GPU


def _view_as_buffer(array: Row) -> Buffer:
    return Buffer.from_address(array.address, array.dtype.storage_type)


class TreeLayout:
    """The arrays of a tree. `address` may have a lane for each of several rows.

    After the header come the weights of the leaves and of the branches, padded with zeros to whole
    blocks of children. Then come the leaves' maxima and sums, a list of leaves, and their masks.
    """

    def __init__(
        self, group: ThreadGroup, address: Value, dtype: DType, length: Value, fanout: Value
    ) -> None:
        self._warp = group.create_warp_group()
        self._length = length
        self.fanout, self.leaf_count = fanout, (length + LEAF_SIZE - 1) // LEAF_SIZE
        # `fanout` is a power of two, so a mask rounds up to its multiples.
        self.padded_leaf_count = self.leaf_count + fanout - 1 & -fanout
        self.branch_count = self.padded_leaf_count.convert_to(U32) // fanout.convert_to(U32)
        self.padded_branch_count = (
            self.branch_count.convert_to(U64) + CHILDREN_PER_BLOCK - 1 & -CHILDREN_PER_BLOCK
        )
        self.header = Row(address, dtype)
        self.leaf_weights = Row(self.header.get_address(HEADER_LENGTH), dtype)
        self.branch_weights = Row(self.leaf_weights.get_address(self.padded_leaf_count), dtype)
        self.maxima = Row(self.branch_weights.get_address(self.padded_branch_count), dtype)
        self.sums = Row(self.maxima.get_address(self.padded_leaf_count), dtype)
        self.leaf_list = Row(self.sums.get_address(self.padded_leaf_count), UINT32)
        self.removal_masks = Row(self.leaf_list.get_address(self.padded_leaf_count), UINT32)

    def locate_weights(self, level: Value, node: Value, first_child: Value) -> Value:
        """Return the address of the weight of a child of `node`, on level 1 or 2."""
        # The weights of the branches follow those of the leaves, like one more branch's.
        first = (node + where(level == 1, 0, self.branch_count)) * self.fanout.convert_to(U32)
        return self.leaf_weights.get_address((first + first_child).convert_to(U64))

    def sample_entry(
        self, words: PositionWordSource, load_weights: WeightLoader, is_active: Value
    ) -> Value:
        """Run `sample_path`, without the levels that have one node."""
        return sample_path(
            self._warp, words, self.level_count, self.get_child_count, load_weights, is_active
        )

    def get_child_count(self, level: Value) -> Value:
        fanout, entry_count = (
            x.convert_to(U32) for x in (self.fanout, minimum(self._length, LEAF_SIZE))
        )
        return where(level == 0, entry_count, where(level == 1, fanout, self.branch_count))

    @property
    def level_count(self) -> Value:
        return 1 + (self.leaf_count > 1).convert_to(U32) + (self.branch_count > 1).convert_to(U32)

    def load_weight_block(self, address: Value, count: int = CHILDREN_PER_BLOCK) -> Value:
        """Load `count` weights from the scalar `address`."""
        type = self.header.dtype.storage_type
        alignment = self._warp.target.get_vector_alignment(count * type.size)
        return load_value(address, type, count, align=alignment)

    def sum_weights(self, first: Value, count: Value) -> Value:
        """Return the sum of `count` leaf or branch weights, a multiple of `CHILDREN_PER_BLOCK`."""
        zero = constant(0, self.header.dtype.storage_type)
        sums = Variable.from_value(zero, CHILDREN_PER_BLOCK)
        with emit_range_loop(first, first + count, CHILDREN_PER_BLOCK) as index:
            weights = self.load_weight_block(self.leaf_weights.get_address(index))
            sums.set_value(sums.get_value() + weights)
        return reduce_lanes(sums.get_value(), operator.add)


class Truncation(NamedTuple):
    """The effect of a row's filters."""

    is_active: Value
    threshold: Value  # the smallest score that is kept
    # U32. The tree's list has every leaf that keeps more than its maximum,
    list_length: Value
    has_unlisted_weights: Value  # unless the weights of the other leaves are already stored


class TokenTree:
    """The tree at `address`, which the threads of `group` compute together."""

    def __init__(
        self,
        group: ThreadGroup,
        scores: Scores,
        address: Value,
        fanout: Value,
        has_removal_masks: bool = False,
    ) -> None:
        self.group, self.scores, self._weighting = group, scores, scores.weighting
        self.layout = TreeLayout(group, address, scores.weighting.dtype, scores.length, fanout)
        self.warp = group.create_warp_group()
        removal_masks = self.layout.removal_masks if has_removal_masks else None
        self.leaves = LeafLoader(group, self.warp, scores, self.layout.leaf_count, removal_masks)
        self._zero_weight_score = constant(self._weighting.zero_weight_score, self._weighting.type)
        self.lane_count = group.get_lane_count(CHILDREN_PER_BLOCK)

    @property
    def is_in_first_warp(self) -> Value:
        return self.group.thread_rank < self.warp.size

    def summarize_tile(self, tile: Value, needs_sums: Value | None = None) -> None:
        """Store the maximum of each leaf in `tile`, and its sum if `needs_sums` is None or true."""
        with self.leaves.iterate_tile(self.group, tile) as (leaf, x):
            self._store_summary(leaf, x, constant(True, BOOL) if needs_sums is None else needs_sums)

    def summarize_row(self) -> None:
        """Store the maximum and the sum of every leaf, for all threads of the group to read."""
        first_tile = self.group.thread_rank // self.warp.size
        tile_count = (self.scores.length + TILE_SIZE - 1) // TILE_SIZE
        with (
            emit_range_loop(first_tile, tile_count, self.group.size // self.warp.size) as tile,
            self.leaves.iterate_tile(self.warp, tile) as (leaf, x),
        ):
            self._store_summary(leaf, x, constant(True, BOOL))
        self.group.synchronize_threads()

    def _store_summary(self, leaf: Value, x: Value, needs_sum: Value) -> None:
        max_score = self.leaves.reduce_leaf(x, select_larger)
        self.layout.maxima.set_element(leaf, max_score)
        with emit_if(needs_sum):
            sum_lanes = partial(self.leaves.reduce_leaf, operation=operator.add)
            can_branch = x.lane_count == LEAF_SIZE  # otherwise the sum needs the whole warp
            total = self._weighting.compute_weight(x, max_score, sum_lanes, can_branch)
            self.layout.sums.set_element(leaf, total)

    def load_summaries(self, array: Row, first: Value, lane_count: int, fill: float) -> Value:
        """Load consecutive leaves from the aligned U32 `first` on, with `fill` past the last."""
        count = (self.layout.leaf_count.convert_to(U32) - first).bitcast_to(I32)
        is_valid = make_constant_vector(range(lane_count), I32) < count
        return where(is_valid, _view_as_buffer(array).load_value(first, lane_count), fill)

    @contextmanager
    def iterate_maxima(self) -> Iterator[tuple[Value, Value]]:
        """Emit a loop that yields a U32 leaf, and the maxima of `lane_count` leaves from it on.

        It includes the padding, so that no access needs a mask. The last vector of 16 lanes can
        extend 8 elements into the next array: for the leaves' weights, that is the branches'.
        """
        layout, lane_count = self.layout, self.lane_count
        with self.group.iterate_vectors(layout.padded_leaf_count, lane_count) as first:
            fill = self._weighting.zero_weight_score
            yield first, self.load_summaries(layout.maxima, first, lane_count, fill)

    def iterate_listed_leaves(self, list_length: Value) -> AbstractContextManager[LeafBatch]:
        leaf_list = self.layout.leaf_list
        return self.leaves.iterate_batches(
            constant(0, U32), list_length, lambda i: leaf_list.get_element(i.convert_to(U64))
        )

    def find_max_score(self) -> Value:
        running_max = Variable.from_value(self._zero_weight_score, self.lane_count)
        with self.iterate_maxima() as (_, maxima):
            running_max.set_value(select_larger(maxima, running_max.get_value()))
        return self.group.reduce_values(running_max.get_value(), select_larger)

    def find_first_index(self, max_score: Value) -> Value:
        """Return the U32 index of the first entry that equals `max_score`."""
        first_leaf = Variable.from_value(constant(-1, U32), self.lane_count)
        with self.iterate_maxima() as (first, maxima):
            leaves = first + make_constant_vector(range(self.lane_count), U32)
            matches = where(maxima == max_score, leaves, -1)
            first_leaf.set_value(minimum(matches, first_leaf.get_value()))
        leaf = self.group.reduce_values(first_leaf.get_value(), minimum)
        (x,) = self.leaves.load_leaves(leaf)
        offsets = where(x == max_score, self.leaves.get_entry_offsets(), LEAF_SIZE)
        return leaf * LEAF_SIZE + self.leaves.reduce_leaf(offsets, minimum)

    @contextmanager
    def iterate_untruncated_weights(self, max_score: Value) -> Iterator[tuple[Value, Value]]:
        """Like `iterate_maxima`, but yield the leaves' weights."""
        weighting = self._weighting
        with self.iterate_maxima() as (first, maxima):
            sums = self.load_summaries(self.layout.sums, first, self.lane_count, 0)
            scales = weighting.compute_weight(weighting.clamp_reference(maxima), max_score)
            yield first, sums * scales

    def compute_node_weights(self, max_score: Value, truncation: Truncation | None = None) -> None:
        """Store the weights of all leaves and branches, relative to the row's `max_score`."""
        group, layout = self.group, self.layout

        def store_untruncated_weights() -> None:
            with self.iterate_untruncated_weights(max_score) as (first, weights):
                _view_as_buffer(layout.leaf_weights).store_value(first, weights)

        if truncation is None:
            store_untruncated_weights()
        else:
            emit_if_else(
                truncation.is_active,
                lambda: self._store_truncated_weights(max_score, truncation),
                store_untruncated_weights,
            )
        group.synchronize_threads()
        self._store_branch_weights()
        group.synchronize_threads()

    def _store_branch_weights(self) -> None:
        group, layout = self.group, self.layout
        if group.size == 1:
            with emit_range_loop(constant(0, U64), layout.padded_branch_count) as branch:
                count = where(branch < layout.branch_count.convert_to(U64), layout.fanout, 0)
                weight = layout.sum_weights(branch * layout.fanout, count)
                layout.branch_weights.set_element(branch, weight)
            return
        # Two threads share a branch, and whole warps exchange their sums.
        padded_count = layout.padded_branch_count.convert_to(U32)
        with group.iterate_vectors(2 * padded_count + WARP_SIZE - 1 & -WARP_SIZE, 1) as index:
            sums = self._sum_half_branch(index // 2, index % 2)
            lanes = split_lanes(sums, sums.lane_count)
            pair_sums = concatenate_lanes([x + self.warp.exchange_values(x, 1) for x in lanes])
            weight = reduce_lanes(pair_sums, operator.add)
            with emit_if(index // 2 < padded_count):
                layout.branch_weights.set_element((index // 2).convert_to(U64), weight)

    def _sum_half_branch(self, branch: Value, half: Value) -> Value:
        """Return half 0 or 1 of the lanes that `TreeLayout.sum_weights` reduces for `branch`."""
        layout, lane_count = self.layout, CHILDREN_PER_BLOCK // 2
        fanout, leaf_weights = layout.fanout.convert_to(U32), _view_as_buffer(layout.leaf_weights)
        start = branch * fanout + half * lane_count
        stop = where(branch < layout.branch_count, start + fanout, start)
        sums = Variable.from_value(constant(0, self._weighting.type), lane_count)
        with emit_range_loop(start, stop, _BRANCH_STEP) as first:
            for leaf in (first + i for i in range(0, _BRANCH_STEP, CHILDREN_PER_BLOCK)):
                x = leaf_weights.load_value(minimum(leaf, stop - CHILDREN_PER_BLOCK), lane_count)
                sums.set_value(sums.get_value() + where(leaf < stop, x, 0))
        return sums.get_value()

    def _store_truncated_weights(self, max_score: Value, truncation: Truncation) -> None:
        leaf_weights = self.layout.leaf_weights
        with emit_if(~truncation.has_unlisted_weights), self.iterate_maxima() as (first, maxima):
            weights = Variable.from_value(max_score.make_constant(0), self.lane_count)
            with emit_if(reduce_any(maxima >= truncation.threshold)):
                weights.set_value(self._compute_kept_weight(maxima, max_score, truncation))
            _view_as_buffer(leaf_weights).store_value(first, weights.get_value())
        self.group.synchronize_threads()
        with self.iterate_listed_leaves(truncation.list_length) as batch:
            weight = self.leaves.sum_leaves(
                self._compute_kept_weight(batch.scores, max_score, truncation)
            )
            with emit_if(batch.has_leaf):
                leaf_weights.set_element(batch.leaf.convert_to(U64), weight)

    def _compute_kept_weight(
        self, x: Value, max_score: Value, truncation: Truncation | None
    ) -> Value:
        weight = self._weighting.compute_weight(x, max_score)
        return weight if truncation is None else where(x < truncation.threshold, 0, weight)

    def compute_total_weight(self) -> Value:
        """Return the sum of the stored branch weights."""
        layout = self.layout
        return layout.sum_weights(layout.padded_leaf_count, layout.padded_branch_count)

    def draw_index(
        self, words: PositionWordSource, max_score: Value, truncation: Truncation | None = None
    ) -> Value:
        """Draw the U32 index of an entry from the stored weights. One whole warp must call it."""
        count = count_thread_children(self.warp)

        def load_entry_weights(leaf: Value, first_offset: Value) -> tuple[Value, ...]:
            scores = [
                self.leaves.apply_removal_mask(
                    load_score(self.scores, leaf * LEAF_SIZE + i), leaf, i
                )
                for i in (first_offset + j for j in range(count))
            ]
            weights = self._compute_kept_weight(concatenate_lanes(scores), max_score, truncation)
            return tuple(split_lanes(weights, count))

        def load_weights(level: Value, node: Value, first: Value) -> tuple[Value, ...]:
            address = self.layout.locate_weights(level, node, first)
            return select_scalar_branch(
                level == 0,
                lambda: load_entry_weights(node, first),
                lambda: tuple(split_lanes(self.layout.load_weight_block(address, count), count)),
            )

        return self.layout.sample_entry(words, load_weights, constant(True, BOOL))

    def clear_removal_masks(self) -> None:
        with self.group.iterate_range(0, self.layout.leaf_count, self.lane_count) as leaves:
            self.layout.removal_masks.store_range(leaves, constant(0, U32))
        self.group.synchronize_threads()

    def remove_entry(self, index: Value) -> None:
        """Give the entry at the first warp's U32 `index` weight 0, and summarize its leaf again."""
        leaf, masks = index // LEAF_SIZE, self.layout.removal_masks
        self.group.synchronize_threads()
        with emit_if(self.group.is_first_thread):
            mask = masks.get_element(leaf.convert_to(U64))
            masks.set_element(leaf.convert_to(U64), mask | 1 << index % LEAF_SIZE)
        with emit_if(self.is_in_first_warp):
            self.warp.synchronize_threads()
            (x,) = self.leaves.load_leaves(leaf)
            self._store_summary(leaf.convert_to(U64), x, constant(True, BOOL))
        self.group.synchronize_threads()
