"""Type checkers must accept this program, and report each line that has a `type: ignore`."""

from types import ModuleType
from typing import Any, assert_type

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import torch
from dask.delayed import Delayed
from numpy.typing import NDArray

import isorand
import isorand.dask
from isorand import DeviceArray, Generator, curand, default_rng, qmc


def check_array_library(module: ModuleType, device: str) -> None:
    assert_type(default_rng(), Generator[NDArray[Any]])
    assert_type(default_rng(1, xp=np, device="cpu", dtype="float32"), Generator[NDArray[Any]])
    assert_type(default_rng(1, xp="numpy", engine="ars"), Generator[NDArray[Any]])
    assert_type(default_rng(1, xp=torch, device=device), Generator[torch.Tensor])
    assert_type(default_rng(jnp.zeros(2), xp=jnp).normal(), jax.Array)
    assert_type(default_rng(1, xp=jnp), Generator[jax.Array])
    assert_type(default_rng(1, device="cuda"), Generator[DeviceArray])
    assert_type(default_rng(1, device=device), Generator[Any])
    assert_type(default_rng(1, xp="torch"), Generator[Any])
    assert_type(default_rng(default_rng(xp=torch)), Generator[torch.Tensor])
    assert_type(Generator(1), Generator[NDArray[Any]])
    assert_type(Generator(1, xp=torch, threads=2), Generator[torch.Tensor])
    default_rng(1, xp=module).normal(size=3)
    default_rng(1, thread=2)  # type: ignore


def check_numpy_scalars(rng: Generator[NDArray[Any]], items: NDArray[np.int8]) -> None:
    assert_type(default_rng().normal(), float)
    assert_type(rng.gamma(2, scale=np.float32(1), dtype="float32"), float)
    assert_type(rng.random(), float)
    assert_type(rng.poisson(3.0), int)
    assert_type(rng.poisson(3.0, dtype="float32"), Any)
    assert_type(rng.bernoulli(), bool)
    assert_type(rng.integers(10), np.int64)
    assert_type(rng.choice(10), int)
    assert_type(rng.choice(items), Any)
    assert_type(rng.categorical([0.5, 0.5]), Any)
    assert_type(rng.bytes(4), bytes)


def check_numpy_arrays(rng: Generator[NDArray[Any]], means: NDArray[np.float64]) -> None:
    assert_type(rng.normal(size=3), NDArray[Any])
    assert_type(rng.normal(0, 1, (2, 3)), NDArray[Any])
    assert_type(rng.random(1e6), NDArray[Any])
    assert_type(rng.normal(means), NDArray[Any])
    assert_type(rng.normal(scale=[1.0, 2.0]), NDArray[Any])
    assert_type(rng.integers(0, 10, 5, "uint8"), NDArray[Any])
    assert_type(rng.choice(["a", "b"], 5), NDArray[Any])
    assert_type(rng.permutation(5), NDArray[Any])
    assert_type(rng.dirichlet([1, 1]), NDArray[Any])
    assert_type(rng.normal(size=10, shard=np.s_[2:]), NDArray[Any])


def check_tensors(rng: Generator[torch.Tensor], sampler: isorand.Sampler) -> None:
    assert_type(rng.normal(), torch.Tensor)
    assert_type(rng.integers(5, size=3, dtype=torch.int32), torch.Tensor)
    assert_type(rng.categorical(logits=torch.zeros(3), top_k=2), torch.Tensor)
    assert_type(rng.draw_samples(sampler, 1.0, strike=2.0, size=3), torch.Tensor)
    assert_type(rng.compute_moments(sampler, sample_count=1e6), isorand.Moments)


def check_tokens(rng: Generator[torch.Tensor], x: torch.Tensor, array: NDArray[np.int8]) -> None:
    assert_type(rng.draw_tokens(x, top_k=5), tuple[torch.Tensor, torch.Tensor])
    assert_type(rng.verify_draft_tokens(x, None, x), tuple[torch.Tensor, torch.Tensor])
    assert_type(isorand.compute_token_probabilities(x, top_p=0.9), torch.Tensor)
    assert_type(isorand.compute_token_probabilities(array), NDArray[Any])
    assert_type(isorand.compute_token_probabilities([1.0, 2.0], log=True), NDArray[Any])
    assert_type(isorand.compute_token_probabilities(array, out=x), torch.Tensor)
    assert_type(isorand.multinomial_counts([0.5, 1.0], x), torch.Tensor)


