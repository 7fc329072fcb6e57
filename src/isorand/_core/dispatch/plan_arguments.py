"""Binding the keywords of a `Plan` to its operation, with lists copied to its device once."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.conversion import HostSequence, convert_parameter
from isorand._core.arrays.view import CPU
from isorand._core.backends.cuda import driver, graphs
from isorand._core.dispatch.sampler_signature import get_requested_dtype
from isorand._core.dispatch.samplers import Sampler, require_sampler
from isorand._core.dtypes import FLOAT64
from isorand._core.frontend.dependencies import Guard
from isorand._core.operations.operation import Operation, Role
from isorand._core.operations.registry import OPERATIONS, get_method_signatures, resolve_method_name
from isorand._core.operations.sampler import SamplerOperation
from isorand.errors import InvalidProblemError
from isorand.typing import DTypeLike

_RUN_ARGUMENTS = ("out", "cuda_stream")


def resolve_planned_call(
    name: object, keywords: Mapping[str, Any], dtype: DTypeLike, generator_class: type
) -> tuple[Operation, dict[str, Any]]:
    """Return the operation of a method's name or a sampler, and its arguments by name."""
    if not callable(name):
        signatures = get_method_signatures(generator_class)
        method_name = resolve_method_name(name, signatures)
        return OPERATIONS[method_name], _bind_keywords(
            method_name, signatures[method_name], keywords
        )
    require_sampler(name)
    assert isinstance(name, Sampler)
    options = {key: value for key, value in keywords.items() if key in ("shard", "check")}
    values = name.bind_arguments((), {k: x for k, x in keywords.items() if k not in options})
    operation, _ = name.resolve_operation(values, get_requested_dtype(dtype, None), FLOAT64)
    return operation, dict(zip(operation.parameters, values, strict=True)) | options


def update_planned_sampler(
    sampler: Sampler, planned: Operation, values: Sequence[object]
) -> tuple[SamplerOperation, Guard | None]:
    """Trace `sampler` again if it is stale. It must still fit the plan's arguments and output."""
    assert isinstance(planned, SamplerOperation)
    sampler.refresh_signature()
    if sampler.signature.names == tuple(planned.parameters):
        operation, guard = sampler.resolve_operation(values, planned.program.dtype, FLOAT64)
        old, new = planned.program, operation.program
        if (old.table_names, old.result_shape) == (new.table_names, new.result_shape):
            return operation, guard
    raise InvalidProblemError(
        f"the parameters or the number of results of {sampler.name} have changed; make a new plan"
    )


def _bind_keywords(
    method_name: str, signature: inspect.Signature, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument of the method that a plan fixes, other than `size` and `dtype`."""
    excluded = ("self", "size", "dtype", *_RUN_ARGUMENTS)
    defaults = {k: x.default for k, x in signature.parameters.items() if k not in excluded}
    for name in keywords.keys() - defaults.keys():
        hint = "give it to run" if name in _RUN_ARGUMENTS else f"it takes {', '.join(defaults)}"
        raise InvalidProblemError(f"a plan for {method_name} has no parameter {name!r}; {hint}")
    for name, default in defaults.items():
        if default is inspect.Parameter.empty and name not in keywords:
            raise InvalidProblemError(f"a plan for {method_name} needs the parameter {name!r}")
    arguments = defaults | dict(keywords)
    count_name = {"choice": "a", "permutation": "x"}.get(method_name)
    if count_name and np.ndim(arguments[count_name]):
        raise InvalidProblemError(f"a plan draws indices, so {count_name} must be an integer")
    return arguments


class _DeviceConstant:
    """Unlike a `DeviceArray`, it is valid on every stream, and freeing it affects no capture."""

    def __init__(self, array: np.ndarray, device: int) -> None:
        stream = graphs.get_auxiliary_stream(driver.get_primary_context(device))
        with stream.activate_context(), driver.use_relaxed_capture_mode():
            address = int(driver.call_api("cuMemAlloc", max(array.nbytes, 1)))
            weakref.finalize(self, _free_constant, address, stream).atexit = False
            stream.copy_to_device(address, array.tobytes())
            stream.synchronize()
        self.__cuda_array_interface__ = array.__array_interface__ | {"data": (address, True)}


def _free_constant(address: int, stream: driver.CudaStream) -> None:
    with stream.activate_context(), driver.use_relaxed_capture_mode():
        driver.call_api("cuMemFree", address)


def _freeze_value(value: object, name: str, is_integer: bool, device: int) -> Any:
    converted = convert_parameter(value, name, is_integer)
    if arrays.get_array_adapter(value) and getattr(value, "ndim", None) == 0:
        return value  # each run reads it again, like any array
    if not isinstance(converted, HostSequence):
        return converted
    copy = np.array(converted.array, order="C")
    return copy if device == CPU else _DeviceConstant(copy, device)


def freeze_arguments(
    operation: Operation, arguments: Mapping[str, Any], device: int
) -> tuple[Any, ...]:
    """Return the operation's arguments, in order."""
    values = zip(operation.parameters.items(), operation.bind_arguments(arguments), strict=True)
    return tuple(
        _freeze_value(value, name, parameter.role is Role.INTEGER, device)
        if parameter.is_numeric and value is not None
        else value
        for (name, parameter), value in values
    )
