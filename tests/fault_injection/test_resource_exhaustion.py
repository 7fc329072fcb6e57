"""Memory exhaustion, disk exhaustion and memory leaks."""

import copy
import gc
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.dispatch_paths import OpaqueInt
from helpers.generator_factories import GENERATOR_FACTORIES, get_generator_state
from helpers.guarded_memory import limit_address_space
from helpers.subprocesses import run_in_subprocess

import isorand
from isorand import cli, curand, qmc
from isorand._core.dispatch import plan_cache


def assert_size_rejected(factory, generator, size, error_types):
    reference = copy.copy(generator)
    with pytest.raises(error_types):
        factory.draw_samples(generator, size)
    assert get_generator_state(generator) == get_generator_state(reference)
    return reference


@pytest.mark.parametrize("name", GENERATOR_FACTORIES)
def test_oversized_draw_is_rejected(device, name):
    factory = GENERATOR_FACTORIES[name]
    generator = factory.create_generator(device.xp)
    factory.draw_samples(generator, 9)  # so that the next calls hit the plan cache
    for size in (2**47, 2**59, 2**61 + 1, 2**63, 10**30):
        reference = assert_size_rejected(
            factory, generator, size, (MemoryError, ValueError, OverflowError)
        )
    assert_bitwise_equal(factory.draw_samples(generator, 9), factory.draw_samples(reference, 9))


def test_size_overflowing_64_bits_is_rejected(device):
    rng = device.create_rng()
    rng.random(9)
    with pytest.raises((ValueError, OverflowError), match=r"too large|runs past"):
        rng.random((2**62 + 1, 4))
    assert rng.offset == 9


def test_dask_rejects_invalid_size_chunks_and_child_count():
    import isorand.dask

    rng = isorand.dask.default_rng(1)
    initial_state = rng.state
    for call, message in [
        (lambda: rng.random((2**32, 2**32)), "too large for a Dask array"),
        (lambda: rng.random(9, chunks=0), "chunks of length 0"),
        (lambda: rng.random(iter(int, 1)), "at most 64 axes"),
        (lambda: rng.spawn(10**9), "n_children must be at most"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
        assert rng.state == initial_state


def check_out_of_memory():
    for factory in GENERATOR_FACTORIES.values():
        generator = factory.create_generator()
        factory.draw_samples(generator, 9)
        with limit_address_space(2**26):
            reference = assert_size_rejected(factory, generator, 2**25, MemoryError)
        assert_bitwise_equal(factory.draw_samples(generator, 9), factory.draw_samples(reference, 9))

    rng, out = isorand.default_rng(1), np.empty(2**25, "int64")
    with limit_address_space(2**26), pytest.raises(MemoryError):
        rng.permutation(out.size, out=out)  # the workspace exceeds the limit
    assert rng.offset == 0


def test_out_of_memory_preserves_state():
    run_in_subprocess(check_out_of_memory)


def check_draw_when_thread_creation_fails():
    expected = isorand.default_rng(1, threads=1).bits(2**21)
    rng, out = isorand.default_rng(1, threads=4), np.zeros_like(expected)
    with limit_address_space(2**20):  # less than a thread's stack
        rng.bits(out=out)
    assert_bitwise_equal(out, expected)


def test_draw_succeeds_when_thread_creation_fails():
    run_in_subprocess(check_draw_when_thread_creation_fails)


def write_with_file_size_limit(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))  # less than any cache file
    sys.stderr = sys.stdout
    print(isorand.default_rng(0).bits(1)[0])
    print(cli.main(["sample", "bits", "-q", "--seed", "1", "-o", path]))


def test_full_disk_preserves_output_and_removes_temporary_files(tmp_path):
    (path := tmp_path / "x.npy").write_text("old")
    output_lines = run_in_subprocess(
        write_with_file_size_limit, path, ISORAND_CACHE_DIR=tmp_path
    ).splitlines()
    assert output_lines == [str(0x6627E8D5), "isorand: error: [Errno 27] File too large", "1"]
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {path: "old"}


def measure_memory_usage():
    """Return allocated blocks, references to None and True, and resident bytes.

    Generated code returns None and True, so a reference counting error in it changes their counts.
    """
    gc.collect()
    resident_page_count = int(Path("/proc/self/statm").read_text().split()[1])
    reference_count = sys.getrefcount(None) + sys.getrefcount(True)
    return np.array(
        [sys.getallocatedblocks(), reference_count, resident_page_count * os.sysconf("SC_PAGESIZE")]
    )


def check_repeated_calls_for_leaks():
    plan_cache.MAX_ENTRY_COUNT = 64  # each new Plan adds an entry until the cache is full
    rng, out, ones = isorand.default_rng(1, threads=2), np.empty(9), np.ones(9)
    plan = isorand.Plan("random", size=9, dtype="float64", seed=1)
    xorwow = curand.Generator()
    sobol = qmc.Sobol(1, rng=1)
    large_out = np.empty(2**18 + 1, "uint32")

    def call_with_invalid_bounds(i):
        with suppress(ValueError):
            rng.uniform(i, -1)

    for call_count, call in [
        (1_000_000, lambda i: rng.uniform(0, i)),
        (200_000, lambda i: rng.random(out=out)),
        (200_000, lambda i: plan.run(out)),
        (20_000, lambda i: rng.uniform(0, ones)),
        (5000, lambda i: rng.uniform(-i, ones)),
        (5000, lambda i: rng.uniform(-i, ones, OpaqueInt(9))),
        (5000, lambda i: rng.fold_in(i).random(9)),
        (5000, lambda i: rng.permutation(9)),
        (5000, call_with_invalid_bounds),
        (5000, lambda i: xorwow.uniform(9)),
        (5000, lambda i: sobol.random(9)),
        (2000, lambda i: isorand.Plan("random", size=9, dtype="float64", seed=i).run(out)),
        (2000, lambda i: rng.bits(out=large_out)),
    ]:
        for i in range(1024):
            call(i)
        initial_usage = measure_memory_usage()
        for i in range(1024, 1024 + call_count):
            call(i)
        growth = measure_memory_usage() - initial_usage
        assert (abs(growth) < [500, 500, 2**21]).all(), (call.__code__.co_firstlineno, growth)


def test_repeated_calls_do_not_leak():
    run_in_subprocess(check_repeated_calls_for_leaks)