def check_out_and_items(
    rng: Generator[NDArray[Any]], array: NDArray[np.float32], optional: torch.Tensor | None
) -> None:
    tensor = torch.zeros(3)
    assert_type(rng.normal(out=tensor), torch.Tensor)
    assert_type(rng.normal(array, 1, out=array), NDArray[np.float32])
    assert_type(rng.random(None, None, tensor), torch.Tensor)
    assert_type(default_rng(xp=torch).gamma(2, out=array), NDArray[np.float32])
    assert_type(default_rng(xp=torch).normal(size=3, out=optional), torch.Tensor)
    assert_type(rng.permutation(tensor), torch.Tensor)
    assert_type(rng.choice(tensor, 2), torch.Tensor)
    plan = isorand.Plan("random", size=3, dtype="float32", seed=1)
    assert_type(plan.run(tensor), torch.Tensor)


def check_children(rng: Generator[NDArray[Any]], torch_rng: Generator[torch.Tensor]) -> None:
    assert_type(rng.fold_in(1, "layer").normal(), float)
    assert_type(rng.fold_in([1, 2]).normal(), Any)
    assert_type(torch_rng.fold_in(torch.arange(3)).normal(), torch.Tensor)
    assert_type(torch_rng.spawn(2), list[Generator[torch.Tensor]])


def check_unknown_library(rng: Generator, tensor: torch.Tensor) -> np.random.Generator:
    assert_type(rng.normal(), Any)
    assert_type(rng.normal(size=3), Any)
    assert_type(rng.normal(out=tensor), torch.Tensor)
    check_unknown_library(default_rng(xp=torch), tensor)
    return default_rng()


def check_misuse(rng: Generator[NDArray[Any]], sampler: isorand.Sampler) -> None:
    rng.gamma()  # type: ignore
    rng.normal(mean=1.0)  # type: ignore
    rng.normal(size="3")  # type: ignore
    rng.normal(out=[0.0])  # type: ignore
    rng.gaussian()  # type: ignore
    check_tensors(rng, sampler)  # type: ignore


def check_qmc(tensor: torch.Tensor) -> None:
    assert_type(qmc.Sobol(2, bits=32, rng=1).random_base2(3), NDArray[Any])
    assert_type(qmc.Sobol(2).random_base2(3, out=tensor), torch.Tensor)
    assert_type(qmc.Halton(2, xp=torch).reset().normal(4, dtype="float32"), torch.Tensor)
    assert_type(qmc.Halton(2, xp=torch).integers(5, n=4), torch.Tensor)
    assert_type(qmc.LatinHypercube(2, strength=2, xp=jnp).random(9), jax.Array)
    assert_type(qmc.LatinHypercube(2).random(out=tensor), torch.Tensor)
    qmc.Halton(2, bits=32)  # type: ignore


def check_curand(tensor: torch.Tensor) -> None:
    assert_type(curand.Generator("xorwow", seed=1).bits(3), NDArray[Any])
    assert_type(curand.Generator(xp=torch, device="cuda").normal(3, 0, 2), torch.Tensor)
    assert_type(curand.Generator().uniform(out=tensor), torch.Tensor)


def check_dask(rng: isorand.dask.Generator, sampler: isorand.Sampler) -> None:
    assert_type(rng.normal(0, 1, (10, 10), chunks=(5, -1)), dask.array.Array)
    assert_type(rng.fold_in(1).gamma(rng.random(10), chunks="1 MiB"), dask.array.Array)
    assert_type(rng.draw_samples(sampler, size=10), dask.array.Array)
    assert_type(rng.compute_moments(sampler, sample_count=10), Delayed)
    rng.normal(size=3, shard=slice(1))  # type: ignore
    rng.permutation(5)  # type: ignore
