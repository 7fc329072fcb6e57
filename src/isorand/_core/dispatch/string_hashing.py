"""Reducing the string arguments of `fold_in` to integers. Changing it would change every stream."""

import hashlib
import struct
from typing import Any

import numpy as np

from isorand._core.dynamo import evaluate_while_tracing, is_dynamo_tracing
from isorand._core.validation import format_value

_NUMBER_PAIR = struct.Struct("<2q")


def contains_strings(value: object) -> bool:
    """Return whether `value` is a string, or a sequence or array whose first element is one."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, str | int | float):
        return isinstance(value, str)
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind == "O":
        return isinstance(next(np.asarray(value).flat, None), str)
    return kind in ("U", "T")


def _compute_digest(text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError(
            "an argument of fold_in that contains strings must be a regular array of strings; "
            f"got the element {format_value(text)}"
        )
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[: _NUMBER_PAIR.size]


def hash_strings(strings: object) -> tuple[Any, Any]:
    """Return the two numbers to fold in, in `STRING_DOMAIN`: int64 values or arrays of them."""
    if isinstance(strings, str):
        return _NUMBER_PAIR.unpack(_compute_digest(strings))
    # NumPy's string dtype would drop trailing null characters, and convert numbers to strings.
    objects = np.asarray(strings, object)
    digests = b"".join(map(_compute_digest, objects.flat))
    numbers = np.frombuffer(digests, "<i8").reshape(*objects.shape, 2)
    return numbers[..., 0].astype(np.int64), numbers[..., 1].astype(np.int64)


@evaluate_while_tracing
def _hash_constant_strings(strings: object) -> tuple[Any, ...]:
    """Dynamo cannot trace hashlib."""
    return tuple(np.asarray(number).tolist() for number in hash_strings(strings))


def expand_strings(arguments: tuple[object, ...]) -> list[tuple[Any, bool]]:
    """Return each number to fold in, and whether it is part of a digest. Dynamo can trace this."""
    numbers = []
    for argument in arguments:
        # Dynamo cannot read the dtype of an ndarray, and traces none that holds strings.
        may_be_string = isinstance(argument, (str, list, tuple)) or not is_dynamo_tracing()
        is_digest = may_be_string and contains_strings(argument)
        for number in _hash_constant_strings(argument) if is_digest else (argument,):
            numbers.append((number, is_digest))
    return numbers
