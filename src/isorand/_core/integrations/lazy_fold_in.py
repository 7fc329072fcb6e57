"""`fold_in` under a PyTorch tracer or transform, where the numbers may have no values yet."""

import copy
import sys
from typing import Any, cast

import numpy as np

from isorand._core.dynamo import (
    OpaqueProperty,
    allow_dynamo_inlining,
    get_fx_trace,
    hide_from_dynamo,
    is_dynamo_tracing,
    is_self_created_by_trace,
)
from isorand._core.recomputation import get_recomputation_token
from isorand._core.runtime.generator_state import UNCACHED_SETTINGS_ID, GeneratorState
from isorand._core.runtime.settings import Settings

_OWN_ATTRIBUTES = ("parent", "numbers", "_stream", "_snapshot", "_is_compiled", "_fx_trace")


def is_transformed_tensor(number: object) -> bool:
    """Return whether `number` is a tensor of an active `torch.func` transform or fake mode."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(number, getattr(torch, "Tensor", ())):
        return False
    from isorand._core.arrays.torch_transformations import get_storageless_mode_name

    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(number)
    return bool(get_storageless_mode_name() or is_wrapped)


def _copy_number(number: object) -> Any:
    if isinstance(number, sys.modules["torch"].Tensor):
        return number.clone()
    if isinstance(number, np.ndarray):
        return number.copy()
    return [_copy_number(x) for x in number] if isinstance(number, list) else number


class TracedStream:
    """What a traced draw takes in place of the `GeneratorState` of a child."""

    batched_keys = None

    def __init__(self, parent_state: GeneratorState, numbers: tuple[object, ...]) -> None:
        self.parent_state, self.numbers = parent_state, numbers
        self.settings: Settings = parent_state.settings
        self.philox_state: Any = None  # a tensor, from the first draw on
        self.seeding_token = None if is_dynamo_tracing() else get_recomputation_token()


@hide_from_dynamo
class LazyFoldInGenerator:
    """A proxy for a child. Its trace derives the keys in the graph, and any other use eagerly."""

    @allow_dynamo_inlining
    def __init__(self, parent: Any, numbers: tuple[object, ...]) -> None:
        # The child is derived later, when `parent` may have a new seed and `numbers` new values.
        state: GeneratorState = parent._state
        copies = tuple([_copy_number(number) for number in numbers])
        self.parent, self.numbers = parent, copies
        self._snapshot = super(GeneratorState, state).__getattribute__("key_snapshot")
        self._stream = TracedStream(state, copies)
        self._is_compiled = is_dynamo_tracing()
        self._fx_trace = None if is_dynamo_tracing() else get_fx_trace()

    @allow_dynamo_inlining
    def fold_in(self, *numbers: object) -> Any:
        if not numbers:
            raise TypeError("fold_in needs at least one integer, string or array of either")
        if is_dynamo_tracing():
            if is_self_created_by_trace():
                return self.parent.fold_in(*self.numbers, *numbers)
        elif not self._is_compiled:
            return self._restore_parent().fold_in(*self.numbers, *numbers)
        return super().__getattribute__("_child").fold_in(*numbers)

    def _restore_parent(self) -> Any:
        """Return `parent`, or a copy with its keys at the time of `fold_in` if those changed."""
        current, keys = self.parent._state, self._snapshot.keys
        if keys is current.batched_keys or (current.batched_keys is None and keys == current.keys):
            return self.parent
        state = GeneratorState(current.settings, keys)
        state.is_unseeded = self._snapshot.is_unseeded
        return self.parent._wrap_state(state)

    @property
    @allow_dynamo_inlining
    def device(self) -> Any:
        return self.parent.device

    @property
    @allow_dynamo_inlining
    def dtype(self) -> Any:
        return self.parent.dtype

    @property
    @allow_dynamo_inlining
    def engine(self) -> Any:
        return self.parent.engine

    @property
    @allow_dynamo_inlining
    def _state(self) -> Any:
        if not is_dynamo_tracing():
            return self._select_state()
        if is_self_created_by_trace():
            return self._stream
        return super().__getattribute__("_child")._state

    def _select_state(self) -> GeneratorState:
        from isorand._core.arrays.torch_transformations import is_tracer_or_transform_active

        stream, tensor_class = self._stream, sys.modules["torch"].Tensor
        has_tensors = any(isinstance(number, tensor_class) for number in self.numbers)
        is_own_trace = not self._is_compiled and self._fx_trace is get_fx_trace()
        is_lazy = "_child" not in vars(self) and (has_tensors or stream.settings.xp == "torch")
        if not (is_own_trace and is_lazy and is_tracer_or_transform_active()):
            return cast(GeneratorState, self._child._state)
        stream.parent_state = self._restore_parent()._state
        state = GeneratorState(stream.settings)  # a native dispatcher accepts no other type
        state.settings_id, state.traced_stream = UNCACHED_SETTINGS_ID, stream
        return state

    def _get_child(self) -> Any:
        attributes = vars(self)
        if "_child" not in attributes:  # threads that race here must share one offset
            attributes.setdefault("_child", self._derive_child())
        return attributes["_child"]

    _child: Any = OpaqueProperty(_get_child)

    def _derive_child(self) -> Any:
        from isorand._core.arrays.torch_adapter import ADAPTER

        for number in filter(is_transformed_tensor, self.numbers):
            ADAPTER.require_concrete(number, "number")
        child = self._restore_parent()._fold_in(self.numbers)
        if (philox_state := self._stream.philox_state) is not None and philox_state.numel():
            ADAPTER.require_concrete(philox_state, "offset")
            child._state.write_offset(int(philox_state.view(-1)[2]) % 2**64)
        child._state.seeding_trace = self._fx_trace
        return child

    def __getattr__(self, name: str) -> Any:
        if name in (*_OWN_ATTRIBUTES, "_child"):  # Dynamo inspects partly built instances
            raise AttributeError(name)
        return getattr(self._child, name)

    @allow_dynamo_inlining
    def __setattr__(self, name: str, value: object) -> None:
        if name in _OWN_ATTRIBUTES:
            super().__setattr__(name, value)
        else:
            self._set_child_attribute(name, value)

    def _set_child_attribute(self, name: str, value: object) -> None:
        setattr(self._child, name, value)

    @OpaqueProperty
    def __class__(self) -> type:
        """Make `isinstance` treat the proxy as the child, as `default_rng` and SciPy require."""
        return type(vars(self).get("parent", self))

    def __reduce_ex__(self, _: Any) -> tuple[object, ...]:
        return copy.copy, (self._child,)
