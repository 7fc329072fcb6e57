"""The Philox state of each call of a replaced operator, taken from a `torch.Generator`.

Call n after `manual_seed(seed)` gets the n-th three words of a CPU generator with that seed. A CPU
generator produces them itself, and a CUDA generator holds n in its offset.

The default generators of all devices share the CPU's sequence while they have its seed. Otherwise a
program that initializes weights on the CPU and applies dropout on a GPU would get other masks than
the same program on the CPU alone.
"""

import hashlib
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from isorand._core.arrays.capture import is_torch_capturing
from isorand._core.integrations.torch.aten_kernels import original_kernels
from isorand._core.integrations.torch.noise_state import (
    CUDA_OFFSET_STEP,
    STATE_LAYOUT,
    WORD_MASK,
    HostState,
    NoiseState,
    create_word_buffer,
    record_or_restore_state,
    recorded_states,
    word_buffer,
)
from isorand._core.platform import create_fork_safe_lock, register_fork_hooks

_STATES_PER_BLOCK = 1024
_CPU_GENERATOR = torch.default_generator
_sequence_lock = create_fork_safe_lock()


def _convert_words(words: tuple[int, ...], seed: int) -> HostState:
    """Mix in the high half of `seed`, which a CPU generator ignores."""
    key, c3, position = words
    return key & WORD_MASK ^ seed >> 32, c3 & WORD_MASK, position & WORD_MASK


def _draw_cpu_state(generator: torch.Generator) -> HostState:
    _, read_words, words = word_buffer.contents or word_buffer.create_contents()
    if generator is _CPU_GENERATOR:  # converting the argument takes a sixth of the time
        original_kernels["random_", "CPU"](words)
    else:
        original_kernels["random_", "CPU"](words, generator=generator)
    return _convert_words(read_words(), generator.initial_seed())


class _StateSequence:
    """Random access to the states that a CPU generator gives after `manual_seed(seed)`."""

    def __init__(self, seed: int) -> None:
        self._seed, self._generator = seed, torch.Generator("cpu").manual_seed(seed)
        self._memory, self._words = create_word_buffer(_STATES_PER_BLOCK)
        self._block_starts, self._block_index = [self._generator.get_state()], -1

    def _load_block(self, block_index: int) -> None:
        self._block_index = -1
        for index in range(min(block_index, len(self._block_starts) - 1), block_index + 1):
            self._generator.set_state(self._block_starts[index])
            original_kernels["random_", "CPU"](self._words, generator=self._generator)
            if index + 1 == len(self._block_starts):
                self._block_starts.append(self._generator.get_state())
        self._block_index = block_index

    def get_state(self, index: int) -> HostState:
        block_index, row = divmod(index, _STATES_PER_BLOCK)
        with _sequence_lock:
            if block_index != self._block_index:
                self._load_block(block_index)
            words = STATE_LAYOUT.unpack_from(self._memory, row * STATE_LAYOUT.size)
        return _convert_words(words, self._seed)


_get_state_sequence = lru_cache(256)(_StateSequence)


def _draw_cuda_state(generator: torch.Generator) -> HostState:
    """Return a function of the seed and the offset of `generator` alone, and advance it."""
    with _sequence_lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + CUDA_OFFSET_STEP)
    index, remainder = divmod(offset, CUDA_OFFSET_STEP)
    if not remainder:
        return _get_state_sequence(seed).get_state(index)
    # Other code has moved the offset. DTensor, for one, does so to give each shard its own samples.
    digest = hashlib.blake2b(struct.pack("2Q", seed, offset), digest_size=STATE_LAYOUT.size)
    return _convert_words(STATE_LAYOUT.unpack(digest.digest()), 0)


