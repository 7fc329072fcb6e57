"""Generators of JAX arrays and their NumPy references. Import this only in a subprocess."""

import jax
import jax.numpy as jnp

import isorand

SEED = 7


def create_rng(key=SEED, **settings):
    return isorand.default_rng(key, xp=jnp, **settings)


def create_reference_rng(key=SEED, **settings):
    return isorand.default_rng(key, **{"dtype": "float32", **settings})


def draw_under_jit(draw, *arguments):
    """Return `draw(rng, *arguments)`, with a traced key and traced arguments."""
    return jax.jit(lambda key, *x: draw(create_rng(key), *x))(jax.random.key(SEED), *arguments)
