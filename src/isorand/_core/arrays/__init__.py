"""Array libraries: finding the adapter for an array or a namespace."""

import sys
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from isorand._core.arrays.adapter import ArrayAdapter
from isorand._core.arrays.view import ArrayView

_ARRAY_CLASS_NAMES = {
    "numpy": "ndarray",
    "torch": "Tensor",
    "cupy": "ndarray",
    "jax.numpy": "ndarray",
}


@cache
def load_adapter(name: str) -> ArrayAdapter:
    """This imports the library, so call it only once the caller has named or used that library."""
    name, _, cpu_device_id = name.partition(":")  # as from `placement.get_library_name`
    module = import_module(f"isorand._core.arrays.{name.partition('.')[0]}_adapter")
    adapter: ArrayAdapter = (
        module.get_adapter(int(cpu_device_id)) if cpu_device_id else module.ADAPTER
    )
    return adapter


def get_namespace_name(xp: object) -> str:
    name = str(getattr(xp, "__name__", xp)).lower()
    if name not in _ARRAY_CLASS_NAMES:
        names = ", ".join(_ARRAY_CLASS_NAMES)
        raise TypeError(f"xp must be one of the modules {names}; got {name!r}")
    return name


def get_array_adapter(array: Any) -> ArrayAdapter | None:
    """Return the adapter that can view `array`, or None if it is not an array."""
    return _get_class_adapter(array.__class__) or _get_instance_adapter(array)


@lru_cache
def _get_class_adapter(array_class: type) -> ArrayAdapter | None:
    for name, class_name in _ARRAY_CLASS_NAMES.items():
        if issubclass(array_class, getattr(sys.modules.get(name), class_name, ())):
            return load_adapter(name)
    return None


def _get_instance_adapter(array: object) -> ArrayAdapter | None:
    if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):  # true for tracers too
        return load_adapter("jax.numpy")
    has_protocol = hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")
    return load_adapter("exchange") if has_protocol or isinstance(array, ArrayView) else None
