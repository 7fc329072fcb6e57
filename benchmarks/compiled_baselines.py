"""The GPU baselines of run.py that compile a kernel: `torch.compile` and cuRAND's device API."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda_modules import BLOCK_SIZE, build_cuda_module, list_block_counts
from elementwise_cases import Case

Calls = Iterator[Callable[[], Any]]
_CUDA_SOURCE_NAME = "fills.cu"


def _compute_truncated_normal(u: Any, loc: Any, scale: Any, low: Any, high: Any) -> Any:
    erf = torch.erf if isinstance(loc, torch.Tensor) else math.erf
    start, stop = (erf((x - loc) / (scale * math.sqrt(2))) for x in (low, high))
    return loc + scale * math.sqrt(2) * torch.erfinv(start + (stop - start) * u)


def _compute_triangular(u: Any, left: Any, mode: Any, right: Any) -> Any:
    width = right - left
    lower = left + torch.sqrt(u * (width * (mode - left)))
    upper = right - torch.sqrt((1 - u) * (width * (right - mode)))
    return torch.where(u * width < mode - left, lower, upper)


def _compute_geometric(u: Any, p: Any) -> Any:
    log1p = torch.log1p if isinstance(p, torch.Tensor) else math.log1p
    return torch.floor(torch.log1p(-u) / log1p(-p)) + 1


# Functions of a uniform on [0, 1) and the parameters. Inductor cannot compile a rejection loop: it
# calls the eager kernel, which has its own column.
_INVERSE_CDFS: dict[str, Callable[..., Any]] = {
    "random": lambda u: u,
    "uniform": lambda u, low, high: low + (high - low) * u,
    "bernoulli": lambda u, p: u < p,
    "standard_exponential": lambda u: -torch.log1p(-u),
    "standard_cauchy": lambda u: torch.tan(math.pi * (u - 0.5)),
    "gumbel": lambda u, loc, scale: loc - scale * torch.log(-torch.log(u)),
    "laplace": lambda u, loc, scale: (
        loc - scale * torch.sign(u - 0.5) * torch.log1p(-2 * torch.abs(u - 0.5))
    ),
    "logistic": lambda u, loc, scale: loc + scale * torch.log(u / (1 - u)),
    "pareto": lambda u, a: torch.expm1(-torch.log1p(-u) / a),
    "power": lambda u, a: u ** (1 / a),
    "rayleigh": lambda u, scale: scale * torch.sqrt(-2 * torch.log1p(-u)),
    "weibull": lambda u, a: (-torch.log1p(-u)) ** (1 / a),
    "geometric": _compute_geometric,
    "triangular": _compute_triangular,
    "truncated_normal": _compute_truncated_normal,
}


def create_torch_compile_calls(
    case: Case, size: int, device: str = "cuda", backend: str = "inductor"
) -> Calls:
    """Yield a compiled function that returns the samples. PyTorch caches its allocation."""
    dtype = getattr(torch, case.dtype)
    # Integers and booleans are derived from float32 uniforms.
    options = {"dtype": dtype if dtype.is_floating_point else torch.float32, "device": device}
    samplers = {
        "standard_normal": lambda: torch.randn(size, **options),
        "lognormal": lambda mean, sigma: torch.exp(mean + sigma * torch.randn(size, **options)),
        "integers": lambda low, high: torch.randint(low, high, (size,), dtype=dtype, device=device),
    }
    if inverse_cdf := _INVERSE_CDFS.get(case.method):
        samplers[case.method] = lambda *values: inverse_cdf(torch.rand(size, **options), *values)
    if (sample := samplers.get(case.method)) is None:
        return
    arrays, constants = [], case.parameters
    if case.has_array_parameters:
        arrays, constants = [torch.full((size,), x, **options) for x in case.parameters], ()

    def draw_samples(*arrays: Any) -> Any:
        return sample(*arrays, *constants).to(dtype)

    torch.compiler.reset()  # every case has this code object, which would reach Dynamo's limit
    compiled = torch.compile(draw_samples, backend=backend, fullgraph=True, dynamic=False)
    yield partial(compiled, *arrays)


@cache
def _load_fill_module(is_fast_math: bool) -> Any:
    import cupy

    architecture = f"sm_{cupy.cuda.Device().compute_capability}"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fills.cubin")
        build_cuda_module(_CUDA_SOURCE_NAME, path, architecture, is_fast_math)
        module = cupy.RawModule(path=str(path))
        module.compile()  # loads the file
        return module


def create_curand_device_calls(case: Case, size: int, is_fast_math: bool = False) -> Calls:
    """Yield a launch of the case's kernel in fills.cu, for several grid sizes."""
    import cupy

    name = f"{case.method}_{case.dtype}"
    source = Path(__file__).with_name(_CUDA_SOURCE_NAME).read_text()
    if case.has_array_parameters or not re.search(rf"DEFINE_FILL\({name},", source):
        return
    out, parameters = cupy.empty(size, case.dtype), (*case.parameters, 0, 0)[:2]
    arguments = out, np.int64(size), *map(np.float64, parameters), np.uint64(0)

    # Building in the first call makes a missing nvcc a failure of this baseline only.
    load_kernel = cache(lambda: _load_fill_module(is_fast_math).get_function(name))

    def fill_output(block_count: int) -> Any:
        load_kernel()((block_count,), (BLOCK_SIZE,), arguments)
        return out

    yield from (partial(fill_output, block_count) for block_count in list_block_counts())
