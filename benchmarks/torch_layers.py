"""Times the layers of isorand.torch against those of torch.nn.functional.

python benchmarks/torch_layers.py cuda --write docs/benchmarks/torch-layers-h100.md
"""

from collections.abc import Callable, Iterator
from functools import partial
from timeit import Timer

import torch
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_host_times, measure_time
from torch.nn import functional

import isorand.torch

ROW_LENGTH = 1024
LIBRARIES = isorand.torch, functional
LAYERS = {
    "dropout": lambda library, x: library.dropout(x, 0.1),
    "gumbel_softmax": lambda library, x: library.gumbel_softmax(x, 0.5),
    "gumbel_softmax, hard": lambda library, x: library.gumbel_softmax(x, 0.5, hard=True),
}
LAYOUTS = {
    "channels last 32x32": lambda x: x.view(-1, 32, 32, 64).permute(0, 3, 1, 2),
    "channels last 7x7": lambda x: x[: len(x) // 49 * 49].view(-1, 7, 7, 512).permute(0, 3, 1, 2),
    "transposed heads": lambda x: x.view(-1, 128, 16, 64).transpose(1, 2),
}


def run_forward_backward(layer: Callable, library: object, x: torch.Tensor) -> None:
    torch.autograd.grad(layer(library, x), x, x.detach())


def report_large_tensors(device: str, pattern: str | None) -> Iterator[str]:
    log2_size, prefix, unit = (28, "G", 1e9) if device == "cuda" else (22, "M", 1e6)
    yield "\n## Large tensors\n"
    yield f"2^{log2_size} elements in rows of {ROW_LENGTH}, in {prefix} elements/s.\n"
    yield from format_header("layer", "dtype", "isorand", "PyTorch", "ratio")
    shape, dropout = (2**log2_size // ROW_LENGTH, ROW_LENGTH), LAYERS["dropout"]
    for dtype in ("float32", "bfloat16", "float16", "float64"):
        x = torch.randn(shape, device=device, dtype=getattr(torch, dtype))
        cases = {name: (layer, x) for name, layer in LAYERS.items()}
        leaf = x.detach().requires_grad_()
        cases["dropout, with backward"] = partial(run_forward_backward, dropout), leaf
        if dtype in ("float32", "bfloat16"):
            for name, create_view in LAYOUTS.items():
                cases[f"dropout, {name}"] = dropout, create_view(x)
        for name, (layer, tensor) in sorted(cases.items()):
            if pattern is None or pattern in name:
                isorand_rate, torch_rate = (
                    tensor.numel() / unit / measure_time(partial(layer, library, tensor), device)
                    for library in LIBRARIES
                )
                rate_cells = f"{isorand_rate:.0f}", f"{torch_rate:.0f}"
                yield format_row(name, dtype, *rate_cells, f"{isorand_rate / torch_rate:.2f}")


def report_small_tensors(device: str) -> Iterator[str]:
    yield "\n## Small tensors\n"
    yield f"Host time for {ROW_LENGTH} float32 elements, in µs: the best of 150"
    yield "batches of 200 calls.\n"
    yield from format_header("layer", "isorand", "PyTorch")
    x = torch.randn(1, ROW_LENGTH, device=device)
    leaf = x.clone().requires_grad_()
    for name, layer, tensor in [
        ("dropout", LAYERS["dropout"], x),
        ("dropout, requiring grad", LAYERS["dropout"], leaf),
        ("dropout, with backward", partial(run_forward_backward, LAYERS["dropout"]), leaf),
        ("gumbel_softmax", LAYERS["gumbel_softmax"], x),
    ]:
        timers = {library: Timer(partial(layer, library, tensor)) for library in LIBRARIES}
        times = measure_host_times(timers, device).values()
        yield format_row(name, *(f"{time * 1e6:.1f}" for time in times))


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    yield from format_title("torch_layers", device, ["torch"])
    yield from report_large_tensors(device, pattern)
    if pattern is None:
        yield from report_small_tensors(device)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
