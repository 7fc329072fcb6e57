"""Times every method through every interface, from 1 to 1e8 samples, with random parameters.

python benchmarks/sweep.py cpu --write docs/benchmarks/sweep-avx512.md
"""

import ctypes
import inspect
import re
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import torch
from helpers import nvidia_curand as nvidia
from parameter_ranges import PARAMETER_SAMPLERS, sample_parameters
from report import format_header, format_row, format_title, run_benchmark
from scipy.stats import qmc as scipy_qmc
from timing import estimate_time

import isorand
import isorand.torch
from isorand import curand, qmc

SIZES = (1, 101, 10_007, 1_000_003, 100_000_007)
SIZE_HEADINGS = ("1", "1e2", "1e4", "1e6", "1e8")
CLI_COMMAND = [sys.executable, "-m", "isorand"]
Call = Callable[[], Any]


def get_array_module(device: str) -> Any:
    return np if device == "cpu" else import_module("cupy")


def create_baseline_rng(device: str) -> Any:
    random = get_array_module(device).random
    return random.default_rng(0) if device == "cpu" else random.RandomState(0)


def bind_method(rng: Any, method: str, *arguments: Any, **options: Any) -> Call | None:
    """Bind `rng.method`, or its RandomState equivalent. Return None if `rng` has neither."""
    legacy_name = {"random": "random_sample", "integers": "randint"}.get(method, method)
    function = getattr(rng, method, None) or getattr(rng, legacy_name, None)
    return function and partial(function, *arguments, **options)


@cache
def load_c_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as output_directory:
        command = [*CLI_COMMAND, "export", output_directory, "--target", "cpu"]
        command += ["--dtype", "f64", "i64", "u32", "bool"]
        subprocess.run(command, check=True, capture_output=True)
        return ctypes.CDLL(f"{output_directory}/libisorand.so")


def create_c_call(method: str, parameters: tuple, out: np.ndarray) -> Call:
    dtype = "bool" if out.dtype == bool else f"{out.dtype.kind}{8 * out.itemsize}"
    arguments = [(ctypes.c_int64 if isinstance(x, int) else ctypes.c_double)(x) for x in parameters]
    arguments += map(ctypes.c_uint64, (0, 0, out.ctypes.data, 0, 0, 0))
    function = getattr(load_c_library(), f"isorand_cpu_{method}_{dtype}_run")
    call = partial(function, ctypes.c_int64(out.size), *arguments)
    assert call() == 0
    return call


def create_interface_calls(
    device: str, method: str, parameters: tuple, size: int
) -> Iterator[tuple[str, Call]]:
    for xp, library_name in [
        (get_array_module(device), "NumPy" if device == "cpu" else "CuPy"),
        (torch, "torch"),
    ]:
        sample = getattr(isorand.default_rng(0, xp=xp, device=device, threads=1), method)
        yield f"`Generator`, {library_name}", partial(sample, *parameters, size=size)
        out = sample(*parameters, size=size)
        yield f"`Generator`, {library_name}, `out=`", partial(sample, *parameters, out=out)
    keywords = dict(zip(inspect.signature(sample).parameters, parameters, strict=False))
    plan = isorand.Plan(
        method, size=size, dtype=out.dtype, seed=0, device=device, threads=1, **keywords
    )
    yield "`Plan`", partial(plan.run, out)
    if device == "cpu":
        yield "C, through ctypes", create_c_call(method, parameters, out.numpy())
        sample_dask = getattr(import_module("isorand.dask").default_rng(0), method)
        yield (
            "Dask, summed",
            lambda: sample_dask(*parameters, size=size).sum().compute(scheduler="sync"),
        )
        options = [f"--{name}={value}" for name, value in keywords.items()]
        options += [f"--size={size}", "--seed=0", "--threads=1", "--format=raw", "-qo-"]
        command = [*CLI_COMMAND, "sample", method, *options]
        yield "command line", partial(subprocess.check_call, command, stdout=subprocess.DEVNULL)


