"""The state of a generator that CUDA graphs have captured, which is kept in GPU memory.

Each draw, replayed or eager, starts with a one-thread kernel that reserves its positions there and
writes its key and first position to a slot. The draw's kernels load them from that slot. In
the graph that derives the generator's keys, the positions are constants, which the host writes.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakSet

from isorand._core.arrays.capture import is_any_library_capturing
from isorand._core.arrays.view import format_device
from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cuda import driver, graphs
from isorand._core.backends.cuda.driver import CudaStream
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT
from isorand._core.kernels import offset_reservation
from isorand._core.kernels.argument_block import PhiloxState, pack_words
from isorand._core.kernels.offset_reservation import (
    POSITION_BYTE_OFFSET,
    RESTART_POSITION_BYTE_OFFSET,
)
from isorand._core.kernels.tracing import CustomKernelSpec, IndirectStateKernel
from isorand._core.runtime.bindings import Reference, Slot, create_bindings
from isorand._core.runtime.launch_plan import KernelLaunch, LaunchPlan, create_header
from isorand._core.runtime.linked_plan import LinkedPlan
from isorand.errors import CaptureError, DeviceError


@memoize_compilation
def _link_reservation_plan(body: Callable[..., None], device: int) -> LinkedPlan:
    arguments = (Reference(slot) for slot in (Slot.OUT, Slot.KEY, Slot.OFFSET_INCREMENT))
    spec = IndirectStateKernel(CustomKernelSpec(body))
    return LinkedPlan(LaunchPlan(device, (KernelLaunch(spec, (*create_header(1, 1), *arguments)),)))


class _CaptureToken:
    """Lives as long as one graph that uses the state."""


class DeviceGeneratorState:
    def __init__(self, context: int, device: int) -> None:
        self._auxiliary_stream, self._device = graphs.get_auxiliary_stream(context), device
        self.address = graphs.allocate_state_slot(context)
        self._capture_tokens: WeakSet[_CaptureToken] = WeakSet()
        # Eager draws on one CUDA stream run in order, so they can reuse a slot.
        self._free_slots: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
        self.min_offset = 0  # the offset, without what replays have added since it was last read
        self._restarting_capture_id: int | None = None
        self._restart_position = 0

    def shares_context(self, stream: CudaStream) -> bool:
        return stream.context == self._auxiliary_stream.context

    def register_capture(self, stream: CudaStream, owner: object) -> None:
        """Keep `owner` alive for as long as the graph that is being captured on `stream`."""
        if not self.shares_context(stream):
            device = format_device(self._device)
            raise CaptureError(f"a generator's graphs must share a context; it has one on {device}")
        self._capture_tokens.add(token := _CaptureToken())
        graphs.retain_graph_resource(stream, (token, owner))

    def has_graphs(self) -> bool:
        graphs.release_expired_objects()
        return bool(self._capture_tokens)

    def read_offset(self) -> int:
        """Return the offset after all enqueued replays and draws."""
        self._synchronize_device()
        self.min_offset = self._read_position(self.address)
        return self.min_offset

    def write_state(self, state: PhiloxState) -> None:
        self._synchronize_device()
        self.upload_state(state)

    def upload_state(self, state: PhiloxState) -> None:
        """No enqueued kernel may be using the state."""
        self._upload_words(self.address, state)
        self.min_offset = state.position

    def _upload_words(self, address: int, words: Sequence[int]) -> None:
        self._auxiliary_stream.copy_to_device(address, pack_words(words))
        self._auxiliary_stream.synchronize()

    def begin_restart(self, stream: CudaStream) -> None:
        """Make the draws in the current capture of `stream` start at position 0 in each replay.

        That capture must have the kernel that calls `restart_device_offset` for this state.
        """
        with stream.activate_context():
            self._restarting_capture_id = graphs.get_capture_id(stream.cuda_stream)
        self._set_restart_position(0)

    def _set_restart_position(self, position: int) -> None:
        self._upload_words(self.address + RESTART_POSITION_BYTE_OFFSET, [position])
        self._restart_position = position

    def _has_fixed_offsets(self, increment: int, cuda_stream: int) -> bool:
        """An overflow is left to the reservation kernel."""
        if self._restarting_capture_id is None:
            return False
        with CudaStream(self._auxiliary_stream.context, cuda_stream).activate_context():
            is_restarting = graphs.get_capture_id(cuda_stream) == self._restarting_capture_id
        return is_restarting and self._restart_position + increment <= MAX_POSITION_COUNT

    @contextmanager
    def _reserve_fixed_offsets(self, increment: int) -> Iterator[int]:
        """Yield a constant slot, which saves a launch: each replay uses the same positions."""
        position = self._restart_position
        slot = graphs.allocate_state_slot(self._auxiliary_stream.context)
        self._upload_words(slot, PhiloxState(0, 0, position))
        self._set_restart_position(position + increment)
        try:
            yield slot
        except BaseException:
            with suppress(DeviceError):  # it would hide the original error
                self._set_restart_position(position)
            raise

    @contextmanager
    def reserve_offsets(self, increment: int, cuda_stream: int) -> Iterator[int]:
        """Enqueue a reservation, and yield its slot's address. Roll back if the block raises."""
        is_capturing = driver.is_capturing(cuda_stream)
        if is_capturing and self._has_fixed_offsets(increment, cuda_stream):
            with self._reserve_fixed_offsets(increment) as slot:
                yield slot
            return
        # A graph does not share its slots. A default stream handle depends on context and thread.
        stream_key = cuda_stream, driver.get_current_context(), threading.get_ident()
        free_slots = [] if is_capturing else self._free_slots[stream_key]
        context = self._auxiliary_stream.context
        slot = free_slots.pop() if free_slots else graphs.allocate_state_slot(context)
        bindings = create_bindings()
        bindings[Slot.KEY], bindings[Slot.OFFSET_INCREMENT] = self.address, increment
        bindings[Slot.OUT], bindings[Slot.CUDA_STREAM] = slot, cuda_stream
        self._launch_kernel(offset_reservation.reserve_device_offsets, bindings)
        try:
            yield slot
        except BaseException:
            with suppress(DeviceError):  # it would hide the original error
                self._launch_kernel(offset_reservation.rollback_device_offsets, bindings)
            raise
        finally:
            free_slots.append(slot)
        self.min_offset += 0 if is_capturing else increment

    @contextmanager
    def reserve_offsets_for_host(self, increment: int) -> Iterator[int]:
        """For a draw on another device: wait for a reservation, and yield its first position."""
        try:
            with self.reserve_offsets(increment, self._auxiliary_stream.cuda_stream) as slot:
                yield self._read_position(slot)
        except BaseException:
            # Wait for the rollback: the caller cannot order a replay after the auxiliary stream.
            with suppress(DeviceError):
                self._auxiliary_stream.synchronize()
            raise

    def _launch_kernel(self, body: Callable[..., None], bindings: object) -> None:
        _link_reservation_plan(body, self._device).execute_launches(bindings)

    def _synchronize_device(self) -> None:
        # The captured draws have not run, so the offset would not include them.
        if is_any_library_capturing(self._device):
            raise CaptureError(
                f"this generator's offset is kept on {format_device(self._device)}, and during a "
                "capture it cannot be read, set or used on another device"
            )
        self._auxiliary_stream.synchronize_context()

    def _read_position(self, slot: int) -> int:
        return self._auxiliary_stream.read_uint64(slot + POSITION_BYTE_OFFSET)
