"""KeyboardInterrupt at each delivery point: Python function entry and C function return."""

import copy
import itertools
import pickle
import queue
import signal
import sys
import threading
import time

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.dispatch_paths import OpaqueInt
from helpers.generator_factories import GENERATOR_FACTORIES, get_generator_state
from helpers.subprocesses import run_in_subprocess

import isorand
from isorand._core.backends.cpu import thread_pool

LARGE_SIZE = 2**19 + 1  # large enough to be split across threads


def run_with_interrupt(call, should_interrupt):
    """Run `call`, and return whether KeyboardInterrupt was injected into it.

    `should_interrupt` is called at each delivery point with the C function that returned, or with
    None on entry to a Python function.
    """
    interrupt_events = []

    def handle_profile_event(frame, event, function):
        if event in ("call", "c_return") and should_interrupt(function):
            interrupt_events.append(event)
            raise KeyboardInterrupt

    try:
        sys.setprofile(handle_profile_event)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(interrupt_events)


def create_point_predicate(point_index):
    counter = itertools.count()
    return lambda _: next(counter) == point_index


def check_all_interrupt_points(create_generator, draw):
    """Check that each interrupt leaves a usable state from before or after the draw."""
    reference = create_generator()
    valid_states = [(get_generator_state(reference), draw(reference)) for _ in range(2)]
    for point_index in itertools.count():
        generator = create_generator()
        if not run_with_interrupt(lambda g=generator: draw(g), create_point_predicate(point_index)):
            assert point_index > 3
            return
        actual_state = get_generator_state(generator)
        expected = [values for state, values in valid_states if state == actual_state]
        assert expected, f"interrupt at point {point_index} left a partially updated state"
        assert_bitwise_equal(draw(generator), expected[0])


def check_interrupts_for_all_generators():
    for name, (create_generator, draw) in GENERATOR_FACTORIES.items():
        prototype = create_generator()
        sizes = [9, OpaqueInt(9)]  # for the native dispatcher, and for its Python handler
        for size in [*sizes, LARGE_SIZE] if name in ("numbers", "xorwow") else sizes:
            check_all_interrupt_points(
                lambda m=prototype: copy.copy(m), lambda g, d=draw, n=size: d(g, n)
            )

    def create_warm_plan():
        plan = isorand.Plan("random", size=9, dtype="float64", seed=1)
        plan.run(np.empty(9))
        return plan

    check_all_interrupt_points(create_warm_plan, lambda p: p.run(np.empty(9)))
    check_all_interrupt_points(create_warm_plan, lambda p: p.run(np.empty(18)[::2]))
    # Native code does not read a subclass.
    check_all_interrupt_points(create_warm_plan, lambda p: p.run(np.empty(9).view(np.memmap)))


def test_interrupted_draw_is_atomic():
    run_in_subprocess(check_interrupts_for_all_generators, timeout=300)


@pytest.mark.parametrize("size", [9, 10**5])
def test_interrupt_after_native_draw_leaves_complete_output_and_advanced_offset(size):
    rng, out = isorand.default_rng(1), np.zeros(size)
    expected = isorand.default_rng(1).random(out=np.empty(2 * size))
    assert run_with_interrupt(lambda: rng.random(out=out), lambda f: f and f.__name__ == "dispatch")
    assert_bitwise_equal(np.concatenate([out, rng.random(size)]), expected)


def check_interrupted_parallel_chunks():
    caller_thread_id = threading.get_ident()
    for point_index in itertools.count():
        started, finished, worker_started = [], [], queue.SimpleQueue()

        def run_chunk(i, started=started, finished=finished, worker_started=worker_started):
            if threading.get_ident() == caller_thread_id:
                worker_started.put(worker_started.get())
                return
            started.append(i)
            worker_started.put(i)
            time.sleep(0.01)
            finished.append(i)

        was_interrupted = run_with_interrupt(
            lambda: thread_pool.run_parallel_chunks(run_chunk, 3, 2),
            create_point_predicate(point_index),
        )
        assert started == finished, f"interrupt at point {point_index} left a chunk running"
        if not was_interrupted:
            return


def test_interrupt_joins_running_workers():
    run_in_subprocess(check_interrupted_parallel_chunks, timeout=120)


def inject_sigint_in_first_chunk(handler):
    original = thread_pool.run_parallel_chunks

    def run_chunks_with_signal(run_chunk, *arguments):
        def signal_and_run_chunk(chunk_index):
            if chunk_index == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            run_chunk(chunk_index)

        thread_pool.run_parallel_chunks = original
        original(signal_and_run_chunk, *arguments)

    thread_pool.run_parallel_chunks = run_chunks_with_signal
    signal.signal(signal.SIGINT, handler)


def check_sigint_during_large_fill(thread_count):
    rng, out = isorand.default_rng(0, threads=int(thread_count)), np.zeros(2**28)
    inject_sigint_in_first_chunk(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        rng.gamma(0.5, out=out)
    assert (out[-1], rng.offset) == (0, 0)
    assert_bitwise_equal(rng.gamma(0.5, size=3), isorand.default_rng(0).gamma(0.5, size=3))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_sigint_stops_fill_and_restores_offset(thread_count):
    run_in_subprocess(check_sigint_during_large_fill, thread_count)


def use_generator_in_signal_handler():
    rng, out = isorand.default_rng(0, threads=1), np.empty(2**21)
    inject_sigint_in_first_chunk(
        lambda *_: print(pickle.loads(pickle.dumps(rng)).random() == rng.random())
    )
    rng.gamma(0.5, out=out)
    print(rng.offset - out.size)


def test_signal_handler_can_pickle_and_use_generator_during_draw():
    assert run_in_subprocess(use_generator_in_signal_handler, timeout=60).split() == ["True", "1"]


def interrupt_compilation():
    rng = isorand.default_rng(0)
    for point_index in (4**i for i in itertools.count()):
        if not run_with_interrupt(lambda: rng.bits(1), create_point_predicate(point_index)):
            break
        rng.offset = 0
    print(point_index > 1000, isorand.default_rng(0).bits(1)[0])


def test_interrupted_compilation_can_be_retried(tmp_path):
    assert (
        run_in_subprocess(interrupt_compilation, ISORAND_CACHE_DIR=tmp_path) == f"True {0x6627E8D5}"
    )
