"""Speculative sampling: Leviathan et al., 2023, and Chen et al., 2023.

Draft token x is accepted with probability min(1, p(x) / q(x)), for its target probabilities p and
draft probabilities q. The first rejected token is replaced by a draw from max(p - q, 0), and a
fully accepted draft is followed by a draw from p. Only the rows of that one draw are read whole.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from isorand._core.distributions.uniform import sample_unit_interval
from isorand._core.dsl import (
    BOOL,
    F64,
    I64,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    maximum,
    minimum,
    select_branch,
    where,
)
from isorand._core.dtypes import FLOAT32, FLOAT64, INT64, DType
from isorand._core.engines.sampling_context import ExactContext
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import Row, RowsArgument, SamplePositions
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup
from isorand._core.kernels.token_tree import TokenTree
from isorand._core.kernels.token_weights import WEIGHTS, Weighting, select_larger
from isorand._core.kernels.tracing import KernelContext

PADDING_TOKEN = -1
SUM_SEGMENT_LENGTH = 8192
_INVALID_COUNT = -1
_MAX_REGISTERS = 80  # a thread holds a leaf of each of two rows


class Drafts(NamedTuple):
    """The kernel arguments that describe each request. A step is an index into its draft."""

    tokens: RowsArgument
    draft_length: Value
    vocabulary_size: Value
    # The row of each request's first step, and the bytes between steps.
    target: RowsArgument
    target_pitch: Value
    draft: RowsArgument | None = None  # None if each token had draft probability 1
    draft_pitch: Value | None = None

    def get_target_row(self, request: Value, step: Value) -> Row:
        row = self.target[request]
        return row._replace(address=row.address + self.target_pitch * step)

    def get_draft_row(self, request: Value, step: Value) -> Row:
        assert self.draft and self.draft_pitch is not None
        row = self.draft[request]
        return row._replace(address=row.address + self.draft_pitch * step)

    def load_token(self, request: Value, step: Value) -> Value:
        """Return the token as I64: `PADDING_TOKEN` past the last step, and less if invalid."""

        def load_stored_token() -> Value:
            token = self.tokens[request].get_element(step).convert_to(F64)
            index = token.convert_to(I64)
            is_valid = (index.convert_to(F64) == token) & (
                index < self.vocabulary_size.bitcast_to(I64)
            )
            return where(is_valid, index, PADDING_TOKEN - 1)

        return select_branch(
            step < self.draft_length, load_stored_token, lambda: constant(PADDING_TOKEN, I64)
        )


def select_residual_dtype(dtypes: Iterable[DType]) -> DType:
    """Return the dtype in which probabilities of `dtypes` are subtracted."""
    return FLOAT64 if any(x.compute_dtype is FLOAT64 for x in dtypes) else FLOAT32


def _is_probability(x: Value) -> Value:
    return (x >= 0) & (x < math.inf)


def sum_probabilities(
    context: KernelContext,
    out: Value,
    rows: RowsArgument,
    vocabulary_size: Value,
    segments: Axis,
    group_size: int,
) -> None:
    """Write the F64 sum of each segment, or +inf for an invalid entry. A work item is a segment.

    The sums only validate, so their rounding may depend on the target.
    """
    group = ThreadGroup(context, group_size)
    with group.iterate_items() as item:
        row, segment = divide_index(item, segments)
        total = Variable.from_value(constant(0, F64), group.get_lane_count(8))
        start = segment * SUM_SEGMENT_LENGTH
        stop = minimum(start + SUM_SEGMENT_LENGTH, vocabulary_size)
        with group.iterate_range(start, stop, total.lane_count) as lane_range:
            x = rows[row].load_range(lane_range).convert_to(F64)
            total.set_value(total.get_value() + where(x >= 0, x, math.inf))
        segment_sum = group.reduce_values(total.get_value(), operator.add)
        with emit_if(group.is_first_thread):
            Row(out, FLOAT64).set_element(item, segment_sum)


def _is_normalized(sums: Row, step: Value, vocabulary_size: Value, tolerance: Value) -> Value:
    """`sums` holds the results of `sum_probabilities` for each step of one request."""
    segment_count = (vocabulary_size + SUM_SEGMENT_LENGTH - 1) // SUM_SEGMENT_LENGTH
    total = Variable.from_value(constant(0, F64))
    with emit_range_loop(step * segment_count, (step + 1) * segment_count) as segment:
        total.set_value(total.get_value() + sums.get_element(segment))
    return abs(total.get_value() - 1) <= tolerance


def count_accepted_tokens(
    context: KernelContext,
    counts: Value,
    sample_positions: SamplePositions,
    target_sums: RowsArgument | None = None,
    target_tolerance: Value | None = None,
    draft_sums: RowsArgument | None = None,
    draft_tolerance: Value | None = None,
    **arguments: Any,
) -> None:
    """Write each request's I64 count, or -1 if it is invalid. A work item is one request."""
    group, drafts = ThreadGroup(context, WARP_SIZE), Drafts(**arguments)
    with group.iterate_items() as request:
        count = Variable.from_value(drafts.draft_length.bitcast_to(I64))

        def require_condition(condition: Value) -> None:
            count.set_value(where(condition, count.get_value(), _INVALID_COUNT))

        def require_normalized(sums: RowsArgument | None, tolerance: Value | None) -> None:
            if sums and tolerance is not None:
                require_condition(
                    _is_normalized(sums[request], step, drafts.vocabulary_size, tolerance)
                )

        with group.iterate_range(0, drafts.draft_length + 1, 1) as steps:
            step = steps.first
            token = drafts.load_token(request, step)
            is_reachable = (step == 0) | (drafts.load_token(request, step - 1) >= 0)
            require_condition((token == PADDING_TOKEN) | (is_reachable & (token >= 0)))
            with emit_if(is_reachable):
                require_normalized(target_sums, target_tolerance)
            is_accepted = Variable.from_value(constant(False, BOOL))
            with emit_if(token >= 0):
                require_normalized(draft_sums, draft_tolerance)
                index, q = token.bitcast_to(U64), constant(1, F64)
                p = drafts.get_target_row(request, step).get_element(index).convert_to(F64)
                if drafts.draft:
                    q = drafts.get_draft_row(request, step).get_element(index).convert_to(F64)
                require_condition(_is_probability(p) & _is_probability(q))
                words = sample_positions.get_words(request, step)
                u = sample_unit_interval(ExactContext(words, FLOAT64, F64))
                is_accepted.set_value(u * q < p)
            with emit_if(~is_accepted.get_value()):
                count.set_value(minimum(count.get_value(), step.bitcast_to(I64)))
        accepted_count = group.reduce_values(count.get_value(), minimum)
        with emit_if(group.is_first_thread):
            Row(counts, INT64).set_element(request, accepted_count)


