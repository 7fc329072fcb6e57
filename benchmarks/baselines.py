"""Each library's fastest way to run a case, with a preallocated output wherever it accepts one.

A baseline is a function of (case, size) that yields the calls to time. It yields nothing if the
library does not support the case.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import onemkl
from compiled_baselines import create_curand_device_calls, create_torch_compile_calls
from elementwise_cases import Case
from helpers import nvidia_curand as nvidia

import isorand

Calls = Iterator[Callable[[], Any]]


def _create_tensors(case: Case, size: int, device: str) -> tuple[Any, list[Any]]:
    """Return the output tensor, and a floating-point tensor for each parameter."""
    import torch

    out = torch.empty(size, dtype=getattr(torch, case.dtype), device=device)
    dtype = out.dtype if out.is_floating_point() else torch.float32
    return out, [torch.full((size,), x, dtype=dtype, device=device) for x in case.parameters]


def _create_parameters(case: Case, size: int, xp: Any) -> list[Any]:
    return [xp.full(size, x) if case.has_array_parameters else x for x in case.parameters]


def create_isorand_calls(
    case: Case, size: int, device: str, threads: int = 1, engine: str = "philox"
) -> Calls:
    out, tensors = _create_tensors(case, size, device)
    tensors = [
        tensor.int() if isinstance(parameter, int) else tensor
        for tensor, parameter in zip(tensors, case.parameters, strict=True)
    ]
    method = getattr(isorand.default_rng(0, threads=threads, engine=engine), case.method)
    yield partial(method, *(tensors if case.has_array_parameters else case.parameters), out=out)


def create_torch_calls(case: Case, size: int, device: str) -> Calls:
    import torch

    out, tensors = _create_tensors(case, size, device)
    in_place_methods = {
        "random": "uniform_",
        "uniform": "uniform_",
        "standard_normal": "normal_",
        "lognormal": "log_normal_",
        "standard_exponential": "exponential_",
        "bernoulli": "bernoulli_",
        "integers": "random_",
        "geometric": "geometric_",
        "standard_cauchy": "cauchy_",
    }
    functions = {"standard_gamma": "_standard_gamma", "poisson": "poisson", "binomial": "binomial"}
    class_names = {
        "beta": "Beta",
        "chisquare": "Chi2",
        "f": "FisherSnedecor",
        "gumbel": "Gumbel",
        "laplace": "Laplace",
        "standard_t": "StudentT",
        "vonmises": "VonMises",
    }
    if case.method in in_place_methods and not case.has_array_parameters:
        yield partial(getattr(out, in_place_methods[case.method]), *case.parameters)
    elif case.method == "bits":
        yield partial(out.view(torch.int32).random_, -(2**31), None)
    elif case.method == "truncated_normal" and not case.has_array_parameters:
        yield partial(torch.nn.init.trunc_normal_, out, *case.parameters)
    elif case.method in functions:
        yield partial(getattr(torch, functions[case.method]), *tensors)
    elif case.method in class_names:
        distribution_class = getattr(torch.distributions, class_names[case.method])
        yield distribution_class(*tensors, validate_args=False).sample


def _create_generator_calls(rng: Any, xp: Any, case: Case, size: int) -> Calls:
    """Yield the calls for `rng`, a Generator of NumPy or CuPy."""
    parameters = _create_parameters(case, size, xp)
    if case.dtype == "bfloat16":
        return
    if case.method == "bits":
        yield partial(rng.integers, 0, 2**32, size, "uint32")
    elif case.method == "bernoulli":
        yield lambda: rng.random(size, "float32") < parameters[0]
    elif case.method == "integers":
        yield partial(rng.integers, *parameters, size, case.dtype)
    elif case.method in ("random", "standard_normal", "standard_exponential", "standard_gamma"):
        if case.has_array_parameters:
            parameters = [array.astype(case.dtype) for array in parameters]
        out = xp.empty(size, case.dtype)
        yield partial(getattr(rng, case.method), *parameters, size=size, dtype=case.dtype, out=out)
    elif hasattr(rng, case.method):  # these methods have no dtype parameter, and use float64
        yield partial(getattr(rng, case.method), *parameters, size=size)


def create_numpy_calls(case: Case, size: int) -> Calls:
    for engine in (np.random.PCG64, np.random.SFC64):
        yield from _create_generator_calls(np.random.Generator(engine(0)), np, case, size)


def create_randompack_calls(case: Case, size: int, allocates: bool = False) -> Calls:
    from randompack import Rng

    rng = Rng()
    if case.has_array_parameters or case.dtype in ("bfloat16", "bool"):
        return
    method_name, *parameter_names = {
        "random": ("unif",),
        "uniform": ("unif", "a", "b"),
        "standard_normal": ("normal",),
        "normal": ("normal", "mu", "sigma"),
        "exponential": ("exp", "scale"),
        "gamma": ("gamma", "shape"),
        "lognormal": ("lognormal", "mu", "sigma"),
        "standard_exponential": ("exp",),
        "standard_gamma": ("gamma", "shape"),
        "beta": ("beta", "a", "b"),
        "chisquare": ("chi2", "nu"),
        "f": ("f", "nu1", "nu2"),
        "gumbel": ("gumbel", "mu", "beta"),
        "pareto": ("pareto", "alpha"),
        "standard_t": ("t", "nu"),
        "weibull": ("weibull", "shape"),
    }.get(case.method, ("",))
    if case.method == "bits":
        yield partial(rng.int, out=np.empty(size, "int32"))
    elif case.method == "integers":
        low, high = case.parameters
        yield partial(rng.int, a=low, b=high - 1, out=np.empty(size, case.dtype))
    elif method_name:
        arguments = dict(zip(parameter_names, case.parameters, strict=True))
        arguments |= {"xm": 1} if method_name == "pareto" else {}
        arguments |= {"size": size} if allocates else {"out": np.empty(size, case.dtype)}
        yield partial(getattr(rng, method_name), **arguments)


def create_mkl_random_calls(case: Case, size: int) -> Calls:
    """mkl_random always allocates its output, and its only floating-point type is float64."""
    from mkl_random import MKLRandomState

    if case.has_array_parameters:  # array parameters corrupt the heap in version 1.5
        return
    for engine in ("SFMT19937", "MT19937", "PHILOX4X32X10"):
        rng = MKLRandomState(0, brng=engine)
        if case.method == "bits":
            yield partial(rng.bytes, 4 * size)
        elif case.method == "bernoulli":
            yield partial(rng.binomial, 1, *case.parameters, size)
        elif case.method == "integers":
            yield partial(rng.randint, *case.parameters, size, case.dtype)
        elif case.method != "truncated_normal":
            method = getattr(rng, case.method.replace("random", "random_sample"))
            yield partial(method, *case.parameters, size=size)


def create_onemkl_calls(
    case: Case, size: int, engines: Sequence[str] = (*onemkl.ENGINES,), allocates: bool = False
) -> Calls:
    """Yield a call for each engine and method. oneMKL's counts and booleans are int32."""
    if case.has_array_parameters:
        return
    allocate_output = partial(np.empty, size, onemkl.get_output_dtype(case.method, case.dtype))
    get_output = allocate_output if allocates else cache(allocate_output)

    def fill_output(fill_memory: Callable[[int, int], None]) -> np.ndarray:
        out = get_output()
        fill_memory(size, out.ctypes.data)
        return out

    functions = onemkl.create_fill_functions(case.method, case.parameters, case.dtype, engines)
    yield from (partial(fill_output, function) for function in functions)


