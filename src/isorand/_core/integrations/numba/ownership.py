"""Native code that gives one thread the use of a generator's offset, or detects a race.

A draw advances the offset with a plain store, since an atomic one would cost more than the sample.
So a thread first claims the state, and no other thread can draw until it releases the claim.

An argument or a new child is reachable from one thread, which keeps its claim between draws. Once
it is stored in memory, passed to a parallel loop or returned to Python, its cache is *shared*, and
each method claims and releases the state.
"""

import ctypes
from enum import IntEnum

from llvmlite import ir

from isorand._core.backends.cpu.functions import (
    StructView,
    call_function,
    define_function,
    emit_return,
    get_string_address,
    get_symbol_address,
)
from isorand._core.dsl import U64, Value, constant, emit_if, get_current_trace, where
from isorand._core.dsl.memory import update_atomically
from isorand._core.integrations.numba.layout import (
    LOOP_ID_UNIT,
    LOOP_STATE_SYMBOL,
    SAMPLE_BUFFER_COUNT,
    LookaheadCache,
    LoopState,
    SampleBuffer,
)
from isorand._core.runtime.offsets import NativeState, hold_spin_lock

REPORT_SYMBOL = "isorand_report_failure"


class DrawStatus(IntEnum):
    SUCCESS = 0
    INVALID_PARAMETER = 1
    STREAM_EXHAUSTED = 2
    SHARED_IN_LOOP = 3
    SHARED_BY_CALLS = 4
    UNUSABLE_STATE = 5
    LINK_FAILED = 6


def _get_loop_state() -> StructView:
    return StructView(LoopState, get_symbol_address(LOOP_STATE_SYMBOL))


def _get_loop_id() -> Value:
    return call_function("PyThread_tss_get", _get_loop_state()["thread_key"])


def emit_share_module() -> ir.Module:
    """Define `run(state, cache)`, which makes a cache shared and releases its claim.

    `cache` is 0 for a field that has no generator yet.
    """
    module = ir.Module()
    with define_function(module, "run", 2) as arguments:
        state, cache = map(StructView, (NativeState, LookaheadCache), arguments)
        builder = get_current_trace().builder
        with (
            emit_if(cache.address != 0),
            emit_if(cache["is_shared"] == 0, likely=False),
            hold_spin_lock(state.address),
            emit_if(cache["is_shared"] == 0),  # another worker of a loop may have been first
        ):
            with emit_if(state["borrowing_cache"] == cache.address):
                state["borrowing_cache"] = state["lookahead_cache"] = 0
            cache["token"] = 0
            builder.fence("release")
            cache["is_shared"] = 1
        builder.fence("acquire")
        emit_return(0)
    return module


def release_shared_claim(state: StructView, cache: StructView, token: Value) -> None:
    """End a method that draws: release the state, if the cache is shared and `token` holds it."""
    with emit_if((cache["is_shared"] != 0) & (cache["token"] == token)):
        cache["token"] = 0
        get_current_trace().builder.fence("release")
        state["borrowing_cache"] = 0


def emit_release_module() -> ir.Module:
    """Define `run(state, cache, token)`."""
    module = ir.Module()
    with define_function(module, "run", 3) as (state, cache, token):
        release_shared_claim(
            StructView(NativeState, state), StructView(LookaheadCache, cache), token
        )
        emit_return(0)
    return module


class NativeCall:
    """The arguments with which each native function starts, and its failure path.

    `request` is the address of the parameters' words.
    """

    def __init__(self, name: str, state: Value, cache: Value, token: Value, request: Value) -> None:
        self.name, self.token, self.request = name, token, request
        self.state, self.cache = StructView(NativeState, state), StructView(LookaheadCache, cache)
        self.arguments = state, cache, token, request

    def has_claim(self) -> Value:
        is_current_cache = self.state["lookahead_cache"] == self.cache.address
        return is_current_cache & (self.cache["token"] == self.token)

    def fail_if(self, condition: Value, status: DrawStatus | Value) -> None:
        """If `condition` holds, let Python create the exception, and return `status`."""
        with emit_if(condition, likely=False):
            word = status if isinstance(status, Value) else constant(status.value, U64)
            name = get_string_address(self.name)
            call_function(
                REPORT_SYMBOL, name, word, self.state.address, self.request, _get_loop_id()
            )
            failure_count = _get_loop_state().get_address("failure_count")
            update_atomically("add", failure_count, constant(1, U64))
            emit_return(word)

    def is_state_unusable(self) -> Value:
        return self.state["device_pointer"] | self.state["has_batched_keys"] != 0

    def _find_conflict(self, claimant: Value) -> Value:
        difference = self.state["drawing_thread"] ^ claimant
        is_other_thread = difference % LOOP_ID_UNIT != 0
        is_same_loop = (difference < LOOP_ID_UNIT) & (claimant >= LOOP_ID_UNIT)
        is_borrowed = self.state["borrowing_cache"] != 0
        get_current_trace().builder.fence("acquire")  # pairs with a release without the lock
        status = constant(DrawStatus.SUCCESS.value, U64)
        status = where(is_other_thread & is_borrowed, DrawStatus.SHARED_BY_CALLS.value, status)
        status = where(is_other_thread & is_same_loop, DrawStatus.SHARED_IN_LOOP.value, status)
        return where(self.is_state_unusable(), DrawStatus.UNUSABLE_STATE.value, status)

    def claim_state(self) -> Value:
        """Claim the state, or fail in a race. Return whether the cache has kept its contents."""
        state, cache = self.state, self.cache
        claimant = _get_loop_id() | self.token % LOOP_ID_UNIT
        with hold_spin_lock(state.address):
            # A new cache may have the address of one that was freed.
            is_retained = (state["lookahead_cache"] == cache.address) & (
                cache["is_initialized"] != 0
            )
            with emit_if((status := self._find_conflict(claimant)) == 0):
                state["lookahead_cache"] = state["borrowing_cache"] = cache.address
                state["drawing_thread"], cache["token"] = claimant, self.token
        self.fail_if(status != 0, status)
        # Python code may change the mode, but no claim outlasts a return to Python.
        cache["has_default_float_mode"] = 0
        with emit_if(~is_retained):
            cache["is_initialized"] = 1
            cache["word_start"] = cache["word_mask"] = 0
            for index in range(SAMPLE_BUFFER_COUNT):
                address = cache.get_address("sample_buffers") + index * ctypes.sizeof(SampleBuffer)
                buffer = StructView(SampleBuffer, address)
                buffer["length"] = buffer["draw_hash"] = buffer["checkpoint_hash"] = 0
        return is_retained

    def ensure_claim(self) -> None:
        with emit_if(~self.has_claim()):
            self.claim_state()
