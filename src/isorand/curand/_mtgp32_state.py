"""The state of MTGP32. It cannot jump ahead, so every subsequence's words are kept."""

import base64
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.transfers import bind_stream, copy_to_host, transfer_view
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.dispatch.context import ExecutionContext
from isorand._core.dispatch.sequences import (
    DeviceConstant,
    DrawRequest,
    JaxStateBuffer,
    RawStateBuffer,
    StateBuffer,
    allocate_state_buffer,
    create_eager_context,
    load_dispatcher,
)
from isorand._core.engines.mtgp32 import PARALLEL_WORD_COUNT, STATE_WORD_COUNT, load_parameter_sets
from isorand._core.operations.curand.mtgp32 import Mtgp32Operation
from isorand._core.operations.sequences import CPU_CHUNK_SIZE
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.serialization import parse_large_integer
from isorand.curand._engine_state import Draw, EngineState
from isorand.curand.kinds import Kind
from isorand.typing import Size


@cache
def _load_parameter_table() -> DeviceConstant:
    return DeviceConstant(load_parameter_sets())


def _create_host_view(content: np.ndarray) -> ArrayView:
    return arrays.load_adapter("numpy").create_view(content, "state", None)


def _download_words(view: ArrayView) -> np.ndarray:
    if view.device != CPU:  # the stream that wrote them may have been destroyed
        bind_stream(view, 0).synchronize_context()
    return copy_to_host(view._replace(cuda_stream=None))


class Mtgp32State(EngineState):
    """A draw reads one buffer and writes the other, so a failed draw changes nothing."""

    def __init__(self, subsequence_count: int) -> None:
        super().__init__(Kind.MTGP32)
        self._subsequence_count = subsequence_count
        self._byte_count = 4 * STATE_WORD_COUNT * subsequence_count
        self._offset = 0
        self._unit_count = 0  # the units of 256 words that led to `_current`
        self._current: StateBuffer | None = None  # None stands for the seed's state
        self._spare: StateBuffer | None = None
        self._ordering_key: Hashable = None

    def get_offset(self) -> int:
        return self._offset

    def advance_offset(self, increment: int) -> None:
        self._offset += increment

    def _transfer_words(self, context: ExecutionContext) -> StateBuffer | None:
        if self._current is None:
            return None
        words = _download_words(self._current.view)
        if context.placement.adapter.is_jax:
            return JaxStateBuffer(words)
        view = transfer_view(_create_host_view(words), context.placement, context.cuda_stream)
        return RawStateBuffer.from_view(view)

    def create_draw(self, request: DrawRequest) -> Draw:
        subsequence_count = self._subsequence_count
        get_parameter_table = _load_parameter_table().create_argument_getter(request)
        _, dispatch = load_dispatcher(Mtgp32Operation, request.method, subsequence_count)
        element_count, dtype = request.element_count, request.dtype

        def draw_samples(
            state: GeneratorState,
            size: Size,
            out: Any,
            cuda_stream: int | None,
            mean: object,
            stddev: object,
        ) -> Any:
            end_offset = self._offset + element_count
            if end_offset > self._max_offset:
                raise self._create_overflow_error(request)
            source, target = self._current, self._spare
            ordering_key = request.get_ordering_key(cuda_stream)
            if target is None or ordering_key != self._ordering_key:
                context = create_eager_context(state, out, cuda_stream)
                if ordering_key != self._ordering_key:
                    source = self._transfer_words(context)
                target = allocate_state_buffer(self._byte_count, context)
            skipped_words = self._offset - self._unit_count * PARALLEL_WORD_COUNT
            samples = dispatch(
                state,
                size,
                dtype,
                out,
                None,
                cuda_stream,
                True,
                mean,
                stddev,
                get_parameter_table(cuda_stream),
                source and source.argument,
                target.argument,
                self._unit_count % subsequence_count,
                skipped_words,
                (skipped_words // CPU_CHUNK_SIZE).bit_length(),
            )
            # No call separates these assignments, so an interrupt cannot either.
            self._offset, self._unit_count = end_offset, end_offset // PARALLEL_WORD_COUNT
            self._current, self._spare, self._ordering_key = target, source, ordering_key
            return samples

        return draw_samples

    def encode_state(self) -> dict[str, object]:
        words = (
            self._current and base64.b64encode(_download_words(self._current.view).data).decode()
        )
        skipped_words = self._offset - self._unit_count * PARALLEL_WORD_COUNT
        return {"turns": str(self._unit_count), "head": str(skipped_words), "words": words}

    def restore_state(self, offset: int, saved: Mapping[str, Any]) -> None:
        self._unit_count, skipped_words = (
            parse_large_integer(saved[key], key, offset) for key in ("turns", "head")
        )
        self._offset = self._unit_count * PARALLEL_WORD_COUNT + skipped_words
        if self._offset != offset:  # the next draw would step through a gap of any length
            raise ValueError(f"offset is {offset}, but the subsequences are at {self._offset}")
        if self._unit_count or saved["words"] is not None:
            content = np.frombuffer(base64.b64decode(saved["words"], validate=True), np.uint8)
            if content.size != self._byte_count:
                raise ValueError(f"words must hold {self._byte_count} bytes; got {content.size}")
            self._current = RawStateBuffer.from_view(_create_host_view(content))
