"""A thread pool that runs chunks of work in parallel.

A KeyboardInterrupt can leave the locks of `concurrent.futures` and `threading.Thread` permanently
held, because Python code acquires them. This module therefore uses only locks, queues and threads
that are implemented in C.
"""

import os
from _thread import LockType, allocate_lock, start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue

from isorand._core.platform import register_fork_hooks


class _ThreadPool:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # One lock for each pool thread that the calls in progress have requested.
        self.worker_locks: set[LockType] = set()
        self._thread_count, self.max_threads = 0, os.cpu_count() or 1

    def start_threads(self) -> int:
        """Start threads up to the requested number, and return how many are running."""
        with suppress(RuntimeError):  # raised when out of memory, or during interpreter shutdown
            while self._thread_count < min(len(self.worker_locks), self.max_threads):
                start_new_thread(self._run_jobs, ())
                self._thread_count += 1
        return self._thread_count

    def _run_jobs(self) -> None:
        while True:
            self.jobs.get()()


_get_pool = cache(_ThreadPool)
register_fork_hooks(after_in_child=_get_pool.cache_clear)  # threads do not survive a fork


def run_parallel_chunks(
    run_chunk: Callable[[int], None], chunk_count: int, thread_count: int
) -> None:
    """Call `run_chunk(i)` for each i in `range(chunk_count)`, on up to `thread_count` threads.

    The calling thread is one of them. No call is still running when this returns or raises.
    """
    pool, chunk_indices = _get_pool(), iter(range(chunk_count))
    # A pool thread holds its lock while it runs chunks, so acquiring the lock joins it.
    worker_locks = [
        allocate_lock() for _ in range(min(thread_count, chunk_count, 1 + pool.max_threads) - 1)
    ]
    errors: list[BaseException] = []
    callbacks = [run_chunk]  # cleared on return, so that a job still in the queue retains no array

    def run_remaining_chunks() -> None:
        for index in chunk_indices:
            callbacks[0](index)

    def run_worker(lock: LockType) -> None:
        with lock:
            try:
                run_remaining_chunks()
            except BaseException as error:
                errors.append(error)

    def join_workers() -> None:
        for lock in worker_locks:
            with lock:
                pass

    try:
        pool.worker_locks.update(worker_locks)
        for lock in worker_locks[: pool.start_threads()]:
            pool.jobs.put(partial(run_worker, lock))
        run_remaining_chunks()
        join_workers()
    except BaseException:
        deque(chunk_indices, maxlen=0)  # exhaust the iterator, so that no further chunk starts
        join_workers()
        raise
    finally:
        pool.worker_locks.difference_update(worker_locks)
    callbacks.clear()
    if errors:
        raise errors[0]
