"""Fused noise with its derivatives: autograd functions for eager code, operators for tracers."""

from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import TransformType
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx import _symbolic_trace

from isorand._core.arrays.torch_storage import has_gradient_memory
from isorand._core.distributions.fused_noise import DROPOUT, GUMBEL_LOGITS
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.torch.fused_noise import apply_noise
from isorand._core.integrations.torch.noise_state import (
    PLAIN_TENSOR_CLASSES,
    NoiseState,
    get_eager_state,
    get_traced_state,
)


def is_traced(x: torch.Tensor) -> Any:
    """Return whether a tracer, transform, mode or subclass would miss a write through a pointer."""
    return (
        is_compiling()
        or type(x) not in PLAIN_TENSOR_CLASSES
        or x.is_meta
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _symbolic_trace.CURRENT_PATCHER  # pre-dispatch tracing uses no dispatch mode
    )


def _needs_derivative(x: torch.Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def _get_native_apply(function_class: Any) -> Any:
    """Return `apply` without its Python wrapper, which serves only what `is_traced` detects."""
    return super(torch.autograd.Function, function_class).apply


def _run_dropout(x: torch.Tensor, p: float, state: NoiseState) -> torch.Tensor:
    return apply_noise(DROPOUT, x, p, state, torch.empty_like(x))


def _compute_dropout_derivative(ctx: Any, vector: torch.Tensor, *_: object) -> torch.Tensor:
    """Dropout is linear and diagonal, so its VJP and its JVP are the same dropout of `vector`."""
    p, state = ctx.arguments
    if not is_traced(vector) and has_gradient_memory(vector):
        return apply_eager_dropout(vector, p, state)
    if type(state) is tuple:
        state = torch.tensor(state, device=vector.device)
    return _call_dropout_operator(vector, p, state)


class _Dropout(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, p: float, state: NoiseState) -> torch.Tensor:
        ctx.arguments = p, state
        return apply_noise(DROPOUT, x, p, state, torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _compute_dropout_derivative(ctx, gradient), None, None

    jvp = staticmethod(_compute_dropout_derivative)


_record_dropout = _get_native_apply(_Dropout)


def _needs_transform_rules() -> bool:
    """Return whether an operator needs rules that `register_autograd` does not give it.

    Without them `torch.func.grad` raises, and forward mode silently drops the tangent.
    """
    if torch.compiler.is_dynamo_compiling():
        return bool(forward_ad._current_level >= 0)
    interpreters = torch._C._functorch.get_interpreter_stack() or ()
    transforms = {interpreter.key() for interpreter in interpreters}
    return bool(forward_ad._current_level >= 0 or TransformType.Grad in transforms)


class _TransformableDropout(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, p: float, state: NoiseState) -> torch.Tensor:
        return torch.ops.isorand.dropout(x, p, state)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
        _, ctx.p, state = inputs
        ctx.save_for_backward(state)
        ctx.save_for_forward(state)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _call_dropout_operator(gradient, ctx.p, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: object) -> torch.Tensor:
        return _call_dropout_operator(tangent, ctx.p, *ctx.saved_tensors)


@hide_from_dynamo
def _apply_transformable_dropout(x: torch.Tensor, p: float, state: NoiseState) -> torch.Tensor:
    return _TransformableDropout.apply(x, p, state)


def _call_dropout_operator(x: torch.Tensor, p: float, state: NoiseState) -> torch.Tensor:
    if _needs_transform_rules():
        return _apply_transformable_dropout(x, p, state)
    return torch.ops.isorand.dropout(x, p, state)


def apply_eager_dropout(x: torch.Tensor, p: float, state: NoiseState) -> torch.Tensor:
    if _needs_derivative(x):
        return _record_dropout(x, p, state)
    return apply_noise(DROPOUT, x, p, state, torch.empty_like(x))


def compute_dropout(x: torch.Tensor, p: float, key: Any) -> torch.Tensor:
    if is_traced(x):
        return _call_dropout_operator(x, p, get_traced_state(key, x))
    return apply_eager_dropout(x, p, get_eager_state(key, x))


def _allocate_logits(x: torch.Tensor, *_: object) -> torch.Tensor:
    """Use at least float32: 16 bits would tie distinct logits, and overflow at a low `tau`."""
    return torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))


def _run_gumbel_logits(x: torch.Tensor, tau: float, state: NoiseState) -> torch.Tensor:
    return apply_noise(GUMBEL_LOGITS, x, tau, state, _allocate_logits(x))


class _GumbelLogits(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tau: float, state: NoiseState) -> torch.Tensor:
        out = _run_gumbel_logits(x, tau, state)
        ctx.tau, ctx.dtype = tau, out.dtype
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient if ctx.tau == 1 else gradient / ctx.tau, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: object) -> torch.Tensor:
        return tangent.to(ctx.dtype) / ctx.tau


_record_gumbel_logits = _get_native_apply(_GumbelLogits)


def compute_gumbel_logits(x: torch.Tensor, tau: float, key: Any) -> torch.Tensor:
    """Return (x + Gumbel noise) / tau, in float32 or float64."""
    if is_traced(x):
        state = get_traced_state(key, x)
        if not _needs_transform_rules():
            return torch.ops.isorand.gumbel_logits(x, tau, state)
        # The second term is 0, and has the derivative 1 / tau.
        logits = torch.ops.isorand.gumbel_logits(x.detach(), tau, state)
        return logits + (x - x.detach()).nan_to_num(0.0).to(logits.dtype) / tau
    run_gumbel_logits = _record_gumbel_logits if _needs_derivative(x) else _run_gumbel_logits
    return run_gumbel_logits(x, tau, get_eager_state(key, x))


def _save_dropout_arguments(ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
    ctx.arguments = inputs[1:]


def _save_temperature(ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
    ctx.tau = inputs[1]


torch.library.define("isorand::dropout", "(Tensor x, float p, Tensor origin) -> Tensor")
torch.library.impl("isorand::dropout", "default", _run_dropout)
torch.library.register_fake("isorand::dropout", lambda x, *_: torch.empty_like(x))
torch.library.register_autograd(
    "isorand::dropout", _Dropout.backward, setup_context=_save_dropout_arguments
)

torch.library.define("isorand::gumbel_logits", "(Tensor x, float tau, Tensor origin) -> Tensor")
torch.library.impl("isorand::gumbel_logits", "default", _run_gumbel_logits)
torch.library.register_fake("isorand::gumbel_logits", _allocate_logits)
torch.library.register_autograd(
    "isorand::gumbel_logits", _GumbelLogits.backward, setup_context=_save_temperature
)
