"""The items of `choice` and the shuffles: converting, gathering and assigning them."""

from contextlib import suppress
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.placement import ArrayPlacement, get_array_placement, get_stream_handle
from isorand._core.arrays.transfers import retain_for_graph_replay
from isorand._core.arrays.view import CPU
from isorand._core.runtime.settings import Settings
from isorand._core.validation import format_value
from isorand.typing import CudaStreamLike


def get_list_placement(settings: Settings) -> ArrayPlacement:
    """Return where a list of numbers goes. With NumPy that is the CPU, as only it can index."""
    xp = settings.xp
    return ArrayPlacement(arrays.load_adapter(xp), CPU if xp == "numpy" else settings.device)


def _strip_subclass(array: np.ndarray) -> np.ndarray:
    """Return a base-class view of `array`, as NumPy does, except that a mask is preserved."""
    if not isinstance(array, np.ma.MaskedArray):
        return np.asarray(array)
    if type(array.data) is np.ndarray:
        return array
    return np.ma.MaskedArray(np.asarray(array), array.mask, fill_value=array.fill_value)


def convert_items(settings: Settings, items: object, name: str) -> Any:
    """Return an array of a library that can index. A list of numbers goes to the generator's."""
    if settings.uses_jax:
        items = arrays.load_adapter("jax.numpy").convert_traced_items(items)
    if isinstance(items, np.ndarray):
        return items if type(items) is np.ndarray else _strip_subclass(items)
    adapter = None if type(items) is list else arrays.get_array_adapter(items)
    if adapter is arrays.load_adapter("exchange"):
        raise TypeError(
            f"{name} must be a NumPy, torch, CuPy or JAX array; or draw indices from len({name})"
        )
    if adapter is not None:
        return items
    array = np.asarray(items)
    if not array.ndim:
        expected = "an integer, a sequence or an array"
        raise TypeError(f"{name} must be {expected}; got {format_value(array.item())}")
    if settings.xp == "numpy" or array.dtype.kind not in "biuf":
        return array
    adapter, device = get_list_placement(settings)
    return adapter.copy_from_host(array, device)


def select_stream(placement: ArrayPlacement, cuda_stream: CudaStreamLike) -> int:
    if cuda_stream is None:
        return placement.adapter.get_current_stream(placement.device)
    return get_stream_handle(cuda_stream)


def gather_items(
    placement: ArrayPlacement,
    items: object,
    axis: int,
    cuda_stream: CudaStreamLike,
    along_axis: bool,
    indices: Any,
) -> Any:
    adapter, device = placement
    if device == CPU or adapter.is_jax:
        if isinstance(items, np.ma.MaskedArray) and not along_axis:
            return items[(*[slice(None)] * axis, indices)]  # `take` fails on a structured mask
        return adapter.take_elements(items, indices, axis, along_axis)
    handle = select_stream(placement, cuda_stream)
    retain_for_graph_replay(adapter.create_view(indices, "indices", handle), handle)
    with adapter.use_stream(device, handle):
        return adapter.take_elements(items, indices, axis, along_axis)


def assign_items(
    placement: ArrayPlacement, out: Any, values: Any, cuda_stream: CudaStreamLike
) -> None:
    if isinstance(out, np.ma.MaskedArray):
        # Bypass `__setitem__`, which skips hard-masked entries. A view shares its base's mask.
        mask: Any = np.ma.getmask(out)
        if mask is not np.ma.nomask:
            mask[...] = np.ma.getmaskarray(values).astype(mask.dtype, copy=False)
        elif np.ma.getmask(values) is not np.ma.nomask:
            out.mask = values.mask
        out, values = out.data, np.ma.getdata(values)
    with placement.adapter.use_stream(placement.device, select_stream(placement, cuda_stream)):
        placement.adapter.assign_values(out, values)


def validate_mutable_items(items: Any, name: str) -> ArrayPlacement:
    """Raise unless `items` can be permuted in place, and return its placement."""
    adapter = arrays.get_array_adapter(items)
    if adapter is None or not adapter.namespace or not items.ndim:
        expected = "a list, or a NumPy, torch or CuPy array"
        raise TypeError(f"{name} must be {expected}; got {format_value(items)}")
    adapter.validate_shuffle_input(items, name)
    return get_array_placement(items)


def _can_cast_safely(source: Any, target: Any) -> bool:
    """Apply NumPy's "safe" casting rule to two dtypes of one array library."""
    if source == target or isinstance(source, np.dtype):
        return bool(source == target or np.can_cast(source, target))
    source, target = (str(dtype).removeprefix("torch.") for dtype in (source, target))
    if target == "bfloat16":
        return source in ("bool", "int8", "uint8")
    with suppress(TypeError):  # a dtype that NumPy lacks
        return bool(np.can_cast("float32" if source == "bfloat16" else source, target))
    return False


def validate_permuted_out(out: Any, items: Any) -> None:
    if (validate_mutable_items(out, "out"), out.shape) != (get_array_placement(items), items.shape):
        raise ValueError("out must have the library, device and shape of x")
    if not _can_cast_safely(items.dtype, out.dtype):
        raise TypeError(f"x must cast safely to out; got dtypes {items.dtype} and {out.dtype}")
    has_mask = isinstance(items, np.ma.MaskedArray) and items.mask is not np.ma.nomask
    if has_mask and not isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"out must be a masked array, since x has a mask; got {type(out).__name__}")
