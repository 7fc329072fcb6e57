"""The results of `Generator.compute_moments` and `Generator.compute_histogram`."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from isorand._core.arrays.placement import get_array_placement
from isorand._core.dispatch.reductions import convert_output
from isorand._core.kernels.sample_histogram import END_CELL_COUNT


class Moments(NamedTuple):
    """The result of `Generator.compute_moments`. One non-finite sample makes each field so.

    Attributes
    ----------
    mean : float64 or array
        The mean of the samples.
    variance : float64 or array
        Their variance, with the divisor ``sample_count - 1``.
    standard_error : float64 or array
        The estimated standard deviation of the mean.
    """

    mean: Any
    variance: Any
    standard_error: Any


@dataclass(frozen=True, eq=False)
class Histogram:
    """The result of `Generator.compute_histogram`. It unpacks as ``counts, edges``.

    Each sample is counted in exactly one of the four fields of counts.

    Attributes
    ----------
    counts : array of int64
        The number of samples in each bin, with the bins on the last axis.
    edges : array
        The edges of the bins. Only the last bin includes its upper edge.
    below_count : int64 or array
        The number of finite samples below ``edges[0]``.
    above_count : int64 or array
        The number of finite samples above ``edges[-1]``.
    nonfinite_count : int64 or array
        The number of NaNs, and of infinities that are in no bin.
    """

    counts: Any
    edges: Any
    below_count: Any
    above_count: Any
    nonfinite_count: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.counts, self.edges))


def _select_cell(output: Any, index: int) -> Any:
    """Index the last axis. NumPy then gives a scalar, not an array, if there is no other."""
    return output[index] if output.ndim == 1 else output[..., index]


def create_moments(output: Any) -> Moments:
    output = convert_output(output)
    return Moments(_select_cell(output, 0), _select_cell(output, 1), _select_cell(output, 2))


@cache
def _register_histogram_with_jax() -> None:
    """Let a transformed function return a `Histogram`."""
    import jax

    jax.tree_util.register_dataclass(Histogram)


def create_histogram(edges: np.ndarray, output: Any) -> tuple[Histogram, int]:
    """Split the rows that a kernel has filled. Also return the sum of `nonfinite_count`."""
    output = convert_output(output)
    adapter, device = get_array_placement(output)
    histogram = Histogram(
        output[..., END_CELL_COUNT:-END_CELL_COUNT],
        adapter.copy_from_host(edges.copy(), device),
        _select_cell(output, 1),
        _select_cell(output, -2),
        nonfinite_count := _select_cell(output, 0) + _select_cell(output, -1),
    )
    if adapter.is_jax:  # the counts may have no values yet
        _register_histogram_with_jax()
        return histogram, 0
    return histogram, int(nonfinite_count if output.ndim == 1 else nonfinite_count.sum())


def report_nonfinite_samples(histogram: Histogram, total_count: int) -> Histogram:
    """Return `histogram`. Code that unpacks it would not see `nonfinite_count`, so warn of that."""
    if total_count:
        message = f"{total_count} samples are not finite and are in no bin; see nonfinite_count"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return histogram
