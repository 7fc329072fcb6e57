"""The operators that produce explicit states: reserving offsets, advancing a child, and `fold_in`.

Only `reserve_offsets` has a side effect. Exported graphs contain these names and schemas.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch._library.effects import EffectType

from isorand._core.arrays.torch_adapter import ADAPTER
from isorand._core.arrays.torch_transformations import get_enclosing_vmaps, require_unchunked
from isorand._core.arrays.view import CPU
from isorand._core.dispatch.keys import derive_keys
from isorand._core.dtypes import convert_to_signed
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.counter_layout import PhiloxStream
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.integrations.torch.explicit_state import run_from_state
from isorand._core.integrations.torch.state_layout import STATE_LENGTHS, STATE_PADDINGS, pad_state
from isorand._core.operations.registry import FOLD_IN
from isorand._core.recomputation import OUTER_GENERATOR_DRAW, require_reproducible, validate_key_use
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand._core.runtime.state_handles import IDENTIFIER_INDEX, states_by_identifier
from isorand.errors import CaptureError

LIBRARY = torch.library.Library("isorand", "FRAGMENT")
# A kernel for this key runs before any transform of `torch.func`, and sees all of them.
TRANSFORM_DISPATCH_KEY = "FuncTorchDynamicLayerFrontMode"
# The host reads or writes a state, so Inductor must keep these operators out of its CUDA graphs.
TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)
# PyTorch omits an argument that has its default value, so each kernel repeats that default.
ENGINE_SCHEMA = f'str engine="{DEFAULT_ENGINE}"'

_WORD_MASK = 2**64 - 1
_CPU_DEVICE = torch.device("cpu")
_COPIED_STATE_SETTINGS = Settings("torch", CPU, "float64", None)
# A copy of a handle does not own its state, and would restart from a stale offset without this.
_states_of_copied_handles: dict[int, GeneratorState] = {}


def create_state(key: int, c3: int, position: int, engine: str) -> torch.Tensor:
    words = convert_to_signed(key), c3, convert_to_signed(position), *STATE_PADDINGS[engine]
    return torch.tensor(words, dtype=torch.int64, device=_CPU_DEVICE)


def _find_generator_state(handle: torch.Tensor) -> GeneratorState:
    """A handle that outlived its generator, as a loaded one may, resumes at its recorded offset."""
    words = handle.tolist()
    identifier = words[IDENTIFIER_INDEX]
    state: GeneratorState | None = states_by_identifier.get(identifier)
    if state is None:
        key, c3, offset = (word & _WORD_MASK for word in words[:3])
        state = GeneratorState(_COPIED_STATE_SETTINGS, PhiloxStream(key, c3), offset)
    elif ctypes.addressof(state) == handle.data_ptr():
        return state
    state = _states_of_copied_handles.setdefault(identifier, state)
    return states_by_identifier.setdefault(identifier, state)


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _allocate_state_copy(state: torch.Tensor, *_: object) -> torch.Tensor:
    return state.new_empty(state.shape)


@hide_from_dynamo
def _reserve_offsets(
    handle: torch.Tensor, keys: torch.Tensor | None, count: int, engine: str = DEFAULT_ENGINE
) -> torch.Tensor:
    state = _find_generator_state(handle)
    require_reproducible(state.seeding_token, OUTER_GENERATOR_DRAW)
    # The launcher rejects a host state under capture, but not a CUDA tensor with a fixed position.
    if keys is not None and keys.is_cuda and _is_capturing():
        raise CaptureError(
            "a compiled draw from a generator with batched keys cannot be captured in a CUDA "
            "graph: replays would repeat its values; call fold_in inside the compiled function"
        )
    with state.reserve_offsets(count) as start:
        assert not isinstance(start, int)  # only a draw on the GPU is given an address
        if keys is None:
            return create_state(*start, engine)
        states = pad_state(keys, engine).contiguous()
        states[..., 2].fill_(convert_to_signed(start.position))
        return states


def _reserve_fake_offsets(
    handle: torch.Tensor,
    keys: torch.Tensor | None,
    count: int | torch.SymInt,
    engine: str = DEFAULT_ENGINE,
) -> torch.Tensor:
    if keys is None:
        return handle.new_empty(STATE_LENGTHS[engine], device=_CPU_DEVICE)
    return keys.new_empty((*keys.shape[:-1], STATE_LENGTHS[engine]))


@hide_from_dynamo
def _copy_state(state: torch.Tensor, *_: object) -> torch.Tensor:
    return state.clone(memory_format=torch.contiguous_format)


@hide_from_dynamo
def _advance_state(state: torch.Tensor, count: int) -> torch.Tensor:
    following = _copy_state(state)
    following[..., 2].add_(count)
    return following


def _get_batched_levels(tensor: torch.Tensor) -> set[int]:
    levels = set()
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            levels.add(_functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return levels


def _compute_row_index(keyed_levels: set[int]) -> tuple[Any, Any]:
    """Return the flat index among the rows of `randomness="different"`, or None, and their count.

    The vmaps at `keyed_levels` have a stream for each row, so their `randomness` does not apply.
    """
    row_index, row_count = None, 1
    for level, batch_size, randomness in get_enclosing_vmaps():
        if level in keyed_levels:
            continue
        if randomness == "error":
            raise RuntimeError(
                "a draw under torch.vmap needs randomness='different' or randomness='same', or a "
                "generator from fold_in of a batched number; got randomness='error'"
            )
        if randomness == "same":
            require_unchunked()
            continue
        with torch._C._DisableFuncTorch():
            index = torch.arange(batch_size, device=_CPU_DEVICE)
        index = _functorch._add_batch_dim(index, 0, level)
        row_index = index if row_index is None else row_index * batch_size + index
        row_count = row_count * batch_size
    return row_index, row_count


def _shift_position(state: torch.Tensor, count: int | torch.SymInt | torch.Tensor) -> Any:
    """Add `count`, an integer or a 0-d tensor, with operators that every transform supports."""
    return state + (torch.arange(state.shape[-1], device=state.device) == 2) * count


def _select_row_state(
    state: torch.Tensor, row_index: torch.Tensor | None, count: int | torch.SymInt
) -> torch.Tensor:
    """Rows may have different positions only in a CPU state."""
    return state.clone() if row_index is None else _shift_position(state.cpu(), row_index * count)


@hide_from_dynamo
def _reserve_transformed_offsets(
    handle: torch.Tensor, keys: torch.Tensor | None, count: int | torch.SymInt, *options: object
) -> torch.Tensor:
    row_index, row_count = _compute_row_index(set())
    with torch._C._DisableFuncTorch():
        state = torch.ops.isorand.reserve_offsets.default(handle, keys, count * row_count, *options)
    return _select_row_state(state, row_index, count)


@hide_from_dynamo
def _select_transformed_state(state: torch.Tensor, count: int | torch.SymInt) -> torch.Tensor:
    row_index, _ = _compute_row_index(_get_batched_levels(state))
    return _select_row_state(state, row_index, count)


@hide_from_dynamo
def _advance_transformed_state(state: torch.Tensor, count: int | torch.SymInt) -> torch.Tensor:
    _, row_count = _compute_row_index(_get_batched_levels(state))
    return _shift_position(state, count * row_count)


def _allocate_children(
    parent: torch.Tensor,
    number: torch.Tensor | None,
    number_value: int | float | None,
    domain: int,
    engine: str = DEFAULT_ENGINE,
) -> torch.Tensor:
    """The children are on a GPU if `number` or `parent` is."""
    length = STATE_LENGTHS[engine]
    if number is None:
        return parent.new_empty((*parent.shape[:-1], length))
    shape = torch.broadcast_shapes(parent.shape[:-1], number.shape)
    return (parent if number.is_cpu else number).new_empty((*shape, length), dtype=torch.int64)


def _prepare_operand(tensor: torch.Tensor, device: torch.device) -> Any:
    """The dispatcher copies a view to `device`, in a way that a CUDA graph can capture."""
    if tensor.device == device:
        return tensor
    return ADAPTER.create_view(tensor.contiguous(), "number", None)


def _register_key_use(handle: torch.Tensor, identifier: int) -> None:
    if _is_capturing():
        _find_generator_state(handle).has_captured_keys = True
    state = states_by_identifier.get(identifier)
    if state is not None and state.key_change:
        state.key_change = validate_key_use(state.key_change)


@hide_from_dynamo
def derive_children(
    parent: torch.Tensor, number: Any, number_value: Any, domain: int, engine: str = DEFAULT_ENGINE
) -> torch.Tensor:
    """Return the children's states at position 0. Each row of `parent` starts with key and c3."""
    if number is not None and not number.ndim and number.is_cpu:
        number, number_value = None, number.item()
    arguments = {"number": number_value, "domain": domain}
    if parent.is_cpu and parent.ndim == 1:
        key, c3, *_ = words = parent.tolist()
        if len(words) > IDENTIFIER_INDEX:  # `parent` is a handle
            _register_key_use(parent, words[IDENTIFIER_INDEX])
        if number is None:
            child = derive_keys(PhiloxStream(key & _WORD_MASK, c3), number_value, domain, engine)
            return create_state(child[0], child[1], 0, engine)  # type: ignore[arg-type]
        device, arguments = number.device, arguments | {"key": key, "c3": c3}
    else:
        device = parent.device if number is None or number.is_cpu else number.device
        arguments["parent_keys"] = _prepare_operand(parent.contiguous(), device)
    if number is not None:
        arguments["number"] = _prepare_operand(number, device)
    keys = run_from_state(FOLD_IN, (0,) * STATE_LENGTHS[engine], arguments, device)
    return pad_state(keys, engine)


