"""The operations that reduce a sampler's draw, or a range of its strips, without storing it."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from math import lcm, prod
from typing import Any, NamedTuple

from isorand._core.dtypes import FLOAT64, INT64, UINT8, DType
from isorand._core.engines.draw_layout import GROUP_SIZE
from isorand._core.kernels import moments, sample_histogram
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.strips import StripLayout, StripSpec
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.kernels.tracing import CustomKernelSpec
from isorand._core.operations.array_spec import ArraySpec, create_divisor
from isorand._core.operations.indexing import encode_strides
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder, encode_elementwise_arguments
from isorand._core.operations.sampler import SamplerOperation
from isorand._core.operations.shapes import create_full_shard, resolve_output_shape
from isorand._core.runtime.bindings import Word
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck, Shape

MAX_ELEMENT_COUNT = 2**48  # exclusive; a kernel reports a failed sample's index in 48 bits
GPU_GROUP_COUNT = 2**17  # enough work items to fill the largest GPUs
# The least and the most rows of a strip, by `Program.has_variable_cost`. A leaf costs as much as
# dozens of cheap samples, and one strip of expensive samples must not take long.
_ROWS_PER_STRIP = {False: (32, 1024), True: (1, 16)}
_MIN_WORK_ITEM_COUNT = 4  # more would slow large batches of small draws, which merge each leaf
_MAX_VECTOR_GROUP_COUNT = 16  # the work items in a CPU's widest step
# A CPU launch aims for this many chunks, within these limits on their samples.
_CPU_CHUNK_COUNT, _MIN_EXPENSIVE_CHUNK_SIZE, _MAX_CHUNK_SIZE = 256, 2**10, 2**17
_MERGE_COST = 32  # of one merge, in elements
_GPU_MERGE_LANE_COUNT, _CPU_MERGE_LANE_COUNT = 4, 16
_PARTIAL_LENGTH = len(moments.PartialMoments._fields)
# These are not identifiers, so that no parameter of a sampler has their names.
OPTIONS, FIRST_STRIP, BIN_TABLE = "(options)", "(first strip)", "(bin table)"
COMMON_PARAMETERS = {
    OPTIONS: Parameter(Role.OPTION),
    FIRST_STRIP: Parameter(Role.INTEGER, is_scalar=True),
    "(placement)": Parameter(Role.PLACEMENT),
    "(callback)": Parameter(Role.CALLBACK),
}


def round_down_to_power_of_two(count: int) -> int:
    """Return the largest power of two that is at most `count`, or 1 if `count` is 0."""
    return 1 << max(count.bit_length() - 1, 0)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class StripPartition(NamedTuple):
    """The division of one stream's draw into strips.

    It fixes the order of summation, so it must not depend on the device, the offset or the batch.
    """

    groups_per_row: int
    rows_per_strip: int
    row_count: int

    @classmethod
    def from_shape(
        cls, sample_count: int, column_count: int, has_variable_cost: bool
    ) -> "StripPartition":
        row_length = lcm(max(column_count, 1), GROUP_SIZE)
        row_count = -(-(sample_count * column_count + GROUP_SIZE - 1) // row_length)
        group_count = row_count * row_length // GROUP_SIZE
        min_row_count, max_row_count = _ROWS_PER_STRIP[has_variable_cost]
        # A small draw has shorter strips, so that several lanes share its rows.
        small_row_count = round_up_to_power_of_two(-(-group_count // _MIN_WORK_ITEM_COUNT))
        rows_per_strip = max(
            min(min_row_count, small_row_count),
            min(max_row_count, round_down_to_power_of_two(group_count // GPU_GROUP_COUNT)),
        )
        return cls(row_length // GROUP_SIZE, rows_per_strip, row_count)

    @property
    def strip_count(self) -> int:
        return -(-self.row_count // self.rows_per_strip)

    @property
    def samples_per_group(self) -> int:
        return GROUP_SIZE * min(self.rows_per_strip, self.row_count)


class ReductionOperation(Operation):
    """The output's axes are those of the batched keys, the parameters, the results, and one more.

    `OPTIONS` is a tuple that starts with the sample count and a strip count. If that is None, the
    call gives the final result. Otherwise it gives the partial result of that many strips from
    `FIRST_STRIP`, and needs a temporary state, because it advances the offset by the whole draw.
    """

    def __init__(self, sampler: SamplerOperation, **parameters: Parameter) -> None:
        self.sampler = sampler
        self.parameters = {**sampler.parameters, **COMMON_PARAMETERS, **parameters}

    @abstractmethod
    def _describe_cells(self, options: tuple[Any, ...]) -> tuple[DType, int]:
        """Return the output's dtype, and the length of its last axis."""

    def _select_sampler_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in self.sampler.parameters}

    def _get_parameter_shape(self, arguments: Mapping[str, Any]) -> Shape:
        shapes = self.sampler.get_broadcast_shapes(self._select_sampler_arguments(arguments))
        return resolve_output_shape(None, None, None, (), shapes)[0]

    def infer_output(self, call: CallSpec) -> OutputSpec:
        options = call.arguments[OPTIONS]
        shape = call.batch_shape + self._get_parameter_shape(call.arguments)
        sample_count = options[0]
        if sample_count * prod(shape) >= MAX_ELEMENT_COUNT:
            raise ValueError(
                "a reduction must have fewer than 2**48 samples in all; got "
                f"sample_count={sample_count} for each element of shape {shape}"
            )
        dtype, cell_count = self._describe_cells(options)
        core_shape = (*self.sampler.program.result_shape, cell_count)
        return OutputSpec(shape, create_full_shard(shape), dtype, core_shape, sample_count)

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        call = call._replace(arguments=self._select_sampler_arguments(call.arguments))
        return self.sampler.get_scalar_check(
            call, output._replace(dtype=self.sampler.program.dtype)
        )

    def partition_draw(self, arguments: Mapping[str, Any]) -> StripPartition:
        column_count = prod(self._get_parameter_shape(arguments))
        has_variable_cost = self.sampler.program.has_variable_cost
        return StripPartition.from_shape(arguments[OPTIONS][0], column_count, has_variable_cost)

    def _count_strips(self, arguments: Mapping[str, Any]) -> int:
        """Return the number of strips of each stream that the call reduces."""
        return int(arguments[OPTIONS][1] or self.partition_draw(arguments).strip_count)

    def _select_worker_size(self, on_gpu: bool, group_count: int, samples_per_group: int) -> int:
        if on_gpu:
            return BLOCK_SIZE  # `StripSampler` requires it
        chunk_size = _MAX_CHUNK_SIZE
        if self.sampler.program.has_variable_cost:
            even_size = group_count * samples_per_group // _CPU_CHUNK_COUNT
            chunk_size = min(max(even_size, _MIN_EXPENSIVE_CHUNK_SIZE), chunk_size)
        vector_count = -(-chunk_size // (samples_per_group * _MAX_VECTOR_GROUP_COUNT))
        return vector_count * _MAX_VECTOR_GROUP_COUNT

    def _add_strip_launch(
        self,
        builder: PlanBuilder,
        arguments: Mapping[str, Any],
        body: Callable[..., None],
        words: tuple[Word, ...],
        *options: Hashable,
    ) -> None:
        """Add `body(context, spec, *options)`, which reads `words` and then a `StripSampler`."""
        sampler, keys, sample_count = self.sampler, builder.batched_keys, arguments[OPTIONS][0]
        partition, strip_count = self.partition_draw(arguments), self._count_strips(arguments)
        parameter_shape = self._get_parameter_shape(arguments)
        batch_shape, column_count = keys.shape[:-1] if keys else (), prod(parameter_shape)
        key_axis_count, key_words = 0, tuple[Word, ...]()
        if keys:
            key_axis_count, axis_words = encode_strides(batch_shape, keys.strides[:-1])
            key_words = (keys.address, *axis_words)
        values = sampler.get_kernel_values(self._select_sampler_arguments(arguments))
        # The encoding starts with the address of this array, which the kernel does not read.
        columns = ArraySpec.create_contiguous(0, parameter_shape, sampler.program.dtype)
        elementwise, (_, *parameter_words) = encode_elementwise_arguments(
            sampler.distribution, columns, values
        )
        spec = StripSpec(
            elementwise._replace(in_place_index=None),
            sampler.program.result_count,
            column_count == 1,
            key_axis_count,
        )
        group_count = prod(batch_shape) * strip_count * partition.groups_per_row
        tile_address: Word = 0
        if builder.on_gpu and spec.needs_gpu_workspace:
            tile_shape = -(-group_count // BLOCK_SIZE), spec.gpu_tile_bytes
            tile_address = builder.allocate_workspace(tile_shape, UINT8).address
        element_count = sample_count * column_count
        full_row_count, remainder = divmod(element_count, partition.groups_per_row * GROUP_SIZE)
        layout = StripLayout(
            arguments[FIRST_STRIP],
            partition.rows_per_strip,
            partition.samples_per_group // GROUP_SIZE,
            element_count,
            full_row_count,
            remainder,
            tile_address,
        )
        lengths = strip_count, partition.groups_per_row, column_count
        divisor_words = [word for length in lengths for word in create_divisor(length)]
        draw_shape = (*batch_shape, sample_count, *parameter_shape)

        def raise_error(actual: Mapping[str, Any], error_word: int) -> None:
            sampler.raise_failure(actual, draw_shape, error_word)

        builder.add_launch(
            CustomKernelSpec(body, (spec, *options)),
            (*words, *layout, *divisor_words, *key_words, *parameter_words),
            group_count,
            self._select_worker_size(builder.on_gpu, group_count, partition.samples_per_group),
            raise_error=raise_error if sampler.distribution.can_fail else None,
            cost_per_item=partition.samples_per_group,
        )


def _select_merge_shape(on_gpu: bool, child_count: int, tree_count: int) -> tuple[int, int]:
    """Return the children that a thread merges, and the threads that merge their results."""
    # A single strip has at most GROUP_SIZE leaves for each tree. If there are many small trees,
    # idle lanes and threads would dominate.
    max_child_count = _GPU_MERGE_LANE_COUNT * WARP_SIZE // 2 if on_gpu else GROUP_SIZE
    if child_count <= max_child_count and tree_count >= BLOCK_SIZE:
        return GROUP_SIZE, SINGLE_THREAD
    return (_GPU_MERGE_LANE_COUNT, WARP_SIZE) if on_gpu else (_CPU_MERGE_LANE_COUNT, SINGLE_THREAD)


def _get_moments_length(is_final: bool) -> int:
    return len(moments.FINAL_FIELDS) if is_final else _PARTIAL_LENGTH


class MomentsOperation(ReductionOperation):
    name = "compute_moments"

    def _describe_cells(self, options: tuple[Any, ...]) -> tuple[DType, int]:
        return FLOAT64, _get_moments_length(is_final=options[1] is None)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        if not builder.out.size:
            return
        column_count = prod(self._get_parameter_shape(arguments))
        batch_size = prod(builder.output.global_shape) // column_count
        cell_count = column_count * self.sampler.program.result_count

        def allocate_nodes(node_count: int) -> Word:
            shape = batch_size, node_count, cell_count, _PARTIAL_LENGTH
            return builder.allocate_workspace(shape, FLOAT64).address

        child_count = self._count_strips(arguments)
        if column_count > 1:
            child_count *= lcm(column_count, GROUP_SIZE) // column_count
        children = allocate_nodes(child_count)
        self._add_strip_launch(builder, arguments, moments.compute_leaf_moments, (children,))
        is_root = False
        while not is_root:
            tree_count = batch_size * cell_count
            lane_count, group_size = _select_merge_shape(builder.on_gpu, child_count, tree_count)
            parent_count = -(-child_count // (lane_count * group_size))
            is_root = parent_count == 1
            parents = builder.out.address if is_root else allocate_nodes(parent_count)
            builder.add_kernel(
                moments.merge_tree_levels,
                tree_count * parent_count,
                lane_count * _MERGE_COST,
                group_size,
                out=parents,
                children=children,
                child_count=child_count,
                parents=create_divisor(parent_count),
                cells=create_divisor(cell_count),
                lane_count=mark_constexpr(lane_count),
                group_size=mark_constexpr(group_size),
                is_final=int(is_root and arguments[OPTIONS][1] is None),
            )
            children, child_count = parents, parent_count


class MergeMomentsOperation(Operation):
    """Merges the partial results of two sibling ranges of strips."""

    name, is_stateless = "merge_moments", True

    def __init__(self) -> None:
        partial_moments = Parameter(Role.REAL, core_ndim=1)
        self.parameters = {
            "first": partial_moments,
            "second": partial_moments,
            "is_final": Parameter(Role.OPTION),
            "placement": Parameter(Role.PLACEMENT),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        shape = call.arguments["first"].shape[:-1]
        core_shape = (_get_moments_length(call.arguments["is_final"]),)
        return OutputSpec(shape, create_full_shard(shape), FLOAT64, core_shape, 0)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        builder.is_random = False
        builder.add_kernel(
            moments.merge_sibling_nodes,
            prod(builder.output.global_shape),
            _MERGE_COST,
            out=builder.out.address,
            first=arguments["first"].address,
            second=arguments["second"].address,
            is_final=int(arguments["is_final"]),
        )


class SampleHistogramOperation(ReductionOperation):
    """`OPTIONS` ends with the length of a row of counts, and whether the bins have equal widths."""

    name = "compute_histogram"

    def __init__(self, sampler: SamplerOperation) -> None:
        # The table is an array on the CPU, and an address on a GPU.
        super().__init__(sampler, **{BIN_TABLE: Parameter(Role.INTEGER)})

    def _describe_cells(self, options: tuple[Any, ...]) -> tuple[DType, int]:
        return INT64, options[2]

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, table = builder.out, arguments[BIN_TABLE]
        if not out.size:
            return
        cell_count, has_equal_widths = arguments[OPTIONS][2:]
        table_address = table.address if isinstance(table, ArraySpec) else table
        builder.add_kernel(sample_histogram.clear_counts, out.size, out=out.address)
        words = out.address, table_address, cell_count, out.size
        self._add_strip_launch(
            builder, arguments, sample_histogram.count_samples, words, has_equal_widths
        )
