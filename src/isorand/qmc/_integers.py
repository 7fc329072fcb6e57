"""The bounds of `QMCEngine.integers`, and the kernel that scales coordinates to them."""

from typing import Any

import numpy as np

from isorand._core.dtypes import DType
from isorand._core.validation import format_value, validate_boolean, validate_integer
from isorand._sampler_methods import define_sampler

_MAX_INT64 = 2**63 - 1


def _convert_bound(bound: object, name: str, dimension_count: int, dtype: DType) -> list[int]:
    values = np.array(bound.tolist() if hasattr(bound, "tolist") else bound, object)
    if values.shape not in ((), (1,), (dimension_count,)):
        raise ValueError(
            f"{name} must be an integer or have length d={dimension_count}; "
            f"got {format_value(bound)}"
        )
    max_value = int(dtype.max_value)
    integers = [validate_integer(x, name, -max_value - 1, max_value) for x in values.flat]
    return integers * dimension_count if len(integers) == 1 else integers


def convert_bounds(
    l_bounds: object, u_bounds: object, endpoint: bool, dimension_count: int, dtype: DType
) -> tuple[list[int], list[int]]:
    """Return the lowest value and the number of values in each dimension."""
    endpoint = validate_boolean(endpoint, "endpoint")
    lows, highs = (
        [0] * dimension_count,
        _convert_bound(l_bounds, "l_bounds", dimension_count, dtype),
    )
    if u_bounds is not None:
        lows, highs = highs, _convert_bound(u_bounds, "u_bounds", dimension_count, dtype)
    spans = [high - low + endpoint for low, high in zip(lows, highs, strict=True)]
    for dimension, span in enumerate(spans):
        if not 0 < span <= _MAX_INT64:
            raise ValueError(
                f"l_bounds and u_bounds must enclose 1 to 2**63 - 1 integers; got {lows[dimension]}"
                f" and {highs[dimension]} in dimension {dimension} (endpoint={endpoint})"
            )
    return lows, spans


@define_sampler
def scale_to_integer(_rng: Any, coordinate: Any, low: Any, span: Any) -> Any:
    """The product rounds to less than `span`, because `coordinate` is at most 1 - 2**-53."""
    return low + (coordinate * span).astype(np.int64)
