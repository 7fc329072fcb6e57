"""oneMKL's vector statistics routines, called through its C interface in the `mkl` wheel.

The constants are those of mkl_vsl_defines.h, and integers are 32 bits wide (the LP64 interface).
"""

import ctypes
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import metadata
from typing import NamedTuple

# The others are slower, except on a few rows MCG59, a linear congruential generator whose period of
# 2^57 and weak low bits do not suit general use.
ENGINES = {"MT19937": 8 << 20, "SFMT19937": 13 << 20, "ARS5": 15 << 20, "Philox": 16 << 20}
_LOW_ACCURACY_MODE = 1  # VML_LA: errors of up to 4 ulp


class Routine(NamedTuple):
    name: str
    # Maps NumPy's parameters to the routine's, which include a displacement and a scale.
    convert_parameters: Callable[..., Sequence[float]] = lambda *parameters: parameters
    method_count: int = 1  # its methods are numbered from 0


_ROUTINES = {
    "random": Routine("Uniform", lambda: (0, 1)),
    "uniform": Routine("Uniform"),
    "standard_normal": Routine("Gaussian", lambda: (0, 1), method_count=3),
    "normal": Routine("Gaussian", method_count=3),
    "lognormal": Routine("Lognormal", lambda mean, sigma: (mean, sigma, 0, 1), method_count=2),
    "standard_exponential": Routine("Exponential", lambda: (0, 1)),
    "exponential": Routine("Exponential", lambda scale: (0, scale)),
    "standard_gamma": Routine("Gamma", lambda shape: (shape, 0, 1)),
    "gamma": Routine("Gamma", lambda shape: (shape, 0, 1)),
    "chisquare": Routine("Gamma", lambda df: (df / 2, 0, 2)),
    "beta": Routine("Beta", lambda a, b: (a, b, 0, 1)),
    "standard_cauchy": Routine("Cauchy", lambda: (0, 1)),
    "gumbel": Routine("Gumbel"),  # of the minimum: the mirror image of NumPy's
    "laplace": Routine("Laplace"),
    "rayleigh": Routine("Rayleigh", lambda scale: (0, scale * math.sqrt(2))),
    "weibull": Routine("Weibull", lambda a: (a, 0, 1)),
}
_INTEGER_ROUTINES = {
    "bits": Routine("UniformBits32"),
    "integers": Routine("Uniform"),
    "bernoulli": Routine("Bernoulli"),
    "geometric": Routine("Geometric"),  # counts failures, where NumPy counts trials
    "poisson": Routine("Poisson", lambda lam: (float(lam),), method_count=2),
    "binomial": Routine("Binomial"),
    "negative_binomial": Routine("NegBinomial", lambda n, p: (float(n), p)),
    "hypergeometric": Routine(
        "Hypergeometric", lambda ngood, nbad, nsample: (ngood + nbad, nsample, ngood)
    ),
}


def find_version() -> str | None:
    """Return the version of the `mkl` wheel, or None if it is not installed."""
    return next((wheel.version for wheel in metadata.distributions(name="mkl")), None)


@cache
def _load_library() -> ctypes.CDLL:
    os.environ.setdefault("MKL_THREADING_LAYER", "sequential")
    path = next(x for x in metadata.files("mkl") if x.name.startswith("libmkl_rt.so"))
    return ctypes.CDLL(str(path.locate()))


def _call_routine(routine: Callable[..., int], *arguments: object) -> None:
    if status := routine(*arguments):
        raise RuntimeError(f"{routine.__name__} returned status {status}")


@cache
def _create_stream(engine: str) -> ctypes.c_void_p:
    stream = ctypes.c_void_p()
    _call_routine(_load_library().vslNewStream, ctypes.byref(stream), ENGINES[engine], 1)
    return stream


def _get_float_type(dtype: str) -> tuple[str, type]:
    """Return the prefix of the routines for `dtype`, and the C type of their parameters."""
    return ("d", ctypes.c_double) if dtype == "float64" else ("s", ctypes.c_float)


def get_output_dtype(method: str, dtype: str) -> str:
    """Return the dtype nearest to `dtype` in which oneMKL samples `method`."""
    if method in _INTEGER_ROUTINES:
        return "int32"
    return "float64" if dtype == "float64" else "float32"


def create_fill_functions(
    method: str, parameters: Sequence[float], dtype: str, engines: Sequence[str]
) -> Iterator[Callable[[int, int], None]]:
    """Yield `fill(size, address)` for each of `engines` and each of oneMKL's methods.

    `method` and `parameters` are those of NumPy's `Generator`. The memory at `address` must hold
    `size` elements of `get_output_dtype(method, dtype)`.
    """
    if (routine := (_ROUTINES | _INTEGER_ROUTINES).get(method)) is None:
        return
    arguments = routine.convert_parameters(*parameters)
    if method in _INTEGER_ROUTINES:
        prefix, arguments = "i", [x if type(x) is int else ctypes.c_double(x) for x in arguments]
    else:
        prefix, c_type = _get_float_type(dtype)
        arguments = [c_type(x) for x in arguments]
    function = getattr(_load_library(), f"v{prefix}Rng{routine.name}")

    def fill_memory(method_id: int, stream: ctypes.c_void_p, size: int, address: int) -> None:
        _call_routine(function, method_id, stream, size, ctypes.c_void_p(address), *arguments)

    for engine in engines:
        for method_id in range(routine.method_count):
            yield partial(fill_memory, method_id, _create_stream(engine))
    if method == "weibull":
        yield from _create_weibull_functions(*parameters, dtype, engines)


def _create_weibull_functions(
    a: float, dtype: str, engines: Sequence[str]
) -> Iterator[Callable[[int, int], None]]:
    """Raise exponentials to a power, which on AMD CPUs can be much faster than the routine."""
    prefix, c_type = _get_float_type(dtype)
    raise_to_power = getattr(_load_library(), f"vm{prefix}Powx")

    def fill_memory(fill_exponentials: Callable[[int, int], None], size: int, address: int) -> None:
        fill_exponentials(size, address)
        pointer, mode = ctypes.c_void_p(address), ctypes.c_int64(_LOW_ACCURACY_MODE)
        raise_to_power(size, pointer, c_type(1 / a), pointer, mode)

    for function in create_fill_functions("standard_exponential", (), dtype, engines):
        yield partial(fill_memory, function)
