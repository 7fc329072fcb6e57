"""Fingerprints that identify a kernel without tracing it.

Code inside the package is covered by `SOURCE_DIGEST`, so its location identifies it. Code outside
the package may depend on any global state, and therefore has no fingerprint.
"""

import dataclasses
import hashlib
import os
from enum import Enum
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FunctionType
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parents[2]


def _hash_source_tree() -> bytes:
    digest = hashlib.sha256(EXTENSION_SUFFIXES[0].encode())  # names the interpreter's ABI
    root = str(PACKAGE_DIRECTORY)  # `Path.rglob` and `Path.relative_to` would double the time
    for directory, directory_names, file_names in os.walk(root):
        directory_names[:] = sorted(set(directory_names) - {"__pycache__"})
        for name in sorted(x for x in file_names if x.endswith((".py", ".json"))):
            with open(path := os.path.join(directory, name), "rb", buffering=0) as file:
                digest.update(f"{path.removeprefix(root)}\0".encode() + file.read())
    return digest.digest()


# Computed at import, because an upgrade may replace the files while this process runs.
SOURCE_DIGEST = _hash_source_tree()


class _ExternalObjectError(Exception):
    """The described value refers to code or data that `SOURCE_DIGEST` does not cover."""


def compute_fingerprint(value: object) -> str | None:
    """Return a string that differs for any two values that could emit different code.

    Return None if `value` refers to a function or class from outside the package.
    """
    try:
        return repr(_describe_value(value))
    except _ExternalObjectError:
        return None


def _describe_value(value: Any) -> object:
    if value is None or isinstance(value, int | float | str | bytes | Enum):
        return value
    if type(value) in (tuple, list):
        return [_describe_value(item) for item in value]
    if isinstance(value, dict):
        return _describe_value(list(value.items()))
    if isinstance(value, partial):
        return _describe_value([value.func, value.args, value.keywords])
    if isinstance(value, FunctionType):
        code = value.__code__
        if not code.co_filename.startswith(f"{PACKAGE_DIRECTORY}{os.sep}"):
            raise _ExternalObjectError
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        # The last source position distinguishes lambdas that share a line.
        location = value.__module__, code.co_qualname, [*code.co_positions()][-1]
        return location, _describe_value([cells, value.__defaults__])
    if isinstance(value, type):
        if not value.__module__.startswith("isorand."):
            raise _ExternalObjectError
        return value.__module__, value.__qualname__
    if isinstance(value, tuple):
        return _describe_value([type(value), *value])
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return _describe_value([type(value), *fields])
    raise _ExternalObjectError
