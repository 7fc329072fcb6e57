"""The state of a layer's noise: drawn from PyTorch's generator, or taken from `key=`.

An eager layer holds it as three integers. A compiled or captured layer, and a key with a stream for
each row, hold it on the last axis of an int64 tensor on the layer's device. The operators' names
and schemas call it an `origin`; exported graphs contain them, so they must not change.
Only a `key` can select an engine other than Philox, which `state_layout.py` then encodes.
"""

import struct
import threading
from collections import OrderedDict
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch._C import _current_graph_task_id
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

from isorand._core.arrays.capture import is_torch_capturing
from isorand._core.arrays.torch_transformations import (
    get_storageless_mode_name,
    get_tracer_name,
    get_vmap_randomness,
)
from isorand._core.arrays.view import ArrayView
from isorand._core.backends.cuda import driver
from isorand._core.dispatch.string_hashing import expand_strings
from isorand._core.dtypes import convert_to_signed
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.counter_layout import FOLD_IN_DOMAIN, STRING_DOMAIN
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.integrations.lazy_fold_in import LazyFoldInGenerator
from isorand._core.integrations.torch.state_layout import STATE_LENGTHS, STATE_PADDINGS, pad_state
from isorand._core.integrations.torch.state_operators import (
    ENGINE_SCHEMA,
    create_state,
    derive_children,
)
from isorand._core.runtime.generator_state import GeneratorState, Keys
from isorand._core.runtime.launch_plan import ALIGNMENT_COUNT
from isorand.errors import CaptureError

HostState: TypeAlias = tuple[int, ...]  # key, c3 and position, each in the range of int64
NoiseState: TypeAlias = Any  # a `HostState` or a tensor
PLAIN_TENSOR_CLASSES = (torch.Tensor, torch.nn.Parameter)
# (device) -> the current CUDA stream. Builds of PyTorch without CUDA lack it.
get_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

WORD_LIMIT = 2**62  # exclusive
WORD_MASK = WORD_LIMIT - ALIGNMENT_COUNT  # a position starts a Philox block
# The arguments of `random_`. PyTorch's own kernel gives the same low bits without WORD_LIMIT, in
# three quarters of the time. The override's does not, so it sets this.
random_bounds: tuple[int, ...] = ()
_STRING_FLAG = 2**32  # in the low half of a number that is folded in with STRING_DOMAIN
STATE_LAYOUT = struct.Struct("3q")
# PyTorch requires a multiple of 4. The prime factor shows whether other code has moved an offset.
CUDA_OFFSET_STEP = 4 * (2**19 - 1)
_MAX_RECORDED_STATES = 2**14
CallId: TypeAlias = tuple[int, int, int]  # a device, and the seed and offset of its generator
recorded_states: OrderedDict[CallId, HostState] = OrderedDict()  # the oldest is first


def create_word_buffer(state_count: int) -> tuple[bytearray, torch.Tensor]:
    """Return memory for `state_count` states, and an int64 tensor that shares it."""
    memory = bytearray(state_count * STATE_LAYOUT.size)
    with torch.inference_mode(False):
        return memory, torch.frombuffer(memory, dtype=torch.int64)


class _WordBuffer(threading.local):
    """Three words for each thread, because `random_` releases the GIL."""

    def __init__(self) -> None:
        self.contents: Any = None

    def create_contents(self) -> Any:
        """Return a function that randomizes the words, one that reads them, and their tensor."""
        memory, words = create_word_buffer(1)
        read_words = partial(STATE_LAYOUT.unpack, memory)
        self.contents = words.random_, read_words, words
        return self.contents


word_buffer = _WordBuffer()


def draw_host_state() -> HostState:
    """Draw from the CPU generator, so that one `torch.manual_seed` gives one result everywhere."""
    key, c3, position = torch.randint(WORD_LIMIT, (3,), device="cpu").tolist()
    return key & WORD_MASK, c3 & WORD_MASK, position & WORD_MASK


def _draw_device_state(device: torch.device) -> NoiseState:
    """PyTorch can replay, compile and recompute a draw by one of its own operators."""
    return torch.randint(WORD_LIMIT, (3,), device=device) & -ALIGNMENT_COUNT


