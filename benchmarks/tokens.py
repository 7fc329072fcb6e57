"""Times token sampling and draft verification against FlashInfer on a GPU, and PyTorch on a CPU.

python benchmarks/tokens.py cuda --write docs/benchmarks/tokens-h100.md
"""

import re
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_time
from token_baselines import Call, FlashInferBaseline, TorchBaseline

import isorand

VOCABULARY_SIZE, TEMPERATURE, DRAFT_LENGTH = 151_936, 0.7, 4
ROW_COUNTS = {"cuda": (1, 16, 64, 512), "cpu": (1, 16)}
FILTERS: dict[str, dict[str, Any]] = {
    "no filter": {},
    "top-p 0.9": {"top_p": 0.9},
    "min-p 0.05": {"min_p": 0.05},
    "top-k 50 and top-p 0.9": {"top_k": 50, "top_p": 0.9},
}
# The scale of the noise that separates the draft model's logits from the target model's.
DRAFT_NOISE_SCALES = {"close draft": 0.3, "poor draft": 2.0}
ROW_LENGTHS = 2, 10, 33, 1000, 50_257, 10**6
# The number of rows, and of draws from each.
DRAW_SHAPES = (1, 1000), (1, 10**6), (100, 1000), (10**5, 10)
MAX_WEIGHT_COUNT = 10**7
CALLS_PER_GRAPH, REPLAY_COUNT = 10, 7
MODEL_NAME, MODEL_ROW_COUNT = "distilbert/distilgpt2", 32
MODEL_TEXT = (
    "The harbor was quiet when the first boats came back. Nobody on the pier had expected them "
    "before noon, and the owner of the fish market, who was still asleep, had to be fetched."
)


def compute_model_logits() -> np.ndarray:
    """Return the model's next-token logits after each of the first tokens of `MODEL_TEXT`."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(MODEL_NAME)(MODEL_TEXT, return_tensors="pt")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(MODEL_NAME)(**inputs).logits
    return logits[0, -MODEL_ROW_COUNT:].numpy()


def load_model_logits(path: Path | None) -> np.ndarray:
    """Rows are padded to a multiple of 64, as servers do. FlashInfer is slower on an odd length."""
    if path and not path.exists():
        np.save(path, compute_model_logits())
    logits = np.load(path) if path else compute_model_logits()
    return np.pad(logits, [(0, 0), (0, -logits.shape[1] % 64)], constant_values=-1e4)


def measure_replay_time(call: Call) -> float:
    """Return the median time of one call in a CUDA graph of `CALLS_PER_GRAPH`."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS_PER_GRAPH):
            tokens = call()
    tokens.fill_(-2)
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    # A launch that escaped the capture would be timed as free.
    assert (tokens.reshape(len(tokens), -1)[:, 0] >= 0).all(), "the graph wrote no valid token"
    times = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return statistics.median(times) / 1e3 / CALLS_PER_GRAPH


