"""Forking while another thread holds the locks of a draw or a compilation."""

import copy
import os
import signal
import threading

import numpy as np
from helpers.arrays import assert_bitwise_equal
from helpers.generator_factories import GENERATOR_FACTORIES
from helpers.subprocesses import run_in_subprocess

import isorand
from isorand._core.backends.cpu import native
from isorand._core.runtime.linked_plan import LinkedPlan


def fork_during_draw(
    draw, check_child, owner=LinkedPlan, function_name="execute_in_chunks", timeout=None
):
    """Run `check_child` in a process forked while another thread runs `draw`.

    That thread pauses at its first call of `owner.<function_name>`, with its locks held, until
    the fork completes or `timeout` seconds elapse.
    """
    original = getattr(owner, function_name)
    call_reached = threading.Event()
    fork_done = threading.Event()

    def pause_and_call(*arguments, **keywords):
        setattr(owner, function_name, original)
        call_reached.set()
        fork_done.wait(timeout)
        return original(*arguments, **keywords)

    setattr(owner, function_name, pause_and_call)
    (thread := threading.Thread(target=draw)).start()
    assert call_reached.wait(100)
    if not os.fork():
        signal.alarm(100)
        try:
            check_child()
            os._exit(0)
        finally:
            os._exit(1)
    fork_done.set()
    thread.join()
    assert os.wait()[1] == 0


def check_fork_for_all_generators():
    size = 2**21  # large enough that Python distributes the chunks
    for create_generator, draw in GENERATOR_FACTORIES.values():
        generator, _ = create_generator(), draw(create_generator(), 9)

        def check_child(generator=generator, draw=draw):
            reference = copy.copy(generator)
            assert_bitwise_equal(draw(generator, 9), draw(reference, 9))

        fork_during_draw(lambda g=generator, d=draw: d(g, size), check_child)

    plan, out = isorand.Plan("random", size=size, dtype="float64", seed=1), np.empty(size)
    expected_second_run = isorand.default_rng(1).random((2, size))[1]
    fork_during_draw(
        lambda: plan.run(out), lambda: assert_bitwise_equal(plan.run(out), expected_second_run)
    )


def test_fork_during_draw_leaves_generator_usable_in_child():
    run_in_subprocess(check_fork_for_all_generators)


def check_fork_during_compilation():
    rng = isorand.default_rng(0, threads=2)

    def check_child():
        assert abs(rng.normal(size=2**21).std() - 1) < 0.01

    # os.fork blocks until the compilation ends, so the paused thread must resume on a timeout.
    fork_during_draw(
        lambda: rng.gamma(2.0, size=9), check_child, native, "compile_object_code", timeout=0.5
    )


def test_fork_during_compilation_leaves_compiler_usable_in_child(tmp_path):
    run_in_subprocess(check_fork_during_compilation, ISORAND_CACHE_DIR=tmp_path)
