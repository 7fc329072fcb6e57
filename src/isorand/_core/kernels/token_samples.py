"""The kernel that draws any number of indices from each row, with a thread or a lane for each.

On a CPU, runs of consecutive positions take the fast path of `race_batch.py` first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from isorand._core.dsl import (
    I32,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.control import select_scalar_branch
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.vectors import (
    concatenate_lanes,
    make_constant_vector,
    reduce_lanes,
    shuffle_lanes,
    split_lanes,
)
from isorand._core.engines.counter_layout import PositionWordSource
from isorand._core.kernels.array_access import VectorStep
from isorand._core.kernels.categorical import INVALID_ROW, RANDOM_INDEX, TokenArguments, TreeHeader
from isorand._core.kernels.exponential_race import CHILDREN_PER_BLOCK, sample_path
from isorand._core.kernels.race_batch import BATCH_SIZE, MAX_CHILD_COUNT, RaceBatch
from isorand._core.kernels.rows import ElementsArgument, Row, SamplePositions
from isorand._core.kernels.target import FallbackQueue, TilingConfig
from isorand._core.kernels.thread_groups import SINGLE_THREAD, LaneRange, ThreadGroup
from isorand._core.kernels.token_leaves import LEAF_SIZE
from isorand._core.kernels.token_tree import TreeLayout
from isorand._core.kernels.token_weights import ArrayScores, load_score, select_larger
from isorand._core.kernels.tracing import KernelContext

_TILE_SIZE = 10 * BATCH_SIZE  # the samples that share a fallback queue, which is on the stack
_MIN_BATCH_SIZE = 16  # the exact path is faster for fewer samples


def _transpose_blocks(blocks: Sequence[Value]) -> list[Value]:
    """Convert a block of children for each lane to a value for each child."""
    if len(blocks) == 1:
        return split_lanes(blocks[0], CHILDREN_PER_BLOCK)
    vectors, size = list(blocks), CHILDREN_PER_BLOCK
    if len(blocks) > size:
        parts = _transpose_blocks(blocks[:size]), _transpose_blocks(blocks[size:])
        return [concatenate_lanes(pair) for pair in zip(*parts, strict=True)]
    for distance in (4, 2, 1):
        low = [j + size - distance if j & distance else j for j in range(size)]
        high = [j + size if j & distance else j + distance for j in range(size)]
        for i in (i for i in range(size) if not i & distance):
            pair = vectors[i], vectors[i + distance]
            vectors[i], vectors[i + distance] = (
                shuffle_lanes(low, *pair),
                shuffle_lanes(high, *pair),
            )
    return vectors


def _load_children(scores: ArrayScores, first: Value) -> list[Value]:
    """Load `CHILDREN_PER_BLOCK` scores from the U32 `first` on. Each lane has its row and index."""
    lane_count = max(scores.row.address.lane_count, first.lane_count)
    if lane_count == 1:
        return [load_score(scores, first + i) for i in range(CHILDREN_PER_BLOCK)]
    addresses, starts = (
        split_lanes(x.broadcast_lanes(lane_count), lane_count) for x in (scores.row.address, first)
    )
    return _transpose_blocks(
        [
            scores._replace(row=scores.row._replace(address=address)).load_scores(
                LaneRange(start.convert_to(U64), 1, CHILDREN_PER_BLOCK, scores.length)
            )
            for address, start in zip(addresses, starts, strict=True)
        ]
    )


def _sample_tree(
    group: ThreadGroup, arguments: TokenArguments, row: Value, words: PositionWordSource
) -> Value:
    layout, lane_count = arguments.create_layout(group, row), words.position.lane_count
    header = TreeHeader.from_memory(layout.header)

    def load_blocks(addresses: Value) -> tuple[Value, ...]:
        lanes = split_lanes(addresses, addresses.lane_count)
        blocks = _transpose_blocks([layout.load_weight_block(address) for address in lanes])
        return tuple(x.broadcast_lanes(lane_count) for x in blocks)

    def compute_entry_weights(leaf: Value, first: Value) -> tuple[Value, ...]:
        scores = arguments.read_scores(row, header.temperature)
        children = _load_children(scores, leaf * LEAF_SIZE + first)
        return tuple(header.compute_kept_weight(scores.weighting, x) for x in children)

    def load_weights(level: Value, node: Value, first: Value) -> tuple[Value, ...]:
        return select_scalar_branch(
            level == 0,
            lambda: compute_entry_weights(node, first),
            lambda: load_blocks(layout.locate_weights(level, node, first)),
        )

    def load_stored_weights(level: Value, node: Value, first: Value) -> tuple[Value, ...]:
        def load_children(parent: Value) -> tuple[Value, ...]:
            entry = (parent * LEAF_SIZE + first).convert_to(U64)
            entry_address = arguments.entries[row].get_address(entry)
            return load_blocks(
                where(level == 0, entry_address, layout.locate_weights(level, parent, first))
            )

        if row.lane_count == lane_count:
            return load_children(node)
        # All lanes start at the same root, whose weights need no transposition.
        return select_scalar_branch(
            level == layout.level_count - 1,
            lambda: load_children(constant(0, U32)),
            lambda: load_children(node),
        )

    is_random = header.fixed_index == RANDOM_INDEX
    loader = load_stored_weights if arguments.has_final_weights else load_weights
    index = layout.sample_entry(words, loader, is_random)
    return where(is_random, index.bitcast_to(I32), header.fixed_index)


def _sample_leaf(
    group: ThreadGroup, arguments: TokenArguments, row: Value, words: PositionWordSource
) -> Value:
    """Sample from a row that is one leaf and has no filters, and so needs no tree."""
    scores, length = arguments.read_scores(row), arguments.length.convert_to(U32)
    weighting = scores.weighting
    running_max = Variable.from_value(
        constant(weighting.zero_weight_score, weighting.type), row.lane_count
    )
    first_max_index = Variable.from_value(constant(0, U32), row.lane_count)
    with emit_range_loop(constant(0, U32), length, CHILDREN_PER_BLOCK) as first:
        for i, x in enumerate(_load_children(scores, first)):
            is_larger = x > running_max.get_value()
            first_max_index.set_value(where(is_larger, first + i, first_max_index.get_value()))
            running_max.set_value(select_larger(x, running_max.get_value()))
    max_score = running_max.get_value()

    def load_weights(_level: Value, _node: Value, first: Value) -> tuple[Value, ...]:
        return tuple(weighting.compute_weight(x, max_score) for x in _load_children(scores, first))

    is_valid = weighting.is_valid_row(max_score)
    is_random = is_valid & (weighting.temperature != 0)
    index = sample_path(group, words, constant(1, U32), lambda _: length, load_weights, is_random)
    index = where(is_random, index, first_max_index.get_value())
    return where(is_valid, index.bitcast_to(I32), INVALID_ROW)


class _BatchSampler:
    """Gives `batch` the weights of its samples. Without `get_row(sample)`, there is one row."""

    def __init__(
        self,
        group: ThreadGroup,
        arguments: TokenArguments,
        batch: RaceBatch,
        get_row: Callable[[Value], Value] | None,
    ) -> None:
        self._group, self._arguments, self._batch = group, arguments, batch
        self._leaves = Buffer.allocate_on_stack(arguments.weight_type, BATCH_SIZE * LEAF_SIZE)
        self._rows = None
        if get_row:
            self._rows = Buffer.allocate_on_stack(U64, BATCH_SIZE)
            with batch.iterate_samples() as sample:
                self._rows.store_value(sample, get_row(sample))

    def _get_row(self, sample: Value, lane_count: int = 1) -> Value:
        return self._rows.load_value(sample, lane_count) if self._rows else constant(0, U64)

    def _create_layout(self, sample: Value, lane_count: int = 1) -> TreeLayout:
        return self._arguments.create_layout(self._group, self._get_row(sample, lane_count))

    def _store_leaf(
        self, sample: Value, leaf: Value, scores: ArrayScores, get_weight: Callable[[Value], Value]
    ) -> Value:
        """Store `get_weight` of each score in the U32 `leaf`, and return the address."""
        weights, first = self._leaves.advance_start(sample * LEAF_SIZE), leaf * LEAF_SIZE
        count = minimum(scores.length, LEAF_SIZE)
        with emit_range_loop(constant(0, U64), count, CHILDREN_PER_BLOCK) as offset:
            entries = LaneRange(
                first.convert_to(U64) + offset, 1, CHILDREN_PER_BLOCK, scores.length
            )
            weights.store_value(offset, get_weight(scores.load_scores(entries)))
        return weights.get_address()

    def _store_short_row(self, sample: Value) -> Value:
        """Return the address of the row's weights, which are 0 unless its index is random."""
        scores = self._arguments.read_scores(self._get_row(sample))
        weighting = scores.weighting
        running_max = Variable.from_value(
            constant(weighting.zero_weight_score, weighting.type), CHILDREN_PER_BLOCK
        )
        with self._group.iterate_range(0, scores.length, CHILDREN_PER_BLOCK) as entries:
            x = scores.load_scores(entries)
            running_max.set_value(select_larger(x, running_max.get_value()))
        max_score = reduce_lanes(running_max.get_value(), select_larger)
        is_random = weighting.is_valid_row(max_score) & (weighting.temperature != 0)

        def compute_weights(x: Value) -> Value:
            return where(is_random, weighting.compute_weight(x, max_score), 0)

        return self._store_leaf(sample, constant(0, U32), scores, compute_weights)

    def run_leaf_races(self) -> None:
        """The counterpart of `_sample_leaf`."""
        last_row, address = (Variable.from_value(constant(-1, U64)) for _ in range(2))

        def locate_row_weights(sample: Value, _node: Value) -> Value:
            with emit_if(self._get_row(sample) != last_row.get_value()):
                last_row.set_value(self._get_row(sample))
                address.set_value(self._store_short_row(sample))
            return address.get_value()

        self._batch.locate_weights(locate_row_weights, 1)
        length = self._arguments.length.convert_to(U32)
        self._batch.run_races(constant(0, U32), length, self._arguments.weight_type)

    def _locate_entry_weights(self, sample: Value, leaf: Value) -> Value:
        arguments, row = self._arguments, self._get_row(sample, leaf.lane_count)
        if arguments.has_final_weights:
            return arguments.entries[row].get_address(leaf.convert_to(U64) * LEAF_SIZE)
        header = TreeHeader.from_memory(self._create_layout(sample).header)
        scores = arguments.read_scores(row, header.temperature)
        compute_weights = partial(header.compute_kept_weight, scores.weighting)
        return self._store_leaf(sample, leaf, scores, compute_weights)

    def run_tree_races(self) -> None:
        """The counterpart of `_sample_tree`."""
        zero = constant(0, U32)
        batch, layout = self._batch, self._create_layout(zero)
        leaf_lane_count = batch.lane_count if self._arguments.has_final_weights else 1
        with emit_range_loop(zero, layout.level_count) as depth:
            level = layout.level_count - 1 - depth

            def locate_node_weights(sample: Value, node: Value) -> Value:
                return self._create_layout(sample, node.lane_count).locate_weights(
                    level, node, zero
                )

            emit_if_else(
                level == 0,
                lambda: batch.locate_weights(self._locate_entry_weights, leaf_lane_count),
                lambda: batch.locate_weights(locate_node_weights, batch.lane_count),
            )
            # A tree of one branch may have fewer leaves than its fanout.
            max_count = where(level == 1, layout.leaf_count.convert_to(U32), MAX_CHILD_COUNT)
            child_count = minimum(layout.get_child_count(level), max_count)
            batch.run_races(level, child_count, self._arguments.weight_type)

    def get_results(self, step: Value) -> tuple[Value, Value]:
        """Return the I32 indices of the samples from `step` on, and which need the exact path."""
        entry, is_undecided = self._batch.get_results(step)
        if self._arguments.trees is None:
            return entry.bitcast_to(I32), is_undecided
        headers = [self._create_layout(step + i).header for i in range(entry.lane_count)]
        fixed_index = concatenate_lanes([TreeHeader.from_memory(x).fixed_index for x in headers])
        is_random = fixed_index == RANDOM_INDEX
        return where(is_random, entry.bitcast_to(I32), fixed_index), is_undecided & is_random


