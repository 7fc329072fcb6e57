"""Detect the recomputation of a function under PyTorch's activation checkpointing.

A checkpoint restores PyTorch's generators before it calls the function again, but not isorand's.
The recomputation repeats the forward pass's samples only if the function itself sets the stream and
the offset. So each generator records the recomputation in which those were last set.
"""

import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

OUTER_GENERATOR_DRAW = "a draw from a generator seeded outside it"
_TOKEN_NAME = "__isorand_recomputation__"


def _is_recomputation(code: CodeType) -> bool:
    """Megatron, DeepSpeed and FairScale name their own reentrant checkpoints as PyTorch does."""
    return code.co_name in ("backward", "recompute_fn") and "checkpoint" in code.co_qualname.lower()


def get_recomputation_token() -> object | None:
    """Return an object that identifies the innermost running recomputation, or None if none runs.

    Backward hooks and the `backward` of an ordinary autograd function are not recomputations.
    """
    extension = getattr(sys.modules.get("torch"), "_C", None)
    if extension is None or extension._current_graph_task_id() == -1:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if _is_recomputation(frame.f_code):
            # The frame's id may be reused, and a reference to it would keep its tensors alive.
            token: object = frame.f_locals.setdefault(_TOKEN_NAME, object())
            return token
        frame = frame.f_back
    return None


def require_reproducible(seeding_token: object | None, operation: str) -> None:
    """Raise if a recomputation is running and it is not the one that `seeding_token` identifies."""
    token = get_recomputation_token()
    if token is not None and token is not seeding_token:
        raise RuntimeError(
            f"activation checkpointing is recomputing {operation}, which would give other samples "
            "than in the forward pass and a wrong gradient; inside the checkpointed function, draw "
            "from a new generator `rng.fold_in(step, layer)` or pass offset= to Plan.run, or draw "
            "outside the function and pass the samples in"
        )


class KeyChange(NamedTuple):
    """When a generator last got another key, relative to the nodes of PyTorch's autograd graph."""

    sequence_number: int  # of the next node. Each thread numbers its own nodes.
    thread_id: int
    token: object | None  # of the recomputation that last set the key, even to the same value


def record_seeding(previous: KeyChange | None, is_key_changed: bool) -> KeyChange | None:
    """Return the record that replaces `previous` when a generator is seeded."""
    extension = getattr(sys.modules.get("torch"), "_C", None)
    if extension is None or not is_key_changed:
        return previous and previous._replace(token=get_recomputation_token())
    sequence_number = extension._autograd._get_sequence_nr()
    return KeyChange(sequence_number, threading.get_ident(), get_recomputation_token())


def validate_key_use(change: KeyChange) -> KeyChange | None:
    """Raise if a running recomputation's forward pass preceded `change`.

    Return `change`, or None if another thread's forward pass makes its sequence number meaningless.
    """
    token = get_recomputation_token()
    if token is None:
        return change if change.thread_id == threading.get_ident() else None
    node = sys.modules["torch"]._C._current_autograd_node()
    if token is change.token or node is None or node._sequence_nr() >= change.sequence_number:
        return change
    # An autograd thread may have numbered a nested checkpoint's nodes. The outer one covers it.
    if sum(_is_recomputation(frame.f_code) for frame, _ in traceback.walk_stack(None)) > 1:
        return change
    raise RuntimeError(
        "activation checkpointing is recomputing a function that uses a generator that was "
        "reseeded after the forward pass, which would give other samples and a wrong gradient; "
        "reseed after the backward pass, or use `rng.fold_in(step)` in place of a new seed"
    )
