"""The stateless `isorand::compute_token_probabilities`. Exported graphs contain its schema."""

from collections.abc import Sequence
from typing import Any

import torch

from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.torch.explicit_state import run_from_state
from isorand._core.integrations.torch.state_operators import (
    LIBRARY,
    define_operator,
    move_batch_axis,
)
from isorand._core.operations.registry import TOKEN_PROBABILITIES

SETTING_NAMES = ("temperature", "top_k", "top_p", "min_p")
_SETTINGS_SCHEMA = ", ".join(f"Tensor? {name}, Scalar? {name}_value" for name in SETTING_NAMES)


@hide_from_dynamo
def _compute_probabilities(
    dtype: torch.dtype, check: bool, log: bool, logits: torch.Tensor, *settings: object
) -> torch.Tensor:
    triples = zip(SETTING_NAMES, settings[::2], settings[1::2], strict=True)
    arguments = {name: number if tensor is None else tensor for name, tensor, number in triples}
    arguments |= {"logits": logits, "log": log}
    return run_from_state(
        TOKEN_PROBABILITIES, (0, 0, 0), arguments, logits.device, dtype=dtype, check=check
    )


def _broadcast_batch_shapes(logits: torch.Tensor, settings: Sequence[object]) -> torch.Size:
    shapes = (x.shape for x in settings if isinstance(x, torch.Tensor))
    return torch.broadcast_shapes(logits.shape[:-1], *shapes)


def _allocate_probabilities(
    dtype: torch.dtype, _check: bool, _log: bool, logits: torch.Tensor, *settings: object
) -> torch.Tensor:
    shape = *_broadcast_batch_shapes(logits, settings), logits.shape[-1]
    return logits.new_empty(shape, dtype=dtype)


def _compute_batches(
    info: Any, batch_axes: tuple[int | None, ...], *inputs: Any
) -> tuple[torch.Tensor, int]:
    """The vmap rule."""
    options, logits = inputs[:3], inputs[3]
    # The tensors, each with its batch axis and the number of its axes that belong to one row.
    operands = list(zip(inputs[3:], batch_axes[3:], (1, *[0] * len(inputs)), strict=False))
    ndim = max(
        x.ndim - core_ndim - (axis is not None)
        for x, axis, core_ndim in operands
        if isinstance(x, torch.Tensor)
    )
    batched = [
        x if axis is None else move_batch_axis(x.to(logits.device), axis, ndim + core_ndim)
        for x, axis, core_ndim in operands
    ]
    return torch.ops.isorand.compute_token_probabilities.default(*options, *batched), 0


define_operator(
    "compute_token_probabilities",
    f"(ScalarType dtype, bool check, bool log, Tensor logits, {_SETTINGS_SCHEMA}) -> Tensor",
    _compute_probabilities,
    _allocate_probabilities,
)
torch.library.register_vmap("isorand::compute_token_probabilities", _compute_batches, lib=LIBRARY)
