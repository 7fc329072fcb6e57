"""Times large elementwise fills against the baseline libraries.

python benchmarks/run.py cpu --write docs/benchmarks/avx2.md
python benchmarks/run.py cuda --only gamma
"""

import os
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "MKL_NUM_THREADS": "1"}

import onemkl
import torch
from baselines import BASELINES, Baseline, Calls, create_isorand_calls, create_onemkl_calls
from elementwise_cases import CASES, COMMON_CASES, Case
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_baseline_time, measure_thread_times, measure_time

import isorand

SIZES = {"cpu": (2**23, 2**20), "cuda": (2**28, 2**26)}  # indexed by Case.is_expensive
CACHED_SIZE = 2**16
# glibc maps new pages for each allocation above 32 MiB, and may reuse those of smaller ones.
ALLOCATED_SIZE = 5 * 10**6
ROUND_COUNT, CACHED_ROUND_COUNT = 8, 150


def find_installed_baselines(device: str) -> dict[str, Baseline]:
    return {
        name: baseline
        for name, baseline in BASELINES[device].items()
        if baseline.module_name is None or find_spec(baseline.module_name)
    }


def measure_best_rate(
    calls: Calls, size: int, device: str, timer: Callable = measure_time
) -> float:
    """Return the highest rate of `calls`, in G samples/s on a GPU and M samples/s on a CPU."""
    unit = 1e9 if device == "cuda" else 1e6
    return max((size / timer(call, device) / unit for call in calls), default=0)


def measure_cpu_rates(groups: dict[str, Calls], size: int) -> dict[str, float]:
    """Return each group's highest rate on one thread in M samples/s, or 0 if it has no call."""
    times = measure_thread_times(groups, CACHED_ROUND_COUNT if size == CACHED_SIZE else ROUND_COUNT)
    return {name: size / seconds / 1e6 for name, seconds in times.items()}


def create_engine_groups(case: Case, size: int) -> dict[str, Calls]:
    return {
        "isorand": create_isorand_calls(case, size, "cpu"),
        "ARS": create_isorand_calls(case, size, "cpu", engine="ars"),
    }


def format_rate(rate: float) -> str:
    return f"{rate:.{0 if rate >= 10 else 1}f}" if rate else ""


def measure_large_fill(
    device: str, case: Case, baselines: dict[str, Baseline]
) -> tuple[dict[str, float], list[str]]:
    """Return the rates of the baselines and of isorand, and the cells of the last columns."""
    size = SIZES[device][case.is_expensive]
    groups = {name: baseline.create_calls(case, size) for name, baseline in baselines.items()}
    if device == "cpu":
        rates = measure_cpu_rates(groups | create_engine_groups(case, size), size)
        threaded_rate = measure_best_rate(create_isorand_calls(case, size, device, 2), size, device)
        return rates, [format_rate(rates.pop("ARS")), format_rate(threaded_rate)]
    rates = {
        name: measure_best_rate(calls, size, device, partial(measure_baseline_time, name))
        for name, calls in groups.items()
    }
    rates["isorand"] = measure_best_rate(create_isorand_calls(case, size, device), size, device)
    out = torch.empty(size, dtype=getattr(torch, case.dtype), device=device)
    fill_rate = measure_best_rate(iter([partial(out.fill_, 1)]), size, device)
    return rates, [f"{rates['isorand'] / fill_rate:.0%}"]


def report_large_fills(device: str, cases: list[Case]) -> Iterator[str]:
    baselines, ratios = find_installed_baselines(device), []
    extra_headings = ["of a constant fill"] if device == "cuda" else ["with ARS", "two threads"]
    yield f"\n## Large fills, {'G' if device == 'cuda' else 'M'} samples/s\n"
    yield from format_header("call", *baselines, "isorand", "ratio", *extra_headings)
    for case in cases:
        rates, extra_cells = measure_large_fill(device, case, baselines)
        best_rate = max(rates[name] for name, x in baselines.items() if not x.is_approximate)
        ratio = rates["isorand"] / best_rate if best_rate else 0
        if ratio:
            ratios.append((case.has_array_parameters, ratio))
        ratio_cell = f"**{ratio:.2f}**" if ratio else ""
        rate_cells = map(format_rate, rates.values())
        yield format_row(f"`{case}`", *rate_cells, ratio_cell, *extra_cells)
    groups = {"all rows": (False, True), "scalar parameters": (False,), "array parameters": (True,)}
    for name, included in groups.items():
        if selected := [ratio for has_arrays, ratio in ratios if has_arrays in included]:
            yield f"\nGeometric mean, {name}: **{statistics.geometric_mean(selected):.2f}**."


