"""Phases within one GPU launch, for work whose steps depend on the data.

A phase has a fixed number of parallel tasks. The block that completes the last one runs a serial
section, which prepares the next phase. Blocks claim tasks in order, so a block only waits for
blocks that are running: they need not all be resident at once, as a grid barrier would require.
"""

from collections.abc import Callable
from typing import NamedTuple

from isorand._core.dsl import U64, Value, constant, emit_if, emit_loop, where
from isorand._core.dsl.memory import Buffer, update_atomically
from isorand._core.kernels.thread_groups import ThreadGroup

_FINISHED = 2**64 - 1


class PhaseCounters(NamedTuple):
    """The addresses of three words, which must be 0 before the launch."""

    claimed_task_count: Value
    completed_task_count: Value
    phase_index: Value  # the current phase, or `_FINISHED`


def _compute_in_first_thread(group: ThreadGroup, compute: Callable[[], Value]) -> Value:
    """Return the U64 `compute()` in every thread, between two barriers."""
    result = group.block.allocate_buffer("first_thread_result", U64, 1)
    group.synchronize_threads()
    with emit_if(group.is_first_thread):
        result.store_value(0, compute())
    group.synchronize_threads()
    return result.load_value(0)


def run_phases(
    group: ThreadGroup,
    counters: PhaseCounters,
    task_count: Value,
    run_task: Callable[[Value, Value], None],
    finish_phase: Callable[[Value], Value],
) -> None:
    """Emit a loop that calls `run_task(phase_index, task_index)` in the blocks of `counters`.

    `finish_phase(phase_index)` is the serial section. It returns whether another phase follows.
    Each sees what all earlier phases wrote.
    """
    one, emit_fence = constant(1, U64), group.target.order_global_accesses

    def claim_task() -> Value:
        task = update_atomically("add", counters.claimed_task_count, one)
        phase_index = task // task_count
        with emit_loop() as exit_loop_unless:
            current = Buffer.from_address(counters.phase_index, U64).load_value(0, volatile=True)
            exit_loop_unless(current < phase_index)
        emit_fence()
        return where(current == _FINISHED, current, task)

    def complete_task() -> Value:
        emit_fence()
        count = update_atomically("add", counters.completed_task_count, one) + 1
        with emit_if(count == phase_stop):
            emit_fence()
        return count

    with emit_loop() as exit_loop_unless:
        task = _compute_in_first_thread(group, claim_task)
        exit_loop_unless(task != _FINISHED)
        phase_index = task // task_count
        phase_stop = (phase_index + 1) * task_count
        run_task(phase_index, task - phase_index * task_count)
        with emit_if(_compute_in_first_thread(group, complete_task) == phase_stop):
            next_index = where(finish_phase(phase_index), phase_index + 1, _FINISHED)
            group.synchronize_threads()
            with emit_if(group.is_first_thread):
                emit_fence()
                update_atomically("umax", counters.phase_index, next_index)
