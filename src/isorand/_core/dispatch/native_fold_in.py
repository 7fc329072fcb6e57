"""`fold_in` of plain arrays, without the conversions of `keys.derive_descendants`.

The native signature holds each operand's type, layout and device. So only a miss checks in Python
that a call needs none of those conversions, and a hit implies it.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from isorand._core import arrays
from isorand._core.arrays.adapter import ArrayAdapter, NativeCheck
from isorand._core.arrays.placement import ArrayPlacement
from isorand._core.arrays.transfers import retain_current_stream
from isorand._core.arrays.view import CPU, ArrayView, compute_c_strides
from isorand._core.backends.cuda import driver
from isorand._core.dispatch.dispatcher import create_dispatcher, run_operation
from isorand._core.dispatch.keys import DERIVATION_SETTINGS
from isorand._core.dispatch.native.dispatch import PLACEHOLDER, is_native_dispatcher_loaded
from isorand._core.dtypes import INT64, convert_to_signed
from isorand._core.engines.counter_layout import FOLD_IN_DOMAIN
from isorand._core.kernels.fold_in import NUMBER_CONSTRAINT
from isorand._core.operations.registry import FOLD_IN
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.launch_plan import Shape

_create_tuple = tuple.__new__  # half the time of a NamedTuple's constructor
_dispatchers: dict[str, Callable[..., Any]] = {}  # by engine


def _is_scalar_or_none(operand: object) -> bool:
    return operand is None or (type(operand) is int and NUMBER_CONSTRAINT.predicate(INT64, operand))


def _find_placement(operands: list[Any]) -> ArrayPlacement | None:
    """Return the library and device of `operands`, if all are plain arrays that share them."""
    adapter = arrays.get_array_adapter(operands[0]) if operands else None
    if adapter is None or not all(map(adapter.is_plain_array, operands)):
        return None
    devices = set(map(adapter.get_device, operands))
    return ArrayPlacement(adapter, *devices) if len(devices) == 1 else None


@cache
def _create_capture_guard(adapter: ArrayAdapter, device: int) -> tuple[NativeCheck, ...]:
    def is_capturing() -> bool:
        return driver.is_capturing(adapter.get_current_stream(device))

    return () if device == CPU else (NativeCheck(is_capturing, False),)


def _handle_miss(signature: bytes | None, *arguments: Any) -> Any:
    """Return the keys, or None for a call that needs `derive_descendants`."""
    number, next_number, _, _, parent_keys, *_ = arguments[-len(FOLD_IN.parameters) :]
    operands = [x for x in (number, next_number, parent_keys) if not _is_scalar_or_none(x)]
    if signature is None or (placement := _find_placement(operands)) is None:
        return None
    guard = _create_capture_guard(*placement)
    if any(check() is not expected for check, expected in guard):
        return None
    return run_operation(FOLD_IN, signature, *arguments[:-1], placement, guard=guard)


def _create_dispatcher(engine: str) -> Callable[..., Any]:
    """Return dispatch(number, next_number, key, c3, parent_keys)."""
    common = GeneratorState(DERIVATION_SETTINGS[engine]), None, None, None, None, None, True
    template = *common, *[PLACEHOLDER] * 5, FOLD_IN_DOMAIN, None, None
    return create_dispatcher(FOLD_IN, _handle_miss, template=template)


def _get_current_stream(view: ArrayView) -> int | None:
    adapter = arrays.get_array_adapter(view.owner)
    return adapter.get_current_stream(view.device) if adapter else None


@lru_cache
def _get_key_layout(shape: Shape) -> tuple[Shape, Shape]:
    """Return the shape as a plain tuple, and the strides of contiguous keys."""
    return tuple(shape), compute_c_strides(shape, INT64.itemsize)


def derive_child_natively(
    parent: GeneratorState, numbers: tuple[object, ...]
) -> GeneratorState | None:
    """Return the state of `fold_in(*numbers)`, or None if the call is not a plain one.

    `parent` must not use JAX. This avoids calling Python functions, which take most of its time.
    """
    number, next_number = numbers[0], numbers[-1]
    if len(numbers) > 2 or number is None or next_number is None:
        return None
    if len(numbers) == 1:
        next_number = None
    settings, view = parent.settings, parent.batched_keys
    if (dispatch := _dispatchers.get(settings.engine)) is None:
        if not is_native_dispatcher_loaded():
            return None
        dispatch = _dispatchers.setdefault(settings.engine, _create_dispatcher(settings.engine))
    if view is None:
        keys = dispatch(number, next_number, convert_to_signed(parent.key), parent.c3, None)
    elif view.cuda_stream is None or view.cuda_stream == _get_current_stream(view):
        keys = dispatch(number, next_number, None, None, view.owner)
    else:
        return None
    if keys is None:
        return None
    adapter = arrays.get_array_adapter(keys)
    assert adapter
    address, device = adapter.locate_array(keys)
    shape, strides = _get_key_layout(keys.shape)
    cuda_stream = None if device == CPU else adapter.get_current_stream(device)
    view = _create_tuple(
        ArrayView, (address, shape, strides, INT64, device, keys, True, cuda_stream)
    )
    if cuda_stream:
        retain_current_stream(view)
    return parent.create_batched_child(view)
