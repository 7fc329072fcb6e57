"""Times each isorand.curand generator against cuRAND's, and isorand.qmc against SciPy and PyTorch.

python benchmarks/curand_qmc.py cuda --write docs/benchmarks/curand-qmc-h100.md
"""

import re
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import torch
from helpers import nvidia_curand as nvidia
from report import format_header, format_row, format_title, run_benchmark
from scipy.stats import qmc as scipy_qmc
from timing import measure_time, synchronize_device

from isorand import curand, qmc

SIZES = {"cpu": 2**22, "cuda": 2**28}
UNITS = {"cpu": ("M", 1e6), "cuda": ("G", 1e9)}
FILL_CASES = [
    ("bits", "uint32", ()),
    ("uniform", "float32", ()),
    ("uniform", "float64", ()),
    ("normal", "float32", (0, 1)),
    ("normal", "float64", (0, 1)),
    ("lognormal", "float32", (0, 1)),
    ("poisson", "uint32", (20,)),
]
KINDS = [kind for kind in curand.Kind if kind != "default"]


def iterate_configurations(device: str) -> Iterator[tuple[curand.Kind, str]]:
    """Yield each kind with every ordering whose layout is distinct, in cuRAND or in isorand."""
    for kind in KINDS:
        yield kind, "default"
        if kind in ("mrg32k3a", "mtgp32"):
            yield kind, "legacy"
        if device == "cuda" and not kind.is_quasi_random:
            yield kind, "dynamic"


def fill_output(generator: curand.Generator, method: str, out: object, parameters: tuple) -> None:
    if generator.kind.is_quasi_random and generator.offset > 2**31:  # sobol32 has 2^32 points
        generator.offset = 0
    getattr(generator, method)(None, *parameters, out=out)


def report_large_fills(device: str, pattern: str) -> Iterator[str]:
    xp, size = import_module("cupy" if device == "cuda" else "numpy"), SIZES[device]
    (prefix, unit), ratios = UNITS[device], defaultdict(list)
    yield f"\n## {prefix} samples/s, and the ratio to cuRAND on the same kind and ordering\n"
    headings = [f"`{method}`" + f" {dtype}" * ("float" in dtype) for method, dtype, _ in FILL_CASES]
    yield from format_header("kind", *headings)
    for kind, ordering in iterate_configurations(device):
        label, cells = kind + f", {ordering}" * (ordering != "default"), []
        if not re.search(pattern, label):
            continue
        for method, dtype, parameters in FILL_CASES:
            out = xp.empty(size, "uint64" if method == "bits" and kind.is_64_bit else dtype)
            baseline = nvidia.Generator(kind, ordering=ordering, xp=xp)
            generator = curand.Generator(kind, ordering=ordering, threads=1)
            baseline_call = baseline.create_fill_function(method, out, *parameters)
            isorand_call = partial(fill_output, generator, method, out, parameters)
            baseline_time = measure_time(baseline_call, device)
            isorand_time = measure_time(isorand_call, device)
            ratio = baseline_time / isorand_time
            cells.append(f"{size / isorand_time / unit:.0f} (**{ratio:.2f}**)")
            ratios["xorwow" if kind == "xorwow" else "the other kinds"].append(ratio)
        yield format_row(label, *cells)
    for group, values in ratios.items():
        yield f"\nGeometric mean, {group}: **{statistics.geometric_mean(values):.2f}**."


def report_first_calls(device: str) -> Iterator[str]:
    xp = import_module("cupy" if device == "cuda" else "numpy")
    out = xp.empty(1024, "float32")

    def run_new_baseline(kind: curand.Kind, options: dict) -> None:
        generator = nvidia.Generator(kind, **options, xp=xp)
        generator.create_fill_function("uniform", out)()
        synchronize_device(device)

    def run_new_generator(kind: curand.Kind, options: dict) -> None:
        curand.Generator(kind, **options, xp=xp, threads=1).uniform(out=out)
        synchronize_device(device)

    yield "\n## 1024 uniforms, microseconds\n"
    yield from format_header("kind", "new cuRAND generator", "new isorand", "next call", "isorand")
    for kind in KINDS:
        options = {} if kind.is_quasi_random else {"seed": 12345}
        calls = [
            partial(run_new_baseline, kind, options),
            partial(run_new_generator, kind, options),
            nvidia.Generator(kind, xp=xp).create_fill_function("uniform", out),
            partial(curand.Generator(kind, threads=1).uniform, out=out),
        ]
        yield format_row(kind, *(f"{measure_time(call, device) * 1e6:.0f}" for call in calls))


def create_qmc_baselines(name: str, d: int, dtype: str, point_count: int) -> list[Callable]:
    """Return SciPy's call, followed by PyTorch's if it has the engine."""
    scipy_engine = getattr(scipy_qmc, name)(d, rng=0)
    calls = [lambda: scipy_engine.reset().random(point_count)]
    if name == "Sobol":
        torch_engine, torch_dtype = torch.quasirandom.SobolEngine(d, True), getattr(torch, dtype)
        calls.append(lambda: torch_engine.reset().draw(point_count, dtype=torch_dtype))
    return calls


def report_qmc(device: str) -> Iterator[str]:
    (prefix, unit), is_cpu = UNITS[device], device == "cpu"
    yield f"\n## `isorand.qmc`, {prefix} coordinates/s\n"
    headings = ("SciPy", "PyTorch", "isorand", "ratio") if is_cpu else ("isorand",)
    yield from format_header("engine", *headings, "into `out`")
    cases = [("Sobol", d, dtype) for d in (1, 5, 100, 10_000) for dtype in ("float64", "float32")]
    cases += [(name, d, "float64") for name in ("Halton", "LatinHypercube") for d in (5, 100)]
    for name, d, dtype in cases:
        point_count = SIZES[device] // d
        baselines = create_qmc_baselines(name, d, dtype, point_count) if is_cpu else []
        xp = "numpy" if is_cpu else "torch"
        engine = getattr(qmc, name)(d, rng=0, dtype=dtype, xp=xp, device=device)
        sample = partial(engine.random, point_count, workers=1)
        *baseline_rates, allocating_rate, in_place_rate = (
            point_count * d / measure_time(call, device) / unit
            for call in (*baselines, sample, partial(sample, out=sample()))
        )
        cells = [f"{allocating_rate:.0f}"]
        if is_cpu:
            baseline_cells = [f"{rate:.0f}" for rate in baseline_rates]
            baseline_cells += [""] * (2 - len(baseline_rates))
            cells = [*baseline_cells, *cells, f"**{allocating_rate / max(baseline_rates):.1f}**"]
        yield format_row(f"`{name}({d})` {dtype}", *cells, f"{in_place_rate:.0f}")


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    warnings.filterwarnings("ignore", "The balance properties")
    curand_version = f"cuRAND {nvidia.get_version()}"
    yield from format_title("curand_qmc", device, ["scipy", "torch"], curand_version)
    yield from report_large_fills(device, pattern or "")
    if pattern is None:
        yield from report_first_calls(device)
        yield from report_qmc(device)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