def create_cupy_calls(case: Case, size: int) -> Calls:
    import cupy as cp

    for engine in (cp.random.XORWOW, cp.random.Philox4x3210):
        yield from _create_generator_calls(cp.random.Generator(engine(0)), cp, case, size)
    legacy_name = case.method.replace("random", "random_sample").replace("integers", "randint")
    for kind in ("xorwow", "philox4_32_10"):  # RandomState wraps cuRAND's host API
        rng = cp.random.RandomState(0, method=nvidia.KINDS[kind])
        if hasattr(rng, legacy_name) and case.dtype != "bfloat16":
            method = getattr(rng, legacy_name)
            yield partial(method, *_create_parameters(case, size, cp), size=size, dtype=case.dtype)


def create_jax_calls(case: Case, size: int) -> Calls:
    import jax
    from jax import random

    jax.config.update("jax_enable_x64", True)
    shape, dtype = (size,), case.dtype
    sample = {
        "bits": lambda key: random.bits(key, shape, dtype),
        "random": lambda key: random.uniform(key, shape, dtype),
        "uniform": lambda key, low, high: random.uniform(key, shape, dtype, low, high),
        "standard_normal": lambda key: random.normal(key, shape, dtype),
        "lognormal": lambda key, _, sigma: random.lognormal(key, sigma, shape, dtype),
        "standard_exponential": lambda key: random.exponential(key, shape, dtype),
        "bernoulli": lambda key, p: random.bernoulli(key, np.float32(p), shape),
        "integers": lambda key, low, high: random.randint(key, shape, low, high, dtype),
        "gumbel": lambda key, loc, scale: loc + scale * random.gumbel(key, shape, dtype),
        "laplace": lambda key, loc, scale: loc + scale * random.laplace(key, shape, dtype),
        "logistic": lambda key, loc, scale: loc + scale * random.logistic(key, shape, dtype),
        "weibull": lambda key, a: random.weibull_min(key, 1, a, shape, dtype),
        "wald": lambda key, mean, scale: scale * random.wald(key, mean / scale, shape, dtype),
        "binomial": lambda key, n, p: random.binomial(key, n, p, shape, "float32"),
        "truncated_normal": lambda key, loc, scale, low, high: (
            loc
            + scale
            * random.truncated_normal(key, (low - loc) / scale, (high - loc) / scale, shape, dtype)
        ),
    }.get(case.method)
    jax_function = getattr(random, case.method.removeprefix("standard_"), None)
    if not (sample or jax_function):
        return
    sample = sample or (lambda key, *parameters: jax_function(key, *parameters, shape, dtype))
    arrays, constants = [], case.parameters
    if case.has_array_parameters:
        parameter_dtype = dtype if "float" in dtype else "float32"
        arrays, constants = [jax.numpy.full(size, x, parameter_dtype) for x in case.parameters], ()
    jitted = jax.jit(lambda key, *arrays: sample(key, *arrays, *constants))
    # With an rbg key, JAX's rejection samplers loop over the elements sequentially.
    uses_rejection = case.is_expensive or case.method == "poisson"
    for engine in ("threefry2x32",) if uses_rejection else ("threefry2x32", "rbg"):
        yield partial(jitted, random.key(0, impl=engine), *arrays)


