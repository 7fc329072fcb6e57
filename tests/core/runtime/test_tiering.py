"""The unoptimized tier: its values and errors, what it compiles, and promotion.

The other tests run with ISORAND_TIER=optimized.
"""

import itertools
import os
import re
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, get_numpy_dtype
from helpers.compound_cases import COMPOUND_CASES
from helpers.devices import Device
from helpers.dispatch_paths import expect_native_hits
from helpers.float_modes import use_float_modes
from helpers.sampler_cases import (
    CASES,
    CUSTOM_KERNEL_CASES,
    compute_digest,
    draw_layout_cases,
    draw_pinned_case,
    load_pinned_digests,
)
from helpers.subprocesses import run_in_subprocess, run_python

import isorand
from isorand import debug
from isorand._core.backends import kernel_cache
from isorand._core.backends.cpu import native
from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.runtime import tiering

CPU = Device("cpu")
PROMOTION_CALL_COUNT = 512


@contextmanager
def use_unoptimized_tier():
    debug.clear_plan_cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiering, "get_tier", lambda: "unoptimized")
        yield
    native_hits = debug.get_plan_cache_info().native_hits
    debug.clear_plan_cache()
    assert not native_hits


@pytest.mark.parametrize("case", CASES, ids=str)
def test_pinned_digest(case):
    with use_unoptimized_tier():
        assert compute_digest(draw_pinned_case(case, CPU)) == load_pinned_digests()[str(case)]


@pytest.mark.parametrize("name", COMPOUND_CASES)
def test_pinned_compound_digest(name):
    with use_unoptimized_tier():
        assert compute_digest(CUSTOM_KERNEL_CASES[name](CPU)) == load_pinned_digests()[name]


def test_pinned_layout_digests():
    with use_unoptimized_tier():
        for name, samples in draw_layout_cases(CPU).items():
            assert compute_digest(samples) == load_pinned_digests()[name]


def test_float_mode_keeps_digest():
    (case,) = (case for case in CASES if str(case) == "normal(0,1e-39):float32")
    with use_unoptimized_tier(), use_float_modes("flush", "upward"):
        samples = draw_pinned_case(case, CPU)
    assert compute_digest(samples) == load_pinned_digests()[str(case)]


@pytest.mark.parametrize("dtype", DTYPES_BY_NAME)
def test_array_dtypes_match_scalars(dtype):
    kind = DTYPES_BY_NAME[dtype].kind
    extreme = {"f": -96, "i": DTYPES_BY_NAME[dtype].min_value}.get(kind)
    numbers = [0, 1, extreme or DTYPES_BY_NAME[dtype].max_value]
    array, out_dtype = np.array(numbers, get_numpy_dtype(dtype)), "int64" if extreme else "uint64"
    with use_unoptimized_tier():
        rng = isorand.default_rng(0)
        assert rng.normal(array, 0).tolist() == list(map(float, numbers))
        assert rng.integers(array, array, dtype=out_dtype, endpoint=True).tolist() == numbers


