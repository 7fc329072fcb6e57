"""Times the same fills with `engine="philox"` and with `engine="ars"`.

python benchmarks/engines.py cpu --write docs/benchmarks/engines-avx2.md
"""

import re
import statistics
import timeit
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from elementwise_cases import COMMON_CASES, Case
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_host_times, measure_time

import isorand

ENGINES = ("philox", "ars")
ELEMENT_COUNTS = {"cpu": 2**16, "cuda": 2**27}


def measure_rates(device: str, case: Case) -> list[float]:
    """Return each engine's rate, in M samples/s."""
    element_count = ELEMENT_COUNTS[device]
    out = torch.empty(element_count, dtype=getattr(torch, case.dtype), device=device)
    out = np.asarray(out) if device == "cpu" else out
    generators = (isorand.default_rng(0, threads=1, engine=engine) for engine in ENGINES)
    calls = [partial(getattr(rng, case.method), *case.parameters, out=out) for rng in generators]
    if device == "cuda":
        times = [measure_time(call, device) for call in calls]
    else:
        timers = dict(enumerate(map(timeit.Timer, calls)))
        times = list(measure_host_times(timers, device, batch_count=200, batch_size=2).values())
    return [element_count / seconds / 1e6 for seconds in times]


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    yield from format_title("engines", device, ["numpy"])
    yield f"M samples/s into an array of {ELEMENT_COUNTS[device]:,} elements.\n"
    yield from format_header("draw", "Philox", "ARS", "ratio")
    ratios = []
    for case in COMMON_CASES:
        if re.search(pattern or "", str(case)):
            philox_rate, ars_rate = measure_rates(device, case)
            ratios.append(ars_rate / philox_rate)
            cells = f"{philox_rate:,.0f}", f"{ars_rate:,.0f}", f"{ratios[-1]:.2f}"
            yield format_row(f"`{case}`", *cells)
    yield f"\nGeometric mean of {len(ratios)} ratios: {statistics.geometric_mean(ratios):.2f}."


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