class TokenBenchmark:
    def __init__(self, device: str, baseline: FlashInferBaseline | TorchBaseline) -> None:
        self.device, self.baseline, self.row_counts = device, baseline, ROW_COUNTS[device]
        self.ratios: list[float] = []

    def create_rng(self) -> isorand.Generator:
        return isorand.default_rng(0, xp=torch, device=self.device, threads=1)

    def create_normals(self, seed: int, *shape: int) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(*shape, VOCABULARY_SIZE, device=self.device, generator=generator)

    def _measure_time(self, call: Call) -> float:
        return measure_replay_time(call) if self.device == "cuda" else measure_time(call, "cpu")

    def _measure_cell(self, call: Call, baseline_calls: list[Call]) -> str:
        for baseline_call in baseline_calls:
            baseline_call()  # load its kernels before a capture
        time, baseline_time = self._measure_time(call), min(map(self._measure_time, baseline_calls))
        self.ratios.append(baseline_time / time)
        digits = int(self.device == "cuda")
        times = f"{time * 1e6:.{digits}f} / {baseline_time * 1e6:.{digits}f}"
        return f"{times} (**{self.ratios[-1]:.2f}**)"

    def _measure_sampling_cell(
        self, logits: torch.Tensor, filters: dict[str, Any], has_row_streams: bool
    ) -> str:
        rng, seeds = self.create_rng(), torch.arange(len(logits), device=self.device)
        streams = (seeds, 4 * seeds) if has_row_streams else None

        def sample_tokens() -> torch.Tensor:
            return (rng.fold_in(*streams) if streams else rng).categorical(
                logits=logits, temperature=TEMPERATURE, **filters, check=False
            )

        baseline_calls = self.baseline.create_sampling_calls(logits, TEMPERATURE, filters, streams)
        return self._measure_cell(sample_tokens, baseline_calls)

    def format_sampling_table(
        self, logits: torch.Tensor, has_row_streams: bool = False
    ) -> Iterator[str]:
        """`logits` is repeated if it has too few rows."""
        yield from format_header("rows", *FILTERS)
        for row_count in self.row_counts:
            rows = logits[torch.arange(row_count, device=self.device) % len(logits)]
            measure_cell = partial(self._measure_sampling_cell, rows)
            yield format_row(
                row_count, *(measure_cell(x, has_row_streams) for x in FILTERS.values())
            )

    def _measure_verification_cell(self, row_count: int, noise_scale: float) -> str:
        rng, logits = self.create_rng(), 3 * self.create_normals(0, row_count, DRAFT_LENGTH + 1)
        noise = noise_scale * self.create_normals(1, row_count, DRAFT_LENGTH)
        target, draft = logits.softmax(2), (logits[:, :-1] + noise).softmax(2)
        torch.manual_seed(0)
        draft_tokens = torch.multinomial(draft.flatten(0, 1), 1).view(row_count, DRAFT_LENGTH)
        return self._measure_cell(
            lambda: rng.verify_draft_tokens(draft_tokens, draft, target, check=False)[0],
            [self.baseline.create_verification_call(draft_tokens, draft, target)],
        )

    def format_verification_table(self) -> Iterator[str]:
        yield from format_header("rows", *DRAFT_NOISE_SCALES)
        for row_count in self.row_counts:
            measure_cell = partial(self._measure_verification_cell, row_count)
            yield format_row(row_count, *map(measure_cell, DRAFT_NOISE_SCALES.values()))

    def _measure_many_draws_cell(self, row_count: int, draw_count: int, length: int) -> str:
        if row_count * length > MAX_WEIGHT_COUNT:
            return ""
        rng, numpy_rng = self.create_rng(), np.random.default_rng(0)
        weights = numpy_rng.random((row_count, length)) ** 4
        weights /= weights.sum(axis=1, keepdims=True)
        tensor = torch.tensor(weights, dtype=torch.float32)
        baseline_calls = [partial(torch.multinomial, tensor, draw_count, replacement=True)]
        if row_count == 1:
            baseline_calls.append(partial(numpy_rng.choice, length, draw_count, p=weights[0]))
        call = partial(rng.categorical, tensor[:, None], size=(row_count, draw_count))
        return self._measure_cell(call, baseline_calls)

    def format_many_draws_table(self) -> Iterator[str]:
        yield "The weights are uniforms to the fourth power. For one row, the baseline is the"
        yield "faster of `torch.multinomial` and NumPy's `choice`.\n"
        yield from format_header("entries", *(f"{x:,} x {y:,} draws" for x, y in DRAW_SHAPES))
        for length in ROW_LENGTHS:
            cells = (self._measure_many_draws_cell(*shape, length) for shape in DRAW_SHAPES)
            yield format_row(f"{length:,}", *cells)


def generate_report(
    device: str, pattern: str | None, flashinfer: Path | None, logits: Path | None
) -> Iterator[str]:
    baseline = FlashInferBaseline(flashinfer, device) if device == "cuda" else TorchBaseline()
    benchmark = TokenBenchmark(device, baseline)
    normals = 3 * benchmark.create_normals(0, max(benchmark.row_counts))
    format_table = benchmark.format_sampling_table
    tables = {
        "float32": lambda: format_table(normals),
        "bfloat16": lambda: format_table(normals.bfloat16()),
        "Flat logits, with deviation 1": lambda: format_table(normals / 3),
        "A stream for each row": lambda: format_table(normals, has_row_streams=True),
        f"Verifying {DRAFT_LENGTH} draft tokens": benchmark.format_verification_table,
        "Logits of distilgpt2, padded to 50,304": lambda: format_table(
            torch.tensor(load_model_logits(logits), device=device)
        ),
    }
    if device == "cpu":
        tables["Many draws from each row"] = benchmark.format_many_draws_table
    yield from format_title("tokens", device, ["torch"])
    method = "of graph replay" if device == "cuda" else "per call"
    yield (
        f"\nEach cell has microseconds {method}, as isorand / {baseline.name}, and their ratio. "
        f"Tokens are drawn from logits\nat temperature {TEMPERATURE}. Unless a heading says "
        f"otherwise, a row has {VOCABULARY_SIZE:,} float32 logits, normal with deviation 3."
    )
    for heading, generate_lines in tables.items():
        if re.search(pattern or "", heading):
            yield f"\n## {heading}\n"
            ratios = benchmark.ratios = []
            yield from generate_lines()
            mean = statistics.geometric_mean(ratios)
            yield f"\nGeometric mean: **{mean:.2f}**. Lowest: **{min(ratios):.2f}**."


if __name__ == "__main__":
    run_benchmark(
        generate_report,
        __doc__,
        flashinfer="FlashInfer's compiled sampling module, in place of the installed package's",
        logits="a .npy file that caches the model's logits, so that a later run needs no model",
    )