class _SharedSequence:
    """The default CPU generator's sequence, which the default CUDA generators share.

    A CUDA generator that is rewound without the CPU's, as by `torch.cuda.set_rng_state`, repeats
    its recorded states until it reaches its end offset again.
    """

    def __init__(self) -> None:
        self._end_offsets: dict[int, int] = {}  # by device: the offset after its latest new state
        self._cpu_generator_state: Any = None  # after the latest new state

    def clear_history(self) -> None:
        self._end_offsets.clear()

    def _update_end_offsets(self) -> None:
        for device, end_offset in tuple(self._end_offsets.items()):
            offset = torch.cuda.default_generators[device].get_offset()
            if offset < end_offset and self._is_cpu_generator_modified():
                self._end_offsets[device] = offset

    def _is_cpu_generator_modified(self) -> bool:
        return not torch.equal(_CPU_GENERATOR.get_state(), self._cpu_generator_state)

    def draw_cpu_state(self) -> HostState:
        # A CUDA generator's offset cannot be read during a capture.
        if not self._end_offsets or torch.cuda.is_current_stream_capturing():
            return _draw_cpu_state(_CPU_GENERATOR)
        self._update_end_offsets()
        state = _draw_cpu_state(_CPU_GENERATOR)
        self._cpu_generator_state = _CPU_GENERATOR.get_state()
        return state

    def draw_cuda_state(
        self, device: int, generator: torch.Generator, seed: int, offset: int
    ) -> HostState:
        call_id, end_offsets = (device, seed, offset), self._end_offsets
        is_rewound = offset < end_offsets.get(device, 0)
        if is_rewound or len(end_offsets) > (device in end_offsets):  # or there is another device
            self._update_end_offsets()
            is_rewound = offset < end_offsets.get(device, 0)
        generator.set_offset(offset + CUDA_OFFSET_STEP)
        if is_rewound and (state := recorded_states.get(call_id)):
            return state
        state = record_or_restore_state(_draw_cpu_state(_CPU_GENERATOR), call_id)
        self._cpu_generator_state = _CPU_GENERATOR.get_state()
        end_offsets[device] = offset + CUDA_OFFSET_STEP
        return state


shared_sequence = _SharedSequence()
register_fork_hooks(after_in_child=shared_sequence.clear_history)  # a child cannot use CUDA


class _FusedKernelFlag(threading.local):
    is_running = False


_fused_kernel = _FusedKernelFlag()


def warn_about_external_draws(device: int) -> None:
    warnings.warn(
        f"code outside isorand has advanced the generator of cuda:{device}, as a CUDA graph's "
        "replay, a DTensor or a kernel with built-in dropout does; its samples, and later ones on "
        "that device, differ from the CPU's until the next torch.manual_seed",
        RuntimeWarning,
        stacklevel=1,
    )


def draw_uncaptured_cuda_state(device: int, generator: Any) -> HostState:
    default_generator = torch.cuda.default_generators[device]
    if generator is not None and generator._cdata != default_generator._cdata:
        return _draw_cuda_state(generator)
    seed = default_generator.initial_seed()
    if seed == _CPU_GENERATOR.initial_seed() and not _fused_kernel.is_running:
        offset = default_generator.get_offset()
        if not offset % CUDA_OFFSET_STEP:
            return shared_sequence.draw_cuda_state(device, default_generator, seed, offset)
        warn_about_external_draws(device)
    return _draw_cuda_state(default_generator)


def draw_operator_state(tensor: torch.Tensor, generator: Any) -> NoiseState:
    """Return the state for one call whose output is on the device of `tensor`."""
    is_cuda = tensor.is_cuda
    if generator is not None and (generator.device.type == "cuda") != is_cuda:
        raise RuntimeError(
            f"Expected a '{tensor.device.type}' device type for generator but found "
            f"'{generator.device.type}'"
        )
    if not is_cuda:
        if generator is None or generator._cdata == _CPU_GENERATOR._cdata:  # type: ignore[attr-defined]
            return shared_sequence.draw_cpu_state()
        return _draw_cpu_state(generator)
    if not is_torch_capturing(device := tensor.get_device()):
        return draw_uncaptured_cuda_state(device, generator)
    # PyTorch advances the generator of its own kernel at each replay.
    words = torch.empty(3, dtype=torch.int64, device=tensor.device)
    original_kernels["random_", "CUDA"](words, generator=generator)
    return words.bitwise_and_(WORD_MASK)


@contextmanager
def isolate_cuda_generator(device: int, state_count: int) -> Iterator[None]:
    """Let a fused kernel use the default generator, and consume exactly `state_count` states."""
    if is_torch_capturing(device):
        yield
        return
    keys = [draw_uncaptured_cuda_state(device, None)[0] for _ in range(state_count)]
    generator, was_running = torch.cuda.default_generators[device], _fused_kernel.is_running
    offset = generator.get_offset()
    try:
        _fused_kernel.is_running = True
        generator.set_offset(keys[0] - keys[0] % CUDA_OFFSET_STEP + 4)  # not a state's index
        yield
    finally:
        _fused_kernel.is_running = was_running
        generator.set_offset(offset)
