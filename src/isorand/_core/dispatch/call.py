"""`NormalizedCall`: the Python half of the dispatcher.

It converts any input to numbers and array views, finds or builds the plan, and raises every error.
It also does what native code does not: transfers, stream ordering and CUDA graph capture.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import gcd
from typing import Any

from isorand._core import arrays
from isorand._core.arrays.conversion import convert_parameter, create_parameter_view
from isorand._core.arrays.transfers import (
    allocate_workspace,
    retain_for_graph_replay,
    synchronize_producer_streams,
    transfer_view,
)
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.dispatch import plan_cache
from isorand._core.dispatch.context import ExecutionContext
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.native.dispatch import load_native_dispatcher
from isorand._core.dispatch.plan_cache import PlanEntry
from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.kernels.argument_block import get_float_bits
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.error_messages import validate_constraints
from isorand._core.operations.indexing import is_contiguous
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import is_scalar_draw
from isorand._core.operations.shapes import split_shard_offset
from isorand._core.runtime.bindings import (
    IntegerReference,
    RealReference,
    Reference,
    Slot,
    create_bindings,
    encode_scalar,
    get_parameter_slot,
)
from isorand._core.runtime.launch_plan import OutputSpec
from isorand._core.runtime.linked_plan import LinkedPlan
from isorand._core.validation import validate_boolean, validate_element_count


def _create_array_spec(view: ArrayView, slot: int) -> ArraySpec:
    return ArraySpec(Reference(slot), view.shape, view.strides, view.dtype)


def _validate_alignment(view: ArrayView, name: str) -> None:
    itemsize = view.dtype.itemsize
    if view.device != CPU and view.size and gcd(view.address, *view.strides) % itemsize:
        raise ValueError(f"{name} must be aligned to its {itemsize}-byte elements on a GPU")


def is_special_value(parameter: Parameter, value: float) -> bool:
    """Compare bits, as native code does, so that -0.0 is not 0.0."""
    special = parameter.special_value
    return special is not None and get_float_bits(value) == get_float_bits(special)


def validate_scalar_arguments(
    operation: Operation, spec: CallSpec, output: OutputSpec, arguments: Mapping[str, Any]
) -> None:
    """`arguments` has the value of each scalar that `spec` refers to."""
    if check := operation.get_scalar_check(spec, output):
        names_by_slot = {get_parameter_slot(i): name for i, name in enumerate(operation.parameters)}
        values = {
            name: arguments[names_by_slot[x.slot]] if isinstance(x, Reference) else x
            for name, x in check.operands.items()
        }
        validate_constraints(check.constraints, check.dtype, values)


class NormalizedCall:
    def __init__(
        self, operation: Operation, common: CommonArguments, values: Sequence[Any]
    ) -> None:
        """Validate the call. Nothing is allocated for the output, and no offset is reserved."""
        self.operation, self.common = operation, common
        self.raw_arguments = dict(zip(operation.parameters, values, strict=True))
        by_role = {x.role: self.raw_arguments[name] for name, x in operation.parameters.items()}
        self._callback = by_role.get(Role.CALLBACK)
        state = common.state
        self.context = context = ExecutionContext.from_arguments(
            state,
            common.out,
            common.cuda_stream,
            by_role.get(Role.PLACEMENT),
            operation.has_opaque_output,
            operation.is_stateless,
        )
        self._bindings = create_bindings()
        self.arguments: dict[str, Any] = {}  # numbers, array views and options
        self.input_views: dict[str, ArrayView] = {}
        abstract_arguments = {
            name: self._bind_argument(name, parameter, get_parameter_slot(index))
            for index, (name, parameter) in enumerate(operation.parameters.items())
            if parameter.role <= Role.OPTION
        }
        out = context.output_view
        self.batched_keys: ArrayView | None = state.batched_keys
        self.spec = CallSpec(
            abstract_arguments,
            DTYPES_BY_NAME[state.settings.dtype],
            context.placement.device,
            common.size,
            common.dtype,
            common.shard,
            out and _create_array_spec(out, Slot.OUT),
            self.batched_keys and _create_array_spec(self.batched_keys, Slot.BATCHED_KEYS),
            common.check is True or self._validate_check(),
            state.settings.engine,
        )
        self.output = operation.infer_output(self.spec)
        validate_element_count(self.output.shape)
        validate_scalar_arguments(operation, self.spec, self.output, self.arguments)
        self.offset_increment = self.output.compute_offset_increment(len(self.spec.batch_shape))
        # A plan is built for the shard at index 0, and `shard_offset` is added to the offset.
        self._relative_output, self.shard_offset = self.output, 0
        if common.shard is not None and not operation.is_stateless:
            self._relative_output, self.shard_offset = split_shard_offset(
                self.output, len(self.spec.batch_shape)
            )
        self.in_place_names: tuple[str, ...] = ()  # the parameters that `out` overwrites directly
        self.needs_temporary_output = False
        if out is not None:
            _validate_alignment(out, "out")
            self._resolve_overlaps(out)
        self.is_size_generic = self._is_size_generic()

    def _bind_argument(self, name: str, parameter: Parameter, slot: int) -> Any:
        """Convert an argument and bind its words. Return what `build_plan` may know of it."""
        value = self.raw_arguments[name]
        if parameter.convert:
            value = parameter.convert(value, name)
        if parameter.role is Role.OPTION or (value is None and parameter.is_optional):
            self.arguments[name] = value
            return value
        is_integer, context = parameter.role is Role.INTEGER, self.context
        value = self.arguments[name] = convert_parameter(value, name, is_integer)
        if type(value) is float or type(value) is int:
            for index, word in enumerate(encode_scalar(value, is_integer)):
                self._bindings[slot + index] = word
            if is_special_value(parameter, value):
                return value
            return IntegerReference(slot) if is_integer else RealReference(slot)
        if parameter.is_scalar:
            raise TypeError(f"{name} must be one number; got an array")
        view = create_parameter_view(
            value, name, context.placement, context.cuda_stream, context.is_stream_explicit
        )
        _validate_alignment(view, name)
        self.arguments[name] = self.input_views[name] = view
        self._bindings[slot] = view.address
        return _create_array_spec(view, slot)

    def _validate_check(self) -> bool:
        """An elementwise draw with only scalar parameters ignores `check`."""
        can_fail = self.input_views or self.operation.can_fail_with_scalars
        is_ignored = self.operation.is_elementwise and not can_fail
        return is_ignored or validate_boolean(self.common.check, "check")

    def _resolve_overlaps(self, out: ArrayView) -> None:
        """Draw in place if each parameter that overlaps `out` has exactly its elements.

        Otherwise a sample could overwrite another's parameter, so the samples need a temporary
        array.
        """
        overlapping = {name: x for name, x in self.input_views.items() if out.overlaps_with(x)}
        if not overlapping:
            return
        if not self.operation.is_elementwise:
            raise ValueError(f"out must not overlap {next(iter(overlapping))}")
        is_exact = all(view.broadcasts_exactly_to(out) for view in overlapping.values())
        if is_exact and self.operation.supports_in_place:
            self.in_place_names = tuple(overlapping)
            specs = {name: _create_array_spec(x, Slot.OUT) for name, x in overlapping.items()}
            self.spec = self.spec._replace(arguments={**self.spec.arguments, **specs})
        elif self.context.placement.adapter.has_raw_memory:
            self.needs_temporary_output, self.spec = True, self.spec._replace(out=None)
        else:
            raise ValueError(
                "out may overlap a parameter only if it is a NumPy, torch or CuPy array, or has "
                "the same address, strides and element size"
            )

    def _is_size_generic(self) -> bool:
        """Return whether one plan serves this call at every size."""
        spec, shape = self.spec, self.output.shape
        # Native signatures do not distinguish `size=()` or a 0-d `out` from other sizes.
        if spec.size is None and spec.out is None and is_scalar_draw(self.output, spec.device):
            return False
        is_whole = spec.shard is None and spec.batched_keys is None and self.offset_increment > 0
        operands: list[Any] = [*self.input_views.values(), *filter(None, [spec.out])]
        return (
            is_whole
            and self.operation.has_elementwise_plan(spec.arguments)
            and all(array.shape == shape and is_contiguous(array.layout) for array in operands)
        )

    @property
    def returns_scalar(self) -> bool:
        """Whether the result is a Python number, as NumPy's would be."""
        is_unsized = self.common.size is None and self.common.out is None and not self.output.shape
        return is_unsized and self.context.placement.adapter is arrays.load_adapter("numpy")

    def find_plan(self, is_indirect: bool = False) -> PlanEntry:
        """Return the plan cache's entry for this call, and build the plan on a miss."""
        spec, is_size_generic = self.spec, self.is_size_generic
        output = self.output if is_indirect else self._relative_output
        rounded_spec = self.operation.round_up_call(spec, output)
        spec = rounded_spec or spec
        arguments = tuple(spec.arguments.values())
        layout: Hashable = output, spec.out, spec.batched_keys
        if rounded_spec:
            layout, is_size_generic = (output.dtype, spec.out), True
        elif is_size_generic:
            arguments = tuple(x.dtype if isinstance(x, ArraySpec) else x for x in arguments)
            layout = output.dtype, self.in_place_names
        key = self.operation, arguments, layout, spec.device, spec.check, spec.engine, is_indirect
        entry = plan_cache.find_plan(key)
        if entry is None:
            output = self.operation.infer_output(spec) if rounded_spec else output
            entry = PlanEntry(self.operation.build_plan(spec, output, is_size_generic, is_indirect))
            plan_cache.insert_entry(key, entry)
        return entry

    def _prepare_output(self) -> ArrayView:
        (adapter, device), cuda_stream, _, view = self.context
        if view is None or self.needs_temporary_output:
            return adapter.allocate_array(self.output.shape, self.output.dtype, device, cuda_stream)
        if adapter.mark_written and not self.operation.is_stateless:  # as in native code
            adapter.mark_written(self.common.out)
        return view

    def execute_plan(
        self, workspace: ArrayView | None = None, on_reserve: Callable[[Any], None] | None = None
    ) -> tuple[Any, LinkedPlan | None]:
        """Return the result, and the plan if it is optimized and read the state from the host.

        `on_reserve` receives the draw's `PhiloxState`, or its address on the device.
        """
        state, bindings = self.common.state, self._bindings
        placement, cuda_stream, _, _ = self.context
        state.validate_increment(self.offset_increment, self.output.global_shape)
        entry, out = self.find_plan(), self._prepare_output()
        keys = self.batched_keys and transfer_view(self.batched_keys, placement, cuda_stream)
        if entry.plan.workspace_size and workspace is None:
            workspace = allocate_workspace(entry.plan.workspace_size, placement, cuda_stream)
        views = {Slot.OUT: out, Slot.WORKSPACE: workspace, Slot.BATCHED_KEYS: keys}
        for slot, view in views.items():
            bindings[slot] = view.address if view else 0
        bindings[Slot.CUDA_STREAM] = cuda_stream
        position_count = 0 if self.operation.is_stateless else self.offset_increment
        with state.reserve_offsets(position_count, out, cuda_stream) as start:
            if on_reserve:
                on_reserve(start)
            if is_indirect := isinstance(start, int):
                entry, start = self.find_plan(is_indirect=True), (start, 0, 0)
            bindings[: Slot.IS_RESERVED] = *start, self.offset_increment
            if not is_indirect:
                bindings[Slot.OFFSET] += self.shard_offset
            plan = entry.tiered_plan.select_tier(bindings, load_native_dispatcher)
            arguments = self.arguments | {"out": out}
            plan.execute_launches(bindings, state.settings.thread_count, arguments, (self, views))
            if placement.device != CPU:
                synchronize_producer_streams((out, keys, *self.input_views.values()), cuda_stream)
            return self._finish_result(out), plan if plan.is_optimized and not is_indirect else None

    def _finish_result(self, out: ArrayView) -> Any:
        (adapter, device), cuda_stream, _, _ = self.context
        result = out.owner if self.common.out is None else self.common.out
        if self.needs_temporary_output:
            retain_for_graph_replay(out, cuda_stream)
            with adapter.use_stream(device, cuda_stream):
                adapter.assign_values(result, out.owner)
        if self.returns_scalar:
            result = result.item()
        return self._callback(result) if self._callback else result