def draw_in_place(rng, array):
    return rng.standard_gamma(array, out=array)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(out=np.zeros((20, 33)).T),
        lambda rng: rng.normal(out=np.zeros((4, 6, 10))[::-1, 1::2, ::3]),
        lambda rng: rng.normal(size=(3, 1000), shard=np.s_[1:, 7:700]),
        lambda rng: rng.fold_in(np.arange(6).reshape(2, 3)).bernoulli(0.3, (2, 3, 5)),
        lambda rng: draw_in_place(rng, np.linspace(0, 3, 40).reshape(5, 8).T),
        lambda rng: rng.standard_gamma(np.array([1, -1, np.nan, 2]), check=False),
        lambda rng: rng.integers(np.array([1, 2.5, 9]), 5, check=False),
    ],
    ids=["transposed", "strided", "shard", "keys", "in place", "NaN sentinel", "-1 sentinel"],
)
def test_layouts_match_optimized_tier(draw):
    def draw_at_offsets():
        for offset in (0, 3, 2**34 - 2):
            rng = isorand.default_rng(5)
            rng.offset = offset
            yield draw(rng).tobytes(), rng.offset

    expected = list(draw_at_offsets())
    with use_unoptimized_tier():
        assert list(draw_at_offsets()) == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, _: rng.normal(0, -1),
        lambda rng, _: rng.integers(np.array([1, 2.5, 9]), 5),
        lambda rng, _: rng.integers(np.array([1, 5.0, 9]), 5),
        lambda rng, array: rng.standard_gamma(array),
        draw_in_place,
        lambda rng, _: rng.choice(0),
        lambda rng, _: rng.choice(2, p=[0.5, 0.6]),
        lambda rng, _: rng.multinomial(3, [0.5, -0.1, 0.6]),
        lambda rng, _: rng.dirichlet([1.0, -1.0]),
        lambda rng, _: rng.multivariate_normal([0, 0], [[1.0, 2], [2, 1]], check_valid="raise"),
    ],
)
def test_errors_match_optimized_tier(draw):
    rng, array = isorand.default_rng(0), np.ones((5, 8)).T
    array[6, 1], array[2, 4] = -2, -3  # memory order and C order find different elements first
    original = array.copy()
    with pytest.raises(ValueError) as expected:
        draw(rng, array)
    with use_unoptimized_tier(), pytest.raises(ValueError, match=re.escape(str(expected.value))):
        draw(rng, array)
    assert rng.offset == 0
    assert_bitwise_equal(array, original)


def test_reductions_match_optimized_tier():
    """The sampler's kernel is always optimized, but those that merge its results are not."""
    sampler = isorand.define_sampler(lambda rng, scale: scale * rng.random())

    def compute_reductions():
        rng, scales = isorand.default_rng(0), np.array([1.0, 2.0, 3.0])
        moments = rng.compute_moments(sampler, scales, sample_count=20_000)
        counts, _ = rng.compute_histogram(sampler, 2.0, sample_count=999, bins=7, range=(0, 2))
        return [x.tobytes() for x in (moments.mean, moments.variance, counts)]

    expected = compute_reductions()
    with use_unoptimized_tier():
        assert compute_reductions() == expected


def record_compilations(before_optimizing=lambda: None):
    """Return a list that receives `is_optimized` for each module that is compiled from now on."""
    levels, compile_object_code = [], native.compile_object_code

    def compile_and_record(module, cpu):
        levels.append(cpu.is_optimized)
        if cpu.is_optimized:
            before_optimizing()
        return compile_object_code(module, cpu)

    native.compile_object_code = compile_and_record
    return levels


def run_with_tiers(function, cache_directory):
    return run_in_subprocess(function, ISORAND_CACHE_DIR=cache_directory, ISORAND_TIER="")


def check_promotions():
    levels, rng, ramp = record_compilations(), isorand.default_rng(0), np.arange(1, 7)
    rng.uniform(0, 9)
    assert levels == [False] * 3  # the runtime, the generic loop and the sampler
    for low, high in itertools.product([0, ramp, ramp[::-1] / 2], [9, 9 + ramp[:, None]]):
        rng.uniform(low, high, (6, 6))
    rng.uniform(out := np.ones(6), 9, out=out)
    assert len(levels) == 3

    samples = [isorand.default_rng(0).random() for _ in range(PROMOTION_CALL_COUNT - 1)]
    assert not any(levels)
    assert samples == [isorand.default_rng(0).random()] * len(samples)
    assert any(levels)
    levels.clear()
    rng.random()  # caches the native entry
    with expect_native_hits():
        rng.random()
    assert not levels

    rng.bits(2**18)
    assert levels == [True]
    for size in (2**17, 2**17 - 512, 512):
        rng.bits(size, dtype="uint64")
    assert levels == [True, False, True]


def check_cached_kernel_is_used_at_once():
    levels, rng = record_compilations(), isorand.default_rng(0)
    rng.random(), rng.random()
    with expect_native_hits():
        rng.random()
    assert not levels


