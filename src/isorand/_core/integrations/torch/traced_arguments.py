"""Converting a traced call's arguments to those of operators. Dynamo traces this module."""

from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import has_static_value

from isorand._core.dtypes import resolve_dtype
from isorand._core.dynamo import evaluate_while_tracing
from isorand._core.integrations.torch.draw_geometry import encode_shard, get_default_dtype_name
from isorand._core.operations.shapes import parse_shard
from isorand.errors import UnsupportedError

INTEGER_TYPES = (int, torch.SymInt)
SEQUENCE_TYPES = (list, tuple, range)
_SEQUENCE_DTYPES = (torch.bool, torch.int64, torch.float64)


def reject_call(message: str, error_type: type[Exception] = RuntimeError) -> NoReturn:
    """Raise, or under Dynamo break the graph, so that the call runs eagerly if that is allowed."""
    if is_dynamo_compiling():
        torch._dynamo.graph_break(msg=message)
    raise error_type(message)


def _find_dtype_rank(value: object, name: str) -> int:
    """Return the index into `_SEQUENCE_DTYPES` of the narrowest that holds each element."""
    if isinstance(value, SEQUENCE_TYPES):
        return max([_find_dtype_rank(element, name) for element in value]) if value else 2
    if isinstance(value, bool):
        return 0
    if isinstance(value, (*INTEGER_TYPES, np.integer)) and -(2**63) <= value < 2**63:
        return 1
    if not isinstance(value, (float, torch.SymFloat)):
        reject_call(f"in a traced draw, a list for {name} must hold int64 or float64", TypeError)
    return 2


def convert_to_tensor(value: object, name: str, device: torch.device) -> torch.Tensor:
    """A sequence is copied to `device`, with the dtype that NumPy would give it."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value, device="cpu")
    if not isinstance(value, SEQUENCE_TYPES):
        reject_call(f"in a traced draw, {name} must be a tensor, an ndarray or a list", TypeError)
    dtype = _SEQUENCE_DTYPES[_find_dtype_rank(value, name)]
    return torch.tensor(list(value), dtype=dtype, device=device)


@evaluate_while_tracing
def _are_all_floats_symbolic() -> bool:
    return not torch._dynamo.config.assume_static_by_default


def _split_float(value: float) -> tuple[Any, Any]:
    if has_static_value(value):
        return None, value
    if _are_all_floats_symbolic():  # with `dynamic=True`, even a method's default values are
        for default in (0.0, 1.0):
            if value == default:
                return None, default
    # Dynamo recompiles for each value of a float, unless only tensor arithmetic uses it.
    return torch.ones((), dtype=torch.float64, device="cpu") * value, None


def split_operand(value: object, name: str, device: torch.device) -> tuple[Any, Any]:
    """Return `value` as a tensor and None, or as None and a scalar."""
    if value is None or isinstance(value, (torch.SymInt, torch.SymFloat)):
        return None, value
    if isinstance(value, (torch.Tensor, np.ndarray, *SEQUENCE_TYPES)):
        return convert_to_tensor(value, name, device), None
    if isinstance(value, float):
        return _split_float(value) if is_dynamo_compiling() else (None, value)
    if not isinstance(value, (int, Integral)):
        if isinstance(value, Real):
            return None, float(value)
        return convert_to_tensor(value, name, device), None
    value = value if isinstance(value, int) else int(value)
    if -(2**63) <= value < 2**63:
        return None, value
    if 0 < value < 2**64:
        return torch.tensor(value, dtype=torch.uint64, device="cpu"), None
    if float(value) != value:
        reject_call(f"in a traced draw, {name} must fit 64 bits or be exact in float64", ValueError)
    return None, float(value)


def convert_length(length: object, name: str) -> Any:
    if isinstance(length, np.integer) and not is_dynamo_compiling():
        length = int(length)
    if not isinstance(length, INTEGER_TYPES):
        reject_call(f"in a traced draw, {name} must be made of Python integers", TypeError)
    if length < 0:
        reject_call(f"{name} must be at least 0", ValueError)
    return length


def convert_size(size: object) -> list[Any]:
    lengths = size if isinstance(size, SEQUENCE_TYPES) else (size,)
    return [convert_length(length, "size") for length in lengths]


@evaluate_while_tracing
def _get_dtype_name(method_name: str, dtype: object, float_dtype_name: str) -> str | None:
    if dtype is None:
        return get_default_dtype_name(method_name, float_dtype_name)
    try:
        return resolve_dtype(dtype).name
    except UnsupportedError:
        return None


def convert_dtype(method_name: str, dtype: object, float_dtype_name: str) -> torch.dtype:
    dtype_name = _get_dtype_name(method_name, dtype, float_dtype_name)
    if dtype_name is None:
        reject_call("dtype must be a float, integer or boolean type", UnsupportedError)
    return getattr(torch, dtype_name)


def convert_shard(size: list[Any], shard: object) -> list[int]:
    """This specializes the graph on `size` and `shard`."""
    return encode_shard(parse_shard(tuple([len(range(length)) for length in size]), shard).indices)
