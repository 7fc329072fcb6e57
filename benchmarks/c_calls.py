"""Calls of the exported C library on the CPU, beside C++'s <random>. Requires a C++ compiler."""

import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from elementwise_cases import CASES, Case
from report import format_header, format_row, format_title, run_benchmark

from isorand import __version__
from isorand._core.dtypes import resolve_dtype
from isorand._core.integrations.c_export import build_library
from isorand._core.integrations.c_export.abi import Export, get_dtype_suffix

LARGE_COUNT = 4096
METHOD_DESCRIPTION = """\
Times are the best of 200 batches of about 100 µs. `<random>` has `mt19937_64` and is inlined
with `-O2 -march=native`. It keeps its state and each distribution's set-up between samples,
whereas every isorand call starts from a seed and an offset, and checks its arguments.
"""
# The constructor of each method's counterpart in <random>, by the case's parameters.
STANDARD_DISTRIBUTIONS = {
    "random": "uniform_real_distribution<{real}>()",
    "uniform": "uniform_real_distribution<{real}>({0}, {1})",
    "standard_normal": "normal_distribution<{real}>()",
    "lognormal": "lognormal_distribution<{real}>({0}, {1})",
    "standard_exponential": "exponential_distribution<{real}>()",
    "standard_gamma": "gamma_distribution<{real}>({0})",
    "standard_cauchy": "cauchy_distribution<{real}>()",
    "standard_t": "student_t_distribution<{real}>({0})",
    "chisquare": "chi_squared_distribution<{real}>({0})",
    "f": "fisher_f_distribution<{real}>({0}, {1})",
    "gumbel": "extreme_value_distribution<{real}>({0}, {1})",
    "weibull": "weibull_distribution<{real}>({0})",
    "bernoulli": "bernoulli_distribution({0})",
    "integers": "uniform_int_distribution<long>({0}, {1} - 1)",
    "poisson": "poisson_distribution<long>({0})",
    "binomial": "binomial_distribution<long>({0}, {1})",
    "geometric": "geometric_distribution<long>({0})",
    "negative_binomial": "negative_binomial_distribution<long>({0}, {1})",
}
SETTINGS = "pvals.data(), 1, 0, 1, 0"
# Each label's export, its call, and the call of the standard library.
COMPOUND_CASES = {
    **{
        f"permutation({n})": (
            Export("permutation", "int64"),
            f"permutation_i64, {n}",
            f"time_shuffle({n})",
        )
        for n in (10, 1000, 65536)
    },
    **{
        f"categorical, {n} of {k} weights": (
            Export("categorical", "float64"),
            f"categorical_f64, {n}, 1, {k}, {SETTINGS}",
            f"time_discrete_distribution({n}, {k})",
        )
        for n, k in [(1, 10), (1, 1000), (4096, 1000)]
    },
    **{
        f"multinomial(100), {n} of {k} categories": (
            Export("multinomial", "int64"),
            f"multinomial_i64, {n}, 1, {k}, 100, pvals.data()",
            "",
        )
        for n, k in [(1, 10), (1, 1000), (1000, 10)]
    },
}


def format_statements(case: Case) -> list[str]:
    name = f"{case.method}_{get_dtype_suffix(resolve_dtype(case.dtype))}"
    arguments = "".join(f", {x}" for x in case.parameters)
    real = "double" if case.dtype == "float64" else "float"
    peer = STANDARD_DISTRIBUTIONS.get(case.method, "").format(*case.parameters, real=real)
    calls = [f"TIME_ISORAND({name}, {count}{arguments})" for count in (1, LARGE_COUNT)]
    return [*calls, peer and f"time_distribution(std::{peer})"]


def measure_statements(exports: set[Export], statements: list[str]) -> Iterator[float]:
    """Yield the nanoseconds per call of each statement, or NaN for an empty one."""
    files = build_library(sorted(exports), ("cpu",), [], "cc", __version__, lambda: None)
    files["cases.inc"] = ";\n".join([*statements, ""]).encode()
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        source = Path(__file__).resolve().with_suffix(".cpp")
        flags = ["-O2", "-march=native", "-I.", "-L.", "-lisorand", f"-Wl,-rpath,{directory}"]
        subprocess.run(["c++", source, *flags, "-o", "program"], cwd=directory, check=True)
        times = iter(subprocess.check_output([Path(directory, "program")]).split())
    return (float(next(times)) if statement else math.nan for statement in statements)


def format_time(time: float, decimal_count: int) -> str:
    return "" if math.isnan(time) else f"{time:.{decimal_count}f}"


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    if device != "cpu":
        raise SystemExit("plans.py times the CUDA entry points")
    cases = [x for x in CASES if not x.has_array_parameters and re.search(pattern or "", str(x))]
    compound_cases = {k: x for k, x in COMPOUND_CASES.items() if re.search(pattern or "", k)}
    exports = {Export(case.method, case.dtype) for case in cases}
    statements = [statement for case in cases for statement in format_statements(case)]
    for export, call, peer in compound_cases.values():
        exports.add(export)
        statements += f"TIME_ISORAND({call})", peer
    times = measure_statements(exports, statements)
    compiler = subprocess.check_output(["c++", "--version"], text=True).splitlines()[0]
    yield from format_title("c_calls", device, [], compiler)
    yield METHOD_DESCRIPTION
    yield from format_header("ns per sample", "n = 1", f"n = {LARGE_COUNT}", "`<random>`")
    for case in cases:
        single, large, peer = islice(times, 3)
        yield format_row(case, f"{single:.0f}", f"{large / LARGE_COUNT:.1f}", format_time(peer, 1))
    yield "\nThe peers are `std::shuffle` and a new `std::discrete_distribution` for each call.\n"
    yield from format_header("µs per call", "isorand", "C++")
    for label in compound_cases:
        yield format_row(label, *(format_time(time / 1000, 2) for time in islice(times, 2)))


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
