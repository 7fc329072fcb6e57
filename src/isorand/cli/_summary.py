"""Streaming mean, standard deviation, minimum and maximum."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

_BLOCK_LENGTH = 2**15  # elements; a float64 block fits in the L2 cache
_MIN_EXPONENT = -1022  # of the scale factor, whose reciprocal must be finite


def iterate_blocks(samples: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, samples.size, _BLOCK_LENGTH):
        yield samples[start : start + _BLOCK_LENGTH]


class Summary:
    """Accumulates moments of `(sample - origin) / 2**exponent`, where `origin` is the first sample.

    The scaling keeps sums and squares from overflowing or underflowing. The subtraction keeps the
    low bits of 64-bit integers, which conversion to float64 would discard.
    """

    def __init__(self) -> None:
        self._count, self._exponent = 0, _MIN_EXPONENT
        self._sum, self._squared_deviations = 0.0, 0.0
        self._origin: Any = 0
        self._extremes: list[Any] = []

    def add_samples(self, samples: np.ndarray) -> None:
        if not self._count and math.isfinite(samples[0]):
            self._origin = samples[0]
        candidates = [samples.min(), samples.max(), *self._extremes]
        self._extremes = [min(candidates), max(candidates)]
        self._update_exponent(max(abs(float(value)) for value in self._extremes))
        with np.errstate(all="ignore"):
            for block in iterate_blocks(samples):
                self._merge_moments(self._normalize_block(block))

    def _update_exponent(self, max_magnitude: float) -> None:
        if max_magnitude:
            exponent = math.frexp(min(max_magnitude, 2.0**1023))[1]
            increase = max(exponent - self._exponent, 0)
            self._sum = math.ldexp(self._sum, -increase)
            self._squared_deviations = math.ldexp(self._squared_deviations, -2 * increase)
            self._exponent += increase

    def _normalize_block(self, block: np.ndarray) -> np.ndarray:
        scale, origin = 2.0**-self._exponent, self._origin
        if block.dtype.kind in "iu" and block.itemsize == 8:
            distances = (np.maximum(block, origin) - np.minimum(block, origin)).view(np.uint64)
            return np.asarray(distances * np.where(block < origin, -scale, scale))
        values = block.astype(np.float64)
        values *= scale
        values -= float(origin) * scale
        return values

    def _merge_moments(self, values: np.ndarray) -> None:
        """Apply Chan, Golub and LeVeque's pairwise update. Overwrites `values`."""
        total, old_count, new_count = values.sum(), self._count, self._count + values.size
        mean = total / values.size
        mean_difference = mean - self._sum / old_count if old_count else 0.0
        values -= mean
        self._squared_deviations += np.square(values, out=values).sum()
        self._squared_deviations += mean_difference**2 * (old_count * values.size / new_count)
        self._count, self._sum = new_count, self._sum + total

    def __str__(self) -> str:
        scaled_mean = self._sum / self._count + math.ldexp(self._origin, -self._exponent)
        scaled_std = math.sqrt(self._squared_deviations / self._count)
        mean, std = np.ldexp([scaled_mean, scaled_std], self._exponent)
        minimum, maximum = self._extremes
        return f"mean {mean:.6g}  std {std:.6g}  min {minimum!s}  max {maximum!s}"
