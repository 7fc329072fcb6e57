"""The `SymbolicPlan` of an entry point: its signature as a call of an `Operation`."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from isorand._core.arrays.view import CPU
from isorand._core.dtypes import FLOAT64, INT64
from isorand._core.integrations.c_export.abi import Export
from isorand._core.integrations.c_export.signatures import (
    Argument,
    ArgumentKind,
    Signature,
    list_signatures,
)
from isorand._core.kernels.argument_block import ElementwiseKernelSpec, get_float_bits
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.operation import CallSpec
from isorand._core.operations.plan_builder import ANY_GPU
from isorand._core.operations.registry import OPERATIONS
from isorand._core.operations.symbolic_plan import SymbolicPlan, trace_symbolic_plan
from isorand._core.runtime.bindings import IntegerReference, RealReference, Reference, Slot
from isorand._core.runtime.launch_plan import KernelLaunch, LaunchPlan
from isorand._core.symbolic.integers import Path
from isorand._core.validation import MAX_ELEMENT_COUNT, validate_integer

_DEVICES = {"cpu": CPU, "cuda": ANY_GPU}
# Up to this many elements, scalar code is faster than a CPU's narrowest vectors.
MAX_SCALAR_ELEMENT_COUNT = 2


def _read_lengths(signature: Signature, path: Path) -> dict[str, int]:
    """A length of 0 is a constant, so that products with it are too."""
    lengths = {}
    for argument in signature.list_arguments(ArgumentKind.LENGTH):
        length = path.read_binding(signature.get_slot(argument.name))
        lengths[argument.name] = (
            validate_integer(length, argument.name, 0, argument.max_length) or 0
        )
    return lengths


def _describe_array(argument: Argument, slot: int, lengths: Mapping[str, int]) -> ArraySpec:
    shape = tuple(lengths[name] for name in argument.shape)
    array = ArraySpec.create_contiguous(Reference(slot), shape, argument.dtype)
    validate_integer(array.size, f"the size of {argument.name}", max_value=MAX_ELEMENT_COUNT - 1)
    return array


def _bind_arguments(signature: Signature, lengths: Mapping[str, int]) -> dict[str, Any]:
    """Return the operation's arguments, with contiguous arrays and no special values."""
    arguments = dict.fromkeys(OPERATIONS[signature.operation].parameters) | dict(signature.options)
    for argument in filter(lambda x: x.parameter, signature.arguments):
        slot = signature.get_slot(argument.name)
        if argument.kind is ArgumentKind.LENGTH:
            arguments[argument.parameter] = lengths[argument.name]
        elif argument.kind is ArgumentKind.ARRAY:
            arguments[argument.parameter] = _describe_array(argument, slot, lengths)
        else:
            reference_type = IntegerReference if argument.dtype is INT64 else RealReference
            arguments[argument.parameter] = reference_type(slot)
    return arguments


def _bind_strides(
    signature: Signature, arguments: Mapping[str, Any], path: Path, target: str
) -> dict[str, ArraySpec]:
    """Return the arrays with their strides, or nothing to keep them contiguous.

    A contiguous kernel prefetches. On a CPU that gains only 5%, for a third more compile time.
    """
    arrays = [argument for argument in signature.arguments if argument.stride]
    strides = [path.read_binding(signature.get_slot(array.stride)) for array in arrays]
    if target == "cuda" and path.are_all_zero([stride - 1 for stride in strides]):
        return {}
    return {
        x.parameter: arguments[x.parameter]._replace(strides=(stride * x.dtype.itemsize,))
        for x, stride in zip(arrays, strides, strict=True)
    }


def _bind_special_values(signature: Signature, path: Path) -> dict[str, float]:
    parameters, special_values = OPERATIONS[signature.operation].parameters, dict[str, float]()
    for group in signature.special_groups:
        values: dict[str, Any] = {name: parameters[name].special_value for name in group}
        bit_patterns = {name: path.read_binding(signature.get_slot(name)) for name in group}
        if path.are_all_zero([bit_patterns[k] - get_float_bits(x) for k, x in values.items()]):
            special_values |= values
    return special_values


def _replace_elementwise_kernel(launch: KernelLaunch, is_scalar: bool) -> KernelLaunch:
    if not isinstance(spec := launch.spec, ElementwiseKernelSpec):
        return launch
    if is_scalar:
        header = launch.header._replace(items_per_worker=1)
        kernel = spec._replace(is_scalar=True)
        return launch._replace(spec=kernel, words=(*header, *launch.words[len(header) :]))
    # One axis needs no division, so 64-bit indices cost little, and one kernel serves every size.
    has_one_axis = max(x.axis_count for x in (spec.out, *spec.parameters) if x) == 1
    return launch._replace(spec=spec._replace(needs_wide_index=True)) if has_one_axis else launch


def _build_plan(signature: Signature, target: str, engine: str, path: Path) -> LaunchPlan:
    operation, lengths = OPERATIONS[signature.operation], _read_lengths(signature, path)
    out, arguments = (
        _describe_array(signature.out, Slot.OUT, lengths),
        _bind_arguments(signature, lengths),
    )
    # A CUDA entry point does not wait for its kernels, so it cannot report an invalid element.
    call = CallSpec(
        arguments, FLOAT64, _DEVICES[target], out=out, check=target == "cpu", engine=engine
    )
    output = operation.infer_output(call)
    scalar_check = operation.get_scalar_check(call, output)
    is_scalar = (
        operation.is_elementwise and target == "cpu" and out.size <= MAX_SCALAR_ELEMENT_COUNT
    )
    arguments |= _bind_strides(signature, arguments, path, target)
    arguments |= _bind_special_values(signature, path)
    plan = operation.build_plan(call._replace(arguments=arguments), output)
    launches = [_replace_elementwise_kernel(x, is_scalar) for x in plan.launches]
    return plan._replace(launches=launches, scalar_check=scalar_check)


@cache
def trace_plans(export: Export, target: str) -> list[tuple[Signature, SymbolicPlan]]:
    """Return each signature of `export`, and its plan for `target`."""
    plans = []
    for signature in list_signatures(export):
        lengths = signature.list_arguments(ArgumentKind.LENGTH)
        build_plan = partial(_build_plan, signature, target, export.engine)
        length_slots = [signature.get_slot(length.name) for length in lengths]
        plans.append((signature, trace_symbolic_plan(build_plan, length_slots)))
    return plans
