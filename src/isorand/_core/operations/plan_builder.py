"""`PlanBuilder`: collects an operation's launches and lays out its workspace."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

from isorand._core.arrays.view import CPU
from isorand._core.backends.cuda import driver
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dtypes import DType
from isorand._core.kernels.argument_block import (
    MIN_WIDE_INDEX_ITEMS,
    ElementwiseKernelSpec,
    PhiloxState,
)
from isorand._core.kernels.keyword_arguments import PackedArgument, bind_kernel_arguments
from isorand._core.kernels.parameter_validation import validate_parameters
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.kernels.tracing import CustomKernelSpec, IndirectStateKernel, KernelSpec
from isorand._core.operations.array_spec import ArraySpec, create_iota, encode_array
from isorand._core.operations.indexing import compute_position_layouts, encode_strides, locate_shard
from isorand._core.operations.shapes import create_full_shard
from isorand._core.runtime.bindings import RealReference, Reference, Slot, Word, encode_scalar
from isorand._core.runtime.launch_plan import (
    ALIGNMENT_COUNT,
    ALL_ALIGNMENTS,
    WORKSPACE_ALIGNMENT,
    ErrorHandler,
    KernelLaunch,
    LaunchPlan,
    OutputSpec,
    ScalarCheck,
    Shape,
    Shard,
    create_header,
)

_CPU_CHUNK_COST = 2**17  # in elements
# Starting a GPU block costs as much as this many cheap work items for each thread.
_GPU_CHEAP_ITEMS_PER_THREAD = 4
_MAX_ROW_LENGTHS = {SINGLE_THREAD: 48, WARP_SIZE: 4096}
_MAX_WORKSPACE_ELEMENT_COUNT = 2**58
# The device of a plan that must run on every GPU. It is tuned for an H100.
ANY_GPU = 2**31
_H100_MULTIPROCESSOR_COUNT = 132


def select_group_size(row_length: int) -> int:
    """Return the number of GPU threads that cooperate on a row."""
    sizes = (size for size, max_length in _MAX_ROW_LENGTHS.items() if row_length <= max_length)
    return next(sizes, BLOCK_SIZE)


def is_scalar_draw(output: OutputSpec, device: int) -> bool:
    """Return whether scalar code may serve a call: it takes half as long as one vector."""
    return device == CPU and not (output.global_shape or output.core_shape)


class PlanBuilder:
    def __init__(
        self,
        output: OutputSpec,
        device: int,
        out: ArraySpec | None,
        batched_keys: ArraySpec | None,
        check: bool,
        is_size_generic: bool,
        is_indirect: bool,
        engine: str,
    ) -> None:
        self.output, self.device, self.on_gpu = output, device, device != CPU
        self.out = out or ArraySpec.create_contiguous(
            Reference(Slot.OUT), output.shape, output.dtype
        )
        self.batched_keys = batched_keys
        # The address from which kernels load their key and position, unless the host knows them.
        self.state_address: Word | None = Reference(Slot.KEY) if is_indirect else None
        # The key, c3 and position of a stateless operation, in place of the generator's.
        self.host_state: PhiloxState | None = None
        self.is_random = True  # False if no kernel of the operation reads a Philox state
        self.is_checked, self._is_size_generic = check, is_size_generic
        self._engine = engine
        self._launches: list[KernelLaunch] = []
        self._workspace_size = 0

    def create_plan(self, scalar_check: ScalarCheck | None) -> LaunchPlan:
        batch_ndim = len(self.batched_keys.shape) - 1 if self.batched_keys else 0
        increment: Word = self.output.compute_offset_increment(batch_ndim)
        output: OutputSpec | None = self.output
        if self._is_size_generic:
            output, increment = None, Reference(Slot.OFFSET_INCREMENT)
        launches = tuple(self._launches)
        return LaunchPlan(
            self.device, launches, output, increment, self._workspace_size, scalar_check
        )

    def get_multiprocessor_count(self) -> int:
        if self.device == ANY_GPU:
            return _H100_MULTIPROCESSOR_COUNT
        return driver.get_multiprocessor_count(self.device)

    def get_position_count(self, count: int) -> Word:
        """Return `count`, or a reference to the call's position count in a size-generic plan."""
        return Reference(Slot.OFFSET_INCREMENT) if self._is_size_generic else count

    def allocate_workspace(self, shape: Shape, dtype: DType, padding: int = 0) -> ArraySpec:
        """Return a contiguous temporary array, followed by `padding` addressable elements."""
        if prod(shape) >= _MAX_WORKSPACE_ELEMENT_COUNT:
            raise ValueError(f"a workspace of shape {shape} is too large for any memory")
        address = Reference(Slot.WORKSPACE, self._workspace_size)
        byte_count = (prod(shape) + padding) * dtype.itemsize
        self._workspace_size += byte_count + -byte_count % WORKSPACE_ALIGNMENT
        return ArraySpec.create_contiguous(address, shape, dtype)

    def pack_sample_positions(self) -> PackedArgument:
        """Pack a `SamplePositions` argument: each sample's key and first position."""
        keys, (global_shape, shard, _, _, positions_per_sample) = self.batched_keys, self.output
        positions, key_indexing = locate_shard(
            global_shape, shard, keys and keys.layout, positions_per_sample
        )
        axis_count, axis_words = encode_strides(shard.shape, positions.strides)
        words: tuple[Word, ...] = (positions.start, *axis_words)
        key_axis_count = 0
        if keys:
            key_axis_count, axis_words = encode_strides(shard.shape, key_indexing.strides)
            words += (keys.address + key_indexing.start, *axis_words)
        return PackedArgument(("origins", axis_count, key_axis_count), words)

    def add_launch(
        self,
        spec: ElementwiseKernelSpec | CustomKernelSpec,
        words: Sequence[Word],
        work_item_count: Word,
        items_per_worker: Word = 0,
        *,
        skip: int = 0,
        raise_error: ErrorHandler | None = None,
        alignment_mask: int = ALL_ALIGNMENTS,
        cost_per_item: int = 1,
    ) -> None:
        """Add a launch whose first position is `skip` past the offset.

        `words` follow the header, and must start with an address on the device.
        """
        raise_error = raise_error if self.is_checked else None
        header = create_header(work_item_count, items_per_worker, skip, raise_error is not None)
        spec = spec if spec.engine == self._engine else spec._replace(engine=self._engine)
        kernel: KernelSpec = spec
        if self.state_address is not None:
            kernel = IndirectStateKernel(spec)
            header = header._replace(key=self.state_address, c3=0, position=skip)
        elif self.host_state is not None:
            key, c3, position = self.host_state
            header = header._replace(key=key, c3=c3, position=position + skip)
        is_variable = (
            isinstance(spec, ElementwiseKernelSpec) and spec.distribution.has_variable_cost
        )
        options = raise_error, alignment_mask, cost_per_item
        self._launches.append(
            KernelLaunch(kernel, (*header, *words), *options, has_variable_cost=is_variable)
        )

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def repeat_launches(self, first_launch: int, count: int, guard_address: Word) -> None:
        """Run the launches from index `first_launch` up to `count` times in all.

        They must have no effect once the word at `guard_address` is 0, so that they can be skipped.
        """
        repeated = [x._replace(guard_address=guard_address) for x in self._launches[first_launch:]]
        self._launches += repeated * (count - 1)

    def count_items_per_worker(
        self, cost_per_item: int, group_size: int = SINGLE_THREAD, cpu_granule: int = 1
    ) -> int:
        """Return the work items of one CPU chunk or GPU block, for `add_kernel`'s arguments."""
        if self.on_gpu:
            items_per_group = _GPU_CHEAP_ITEMS_PER_THREAD if cost_per_item == 1 else 1
            return BLOCK_SIZE // group_size * items_per_group
        return -(-_CPU_CHUNK_COST // (cost_per_item * cpu_granule)) * cpu_granule

    def add_kernel(
        self,
        body: Callable[..., None],
        work_item_count: int,
        cost_per_item: int = 1,
        group_size: int = SINGLE_THREAD,
        cpu_granule: int = 1,
        /,
        raise_error: ErrorHandler | None = None,
        **arguments: Any,
    ) -> None:
        """Add a launch of `body(context, **arguments)`. The first argument is device memory.

        `cost_per_item` is in elements. A GPU gives each work item `group_size` threads, and a CPU
        thread takes a multiple of `cpu_granule` work items.
        """
        items_per_worker = self.count_items_per_worker(cost_per_item, group_size, cpu_granule)
        spec, words = bind_kernel_arguments(
            body, {k: _pack_scalar(x) for k, x in arguments.items()}
        )
        self.add_launch(
            spec if spec.is_random == self.is_random else spec._replace(is_random=self.is_random),
            words,
            work_item_count,
            items_per_worker,
            raise_error=raise_error,
            cost_per_item=cost_per_item,
        )

    def add_elementwise(
        self,
        distribution: Distribution,
        out: ArraySpec,
        values: Mapping[str, Any],
        raise_error: ErrorHandler | None = None,
    ) -> None:
        """Add an elementwise draw. Axes of `out` past the shard's count a sample's positions.

        A value with the address of `out` must have its elements. The draw is then in place.
        """
        spec, words = encode_elementwise_arguments(distribution, out, values)
        raise_error = raise_error if any(spec.parameters) or distribution.can_fail else None
        if raise_error and self.is_checked and spec.in_place_index is not None:
            self._add_parameter_validation(distribution, out, values, raise_error)
            raise_error = None
        if self._is_size_generic:
            self.add_launch(spec, words, Reference(Slot.OFFSET_INCREMENT), raise_error=raise_error)
        elif is_scalar_draw(self.output, self.device) and self._has_scalar_kernel(spec, out):
            self.add_launch(spec._replace(is_scalar=True), words, 1, 1, raise_error=raise_error)
        elif self._is_one_run(spec):
            needs_wide_index = out.size >= MIN_WIDE_INDEX_ITEMS and spec.has_axes
            spec = spec._replace(needs_wide_index=True) if needs_wide_index else spec
            self.add_launch(spec, words, out.size, raise_error=raise_error)
        else:
            self._add_alignment_variants(spec, out, words, raise_error)

    def _has_scalar_kernel(self, spec: ElementwiseKernelSpec, out: ArraySpec) -> bool:
        is_built_in = type(spec.distribution) is Distribution
        return is_built_in and not (out.shape or any(spec.parameters)) and self._is_one_run(spec)

    def _is_one_run(self, spec: ElementwiseKernelSpec) -> bool:
        """Detect the usual case cheaply: a contiguous output of consecutive positions."""
        is_whole = self.output.shard == create_full_shard(self.output.global_shape)
        return is_whole and self.batched_keys is None and not spec.out.axis_count

    def _add_parameter_validation(
        self,
        distribution: Distribution,
        out: ArraySpec,
        values: Mapping[str, Any],
        raise_error: ErrorHandler,
    ) -> None:
        """Check the arrays in a launch of their own, so that an error leaves `out` unchanged."""
        arrays = {name: x for name, x in values.items() if isinstance(x, ArraySpec)}
        if not any(arrays.keys() & x.parameter_names for x in distribution.constraints):
            return
        # Iterate in the memory order of `out`, but report indices in C order.
        axes = [axis for axis, length in enumerate(out.shape) if length > 1]
        axes.sort(key=lambda axis: -abs(out.strides[axis]))

        def permute_axes(array: ArraySpec) -> ArraySpec:
            strides = array.layout.get_broadcast_strides(out.shape)
            return array._replace(
                shape=tuple(out.shape[i] for i in axes), strides=tuple(strides[i] for i in axes)
            )

        permuted_values = {**values, **{name: permute_axes(x) for name, x in arrays.items()}}
        spec, words = encode_elementwise_arguments(distribution, permute_axes(out), permuted_values)
        index_access = None
        if axes != sorted(axes):
            indices = permute_axes(create_iota(out.shape))
            index_access, index_words = encode_array(indices, indices.shape)
            words += index_words
        needs_wide_index = spec.has_axes and out.size >= MIN_WIDE_INDEX_ITEMS
        options = spec._replace(needs_wide_index=needs_wide_index), index_access
        kernel = CustomKernelSpec(validate_parameters, options)
        self.add_launch(kernel, words, self.get_position_count(out.size), raise_error=raise_error)

    def _add_alignment_variants(
        self,
        spec: ElementwiseKernelSpec,
        out: ArraySpec,
        words: tuple[Word, ...],
        raise_error: ErrorHandler | None,
    ) -> None:
        """Short runs need fewer work items at some offsets, so each alignment gets its best."""
        keys, shard = self.batched_keys, self.output.shard
        core_shape = out.shape[len(shard.shape) :]
        # A transposed traversal buffers one result per sample, so it helps only if stores dominate.
        is_c_order = spec.distribution.has_several_results or spec.distribution.has_variable_cost
        layouts = compute_position_layouts(
            (*self.output.global_shape, *core_shape),
            Shard((*shard.indices, *map(range, core_shape)), out.shape),
            keys and keys.layout,
            (create_iota(out.shape) if is_c_order else out).layout,
            spec.distribution.positions_per_block,
            self.on_gpu,
            range(ALIGNMENT_COUNT) if self.state_address is None else [None],
        )
        for layout, alignments in layouts.items():
            variant = spec._replace(
                run_axis_count=layout.run_axis_count,
                has_batched_keys=keys is not None,
                is_transposed=layout.is_transposed,
                is_padded=layout.is_padded,
            )
            if layout.work_item_count >= MIN_WIDE_INDEX_ITEMS and variant.has_axes:
                variant = variant._replace(needs_wide_index=True)
            key_words = (
                (keys.address + layout.first_key_offset, *layout.key_axis_words) if keys else ()
            )
            self.add_launch(
                variant,
                (*words, *layout.run_words, *key_words),
                layout.work_item_count,
                skip=layout.first_position,
                raise_error=raise_error,
                alignment_mask=sum(ALL_ALIGNMENTS if x is None else 1 << x for x in alignments),
            )


def encode_elementwise_arguments(
    distribution: Distribution, out: ArraySpec, values: Mapping[str, Any]
) -> tuple[ElementwiseKernelSpec, tuple[Word, ...]]:
    """Return the spec for one run of positions, and the words of `out` and the parameters."""
    out_access, words = encode_array(out, out.shape)
    accesses, in_place_index = [], None
    for index, (name, kind) in enumerate(distribution.parameters.items()):
        value, access = values[name], None
        if isinstance(value, ArraySpec):
            access, value_words = encode_array(value, out.shape)
            in_place_index = index if value.address == out.address else in_place_index
        else:
            value_words = encode_scalar(value, kind is ParameterKind.INTEGER)
        accesses.append(access)
        words += value_words
    spec = ElementwiseKernelSpec(
        distribution, out_access, tuple(accesses), in_place_index=in_place_index
    )
    return spec, words


def _pack_scalar(value: Any) -> Any:
    if isinstance(value, Reference):
        return PackedArgument(("real" if isinstance(value, RealReference) else "word",), (value,))
    return value
