"""Times isorand.dask against dask.array.random, under Dask's threaded scheduler.

python benchmarks/dask_arrays.py cpu --write docs/benchmarks/dask-arrays-avx512.md
"""

import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import dask
import dask.array as da
from report import format_header, format_row, format_title, run_benchmark

import isorand.dask

RNG_FACTORIES = isorand.dask.default_rng, da.random.default_rng
REDUCTION_SHAPE = 2**14, 2**13
TERABYTE_SHAPE = 500_000, 250_000
SAMPLERS = {
    "normal() float64": lambda rng, **options: rng.normal(**options),
    "standard_normal() float32": lambda rng, **options: rng.standard_normal(dtype="f4", **options),
    "gamma(2.5) float64": lambda rng, **options: rng.gamma(2.5, **options),
    "poisson(100) int64": lambda rng, **options: rng.poisson(100, **options),
    "random() float64": lambda rng, **options: rng.random(**options),
}


def measure_best_time(call: Callable, repeat_count: int = 3) -> float:
    return min(timeit.repeat(call, number=1, repeat=repeat_count))


def report_reductions(pattern: str | None) -> Iterator[str]:
    yield "\n## Reductions\n\nThe sum of a 16384 by 8192 array, in M samples/s: the best of three."
    yield "Both libraries have the same chunks.\n"
    yield from format_header("call", "chunks", "isorand", "Dask", "ratio")
    size = REDUCTION_SHAPE[0] * REDUCTION_SHAPE[1]
    for name, sample in SAMPLERS.items():
        for chunks in ("auto", 1024) if pattern is None or pattern in name else ():
            sums = (
                sample(create_rng(0), size=REDUCTION_SHAPE, chunks=chunks).sum()
                for create_rng in RNG_FACTORIES
            )
            isorand_rate, dask_rate = (size / 1e6 / measure_best_time(x.compute) for x in sums)
            rate_cells = f"{isorand_rate:.0f}", f"{dask_rate:.0f}"
            yield format_row(f"`{name}`", chunks, *rate_cells, f"{isorand_rate / dask_rate:.2f}")


def report_peak_memory() -> Iterator[str]:
    array = isorand.dask.default_rng(0).normal(size=(2**16, 2**15), chunks=1024)
    tracemalloc.start()
    array.sum().compute()
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    yield f"\nThe sum of 16 GiB of normals in chunks of 8 MiB allocates {peak:.0f} MiB at its peak."


def compute_slice(create_rng: Callable, chunks: object) -> None:
    create_rng(0).normal(size=TERABYTE_SHAPE, chunks=chunks)[:10, :10].compute()


def report_slicing() -> Iterator[str]:
    yield "\n## A slice of a terabyte\n\nSeconds to build the graph of 500,000 by 250,000 normals"
    yield "and compute a 10 by 10 slice.\n"
    yield from format_header("chunks", "chunk count", "isorand", "Dask")
    for chunks in ("auto", 1024):
        array = isorand.dask.default_rng(0).normal(size=TERABYTE_SHAPE, chunks=chunks)
        times = [
            measure_best_time(partial(compute_slice, create_rng, chunks), repeat_count=1)
            for create_rng in RNG_FACTORIES
        ]
        yield format_row(chunks, f"{array.npartitions:,}", *(f"{time:.3f}" for time in times))


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    if device != "cpu":
        raise SystemExit(f"device must be 'cpu' for the Dask benchmark; got {device!r}")
    yield from format_title("dask_arrays", device, ["dask", "numpy"])
    with dask.config.set(num_workers=1):
        yield from report_reductions(pattern)
        if pattern is None:
            yield from report_peak_memory()
            yield from report_slicing()


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
