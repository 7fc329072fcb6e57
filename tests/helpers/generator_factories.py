"""A constructor and a sampling call for each generator class, for the fault injection tests."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import isorand
from isorand import curand, qmc


class GeneratorFactory(NamedTuple):
    create_generator: Callable  # (xp) -> generator
    draw_samples: Callable  # (generator, size) -> array


def get_generator_state(generator):
    """Return `generator.state`, or the offset of a `Plan`, which has no other state."""
    return generator.offset if isinstance(generator, isorand.Plan) else generator.state


def _create_generator(xp=np):
    return isorand.default_rng(1, xp=xp, threads=3)


def _create_curand_factory(kind):
    def create_generator(xp=np):
        generator = curand.Generator(kind, xp=xp, threads=3)
        generator.normal(3)  # an odd count: the next call must first discard half of a normal pair
        return generator

    return GeneratorFactory(create_generator, lambda rng, size: rng.uniform(size))


def _create_qmc_factory(engine_class):
    return GeneratorFactory(
        lambda xp=np: engine_class(1, rng=1, xp=xp), lambda rng, size: rng.random(size, workers=3)
    )


GENERATOR_FACTORIES = {
    "numbers": GeneratorFactory(_create_generator, lambda rng, size: rng.random(size)),
    "a list": GeneratorFactory(_create_generator, lambda rng, size: rng.uniform([0.5], 1, size)),
    "rows": GeneratorFactory(
        lambda xp=np: _create_generator(xp).fold_in([5]), lambda rng, size: rng.random((1, size))
    ),
    "permutation": GeneratorFactory(_create_generator, lambda rng, size: rng.permutation(size)),
    "choice": GeneratorFactory(
        _create_generator, lambda rng, size: rng.choice([4, 5], size, p=[0.25, 0.75])
    ),
    "xorwow": _create_curand_factory("xorwow"),
    "mtgp32": _create_curand_factory("mtgp32"),
    "sobol64": _create_curand_factory("sobol64"),
    "Sobol": _create_qmc_factory(qmc.Sobol),
    "Halton": _create_qmc_factory(qmc.Halton),
    "LatinHypercube": _create_qmc_factory(qmc.LatinHypercube),
}
