"""The candidates for a row's threshold: its scores within two bounds, gathered in shared memory.

Only the leaves whose maxima reach the lower bound are read. They stay in the tree's list.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from isorand._core.dsl import (
    BOOL,
    I32,
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    fma,
    where,
)
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.values import call_intrinsic, count_trailing_zeros
from isorand._core.dsl.vectors import bitcast_vector, make_constant_vector, split_lanes
from isorand._core.kernels.token_tree import TokenTree

_MAX_COUNT, _MAX_BYTES = 4096, 28 * 1024
_SINGLETON_MARGIN = 2.0**-10  # relative; it exceeds the rounding errors of a sum and of weights


class _Counter(IntEnum):
    CANDIDATE = 0
    LEAF = 1
    STORED_CANDIDATE = 2  # defined only if the candidates overflow


def pack_lanes(mask: Value) -> Value:
    """Return `mask` as a U32 bit set. A GPU has only seven predicate registers."""
    return bitcast_vector(mask, Type("u", mask.lane_count)).convert_to(U32)


@contextmanager
def iterate_set_lanes(lanes: Value, *vectors: Value) -> Iterator[list[Value]]:
    """On a CPU, emit a loop that yields each lane of `vectors` in the non-empty bit set `lanes`."""
    buffers = [Buffer.allocate_on_stack(x.type, x.lane_count) for x in vectors]
    for buffer, x in zip(buffers, vectors, strict=True):
        buffer.store_value(0, x)
    pending = Variable.from_value(lanes)
    with emit_loop() as exit_loop_unless:
        lanes = pending.get_value()
        yield [x.load_value(count_trailing_zeros(lanes)) for x in buffers]
        pending.set_value(lanes & lanes - 1)
        exit_loop_unless(pending.get_value() != 0)


class CandidateSet:
    """Every `lower_bound` must have a positive weight."""

    def __init__(self, tree: TokenTree, max_score: Value) -> None:
        self._tree, self._group, self._weighting = tree, tree.group, tree.scores.weighting
        self._max_score, block = max_score, tree.group.block
        self.capacity = min(_MAX_COUNT, _MAX_BYTES // max_score.type.size)
        self.scores = block.allocate_buffer("candidates", max_score.type, self.capacity)
        self._counters = block.allocate_buffer("counters", U32, len(_Counter))
        self.count, self.list_length = (Variable.from_value(constant(0, U32)) for _ in range(2))
        self.is_complete = Variable.from_value(constant(False, BOOL))
        # Whether the list is a bracket's, which `gather_scores` then uses as it is.
        self.is_bracketed = Variable.from_value(constant(False, BOOL))

    def reset_counters(self) -> None:
        """Prepare for `list_leaves` or `gather_scores`. A barrier must follow."""
        with emit_if(self._group.is_first_thread):
            for counter in (_Counter.CANDIDATE, _Counter.LEAF):
                self._counters.store_value(counter, constant(0, U32))

    def _reserve_indices(self, counter: _Counter, lanes: Value) -> tuple[Value, Value]:
        """Return the start and the stop of a range with an index for each set bit of `lanes`."""
        count = call_intrinsic("ctpop", lanes)
        if self._group.size > 1:
            start = self._counters.atomic_add(counter, count)
        else:
            start = self._counters.load_value(counter)
            self._counters.store_value(counter, start + count)
        return start, start + count

    def _store_lanes(
        self, lanes: Value, values: Value, index: Value, store_value: Callable[[Value, Value], None]
    ) -> None:
        """Call `store_value` from `index` on, for the `values` in the non-empty bit set `lanes`."""
        if self._group.size > 1:  # a GPU predicates these stores
            for i, value in enumerate(split_lanes(values, values.lane_count)):
                with emit_if(lanes & 1 << i != 0):
                    store_value(index, value)
                index = index + (lanes >> i & 1)
            return
        next_index = Variable.from_value(index)
        with iterate_set_lanes(lanes, values) as (value,):
            store_value(next_index.get_value(), value)
            next_index.set_value(next_index.get_value() + 1)

    def list_leaves(
        self, lower_bound: Value, filter_lanes: Callable[[Value, Value, Value], Value] | None = None
    ) -> None:
        """List the leaves whose maxima reach `lower_bound`.

        `filter_lanes(first_leaf, maxima, lanes)` returns those of the bit set `lanes` to list.
        """

        def store_leaf(index: Value, leaf: Value) -> None:
            self._tree.layout.leaf_list.set_element(index.convert_to(U64), leaf)

        with self._tree.iterate_maxima() as (first, maxima):
            lanes = pack_lanes(maxima >= lower_bound)
            with emit_if(lanes != 0):
                lanes = filter_lanes(first, maxima, lanes) if filter_lanes else lanes
                with emit_if(lanes != 0):
                    leaves = first + make_constant_vector(range(maxima.lane_count), U32)
                    start, _ = self._reserve_indices(_Counter.LEAF, lanes)
                    self._store_lanes(lanes, leaves, start, store_leaf)
        self._group.synchronize_threads()
        self.list_length.set_value(self._counters.load_value(_Counter.LEAF))

    def gather_scores(
        self,
        lower_bound: Value,
        upper_bound: Value,
        has_sums: Value,
        handle_overflow: Callable[[Value], None],
    ) -> None:
        """Store the scores in [`lower_bound`, `upper_bound`].

        `handle_overflow` receives each vector whose scores do not fit, with its other lanes. If the
        summaries have sums, a singleton is not read: that is a leaf whose entries other than its
        maximum together weigh less than `lower_bound` does.
        """
        tree, weighting, counters = self._tree, self._weighting, self._counters

        def append_scores(x: Value) -> None:
            def record_overflow() -> None:
                with emit_if(start <= self.capacity):
                    counters.store_value(_Counter.STORED_CANDIDATE, start)
                handle_overflow(x)

            lanes = pack_lanes((x >= lower_bound) & (x <= upper_bound))
            with emit_if(lanes != 0):
                start, stop = self._reserve_indices(_Counter.CANDIDATE, lanes)
                emit_if_else(
                    stop <= self.capacity,
                    lambda: self._store_lanes(lanes, x, start, self.scores.store_value),
                    record_overflow,
                )

        def append_singletons(first: Value, maxima: Value, lanes: Value) -> Value:
            remaining_lanes = Variable.from_value(lanes)
            with emit_if(has_sums):
                sums = tree.load_summaries(tree.layout.sums, first, maxima.lane_count, 0)
                scales = weighting.compute_weight(maxima, self._max_score)
                is_singleton = fma(sums, 1 + _SINGLETON_MARGIN, -1) * scales < bound_weight
                remaining_lanes.set_value(lanes & ~pack_lanes(is_singleton))
                append_scores(where(is_singleton, maxima, weighting.zero_weight_score))
            return remaining_lanes.get_value()

        with emit_if(~self.is_bracketed.get_value()):
            bound_weight = weighting.compute_weight(lower_bound, self._max_score)
            self.list_leaves(lower_bound, append_singletons)
        with tree.iterate_listed_leaves(self.list_length.get_value()) as batch:
            append_scores(batch.scores)
        self._group.synchronize_threads()
        count, stored_count = (
            counters.load_value(x) for x in (_Counter.CANDIDATE, _Counter.STORED_CANDIDATE)
        )
        self.is_complete.set_value(count <= self.capacity)
        self.count.set_value(where(count <= self.capacity, count, stored_count))

    @contextmanager
    def iterate_scores(self) -> Iterator[Value]:
        """Emit a loop over vectors of the candidates, with `zero_weight_score` past the end."""
        count, lane_count = self.count.get_value(), self._group.get_lane_count(2)
        with self._group.iterate_vectors(count, lane_count) as first:
            offsets = make_constant_vector(range(lane_count), I32)
            is_valid = offsets < (count - first).bitcast_to(I32)
            x = self.scores.load_value(first, lane_count)
            yield where(is_valid, x, self._weighting.zero_weight_score)
