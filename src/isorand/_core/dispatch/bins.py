"""The `bins` and `range` arguments of `compute_histogram`, converted and cached."""

from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.placement import ArrayPlacement
from isorand._core.arrays.transfers import copy_array_to_numpy
from isorand._core.arrays.view import CPU
from isorand._core.backends.cuda import driver
from isorand._core.dispatch.sequences import DeviceConstant
from isorand._core.dtypes import DTYPES_BY_NAME, DType
from isorand._core.kernels.sample_histogram import END_CELL_COUNT, MAX_BIN_COUNT
from isorand._core.operations.bin_edges import compute_equal_edges, create_bin_table, validate_edges
from isorand._core.platform import default_float_mode
from isorand._core.validation import format_value, validate_integer
from isorand.errors import CaptureError

_MAX_CACHED_BIN_COUNT = 2**14


class Bins:
    """The edges of a histogram, and their table for samples of one dtype."""

    def __init__(self, edges: np.ndarray, has_equal_widths: bool, dtype: DType) -> None:
        self.edges, self._dtype = edges, dtype
        self.options = len(edges) - 1 + 2 * END_CELL_COUNT, has_equal_widths
        with default_float_mode():
            self._table = DeviceConstant(create_bin_table(edges, dtype))

    def __reduce__(self) -> tuple[object, ...]:
        """Omit the table's copies on GPUs."""
        return _restore_bins, (self.edges, self.options[1], self._dtype.name)

    def get_table(self, placement: ArrayPlacement) -> Any:
        """Return the last argument of a `SampleHistogramOperation`."""
        adapter, device = placement
        cuda_stream = adapter.get_current_stream(device)
        if device != CPU and driver.is_capturing(cuda_stream):
            raise CaptureError(
                "compute_histogram cannot be captured in a CUDA graph, because the host waits for "
                "its count of non-finite samples"
            )
        return self._table.get_device_argument(device, cuda_stream)


def _restore_bins(edges: np.ndarray, has_equal_widths: bool, dtype_name: str) -> Bins:
    return Bins(edges, has_equal_widths, DTYPES_BY_NAME[dtype_name])


def _create_equal_bins(bin_count: int, lower: Any, upper: Any, dtype: DType) -> Bins:
    if not (isinstance(lower, Real) and isinstance(upper, Real)):
        raise TypeError(f"range must be two real numbers; got {format_value((lower, upper))}")
    with default_float_mode():
        return Bins(compute_equal_edges(bin_count, (lower, upper), dtype), True, dtype)


def _create_explicit_bins(content: bytes, edge_dtype: np.dtype[Any], dtype: DType) -> Bins:
    return Bins(np.frombuffer(content, edge_dtype), False, dtype)


# A NumPy scalar in `range` widens the edges, and a Python number does not.
_load_equal_bins = lru_cache(maxsize=32, typed=True)(_create_equal_bins)
_load_explicit_bins = lru_cache(maxsize=32)(_create_explicit_bins)


def _copy_edges(bins: object) -> np.ndarray:
    adapter = None if isinstance(bins, np.ndarray) else arrays.get_array_adapter(bins)
    is_on_host = adapter is None or adapter.get_device(bins) == CPU
    return np.asarray(bins) if is_on_host else copy_array_to_numpy(bins, "bins")


def resolve_bins(bins: Any, bounds: Any, dtype: DType) -> Bins:
    """Validate `bins` and `range` as `np.histogram` does, except that neither may be inferred."""
    if type(bins) is not int and (isinstance(bins, list | tuple | range) or np.ndim(bins)):
        edges = _copy_edges(bins)
        validate_edges(edges)
        if bounds is not None:
            raise ValueError(f"range must be None if bins are edges; got {format_value(bounds)}")
        is_cached = len(edges) <= _MAX_CACHED_BIN_COUNT
        load_bins = _load_explicit_bins if is_cached else _create_explicit_bins
        return load_bins(edges.tobytes(), edges.dtype, dtype)
    bin_count = validate_integer(bins, "bins", 1, MAX_BIN_COUNT)
    try:
        lower, upper = bounds
    except (TypeError, ValueError):
        raise TypeError(
            "range must be (lower, upper) if bins is an integer, because the samples are not "
            f"stored; got {format_value(bounds)}"
        ) from None
    is_cached = bin_count <= _MAX_CACHED_BIN_COUNT and all(
        isinstance(x, int | float | np.number) for x in (lower, upper)
    )
    return (_load_equal_bins if is_cached else _create_equal_bins)(bin_count, lower, upper, dtype)
