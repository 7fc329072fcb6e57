"""Each library's forms of a Monte Carlo job. The benchmark reports the fastest.

A baseline is a function of (job, device) that yields calls. Each call returns the sum and the sum
of squares of the job's payoffs, and may leave them on the device.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import whole_job_cases as cases
from cuda_modules import BLOCK_SIZE, build_cuda_module, list_block_counts
from whole_job_cases import Job, State

Calls = Iterator[Callable[[], Any]]
_MAX_FUSED_STEP_COUNT = 12  # for torch.compile, whose compile time grows with it


def _advance_steps(job: Job, xp: Any, rng: Any, state: State, step_count: int) -> State:
    for _ in range(step_count):
        state = job.advance_state(xp, rng, state)
    return state


def _get_claim_capacity(path_count: int) -> int:
    """Return a static bound on the claims of all paths: six deviations above their mean."""
    mean = path_count * cases.CLAIM_RATE
    return int(mean + 6 * math.sqrt(mean))


def create_numpy_calls(job: Job, device: str) -> Calls:
    """SFC64 is NumPy's fastest bit generator, and blocks keep the temporary arrays in cache."""
    generator, path_count = np.random.Generator(np.random.SFC64(0)), job.path_counts[device]

    def create_rng(size: int) -> Any:
        return SimpleNamespace(
            standard_normal=partial(generator.standard_normal, size, job.dtype),
            standard_gamma=partial(generator.standard_gamma, size=size, dtype=job.dtype),
        )

    def simulate_block(size: int) -> np.ndarray:
        if job.step_count is None:
            counts = generator.poisson(cases.CLAIM_RATE, size)
            stops = counts.cumsum()
            (claims,) = job.advance_state(np, create_rng(stops[-1] + 1), job.initial_state)
            return np.add.reduceat(claims, stops - counts) * (counts > 0)
        state = tuple(map(np.dtype(job.dtype).type, job.initial_state))
        state = _advance_steps(job, np, create_rng(size), state, job.step_count)
        return job.compute_payoff(np, state)

    def run_job(block_size: int) -> np.ndarray:
        sums = np.zeros(2)
        for _ in range(path_count // block_size):
            payoffs = simulate_block(block_size)
            sums += payoffs.sum(), payoffs @ payoffs
        return sums

    yield from (partial(run_job, size) for size in {2**13, min(2**15, path_count)})


def _create_numba_path(job: Job, compile_function: Any) -> Any:
    """Compile the job's own functions for scalars. In float64 they are no slower."""
    advance_state, compute_payoff = map(compile_function, (job.advance_state, job.compute_payoff))
    initial_state, step_count, claim_rate = job.initial_state, job.step_count or 0, cases.CLAIM_RATE

    def simulate_path(rng: Any) -> float:
        state = initial_state
        for _ in range(step_count or rng.poisson(claim_rate)):
            state = advance_state(np, rng, state)
        return compute_payoff(np, state)

    return compile_function(simulate_path)


def create_numba_calls(job: Job, device: str) -> Calls:
    import numba

    compile_function = partial(numba.njit, fastmath=True, error_model="numpy")
    simulate_path = _create_numba_path(job, compile_function(inline="always"))

    @compile_function
    def run_job(rng: Any, path_count: int) -> tuple[float, float]:
        total = square_total = 0.0
        for _ in range(path_count):
            payoff = simulate_path(rng)
            total, square_total = total + payoff, square_total + payoff * payoff
        return total, square_total

    yield partial(run_job, np.random.Generator(np.random.SFC64(0)), job.path_counts[device])


def _simulate_with_jax(job: Job, path_count: int, key: Any) -> Any:
    import jax
    import jax.numpy as jnp

    def create_rng(key: Any, size: int) -> Any:
        keys = iter(jax.random.split(key))
        return SimpleNamespace(
            standard_normal=lambda: jax.random.normal(next(keys), (size,), job.dtype),
            standard_gamma=lambda shape: jax.random.gamma(next(keys), shape, (size,), job.dtype),
        )

    def advance_state(state: State, key: Any) -> tuple[State, None]:
        return job.advance_state(jnp, create_rng(key, path_count), state), None

    state = tuple(jnp.full(path_count, x, job.dtype) for x in job.initial_state)
    if job.step_count is None:
        count_key, claim_key = jax.random.split(key)
        stops = jax.random.poisson(count_key, cases.CLAIM_RATE, (path_count,), "int32").cumsum()
        capacity = _get_claim_capacity(path_count)
        (claims,) = job.advance_state(jnp, create_rng(claim_key, capacity), job.initial_state)
        paths = jnp.zeros(capacity, "int32").at[stops].add(1).cumsum()
        state = (jax.ops.segment_sum(claims, paths, path_count, indices_are_sorted=True),)
    elif job.step_count == 1:
        state, _ = advance_state(state, key)
    else:
        state, _ = jax.lax.scan(advance_state, state, jax.random.split(key, job.step_count))
    payoffs = job.compute_payoff(jnp, state)
    return jnp.stack([payoffs.sum(), (payoffs * payoffs).sum()])


def create_jax_calls(job: Job, device: str) -> Calls:
    import jax

    # Jobs that use `gamma` take longest to compile and to run, so they have only the default form.
    has_gamma = job.name in ("cir", "compound_loss")
    for implementation in ("threefry2x32",) if has_gamma else ("threefry2x32", "unsafe_rbg"):
        with jax.enable_x64(job.dtype == "float64"):
            key = jax.device_put(jax.random.key(0, impl=implementation), jax.devices(device)[0])
            function = jax.jit(partial(_simulate_with_jax, job, job.path_counts[device]))
            compiled = function.lower(key).compile()
        yield partial(compiled, key)


def create_torch_calls(job: Job, device: str, backend: str = "inductor") -> Calls:
    """Several steps share a compiled function, so that their state stays in registers."""
    import torch

    path_count = job.path_counts[device]
    options = {"dtype": getattr(torch, job.dtype), "device": device}
    compile_function = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    xp = SimpleNamespace(
        exp=torch.exp, sqrt=torch.sqrt, maximum=torch.clamp_min, minimum=torch.clamp_max
    )

    def create_rng(size: int) -> Any:
        return SimpleNamespace(
            standard_normal=lambda: torch.randn(size, **options),
            standard_gamma=lambda shape: torch._standard_gamma(
                torch.full((1,), shape, **options).expand(size)
            ),
        )

    rng, claim_rng = create_rng(path_count), create_rng(capacity := _get_claim_capacity(path_count))

    def sum_payoffs(state: State) -> Any:
        payoffs = job.compute_payoff(xp, state)
        return torch.stack([payoffs.sum(), (payoffs * payoffs).sum()])

    def run_losses() -> Any:
        rates = torch.full((1,), cases.CLAIM_RATE, **options).expand(path_count)
        stops = torch.poisson(rates).long().cumsum(0)
        (claims,) = job.advance_state(xp, claim_rng, job.initial_state)
        totals = torch.cat([claims.new_zeros(1), claims]).cumsum(0, dtype=torch.float64)
        totals = totals[stops.clamp_max(capacity)]
        return sum_payoffs((torch.diff(totals, prepend=totals.new_zeros(1)),))

    if job.step_count is None:
        yield compile_function(run_losses)
    elif job.step_count == 1:
        yield compile_function(lambda: sum_payoffs(job.advance_state(xp, rng, job.initial_state)))
    else:
        fused_count = _MAX_FUSED_STEP_COUNT // (1 if job.name == "asian" else 2)
        advance_steps = compile_function(lambda x: _advance_steps(job, xp, rng, x, fused_count))
        initial_state = tuple(torch.full((path_count,), x, **options) for x in job.initial_state)

        def run_paths() -> Any:
            state = initial_state
            for _ in range(job.step_count // fused_count):
                state = advance_steps(state)
            return sum_payoffs(state)

        yield run_paths


def build_job_module(path: Path, architecture: str, is_fast_math: bool) -> Path:
    """Compile whole_jobs.cu to `path`, with the jobs' parameters as macros."""
    macros = {k: x for k, x in vars(cases).items() if k.isupper() and type(x) in (int, float)}
    return build_cuda_module("whole_jobs.cu", path, architecture, is_fast_math, macros)


def create_cuda_calls(path: Path, job: Job, device: str) -> Calls:
    """Yield a launch of the job's kernel in the module at `path`, for several grid sizes."""
    import cupy

    kernel = cupy.RawModule(path=str(path)).get_function(job.name)
    sums = cupy.zeros(2)
    arguments = sums, np.int64(job.path_counts[device]), np.uint64(0)

    def run_job(block_count: int) -> Any:
        sums.data.memset_async(0, sums.nbytes)
        kernel((block_count,), (BLOCK_SIZE,), arguments)
        return sums

    yield from (partial(run_job, block_count) for block_count in list_block_counts())
