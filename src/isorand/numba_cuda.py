"""Samplers for numba-cuda kernels, with the values that `Generator` gives at the same positions.

Each elementwise method of `Generator` is a function here. `gamma(stream, position, shape, scale,
dtype=np.float64)` returns the sample at `position`, and `gamma4` returns a tuple of that sample and
the three that follow it, from the same random words.
"""

from typing import Any

import numpy as np
from numba.cuda.extending import overload

from isorand._core.engines.counter_layout import FOLD_IN_DOMAIN, SPAWN_DOMAIN
from isorand._core.integrations.device_code import numba_functions, python_interface
from isorand.generator import Generator

# Numba loads overloads before it types a kernel, so a module `__getattr__` would be too late.
_FUNCTIONS = {
    x.name: numba_functions.define_public_function(x, Generator)
    for x in python_interface.generate_device_functions()
}
globals().update(_FUNCTIONS)
__all__ = ["fold_in", "get_stream", "spawn", *_FUNCTIONS]


def get_stream(rng: Generator) -> tuple[np.uint64, ...]:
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
    return numba_functions.encode_stream(words, rng.engine)


def fold_in(stream: Any, number: int) -> Any:
    """Return the stream of `Generator.fold_in(number)`.

    Parameters
    ----------
    stream : int or stream
        A seed in [0, 2**64), or the result of `get_stream`, `fold_in` or `spawn`.
    number : int
        Taken modulo 2**64.

    Returns
    -------
    stream
    """
    numba_functions.raise_host_call_error("fold_in")


def spawn(stream: Any, index: int) -> Any:
    """Return the stream of the child that `Generator.spawn` creates after `index` others.

    Parameters
    ----------
    stream : int or stream
        A seed in [0, 2**64), or the result of `get_stream`, `fold_in` or `spawn`.
    index : int
        At least 0.

    Returns
    -------
    stream
    """
    numba_functions.raise_host_call_error("spawn")


@overload(fold_in, target="cuda", strict=False)
def _overload_fold_in(stream: Any, number: Any) -> Any:
    derive_child = numba_functions.create_child_stream_function(FOLD_IN_DOMAIN, "number")
    return lambda stream, number: derive_child(stream, number)


@overload(spawn, target="cuda", strict=False)
def _overload_spawn(stream: Any, index: Any) -> Any:
    derive_child = numba_functions.create_child_stream_function(SPAWN_DOMAIN, "index")
    return lambda stream, index: derive_child(stream, index)
