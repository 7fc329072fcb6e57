"""`GeneratorState`: a generator's key and offset, on the host or in GPU memory."""

import ctypes
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

from isorand._core import arrays
from isorand._core.arrays.transfers import bind_stream, copy_to_host
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.backends.cuda import driver, graphs
from isorand._core.dynamo import OpaqueProperty
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT, PhiloxStream
from isorand._core.kernels.argument_block import PhiloxState, pack_words
from isorand._core.platform import create_fork_safe_lock, register_fork_hooks
from isorand._core.recomputation import KeyChange, get_recomputation_token
from isorand._core.runtime.device_state import DeviceGeneratorState
from isorand._core.runtime.library import load_runtime, load_state_deriver
from isorand._core.runtime.offsets import NativeState, OffsetReservation, ReservationStatus
from isorand._core.runtime.settings import Settings
from isorand._core.runtime.state_handles import get_handle, increment_handle_version
from isorand.errors import CaptureError

# One Philox stream, or batched keys: an array whose last axis holds a key and a c3.
Keys: TypeAlias = PhiloxStream[int] | ArrayView
UNCACHED_SETTINGS_ID = 2**64 - 1  # in no native signature, so Python receives each call
ANY_CUDA_STREAM = 2**64 - 1
BORROWED_STATE_MESSAGE = (
    "a Numba function that is still running draws from this generator; give each thread its own "
    "from fold_in or spawn"
)
_ZERO_STREAM = PhiloxStream(0, 0)
_create_tuple = tuple.__new__  # half the time of a NamedTuple's constructor
_settings_ids: defaultdict[Settings, int] = defaultdict(itertools.count().__next__)
_unseeded_states: "WeakSet[GeneratorState]" = WeakSet()


class JaxKeys(NamedTuple):
    """Keys that the host cannot read, because JAX is tracing them or has sharded them."""

    words: Any  # uint32. The last two axes hold a key and a c3, each with its low half first.


class _LazyLock:
    """Creates an instance's lock on first use, since that costs as much as a `fold_in`."""

    def __get__(self, state: object, _: type) -> Any:
        return vars(state).setdefault("lock", create_fork_safe_lock())


class KeySnapshot:
    """A state's keys at one time. Dynamo passes it through a frame without guarding its fields."""

    def __init__(self, keys: Keys, is_unseeded: bool) -> None:
        self.keys, self.is_unseeded = keys, is_unseeded


