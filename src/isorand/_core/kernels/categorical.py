"""The kernels that draw tokens from rows of scores, or write their probabilities.

`summarize_tiles` passes over all scores. With one sample for each row, `draw_from_rows` does the
rest. With more, `build_trees` prepares each row for `token_samples.py`. Both draw the same
indices.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from isorand._core.dsl import (
    BOOL,
    F64,
    I32,
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dtypes import INT32
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.quantized_weights import compute_top_p_target
from isorand._core.kernels.rows import (
    ElementsArgument,
    Row,
    RowsArgument,
    SamplePositions,
    read_float_parameter,
)
from isorand._core.kernels.target import WARP_SIZE
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.token_leaves import LEAF_SIZE, TILE_SIZE
from isorand._core.kernels.token_tree import TokenTree, TreeLayout, Truncation
from isorand._core.kernels.token_weights import ArrayScores, Filters, Scores, Weighting, load_score
from isorand._core.kernels.top_p_bracket import BRACKET_WORD_COUNT, BracketSearch, clear_bracket
from isorand._core.kernels.tracing import KernelContext
from isorand._core.kernels.truncation_thresholds import find_truncation
from isorand._core.kernels.weight_histogram import WeightHistogram
from isorand._core.math.casts import convert_to_storage, get_invalid_sentinel

# What a row's `fixed_index` holds if it is not the index of the first maximum at temperature 0.
INVALID_ROW, RANDOM_INDEX = -1, -2
# The most registers per thread with which so many blocks are resident on a multiprocessor.
_FOUR_BLOCK_REGISTERS, _TWO_BLOCK_REGISTERS = 64, 128

Setting = ElementsArgument | Value


class TokenArguments(NamedTuple):
    """The kernel arguments that define the distribution of each row, and the rows' trees."""

    entries: RowsArgument
    length: Value
    score_kind: str
    temperature: Setting | None = None
    trees: Value | None = None
    pitch: Value | None = None  # in bytes
    fanout: Value | None = None
    top_k: Setting | float | None = None
    top_p: Setting | float | None = None
    min_p: Setting | float | None = None
    brackets: Value | None = None  # if a row can be dense
    # With brackets, a row's kernel has a work item for each segment of each row.
    row_count: Axis | None = None
    segments: Axis | None = None  # its stride is the length of a segment
    has_final_weights: bool = False  # whether `entries` are from `write_entry_weights`
    has_few_blocks: bool = False  # at most two for each multiprocessor of a GPU

    @property
    def weight_type(self) -> Type:
        return self.entries.dtype.compute_dtype.storage_type

    @property
    def max_registers(self) -> int:
        is_float32 = self.weight_type.size == 4
        return (
            _FOUR_BLOCK_REGISTERS
            if is_float32 and not self.has_few_blocks
            else _TWO_BLOCK_REGISTERS
        )

    def read_scores(self, row: Value, temperature: Value | None = None) -> ArrayScores:
        if temperature is None:
            assert self.temperature is not None
            temperature = read_float_parameter(self.temperature, row)
        weighting = Weighting(self.score_kind, self.entries.dtype.compute_dtype, temperature)
        return ArrayScores(self.entries[row], self.length, weighting)

    def read_filters(self, row: Value) -> Filters | None:
        settings = [x for x in (self.top_k, self.top_p, self.min_p) if x is not None]
        values = (constant(x, F64) if isinstance(x, float) else x for x in settings)
        return Filters._make(read_float_parameter(x, row) for x in values) if settings else None

    def locate_tree(self, row: Value) -> tuple[Value, Value]:
        """Return the address and the fanout of the tree of `row`."""
        assert self.trees is not None and self.pitch is not None and self.fanout is not None
        return self.trees + self.pitch * row, self.fanout

    def create_tree(
        self, group: ThreadGroup, row: Value, has_removal_masks: bool = False
    ) -> TokenTree:
        return TokenTree(group, self.read_scores(row), *self.locate_tree(row), has_removal_masks)

    def locate_bracket(self, row: Value) -> Value:
        assert self.brackets is not None
        return self.brackets + 8 * BRACKET_WORD_COUNT * row

    def create_layout(self, group: ThreadGroup, row: Value) -> TreeLayout:
        address, fanout = self.locate_tree(row)
        return TreeLayout(group, address, self.entries.dtype.compute_dtype, self.length, fanout)


