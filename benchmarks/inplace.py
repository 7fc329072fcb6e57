"""Times `rng.normal(x, sigma, out=x)` beside the same draw into a separate array, and PyTorch.

python benchmarks/inplace.py cuda --write docs/benchmarks/inplace-h100.md
"""

import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_time

import isorand

ELEMENT_COUNTS = {"cpu": (2**16, 2**23), "cuda": (2**16, 2**27)}
DTYPES = ("float32", "float64", "bfloat16")
SIGMA = 0.1


def create_calls(device: str, dtype: str, element_count: int) -> dict[str, Callable]:
    x = torch.zeros(element_count, dtype=getattr(torch, dtype), device=device)
    out, rng = torch.zeros_like(x), isorand.default_rng(0, xp=torch, device=device, threads=1)
    add_noise = partial(rng.normal, x, SIGMA)
    return {
        "separate `out`": partial(add_noise, out=out),
        "`out=x`": partial(add_noise, out=x),
        "separate `out`, `check=False`": partial(add_noise, out=out, check=False),
        "`out=x`, `check=False`": partial(add_noise, out=x, check=False),
        "draw and `copy_`": lambda: x.copy_(add_noise(dtype=dtype)),
        "PyTorch's `randn_like` and `add_`": lambda: x.add_(torch.randn_like(x), alpha=SIGMA),
    }


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    yield from format_title("inplace", device, ["torch"])
    yield "Microseconds for `rng.normal(x, sigma)`.\n"
    yield from format_header("dtype", "elements", *create_calls(device, DTYPES[0], 1))
    for dtype in filter(partial(re.search, pattern or ""), DTYPES):
        for element_count in ELEMENT_COUNTS[device]:
            calls = create_calls(device, dtype, element_count).values()
            cells = (f"{1e6 * measure_time(call, device):,.1f}" for call in calls)
            yield format_row(dtype, f"{element_count:,}", *cells)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
