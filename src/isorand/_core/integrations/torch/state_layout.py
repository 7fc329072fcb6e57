"""How an explicit state names its engine: by its length.

A state is the key, c3 and position, followed by one zero for each engine before its own in the
registry. A shape is known without reading a GPU's memory, and every tracer, transform and backward
pass preserves it, so an operator that takes a state needs no `engine` argument.
"""

from typing import Any

import torch

from isorand._core.engines.registry import ENGINES

STATE_PADDINGS = {engine: (0,) * index for index, engine in enumerate(ENGINES)}
STATE_LENGTHS = {engine: 3 + len(padding) for engine, padding in STATE_PADDINGS.items()}
ENGINES_BY_STATE_LENGTH = {length: engine for engine, length in STATE_LENGTHS.items()}


def get_state_engine(state: Any) -> str:
    """Return the engine of `state`, which is a tuple or a tensor."""
    length = len(state) if type(state) is tuple else state.shape[-1]
    if length not in ENGINES_BY_STATE_LENGTH:
        lengths = " or ".join(map(str, ENGINES_BY_STATE_LENGTH))
        raise ValueError(f"the last axis of state must have length {lengths}; got {length}")
    return ENGINES_BY_STATE_LENGTH[length]


def pad_state(words: torch.Tensor, engine: str) -> torch.Tensor:
    """Extend the last axis of the tensor `words` with zeros, to the length of `engine`'s state."""
    padding_length = STATE_LENGTHS[engine] - words.shape[-1]
    return torch.nn.functional.pad(words, (0, padding_length)) if padding_length else words
