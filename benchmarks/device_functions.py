"""Times Monte Carlo kernels that use isorand_device.cuh, beside cuRAND's device API."""

import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda_modules import BLOCK_SIZE, build_cuda_module, list_block_counts
from report import format_header, format_row, format_title, run_benchmark
from timing import estimate_time

import isorand
from isorand._core.dtypes import FLOAT32, FLOAT64, UINT32
from isorand._core.integrations.device_code.header import DEVICE_HEADER_NAME, format_device_header

SAMPLE_COUNT = 2**27
ENTRIES = [
    ("random", FLOAT32),
    ("standard_normal", FLOAT32),
    ("standard_normal", FLOAT64),
    ("standard_gamma", FLOAT32),
    ("poisson", UINT32),
]
CALL_PRICE = 0.09096  # E[max(exp(0.2 Z) - 1, 0)]


class Case(NamedTuple):
    label: str
    kernel_name: str  # in device_functions.cu, without its prefix
    expected_mean: float
    parameter: float = 0


CASES = [
    Case("uniform, float32", "uniform", 1 / 3),
    Case("normal, float32", "normal", 1),
    Case("European call, float32", "call", CALL_PRICE),
    Case("European call, float64", "call_float64", CALL_PRICE),
    Case("gamma(2.5), float32", "gamma", 2.5, 2.5),
    *(Case(f"Poisson({lam:g})", "poisson", lam, lam) for lam in (0.5, 4, 12, 30, 200, 10_000)),
    *(
        Case(f"Poisson, rates near {lam}, {form}", kernel_name, lam, lam)
        for form, kernel_name in (("four-wide", "poisson_lanes"), ("single", "poisson_varying"))
        for lam in (4, 200)
    ),
]


def time_kernel(module: Any, name: str, case: Case) -> float:
    """Return the seconds of the best grid size. Raise if the kernel's mean is off by 2%."""
    import cupy

    total, kernel = cupy.zeros(1), module.get_function(name)
    arguments = total, np.uint64(1), np.uint32(SAMPLE_COUNT // 4), np.float64(case.parameter)
    launches = [partial(kernel, (x,), (BLOCK_SIZE,), arguments) for x in list_block_counts()]
    launches[0]()
    np.testing.assert_allclose(total.item() / SAMPLE_COUNT, case.expected_mean, 0.02, err_msg=name)
    return min(estimate_time(launch, "cuda") for launch in launches)


def measure_case(module: Any, case: Case) -> tuple[float, float]:
    """Return the times of isorand and of cuRAND's fastest function."""
    suffixes = ["", "_vector"] if case.kernel_name == "poisson" else [""]
    return time_kernel(module, f"isorand_{case.kernel_name}", case), min(
        time_kernel(module, f"baseline_{case.kernel_name}{x}", case) for x in suffixes
    )


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    import cupy

    if device != "cuda":
        raise SystemExit(f"this benchmark needs device 'cuda'; got {device!r}")
    architecture = f"sm_{cupy.cuda.Device().compute_capability}"
    yield from format_title("device_functions", device, ["cupy"])
    yield f"\nMicroseconds for {SAMPLE_COUNT:,} samples that a kernel adds up. The baseline is"
    yield "cuRAND's Philox state; for gamma, which it lacks, with Marsaglia and Tsang's method.\n"
    yield from format_header(
        "kernel", "isorand", "cuRAND", "ratio", "isorand, fast math", "cuRAND, fast math", "ratio"
    )
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as executor:
        header = format_device_header(ENTRIES, "philox", isorand.__version__)
        Path(name, DEVICE_HEADER_NAME).write_text(header, encoding="utf-8")

        def build_module(is_fast_math: bool) -> Path:
            path = Path(name, f"module{is_fast_math:d}.cubin")
            return build_cuda_module("device_functions.cu", path, architecture, is_fast_math)

        modules = [cupy.RawModule(path=str(x)) for x in executor.map(build_module, [False, True])]
        for case in CASES:
            if re.search(pattern or "", case.label):
                cells = []
                for own_time, baseline_time in (measure_case(x, case) for x in modules):
                    cells += [f"{own_time * 1e6:.0f}", f"{baseline_time * 1e6:.0f}"]
                    cells.append(f"{baseline_time / own_time:.2f}")
                yield format_row(case.label, *cells)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
