"""The dispatchers: the one route from a public method to a kernel launch.

    dispatchers.normal(state, size, dtype, out, shard, cuda_stream, check, loc, scale)

Each is the native dispatcher bound to one operation, with `run_operation` as its Python handler.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from isorand._core.arrays.adapter import NativeCheck
from isorand._core.arrays.dtensor import is_dtensor
from isorand._core.arrays.view import ArrayView
from isorand._core.dispatch import autograd, interception
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.distributed import fill_dtensor
from isorand._core.dispatch.interception import find_traced_module
from isorand._core.dispatch.native.call_frame import CommonArguments, Descriptor, ParameterRecord
from isorand._core.dispatch.native.dispatch import (
    bind_native_dispatcher,
    is_native_dispatcher_loaded,
)
from isorand._core.dispatch.native_entry import cache_native_entry
from isorand._core.kernels.argument_block import get_float_bits, pack_words
from isorand._core.operations.operation import Operation, Parameter, Role
from isorand._core.operations.registry import INTERNAL_OPERATIONS, OPERATIONS
from isorand._core.platform import default_float_mode
from isorand._core.runtime.bindings import MAX_PARAMETER_COUNT
from isorand._core.runtime.tiering import get_tier

_COMMON_COUNT, _OUT_INDEX = len(CommonArguments._fields), CommonArguments._fields.index("out")
_tokens = itertools.count()


def run_operation(
    operation: Operation,
    signature: bytes | None,
    *arguments: object,
    workspace: ArrayView | None = None,
    guard: tuple[NativeCheck, ...] = (),
) -> Any:
    """Run a call in Python. `signature` is None if native code could not read the arguments."""
    common, values = CommonArguments._make(arguments[:_COMMON_COUNT]), arguments[_COMMON_COUNT:]
    with default_float_mode():
        if operation.is_elementwise and is_dtensor(common.out):
            return fill_dtensor(operation, common, values)
        call = NormalizedCall(operation, common, values)
        result, plan = call.execute_plan(workspace)
        if signature is not None and plan is not None:
            cache_native_entry(signature, call, plan, workspace, guard)
        return result


def create_dispatcher(
    operation: Operation,
    handler: Callable[..., Any] | None = None,
    extra_parameters: Iterable[Parameter] = (),
    template: tuple[object, ...] = (),
) -> Callable[..., Any]:
    """`handler` replaces `run_operation`, and receives `extra_parameters` after the operation's."""
    parameters = [*operation.parameters.values(), *extra_parameters]
    handler = handler or partial(run_operation, operation)
    options = operation.is_stateless, operation.ignores_gradients
    return bind_parameters(parameters, operation.is_elementwise, handler, template, *options)


def bind_parameters(
    parameters: Sequence[Parameter],
    is_elementwise: bool,
    handler: Callable[..., Any],
    template: tuple[object, ...] = (),
    is_stateless: bool = False,
    ignores_gradients: bool = False,
) -> Callable[..., Any]:
    """Return a dispatcher with its own entries in the plan cache."""
    assert len(parameters) <= MAX_PARAMETER_COUNT
    is_elementwise = is_elementwise or any(x.is_elementwise_if_none for x in parameters)
    flags = is_elementwise, not is_stateless, ignores_gradients
    words = list(Descriptor(next(_tokens), *flags, len(parameters)))
    for x in parameters:
        special_words = x.special_value is not None, get_float_bits(x.special_value or 0)
        words += ParameterRecord(x.role, *special_words, x.is_elementwise_if_none)
    return bind_native_dispatcher(pack_words(words), handler, template)


# A module object, because CPython looks up a module's attributes fastest.
dispatchers: Any = ModuleType("dispatchers")
_registrations: dict[str, tuple[Operation, Callable[..., Any] | None]] = {}
_native_dispatchers: dict[str, Callable[..., Any]] = {}


def load_registered_dispatcher(name: str) -> Callable[..., Any]:
    """Return `dispatchers.<name>` as native code. Dynamo recognizes it by its identity."""
    dispatcher = _native_dispatchers.setdefault(name, create_dispatcher(*_registrations[name]))
    setattr(dispatchers, name, dispatcher)
    return dispatcher


def redirect_jax_draws(operation: Operation, handler: Callable[..., Any]) -> Callable[..., Any]:
    """Return a handler that calls `handler`, unless the output is a new JAX array."""
    parameters = enumerate(operation.parameters.values(), _COMMON_COUNT)
    placement_index = next((i for i, x in parameters if x.role is Role.PLACEMENT), None)

    def redirect_call(signature: bytes | None, *arguments: Any) -> Any:
        placement = None if placement_index is None else arguments[placement_index]
        if interception.is_jax_draw(arguments[0], arguments[_OUT_INDEX], placement):
            common, values = arguments[:_COMMON_COUNT], arguments[_COMMON_COUNT:]
            return interception.jax_module_loader("methods").draw_samples(operation, common, values)
        return handler(signature, *arguments)

    return redirect_call


def register_dispatcher(operation: Operation, handler: Callable[..., Any] | None = None) -> None:
    """Define `dispatchers.<operation.name>`. It runs in Python until some plan is optimized."""
    run_in_python = redirect_jax_draws(operation, handler or partial(run_operation, operation))

    def dispatch_first_call(*arguments: Any) -> Any:
        is_jax_draw = arguments[0].uses_jax and arguments[_OUT_INDEX] is None
        if not is_jax_draw and (is_native_dispatcher_loaded() or get_tier() == "optimized"):
            return load_registered_dispatcher(operation.name)(*arguments)
        return run_in_python(None, *arguments)

    _registrations[operation.name] = operation, run_in_python
    _native_dispatchers.pop(operation.name, None)
    setattr(dispatchers, operation.name, dispatch_first_call)


def _run_method(operation: Operation, signature: bytes | None, *arguments: Any) -> Any:
    """`run_operation` for a method of `Generator`, which PyTorch may be tracing."""
    state, _, _, target, *_ = arguments
    values = arguments[_COMMON_COUNT:]
    for parameter, value in zip(operation.parameters.values(), values, strict=True):
        if parameter.role is Role.PLACEMENT and value is not None:
            target = value
    if traced := find_traced_module(state, target, *values):
        return traced.dispatch_call(operation.name, *arguments)
    if signature is None and autograd.needs_autograd(operation, values):
        common = CommonArguments._make(arguments[:_COMMON_COUNT])
        return autograd.draw_with_gradients(operation, common, values)
    return run_operation(operation, signature, *arguments)


for _operation in OPERATIONS.values():
    register_dispatcher(_operation, partial(_run_method, _operation))
for _operation in INTERNAL_OPERATIONS:
    register_dispatcher(_operation)
