"""Indices by the inverse CDF of integer weights, which `choice` uses."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from isorand._core.distributions.cdf_table import CDF_TABLE_INDEX
from isorand._core.dtypes import INDEX_DTYPES, UINT64
from isorand._core.kernels import inverse_cdf as kernels
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.target import WARP_SIZE
from isorand._core.kernels.weights import CHUNK_SIZE
from isorand._core.operations import row_validation
from isorand._core.operations.array_spec import ArraySpec, create_iota, pack_elements, pack_rows
from isorand._core.operations.error_messages import read_element
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder, select_group_size
from isorand._core.runtime.bindings import Word
from isorand._core.runtime.launch_plan import OutputSpec, Shape

# Searches that read this many entries cost as much as the launches that build CDF tables.
_MIN_SEARCH_COST_FOR_TABLES = 2**17
_GUIDE_CELLS_PER_ENTRY = 8  # which leaves about 1 draw in 200 to a binary search


def _raise_row_error(
    name: str, shape: Shape, arguments: Mapping[str, Any], row_number: int
) -> None:
    row, index = read_element(arguments[name], shape, row_number, core_ndim=1)
    row_validation.validate_weights(name, row, index)
    in_row = row_validation.format_row_index(index)
    raise ValueError(f"{name} must sum to 1; got {row.sum(dtype=float)}{in_row}")


class InverseCdfBatch:
    """Adds the launches for the rows of `weights`, which are the argument `name`."""

    def __init__(
        self, builder: PlanBuilder, name: str, weights: ArraySpec, is_normalized: bool = False
    ) -> None:
        self._builder, self._shape = builder, weights.shape[:-1]
        self._row_count, self._length = prod(self._shape), weights.shape[-1]
        self._chunk_count = -(-self._length // CHUNK_SIZE)
        self._group_size = min(select_group_size(self._length), WARP_SIZE)
        self._tolerance = row_validation.get_sum_tolerance(weights.dtype) if is_normalized else 0.0
        self._raise_error = partial(_raise_row_error, name, self._shape)
        self._weight_arguments: dict[str, Any] = {
            "entries": pack_rows(weights),
            "length": self._length,
            "group_size": mark_constexpr(self._group_size),
        }

    def _add_chunk_pass(self, body: Any, **arguments: Any) -> None:
        work = self._row_count * self._chunk_count, min(self._length, CHUNK_SIZE), self._group_size
        self._builder.add_kernel(body, *work, **arguments, **self._weight_arguments)

    def _add_summaries(self) -> Word:
        shape = self._row_count * self._chunk_count, 2
        summaries = self._builder.allocate_workspace(shape, UINT64).address
        self._add_chunk_pass(kernels.summarize_chunks, summaries=summaries)
        return summaries

    def add_prefix_sums(self) -> tuple[ArraySpec, Word]:
        """Check the rows. Return their chunk starts, ending in the total, and the summaries."""
        summaries = self._add_summaries()
        starts = self._builder.allocate_workspace((*self._shape, self._chunk_count + 2), UINT64)
        group_size = select_group_size(8 * self._chunk_count)
        self._builder.add_kernel(
            kernels.accumulate_chunk_sums,
            self._row_count,
            8 * self._chunk_count,
            group_size,
            raise_error=self._raise_error,
            starts=starts.address,
            summaries=summaries,
            tolerance=self._tolerance,
            **self._weight_arguments | {"group_size": mark_constexpr(group_size)},
        )
        return starts, summaries

    def add_sampling(self, out: ArraySpec) -> None:
        """Fill `out` with indices, at one position each."""
        samples_per_row = out.size // self._row_count
        search_cost = min(self._length, CHUNK_SIZE) + 4 * self._chunk_count + 16  # entries read
        are_tables_cheaper = samples_per_row * search_cost > 8 * self._length + 256
        if are_tables_cheaper and out.size * search_cost > _MIN_SEARCH_COST_FOR_TABLES:
            self._add_table_sampling(out, samples_per_row)
            return
        summaries = self._add_summaries() if self._chunk_count > 1 else None
        self._builder.add_kernel(
            kernels.sample_by_search,
            out.size,
            4 * search_cost,
            self._group_size,
            raise_error=self._raise_error,
            out=pack_elements(out),
            sample_positions=self._builder.pack_sample_positions(),
            rows=pack_elements(create_iota(self._shape), out.shape),
            summaries=summaries,
            tolerance=self._tolerance,
            **self._weight_arguments,
        )

    def _add_table_sampling(self, out: ArraySpec, samples_per_row: int) -> None:
        builder, length = self._builder, self._length
        starts, summaries = self.add_prefix_sums()
        cell_bits = min(
            _GUIDE_CELLS_PER_ENTRY * length - 1, samples_per_row // 8, 2**30
        ).bit_length()
        cell_count = 2**cell_bits + 1
        tables = builder.allocate_workspace((self._row_count, length + cell_count), UINT64)
        pitch = tables.strides[0]
        layout: dict[str, Any] = {"tables": tables.address, "pitch": pitch}
        self._add_chunk_pass(
            kernels.build_cdf_tables, **layout, starts=starts.address, summaries=summaries
        )
        sizes: dict[str, Any] = {"length": length, "cell_bits": cell_bits}
        builder.add_kernel(
            kernels.build_guide_tables, self._row_count * cell_count, 16, **layout, **sizes
        )
        is_single = self._row_count == 1
        table = tables.address if is_single else create_iota(self._shape, tables.address, pitch)
        builder.add_elementwise(CDF_TABLE_INDEX, out, {"table": table, **sizes})


class InverseCdfOperation(Operation):
    """Indices into each row of `weights`, for `torch.multinomial`'s draws with replacement."""

    name = "inverse_cdf"

    def __init__(self) -> None:
        self.parameters = {"weights": Parameter(Role.REAL, core_ndim=1)}

    def infer_output(self, call: CallSpec) -> OutputSpec:
        shapes = {"weights": call.get_vectors("weights").shape[:-1]}
        return call.infer_output(call.select_dtype(INDEX_DTYPES), shapes)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        if builder.out.size:
            InverseCdfBatch(builder, "weights", arguments["weights"]).add_sampling(builder.out)
