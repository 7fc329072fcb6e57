"""Timers. Each returns seconds per call."""

import math
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterable
from typing import Any

BATCH_SECONDS = 0.02
BATCH_COUNT = 5
_SELECTION_ROUND_COUNT = 2
_MAX_CANDIDATE_SLOWDOWN = 1.7
_MAX_REPEATED_SECONDS = 0.1


def synchronize_device(device: str) -> None:
    if device == "cuda":
        import torch

        torch.cuda.synchronize()


def _time_batch(call: Callable[[], Any], call_count: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(call_count):
        result = call()
    if device == "cuda" and hasattr(result, "block_until_ready"):  # JAX dispatches asynchronously
        result.block_until_ready()
    synchronize_device(device)
    return (time.perf_counter() - start) / call_count


def measure_time(call: Callable[[], Any], device: str) -> float:
    """Return the median batch on a GPU, and the minimum on a CPU, where noise only adds time."""
    _time_batch(call, 1, device)
    estimate = _time_batch(call, 1, device)
    call_count = max(1, int(BATCH_SECONDS / estimate))
    batch_count = BATCH_COUNT if estimate < 0.2 else 1
    times = [_time_batch(call, call_count, device) for _ in range(batch_count)]
    return statistics.median(times) if device == "cuda" else min(times)


def measure_baseline_time(name: str, call: Callable[[], Any], device: str) -> float:
    """Return `measure_time(call, device)`, or infinity if the baseline `name` raises."""
    try:
        return measure_time(call, device)
    except Exception as error:
        print(f"baseline {name} failed on the next row: {error!r:.200}", file=sys.stderr)
        return math.inf


def measure_host_times(
    timers: dict[Any, timeit.Timer], device: str, batch_count: int = 150, batch_size: int = 200
) -> dict[Any, float]:
    """Return each timer's minimum over `batch_count` batches, interleaved with the other timers'.

    The device is synchronized between batches, outside the timed region. `batch_size` calls must
    fit in the GPU's launch queue, or the host blocks and the result includes device time.
    """
    best_times = dict.fromkeys(timers, math.inf)
    for _ in range(batch_count):
        for label, timer in timers.items():
            best_times[label] = min(best_times[label], timer.timeit(batch_size) / batch_size)
            synchronize_device(device)
    return best_times


def measure_thread_times(
    groups: dict[str, Iterable[Callable[[], Any]]], round_count: int
) -> dict[str, float]:
    """Return the least CPU time of any call of each group, or infinity if the group is empty.

    The calls are interleaved, so that a change of the machine's load affects all groups. After
    `_SELECTION_ROUND_COUNT` rounds, a call that is much slower than its group's best is dropped.
    """
    times = {name: dict.fromkeys(calls, math.inf) for name, calls in groups.items()}
    for round_index in range(round_count):
        for call_times in times.values():
            limit = _MAX_CANDIDATE_SLOWDOWN * min(call_times.values(), default=0)
            for call, best_time in call_times.items():
                is_candidate = best_time <= min(limit, _MAX_REPEATED_SECONDS)
                if round_index < _SELECTION_ROUND_COUNT or is_candidate:
                    start = time.thread_time()
                    call()
                    call_times[call] = min(best_time, time.thread_time() - start)
    return {name: min(call_times.values(), default=math.inf) for name, call_times in times.items()}


def estimate_time(call: Callable[[], Any], device: str) -> float:
    """A faster and noisier `measure_time`, for sweeps over thousands of cases."""
    _time_batch(call, 1, device)
    if (estimate := _time_batch(call, 1, device)) > 10 * BATCH_SECONDS:
        return min(estimate, _time_batch(call, 1, device)) if estimate < 1 else estimate
    if estimate < BATCH_SECONDS / 10:
        _time_batch(call, 16, device)  # warm the call cache at every offset modulo 8
    call_count = max(1, int(BATCH_SECONDS / 10 / _time_batch(call, 1, device)))
    return min(_time_batch(call, call_count, device) for _ in range(3))