class _Reservation(ctypes.Structure):
    """An `OffsetReservation` as a context manager. `contextmanager` would take twice as long."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in OffsetReservation._fields)
    __slots__ = ("device_reservation", "request")
    device_reservation: AbstractContextManager[PhiloxState | int]
    request: tuple["GeneratorState", ArrayView | None, int]  # the state, `out` and `cuda_stream`

    def __enter__(self) -> PhiloxState | int:
        state, out, cuda_stream = self.request
        try:
            status = load_runtime().reserve_offsets(ctypes.addressof(state), ctypes.addressof(self))
            if not status:
                return _create_tuple(PhiloxState, (self.key, self.c3, self.offset))
        except BaseException:  # an interrupt
            self._roll_back()
            raise
        increment = self.offset_increment
        if status == ReservationStatus.STREAM_EXHAUSTED:
            raise _create_overflow_error(increment, state.host_offset)
        if status == ReservationStatus.STATE_BORROWED:
            raise RuntimeError(BORROWED_STATE_MESSAGE)
        self.device_reservation = (
            state._reserve_under_lock(increment, out, cuda_stream)
            if increment
            else nullcontext(PhiloxState(self.key, self.c3, self.offset))
        )
        return self.device_reservation.__enter__()

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        if not self.is_reserved:
            self.device_reservation.__exit__(error_type, error, traceback)
        elif error_type is not None:
            self._roll_back()

    def _roll_back(self) -> None:
        load_runtime().rollback_offsets(ctypes.addressof(self.request[0]), ctypes.addressof(self))


class GeneratorState(NativeState):
    """Offsets are reserved before a draw, because a signal handler may draw in the middle of it."""

    __hash__ = object.__hash__
    # Serializes seeding, spawning, graph capture, and draws that update memory which the caller's
    # threads may share: a shuffled array or a plan's workspace. Other draws never take it.
    lock = _LazyLock()
    batched_keys: ArrayView | None = None
    # For the native dispatcher: the keys' packed layout, address and CUDA stream, and their owner.
    batch_descriptor: tuple[bytes, int, int, ArrayView] | None = None
    device_state: DeviceGeneratorState | None = None  # set while a CUDA graph may advance it
    has_captured_keys = False  # whether a graph holds keys that were derived from this one's
    restarts_on_replay = False  # whether each replay of a graph derives the keys again
    capture_error: str | None = None  # why a graph must not capture it
    retained: object = None  # lives as long as any graph that has captured this state
    memory_owner: object = None  # of the native fields, if Numba has allocated them
    seeding_trace: object = None  # the `make_fx`, export or JAX trace that ran at its creation
    jax_keys: JaxKeys | None = None  # in place of `keys`
    uses_jax = False  # as in `settings`, where it costs a call
    has_array_keys = False  # batched or JAX's, to which `derive_child` does not apply
    traced_stream: Any = None  # if set, this state only carries a `TracedStream` to a dispatcher
    key_change: KeyChange | None = None  # set by a reseeding, for activation checkpointing
    spawn_count = 0
    handle_reference: Any = None  # a weak reference to `handle`
    _keys_tensor: Any = None
    _is_unseeded = False

    def __init__(
        self, settings: Settings, keys: Keys | JaxKeys = _ZERO_STREAM, offset: int = 0
    ) -> None:
        self.settings, self.settings_id = settings, _settings_ids[settings]
        self.seeding_token = get_recomputation_token()
        self.host_offset = offset
        if "jax" in settings.xp:
            self.uses_jax = True
        if isinstance(keys, PhiloxStream):
            self.key, self.c3 = keys
        elif isinstance(keys, JaxKeys):
            self._set_jax_keys(keys)
        else:
            self._set_batched_keys(keys)

    def derive_child(self, number: int, domain: int) -> "GeneratorState":
        """Return the state of one child of a generator without batched keys."""
        child = GeneratorState.__new__(GeneratorState)
        child.settings = settings = self.settings
        child.seeding_token = get_recomputation_token()
        load_state_deriver(settings.engine)(self, child, number, domain)
        if self._is_unseeded:
            child.is_unseeded = True
        return child

    def create_batched_child(self, keys: ArrayView) -> "GeneratorState":
        """Return a state with `keys`, faster than the constructor. This one must not use JAX."""
        child = GeneratorState.__new__(GeneratorState)
        child.settings, child.settings_id = self.settings, self.settings_id
        child.seeding_token = get_recomputation_token()
        child._set_batched_keys(keys)
        return child

    @property
    def keys(self) -> Keys:
        self.require_host_keys()
        return self.batched_keys or PhiloxStream(self.key, self.c3)

    def require_host_keys(self) -> None:
        if self.jax_keys:
            raise TypeError(
                "this generator's key is traced or sharded by JAX, so it can only draw new JAX "
                "arrays, and has no state or bit generator on the host"
            )

    def require_unborrowed(self) -> None:
        if self.borrowing_cache:
            raise RuntimeError(BORROWED_STATE_MESSAGE)

    def _set_jax_keys(self, keys: JaxKeys | None) -> None:
        self.jax_keys, self.has_array_keys = keys, bool(keys or self.batched_keys)
        self.settings_id = UNCACHED_SETTINGS_ID if keys else _settings_ids[self.settings]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batched keys, which every draw's starts with."""
        if self.jax_keys:
            return tuple(self.jax_keys.words.shape[:-2])
        return () if self.batched_keys is None else self.batched_keys.shape[:-1]

    @OpaqueProperty
    def handle(self) -> Any:
        """The tensor by which a PyTorch graph refers to this state."""
        return get_handle(self)

    @OpaqueProperty
    def key_snapshot(self) -> KeySnapshot:
        return KeySnapshot(self.keys, self._is_unseeded)

    @OpaqueProperty
    def keys_tensor(self) -> Any:
        """The batched keys as a PyTorch tensor."""
        assert self.batched_keys is not None
        if self._keys_tensor is None:
            torch, keys = arrays.load_adapter("torch").namespace, self.batched_keys.owner
            self._keys_tensor = keys if isinstance(keys, torch.Tensor) else torch.from_dlpack(keys)
        return self._keys_tensor

    @property
    def is_unseeded(self) -> bool:
        """Whether a forked child takes fresh entropy."""
        return self._is_unseeded

    @is_unseeded.setter
    def is_unseeded(self, is_unseeded: bool) -> None:
        self._is_unseeded = is_unseeded
        if is_unseeded:
            _unseeded_states.add(self)

    def _set_batched_keys(self, keys: ArrayView | None) -> None:
        if keys is not None:
            layout = _pack_key_layout(keys.device, keys.shape, keys.strides)
            cuda_stream = ANY_CUDA_STREAM if keys.cuda_stream is None else keys.cuda_stream
            self.batch_descriptor = layout, keys.address, cuda_stream, keys
        self.batched_keys = keys
        self.has_batched_keys = self.has_array_keys = keys is not None

    def _store_fields(self, key: int, c3: int, offset: int) -> None:
        device_pointer = self.device_state.address if self.device_state else 0
        load_runtime().store_state(ctypes.addressof(self), key, c3, offset, device_pointer)

    def set_keys(self, keys: Keys | JaxKeys, offset: int) -> None:
        jax_keys, keys = (keys, _ZERO_STREAM) if isinstance(keys, JaxKeys) else (None, keys)
        batched_keys, key, c3 = (keys, 0, 0) if isinstance(keys, ArrayView) else (None, *keys)
        with self.lock:
            self.require_unborrowed()
            is_batched = batched_keys is not None or self.batched_keys is not None
            if self.has_captured_keys or (self.device_state and is_batched):
                self._require_same_keys(keys)
                batched_keys = self.batched_keys
            if self.device_state:
                self.device_state.write_state(PhiloxState(key, c3, offset))
            if self.handle_reference and (key, c3) != (self.key, self.c3):
                increment_handle_version(self)
            self._store_fields(key, c3, offset)
            self._set_batched_keys(batched_keys)
            self._keys_tensor = None
            if jax_keys or self.jax_keys:
                self._set_jax_keys(jax_keys)
            self.seeding_token = get_recomputation_token()

    def _require_same_keys(self, keys: Keys) -> None:
        if keys is not self.batched_keys and _list_words(keys) != _list_words(self.keys):
            raise CaptureError(
                "a CUDA graph has captured streams for each row that come from this generator, and "
                "would not see new ones; make a new generator"
            )

    def read_offset(self) -> int:
        """With a device state, wait for the GPU, and drop that state if no graph needs it."""
        with self.lock:
            if self.device_state is None:
                return int(self.host_offset)
            has_graphs, offset = self.device_state.has_graphs(), self.device_state.read_offset()
            if not has_graphs:
                self.device_state = None
                self._store_fields(self.key, self.c3, offset)
            return offset

    def write_offset(self, offset: int) -> None:
        with self.lock:
            self.set_keys(self.jax_keys or self.keys, offset)

    def validate_increment(self, increment: int, size: object = None) -> None:
        """Raise unless `increment` positions remain, as far as the host knows."""
        device_state = self.device_state
        offset = device_state.min_offset if device_state else self.host_offset
        if offset + increment > MAX_POSITION_COUNT:
            raise _create_overflow_error(size or increment, offset)

    def reserve_offsets(
        self, increment: int, out: ArrayView | None = None, cuda_stream: int = 0
    ) -> AbstractContextManager[PhiloxState | int]:
        """Reserve `increment` positions for a `with` block, and roll back if it raises.

        The block gets the key and first position, or their address if only the GPU of `out` knows
        them.
        """
        if out is not None and out.device == CPU:
            out = None
        if out is not None and increment > 0 and driver.is_capturing(cuda_stream):
            return self._reserve_under_lock(increment, out, cuda_stream, is_capturing=True)
        reservation = _Reservation()
        reservation.offset_increment, reservation.request = increment, (self, out, cuda_stream)
        return reservation

    @contextmanager
    def _reserve_under_lock(
        self, increment: int, out: ArrayView | None, cuda_stream: int, is_capturing: bool = False
    ) -> Iterator[PhiloxState | int]:
        """Reserve from the device state, unless another thread has just dropped it."""
        with self.lock:
            if out is not None and is_capturing:
                self.register_graph_capture(out, cuda_stream)
            reserve = self._reserve_on_device if self.device_state else self.reserve_offsets
            with reserve(increment, out, cuda_stream) as start:
                yield start

    @contextmanager
    def _reserve_on_device(
        self, increment: int, out: ArrayView | None, cuda_stream: int
    ) -> Iterator[PhiloxState | int]:
        device_state = self.device_state
        assert device_state
        if out is not None and device_state.shares_context(bind_stream(out, cuda_stream)):
            self.validate_increment(increment)
            with device_state.reserve_offsets(increment, cuda_stream) as address:
                yield address
        else:
            device_state.read_offset()  # waits, so that enqueued replays come first
            self.validate_increment(increment)
            with device_state.reserve_offsets_for_host(increment) as position:
                yield PhiloxState(self.key, self.c3, position)

    def register_graph_capture(self, out: ArrayView, cuda_stream: int) -> DeviceGeneratorState:
        """Move the state to the device, for the graph that is being captured on `cuda_stream`."""
        if self.capture_error:
            raise CaptureError(self.capture_error)
        stream = bind_stream(out, cuda_stream)
        with self.lock:
            if self.device_state is None:
                self._move_to_device(DeviceGeneratorState(stream.context, out.device))
            assert self.device_state
            keys = self.batched_keys
            graph_owns_keys = keys is not None and graphs.is_graph_allocation(keys.address)
            self.device_state.register_capture(stream, None if graph_owns_keys else self)
            return self.device_state

    def _move_to_device(self, device_state: DeviceGeneratorState) -> None:
        self.require_unborrowed()
        try:
            # From this store on, `reserve_offsets` changes nothing and reports a consistent state.
            self.device_pointer, self.lookahead_cache = device_state.address, 0
            snapshot = _Reservation()
            load_runtime().reserve_offsets(ctypes.addressof(self), ctypes.addressof(snapshot))
            device_state.upload_state(PhiloxState(snapshot.key, snapshot.c3, snapshot.offset))
            self.device_state = device_state
        except BaseException:
            self.device_pointer = 0
            raise

    def restart_on_replay(self, device_state: DeviceGeneratorState) -> None:
        """Adopt `device_state`, whose offset the captured derivation of these keys restarts."""
        keys = self.batched_keys
        assert keys and keys.cuda_stream
        self._move_to_device(device_state)
        self.register_graph_capture(keys, keys.cuda_stream)
        device_state.begin_restart(bind_stream(keys, keys.cuda_stream))
        self.restarts_on_replay = True