def test_promotion_by_calls_by_work_and_from_disk(tmp_path):
    run_with_tiers(check_promotions, tmp_path)
    run_with_tiers(check_cached_kernel_is_used_at_once, tmp_path)


def count_optimized_modules():
    """Print the count after 63 calls and after 64."""
    levels, rng = record_compilations(), isorand.default_rng(0)
    for call_count in (63, 1):
        for _ in range(call_count):
            rng.random()
        print(sum(levels), end=" ")


def test_second_process_promotes_recurring_kernel(tmp_path):
    outputs = [run_with_tiers(count_optimized_modules, tmp_path) for _ in range(2)]
    assert outputs == ["0 0", "0 3"]  # the runtime, the dispatcher and the kernel


def test_read_only_cache_promotes_no_recurring_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    assert [kernel_cache.record_use(spec) for spec in ("a", "b", "a")] == [False, False, True]
    monkeypatch.setattr(os, "access", lambda *_: False)  # a directory's mode does not stop root
    assert not kernel_cache.record_use("a")


def draw_repeatedly(rng, samples):
    samples.extend([rng.random() for _ in range(PROMOTION_CALL_COUNT)])


def check_threads_and_fork_during_promotion():
    is_promoting, rng, samples = threading.Event(), isorand.default_rng(0), []
    levels = record_compilations(is_promoting.set)
    threads = [threading.Thread(target=draw_repeatedly, args=(rng, samples)) for _ in range(4)]
    for thread in threads:
        thread.start()
    assert is_promoting.wait(100)
    if not os.fork():
        is_correct = False
        try:
            offset = rng.offset
            is_correct = rng.random() == isorand.default_rng(0).random(offset + 1)[-1]
        finally:
            os._exit(int(not is_correct))
    for thread in threads:
        thread.join()
    assert os.wait()[1] == 0
    assert sum(levels) == 3  # the runtime, the dispatcher and the kernel, once each
    assert sorted(samples) == sorted(isorand.default_rng(0).random(len(samples)))


@pytest.mark.posix
def test_threads_and_fork_during_promotion(tmp_path):
    run_with_tiers(check_threads_and_fork_during_promotion, tmp_path)


def check_interrupted_promotion():
    errors, rng, samples = [KeyboardInterrupt], isorand.default_rng(0), []

    def raise_once():
        if errors:
            raise errors.pop()

    record_compilations(raise_once)
    with pytest.raises(KeyboardInterrupt):
        draw_repeatedly(rng, samples)
    assert rng.offset == PROMOTION_CALL_COUNT - 1
    assert rng.random() == isorand.default_rng(0).random(PROMOTION_CALL_COUNT)[-1]
    assert not errors


def test_interrupted_promotion_is_repeated(tmp_path):
    run_with_tiers(check_interrupted_promotion, tmp_path)


def start_promotion_in_daemon_thread():
    """Return a function for `atexit` that prints the optimized modules and draws again."""
    is_promoting, rng = threading.Event(), isorand.default_rng(0)
    levels = record_compilations(is_promoting.set)
    rng.bits()
    threading.Thread(target=draw_repeatedly, args=(rng, []), daemon=True).start()
    assert is_promoting.wait(100)

    def report_at_exit():
        print(sum(levels), end=" ")
        for _ in range(PROMOTION_CALL_COUNT):
            rng.bits()
        print(sum(levels))

    return report_at_exit


def test_exit_waits_for_promotion_and_starts_no_other(tmp_path):
    # A handler that is registered before the import runs after isorand's.
    code = f"""
import atexit, runpy
atexit.register(lambda: report_at_exit())
report_at_exit = (module := runpy.run_path({__file__!r}))["start_promotion_in_daemon_thread"]()
"""
    assert run_python(code, ISORAND_CACHE_DIR=tmp_path, ISORAND_TIER="auto") == "3 3"


def test_invalid_tier(monkeypatch):
    monkeypatch.setenv("ISORAND_TIER", "fast")
    with pytest.raises(ValueError, match=r"ISORAND_TIER must be .*'fast'"):
        tiering.get_tier.__wrapped__()
