"""User-defined samplers that several test modules share, so that each kernel compiles once."""

import numpy as np

import isorand
from isorand._core.dispatch.sampler_signature import get_requested_dtype
from isorand._core.dtypes import FLOAT64


def trace_program(function, *arguments, dtype=None):
    """Return the program of a function or a sampler, without compiling it."""
    sampler = (
        function if isinstance(function, isorand.Sampler) else isorand.define_sampler(function)
    )
    return sampler.resolve_operation(arguments, get_requested_dtype(dtype, None), FLOAT64)[
        0
    ].program


@isorand.define_sampler
def sample_shifted_gamma(rng, shape, shift=1.0):
    """The fast path defers a few percent of these samples."""
    return rng.standard_gamma(shape) + shift


@isorand.define_sampler
def simulate_walk(rng, volatilities, step_count):
    """Return the end of a random walk with a table of volatilities, and its maximum."""

    def advance_walk(step, state):
        position, maximum = state
        position = position + volatilities[step] * rng.standard_normal()
        return position, np.maximum(maximum, position)

    return isorand.run_loop(step_count, advance_walk, (0.0, 0.0))


@isorand.define_sampler(max_iterations=1000)
def count_trials(rng, probability):
    """Return a geometric count, by a loop that never ends for a probability of 0."""
    _, count = isorand.run_while_loop(
        lambda state: ~state[0],
        lambda state: (rng.random() < probability, state[1] + 1),
        (False, 0),
    )
    return count


@isorand.define_sampler
def simulate_compound_loss(rng, claim_rate, shape):
    """Return a Poisson number of gamma claims, each of which is rejected if it is above 4."""

    def attempt_claim():
        claim = rng.standard_gamma(shape)
        return claim, claim <= 4

    def add_claim(_, total):
        return total + isorand.sample_until_accepted(attempt_claim)

    return isorand.run_loop(rng.poisson(claim_rate), add_claim, 0.0)
