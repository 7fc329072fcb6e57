"""Times a draw and its backward pass against `rsample` of torch.distributions.

python benchmarks/gradients.py cuda --write docs/benchmarks/gradients-h100.md
"""

from collections.abc import Callable, Iterator
from functools import partial
from timeit import Timer

import torch
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_host_times, measure_time
from torch import distributions

import isorand

# A method, its PyTorch class, the length of the last axis, the range of the log-uniform parameters,
# and a dtype. PyTorch's Gamma takes a rate where isorand takes a scale, which costs the same.
CASES = [
    ("gamma", distributions.Gamma, 1024, (1, 10), "float32"),
    ("gamma", distributions.Gamma, 1024, (0.1, 100), "float32"),
    ("beta", distributions.Beta, 1024, (1, 10), "float32"),
    ("beta", distributions.Beta, 1024, (0.1, 100), "float32"),
    ("dirichlet", distributions.Dirichlet, 10, (1, 10), "float32"),
    ("dirichlet", distributions.Dirichlet, 10, (0.1, 100), "float32"),
    ("dirichlet", distributions.Dirichlet, 1024, (0.1, 100), "float32"),
    ("gamma", distributions.Gamma, 1024, (1, 10), "float64"),
    ("normal", distributions.Normal, 1024, (1, 10), "float32"),
]


def run_forward_backward(draw: Callable, parameters: list, grad_output: torch.Tensor) -> None:
    torch.autograd.grad(draw(*parameters), parameters, grad_output)


def create_calls(case: tuple, device: str, element_count: int) -> list[Callable[[], None]]:
    """Return isorand's call and PyTorch's. Neither checks parameters, which would synchronize."""
    method, torch_class, row_length, bounds, dtype = case
    rng = isorand.default_rng(0, xp=torch, device=device, dtype=dtype, threads=1)
    shape, log_bounds = (element_count // row_length, row_length), torch.tensor(bounds).log()
    parameters = [
        rng.uniform(*log_bounds.tolist(), shape).exp_().requires_grad_()
        for _ in range(1 if method == "dirichlet" else 2)
    ]
    draws = (
        partial(getattr(rng, method), check=False),
        lambda *x: torch_class(*x, validate_args=False).rsample(),
    )
    grad_output = rng.standard_normal(shape)
    return [partial(run_forward_backward, draw, parameters, grad_output) for draw in draws]


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    yield from format_title("gradients", device, ["torch"])
    log2_size, prefix, unit = (27, "G", 1e9) if device == "cuda" else (19, "M", 1e6)
    yield f"\nForward plus backward, with every parameter's gradient. Rates are for 2^{log2_size}"
    yield f"elements, in {prefix} elements/s. Host times are for 1024 elements, in µs.\n"
    yield from format_header(
        *("method", "row length", "parameters", "dtype", "isorand", "PyTorch", "ratio"),
        *("isorand, host", "PyTorch, host"),
    )
    for case in CASES:
        method, _, row_length, (low, high), dtype = case
        if pattern is not None and pattern not in method:
            continue
        rates = [
            2**log2_size / unit / measure_time(x, device)
            for x in create_calls(case, device, 2**log2_size)
        ]
        timers = dict(enumerate(map(Timer, create_calls(case, device, 1024))))
        host_times = measure_host_times(timers, device, batch_count=10, batch_size=20).values()
        yield format_row(
            *(method, row_length, f"{low} to {high}", dtype),
            *(f"{rate:.1f}" for rate in rates),
            f"{rates[0] / rates[1]:.2f}",
            *(f"{time * 1e6:.0f}" for time in host_times),
        )


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
