"""Times small calls, where overhead dominates, against NumPy on a CPU and PyTorch on a GPU.

python benchmarks/small_calls.py cpu --write docs/benchmarks/small-calls-avx2.md
"""

import itertools
import re
import statistics
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from timeit import Timer
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import torch
from helpers import nvidia_curand as nvidia
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_host_times

import isorand
import isorand.torch
from isorand import curand, qmc

SECONDS_PER_CASE = 0.6
BATCH_SIZE = 100  # calls that launch several kernels must still fit in a GPU's launch queue
MIN_BATCH_COUNT = 10
GPU_SIZE = 1024


class Case(NamedTuple):
    label: str
    baseline_timer: Timer | None
    isorand_timer: Timer


class Table(NamedTuple):
    title: str
    baseline_name: str
    cases: list[Case]
    has_mean: bool = True


def create_counters() -> dict[str, Iterator]:
    """Return iterators of scalars that never repeat, so that no cache keyed on a value can hit."""
    return {
        "scales": itertools.count(1.0, 1e-6),
        "temperatures": itertools.count(0.7, 1e-6),
        "steps": itertools.count(),
    }


def create_numpy_tables() -> list[Table]:
    def create_timer(statement: str, default_rng: Any) -> Timer:
        namespace = create_counters() | {
            "default_rng": default_rng,
            "rng": default_rng(0),
            "array": np.arange(12),
            "items": list(range(12)),
            "p": np.array([0.2, 0.3, 0.5]),
            "loc": np.linspace(-1, 1, 8),
            "logits": np.random.default_rng(0).normal(0, 3, 100),
        }
        return Timer(statement, globals=namespace)

    def create_case(call: str, note: str = "", has_baseline: bool = True) -> Case:
        return Case(
            f"`{call}`" + f", {note}" * bool(note),
            create_timer(f"rng.{call}", np.random.default_rng) if has_baseline else None,
            create_timer(f"rng.{call}", isorand.default_rng),
        )

    main_cases = [
        create_case("random()"),
        create_case("normal()"),
        create_case("uniform(0, 2)"),
        create_case("exponential(2.0)"),
        create_case("gamma(2.5)"),
        create_case("integers(10)"),
        create_case("poisson(3.0)"),
        create_case("binomial(10, 0.3)"),
        create_case("normal(size=10)"),
        create_case("shuffle(array)", "12-item ndarray"),
        create_case("shuffle(items)", "12-item list"),
        create_case("choice(items)", "12-item list"),
        create_case("choice(3, p=p)"),
        create_case("multinomial(10, p)", "3 categories"),
        create_case("normal(loc, next(scales))", "8 elements"),
    ]
    scalar_cases = [
        create_case("normal(loc, 2.0)", "8 elements"),
        create_case("normal(loc, next(scales))", "8 elements"),
        *(
            create_case(f"categorical(logits=logits, temperature={value})", "100 logits", False)
            for value in ("0.7", "next(temperatures)")
        ),
        Case(
            "`fold_in(step).normal()`, against `default_rng([seed, step]).normal()`",
            create_timer("default_rng([0, next(steps)]).normal()", np.random.default_rng),
            create_timer("rng.fold_in(next(steps)).normal()", isorand.default_rng),
        ),
    ]
    return [
        Table("Scalars and short arrays", "NumPy", main_cases),
        Table("Constant and changing scalars", "NumPy", scalar_cases, has_mean=False),
    ]


def create_torch_table(device: str) -> Table:
    # More rates than the calls that one case makes, so that none repeats.
    log_rates = np.random.default_rng(0).uniform(np.log(0.1), np.log(200), 2**18)
    namespace = create_counters() | {
        "torch": torch,
        "functional": torch.nn.functional,
        "isorand": isorand,
        "n": GPU_SIZE,
        "device": torch.device(device),
        "rng": isorand.default_rng(0, xp=torch, device=device, dtype="float32"),
        "generator": torch.Generator(device),
        "rates": itertools.cycle(np.exp(log_rates).tolist()),
        "out": torch.empty(GPU_SIZE, device=device),
        "x": torch.full((GPU_SIZE,), 2.5, device=device),
        "leaf": torch.ones(GPU_SIZE, device=device, requires_grad=True),
        "logits": 3 * torch.randn(GPU_SIZE, device=device),
    }
    statements = [
        ("normals, new tensor", "torch.randn(n, device=device)", "rng.normal(size=n)"),
        ("normals, in place", "out.normal_()", "rng.normal(out=out)"),
        (
            "Poisson, changing rate",
            "torch.poisson(out.fill_(next(rates)))",
            "rng.poisson(next(rates), n)",
        ),
        ("normals, array `loc`", "torch.normal(x, 1.0)", "rng.normal(x)"),
        (
            "normals, array `loc`, `check=False`",
            "torch.normal(x, 1.0)",
            "rng.normal(x, check=False)",
        ),
        (
            "`standard_gamma(array)`, `check=False`",
            "torch._standard_gamma(x)",
            "rng.standard_gamma(x, check=False)",
        ),
        (
            "`fold_in(step).standard_normal`, against `manual_seed(step)` and `randn`",
            "torch.randn(n, generator=generator.manual_seed(next(steps)), device=device)",
            "rng.fold_in(next(steps)).standard_normal(n)",
        ),
        ("`permutation(1000)`", "torch.randperm(1000, device=device)", "rng.permutation(1000)"),
        ("dropout", "functional.dropout(x, 0.1)", "isorand.torch.dropout(x, 0.1)"),
        (
            "dropout, `requires_grad`",
            "functional.dropout(leaf, 0.1)",
            "isorand.torch.dropout(leaf, 0.1)",
        ),
        (
            "`categorical`, constant temperature, `check=False`",
            None,
            "rng.categorical(logits=logits, temperature=0.7, check=False)",
        ),
        (
            "`categorical`, changing temperature, `check=False`",
            None,
            "rng.categorical(logits=logits, temperature=next(temperatures), check=False)",
        ),
    ]
    cases = [
        Case(label, *(statement and Timer(statement, globals=namespace) for statement in pair))
        for label, *pair in statements
    ]
    return Table(f"{GPU_SIZE} float32 elements, with `xp=torch`", "PyTorch", cases)


