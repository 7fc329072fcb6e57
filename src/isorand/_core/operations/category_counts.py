"""Counts over many categories: `multinomial` and `multivariate_hypergeometric`."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from isorand._core.distributions.base import Constraint
from isorand._core.distributions.hypergeometric import MAX_ITEM_COUNT
from isorand._core.dtypes import FLOAT64, INDEX_DTYPES
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.multinomial_tree import (
    MAX_LANE_COUNT,
    SUBTREE_HEIGHT,
    split_counts,
    sum_masses,
    sum_subtrees,
)
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.operations import row_validation
from isorand._core.operations.array_spec import (
    ArraySpec,
    create_divisor,
    create_iota,
    pack_elements,
    pack_rows,
)
from isorand._core.operations.error_messages import read_element
from isorand._core.operations.operation import (
    CallSpec,
    Operation,
    Parameter,
    Role,
    create_scalar_check,
)
from isorand._core.operations.plan_builder import PlanBuilder, select_group_size
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck
from isorand._core.validation import validate_choice, validate_integer

_MIN_DIVIDED_HEIGHT = 14  # from this height, several GPU blocks share a tree


def _compute_level_starts(category_count: int) -> list[int]:
    """Return the index at which each level of the tree of masses starts, and the total count."""
    starts, node_count = [0, category_count], category_count
    while node_count > 1 or len(starts) == 2:
        node_count = (node_count + 1) // 2
        starts.append(starts[-1] + node_count)
    return starts


class _CategoryCountsOperation(Operation):
    """Splits a number of trials among categories, with one draw at each node of a binary tree."""

    algorithm = "conditional draws down a binary tree"

    def __init__(self, trials_name: str, weights_name: str, with_replacement: bool) -> None:
        self._trials_name, self._weights_name = trials_name, weights_name
        self._with_replacement = with_replacement
        self._constraints = (
            Constraint((trials_name,), "be at least 0", lambda _, n: n >= 0),
            Constraint(
                (trials_name,), "be at most {dtype.max_value}", lambda t, n: n <= t.max_value
            ),
        )

    @abstractmethod
    def _raise_row_error(self, row: np.ndarray, index: tuple[int, ...], trial_count: int) -> None:
        """Raise for the row of weights at `index`, which the kernel has reported."""

    def infer_output(self, call: CallSpec) -> OutputSpec:
        weights, trials = call.get_vectors(self._weights_name), call.arguments[self._trials_name]
        shapes, length = {self._weights_name: weights.shape[:-1]}, weights.shape[-1]
        if isinstance(trials, ArraySpec):
            shapes[self._trials_name] = trials.shape
        return call.infer_output(call.select_dtype(INDEX_DTYPES), shapes, (length,), length)

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        trials = {self._trials_name: call.arguments[self._trials_name]}
        return create_scalar_check(self._constraints, output.dtype, trials)

    def _raise_error(self, output: OutputSpec, arguments: Mapping[str, Any], sample: int) -> None:
        shape, max_count = output.shard.shape, int(output.dtype.max_value)
        trial_count = read_element(arguments[self._trials_name], shape, sample)[0]
        trial_count = validate_integer(trial_count, self._trials_name, 0, max_count)
        row, index = read_element(arguments[self._weights_name], shape, sample, core_ndim=1)
        self._raise_row_error(row, index, trial_count)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        if not builder.out.size:
            return
        weights, sample_shape = arguments[self._weights_name], builder.output.shard.shape
        batch_shape, length = weights.shape[:-1], weights.shape[-1]
        starts, group_size = _compute_level_starts(length), select_group_size(length)
        masses = builder.allocate_workspace((*batch_shape, starts[-1]), FLOAT64).address
        rounding_error = row_validation.get_sum_rounding_error(weights.dtype)
        tree_arguments: dict[str, Any] = {
            "masses": masses,
            "pitch": starts[-1],
            "weights": pack_rows(weights),
            "length": length,
            "tolerance": rounding_error if self._with_replacement else None,
        }
        has_subtrees = builder.on_gpu and len(starts) - 2 >= _MIN_DIVIDED_HEIGHT
        if has_subtrees:
            subtree_count = -(-length // 2**SUBTREE_HEIGHT)
            builder.add_kernel(
                sum_subtrees,
                prod(batch_shape) * subtree_count,
                2**SUBTREE_HEIGHT,
                BLOCK_SIZE,
                **tree_arguments,
                subtrees=create_divisor(subtree_count),
            )
        builder.add_kernel(
            sum_masses,
            prod(batch_shape),
            4 * length,
            group_size,
            **tree_arguments,
            group_size=mark_constexpr(group_size),
            has_subtrees=has_subtrees,
        )
        trials = arguments[self._trials_name]
        trials = pack_elements(trials, sample_shape) if isinstance(trials, ArraySpec) else trials
        is_long = not builder.on_gpu and prod(sample_shape) >= MAX_LANE_COUNT
        for level in reversed(range(len(starts) - 2)):
            node_count = max(-(-(length - 2**level) // 2 ** (level + 1)), 1)
            level_masses = create_iota(batch_shape, masses + 8 * starts[level], 8 * starts[-1])
            builder.add_kernel(
                split_counts,
                prod(sample_shape) * node_count,
                16,
                raise_error=None if trials is None else partial(self._raise_error, builder.output),
                out=pack_elements(builder.out),
                sample_positions=builder.pack_sample_positions(),
                length=length,
                replace=self._with_replacement,
                level=pack_elements(level_masses, sample_shape),
                half=2**level,
                nodes=create_divisor(node_count),
                trials=trials,
                is_long=is_long,
            )
            trials = None  # lower levels split the counts of the level above


class MultinomialOperation(_CategoryCountsOperation):
    name = "multinomial"

    def __init__(self) -> None:
        super().__init__("n", "pvals", with_replacement=True)
        self.parameters = {"n": Parameter(Role.INTEGER), "pvals": Parameter(Role.REAL, core_ndim=1)}

    def _raise_row_error(self, row: np.ndarray, index: tuple[int, ...], trial_count: int) -> None:
        row_validation.validate_weights("pvals", row, index)
        in_row = row_validation.format_row_index(index)
        raise ValueError(f"pvals must sum to at most 1; got {row.sum(dtype=float)}{in_row}")


class MultivariateHypergeometricOperation(_CategoryCountsOperation):
    name = "multivariate_hypergeometric"

    def __init__(self) -> None:
        super().__init__("nsample", "colors", with_replacement=False)
        convert_method = partial(validate_choice, choices=("marginals", "count"))
        self.parameters = {
            "colors": Parameter(Role.INTEGER, core_ndim=1),
            "nsample": Parameter(Role.INTEGER),
            "method": Parameter(Role.OPTION, convert=convert_method),
        }

    def _raise_row_error(self, row: np.ndarray, index: tuple[int, ...], trial_count: int) -> None:
        is_count = (row >= 0) & (row < np.inf) & (row == np.floor(row))
        row_validation.validate_entries("colors", row, index, is_count, "be non-negative integers")
        total, in_row = row.sum(dtype=float), row_validation.format_row_index(index)
        if total >= MAX_ITEM_COUNT:
            raise ValueError(f"colors must sum to less than 10**9; got {total:.0f}{in_row}")
        raise ValueError(
            f"nsample must be at most the sum of colors, {total:.0f}{in_row}; got {trial_count}"
        )
