"""Loading the scores of a token tree's leaves, and reducing them in a fixed order.

A leaf is `LEAF_SIZE` consecutive entries. One thread holds it, or several threads of a GPU.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from isorand._core.dsl import (
    BOOL,
    F32,
    U32,
    U64,
    Value,
    constant,
    emit_if,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.control import select_scalar_branch
from isorand._core.dsl.vectors import (
    concatenate_lanes,
    extract_lane,
    make_constant_vector,
    reduce_lanes,
    split_lanes,
)
from isorand._core.kernels.rows import Row
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup
from isorand._core.kernels.token_weights import Scores, load_score

LEAF_SIZE = WARP_SIZE
TILE_SIZE = WARP_SIZE * LEAF_SIZE  # the entries that one work item summarizes
# A padding of one vector gives each of eight threads its own shared-memory banks.
_STAGED_LEAF_PITCH = LEAF_SIZE + 4
# Outside the first pass, this many GPU threads share a leaf, and have so many leaves in flight.
_THREADS_PER_LEAF, _LEAVES_PER_THREAD = 8, 4
BATCH_ENTRY_COUNT = BLOCK_SIZE // _THREADS_PER_LEAF * _LEAVES_PER_THREAD * LEAF_SIZE


class LeafBatch(NamedTuple):
    """One thread's part of an iteration over leaves."""

    scores: Value  # as lanes. On a GPU, they are a part of each of several leaves
    leaf: Value  # U32; the one whose sum `sum_leaves` returns to this thread
    has_leaf: Value  # true for one thread of each leaf


