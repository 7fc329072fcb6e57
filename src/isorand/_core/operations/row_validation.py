"""Rows of weights: their tolerances, and the errors for a row that a kernel has reported."""

import numpy as np

from isorand._core.dtypes import DType

_EPSILONS = {"float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}


def get_epsilon(dtype: DType) -> float:
    return _EPSILONS.get(dtype.name, 2**-52)


def get_sum_tolerance(dtype: DType) -> float:
    """Return how far from 1 probabilities may sum: NumPy's limit, and less for the half types."""
    epsilon = get_epsilon(dtype)
    return min(float(epsilon**0.5), 4 * epsilon if dtype.itemsize == 2 else 1)


def get_sum_rounding_error(dtype: DType) -> float:
    """Return the largest shortfall from 1 that a multinomial does not give to its last category."""
    return min(max(64 * get_epsilon(dtype), 1e-12), get_sum_tolerance(dtype))


def format_row_index(index: tuple[int, ...]) -> str:
    return f" in row {index[0] if len(index) == 1 else index}" if index else ""


def validate_entries(
    name: str, row: np.ndarray, row_index: tuple[int, ...], is_valid: np.ndarray, requirement: str
) -> None:
    if not is_valid.all():
        column = int(is_valid.argmin())
        raise ValueError(
            f"{name} must {requirement}; got {row[column]} at index {(*row_index, column)}"
        )


def validate_weights(name: str, row: np.ndarray, row_index: tuple[int, ...]) -> None:
    validate_entries(name, row, row_index, (row >= 0) & (row < np.inf), "be at least 0 and finite")
    if not row.any():
        raise ValueError(f"{name} must not all be 0{format_row_index(row_index)}")
