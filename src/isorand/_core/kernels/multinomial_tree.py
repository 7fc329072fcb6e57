"""Counts over many categories, by a binary tree whose nodes split their count between children.

The count of a node is stored in the output, at the node's first category. Masses are summed in the
order of the tree. A row of masses holds the levels consecutively, starting with the leaves.
"""

import math
from typing import NamedTuple

from isorand._core.distributions.base import ParameterKind
from isorand._core.distributions.binomial import sample_binomial
from isorand._core.distributions.hypergeometric import MAX_ITEM_COUNT, sample_hypergeometric
from isorand._core.dsl import (
    F64,
    I64,
    I128,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    get_current_trace,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.memory import gather_lanes, scatter_lanes
from isorand._core.dsl.vectors import make_constant_vector
from isorand._core.dtypes import FLOAT64, INT64
from isorand._core.engines.sampling_context import ExactContext
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.parameters import widen_parameter
from isorand._core.kernels.rows import ElementsArgument, Row, RowsArgument, SamplePositions
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import floor

MAX_LANE_COUNT = 16
SUBTREE_HEIGHT = 10


def _store_leaves(
    group: ThreadGroup,
    row_masses: Row,
    weights: Row,
    start: Value | int,
    stop: Value,
    tolerance: Value | None,
) -> None:
    with group.iterate_range(start, stop, 1) as lane_range:
        x = weights.load_range(lane_range).convert_to(F64)
        is_valid = (x >= 0) & (floor(x) == x if tolerance is None else x <= tolerance + 1)
        row_masses.store_range(lane_range, where(is_valid, x, math.nan))


class _Level(NamedTuple):
    start: Value  # in a row of masses
    node_count: Value

    def get_parent_level(self) -> "_Level":
        return _Level(self.start + self.node_count, (self.node_count + 1) >> 1)


def _sum_children(
    group: ThreadGroup, row_masses: Row, children: _Level, start: Value | int, stop: Value
) -> None:
    """Compute the nodes in `range(start, stop)` of the level above `children`."""
    parent_start = children.get_parent_level().start
    with group.iterate_range(start, stop, 1) as lane_range:
        left = children.start + 2 * lane_range.first
        right = where(left + 1 < parent_start, row_masses.get_element(left + 1), 0)
        row_masses.set_element(
            parent_start + lane_range.first, row_masses.get_element(left) + right
        )


def sum_subtrees(
    context: KernelContext,
    masses: Value,
    pitch: Value,
    weights: RowsArgument,
    length: Value,
    tolerance: Value | None,
    subtrees: Axis,
) -> None:
    """Build the lower levels for `sum_masses`. A work item is one subtree, for a GPU block."""
    group = ThreadGroup(context, BLOCK_SIZE)
    with group.iterate_items() as item:
        row, subtree = divide_index(item, subtrees)
        row_masses, level = Row(masses + 8 * pitch * row, FLOAT64), _Level(constant(0, U64), length)
        start, stop = subtree << SUBTREE_HEIGHT, minimum(subtree + 1 << SUBTREE_HEIGHT, length)
        _store_leaves(group, row_masses, weights[row], start, stop, tolerance)
        for _ in range(SUBTREE_HEIGHT):
            group.synchronize_threads()
            start, stop = start >> 1, (stop + 1) >> 1
            _sum_children(group, row_masses, level, start, stop)
            level = level.get_parent_level()


def sum_masses(
    context: KernelContext,
    masses: Value,
    pitch: Value,
    weights: RowsArgument,
    length: Value,
    tolerance: Value | None,
    group_size: int,
    has_subtrees: bool,
) -> None:
    """Build the tree of masses for each row of `weights`. A work item is one row.

    The weights are probabilities or, if `tolerance` is None, the number of items of each color. The
    last mass of a row is the root's, and is NaN if the row is invalid. If `has_subtrees`,
    `sum_subtrees` has run.
    """
    group = ThreadGroup(context, group_size)
    with group.iterate_items() as row:
        row_masses = Row(masses + 8 * pitch * row, FLOAT64)
        first_level = leaves = _Level(constant(0, U64), length)
        if has_subtrees:
            for _ in range(SUBTREE_HEIGHT):
                first_level = first_level.get_parent_level()
        else:
            _store_leaves(group, row_masses, weights[row], 0, length, tolerance)

        def sum_levels(lowest_level: _Level, updates_last_only: bool) -> None:
            variables = list(map(Variable.from_value, lowest_level))
            with emit_loop() as exit_loop_unless:
                group.synchronize_threads()
                children = _Level(*(x.get_value() for x in variables))
                exit_loop_unless(children.start + 1 < pitch)
                parents = children.get_parent_level()
                start = parents.node_count - 1 if updates_last_only else 0
                _sum_children(group, row_masses, children, start, parents.node_count)
                for variable, value in zip(variables, parents, strict=True):
                    variable.set_value(value)

        sum_levels(first_level, updates_last_only=False)
        total, last = row_masses.get_element(pitch - 1), row_masses.get_element(length - 1)
        is_valid = total < MAX_ITEM_COUNT
        if tolerance is not None:
            is_valid = total - last <= tolerance + 1
            # As in NumPy, the last category receives the probability that the others leave.
            with emit_if(is_valid & (abs(total - 1) > tolerance)):
                group.synchronize_threads()
                with emit_if(group.is_first_thread):
                    row_masses.set_element(length - 1, maximum(1 - (total - last), 0))
                sum_levels(leaves, updates_last_only=True)
        group.synchronize_threads()
        with emit_if(group.is_first_thread & ~is_valid):
            row_masses.set_element(pitch - 1, constant(math.nan, F64))


def split_counts(
    context: KernelContext,
    out: ElementsArgument,
    sample_positions: SamplePositions,
    level: ElementsArgument,
    length: Value,
    half: Value,
    nodes: Axis,
    trials: ElementsArgument | Value | None,
    replace: bool,
    is_long: bool,
) -> None:
    """Split each node's count between its children. A work item is one node of one sample.

    The left child has `half` categories. `level` holds, for each sample, the address of the
    children's masses. `trials` is given only for the root, whose own mass follows those of its
    children. `is_long` says that there are enough work items for `MAX_LANE_COUNT` lanes.
    """
    # On a CPU, a second register hides the sampler's latency.
    lane_count = min(context.target.get_lane_count(2 if is_long else 1), MAX_LANE_COUNT)
    get_current_trace().lane_count = lane_count
    get_current_trace().is_outlining = True
    with context.iterate_items(lane_count) as first:
        sample_index, node = divide_index(
            minimum(first + make_constant_vector(range(lane_count), U64), context.stop - 1), nodes
        )
        start = 2 * half * node
        child_masses = level.gather_elements(sample_index) + 16 * node
        left = gather_lanes(child_masses, F64)
        right = where(length > 1, gather_lanes(child_masses + 8, F64), 0)
        count_address = out.get_address(sample_index * length + start)
        if trials is None:
            node_count = gather_lanes(count_address, out.dtype.storage_type).convert_to(I64)
        else:
            n = (
                trials.bitcast_to(I64).convert_to(I128)
                if isinstance(trials, Value)
                else widen_parameter(
                    trials.gather_elements(sample_index), trials.dtype, ParameterKind.INTEGER
                )
            )
            root_mass = gather_lanes(child_masses + 8 * minimum(length, 2), F64)
            is_valid = (root_mass >= 0) & (n >= 0) & (n <= out.dtype.max_value)
            is_valid = (
                is_valid if replace else is_valid & (n.convert_to(I64).convert_to(F64) <= root_mass)
            )
            node_count = where(is_valid, n.convert_to(I64), -1)
            context.report_error(~is_valid, sample_index)
        is_valid = node_count >= 0
        n, left, right = (where(is_valid, x, 0) for x in (node_count, left, right))
        sampler_context = ExactContext(
            sample_positions.get_words(sample_index, start + half - 1), INT64, F64
        )
        # Sample the child with the smaller mass, whose probability has the smaller rounding error.
        if replace:
            smaller_count = sample_binomial(
                sampler_context, n, where(n > 0, minimum(left, right) / (left + right), 0)
            )
            right_count = where(
                right < left, smaller_count.bitcast_to(I64), n - smaller_count.bitcast_to(I64)
            )
        else:
            right_count = sample_hypergeometric(
                sampler_context, right.convert_to(I64), left.convert_to(I64), n
            ).bitcast_to(I64)
        scatter_lanes(
            count_address, where(is_valid, n - right_count, -1).convert_to(out.dtype.storage_type)
        )
        scatter_lanes(
            out.get_address(sample_index * length + start + half),
            where(is_valid, right_count, -1).convert_to(out.dtype.storage_type),
            (length > 1).broadcast_lanes(lane_count),
        )