class TreeHeader(NamedTuple):
    """What `build_trees` stores for a row. All but the I32 `fixed_index` have the compute type."""

    max_score: Value
    threshold: Value
    temperature: Value
    total_weight: Value
    fixed_index: Value

    @staticmethod
    def _locate_fields(header: Row) -> list[Row]:
        dtypes = [header.dtype] * (len(TreeHeader._fields) - 1) + [INT32]
        return [Row(header.get_address(i), dtype) for i, dtype in enumerate(dtypes)]

    @classmethod
    def from_memory(cls, header: Row) -> "TreeHeader":
        return cls._make(x.get_element(constant(0, U64)) for x in cls._locate_fields(header))

    def store_fields(self, header: Row) -> None:
        for field, value in zip(self._locate_fields(header), self, strict=True):
            field.set_element(constant(0, U64), value)

    def compute_kept_weight(self, weighting: Weighting, score: Value) -> Value:
        return where(score < self.threshold, 0, weighting.compute_weight(score, self.max_score))


def summarize_tiles(
    context: KernelContext, trees: Value, tiles: Axis, group_size: int, **keywords: Any
) -> None:
    """Store the summary of each leaf. A work item is one tile of one row."""
    group, arguments = ThreadGroup(context, group_size), TokenArguments(trees=trees, **keywords)
    context.target.limit_registers(arguments.max_registers)
    with group.iterate_costly_items() as item:
        row, tile = divide_index(item, tiles)
        filters, tree = arguments.read_filters(row), arguments.create_tree(group, row)
        tree.summarize_tile(tile, filters and filters.need_total_weight(arguments.length))
        if arguments.brackets is not None:
            clear_bracket(group, arguments.locate_bracket(row), tile, tiles.length)


class _RowDistribution(NamedTuple):
    """One row's tree, its largest score, its validity and its truncation."""

    tree: TokenTree
    max_score: Value
    is_valid: Value
    truncation: Truncation | None

    @property
    def scores(self) -> Scores:
        return self.tree.scores

    @property
    def is_greedy(self) -> Value:
        return self.scores.weighting.temperature == 0

    @property
    def threshold(self) -> Value:
        if self.truncation:
            return self.truncation.threshold
        return self.max_score.make_constant(self.scores.weighting.zero_weight_score)


@contextmanager
def _iterate_distributions(
    group: ThreadGroup, arguments: TokenArguments, has_removal_masks: bool = False
) -> Iterator[tuple[Value, _RowDistribution]]:
    """Emit a loop that yields each row and its distribution, to one of the row's work items."""
    group.target.limit_registers(arguments.max_registers)
    with group.iterate_costly_items() as item, ExitStack() as conditions:
        row, has_row = item, constant(True, BOOL)
        if arguments.row_count:
            segment, row = divide_index(item, arguments.row_count)
            has_row = segment == 0
        tree = arguments.create_tree(group, row, has_removal_masks)
        if has_removal_masks:
            tree.clear_removal_masks()
        filters, bracket = arguments.read_filters(row), None
        if filters and arguments.segments:
            may_be_dense = filters.has_only_top_p(arguments.length)
            conditions.enter_context(emit_if(has_row | may_be_dense))
        else:
            with emit_if(arguments.length <= TILE_SIZE):  # this saves a launch
                tree.summarize_tile(constant(0, U64))
                group.synchronize_threads()
        max_score = tree.find_max_score()
        is_valid = tree.scores.weighting.is_valid_row(max_score)
        if not filters:
            yield row, _RowDistribution(tree, max_score, is_valid, None)
            return
        is_valid, histogram = is_valid & filters.are_valid(), WeightHistogram(group)
        target = compute_top_p_target(tree, max_score, filters)
        if arguments.segments:
            address = arguments.locate_bracket(row)
            search = BracketSearch(tree, histogram, address, max_score, target)
            continues_row = Variable.from_value(has_row)
            with emit_if(is_valid & may_be_dense), emit_if(search.is_row_dense()):
                continues_row.set_value(search.run_jobs(arguments.segments))
            conditions.enter_context(emit_if(continues_row.get_value()))
            bracket = search.get_bracket()
        truncation = find_truncation(
            tree, histogram, max_score, filters, arguments.entries.dtype, is_valid, target, bracket
        )
        yield row, _RowDistribution(tree, max_score, is_valid, truncation)