def identify_cuda_call(device: int) -> CallId:
    """Advance the default generator of `device`, and return its seed and previous offset.

    Checkpoints on several GPUs restore the one CPU generator concurrently. Each has exclusive use
    of its GPU's generator, so that generator's seed and offset identify the call.
    """
    generator = torch.cuda.default_generators[device]
    offset = generator.get_offset()
    generator.set_offset(offset + CUDA_OFFSET_STEP)
    return device, generator.initial_seed(), offset


def record_or_restore_state(state: HostState, call_id: CallId) -> HostState:
    """Record `state`, or give a checkpoint's recomputation the state of its forward pass."""
    if _current_graph_task_id() != -1:  # in a backward pass
        return recorded_states.get(call_id, state)
    recorded_states.pop(call_id, None)
    recorded_states[call_id] = state
    if len(recorded_states) > _MAX_RECORDED_STATES:
        recorded_states.popitem(False)
    return state


def _require_replayable(is_derived_on_replay: bool) -> None:
    if not is_derived_on_replay:
        raise CaptureError(
            "every replay of a CUDA graph would repeat this key's noise; leave `key` out, or call "
            "fold_in during the capture with the step in a CUDA tensor"
        )


def _convert_keys_to_tensor(keys: Keys, device: torch.device, engine: str) -> NoiseState:
    """Return the states at position 0."""
    pairs = keys.owner if isinstance(keys, ArrayView) else np.array(keys, np.uint64).view(np.int64)
    pairs = pairs if isinstance(pairs, torch.Tensor) else torch.from_dlpack(pairs)
    return pad_state(pairs.to(device), engine)


@hide_from_dynamo
def get_eager_state(key: Any, x: torch.Tensor) -> NoiseState:
    """Return the state for a layer that no tracer, transform or dispatch mode observes."""
    is_cuda = x.is_cuda
    cuda_stream = is_cuda and get_raw_stream(device := x.get_device())
    is_capturing = cuda_stream and driver.is_capturing(cuda_stream)
    if key is not None:
        state = key._state
        if is_capturing:
            _require_replayable(state.restarts_on_replay)
        if state.batched_keys is not None:
            return _convert_keys_to_tensor(state.batched_keys, x.device, state.settings.engine)
        return convert_to_signed(state.key), state.c3, 0, *STATE_PADDINGS[state.settings.engine]
    if is_capturing:
        return _draw_device_state(x.device)
    # This equals `draw_host_state()`, without its allocation. A dispatch mode could cache or reject
    # the in-place update, but none is active.
    randomize_words, read_words, _ = word_buffer.contents or word_buffer.create_contents()
    randomize_words(*random_bounds)
    key, c3, position = read_words()
    state = key & WORD_MASK, c3 & WORD_MASK, position & WORD_MASK
    return record_or_restore_state(state, identify_cuda_call(device)) if is_cuda else state


def _convert_to_operand(number: object) -> Any:
    """Return an int or a tensor. NumPy's conversion keeps Python's floats exact."""
    if isinstance(number, float) and number.is_integer():
        return int(number)
    if isinstance(number, (int, torch.Tensor)):
        return number
    return torch.from_numpy(np.asarray(number))


def _draw_recomputable_state(x: torch.Tensor) -> NoiseState:
    return torch.ops.isorand.random_origin(torch.empty(0, device=x.device))


def _draw_traced_state(x: torch.Tensor) -> NoiseState:
    if torch.compiler.is_dynamo_compiling():
        if functorch_config.activation_memory_budget < 1:
            # The partitioner may then recompute any operator in the backward graph, but it restores
            # the generator's state only for random operators inside a checkpoint.
            return checkpoint(_draw_recomputable_state, x, use_reentrant=False)
    elif (
        x.is_cuda
        and type(x) in PLAIN_TENSOR_CLASSES
        and not is_torch_capturing(x.get_device())
        and not (
            get_tracer_name()
            or get_storageless_mode_name()
            or torch._C._are_functorch_transforms_active()
        )
    ):
        # A mode such as FlopCounterMode may cover only one of a checkpoint's two passes.
        state = record_or_restore_state(draw_host_state(), identify_cuda_call(x.get_device()))
        return torch.tensor(state, device=x.device)
    return _draw_device_state(x.device)


