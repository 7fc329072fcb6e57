"""The plan cache: one LRU for every operation, shared by native code and Python."""

import ctypes
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

from isorand._core.backends.cpu.native import make_immortal
from isorand._core.runtime.launch_plan import LaunchPlan
from isorand._core.runtime.tiering import TieredPlan

MAX_ENTRY_COUNT = 2048


class CacheCounters(ctypes.Structure):
    """They are not atomic, so free-threaded Python may lose increments."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("native_hits", "python_hits", "misses"))


class PlanCacheInfo(NamedTuple):
    """The result of `get_plan_cache_info`.

    Attributes
    ----------
    native_hits : int
        The calls that native code completed.
    python_hits : int
        The calls that found their entry after Python had read the arguments.
    misses : int
        The plans built.
    entry_count : int
        The number of entries in the cache.
    max_entry_count : int
        The capacity of the cache.
    """

    native_hits: int
    python_hits: int
    misses: int
    entry_count: int
    max_entry_count: int


class CacheEntry(ctypes.Structure):
    """`last_used` is the sum of the counters at the latest use."""

    _fields_: ClassVar[Any] = (("last_used", ctypes.c_uint64),)


class PlanEntry(CacheEntry):
    """The entry for a call's normalized arguments. Its kernels are compiled on first execution."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.plan, self.tiered_plan = plan, TieredPlan(plan)


# A key is a native signature (bytes), or a tuple: normalized arguments, or a JAX call's signature.
entries: dict[Hashable, Any] = make_immortal({})
counters: CacheCounters = make_immortal(CacheCounters())


def _mark_used(entry: CacheEntry) -> None:
    entry.last_used = counters.native_hits + counters.python_hits + counters.misses


def find_entry(key: Hashable) -> Any:
    """Return the entry and count a hit, or return None."""
    if (entry := entries.get(key)) is not None:
        counters.python_hits += 1
        _mark_used(entry)
    return entry


def find_plan(key: Hashable) -> PlanEntry | None:
    """Count a miss too, after which the caller builds the plan."""
    entry: PlanEntry | None = find_entry(key)
    if entry is None:
        counters.misses += 1
    return entry


def insert_entry(key: Hashable, entry: CacheEntry) -> None:
    """At capacity, evict the least recently used eighth, which amortizes the sort."""
    if len(entries) >= MAX_ENTRY_COUNT:
        by_age = sorted(entries.copy().items(), key=lambda item: item[1].last_used)
        for old_key, _ in by_age[: MAX_ENTRY_COUNT // 8]:
            entries.pop(old_key, None)
    _mark_used(entry)
    entries[key] = entry


def get_plan_cache_info() -> PlanCacheInfo:
    """Return the plan cache's hit and miss counters, and its size.

    Returns
    -------
    PlanCacheInfo
        The counters since the last `clear_plan_cache`.

    Examples
    --------
    >>> from isorand import debug
    >>> debug.clear_plan_cache()
    >>> samples = isorand.default_rng(42).normal(size=3)
    >>> debug.get_plan_cache_info().misses
    1
    """
    hits = counters.native_hits, counters.python_hits
    return PlanCacheInfo(*hits, counters.misses, len(entries), MAX_ENTRY_COUNT)


def clear_plan_cache() -> None:
    """Drop every cached plan and reset the counters. Compiled kernels are kept.

    Examples
    --------
    >>> from isorand import debug
    >>> debug.clear_plan_cache()
    >>> debug.get_plan_cache_info().entry_count
    0
    """
    entries.clear()
    counters.native_hits = counters.python_hits = counters.misses = 0
