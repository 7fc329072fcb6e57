"""Times compiled draws against eager draws, and against compiled PyTorch.

python benchmarks/torch_compile.py cuda --write docs/benchmarks/torch-compile-h100.md
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_time

import isorand

SMALL_LOG2_SIZE = 10
LARGE_LOG2_SIZES = {"cpu": 22, "cuda": 26}


def create_cases(device: str) -> dict[str, tuple[Callable, Callable]]:
    """Return isorand's function and PyTorch's, by name. Each takes a float32 tensor."""
    rng = isorand.default_rng(1, xp=torch, device=device, dtype="float32")
    return {
        "normal": (lambda x: rng.normal(size=x.shape), lambda x: torch.randn_like(x)),
        "x + 0.1 * normal": (
            lambda x: x + 0.1 * rng.normal(size=x.shape),
            lambda x: x + 0.1 * torch.randn_like(x),
        ),
    }


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    yield from format_title("torch_compile", device, ["torch"])
    yield "\nTime for one call, in µs, with float32 elements and Inductor's dynamic shapes.\n"
    columns = "isorand, eager", "isorand, compiled", "PyTorch, eager", "PyTorch, compiled"
    yield from format_header("function", "elements", *columns)
    for name, functions in create_cases(device).items():
        if pattern is not None and pattern not in name:
            continue
        variants = [
            variant
            for function in functions
            for variant in (function, torch.compile(function, fullgraph=True, dynamic=True))
        ]
        for log2_size in (LARGE_LOG2_SIZES[device], SMALL_LOG2_SIZE):  # the first tunes the kernel
            x = torch.ones(2**log2_size, device=device)
            times = (measure_time(partial(variant, x), device) for variant in variants)
            yield format_row(name, f"2^{log2_size}", *(f"{time * 1e6:.1f}" for time in times))


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