def format_time(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def compare_with_baseline(baseline: Call | None, isorand_time: float, device: str) -> str:
    """Time `baseline`, if there is one, and return a cell with `isorand_time` and the ratio."""
    cell = format_time(isorand_time)
    if baseline:
        cell += f" (**{estimate_time(baseline, device) / isorand_time:.2f}**)"
    return cell


def report_elementwise(device: str, pattern: str) -> Iterator[str]:
    xp, baseline_rng = get_array_module(device), create_baseline_rng(device)
    yield f"\n## Microseconds for a new array, and the ratio to `{xp.__name__}.random`\n"
    yield "Each cell has parameters of its own.\n"
    yield from format_header("method", *SIZE_HEADINGS)
    times: dict[str, dict[int, list[float]]] = defaultdict(partial(defaultdict, list))
    for method in sorted(PARAMETER_SAMPLERS):
        # Sample before filtering, so that a method's parameters do not depend on `pattern`.
        cases, cells = [(sample_parameters(method), size) for size in SIZES], []
        if not re.search(pattern, method):
            continue
        for parameters, size in cases:
            for interface, call in create_interface_calls(device, method, parameters, size):
                times[interface][size].append(estimate_time(call, device))
            first_interface_time = next(iter(times.values()))[size][-1]
            baseline = bind_method(baseline_rng, method, *parameters, size=size)
            cells.append(compare_with_baseline(baseline, first_interface_time, device))
        yield format_row(f"`{method}`", *cells)
    yield "\n## Microseconds through each interface: the geometric mean over those methods\n"
    yield from format_header("interface", *SIZE_HEADINGS)
    for interface, times_by_size in times.items():
        means = map(statistics.geometric_mean, times_by_size.values())
        yield format_row(interface, *map(format_time, means))


def create_compound_cases(xp: Any, n: int) -> Iterator[tuple[str, str, tuple, dict]]:
    """Yield (label, method, arguments, options) for compound methods and array parameters.

    Each call generates about `n` values.
    """
    p, row_count = np.random.default_rng(0).dirichlet(np.ones(7)), -(-n // 7)
    x, colors = xp.linspace(0.1, 50, n), xp.arange(7) * 3 + 1
    yield "`normal(x, 2)`", "normal", (x, 2.0), {}
    yield "`poisson(x)`", "poisson", (x,), {}
    yield "`standard_gamma(x)`", "standard_gamma", (x,), {}
    yield "`choice(57)`", "choice", (57, n), {}
    yield "`choice(7, p=p)`", "choice", (7, n), {"p": xp.asarray(p)}
    yield "`choice(n + 9, replace=False)`", "choice", (n + 9, n), {"replace": False}
    yield "`permutation`", "permutation", (n,), {}
    yield "`shuffle`", "shuffle", (x,), {}
    yield "`permuted`, rows of 7", "permuted", (xp.ones((row_count, 7)),), {"axis": 1}
    yield "`multinomial(30, p)`", "multinomial", (30, xp.asarray(p), row_count), {}
    yield "`dirichlet(9 p)`", "dirichlet", (xp.asarray(9 * p), row_count), {}
    arguments = xp.asarray(p), xp.eye(7) + 0.3, row_count
    yield "`multivariate_normal`, 7", "multivariate_normal", arguments, {}
    arguments = colors, 9, row_count
    yield "`multivariate_hypergeometric`, 7", "multivariate_hypergeometric", arguments, {}
    yield "`wishart`, 3 by 3", "wishart", (5.5, xp.eye(3), -(-n // 9)), {}
    yield "`categorical`, rows of 7", "categorical", (xp.ones((row_count, 7)),), {}


def create_other_calls(device: str, size: int) -> Iterator[tuple[str, Call | None, Call]]:
    """Yield (label, baseline call, isorand call) for the compound, cuRAND, QMC and layer cases."""
    xp = get_array_module(device)
    generators = create_baseline_rng(device), isorand.default_rng(0, xp=xp, threads=1)
    for label, method, arguments, options in create_compound_cases(xp, size):
        yield label, *(bind_method(rng, method, *arguments, **options) for rng in generators)
    out = xp.empty(size + size % 2, "float32")  # cuRAND generates normals in pairs
    for kind in ("xorwow", "mrg32k3a", "philox4_32_10", "mtgp32", "sobol64"):
        yield (
            f"`curand`, {kind} normals",
            nvidia.Generator(kind, xp=xp).create_fill_function("normal", out, 0, 1),
            partial(curand.Generator(kind, threads=1).normal, out=out),
        )
    for name in ("Sobol", "Halton", "LatinHypercube"):
        scipy_engine = getattr(scipy_qmc, name)(7, rng=0) if device == "cpu" else None
        engines = scipy_engine, getattr(qmc, name)(7, rng=0, xp=xp)
        calls = (engine and partial(engine.random, -(-size // 7), workers=1) for engine in engines)
        yield f"`qmc.{name}(7)`", *calls
    x, modules = torch.ones(size, device=device), (torch.nn.functional, isorand.torch)
    yield "`dropout`", *(partial(module.dropout, x, 0.1) for module in modules)


def report_other_calls(device: str, pattern: str) -> Iterator[str]:
    yield "\n## Other calls: microseconds, and the ratio to the library that each replaces\n"
    yield from format_header("call", *SIZE_HEADINGS)
    cells = defaultdict(list)
    for size in SIZES:
        for label, baseline, call in create_other_calls(device, size):
            if re.search(pattern, label):
                isorand_time = estimate_time(call, device)
                cells[label].append(compare_with_baseline(baseline, isorand_time, device))
    yield from (format_row(label, *row) for label, row in cells.items())


def report_peak_memory(pattern: str) -> Iterator[str]:
    """Outputs and scratch buffers are NumPy arrays, so `tracemalloc` accounts for both."""
    yield "\n## Peak bytes per generated value, including the output\n"
    yield from format_header("call", "1e6", "1e7")
    rng, cells = isorand.default_rng(0, threads=1), defaultdict(list)
    for size in (1_000_003, 10_000_019):
        for label, method, arguments, options in create_compound_cases(np, size):
            if re.search(pattern, label):
                call = bind_method(rng, method, *arguments, **options)
                call()  # exclude compilation
                tracemalloc.start()
                call()
                cells[label].append(f"{tracemalloc.get_traced_memory()[1] / size:.1f}")
                tracemalloc.stop()
    yield from (format_row(label, *row) for label, row in cells.items())


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    warnings.simplefilter("ignore")  # SciPy warns about Sobol sizes that are not powers of two
    yield from format_title("sweep", device, [get_array_module(device).__name__, "torch", "scipy"])
    yield from report_elementwise(device, pattern or "")
    yield from report_other_calls(device, pattern or "")
    if device == "cpu":
        yield from report_peak_memory(pattern or "")


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
