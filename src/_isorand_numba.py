"""isorand's `numba_extensions` entry point, which every Numba program runs.

It is outside the package so that a program without an isorand generator never imports isorand.
"""

from functools import cache
from typing import Any

import numpy as np


@cache
def register_typeof() -> None:
    """Make Numba prefer the `_numba_type_` of a subclass to the type of NumPy's `Generator`."""
    from numba.extending import typeof_impl

    get_numpy_type = typeof_impl.dispatch(np.random.Generator)

    def get_type(generator: Any, context: Any) -> Any:
        if hasattr(type(generator), "_numba_type_"):
            return generator._numba_type_
        return get_numpy_type(generator, context)

    typeof_impl.register(np.random.Generator, get_type)