class LeafLoader:
    """Reads the `leaf_count` leaves of `scores`, for the threads of `group` or of its `warp`.

    `removal_masks` has a word for each leaf, whose set bits give entries weight 0.
    """

    def __init__(
        self,
        group: ThreadGroup,
        warp: ThreadGroup,
        scores: Scores,
        leaf_count: Value,
        removal_masks: Row | None,
    ) -> None:
        self._group, self._warp, self._scores = group, warp, scores
        self._leaf_count, self._removal_masks = leaf_count, removal_masks
        self._zero_weight_score = constant(
            scores.weighting.zero_weight_score, scores.weighting.type
        )

    @contextmanager
    def iterate_tile(self, group: ThreadGroup, tile: Value) -> Iterator[tuple[Value, Value]]:
        """Yield each leaf of `tile` and its scores, in either layout of `reduce_leaf`."""
        first_leaf = tile * (TILE_SIZE // LEAF_SIZE)
        stop = minimum(first_leaf + TILE_SIZE // LEAF_SIZE, self._leaf_count)

        def load_leaf(leaf: Value) -> Value:
            length = self._scores.length
            return self._scores.load_scores(LaneRange(leaf * LEAF_SIZE, 1, LEAF_SIZE, length))

        if group.size == 1:
            with emit_range_loop(first_leaf, stop) as leaf:
                yield leaf, load_leaf(leaf)
            return
        if group.size == BLOCK_SIZE:  # the threads past the end repeat the last leaf
            leaf = minimum(first_leaf + group.thread_rank // _THREADS_PER_LEAF, stop - 1)
            yield leaf, self.load_leaves(leaf.convert_to(U32))[0]
            return
        staged_scores = self._load_tile(tile) if self._scores.weighting.type == F32 else None
        with emit_if((leaf := first_leaf + group.thread_rank) < stop):
            yield leaf, load_leaf(leaf) if staged_scores is None else staged_scores

    def _load_tile(self, tile: Value) -> Value:
        """Return this thread's leaf. The warp's loads coalesce at any alignment and dtype."""
        group, lane_id = self._warp, self._warp.thread_rank.convert_to(U32)
        buffer = group.block.allocate_buffer("staged_leaves", F32, BLOCK_SIZE * _STAGED_LEAF_PITCH)
        first = tile * TILE_SIZE + group.thread_rank
        x = self._scores.load_scores(LaneRange(first, WARP_SIZE, LEAF_SIZE, self._scores.length))
        thread_id = group.target.get_thread_id()
        column = buffer.advance_start((thread_id - lane_id) * _STAGED_LEAF_PITCH + lane_id)
        group.synchronize_threads()
        for leaf, score in enumerate(split_lanes(x, LEAF_SIZE)):
            column.store_value(leaf * _STAGED_LEAF_PITCH, score)
        group.synchronize_threads()
        row = buffer.advance_start(thread_id * _STAGED_LEAF_PITCH)
        return concatenate_lanes([row.load_value(i, 4) for i in range(0, LEAF_SIZE, 4)])

    def reduce_leaf(self, x: Value, operation: Callable[[Value, Value], Value]) -> Value:
        """Reduce a leaf that is in the lanes of `x`, or else in those of several threads.

        Both layouts combine entries i and i + 16 first, and so give the same bits.
        """
        distance, x = LEAF_SIZE // x.lane_count, reduce_lanes(x, operation)
        while distance := distance // 2:
            x = operation(x, self._warp.exchange_values(x, distance))
        return x

    def get_entry_offsets(self) -> Value:
        """Return the index within its leaf of each lane that `load_leaves` gives this thread."""
        stride = min(self._warp.size, _THREADS_PER_LEAF)
        first = self._warp.thread_rank.convert_to(U32) % stride
        return first + make_constant_vector(range(0, LEAF_SIZE, stride), U32)

    def apply_removal_mask(self, x: Value, leaf: Value, offsets: Value) -> Value:
        """Return the scores `x` of `leaf`, in which those of removed entries have weight 0."""
        if self._removal_masks is None:
            return x
        mask = self._removal_masks.get_element(leaf.convert_to(U64))
        return where(mask >> offsets & 1 == 0, x, self._zero_weight_score)

    def load_leaves(self, *leaves: Value) -> list[Value]:
        """Load each of the U32 `leaves`, in either layout of `reduce_leaf`."""
        scores, offsets = self._scores, self.get_entry_offsets()
        stride, length = LEAF_SIZE // offsets.lane_count, scores.length
        starts = [leaf * LEAF_SIZE + extract_lane(offsets, 0) for leaf in leaves]

        def load_entries(load_entry: Callable[[Value, int], Value]) -> tuple[Value, ...]:
            return tuple(
                concatenate_lanes([load_entry(start, i) for i in range(0, LEAF_SIZE, stride)])
                for start in starts
            )

        def load_unmasked(start: Value, offset: int) -> Value:
            return scores.load_scores(LaneRange(start.convert_to(U64) + offset, 1, 1, length))

        if stride == 1:
            ranges = (LaneRange(x.convert_to(U64), 1, LEAF_SIZE, length) for x in starts)
            loaded = tuple(map(scores.load_scores, ranges))
        else:  # one branch for all leaves, so that their loads overlap
            loaded = select_scalar_branch(
                reduce(maximum, leaves) < length.convert_to(U32) // LEAF_SIZE,
                lambda: load_entries(load_unmasked),
                lambda: load_entries(lambda start, offset: load_score(scores, start + offset)),
            )
        return [self.apply_removal_mask(*x, offsets) for x in zip(loaded, leaves, strict=True)]

    @contextmanager
    def iterate_batches(
        self, start: Value, stop: Value, get_leaf: Callable[[Value], Value] = lambda index: index
    ) -> Iterator[LeafBatch]:
        """Emit a loop over the leaves `get_leaf(i)`, for the U32 `i` in `range(start, stop)`.

        The scores past the end are `zero_weight_score`.
        """
        if self._warp.size == 1:
            with emit_range_loop(start, stop) as index:
                leaf = get_leaf(index)
                (x,) = self.load_leaves(leaf)
                yield LeafBatch(x, leaf, constant(True, BOOL))
            return
        rank, count = self._group.thread_rank.convert_to(U32), _LEAVES_PER_THREAD
        warp_start = start + rank // WARP_SIZE * (WARP_SIZE // _THREADS_PER_LEAF * count)
        batch_size = self._group.size // _THREADS_PER_LEAF * count
        with emit_range_loop(warp_start, stop, batch_size) as base:
            first = base + rank % WARP_SIZE // _THREADS_PER_LEAF * count
            leaves = [get_leaf(minimum(first + i, stop - 1)) for i in range(count)]
            scores = [
                where(first + i < stop, x, self._zero_weight_score)
                for i, x in enumerate(self.load_leaves(*leaves))
            ]
            slot = rank % _THREADS_PER_LEAF
            has_leaf = (slot < count) & (first + slot < stop)
            yield LeafBatch(concatenate_lanes(scores), self._select_own(leaves), has_leaf)

    def _select_own(self, values: Sequence[Value]) -> Value:
        """Return the value of this thread's `LeafBatch.leaf`, given one for each of its leaves."""
        slot, selected = self._warp.thread_rank.convert_to(U32) % _THREADS_PER_LEAF, values[0]
        for i, value in enumerate(values[1:], start=1):
            selected = where(slot == i, value, selected)
        return selected

    def sum_leaves(self, weights: Value) -> Value:
        """Return the sum of this thread's leaf, for `weights` in the layout of a `LeafBatch`."""
        parts = [weights] if self._warp.size == 1 else split_lanes(weights, _LEAVES_PER_THREAD)
        return self._select_own([self.reduce_leaf(x, operator.add) for x in parts])
