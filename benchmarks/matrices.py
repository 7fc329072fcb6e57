"""Times `multivariate_normal` and `wishart` by dimension, beside NumPy, SciPy, PyTorch and CuPy.

python benchmarks/matrices.py cpu --write docs/benchmarks/matrices-avx2.md
"""

import os
import re
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import torch
from report import format_header, format_row, format_title, run_benchmark
from scipy import stats
from timing import measure_baseline_time, measure_host_times
from torch.distributions import MultivariateNormal, Wishart

import isorand

Calls = dict[str, Callable[[], Any]]


class CallFactory:
    """Creates each library's form of a float64 draw. On a GPU, "numpy" is CuPy."""

    def __init__(self, device: str) -> None:
        self.device, self.is_gpu = device, device == "cuda"
        self.xp = import_module("cupy" if self.is_gpu else "numpy")
        self.baseline_rng = (
            self.xp.random if self.is_gpu else np.random.Generator(np.random.SFC64(0))
        )
        self.rng = isorand.default_rng(0, xp=self.xp, threads=1)

    def create_roots(self, *shape: int) -> Any:
        return self.xp.asarray(np.random.default_rng(0).normal(size=shape))

    def create_moments(self, *shape: int) -> tuple[Any, Any]:
        """Return a mean of 0, and well-conditioned covariance matrices."""
        roots = self.create_roots(*shape, shape[-1])
        cov = roots @ roots.swapaxes(-1, -2) + shape[-1] * self.xp.eye(shape[-1])
        return self.xp.zeros(shape[-1]), (cov + cov.swapaxes(-1, -2)) / 2

    def convert_to_tensors(self, *arrays: Any) -> list[torch.Tensor]:
        return [torch.as_tensor(x, device=self.device) for x in arrays]

    def create_covariance_calls(self, dimension: int, count: int) -> Calls:
        mean, cov = self.create_moments(dimension)
        tensors = self.convert_to_tensors(mean, cov)
        sample_numpy = partial(self.baseline_rng.multivariate_normal, method="cholesky")
        calls = {
            "isorand": partial(self.rng.multivariate_normal, mean, cov, count),
            "numpy": partial(sample_numpy, mean, cov, count, "ignore"),
            "torch": lambda: MultivariateNormal(*tensors, validate_args=False).sample((count,)),
        }
        if not self.is_gpu:
            calls["scipy"] = lambda: stats.multivariate_normal(
                mean, stats.Covariance.from_cholesky(np.linalg.cholesky(cov))
            ).rvs(count, self.baseline_rng)
        return calls

    def create_batch_calls(self, dimension: int, count: int) -> Calls:
        mean, cov = self.create_moments(count, dimension)
        tensors = self.convert_to_tensors(mean, cov)
        draw_normals = partial(self.baseline_rng.standard_normal, (count, dimension, 1))
        return {
            "isorand": partial(self.rng.multivariate_normal, mean, cov),
            "numpy": lambda: mean + (self.xp.linalg.cholesky(cov) @ draw_normals())[..., 0],
            "torch": lambda: MultivariateNormal(*tensors, validate_args=False).sample(),
        }

    def create_factor_calls(self, dimension: int, count: int) -> Calls:
        mean, factor = self.xp.zeros(dimension), self.create_roots(dimension, dimension)
        mean_tensor, factor_tensor = self.convert_to_tensors(mean, factor)
        shape, options = (count, dimension), {"dtype": torch.float64, "device": self.device}
        return {
            "isorand": partial(self.rng.multivariate_normal, mean, factor=factor, size=count),
            "numpy": lambda: mean + self.baseline_rng.standard_normal(shape) @ factor.T,
            "torch": lambda: mean_tensor.addmm(torch.randn(shape, **options), factor_tensor.T),
        }

    def create_gradient_calls(self, dimension: int, count: int) -> Calls:
        mean, cov = self.convert_to_tensors(*self.create_moments(dimension))
        rng = isorand.default_rng(0, xp=torch, device=self.device, dtype="float64", threads=1)
        create_distribution = partial(
            MultivariateNormal, mean, cov.requires_grad_(), validate_args=False
        )
        return {
            "isorand": lambda: rng.multivariate_normal(mean, cov, count).sum().backward(),
            "torch": lambda: create_distribution().rsample((count,)).sum().backward(),
        }

    def create_wishart_calls(self, dimension: int, count: int) -> Calls:
        df, (_, scale) = 2.0 * dimension, self.create_moments(dimension)
        (tensor,) = self.convert_to_tensors(scale)
        calls = {
            "isorand": partial(self.rng.wishart, df, scale, count),
            "torch": lambda: Wishart(df, tensor, validate_args=False).rsample((count,), 0),
        }
        if not self.is_gpu:
            calls["scipy"] = partial(stats.wishart.rvs, df, scale, count, self.baseline_rng)
        return calls


# Each row's dimension and sample count, by label and method of `CallFactory`.
ROWS = {
    ("cov", CallFactory.create_covariance_calls): [
        *((dimension, 10) for dimension in (30, 100, 300, 1300, 2000)),
        *((dimension, 10**6 // dimension) for dimension in (10, 30, 100, 300)),
    ],
    ("a cov for each sample", CallFactory.create_batch_calls): [(3, 20_000), (40, 500)],
    ("factor", CallFactory.create_factor_calls): [(100, 10_000), (1300, 1), (1300, 10)],
    ("cov and its gradient", CallFactory.create_gradient_calls): [(100, 1000), (800, 10)],
    ("wishart", CallFactory.create_wishart_calls): [(30, 1000), (500, 1), (1000, 1), (2000, 1)],
}


def measure_calls(calls: Calls, device: str) -> dict[str, float]:
    """On a CPU, return the minimum thread time of interleaved calls, which ignores other load."""
    if device == "cuda":
        return {name: measure_baseline_time(name, x, device) for name, x in calls.items()}
    timers = {name: timeit.Timer(x, timer=time.thread_time) for name, x in calls.items()}
    estimate = min(measure_host_times(timers, device, 1, 1).values())
    return measure_host_times(timers, device, min(max(int(0.2 / estimate), 4), 30), 1)


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    warnings.filterwarnings("ignore", "Singular sample|cupy.*experimental")
    factory = CallFactory(device)
    baseline_names = ["numpy", "torch", *([] if factory.is_gpu else ["scipy"])]
    module_names = [factory.xp.__name__, *baseline_names[1:]]
    yield from format_title("matrices", device, module_names)
    yield "\n## Microseconds per call\n"
    yield from format_header("call", "dimension", "samples", *module_names, "isorand", "ratio")
    for (label, create_calls), sizes in ROWS.items():
        for dimension, count in sizes:
            if not re.search(pattern or "", f"{label} {dimension} {count}"):
                continue
            times = measure_calls(create_calls(factory, dimension, count), device)
            baseline_times = [times.get(name, np.inf) for name in baseline_names]
            row_times = *baseline_times, times["isorand"]
            cells = [f"{x * 1e6:.0f}" if x < np.inf else "" for x in row_times]
            ratio = min(baseline_times) / times["isorand"]
            yield format_row(label, str(dimension), f"{count:_}", *cells, f"**{ratio:.2f}**")


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
