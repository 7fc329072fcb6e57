"""Parsers for command-line arguments: numbers, vectors, matrices, sizes and the engine."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from isorand._core.dtypes import DTYPES_BY_NAME, DType, resolve_dtype
from isorand._core.engines.registry import DEFAULT_ENGINE, ENGINES
from isorand._core.integrations.c_export.abi import get_dtype_suffix

# argparse's own pattern treats -1e3 as an option.
NEGATIVE_NUMBER_PATTERN = re.compile(r"^-(\.?\d|inf|nan)", re.IGNORECASE)
_MAX_PARAMETER_DIGITS = 36  # longer integers exceed every integer parameter's range
_MAX_INTEGER_DIGITS = 4000  # the seed is printed, and Python prints at most 4300 digits


def _parse_decimal(text: str) -> Decimal:
    if "," in text:
        raise ArgumentTypeError(
            f"the comma in {text!r} is ambiguous: write 1000 or 1_000, 0.5, or 3x4 for a shape"
        )
    try:
        return Decimal(int(text, 16) if text.lower().startswith("0x") else text)
    except (InvalidOperation, ValueError):
        raise ArgumentTypeError(f"{text!r:.80} is not a number") from None


def _is_integer(value: Decimal, max_digits: int) -> bool:
    return value.is_finite() and value.adjusted() < max_digits and value == value.to_integral()


def parse_number(text: str) -> int | float:
    """Return an exact integer if `text` denotes one (1e6, 1_000, 0xff), and otherwise a float."""
    value = _parse_decimal(text)
    return int(value) if _is_integer(value, _MAX_PARAMETER_DIGITS) else float(value)


def parse_vector(text: str) -> list[int | float]:
    """Parse numbers separated by commas or whitespace."""
    items = re.split(r"\s*,\s*|\s+", text.strip(" []()"))
    if any(re.match(r"0\d\d", item) for item in items[1:]):
        raise ArgumentTypeError(
            f"a comma in {text!r} is ambiguous: write 1000 or 1_000 for a thousand"
        )
    return [parse_number(item) for item in items]


def _parse_rows(text: str) -> list[list[int | float]]:
    return [parse_vector(row) for row in re.split(r";|\]\s*,?\s*\[", text)]


def parse_vectors(text: str) -> list[Any]:
    """Parse one vector, or a batch that is written like the rows of a matrix."""
    vectors = _parse_rows(text)
    return vectors if len(vectors) > 1 else vectors[0]


def parse_matrices(text: str) -> list[Any]:
    """Parse one matrix, or a batch whose matrices are separated by `|` or enclosed in brackets.

    Rows are separated by semicolons or enclosed in brackets.
    """
    matrices = list(map(_parse_rows, re.split(r"\||\]\s*\]\s*,?\s*\[\s*\[", text)))
    return matrices if len(matrices) > 1 else matrices[0]


def parse_nonnegative_integer(text: str) -> int:
    value = _parse_decimal(text)
    if not _is_integer(value, _MAX_INTEGER_DIGITS):
        expected = f"an integer of at most {_MAX_INTEGER_DIGITS} digits"
        raise ArgumentTypeError(f"must be {expected}; got {text:.80}")
    if value < 0:
        raise ArgumentTypeError(f"must be at least 0; got {text:.80}")
    return int(value)


def parse_size(text: str) -> tuple[int, ...] | None:
    """Return a shape, or None for unbounded output."""
    if text.strip().lower() in ("inf", "infinity"):
        return None
    return tuple(parse_nonnegative_integer(length) for length in text.lower().split("x"))


def add_engine_option(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--engine",
        type=str.lower,
        choices=ENGINES,
        default=DEFAULT_ENGINE,
        help=f"default {DEFAULT_ENGINE}; ars is faster on a CPU with AES and slower on a GPU",
    )


def parse_dtype(text: str) -> DType:
    """Try the C suffixes first, since NumPy parses i8 as int64."""
    dtypes_by_suffix = {get_dtype_suffix(dtype): dtype for dtype in DTYPES_BY_NAME.values()}
    return dtypes_by_suffix.get(text) or resolve_dtype(text)