@lru_cache
def _pack_key_layout(device: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    return pack_words((device, *shape, *strides))


def get_settings(settings_id: int) -> Settings:
    return next(key for key, value in _settings_ids.copy().items() if value == settings_id)


def _create_overflow_error(size: object, offset: int) -> OverflowError:
    return OverflowError(
        f"size {size} at offset {offset} runs past the stream's 2**64 - 1 positions"
    )


def _list_words(keys: Keys) -> object:
    return copy_to_host(keys).tolist() if isinstance(keys, ArrayView) else list(keys)


def create_stream(entropy: bytes) -> PhiloxStream[int]:
    """`entropy` holds k0, k1 and c3, each little-endian."""
    key, c3 = (int.from_bytes(part, "little") for part in (entropy[:8], entropy[8:]))
    return PhiloxStream(key, c3)


def _reseed_after_fork() -> None:
    for state in _unseeded_states:
        if state.is_unseeded:
            # The child cannot replay its parent's graphs, and has no other thread yet.
            state.device_state, state.has_captured_keys = None, False
            state.key, state.c3 = create_stream(os.urandom(12))
            state.host_offset = state.device_pointer = 0
            state.lookahead_cache = state.borrowing_cache = 0


register_fork_hooks(after_in_child=_reseed_after_fork)
