"""Detect PyTorch's tracers and function transforms, which cannot see a write through a pointer."""

import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _current_graph_task_id,
    _functorch,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C import _TorchDispatchModeKey as ModeKey
from torch.fx import _symbolic_trace

from isorand._core.arrays.adapter import NativeCheck

_PROXY_TENSOR_MODULE = "torch.fx.experimental.proxy_tensor"
EAGER_MODE_CHECKS = (
    NativeCheck(_len_torch_dispatch_stack, 0),
    NativeCheck(_are_functorch_transforms_active, False),
    NativeCheck(_is_tracing, False),
    NativeCheck(_current_graph_task_id, -1),
    NativeCheck(partial(vars(_symbolic_trace).get, "CURRENT_PATCHER"), None),
)


def is_transformation_active() -> bool:
    """Return whether a tracer, transform, dispatch mode or backward pass may be active."""
    return any(function() != expected for function, expected in EAGER_MODE_CHECKS)


def _is_called_from(module_name: str, function_name: str) -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_name == function_name and frame.f_globals["__name__"] == module_name:
            return True
    return False


def get_tracer_name() -> str | None:
    """Return the name of the tracer that is recording a graph on this thread, if there is one."""
    if _is_tracing():
        return "torch.jit.trace"
    # CURRENT_PATCHER is global, so the call stack decides whether this is the tracing thread.
    if torch._C._get_dispatch_mode(ModeKey.PROXY) is not None or (
        _symbolic_trace.CURRENT_PATCHER and _is_called_from(_symbolic_trace.__name__, "trace")
    ):
        return "make_fx, torch.export or torch.fx"
    return None


def get_storageless_mode_name() -> str | None:
    """Return the name of the active dispatch mode whose new tensors have no storage, if any."""
    for key in (ModeKey.FAKE, ModeKey.FUNCTIONAL):
        if (mode := torch._C._get_dispatch_mode(key)) is not None:
            return type(mode).__name__
    return None


class VmapInfo(NamedTuple):
    level: int
    batch_size: Any
    randomness: str


def get_enclosing_vmaps() -> list[VmapInfo]:
    """Return each enclosing `torch.vmap`, the outermost first."""
    vmaps = []
    for interpreter in _functorch.get_interpreter_stack() or ():
        if interpreter.key() == _functorch.TransformType.Vmap:
            view = _functorch.CVmapInterpreterPtr(interpreter)  # it does not own `interpreter`
            vmaps.append(VmapInfo(view.level(), view.batchSize(), view.randomness().name.lower()))
    return vmaps


def get_vmap_randomness() -> set[str]:
    return {vmap.randomness for vmap in get_enclosing_vmaps()}


def is_tracer_or_transform_active() -> bool:
    """Return whether `make_fx`, export, a fake mode or a transform of `torch.func` is active."""
    if _are_functorch_transforms_active():
        return True
    if _len_torch_dispatch_stack() and (
        torch._C._get_dispatch_mode(ModeKey.PROXY) is not None or get_storageless_mode_name()
    ):
        return True
    return bool(_symbolic_trace.CURRENT_PATCHER and _is_called_from(_PROXY_TENSOR_MODULE, "trace"))


def requires_operators(*operands: object) -> bool:
    """Return whether a draw of tensors with `operands` must be made of PyTorch operators.

    Under `torch.func.grad`, `jvp` or `functionalize` alone, a draw from constants is a constant.
    """
    if not is_tracer_or_transform_active():
        return False
    if get_tracer_name() or get_storageless_mode_name() or get_enclosing_vmaps():
        return True
    tensors = (x for x in operands if isinstance(x, torch.Tensor))
    return any(x.requires_grad or _functorch.is_functorch_wrapped_tensor(x) for x in tensors)


def require_untraced(operation: str) -> None:
    """Raise if `operation` would be missing from a recorded graph, or have no memory to write."""
    if name := get_tracer_name() or get_storageless_mode_name():
        raise RuntimeError(
            f"{operation} cannot run under {name}, which sees only PyTorch operators; draw outside "
            "the traced function and pass the samples in, or use a Generator with xp=torch"
        )


def _raise_vmap_error(arguments: str) -> None:
    raise RuntimeError(
        f"this draw cannot be batched by torch.vmap with {arguments}; draw outside the function "
        "and pass the samples in: `rng.fold_in(ids).normal(size=(len(ids), n))` has one stream "
        "per row"
    )


def require_unchunked() -> None:
    """With `randomness="same"`, each chunk of a `torch.vmap` would draw again."""
    if _is_called_from("torch._functorch.vmap", "_chunked_vmap"):
        _raise_vmap_error("chunk_size and randomness='same'")


def require_unbatched() -> None:
    """Raise unless each enclosing `torch.vmap` asks for one sample shared by the whole batch."""
    randomness = get_vmap_randomness()
    if randomness - {"same"}:
        _raise_vmap_error(f"randomness={min(randomness - {'same'})!r}")
    if randomness:
        require_unchunked()
