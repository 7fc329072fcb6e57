"""Times whole Monte Carlo jobs, from the seed to the mean and variance, beside other libraries."""

import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import torch
import whole_job_baselines as baselines
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_time
from whole_job_cases import CLAIM_RATE, JOBS, Job

import isorand

CPU_ROUND_COUNT, MAX_CPU_SECONDS = 12, 1.5  # the limit is for each form of a job
MAX_STANDARD_ERRORS = 8  # between a baseline's mean and isorand's
Calls = dict[str, list[Callable[[], Any]]]  # by library


def create_sampler(job: Job) -> Any:
    @isorand.define_sampler
    def simulate_payoff(rng: Any) -> Any:
        def advance_state(_: Any, state: Any) -> Any:
            return job.advance_state(np, rng, state)

        if job.step_count == 1:
            return job.compute_payoff(np, advance_state(0, job.initial_state))
        step_count = job.step_count or rng.poisson(CLAIM_RATE)
        state = isorand.run_loop(step_count, advance_state, job.initial_state)
        return job.compute_payoff(np, state)

    return simulate_payoff


def create_isorand_call(job: Job, device: str) -> Callable[[], Any]:
    xp = torch if device == "cuda" else np
    rng = isorand.default_rng(0, xp=xp, device=device, dtype=job.dtype, threads=1)
    return partial(rng.compute_moments, create_sampler(job), sample_count=job.path_counts[device])


def validate_sums(job: Job, device: str, sums: Any, expected: isorand.Moments) -> None:
    """Raise unless a baseline's `sums` estimate the same mean and variance as isorand."""
    expected_mean, variance, standard_error = map(float, expected)
    mean, mean_square = (float(x) / job.path_counts[device] for x in sums)
    # Baselines sum in float32, so their variance may be no more than rounding error.
    if not (
        abs(mean - expected_mean) < MAX_STANDARD_ERRORS * standard_error + 1e-4 * mean
        and abs(mean_square - mean**2 - variance) < 0.2 * variance + 1e-5 * mean_square
    ):
        raise ValueError(f"got mean {mean} and mean square {mean_square}; expected {expected}")


def measure_cpu_times(calls: Calls) -> dict[str, float]:
    """Return each library's least CPU time, over all of its threads, in interleaved rounds."""
    times = {(name, call): [] for name, forms in calls.items() for call in forms}
    for _ in range(CPU_ROUND_COUNT):
        for (_, call), call_times in times.items():
            if sum(call_times) < MAX_CPU_SECONDS:
                start_time = time.process_time()
                np.asarray(call())  # waits for JAX
                call_times.append(time.process_time() - start_time)
    return {name: min(min(times[name, call]) for call in forms) for name, forms in calls.items()}


def generate_cpu_rows(jobs: list[Job]) -> Iterator[str]:
    yield from format_title("whole_jobs", "cpu", ["numpy", "numba", "jax"])
    yield "\nNanoseconds of CPU time for each path: the minimum of interleaved runs, for the"
    yield "fastest form in `whole_job_baselines.py`.\n"
    yield from format_header("job", "paths", "isorand", "NumPy", "Numba", "JAX", "speedup")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # XLA sizes its thread pool by this
    for job in jobs:
        calls = {
            "isorand": [create_isorand_call(job, "cpu")],
            "NumPy": list(baselines.create_numpy_calls(job, "cpu")),
            "Numba": list(baselines.create_numba_calls(job, "cpu")),
            "JAX": list(baselines.create_jax_calls(job, "cpu")),
        }
        expected = calls["isorand"][0]()
        for name in calls.keys() - {"isorand"}:
            for call in calls[name]:
                validate_sums(job, "cpu", call(), expected)
        own_time, *other_times = times = list(measure_cpu_times(calls).values())
        cells = (f"{seconds / job.path_counts['cpu'] * 1e9:.3g}" for seconds in times)
        cells = (f"{float(cell):g}" for cell in cells)  # no exponent
        speedup = f"{min(other_times) / own_time:.1f}x"
        yield format_row(job.title, job.path_counts["cpu"], *cells, speedup)


def _load_cuda_calls(module: Future[Path], job: Job) -> baselines.Calls:
    return baselines.create_cuda_calls(module.result(), job, "cuda")


def measure_gpu_baseline(
    job: Job,
    expected: isorand.Moments,
    compilations: list[Future[Any]],
    name: str,
    load_calls: Callable[[], Iterable[Callable[[], Any]]],
) -> float:
    """Return the time of a baseline's fastest form, or infinity if it fails or is wrong."""
    try:
        calls = list(load_calls())
        for call in calls:
            validate_sums(job, "cuda", call(), expected)
        wait(compilations)  # they would compete for the GIL and for the GPU
        return min(measure_time(call, "cuda") for call in calls)
    except Exception as error:
        print(f"baseline {name} failed on {job.name}: {error!r:.2000}", file=sys.stderr)
        return math.inf


def generate_gpu_rows(jobs: list[Job]) -> Iterator[str]:
    yield from format_title("whole_jobs", "cuda", ["torch", "jax", "cupy"])
    yield "\nMicroseconds for each job: the median of five batches, for the fastest form in"
    yield "`whole_job_baselines.py`. CUDA C uses cuRAND's Philox, and fast math is approximate.\n"
    names = "isorand", "torch.compile", "JAX", "CUDA C", "CUDA C, fast math"
    yield from format_header("job", "paths", *names, "over Python", "over CUDA C")
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    # nvcc and XLA compile in the background, while this thread runs PyTorch's compiler.
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(8) as executor:
        modules = [
            executor.submit(baselines.build_job_module, Path(directory, name), architecture, x)
            for name, x in (("precise.cubin", False), ("fast.cubin", True))
        ]
        jax_calls = [executor.submit(list, baselines.create_jax_calls(x, "cuda")) for x in jobs]
        for job, jax_future in zip(jobs, jax_calls, strict=True):
            own_call = create_isorand_call(job, "cuda")
            load_calls = [
                partial(baselines.create_torch_calls, job, "cuda"),
                jax_future.result,
                *(partial(_load_cuda_calls, module, job) for module in modules),
            ]
            measure = partial(measure_gpu_baseline, job, own_call(), [*modules, *jax_calls])
            other_times = list(map(measure, names[1:], load_calls))
            own_time = measure_time(own_call, "cuda")
            cells = (f"{seconds * 1e6:.0f}" for seconds in (own_time, *other_times))
            speedups = (f"{x / own_time:.2f}x" for x in (min(other_times[:2]), other_times[2]))
            yield format_row(job.title, job.path_counts["cuda"], *cells, *speedups)


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    jobs = [job for job in JOBS if re.search(pattern or "", job.title)]
    return generate_gpu_rows(jobs) if device == "cuda" else generate_cpu_rows(jobs)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