class _ResidualScores:
    """The `Scores` of a request's last token: max(p - q, 0) if `is_rejection`, and otherwise p."""

    def __init__(self, drafts: Drafts, request: Value, accepted_count: Value) -> None:
        step = maximum(accepted_count, 0).bitcast_to(U64)
        self._token = drafts.load_token(request, step)
        self.is_rejection = Variable.from_value(self._token >= 0)
        self._target, self._draft = drafts.get_target_row(request, step), None
        if drafts.draft:
            self._draft = drafts.get_draft_row(request, minimum(step, drafts.draft_length - 1))
        dtype = select_residual_dtype(x.dtype for x in (self._target, self._draft) if x)
        self.length = drafts.vocabulary_size
        self.weighting = Weighting(WEIGHTS, dtype, constant(1, F64))

    def _load_subtrahend(self, lane_range: LaneRange) -> Value:
        is_rejection, type = self.is_rejection.get_value(), self.weighting.type
        if not self._draft:
            is_token = lane_range.indices == self._token.bitcast_to(U64)
            return where(is_rejection & is_token, constant(1, type), 0)
        if lane_range.lane_count == 1:  # without a branch, successive loads overlap
            return where(is_rejection, self._draft.load_range(lane_range).convert_to(type), 0)
        q = Variable.from_value(constant(0, type), lane_range.lane_count)
        with emit_if(is_rejection):
            q.set_value(self._draft.load_range(lane_range).convert_to(type))
        return q.get_value()

    def load_scores(self, lane_range: LaneRange) -> Value:
        p = self._target.load_range(lane_range).convert_to(self.weighting.type)
        q = self._load_subtrahend(lane_range)
        # LLVM merges two comparisons of `q` into a slower test of its bits.
        is_valid = (p >= 0) & (q >= 0) & (p - q > -math.inf)
        return where(is_valid, select_larger(p - q, 0), math.inf)


def summarize_residuals(
    context: KernelContext,
    trees: Value,
    pitch: Value,
    fanout: Value,
    tiles: Axis,
    counts: Value,
    **arguments: Any,
) -> None:
    """Store the leaf summaries of each request's residual. A work item is one tile of a request."""
    group = ThreadGroup(context, WARP_SIZE)
    context.target.limit_registers(_MAX_REGISTERS)
    with group.iterate_costly_items() as item:
        request, tile = divide_index(item, tiles)
        accepted_count = Row(counts, INT64).get_element(request)
        scores = _ResidualScores(Drafts(**arguments), request, accepted_count)
        TokenTree(group, scores, trees + pitch * request, fanout).summarize_tile(tile)


def write_verified_tokens(
    context: KernelContext,
    out: RowsArgument,
    sample_positions: SamplePositions,
    trees: Value,
    pitch: Value,
    fanout: Value,
    counts: Value,
    **arguments: Any,
) -> None:
    """Draw the last token, and write the tokens and the count. A work item is one request."""
    group, drafts = ThreadGroup(context, BLOCK_SIZE), Drafts(**arguments)
    with group.iterate_costly_items() as request:
        count = Row(counts, INT64).get_element(request)
        scores = _ResidualScores(drafts, request, count)
        tree = TokenTree(group, scores, trees + pitch * request, fanout)
        with emit_loop() as exit_loop_unless:
            max_score = tree.find_max_score()
            # Rounding can leave p <= q everywhere. The token is then drawn from p.
            exit_loop_unless((max_score == 0) & scores.is_rejection.get_value())
            scores.is_rejection.set_value(constant(False, BOOL))
            tree.summarize_row()
        is_valid = (count >= 0) & scores.weighting.is_valid_row(max_score)
        count = where(is_valid, count, _INVALID_COUNT)
        last_token = Variable.from_value(constant(PADDING_TOKEN, I64))
        with emit_if(is_valid):
            tree.compute_node_weights(max_score)
            with emit_if(tree.is_in_first_warp):
                words = sample_positions.get_words(request, drafts.draft_length)
                last_token.set_value(tree.draw_index(words, max_score).convert_to(I64))
        with (
            emit_if(tree.is_in_first_warp),
            tree.warp.iterate_range(0, drafts.draft_length + 2, 1) as steps,
        ):
            step = steps.first.bitcast_to(I64)
            value = where(step == count, last_token.get_value(), PADDING_TOKEN)
            value = where(step < count, drafts.load_token(request, steps.first), value)
            value = where(steps.first > drafts.draft_length, count, value)
            out[request].set_element(steps.first, value.convert_to(out.dtype.storage_type))
            context.report_error(~is_valid & (step == 0), request)
