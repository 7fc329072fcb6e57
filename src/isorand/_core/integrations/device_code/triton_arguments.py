"""Conversion of a Triton function's arguments, which are tensors or constants, to operands."""

import triton
import triton.language as tl


@triton.constexpr_function
def _validate_integer(value: tl.tensor, name: str, min_value: int, max_value: int) -> int:
    """Return the constant `value` as an int, or 0 if `value` is a tensor of integers."""
    if isinstance(value, tl.tensor):
        if not value.dtype.is_int():
            raise TypeError(f"{name} must be an integer; got a tensor of {value.dtype}")
        return 0
    if not isinstance(value, int | float) or value % 1 or not min_value <= value <= max_value:
        raise ValueError(f"{name} must be an integer in [{min_value}, {max_value}]; got {value!r}")
    return int(value)


@triton.jit
def convert_to_word(value: tl.tensor, name: tl.constexpr, min_value: tl.constexpr) -> tl.tensor:
    """Return the integer `value` modulo 2^64."""
    number: tl.constexpr = _validate_integer(value, name, min_value, 2**64 - 1)
    if isinstance(value, tl.tensor):
        return value.to(tl.uint64)
    else:
        return tl.full((), number % 2**64, tl.uint64)


@triton.jit
def split_integer(value: tl.tensor, name: tl.constexpr) -> tl.tuple:
    """Return the low 64 bits and the next 32 bits of the integer `value`."""
    number: tl.constexpr = _validate_integer(value, name, -(2**63), 2**64)
    if isinstance(value, tl.tensor):
        return value.to(tl.uint64), tl.where(value < 0, -1, 0).to(tl.uint32)
    else:
        high: tl.constexpr = (number >> 64) % 2**32
        return tl.full((), number % 2**64, tl.uint64), tl.full((), high, tl.uint32)


@triton.constexpr_function
def _validate_precision(value: tl.tensor, name: str, dtype: tl.dtype) -> None:
    """Reject a float32 scalar for a float64 operand: it is usually a rounded Python float."""
    if dtype.is_fp64() and value.dtype.is_fp32() and not value.shape:
        raise TypeError(
            f"{name} is used in float64; got a float32 scalar, as which Triton passes a Python "
            "float. Annotate the kernel's argument as tl.float64, or a local constant as "
            f"tl.constexpr. If the value is a float32 in Python too, pass {name}.to(tl.float64)"
        )


@triton.jit
def convert_to_float(value: tl.tensor, name: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Unlike `tl.cast`, this does not round a constant to float32 first."""
    if isinstance(value, tl.tensor):
        _validate_precision(value, name, dtype)
        return value.to(tl.float64).to(dtype)
    else:
        return tl.full((), value, dtype)


@triton.jit
def decode_stream(stream: tl.tuple) -> tl.tuple:
    """Return the key and c3 of a seed or a stream from `encode_stream`."""
    if isinstance(stream, tl.tuple):
        k0 = (convert_to_word(stream[0], "stream", 0) >> 1) & 0xFFFFFFFF
        k1 = convert_to_word(stream[1], "stream", 0) >> 1
        return k0 | (k1 << 32), (convert_to_word(stream[2], "stream", 0) >> 1).to(tl.uint32)
    else:
        return convert_to_word(stream, "seed", 0), tl.full((), 0, tl.uint32)