class _SampleKernel(NamedTuple):
    """The arguments of `draw_samples`, and its two paths."""

    context: KernelContext
    out: ElementsArgument
    positions: SamplePositions
    rows: ElementsArgument | None
    group: ThreadGroup
    arguments: TokenArguments

    def run_exact_path(self, sample: Value) -> None:
        row = constant(0, U64) if self.rows is None else self.rows.gather_elements(sample)
        sample_row = _sample_leaf if self.arguments.trees is None else _sample_tree
        index = sample_row(self.group, self.arguments, row, self.positions.get_words(sample))
        Row(self.out.get_address(sample), self.out.dtype).set_element(
            constant(0, U64), index.convert_to(self.out.dtype.storage_type)
        )
        self.context.report_error(index < 0, row)

    def _run_batch(self, start: Value, item: Value, stop: Value, queue: FallbackQueue) -> Value:
        """Run the fast path from `item` of the tile at `start` on. Return the number of items."""
        target, rows, first = self.context.target, self.rows, start + item
        words = self.positions.get_words(first)
        length = minimum(minimum(stop - first, BATCH_SIZE), 2**32 - words.position % 2**32)
        length = minimum(length, self.positions.count_consecutive_samples(first))
        batch = RaceBatch(target, words, length)
        get_row = (lambda i: rows.gather_elements(first + minimum(i, length - 1))) if rows else None
        sampler = _BatchSampler(self.group, self.arguments, batch, get_row)
        if self.arguments.trees is None:
            sampler.run_leaf_races()
        else:
            sampler.run_tree_races()
        with batch.iterate_samples(batch.lane_count) as step:
            index, is_undecided = sampler.get_results(step)
            samples = LaneRange(first + step, 1, batch.lane_count, first + length)
            self.out.store_step(
                VectorStep(samples.first, samples.indices, valid=(samples.valid, samples.is_full)),
                index.convert_to(self.out.dtype.storage_type),
            )
            offsets = make_constant_vector(range(batch.lane_count), I32)
            valid = offsets < (length - step).convert_to(I32)
            queue.add_items((item + step).convert_to(U32), target.pack_mask(is_undecided), valid)
        return length

    def run_tile(self, start: Value, stop: Value) -> None:
        """Run the fast path in batches if it applies, and then the exact path for the rest."""
        target, item = self.context.target, Variable.from_value(constant(0, U64))
        lane_count = target.get_lane_count(1)
        # The lanes' children form square matrices. Two are faster for many samples only.
        exact_lane_count = CHILDREN_PER_BLOCK * (2 if self.arguments.has_final_weights else 1)
        tiling = TilingConfig(lane_count, lane_count, lane_count, _TILE_SIZE, exact_lane_count)
        queue = target.create_fallback_queue(tiling, constant(0, U32))
        has_batches = self.positions.run_length >= _MIN_BATCH_SIZE
        if self.arguments.trees is not None:
            layout = self.arguments.create_layout(self.group, constant(0, U64))
            max_child_count = maximum(layout.fanout.convert_to(U32), layout.branch_count)
            has_batches = has_batches & (max_child_count <= MAX_CHILD_COUNT)
        with emit_loop() as exit_loop_unless:
            exit_loop_unless(has_batches & (start + item.get_value() + _MIN_BATCH_SIZE <= stop))
            item.set_value(item.get_value() + self._run_batch(start, item.get_value(), stop, queue))
        bounds = (x.convert_to(U32) for x in (item.get_value(), stop - start))
        with queue.drain_items(*bounds) as items:
            self.run_exact_path(start + items.convert_to(U64))


def draw_samples(
    context: KernelContext,
    out: ElementsArgument,
    sample_positions: SamplePositions,
    rows: ElementsArgument | None,
    has_fast_path: bool,
    **keywords: Any,
) -> None:
    """Draw an index for each element of `out`. A work item is one sample.

    `rows` gives each sample's row, or is None if there is only one.
    """
    group, arguments = ThreadGroup(context, SINGLE_THREAD), TokenArguments(**keywords)
    kernel = _SampleKernel(context, out, sample_positions, rows, group, arguments)
    lane_count = CHILDREN_PER_BLOCK if group.get_lane_count(1) > 1 else 1
    if has_fast_path and lane_count > 1:
        with emit_range_loop(context.start, context.stop, _TILE_SIZE) as start:
            kernel.run_tile(start, minimum(start + _TILE_SIZE, context.stop))
        return
    with context.iterate_items(lane_count) as first:
        # The lanes past the end repeat the last sample.
        samples = first + make_constant_vector(range(lane_count), U64)
        kernel.run_exact_path(minimum(samples, context.stop - 1) if lane_count > 1 else samples)
