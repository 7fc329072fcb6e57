"""Times draws beside `jax.random`: jitted large fills, a scan of small draws, and eager calls.

python benchmarks/jax_jit.py cuda --write docs/benchmarks/jax-h100.md
"""

import itertools
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import random
from report import format_header, format_row, format_title, run_benchmark

import isorand

CHEAP_LOG2_SIZES, EXPENSIVE_LOG2_SIZES = {"cpu": 22, "cuda": 27}, {"cpu": 17, "cuda": 24}
STEP_COUNT, STEP_SIZE = 1000, 16
ROUND_COUNT, BATCH_SECONDS = 5, 0.01
KEY_IMPLEMENTATIONS = ("threefry2x32", "rbg")
ALPHA = (0.5, 1.0, 2.0, 4.0) * 2


class Case(NamedTuple):
    """Each function also takes the element count, and a traced array of that many parameters."""

    draw: Callable[..., Any]  # of a generator
    draw_with_jax: Callable[..., Any]  # of a key
    is_expensive: bool = False
    supports_rbg: bool = True


CASES = {
    "bits": Case(lambda r, n, _: r.bits(n, dtype="uint32"), lambda k, n, _: random.bits(k, n)),
    "uniform": Case(lambda r, n, _: r.random(n), lambda k, n, _: random.uniform(k, n)),
    "normal": Case(lambda r, n, _: r.standard_normal(n), lambda k, n, _: random.normal(k, n)),
    "exponential": Case(
        lambda r, n, _: r.standard_exponential(n), lambda k, n, _: random.exponential(k, n)
    ),
    "bernoulli": Case(
        lambda r, n, _: r.bernoulli(0.3, n), lambda k, n, _: random.bernoulli(k, 0.3, (n,))
    ),
    "integers": Case(
        lambda r, n, _: r.integers(1000, size=n), lambda k, n, _: random.randint(k, n, 0, 1000)
    ),
    "x + normal": Case(
        lambda r, n, x: x + r.standard_normal(n), lambda k, n, x: x + random.normal(k, n)
    ),
    "gamma": Case(
        lambda r, n, _: r.standard_gamma(2.5, n), lambda k, n, _: random.gamma(k, 2.5, (n,)), True
    ),
    "gamma, array": Case(
        lambda r, _, x: r.standard_gamma(x), lambda k, _, x: random.gamma(k, x), True
    ),
    "gamma, gradient": Case(
        lambda r, _, x: jax.grad(lambda x: r.standard_gamma(x).sum())(x),
        lambda k, _, x: jax.grad(lambda x: random.gamma(k, x).sum())(x),
        True,
    ),
    "beta": Case(lambda r, n, _: r.beta(2, 3, n), lambda k, n, _: random.beta(k, 2, 3, (n,)), True),
    "dirichlet": Case(
        lambda r, n, _: r.dirichlet(ALPHA, n // len(ALPHA)),
        lambda k, n, _: random.dirichlet(k, jnp.array(ALPHA), (n // len(ALPHA),)),
        True,
    ),
    "poisson": Case(
        lambda r, n, _: r.poisson(20, n), lambda k, n, _: random.poisson(k, 20, (n,)), True, False
    ),
    "poisson, array": Case(
        lambda r, _, x: r.poisson(x), lambda k, _, x: random.poisson(k, x), True, False
    ),
}
SCANNED_CASES = ("normal", "gamma")


def fill_array(draw: Callable[..., Any], key: Any, parameters: Any) -> Any:
    return draw(key, parameters.size, parameters)


def scan_draws(draw: Callable[..., Any], key: Any, parameters: Any) -> Any:
    def add_draw(total: Any, step_key: Any) -> tuple[Any, None]:
        return total + draw(step_key, parameters.size, parameters), None

    return jax.lax.scan(add_draw, parameters, random.split(key, STEP_COUNT))[0]


def measure_times(calls: list[Callable[[], Any]], device: str) -> list[float]:
    """Return each call's best batch of interleaved rounds: CPU time, or a GPU's elapsed time."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    best_times = [math.inf] * len(calls)
    jax.block_until_ready([call() for call in calls])
    for _ in range(ROUND_COUNT):
        for index, call in enumerate(calls):
            call_count, start = max(int(BATCH_SECONDS / best_times[index]), 1), clock()
            for _ in range(call_count):
                result = call()
            result.block_until_ready()
            best_times[index] = min(best_times[index], (clock() - start) / call_count)
    return best_times


def measure_case(case: Case, run_draws: Callable[..., Any], size: int, device: str) -> list[float]:
    """Return the times of isorand and of each key implementation that supports the case."""

    def draw_with_isorand(key: Any, *arguments: Any) -> Any:
        return case.draw(isorand.default_rng(key, xp=jnp, threads=1), *arguments)

    parameters = jnp.linspace(0.5, 30, size)
    # With an rbg key, JAX draws gamma variates one at a time, which takes a GPU many minutes.
    is_too_slow = case.is_expensive and device == "cuda"
    implementations = KEY_IMPLEMENTATIONS[: 1 + (case.supports_rbg and not is_too_slow)]
    variants = [(draw_with_isorand, random.key(0))]
    variants += [(case.draw_with_jax, random.key(0, impl=name)) for name in implementations]
    calls = [partial(jax.jit(partial(run_draws, x)), key, parameters) for x, key in variants]
    return measure_times(calls, device)


def create_eager_cases() -> dict[str, list[Callable[[], Any]]]:
    """Return isorand's call and `jax.random`'s, by the text of the former."""
    rng, key = isorand.default_rng(0, xp=jnp, threads=1), random.key(0)
    size, x, steps = (STEP_SIZE,), jnp.linspace(0.5, 30, STEP_SIZE), itertools.count(1)
    return {
        "normal(size=16)": [lambda: rng.normal(size=size), lambda: random.normal(key, size)],
        "normal(step, size=16)": [
            lambda: rng.normal(next(steps), size=size),
            lambda: next(steps) + random.normal(key, size),
        ],
        "normal(x)": [lambda: rng.normal(x), lambda: x + random.normal(key, size)],
        "fold_in(step).normal(size=16)": [
            lambda: rng.fold_in(next(steps)).normal(size=size),
            lambda: random.normal(random.fold_in(key, next(steps)), size),
        ],
        "permutation(16)": [
            lambda: rng.permutation(STEP_SIZE),
            lambda: random.permutation(key, STEP_SIZE),
        ],
        "permutation(x)": [lambda: rng.permutation(x), lambda: random.permutation(key, x)],
        "categorical(logits=x)": [
            lambda: rng.categorical(logits=x),
            lambda: random.categorical(key, x),
        ],
    }


def format_times(times: list[float], unit: float) -> list[str]:
    cells = [f"{seconds / unit:,.2f}" for seconds in times] + [""] * (3 - len(times))
    return [*cells, f"{times[1] / times[0]:.2f}", f"{min(times[1:]) / times[0]:.2f}"]


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", device)
    # `process_time` lags by up to a scheduler tick for a thread that is running on another core.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    names = [name for name in CASES if re.search(pattern or "", name)]
    columns = "isorand", *KEY_IMPLEMENTATIONS, "ratio to threefry2x32", "ratio to the faster"
    yield from format_title("jax_jit", device, ["jax"])
    clock_name = "CPU time" if device == "cpu" else "Elapsed time"
    yield f"{clock_name} in 32 bits, as the best of {ROUND_COUNT} interleaved batches."
    yield "\nMicroseconds for one jitted call. Array parameters run from 0.5 to 30.\n"
    yield from format_header("draw", "elements", *columns)
    for name in names:
        log2_size = (EXPENSIVE_LOG2_SIZES if CASES[name].is_expensive else CHEAP_LOG2_SIZES)[device]
        times = measure_case(CASES[name], fill_array, 2**log2_size, device)
        yield format_row(name, f"2^{log2_size}", *format_times(times, 1e-6))
    yield f"\nMicroseconds for each of {STEP_COUNT} steps of a scan over split keys.\n"
    yield from format_header("draw", "elements", *columns)
    for name in (x for x in SCANNED_CASES if x in names):
        times = measure_case(CASES[name], scan_draws, STEP_SIZE, device)
        yield format_row(name, STEP_SIZE, *format_times(times, 1e-6 * STEP_COUNT))
    yield f"\nMicroseconds for one eager call. `x` has {STEP_SIZE} elements, and `step` changes.\n"
    yield from format_header("draw", "isorand", KEY_IMPLEMENTATIONS[0], "ratio")
    for name, calls in create_eager_cases().items():
        if re.search(pattern or "", name):
            own_time, jax_time = measure_times(calls, device)
            cells = f"{own_time * 1e6:.0f}", f"{jax_time * 1e6:.0f}", f"{jax_time / own_time:.2f}"
            yield format_row(f"`{name}`", *cells)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
