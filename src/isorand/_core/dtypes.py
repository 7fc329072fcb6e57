"""Array element types, named as in NumPy and PyTorch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isorand._core.dsl import F32, F64, U8, U16, Type
from isorand.errors import UnsupportedError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: str  # NumPy's kind code: "f", "i", "u" or "b"
    storage_type: Type  # the DSL type of one stored element; 16-bit floats are stored as U16
    min_value: float
    max_value: float
    smallest_positive: float = 1  # subnormal for float types

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def itemsize(self) -> int:
        return self.storage_type.size

    @cached_property
    def compute_dtype(self) -> "DType":
        """The float dtype in which samples of this dtype are computed."""
        return FLOAT32 if self.kind == "f" and self.itemsize < 8 else FLOAT64


def _create_float_dtype(name: str, storage_type: Type, max_hex: str, min_exponent: int) -> DType:
    max_value = float.fromhex(max_hex)
    return DType(name, "f", storage_type, -max_value, max_value, 2.0**min_exponent)


def _create_integer_dtype(kind: str, bits: int) -> DType:
    min_value = -(1 << (bits - 1)) if kind == "i" else 0
    name = f"{'int' if kind == 'i' else 'uint'}{bits}"
    return DType(name, kind, Type(kind, bits), min_value, min_value + (1 << bits) - 1)


FLOAT64 = _create_float_dtype("float64", F64, "0x1.fffffffffffffp1023", -1074)
FLOAT32 = _create_float_dtype("float32", F32, "0x1.fffffep127", -149)
FLOAT16 = _create_float_dtype("float16", U16, "0x1.ffcp15", -24)
BFLOAT16 = _create_float_dtype("bfloat16", U16, "0x1.fep127", -133)
BOOLEAN = DType("bool", "b", U8, 0, 1)
FLOAT_DTYPES = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)
INTEGER_DTYPES = tuple(
    _create_integer_dtype(kind, bits) for bits in (64, 32, 16, 8) for kind in "iu"
)
INT64, UINT64, INT32, UINT32 = INTEGER_DTYPES[:4]
UINT16, UINT8 = INTEGER_DTYPES[5::2]
INDEX_DTYPES = (INT64, INT32)
COUNT_DTYPES = (INT64, INT32, UINT32, *FLOAT_DTYPES)
DTYPES_BY_NAME = {dtype.name: dtype for dtype in (*FLOAT_DTYPES, *INTEGER_DTYPES, BOOLEAN)}

# The dtype of a virtual array with no memory: each element's value is its own address.
IOTA = DType("iota", "u", UINT64.storage_type, 0, UINT64.max_value)

_resolved_dtypes: dict[Any, DType] = {}


def convert_to_signed(word: int) -> int:
    """Return the int64 that has the bits of the uint64 `word`."""
    return word - 2**64 if word >= 2**63 else word


def resolve_dtype(dtype_like: Any, argument_name: str = "dtype") -> DType:
    """Return the `DType` for a dtype name, a Python type, or a NumPy or PyTorch dtype."""
    try:
        return _resolved_dtypes[dtype_like]
    except (KeyError, TypeError):
        name = str(dtype_like).strip().lower().removeprefix("torch.")
    if name not in DTYPES_BY_NAME:
        try:
            name = str(np.dtype(dtype_like))
        except (TypeError, ValueError):
            name = repr(dtype_like)
    if name not in DTYPES_BY_NAME:
        raise UnsupportedError(
            f"{argument_name} must be one of {', '.join(DTYPES_BY_NAME)}; got {name}"
        )
    _resolved_dtypes[dtype_like] = DTYPES_BY_NAME[name]
    return DTYPES_BY_NAME[name]
