"""The names that `dask.array.random` looks up in the package that defines a bit generator.

It expects a package like NumPy. They are not part of isorand's interface.
"""

from types import SimpleNamespace

import numpy as np

from isorand.bit_generator import BitGenerator
from isorand.generator import Generator


def _get_generator(bit_generator: BitGenerator | None = None) -> Generator:
    """Dask passes a chunk's bit generator, or nothing to find the dtype of a result."""
    if bit_generator is None:
        return Generator()
    if not isinstance(bit_generator, BitGenerator):
        raise TypeError("isorand.random exists only for Dask; call isorand.default_rng(seed)")
    generator: Generator = bit_generator._generator
    return generator


_ATTRIBUTES = {"arange": np.arange, "random": SimpleNamespace(default_rng=_get_generator)}


def get_package_attribute(name: str) -> object:
    """The package's `__getattr__`, which keeps the names out of `dir` and of completions."""
    if name not in _ATTRIBUTES:
        raise AttributeError(f"module 'isorand' has no attribute {name!r}")
    return _ATTRIBUTES[name]
