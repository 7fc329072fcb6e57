"""Running work items of unknown cost in chunks whose size follows their measured duration."""

from collections.abc import Callable
from time import perf_counter

from isorand._core.backends.cpu.thread_pool import run_parallel_chunks

# A multiple of every kernel's step, and so the granularity at which Ctrl-C is handled.
MIN_TIMED_CHUNK_SIZE = 64
# Bounds the delay of Ctrl-C where the items suddenly become more expensive.
MAX_TIMED_CHUNK_SIZE = 2**16
_CHUNK_SECONDS = 2e-3
_MIN_PARALLEL_CHUNK_SECONDS = 1e-4  # waking a thread costs about as much
# Threads wait for each other after each round, for half a chunk on average.
_CHUNKS_PER_THREAD = 8
# Restarting from item 0 with larger chunks repeats at most this fraction of one of them.
RESTART_RATIO = 16


def get_max_serial_seconds(thread_count: int) -> float:
    """Return the longest launch that gains nothing from being divided into chunks."""
    return _CHUNK_SECONDS if thread_count == 1 else 2 * _MIN_PARALLEL_CHUNK_SECONDS


def _select_chunk_size(item_seconds: float, remaining_count: int, thread_count: int) -> int:
    """Return a power of two."""
    seconds = _CHUNK_SECONDS
    if thread_count > 1:
        balanced_seconds = item_seconds * remaining_count / (thread_count * _CHUNKS_PER_THREAD)
        seconds = min(seconds, max(balanced_seconds, _MIN_PARALLEL_CHUNK_SECONDS))
    size = min(max(int(seconds / item_seconds), MIN_TIMED_CHUNK_SIZE), MAX_TIMED_CHUNK_SIZE)
    return 1 << size.bit_length() - 1


def run_timed_chunks(
    run_chunk: Callable[[int, int], None],
    item_count: int,
    thread_count: int,
    has_failed: Callable[[], bool],
    start: int = 0,
) -> None:
    """Cover `range(start, item_count)` with calls of `run_chunk(chunk_index, chunk_size)`.

    `start` is a multiple of MIN_TIMED_CHUNK_SIZE. The first items, from 0, may be covered again.
    Once `has_failed()`, no further round of chunks starts.
    """
    size, max_chunk_count = MIN_TIMED_CHUNK_SIZE, 1
    while start < item_count and not has_failed():
        first_chunk = start // size
        chunk_count = min(max_chunk_count, -(-(item_count - start) // size))
        start_time = perf_counter()
        if chunk_count == 1:
            run_chunk(first_chunk, size)
        else:
            run_parallel_chunks(
                lambda index, first=first_chunk, size=size: run_chunk(first + index, size),  # type: ignore[misc]
                chunk_count,
                thread_count,
            )
        thread_seconds = (perf_counter() - start_time + 1e-9) * min(thread_count, chunk_count)
        start += chunk_count * size
        if start >= item_count:
            return
        size = _select_chunk_size(
            thread_seconds / (chunk_count * size), item_count - start, thread_count
        )
        if size >= RESTART_RATIO * start:
            start = 0
        else:
            size = min(size, start & -start)  # a chunk starts at a multiple of its size
        # End the round where larger chunks can start.
        max_chunk_count = 1 << (thread_count * _CHUNKS_PER_THREAD).bit_length() - 1
        max_chunk_count -= start // size % max_chunk_count
