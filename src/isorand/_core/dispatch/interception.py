"""Redirecting a draw to JAX's primitive, or to PyTorch's operators under a tracer or transform."""

import sys
from typing import Any

from isorand._core import arrays
from isorand._core.arrays.placement import ArrayPlacement
from isorand._core.runtime.generator_state import GeneratorState

# Set by `integrations`: returns the module that has a traced version of each redirected function.
traced_module_loader: Any = None
# Likewise: returns the module of `integrations.jax` that has the given name.
jax_module_loader: Any = None


def is_jax_draw(
    state: GeneratorState, out: object, placement: ArrayPlacement | None = None
) -> bool:
    """Return whether the output is a new JAX array."""
    if out is not None:
        return False
    return state.uses_jax if placement is None else placement.adapter.is_jax


def find_traced_module(state: GeneratorState, target: object, *parameters: object) -> Any:
    """Return the module of traced functions if the call must go through it, and otherwise None.

    `target` is the array or `ArrayPlacement` that decides the output's library, if there is one.
    """
    if state.traced_stream is not None:
        return traced_module_loader()
    if (torch := sys.modules.get("torch")) is None:
        return None
    if isinstance(target, ArrayPlacement):
        is_tensor_draw = target.adapter.namespace is torch
    elif hasattr(target, "shape"):
        is_tensor_draw = isinstance(target, getattr(torch, "Tensor", ()))
    else:
        is_tensor_draw = state.settings.xp == "torch"
    if is_tensor_draw and arrays.load_adapter("torch").requires_operators(target, *parameters):
        return traced_module_loader()
    return None
