"""The native generator state, and the code that changes its offset outside Numba.

A spin lock in the struct guards the key and the offset together, so a draw that races with `seed`
never pairs one's key with the other's offset. No Python code runs while it is held, so it needs no
GIL and is safe against signal handlers.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.backends.cpu.functions import (
    StructView,
    call_function,
    define_function,
    emit_return,
    get_symbol_address,
    load_words,
    store_words,
)
from isorand._core.backends.cpu.host import get_target_cpu
from isorand._core.backends.cpu.native import make_immortal
from isorand._core.dsl import U64, Value, Variable, emit_if, emit_loop, get_current_trace, where
from isorand._core.dsl.memory import compare_exchange, load_value, store_value, update_atomically
from isorand._core.engines.block_engine import BlockEngine
from isorand._core.engines.counter_layout import PhiloxStream, derive_child_stream
from isorand._core.engines.philox import LOW_32_MASK
from isorand._core.platform import register_fork_hooks
from isorand._core.runtime import python_api as api


class NativeState(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_uint64),
        ("c3", ctypes.c_uint64),
        ("host_offset", ctypes.c_uint64),  # stale while `device_pointer` is set
        ("device_pointer", ctypes.c_uint64),  # of the copy that CUDA graphs advance, or 0
        ("lock_word", ctypes.c_uint64),
        ("settings_id", ctypes.c_uint64),
        ("has_batched_keys", ctypes.c_uint64),
        ("overrun_count", ctypes.c_uint64),  # `bitgen_t` calls that could not reserve a position
        ("identifier", ctypes.c_uint64),  # names the state in a PyTorch graph; 0 until then
        # These three belong to `integrations/numba`.
        ("lookahead_cache", ctypes.c_uint64),  # the only valid `LookaheadCache`, or 0
        ("drawing_thread", ctypes.c_uint64),  # the thread and the loop of the latest claim
        ("borrowing_cache", ctypes.c_uint64),  # the cache that holds a claim, or 0
    )


class OffsetReservation(NamedTuple):
    """The caller sets `offset_increment` and clears `is_reserved`."""

    key: Any
    c3: Any
    offset: Any
    offset_increment: Any
    is_reserved: Any


class ReservationStatus(IntEnum):
    SUCCESS = 0
    STREAM_EXHAUSTED = 1
    STATE_ON_DEVICE = 2
    STATE_BORROWED = 3


# A lock is held if its word equals this. A forked child increments it, which releases the locks of
# the threads that the child does not inherit.
_process_epoch = make_immortal(ctypes.c_uint64(1))
IMPORTS = {"isorand_process_epoch": ctypes.addressof(_process_epoch)}


def _advance_process_epoch() -> None:
    _process_epoch.value += 1


register_fork_hooks(after_in_child=_advance_process_epoch)


def load_state_field(state: Value, field_name: str) -> Value:
    return StructView(NativeState, state)[field_name]


@contextmanager
def hold_spin_lock(state: Value) -> Iterator[None]:
    lock_word, builder = state + NativeState.lock_word.offset, get_current_trace().builder
    epoch = load_value(get_symbol_address("isorand_process_epoch"), U64)
    with emit_loop() as exit_loop_unless:
        exit_loop_unless(update_atomically("xchg", lock_word, epoch) == epoch)
        call_function(get_target_cpu().abi.yield_function)
    builder.fence("acquire")
    yield
    builder.fence("release")
    compare_exchange(lock_word, epoch, epoch.make_constant(0))


def _emit_reserve_offsets(state: Value, reservation: Value) -> None:
    increment = OffsetReservation(*load_words(reservation, 5)).offset_increment
    status = Variable(U64)
    with hold_spin_lock(state):
        # A borrower stores the offset without the lock, so read it only after the release.
        is_borrowed = load_state_field(state, "borrowing_cache") != 0
        get_current_trace().builder.fence("acquire")
        key, c3, offset, device_pointer = load_words(state, 4)
        overflow = (increment > ~offset).convert_to(U64) * ReservationStatus.STREAM_EXHAUSTED.value
        status.set_value(
            where(device_pointer != 0, ReservationStatus.STATE_ON_DEVICE.value, overflow)
        )
        with emit_if(is_borrowed, likely=False):
            # The borrower may call NumPy's algorithms on the generator's `bitgen_t`.
            thread_id = call_function("PyThread_get_thread_ident")
            difference = thread_id ^ load_state_field(state, "drawing_thread")
            with emit_if(difference & LOW_32_MASK != 0):
                status.set_value(ReservationStatus.STATE_BORROWED.value)
        is_reserved = status.get_value() == 0
        with emit_if(is_reserved):
            store_value(state + NativeState.host_offset.offset, offset + increment, align=8)
    store_words(reservation, [key, c3, offset, increment, is_reserved.convert_to(U64)])
    emit_return(status.get_value())


def _emit_rollback_offsets(state: Value, reservation_address: Value) -> None:
    reservation = OffsetReservation(*load_words(reservation_address, 5))
    with emit_if(reservation.is_reserved != 0), hold_spin_lock(state):
        key, c3, offset, device_pointer = load_words(state, 4)
        # After another draw or a `seed`, a rollback would make later draws repeat values.
        is_latest = offset == reservation.offset + reservation.offset_increment
        is_same_stream = (key == reservation.key) & (c3 == reservation.c3) & (device_pointer == 0)
        with emit_if(is_latest & is_same_stream):
            store_value(state + NativeState.host_offset.offset, reservation.offset, align=8)
    emit_return(0)


def emit_offset_functions(module: ir.Module) -> None:
    """Define the functions that operate on a `NativeState`, which is their first argument."""
    with define_function(module, "reserve_offsets", 2) as arguments:
        _emit_reserve_offsets(*arguments)
    with define_function(module, "rollback_offsets", 2) as arguments:
        _emit_rollback_offsets(*arguments)
    with define_function(module, "store_state", 5) as (state, *words):
        with hold_spin_lock(state):
            store_words(state, words)  # key, c3, host_offset, device_pointer
            store_value(state + NativeState.lookahead_cache.offset, state.make_constant(0))
        emit_return(0)


def emit_derive_state(module: ir.Module, engine: BlockEngine) -> None:
    """Define the built-in derive_state(parent, child, number, domain), which sets child's keys."""
    with define_function(module, "run", 3) as (_, arguments, _):
        parent, child = map(api.get_struct_address, load_words(arguments, 2))
        number, domain = map(api.unbox_uint64, load_words(arguments + 16, 2))
        with hold_spin_lock(parent):
            stream = PhiloxStream(*load_words(parent, 2))
        store_words(child, derive_child_stream(stream, number, domain, engine))
        store_value(child + NativeState.settings_id.offset, load_state_field(parent, "settings_id"))
        api.return_none()