def build_trees(context: KernelContext, trees: Value, group_size: int, **keywords: Any) -> None:
    """Validate each row, and store its node weights and its header. A work item is one row."""
    group, arguments = ThreadGroup(context, group_size), TokenArguments(trees=trees, **keywords)
    with _iterate_distributions(group, arguments) as (row, distribution):
        tree, max_score = distribution.tree, distribution.max_score
        tree.compute_node_weights(max_score, distribution.truncation)
        fixed_index = Variable.from_value(
            where(distribution.is_valid, constant(RANDOM_INDEX, I32), INVALID_ROW)
        )
        with emit_if(distribution.is_valid & distribution.is_greedy):
            fixed_index.set_value(tree.find_first_index(max_score).bitcast_to(I32))
        with emit_if(group.is_first_thread):
            TreeHeader(
                max_score,
                distribution.threshold,
                tree.scores.weighting.temperature.convert_to(max_score.type),
                tree.compute_total_weight(),
                fixed_index.get_value(),
            ).store_fields(tree.layout.header)
            context.report_error(~distribution.is_valid, row)


def draw_from_rows(
    context: KernelContext,
    out: ElementsArgument,
    sample_positions: SamplePositions,
    group_size: int,
    has_log_probabilities: bool,
    distinct_count: Value | None,
    **keywords: Any,
) -> None:
    """Draw one token, or `distinct_count` without replacement. A work item is one row.

    With `has_log_probabilities`, the bits of a float follow each token in `out`.
    """
    group, arguments = ThreadGroup(context, group_size), TokenArguments(**keywords)
    step_count = constant(1, U64) if distinct_count is None else distinct_count
    with _iterate_distributions(group, arguments, distinct_count is not None) as (
        row,
        distribution,
    ):
        tree, weighting = distribution.tree, distribution.scores.weighting
        remaining_max = Variable.from_value(distribution.max_score)
        total_weight = Variable.from_value(constant(1, weighting.type))
        with emit_range_loop(constant(0, U64), step_count) as step:
            max_score, index = remaining_max.get_value(), Variable.from_value(constant(-1, U32))
            has_token = (
                distribution.is_valid
                & (max_score >= distribution.threshold)
                & (max_score > weighting.zero_weight_score)
            )

            def draw_random_index() -> None:
                tree.compute_node_weights(max_score, distribution.truncation)
                with emit_if(tree.is_in_first_warp):
                    if has_log_probabilities:
                        with emit_if(step == 0):
                            total_weight.set_value(tree.compute_total_weight())
                    words = sample_positions.get_words(row, step)
                    index.set_value(tree.draw_index(words, max_score, distribution.truncation))

            with emit_if(has_token):
                emit_if_else(
                    distribution.is_greedy,
                    lambda: index.set_value(tree.find_first_index(max_score)),
                    draw_random_index,
                )
            with emit_if(group.is_first_thread):
                results = [index.get_value().bitcast_to(I32).convert_to(out.dtype.storage_type)]
                if has_log_probabilities:
                    log_probability = _compute_token_log_probability(
                        distribution, index.get_value(), step, total_weight.get_value()
                    )
                    float_type = Type("f", results[0].type.bits)
                    results += [log_probability.convert_to(float_type).bitcast_to(results[0].type)]
                for i, x in enumerate(results):
                    address = out.get_address((row * step_count + step) * len(results) + i)
                    Row(address, out.dtype).set_element(constant(0, U64), x)
                context.report_error(~has_token, row)
            if distinct_count is not None:
                with emit_if(has_token & (step + 1 < step_count)):
                    tree.remove_entry(index.get_value())
                    remaining_max.set_value(tree.find_max_score())