def create_curand_calls(case: Case, size: int) -> Calls:
    """Yield a call for each pseudo-random kind, in the default, best and dynamic orderings."""
    import cupy as cp

    method = {"random": "uniform", "standard_normal": "normal"}.get(case.method, case.method)
    if method not in ("bits", "uniform", "normal", "lognormal", "poisson"):
        return
    if case.has_array_parameters or case.dtype == "bfloat16" or case.method == "uniform":
        return
    out, parameters = cp.empty(size, case.dtype), (0, 1) if method == "normal" else case.parameters
    for generator in _create_curand_generators(cp):
        with suppress(nvidia.CurandError):
            call = generator.create_fill_function(method, out, *parameters)
            call()  # raises if this generator does not support the method
            yield call


@cache
def _create_curand_generators(cp: Any) -> list[nvidia.Generator]:
    generators = []
    for kind in ("xorwow", "mrg32k3a", "mtgp32", "mt19937", "philox4_32_10"):
        for ordering in ("best", "default", "dynamic"):
            with suppress(nvidia.CurandError):
                generators.append(nvidia.Generator(kind, ordering=ordering, xp=cp))
    return generators


class Baseline(NamedTuple):
    module_name: str | None  # the module that must be installed, and whose version is reported
    create_calls: Callable[..., Calls]
    is_approximate: bool = False  # if so, it has a column but does not affect the ratio


BASELINES = {
    "cpu": {
        "numpy": Baseline("numpy", create_numpy_calls),
        "torch": Baseline("torch", partial(create_torch_calls, device="cpu")),
        "randompack": Baseline("randompack", create_randompack_calls),
        "mkl_random": Baseline("mkl_random", create_mkl_random_calls),
    }
    | ({"oneMKL": Baseline(None, create_onemkl_calls)} if onemkl.find_version() else {}),
    "cuda": {
        "cuRAND": Baseline(None, create_curand_calls),
        "cuRAND device": Baseline(None, create_curand_device_calls),
        "the same, fast math": Baseline(
            None, partial(create_curand_device_calls, is_fast_math=True), is_approximate=True
        ),
        "torch": Baseline("torch", partial(create_torch_calls, device="cuda")),
        "torch.compile": Baseline("torch", create_torch_compile_calls),
        "cupy": Baseline("cupy", create_cupy_calls),
        "jax": Baseline("jax", create_jax_calls),
    },
}
