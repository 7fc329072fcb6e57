"""Pools of worker processes."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from isorand._core.platform import get_cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")

# Windows has no `fork`, and macOS's system libraries may crash in a forked child.
FASTEST_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_MAX_PROCESS_COUNT = 61 if sys.platform == "win32" else sys.maxsize  # ProcessPoolExecutor's limit


def _initialize_worker(initialize: Callable[[], object] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if initialize:
        initialize()


def create_process_pool(
    process_count: int, start_method: str = "spawn", initialize: Callable[[], object] | None = None
) -> ProcessPoolExecutor:
    """Return a pool whose workers call `initialize` and ignore Ctrl-C, which the parent handles."""
    context = multiprocessing.get_context(start_method)
    process_count = min(process_count, _MAX_PROCESS_COUNT)
    return ProcessPoolExecutor(process_count, context, _initialize_worker, (initialize,))


def map_in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], min_items_per_process: int = 1
) -> Iterator[Result]:
    """Like `map`, on up to one process for each core. Too few `items` stay in this process."""
    if (process_count := min(get_cpu_count(), len(items) // min_items_per_process)) < 2:
        yield from map(function, items)
        return
    pool = create_process_pool(process_count)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