def _compute_token_log_probability(
    distribution: _RowDistribution, index: Value, step: Value, total_weight: Value
) -> Value:
    """An `index` of -1 is past the end of the row, and so gives -inf if the row is valid."""
    result = distribution.scores.weighting.compute_log_probability(
        load_score(distribution.scores, index), distribution.max_score, total_weight
    )
    greedy_result = where(step == 0, result.make_constant(0), -math.inf)
    result = where(distribution.is_greedy, greedy_result, result)
    return where(distribution.is_valid, result, math.nan)


def write_entry_weights(
    context: KernelContext, out: RowsArgument, tiles: Axis, group_size: int, **keywords: Any
) -> None:
    """Write the kept weights, padded to whole leaves. A work item is one tile of one row."""
    group, arguments = ThreadGroup(context, group_size), TokenArguments(**keywords)
    with group.iterate_costly_items() as item:
        row, tile = divide_index(item, tiles)
        layout = arguments.create_layout(group, row)
        header = TreeHeader.from_memory(layout.header)
        scores = arguments.read_scores(row, header.temperature)
        stop = minimum((tile + 1) * TILE_SIZE, layout.leaf_count * LEAF_SIZE)
        with group.iterate_range(tile * TILE_SIZE, stop, group.get_lane_count(4)) as entries:
            x = (
                scores.load_scores(entries._replace(stop=arguments.length))
                if entries.lane_count > 1
                else load_score(scores, entries.first)
            )
            weights = header.compute_kept_weight(scores.weighting, x)
            out[row].store_range(entries, weights)


def write_probabilities(
    context: KernelContext,
    out: RowsArgument,
    tiles: Axis,
    group_size: int,
    is_logarithm: bool,
    **keywords: Any,
) -> None:
    """Write each logit's probability, or its logarithm. A work item is one tile of one row."""
    group, arguments = ThreadGroup(context, group_size), TokenArguments(**keywords)
    lane_count = group.get_lane_count(8 if group.size == WARP_SIZE else 1, registers=2)
    with group.iterate_costly_items() as item:
        row, tile = divide_index(item, tiles)
        header = TreeHeader.from_memory(arguments.create_layout(group, row).header)
        scores = arguments.read_scores(row, header.temperature)
        weighting, stop = scores.weighting, minimum((tile + 1) * TILE_SIZE, arguments.length)
        impossible, certain = (-math.inf, 0) if is_logarithm else (0, 1)
        with group.iterate_range(tile * TILE_SIZE, stop, lane_count) as lane_range:
            x = scores.load_scores(lane_range)
            untruncated = (
                weighting.compute_log_probability(x, header.max_score, header.total_weight)
                if is_logarithm
                else weighting.compute_weight(x, header.max_score) * (1 / header.total_weight)
            )
            result = Variable.from_value(where(x < header.threshold, impossible, untruncated))
            with emit_if(header.fixed_index != RANDOM_INDEX, likely=False):
                is_first_max = lane_range.indices.convert_to(I32) == header.fixed_index
                result.set_value(where(is_first_max, x.make_constant(certain), impossible))
            elements = convert_to_storage(result.get_value(), out.dtype)
            is_invalid = header.fixed_index == INVALID_ROW
            out[row].store_range(
                lane_range, where(is_invalid, get_invalid_sentinel(out.dtype), elements)
            )
