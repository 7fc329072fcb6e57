"""Handles: tensors by which a PyTorch graph refers to a `GeneratorState`.

A handle is a view of the state's native struct. So it keeps the state alive, and a saved copy
records the key and the offset. A random identifier in it names the state, so a copy that a compiler
or `deepcopy` makes still advances the one offset.
"""

import os
import weakref
from collections import deque
from typing import Any

from isorand._core import arrays
from isorand._core.runtime.offsets import NativeState

IDENTIFIER_INDEX = NativeState.identifier.offset // 8
states_by_identifier: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Dynamo's guards compare the addresses of a frame's tensors, and hold no reference to them.
RECENT_HANDLE_COUNT = 2048
_recent_handles: deque[Any] = deque(maxlen=RECENT_HANDLE_COUNT)


def get_handle(state: Any) -> Any:
    """The state refers to its handle weakly, because the garbage collector cannot see the cycle."""
    handle = state.handle_reference and state.handle_reference()
    if handle is None:
        if not state.identifier:
            identifier = int.from_bytes(os.urandom(8), "little") >> 1 | 1
            states_by_identifier[identifier] = state
            state.identifier = identifier
        torch = arrays.load_adapter("torch").namespace
        with torch.inference_mode(False):
            handle = torch.frombuffer(state, dtype=torch.int64)
        state.handle_reference = weakref.ref(handle)
    _recent_handles.append(handle)
    return handle


def increment_handle_version(state: Any) -> None:
    """Make a backward pass raise if it saved the handle to derive a child's key again."""
    handle = state.handle_reference and state.handle_reference()
    if handle is not None:
        arrays.load_adapter("torch").namespace.autograd.graph.increment_version(handle)
