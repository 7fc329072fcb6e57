"""Signal handlers and threads that share a generator never make it repeat a position."""

import itertools
import signal
import sys
from collections import UserList

import numpy as np
import pytest
from helpers import thread_stress
from helpers.subprocesses import run_in_subprocess

import isorand
from isorand.debug import clear_plan_cache

SIZE = 4
VALID_P, INVALID_P = np.array([0.5, 0.5]), np.array([1.5, -0.5])


class UnreadableArray(np.ma.MaskedArray):
    def __getitem__(self, key):
        raise ValueError("the items cannot be read")


class UnwritableList(UserList):
    def __setitem__(self, index, item):
        raise ValueError("the items cannot be written")


def create_generator_case(draw, valid_argument, invalid_argument):
    """Return a generator, a draw that fails, and a draw of words. The plan cache is warm."""
    rng = isorand.default_rng(1)
    draw(rng, valid_argument)
    return rng, lambda: draw(rng, invalid_argument), lambda: rng.bits(SIZE, "uint64")


def create_plan_case():
    high = np.full(SIZE, 2**62)
    plan = isorand.Plan("integers", size=SIZE, dtype="int64", seed=1, low=0, high=high)

    def run_with_bound(bound):
        previous_bound, high[0] = high[0], bound
        try:
            return plan.run(np.empty(SIZE, "int64"))
        finally:
            high[0] = previous_bound

    run_with_bound(2**62)
    return plan, lambda: run_with_bound(-1), lambda: run_with_bound(2**62)


CASES = {
    "choice with invalid p": lambda: create_generator_case(
        lambda rng, p: rng.choice(2, SIZE, p=p), VALID_P, INVALID_P
    ),
    "choice of items with invalid p": lambda: create_generator_case(
        lambda rng, p: rng.choice([4, 5], SIZE, p=p), VALID_P, INVALID_P
    ),
    "failing gather": lambda: create_generator_case(
        lambda rng, items: rng.choice(items, SIZE), np.zeros(3), UnreadableArray(np.zeros(3))
    ),
    "failing shuffle": lambda: create_generator_case(
        lambda rng, items: rng.shuffle(items), UserList(range(SIZE)), UnwritableList(range(SIZE))
    ),
    "invalid elementwise parameter": lambda: create_generator_case(
        lambda rng, scale: rng.normal(0, scale, (2, 2)), VALID_P, INVALID_P
    ),
    "plan with invalid parameter": create_plan_case,
}


def fail_with_handler(failing_draw, handler, point_index):
    """Call `handler` at one of the points where CPython delivers signals to `failing_draw`."""
    counter = itertools.count()

    def handle_profile_event(frame, event, function):
        if event in ("call", "c_return") and next(counter) == point_index:
            handler()

    with pytest.raises(ValueError):
        try:
            sys.setprofile(handle_profile_event)
            failing_draw()
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_cached", [False, True])
def test_handler_that_draws_during_failing_draw_causes_no_repeat(name, is_cached):
    generator, failing_draw, draw_words = CASES[name]()
    handler_offsets, words = set(), []

    def draw_in_handler():
        handler_offsets.add(generator.offset)
        words.extend(draw_words())

    # Building a plan has thousands of delivery points, all before the reservation.
    for point_index in itertools.count(step=1 if is_cached else 13):
        generator.offset = 0
        words.clear()
        if not is_cached:
            clear_plan_cache()
        fail_with_handler(failing_draw, draw_in_handler, point_index)
        if not words:
            break
        for _ in range(3):
            words.extend(draw_words())
        assert len(set(words)) == len(words), f"a handler at point {point_index} caused a repeat"
    assert generator.offset == 0  # no handler ran, so the reservation was rolled back
    if is_cached:
        assert handler_offsets == {0, SIZE}  # some handlers ran while positions were reserved


def test_rollback_keeps_offset_of_new_stream():
    """The handler reseeds, and leaves the offset at the end of the failing draw's reservation."""
    rng, failing_draw, draw_words = CASES["invalid elementwise parameter"]()
    handler_offsets = []

    def reseed_and_draw():
        handler_offsets.append(rng.offset)
        rng.seed(2)
        draw_words()

    for point_index in itertools.count():
        rng.seed(1)
        fail_with_handler(failing_draw, reseed_and_draw, point_index)
        if len(handler_offsets) == point_index:
            break
        assert rng.offset == SIZE, f"a handler at point {point_index} lost its offset"
    assert SIZE in handler_offsets  # some handlers ran while positions were reserved


def draw_with_timer_signals():
    _, failing_draw, draw_words = CASES["choice with invalid p"]()
    handler_words, words = [], []

    def draw_in_handler(*_):
        handler_words.extend(draw_words())

    words.extend(draw_words())
    signal.signal(signal.SIGALRM, draw_in_handler)
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    while len(handler_words) < 500 * SIZE:
        with pytest.raises(ValueError):
            failing_draw()
        words.extend(draw_words())
    signal.setitimer(signal.ITIMER_REAL, 0)
    thread_stress.assert_no_repeats(np.array(words + handler_words))


@pytest.mark.posix
def test_timer_signals_during_failing_choice_cause_no_repeat():
    run_in_subprocess(draw_with_timer_signals)


def test_threads_never_repeat_a_position():
    run_in_subprocess(thread_stress.main, 4000)
