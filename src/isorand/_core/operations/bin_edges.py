"""The bins of `compute_histogram`: NumPy's edges, and the table by which a kernel finds a bin."""

from typing import Any

import numpy as np

from isorand._core.dtypes import BFLOAT16, BOOLEAN, DType
from isorand._core.kernels.sample_histogram import MAX_BIN_COUNT
from isorand._core.kernels.strips import get_sample_type
from isorand._core.validation import format_value

_MAX_INTEGER_EDGE = 2**53  # exclusive; samples are compared as float64


def compute_equal_edges(bin_count: int, bounds: tuple[Any, Any], dtype: DType) -> np.ndarray:
    """Return the edges that `np.histogram` gives for samples of `dtype`."""
    numpy_dtype = {BFLOAT16: "float32", BOOLEAN: "uint8"}.get(dtype, dtype.name)
    with np.errstate(over="ignore", invalid="ignore"):
        edges = np.histogram_bin_edges(np.empty(0, numpy_dtype), bin_count, bounds)
    if not np.isfinite(edges).all():
        raise ValueError(f"range and its width must be finite in {edges.dtype}; got {bounds}")
    return edges


def validate_edges(edges: np.ndarray) -> None:
    if edges.dtype.kind not in "iuf":
        raise TypeError(f"bins must be an integer or real edges; got {format_value(edges)}")
    if edges.ndim != 1 or not 2 <= len(edges) <= MAX_BIN_COUNT + 1:
        raise ValueError(
            f"bins must have one axis, with 2 to {MAX_BIN_COUNT + 1} edges; got shape {edges.shape}"
        )
    if not (is_ordered := edges[:-1] <= edges[1:]).all():
        index = int(is_ordered.argmin())
        raise ValueError(
            "bins must not decrease or be NaN; got "
            f"bins[{index}]={edges[index]} and bins[{index + 1}]={edges[index + 1]}"
        )
    if edges.dtype.kind != "f" and max(-int(edges[0]), int(edges[-1])) >= _MAX_INTEGER_EDGE:
        raise ValueError(
            f"integer bins must be below 2**53 in magnitude; got {edges[0]} to {edges[-1]}"
        )


def create_bin_table(edges: np.ndarray, dtype: DType) -> np.ndarray:
    """Return the table that `kernels/sample_histogram.py` describes, for samples of `dtype`."""
    float_dtype = np.dtype(f"f{get_sample_type(dtype).size}")
    infinity = float_dtype.type(np.inf)
    edges = edges.astype(np.promote_types(edges.dtype, np.float64))
    with np.errstate(all="ignore"):
        # A sample reaches an edge exactly if it reaches that edge rounded up.
        bounds = edges.astype(float_dtype)
        is_too_low = bounds < edges
        is_too_low[-1] = bounds[-1] <= edges[-1]  # the last bin includes its upper edge
        bounds = np.where(is_too_low, np.nextafter(bounds, infinity), bounds)
        if edges[-1] == infinity:
            bounds[-1] = np.nan  # no sample reaches it
        header = edges[0], (len(edges) - 1) / (edges[-1] - edges[0])
        lower_bounds = -infinity, min(np.finfo(float_dtype).min, bounds[0])
        upper_bounds = np.maximum(bounds[-1], infinity), np.nan
        return np.concatenate([header, lower_bounds, bounds, upper_bounds], dtype=float_dtype)
