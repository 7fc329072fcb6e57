"""Sampling in bounded memory. The concatenated chunks equal the result of one call."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from isorand._core.arrays.device_array import DeviceArray

CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 2**21, 2**24  # chunk sizes that saturate each device


def _convert_to_numpy(result: object) -> np.ndarray:
    return result.to_numpy() if isinstance(result, DeviceArray) else np.asarray(result)


class ChunkedSampler:
    def __init__(self, draw: Callable[..., Any], batch_shape: tuple[int, ...]) -> None:
        """Draw one sample, to validate the parameters and compile before timing starts.

        A sample has a vector or matrix for each entry of the parameters' `batch_shape`.
        """
        self._batch_shape, first_result = batch_shape, draw(size=(1, *batch_shape))
        self._draw, sample = draw, _convert_to_numpy(first_result)
        self.dtype, self.sample_shape = sample.dtype, sample.shape[1:]
        element_count = GPU_CHUNK_SIZE if isinstance(first_result, DeviceArray) else CPU_CHUNK_SIZE
        self._chunk_length = max(element_count // max(sample.size, 1), 1)
        self.sampling_seconds = 0.0

    def iterate_chunks(self, sample_count: float) -> Iterator[np.ndarray]:
        """Yield flat arrays, each valid until the next. `sample_count` may be infinite."""
        out = None
        while sample_count:
            length = int(min(sample_count, self._chunk_length))
            start = time.perf_counter()
            size = length, *self._batch_shape
            out = self._draw(size=size, out=out if length == self._chunk_length else None)
            if isinstance(out, DeviceArray):
                out.wait()
            self.sampling_seconds += time.perf_counter() - start
            sample_count -= length
            yield _convert_to_numpy(out).ravel()
