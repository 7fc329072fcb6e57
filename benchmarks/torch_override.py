"""Times PyTorch's operators with and without `isorand.torch.override_random_ops`.

python benchmarks/torch_override.py cuda --write docs/benchmarks/torch-override-h100.md
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from timeit import Timer
from typing import Any

import torch
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_host_times, measure_time, synchronize_device
from torch import nn
from torch.nn import functional

import isorand
from isorand.torch import override_random_ops

WARM_UP_SECONDS = 3
CONTEXTS = nullcontext, override_random_ops, partial(override_random_ops, fused_dropout=True)
# Each has the isorand method with the same work, if there is one. `x` is in (0, 1).
DRAWS = {
    "uniform_": (lambda x: x.uniform_(), lambda rng, x: rng.uniform(out=x)),
    "randn_like": (torch.randn_like, lambda rng, x: rng.normal(size=x.shape)),
    "randint": (
        lambda x: torch.randint(1000, x.shape, device=x.device),
        lambda rng, x: rng.integers(1000, size=x.shape),
    ),
    "dropout": (lambda x: functional.dropout(x, 0.1), lambda _, x: isorand.torch.dropout(x, 0.1)),
    "bernoulli": (torch.bernoulli, lambda rng, x: rng.bernoulli(x, dtype="float32")),
    "_standard_gamma": (torch._standard_gamma, lambda rng, x: rng.standard_gamma(x, check=False)),
    "multinomial": (lambda x: torch.multinomial(x, 1), lambda rng, x: rng.categorical(x)),
}
OTHER_OPERATORS = {
    "add": lambda x: x + x,
    "dropout, in evaluation": lambda x: functional.dropout(x, 0.1, False),
    "attention without dropout": lambda x: functional.scaled_dot_product_attention(x, x, x),
}


def measure_in_contexts(measure: Callable[[], float], context_count: int = 2) -> list[float]:
    """Return the minimum of two interleaved measurements for each context."""
    times: list[list[float]] = [[] for _ in range(context_count)]
    for _ in range(2):
        for create_context, context_times in zip(CONTEXTS, times, strict=False):
            torch.manual_seed(0)
            with create_context():
                context_times.append(measure())
    return [min(context_times) for context_times in times]


def measure_host_time(call: Callable[[], Any], device: str) -> float:
    return measure_host_times({"call": Timer(call)}, device, 10, 100)["call"]


def report_small_calls(device: str) -> Iterator[str]:
    yield "\n## Small calls\n\nHost time for 256 float32 elements, in µs.\n"
    yield from format_header("operator", "PyTorch", "override")
    x = torch.rand(1, 256, device=device)
    calls = {name: partial(draw_samples, x) for name, (draw_samples, _) in DRAWS.items()}
    calls |= {name: partial(call, x.view(1, 1, 4, 64)) for name, call in OTHER_OPERATORS.items()}
    for name, call in calls.items():
        times = measure_in_contexts(partial(measure_host_time, call, device))
        yield format_row(name, *(f"{time * 1e6:.1f}" for time in times))


def report_large_draws(device: str) -> Iterator[str]:
    log2_size, prefix, unit = (27, "G", 1e9) if device == "cuda" else (21, "M", 1e6)
    yield f"\n## Large draws\n\n2^{log2_size} float32 elements, in {prefix} elements/s.\n"
    yield from format_header("operator", "PyTorch", "override", "isorand's method")
    rng = isorand.default_rng(0, xp=torch, device=device, dtype="float32", threads=1)
    x = rng.random((2**log2_size // 4096, 4096))
    for name, (draw_samples, call_method) in DRAWS.items():
        times = measure_in_contexts(partial(measure_time, partial(draw_samples, x), device))
        times.append(measure_time(partial(call_method, rng, x), device))
        yield format_row(name, *(f"{x.numel() / unit / time:.0f}" for time in times))


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_dropout = 0.0
        self.attention_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attention_input(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            *heads, dropout_p=self.attention_dropout, is_causal=True
        )
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def format_step_row(name: str, run_step: Callable[[], Any], device: str) -> str:
    peak_sizes = []

    def measure_step() -> float:
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        time = measure_time(run_step, device)
        peak_sizes.append(torch.cuda.max_memory_allocated() if device == "cuda" else None)
        return time

    # An idle GPU starts at a clock rate that it may not sustain, which favors the first context.
    deadline = perf_counter() + WARM_UP_SECONDS
    while perf_counter() < deadline:
        run_step()
        synchronize_device(device)
    times = measure_in_contexts(measure_step, len(CONTEXTS))
    sizes = [f" ({size / 2**30:.1f} GiB)" if size else "" for size in peak_sizes[-len(times) :]]
    return format_row(name, *(f"{x * 1e3:.1f}{size}" for x, size in zip(times, sizes, strict=True)))


def report_training_steps(device: str) -> Iterator[str]:
    is_cuda = device == "cuda"
    layer_count, width, vocabulary_size, batch_shape = (
        (12, 768, 50304, (16, 1024)) if is_cuda else (2, 128, 1024, (4, 128))
    )
    yield f"\n## Training steps\n\nIn ms. GPT-2's architecture with {layer_count} layers of width"
    yield f"{width}, {batch_shape[0]} sequences of {batch_shape[1]} tokens, dropout 0.1, AdamW and"
    yield f"{'bfloat16 autocast' if is_cuda else 'float32'}. The LSTM has 3 layers of that width,"
    yield "and takes 128 tokens of each sequence, forward and backward.\n"
    yield from format_header("model", "PyTorch", "override", "with `fused_dropout`")
    with torch.device(device):
        blocks = [TransformerBlock(width) for _ in range(layer_count)]
        output_layers = nn.LayerNorm(width), nn.Linear(width, vocabulary_size)
        model = nn.Sequential(
            nn.Embedding(vocabulary_size, width), nn.Dropout(0.1), *blocks, *output_layers
        )
        tokens = torch.randint(vocabulary_size, batch_shape)
        lstm_input = torch.randn(128, batch_shape[0], width)
    lstm = nn.LSTM(width, width, 3, dropout=0.1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def run_training_step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=is_cuda):
            loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    yield format_step_row("GPT-2 without attention dropout", run_training_step, device)
    for block in blocks:
        block.attention_dropout = 0.1
    yield format_step_row("GPT-2 with attention dropout", run_training_step, device)
    yield format_step_row("LSTM", lambda: lstm(lstm_input)[0].sum().backward(), device)


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    yield from format_title("torch_override", device, ["torch"])
    for report_section in (report_small_calls, report_large_draws, report_training_steps):
        if pattern is None or pattern in report_section.__name__:
            yield from report_section(device)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
