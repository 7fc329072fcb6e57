"""Times loops that Numba compiles, with an isorand generator and with NumPy's (PCG64).

python benchmarks/numba_draws.py cpu --write docs/benchmarks/numba-draws-avx2.md
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_thread_times

import isorand

ITERATION_COUNT = 2**15
ROUND_COUNT = 40
# Each is the body of a loop over `i`. The array `x` holds numbers from 1 to 2.
EXPRESSIONS = [
    "rng.random()",
    "rng.standard_normal()",
    "rng.standard_normal(dtype=np.float32)",
    "rng.normal(1.0, 2.0)",
    "rng.exponential(2.0)",
    "rng.integers(0, 1000)",
    "rng.gamma(2.5)",
    "rng.gamma(0.5)",
    "rng.beta(2.0, 3.0)",
    "rng.poisson(4.0)",
    "rng.poisson(100.0)",
    "rng.binomial(40, 0.3)",
    "rng.normal(x[i], 2.0)",
    "rng.gamma(2 * x[i])",
    "rng.poisson(0.01 * x[i])",
    "rng.poisson(0.2 * x[i])",
    "rng.poisson(3 * x[i])",
    "rng.poisson(70 * x[i])",
    "rng.standard_normal() + rng.random()",
    "rng.standard_normal() + rng.random() + rng.gamma(2.5)",
    "rng.standard_normal(3).sum()",
    "rng.standard_normal(1024)[0] if i % 1024 == 0 else 0.0",
]
CHILD_EXPRESSION = "rng.fold_in(i).standard_normal()"
LOOP_SOURCE = """
def run_loop(rng, x, out):
    for i in range(len(out)):
        out[i] = {expression}
"""


def measure_times(expression: str, generators: dict[str, Any]) -> list[float]:
    """Return the nanoseconds of one iteration with each generator."""
    namespace: dict[str, Any] = {"np": np}
    exec(LOOP_SOURCE.format(expression=expression), namespace)
    run_loop = numba.njit(namespace["run_loop"])
    arrays = isorand.default_rng(0).uniform(1, 2, ITERATION_COUNT), np.empty(ITERATION_COUNT)
    groups = {name: [partial(run_loop, rng, *arrays)] for name, rng in generators.items()}
    times = measure_thread_times(groups, ROUND_COUNT)
    return [1e9 * seconds / ITERATION_COUNT for seconds in times.values()]


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    if device != "cpu":
        raise SystemExit("this benchmark runs on the CPU only")
    generators = {engine: isorand.default_rng(0, engine=engine) for engine in ("philox", "ars")}
    yield from format_title("numba_draws", device, ["numpy", "numba"])
    yield f"Nanoseconds for each of {ITERATION_COUNT:,} iterations of `out[i] = expression`,"
    yield f"the best of {ROUND_COUNT} interleaved runs. `x[i]` is uniform from 1 to 2.\n"
    yield from format_header("expression", "NumPy", "Philox", "speed-up", "ARS", "speed-up")
    for expression in filter(partial(re.search, pattern or ""), EXPRESSIONS):
        baseline, *times = measure_times(expression, {"": np.random.default_rng(0)} | generators)
        cells = [cell for time in times for cell in (f"{time:.1f}", f"{baseline / time:.2f}")]
        yield format_row(f"`{expression}`", f"{baseline:.1f}", *cells)
    if re.search(pattern or "", CHILD_EXPRESSION):
        philox_time, ars_time = measure_times(CHILD_EXPRESSION, generators)
        yield format_row(
            f"`{CHILD_EXPRESSION}`", "", f"{philox_time:.1f}", "", f"{ars_time:.1f}", ""
        )


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
