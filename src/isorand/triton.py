"""Samplers for Triton kernels, with the values that `Generator` gives at the same positions.

Each elementwise method of `Generator` is a function here. `gamma(stream, position, shape, scale,
dtype=tl.float32)` returns the sample at each position of a block, and `gamma4` also returns the
three that follow it, from the same random words. Arguments broadcast against each other.
"""

from typing import Any

import triton
import triton.language as tl

from isorand._core.integrations.device_code import python_interface, triton_functions
from isorand._core.integrations.device_code.triton_arguments import convert_to_word
from isorand._core.integrations.device_code.triton_functions import (
    FOLD_IN_DOMAIN,
    SPAWN_DOMAIN,
    derive_child_stream,
)
from isorand.generator import Generator

_FUNCTIONS = {x.name: x for x in python_interface.generate_device_functions()}
__all__ = ["fold_in", "get_stream", "spawn", *_FUNCTIONS]


def get_stream(rng: Generator) -> tuple[int, ...]:
    """Return the stream of `rng` as a kernel argument. Call it on the host.

    Parameters
    ----------
    rng : Generator
        A generator with one stream, of any engine. Its offset is neither read nor advanced.

    Returns
    -------
    tuple
        An opaque value. All streams of one engine share a compiled kernel.

    Raises
    ------
    TypeError
        If `rng` is not a `Generator`.
    ValueError
        If `rng` has batched keys.
    """
    words = python_interface.get_stream_words(rng, Generator)
    return triton_functions.encode_stream(words, rng.engine)


@triton.jit
def fold_in(stream: tl.tuple, number: tl.tensor) -> tl.tuple:
    """Return the stream of `Generator.fold_in(number)`.

    Parameters
    ----------
    stream : int or stream
        A seed in [0, 2**64), or the result of `get_stream`, `fold_in` or `spawn`.
    number : int or block of int
        Taken modulo 2**64. A block gives a stream for each of its elements.

    Returns
    -------
    stream
    """
    return derive_child_stream(stream, convert_to_word(number, "number", -(2**63)), FOLD_IN_DOMAIN)


@triton.jit
def spawn(stream: tl.tuple, index: tl.tensor) -> tl.tuple:
    """Return the stream of the child that `Generator.spawn` creates after `index` others.

    Parameters
    ----------
    stream : int or stream
        A seed in [0, 2**64), or the result of `get_stream`, `fold_in` or `spawn`.
    index : int or block of int
        At least 0. A block gives a stream for each of its elements.

    Returns
    -------
    stream
    """
    return derive_child_stream(stream, convert_to_word(index, "index", 0), SPAWN_DOMAIN)


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = triton_functions.define_public_function(_FUNCTIONS[name], Generator)
    return globals().setdefault(name, function)


def __dir__() -> list[str]:
    return __all__
