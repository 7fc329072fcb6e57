"""Threads that share a generator never repeat a position.

This script needs only NumPy and isorand, so that it also runs on free-threaded Python:

    python tests/helpers/thread_stress.py [ITERATION_COUNT]
"""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

import isorand
from isorand.debug import clear_plan_cache


class _OpaqueInt(int):
    """As a size or an offset, it sends a call to the dispatcher's Python handler."""


def run_concurrently(functions, iteration_count):
    """Call each function repeatedly on its own thread, and return all the words they return."""
    barrier = threading.Barrier(len(functions))

    def call_repeatedly(function):
        barrier.wait()
        return [function() for _ in range(iteration_count)]

    with ThreadPoolExecutor(len(functions)) as executor:
        results = itertools.chain.from_iterable(executor.map(call_repeatedly, functions))
        return np.concatenate([np.array(x, "uint64", ndmin=1) for x in results if x is not None])


def assert_no_repeats(words):
    repeat_count = words.size - np.unique(words).size
    assert not repeat_count, f"{repeat_count} of {words.size} words are repeats"


def assert_stream_prefix(words, offset):
    """Assert that `words` are the first `offset` words of seed 1, in any order."""
    assert_no_repeats(words)
    assert words.size == offset, f"{words.size} words advanced the offset to {offset}"
    expected = isorand.default_rng(1).bits(offset, "uint64")
    assert np.array_equal(np.sort(words), np.sort(expected))


def create_draws(rng):
    return [
        lambda: rng.bits(dtype="uint64"),
        lambda: rng.bits(3, "uint64"),
        lambda: rng.bits(out=np.empty(10, "uint64")[::2]),
        lambda: rng.bits(_OpaqueInt(2), "uint64"),
    ]


def check_shared_generator(iteration_count):
    rng = isorand.default_rng(1)
    assert_stream_prefix(run_concurrently(create_draws(rng), iteration_count), rng.offset)


def check_draws_without_gil(iteration_count):
    rng = isorand.default_rng(1)
    words = run_concurrently(4 * [lambda: rng.bits(5000, "uint64")], iteration_count // 200)
    assert_stream_prefix(words, rng.offset)


def check_shared_plan(iteration_count):
    plan = isorand.Plan("bits", size=3, dtype="uint64", seed=1)

    def run_at_offset():
        for offset in (0, _OpaqueInt(0)):
            plan.run(np.empty(3, "uint64"), offset=offset)

    runs = 3 * [lambda: plan.run(np.empty(3, "uint64"))]
    runs += [lambda: plan.run(np.empty(6, "uint64")[::2]), run_at_offset]
    assert_stream_prefix(run_concurrently(runs, iteration_count), plan.offset)


def check_shared_workspace(iteration_count):
    parameters = {"mean": [0, 0, 0], "cov": np.eye(3), "size": 20_000, "dtype": "float64"}
    plan = isorand.Plan("multivariate_normal", seed=1, threads=1, **parameters)
    workspace = np.empty(plan.workspace_size // 8 + 1)

    def create_run(offset):
        expected = plan.run(np.empty(plan.shape), offset=offset, workspace=workspace)
        out = np.empty(plan.shape)
        return lambda: np.array_equal(plan.run(out, offset=offset, workspace=workspace), expected)

    assert run_concurrently([create_run(i) for i in range(4)], iteration_count // 100).all()


def check_shared_shuffled_array(iteration_count):
    rng, items = isorand.default_rng(1), np.arange(50_000)

    def permute_in_place():
        return rng.permuted(items, out=items).size

    run_concurrently(3 * [lambda: rng.shuffle(items)] + [permute_in_place], iteration_count // 100)
    assert_no_repeats(items)


def check_shared_bit_generator(iteration_count):
    rng = isorand.default_rng(1)
    numpy_rng = np.random.Generator(rng.bit_generator)
    draws = 2 * [lambda: numpy_rng.integers(2**64, size=3, dtype="uint64")] + create_draws(rng)
    assert_stream_prefix(run_concurrently(draws, iteration_count), rng.offset)


def check_concurrent_rollbacks(iteration_count):
    rng, invalid_scale = isorand.default_rng(1), np.array([1.0, -1.0])
    rng.normal(0, np.ones(2))

    def draw_invalid():
        with suppress(ValueError):
            rng.normal(0, invalid_scale)

    words = run_concurrently([draw_invalid, draw_invalid, *create_draws(rng)], iteration_count // 4)
    assert_no_repeats(words)
    assert np.isin(words, isorand.default_rng(1).bits(rng.offset, "uint64")).all()


def check_concurrent_cache_clearing(iteration_count):
    rng = isorand.default_rng(1)
    words = run_concurrently([clear_plan_cache, *create_draws(rng)], iteration_count // 4)
    assert_stream_prefix(words, rng.offset)


def check_concurrent_seeding(iteration_count):
    """A draw that paired one seed's key with another's offset would leave a gap or a repeat."""
    rng, seeds = isorand.default_rng(0), itertools.count(1)
    words = run_concurrently([lambda: rng.seed(next(seeds)), *create_draws(rng)], iteration_count)
    assert_no_repeats(words)
    remaining = set(words.tolist())
    for seed in range(iteration_count + 1):
        reference = isorand.default_rng(seed)
        while (word := reference.bits(dtype="uint64")) in remaining:
            remaining.remove(word)
    assert not remaining, f"{len(remaining)} words are in no prefix of a seed's stream"


def main(iteration_count=20_000):
    sys.setswitchinterval(1e-6)
    for check in (
        check_shared_generator,
        check_draws_without_gil,
        check_shared_plan,
        check_shared_workspace,
        check_shared_shuffled_array,
        check_shared_bit_generator,
        check_concurrent_rollbacks,
        check_concurrent_cache_clearing,
        check_concurrent_seeding,
    ):
        check(int(iteration_count))
        print(f"{check.__name__}: passed", flush=True)
    print(f"GIL enabled: {getattr(sys, '_is_gil_enabled', lambda: True)()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
