"""Times choice, shuffles and the multivariate samplers against NumPy, PyTorch, CuPy and JAX.

python benchmarks/compound.py cuda --write docs/benchmarks/compound-h100.md
"""

import os
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OPENBLAS_NUM_THREADS": "1"}

import numpy as np
import torch
from report import format_header, format_row, format_title, run_benchmark
from scipy import stats
from timing import measure_baseline_time, measure_time

import isorand

VOCABULARY_SIZE = 128_256
Call = Callable[[], Any]


class Case(NamedTuple):
    label: str
    isorand_call: Call
    baselines: dict[str, Call]


class CaseFactory:
    """Creates the cases for one device.

    On a GPU the baseline named "numpy" is CuPy. JAX cannot be limited to one thread, so it is a
    baseline only on a GPU.
    """

    def __init__(self, device: str) -> None:
        self.device, self.is_gpu = device, device == "cuda"
        self.xp = import_module("cupy" if self.is_gpu else "numpy")
        # CuPy's Generator has none of these methods, so use its module-level functions.
        self.baseline_rng = (
            self.xp.random if self.is_gpu else np.random.Generator(np.random.SFC64(0))
        )
        self.rng = isorand.default_rng(0, xp=torch if self.is_gpu else np, device=device, threads=1)
        self.size = 2**26 if self.is_gpu else 2**22

    def create_arrays(self, values: np.ndarray) -> tuple[Any, torch.Tensor]:
        """Return `values` on the device, as an `xp` array and as a tensor."""
        return self.xp.asarray(values), torch.tensor(values, device=self.device)

    def convert_input(self, array: Any) -> Any:
        """Return `array` in the array library of `self.rng`."""
        return torch.as_tensor(array, device=self.device) if self.is_gpu else array

    def create_jax_baseline(
        self, function: Callable[..., Any], *arrays: np.ndarray
    ) -> dict[str, Call]:
        """Return the baseline that runs `function(jax.random, key, *arrays)` under `jax.jit`."""
        if not self.is_gpu:
            return {}
        import jax

        jax.config.update("jax_enable_x64", True)
        jitted = jax.jit(partial(function, jax.random))
        return {"jax": partial(jitted, jax.random.key(0), *map(jax.numpy.asarray, arrays))}

    def create_permutation_cases(self) -> Iterator[Case]:
        rng, baseline_rng, device = self.rng, self.baseline_rng, self.device
        for n in (self.size >> 6, self.size):
            baselines = {
                "numpy": partial(baseline_rng.permutation, n),
                "torch": partial(torch.randperm, n, device=device),
            }
            baselines |= self.create_jax_baseline(
                lambda random, key, n=n: random.permutation(key, n)
            )
            yield Case(f"permutation({n:_})", partial(rng.permutation, n), baselines)

        for shape in [(self.size,), (self.size // 64, 64)]:
            array, tensor = self.create_arrays(np.zeros(shape, "float32"))
            baselines = {
                "numpy": partial(baseline_rng.shuffle, array),
                "torch": lambda x=tensor: x.copy_(x[torch.randperm(len(x), device=device)]),
            }
            label = f"shuffle of {' x '.join(map('{:_}'.format, shape))}"
            yield Case(label, partial(rng.shuffle, array), baselines)

        baselines = {"torch": lambda: tensor.gather(1, torch.rand_like(tensor).argsort(1))}
        if not self.is_gpu:
            baselines["numpy"] = partial(baseline_rng.permuted, array, axis=1)
        label = f"permuted, {len(array):_} rows of 64"
        yield Case(label, partial(rng.permuted, array, axis=1), baselines)

        n, k = self.size * 4, self.size // 64
        baselines = {
            "numpy": partial(baseline_rng.choice, n, k, replace=False),
            "torch": lambda: torch.randperm(n, device=device)[:k],
        }
        call = partial(rng.choice, n, k, replace=False)
        yield Case(f"choice, {k:_} of {n:_}", call, baselines)

    def create_weighted_choice_cases(self) -> Iterator[Case]:
        for n, k, replace in [
            (1000, self.size, True),
            (self.size // 8, 1000, False),
            (self.size // 64, self.size // 128, False),
        ]:
            p = np.random.default_rng(0).dirichlet(np.ones(n))
            array, tensor = self.create_arrays(p)
            baselines = {"torch": partial(torch.multinomial, tensor.float(), k, replace)}
            if replace or not self.is_gpu:
                baselines["numpy"] = partial(self.baseline_rng.choice, n, k, replace, array)
            baselines |= self.create_jax_baseline(
                lambda random, key, p, k=k, replace=replace: random.choice(
                    key, len(p), (k,), replace, p
                ),
                p,
            )
            label = f"choice, {k:_} by {n:_} weights" + ", without replacement" * (not replace)
            call = partial(self.rng.choice, n, k, replace, self.convert_input(array), check=False)
            yield Case(label, call, baselines)

    def create_logits(self, shape: tuple[int, int]) -> tuple[np.ndarray, torch.Tensor]:
        logits = np.random.default_rng(0).normal(0, 3, shape).astype("float32")
        return logits, torch.tensor(logits, device=self.device)

    def create_categorical_cases(self) -> Iterator[Case]:
        categorical = partial(self.rng.categorical, check=False)
        max_row_count = 256 if self.is_gpu else 32
        for shape in [(max_row_count, VOCABULARY_SIZE), (self.size // 64, 18)]:
            logits, tensor = self.create_logits(shape)
            weights, label = tensor.softmax(1), f"categorical, {shape[0]:_} x {shape[1]:_}"
            baselines = {"torch": partial(torch.multinomial, weights, 1, True)}
            yield Case(f"{label} weights", partial(categorical, weights), baselines)
            baselines = {"torch": lambda x=tensor: torch.multinomial(x.softmax(1), 1, True)}
            baselines |= self.create_jax_baseline(
                lambda random, key, x: random.categorical(key, x), logits
            )
            call = partial(categorical, logits=tensor)
            yield Case(f"{label} logits", call, baselines)

        for row_count, top_k in [(1, 50), (32, 50), (256, 50), (32, 0)]:
            if row_count <= max_row_count:
                _, tensor = self.create_logits((row_count, VOCABULARY_SIZE))
                label = f"top-k {top_k} and " * bool(top_k)
                label += f"top-p 0.9, {row_count} x {VOCABULARY_SIZE:_}"
                call = partial(categorical, logits=tensor, temperature=0.8, top_k=top_k, top_p=0.9)
                baselines = {"torch": partial(sample_tokens_by_sorting, tensor, 0.8, top_k, 0.9)}
                yield Case(label, call, baselines)

    def create_multivariate_cases(self) -> Iterator[Case]:
        rng, baseline_rng, n = self.rng, self.baseline_rng, self.size // 16
        alpha = np.linspace(0.5, 5, 10)
        p = alpha / alpha.sum()
        p_array = self.xp.asarray(p)
        baselines = {"numpy": partial(baseline_rng.multinomial, 100, p_array, n)}
        baselines |= self.create_jax_baseline(
            lambda random, key, p: random.multinomial(key, 100, p, shape=(n, 10)), p
        )
        call = partial(rng.multinomial, 100, self.convert_input(p_array), n)
        yield Case(f"multinomial(100), {n:_} x 10", call, baselines)

        colors, baselines = self.xp.arange(10, 110, 10), {}
        if not self.is_gpu:
            baselines["numpy"] = partial(baseline_rng.multivariate_hypergeometric, colors, 100, n)
        call = partial(rng.multivariate_hypergeometric, self.convert_input(colors), 100, n)
        yield Case(f"multivariate_hypergeometric, {n:_} x 10", call, baselines)

        alpha_array, alpha_tensor = self.create_arrays(alpha)
        baselines = {
            "numpy": partial(baseline_rng.dirichlet, alpha_array, n),
            "torch": partial(torch._sample_dirichlet, alpha_tensor.expand(n, 10)),
        }
        call = partial(rng.dirichlet, self.convert_input(alpha_array), n)
        yield Case(f"dirichlet, {n:_} x 10", call, baselines)

        yield self.create_multivariate_normal_case(3)
        yield self.create_multivariate_normal_case(100)

        scale, n = np.eye(8) + 0.5, self.size // 256
        scale_array, scale_tensor = self.create_arrays(scale)
        distribution = torch.distributions.Wishart(12.0, scale_tensor, validate_args=False)
        baselines = {"torch": partial(distribution.sample, (n,))}
        if not self.is_gpu:
            baselines["scipy"] = partial(stats.wishart(12, scale).rvs, n, baseline_rng)
        call = partial(rng.wishart, 12, self.convert_input(scale_array), n)
        yield Case(f"wishart, {n:_} x 8 x 8", call, baselines)

        cdf_array, cdf_tensor = self.create_arrays(np.arange(1, 101) / 100)
        u_array, u_tensor = self.create_arrays(np.random.default_rng(0).random(self.size))
        baselines = {
            "numpy": lambda: self.xp.bincount(self.xp.searchsorted(cdf_array, u_array, "right")),
            "torch": lambda: torch.bincount(torch.searchsorted(cdf_tensor, u_tensor, right=True)),
        }
        call = partial(isorand.multinomial_counts, cdf_array, u_array)
        yield Case(f"multinomial_counts, {self.size:_} in 100", call, baselines)

    def create_multivariate_normal_case(self, dimension_count: int) -> Case:
        mean, cov = np.ones(dimension_count), np.eye(dimension_count) + 0.5
        n = self.size // dimension_count
        mean_array, mean_tensor = self.create_arrays(mean)
        cov_array, cov_tensor = self.create_arrays(cov)
        sample_numpy = partial(self.baseline_rng.multivariate_normal, method="cholesky")
        create_distribution = partial(torch.distributions.MultivariateNormal, validate_args=False)
        baselines = {
            "numpy": partial(sample_numpy, mean_array, cov_array, n, "ignore"),
            "torch": lambda: create_distribution(mean_tensor, cov_tensor).sample((n,)),
        }
        baselines |= self.create_jax_baseline(
            lambda random, key, *moments: random.multivariate_normal(key, *moments, (n,)), mean, cov
        )
        moments = map(self.convert_input, (mean_array, cov_array))
        call = partial(self.rng.multivariate_normal, *moments, n, check=False)
        return Case(f"multivariate_normal, {n:_} x {dimension_count}", call, baselines)


def sample_tokens_by_sorting(
    logits: torch.Tensor, temperature: float, top_k: int, top_p: float
) -> torch.Tensor:
    sorted_logits, indices = (logits / temperature).sort(descending=True)
    if top_k:
        sorted_logits.masked_fill_(sorted_logits < sorted_logits[:, top_k - 1 : top_k], -torch.inf)
    weights = sorted_logits.softmax(1)
    weights.masked_fill_(weights.cumsum(1) - weights >= top_p, 0)
    return indices.gather(1, torch.multinomial(weights, 1))


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    warnings.filterwarnings("ignore", "Singular sample|cupy.*experimental")
    factory, ratios = CaseFactory(device), []
    baseline_names = ["numpy", "torch", "jax" if factory.is_gpu else "scipy"]
    module_names = [factory.xp.__name__, *baseline_names[1:]]
    yield from format_title("compound", device, module_names)
    yield "\n## Microseconds per call\n"
    yield from format_header("call", *module_names, "isorand", "ratio")
    for case in chain(
        factory.create_permutation_cases(),
        factory.create_weighted_choice_cases(),
        factory.create_categorical_cases(),
        factory.create_multivariate_cases(),
    ):
        if not re.search(pattern or "", case.label):
            continue
        baseline_times = dict.fromkeys(baseline_names, np.inf) | {
            name: measure_baseline_time(name, call, device) * 1e6
            for name, call in case.baselines.items()
        }
        isorand_time = measure_time(case.isorand_call, device) * 1e6
        baseline_cells = [
            f"{time:.0f}" if time < np.inf else "" for time in baseline_times.values()
        ]
        ratio_cell = ""
        if (ratio := min(baseline_times.values()) / isorand_time) < np.inf:
            ratios.append(ratio)
            ratio_cell = f"**{ratio:.2f}**"
        yield format_row(case.label, *baseline_cells, f"{isorand_time:.0f}", ratio_cell)
    yield f"\nGeometric mean: **{statistics.geometric_mean(ratios):.2f}**."


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