def move_batch_axis(tensor: Any, batch_axis: int | None, ndim: int) -> Any:
    """Return `tensor` with the batch axis first and `ndim` more axes, if it has a batch axis."""
    if batch_axis is None:
        return tensor
    tensor = tensor.movedim(batch_axis, 0)
    return tensor[(slice(None), *[None] * (ndim + 1 - tensor.ndim))]


def _fold_in_batches(
    info: Any,
    batch_axes: tuple[int | None, ...],
    parent: torch.Tensor,
    number: torch.Tensor | None,
    *options: object,
) -> tuple[torch.Tensor, int]:
    parent_axis, number_axis = batch_axes[:2]
    ndim = parent.ndim - 1 - (parent_axis is not None)
    if number is not None:
        ndim = max(ndim, number.ndim - (number_axis is not None))
    parent = move_batch_axis(parent, parent_axis, ndim + 1)
    number = move_batch_axis(number, number_axis, ndim)
    return torch.ops.isorand.fold_in.default(parent, number, *options), 0


def define_operator(
    name: str, schema: str, run: Callable[..., object], run_fake: Callable[..., object]
) -> None:
    LIBRARY.define(name + schema, tags=TAGS)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"isorand::{name}", run_fake, lib=LIBRARY)


define_operator(
    "reserve_offsets",
    f"(Tensor generator, Tensor? keys, SymInt count, {ENGINE_SCHEMA}) -> Tensor",
    _reserve_offsets,
    _reserve_fake_offsets,
)
# An ordered effect keeps a compiler from dropping, merging or reordering the calls.
LIBRARY._register_effectful_op("isorand::reserve_offsets", EffectType.ORDERED)
LIBRARY.impl("reserve_offsets", _reserve_transformed_offsets, TRANSFORM_DISPATCH_KEY)

# A child's state for a draw of `count` positions, which only `torch.vmap` changes, and the next.
_STATE_SCHEMA = "(Tensor state, SymInt count) -> Tensor"
define_operator("select_state", _STATE_SCHEMA, _copy_state, _allocate_state_copy)
LIBRARY.impl("select_state", _select_transformed_state, TRANSFORM_DISPATCH_KEY)
define_operator("advance_state", _STATE_SCHEMA, _advance_state, _allocate_state_copy)
LIBRARY.impl("advance_state", _advance_transformed_state, TRANSFORM_DISPATCH_KEY)

define_operator(
    "fold_in",
    f"(Tensor parent, Tensor? number, Scalar? number_value, int domain, {ENGINE_SCHEMA}) -> Tensor",
    derive_children,
    _allocate_children,
)
torch.library.register_vmap("isorand::fold_in", _fold_in_batches, lib=LIBRARY)