def report_comparison(
    title: str,
    cases: list[Case],
    measure_rates: Callable[[Case], dict[str, float]],
    ratio_columns: dict[str, tuple[str, list[str]]],
) -> Iterator[str]:
    """Yield a table of rates, and of ratios with their geometric means.

    `ratio_columns` maps a heading to the name of a rate, and those of the rates whose maximum
    divides it.
    """
    ratio_rows = []
    for case in cases:
        rates = measure_rates(case)
        if not ratio_rows:
            yield f"\n## {title}, M samples/s\n"
            yield from format_header("call", *rates, *ratio_columns)
        ratios = [rates[x] / max(map(rates.get, others)) for x, others in ratio_columns.values()]
        ratio_rows.append(ratios)
        ratio_cells = (f"{ratio:.2f}" for ratio in ratios)
        yield format_row(f"`{case}`", *map(format_rate, rates.values()), *ratio_cells)
    if ratio_rows:
        means = (statistics.geometric_mean(column) for column in zip(*ratio_rows, strict=True))
        yield format_row("geometric mean", *[""] * len(rates), *(f"**{x:.2f}**" for x in means))


def report_onemkl_fills(cases: list[Case], size: int, location: str) -> Iterator[str]:
    def measure_rates(case: Case) -> dict[str, float]:
        other_engines = [engine for engine in onemkl.ENGINES if engine != "Philox"]
        groups = {
            "oneMKL Philox": create_onemkl_calls(case, size, ["Philox"]),
            "oneMKL best": create_onemkl_calls(case, size, other_engines),
        }
        rates = measure_cpu_rates(groups | create_engine_groups(case, size), size)
        return rates | {"oneMKL best": max(rates[name] for name in groups)}

    ratio_columns = {
        "over Philox": ("isorand", ["oneMKL Philox"]),
        "over best": ("isorand", ["oneMKL best"]),
        "ARS over best": ("ARS", ["oneMKL best"]),
    }
    title = f"Against oneMKL, {size:,} elements ({location})"
    yield from report_comparison(title, cases, measure_rates, ratio_columns)


def report_allocating_calls(cases: list[Case]) -> Iterator[str]:
    """Time the call that most programs make, which returns a new float64 array."""
    baselines = find_installed_baselines("cpu")
    del baselines["torch"]  # it returns tensors

    def measure_rates(case: Case) -> dict[str, float]:
        groups = {}
        for name, baseline in baselines.items():
            # NumPy's methods of these names have no `out`, and mkl_random always allocates.
            options = {"allocates": True} if name in ("randompack", "oneMKL") else {}
            groups[name] = baseline.create_calls(case, ALLOCATED_SIZE, **options)
        for name, engine in (("isorand", "philox"), ("ARS", "ars")):
            method = getattr(isorand.default_rng(0, threads=1, engine=engine), case.method)
            groups[name] = iter([partial(method, *case.parameters, size=ALLOCATED_SIZE)])
        return measure_cpu_rates(groups, ALLOCATED_SIZE)

    ratio_columns = {
        "over NumPy": ("isorand", ["numpy"]),
        "over best": ("isorand", [*baselines]),
        "ARS over best": ("ARS", [*baselines]),
    }
    title = f"Calls that allocate {ALLOCATED_SIZE:,} elements"
    float64_cases = [case for case in cases if case.dtype == "float64"]
    yield from report_comparison(title, float64_cases, measure_rates, ratio_columns)


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    def select_cases(cases: list[Case]) -> list[Case]:
        return [case for case in cases if re.search(pattern or "", str(case))]

    baselines = find_installed_baselines(device)
    module_names = dict.fromkeys(x.module_name for x in baselines.values() if x.module_name)
    versions = [f"oneMKL {onemkl.find_version()}"] if "oneMKL" in baselines else []
    yield from format_title("run", device, module_names, *versions)
    yield from report_large_fills(device, select_cases(CASES))
    if "oneMKL" in baselines:
        yield from report_onemkl_fills(select_cases(COMMON_CASES), CACHED_SIZE, "in the cache")
        yield from report_onemkl_fills(select_cases(COMMON_CASES), SIZES["cpu"][0], "in memory")
    if device == "cpu":
        yield from report_allocating_calls(select_cases(COMMON_CASES))


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