def create_curand_table(device: str) -> Table:
    xp = import_module("cupy" if device == "cuda" else "numpy")
    out = xp.empty(GPU_SIZE, "float32")

    def create_baseline_timer(kind: str) -> Timer:
        fill = nvidia.Generator(kind, xp=xp).create_fill_function("uniform", out)
        return Timer("fill()", globals={"fill": fill})

    cases = []
    for kind in ("xorwow", "philox4_32_10", "mrg32k3a", "mtgp32", "sobol32"):
        namespace = {"generator": curand.Generator(kind, threads=1), "out": out}
        timer = Timer("generator.uniform(out=out)", globals=namespace)
        cases.append(Case(f"`curand`, {kind}", create_baseline_timer(kind), timer))
    engine = qmc.Sobol(1, rng=0, xp=xp, device=device, dtype="float32")
    timer = Timer("engine.random(out=out)", globals={"engine": engine, "out": out.reshape(-1, 1)})
    cases.append(Case("`qmc.Sobol(1)`, against sobol32", create_baseline_timer("sobol32"), timer))
    return Table(f"{GPU_SIZE} float32 uniforms into `out`", "`curandGenerateUniform`", cases)


def measure_case(case: Case, device: str) -> tuple[float | None, float]:
    """Return seconds per call for the baseline, or None if there is none, and for isorand."""
    timers = {"baseline": case.baseline_timer, "isorand": case.isorand_timer}
    timers = {name: timer for name, timer in timers.items() if timer}
    # The first batch compiles the kernels and warms the caches, and the second gives the estimate.
    estimates = measure_host_times(timers, device, 2, BATCH_SIZE)
    batch_count = int(SECONDS_PER_CASE / (BATCH_SIZE * sum(estimates.values())))
    times = measure_host_times(timers, device, max(batch_count, MIN_BATCH_COUNT), BATCH_SIZE)
    return times.get("baseline"), times["isorand"]


def report_table(table: Table, device: str, pattern: str) -> Iterator[str]:
    cases, ratios = [case for case in table.cases if re.search(pattern, case.label)], []
    if not cases:
        return
    yield f"\n## {table.title}\n"
    yield from format_header("call", table.baseline_name, "isorand", "ratio")
    for case in cases:
        baseline_time, isorand_time = measure_case(case, device)
        baseline_cell = ratio_cell = ""
        if baseline_time is not None:
            ratios.append(baseline_time / isorand_time)
            baseline_cell, ratio_cell = f"{baseline_time * 1e6:.2f}", f"**{ratios[-1]:.2f}**"
        yield format_row(case.label, baseline_cell, f"{isorand_time * 1e6:.2f}", ratio_cell)
    if table.has_mean and ratios:
        mean = statistics.geometric_mean(ratios)
        yield f"\nGeometric mean: **{mean:.2f}**. Lowest ratio: **{min(ratios):.2f}**."


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    if device == "cpu":
        yield from format_title("small_calls", device, ["numpy"])
        tables = create_numpy_tables()
    else:
        curand_version = f"cuRAND {nvidia.get_version()}"
        yield from format_title("small_calls", device, ["torch", "cupy"], curand_version)
        tables = [create_torch_table(device), create_curand_table(device)]
    yield f"Host time per call, in microseconds: the best batch of {BATCH_SIZE} calls, with the"
    yield "two libraries' batches interleaved. A ratio is the baseline's time over isorand's."
    for table in tables:
        yield from report_table(table, device, pattern or "")


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
