"""Selecting and asserting which half of the dispatcher completes a call."""

from contextlib import contextmanager

from isorand.debug import get_plan_cache_info


class OpaqueInt(int):
    """An integer that native code does not read, so a call that has one runs in Python."""


@contextmanager
def expect_native_hits():
    """Assert that the block draws, and that native code completes every draw."""
    before = get_plan_cache_info()
    yield
    after = get_plan_cache_info()
    message = f"the counters went from {before} to {after}"
    assert (after.python_hits, after.misses) == (before.python_hits, before.misses), message
    assert after.native_hits > before.native_hits, message