def get_traced_state(key: Any, x: torch.Tensor) -> NoiseState:
    """Return the state as the result of operators, which a tracer records."""
    if key is None:
        return _draw_traced_state(x)
    if not torch.compiler.is_dynamo_compiling() and "different" in get_vmap_randomness():
        raise RuntimeError(
            "key would give the same noise to every row of torch.vmap with randomness='different'; "
            "omit key, or call the layer on the whole batch with key=rng.fold_in(ids)"
        )
    is_lazy = isinstance(key, LazyFoldInGenerator)
    parent, numbers = (key.parent, key.numbers) if is_lazy else (key, ())
    parent_key, c3, batched_keys = _read_keys(parent)
    operands = [(_convert_to_operand(x), is_digest) for x, is_digest in expand_strings(numbers)]
    number_tensors = [None if isinstance(operand, int) else operand for operand, _ in operands]
    halves = []
    # An operator's integers are int64, so each word is split into its high and low halves.
    for operand, is_digest in [(parent_key, False), (c3, False), *operands]:
        word = operand if isinstance(operand, int) else 0
        halves += [word // 2**32, word % 2**32 + (_STRING_FLAG if is_digest else 0)]
    engine = parent._state.settings.engine
    return torch.ops.isorand.origin(halves, batched_keys, number_tensors, x.device, engine)


def _read_keys(generator: Any) -> tuple[int, int, Any]:
    """Return the key, c3 and batched keys, in a way that Dynamo can trace and guard."""
    state = generator._state
    # For `state.key`, Dynamo in PyTorch 2.11 gives the ctypes field descriptor and not its value.
    key = super(GeneratorState, state).__getattribute__("key")
    c3 = super(GeneratorState, state).__getattribute__("c3")
    keys = state.batched_keys
    return key, c3, None if keys is None else torch.as_tensor(keys.owner)


@hide_from_dynamo
def _derive_state(
    halves: list[int],
    batched_keys: torch.Tensor | None,
    number_tensors: list[torch.Tensor],
    device: torch.device,
    engine: str = DEFAULT_ENGINE,
) -> NoiseState:
    """Fold each number into the parent's keys: its tensor if it has one, or else its word."""
    if device.type == "cuda" and is_torch_capturing(device.index):
        _require_replayable(any(tensor is not None and tensor.is_cuda for tensor in number_tensors))
    key, c3, *numbers = (
        high * 2**32 + low % 2**32 for high, low in zip(halves[::2], halves[1::2], strict=True)
    )
    state = create_state(key, c3, 0, engine) if batched_keys is None else batched_keys
    for number, tensor, low in zip(numbers, number_tensors, halves[5::2], strict=True):
        domain = STRING_DOMAIN if low & _STRING_FLAG else FOLD_IN_DOMAIN
        state = derive_children(state, tensor, number, domain, engine)
    return state.to(device) if numbers else pad_state(state[..., :2].to(device), engine)


def _create_fake_state(
    halves: list[int],
    batched_keys: torch.Tensor | None,
    number_tensors: list[torch.Tensor],
    device: torch.device,
    engine: str = DEFAULT_ENGINE,
) -> NoiseState:
    shapes = [tensor.shape for tensor in number_tensors if tensor is not None]
    parent_shape = () if batched_keys is None else batched_keys.shape[:-1]
    batch_shape = torch.broadcast_shapes(parent_shape, *shapes)
    return torch.empty((*batch_shape, STATE_LENGTHS[engine]), dtype=torch.int64, device=device)


torch.library.define(
    "isorand::origin",
    f"(SymInt[] halves, Tensor? rows, Tensor?[] given, Device device, {ENGINE_SCHEMA}) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)
torch.library.impl("isorand::origin", "default", _derive_state)
torch.library.register_fake("isorand::origin", _create_fake_state)

# Inductor would replace a bare `randint` by a seed operator that is outside the checkpoint.
torch.library.define(
    "isorand::random_origin", "(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded
)
torch.library.impl(
    "isorand::random_origin", "default", lambda like: _draw_device_state(like.device)
)
torch.library.register_fake(
    "isorand::random_origin", lambda like: like.new_empty(3, dtype=torch.int64)
)
