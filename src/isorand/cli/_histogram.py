"""A streaming histogram and its plot."""

import math
import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np

from isorand.cli._summary import iterate_blocks

_MIN_BIN_COUNT, _MAX_BIN_COUNT = 10, 100
_RANGE_SAMPLE_COUNT = 2**20  # the first samples, which determine the bin edges
_IMAGE_FORMATS = ("png", "svg", "pdf")
_MAX_AXIS_EXPONENT = 100  # matplotlib's transforms fail near the limits of float64


def _compute_bin_edges(samples: np.ndarray) -> np.ndarray:
    """Return uniform bin edges over the finite `samples`, excluding long tails."""
    finite = samples[np.isfinite(samples)]
    if not finite.size:
        finite = np.zeros(1)
    scale = 4.0 if np.abs(finite).max() > 2.0**1021 else 1.0  # keeps differences finite
    minimum, low, high, maximum = np.quantile(finite / scale, [0, 0.01, 0.99, 1]).tolist()
    margin = (high - low) / 2 or math.inf
    low, high = max(minimum, low - margin), min(maximum, high + margin)
    bin_count = min(max(math.isqrt(finite.size), _MIN_BIN_COUNT), _MAX_BIN_COUNT)
    if scale == 1 and (finite == np.floor(finite)).all() and max(-low, high) < 2**52:
        # An integer width gives every bin the same number of integers.
        low, high = math.floor(low), math.ceil(high)
        width = (high - low) // bin_count + 1
        return np.asarray(low - 0.5 + width * np.arange((high - low) // width + 2.0))
    if high - low < bin_count * math.ulp(high):
        padding = max(abs(high) / 1000, bin_count * math.ulp(high))
        low, high = low - padding, high + padding
    limit = sys.float_info.max / scale
    return np.unique(np.linspace(max(low, -limit), min(high, limit), bin_count + 1) * scale)


def _rescale_axis(edges: np.ndarray) -> tuple[np.ndarray, str]:
    """Return `edges` in a range that matplotlib can draw, and the label of that axis."""
    magnitude, label = max(-edges[0], edges[-1]), "value"
    if edges[-1] / 2 - edges[0] / 2 < magnitude * 1e-10:  # matplotlib would widen the range
        edges, label = edges - edges[0], f"(value - {float(edges[0])!r})"
        magnitude = edges[-1]
    exponent = math.floor(math.log10(magnitude))
    if abs(exponent) <= _MAX_AXIS_EXPONENT:
        return edges, label
    half = exponent // 2  # 10**exponent may be subnormal
    return edges / 10.0**half / 10.0 ** (exponent - half), f"{label} / 1e{exponent}"


class Histogram:
    def __init__(self, path: Path) -> None:
        self._format = path.suffix.lower().removeprefix(".")
        if self._format not in _IMAGE_FORMATS:
            raise ValueError(f"--plot must end in .{', .'.join(_IMAGE_FORMATS)}; got {path}")
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            hint = "install isorand with its [plot] extra"
            raise ImportError(f"--plot needs the matplotlib package: {hint}") from error
        self._figure = Figure(layout="constrained")
        self.edges, self.counts = np.array([0.0, 1.0]), np.zeros(1, np.int64)
        self._sample_count = 0

    def add_samples(self, samples: np.ndarray) -> None:
        if not self._sample_count:
            self.edges = _compute_bin_edges(samples[:_RANGE_SAMPLE_COUNT].astype(np.float64))
            self.counts = np.zeros(self.edges.size - 1, np.int64)
        for block in iterate_blocks(samples):
            self.counts += np.histogram(block.astype(np.float64), self.edges)[0]
        self._sample_count += samples.size

    def save_plot(self, file: BinaryIO, title: str) -> None:
        axes = self._figure.subplots()
        edges, label = _rescale_axis(self.edges)
        axes.bar(edges[:-1], self.counts, np.diff(edges), align="edge")
        if outside_count := self._sample_count - int(self.counts.sum()):
            label += f" ({outside_count:_} of {self._sample_count:_} lie outside the bins)"
        axes.set(xlabel=label, ylabel="samples")
        axes.set_title(title, fontsize="medium", wrap=True)
        self._figure.savefig(file, format=self._format)
