"""Streaming writers for .npy, CSV and raw binary output."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from isorand._core.dtypes import BFLOAT16

Shape = tuple[int, ...]
Writer = Callable[[np.ndarray], object]  # takes the next elements, flat and in C order
_FORMAT_BY_SUFFIX = {".npy": "npy", ".csv": "csv", ".bin": "raw", ".raw": "raw"}
_CSV_BLOCK_LENGTH = 2**14


def infer_format(path: Path) -> str | None:
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower())


def _create_raw_writer(file: BinaryIO, shape: Shape, dtype: np.dtype) -> Writer:
    return lambda samples: file.write(samples.view(np.uint8).data)


def _create_npy_writer(file: BinaryIO, shape: Shape, dtype: np.dtype) -> Writer:
    if dtype.name == BFLOAT16.name:
        raise ValueError("a .npy file cannot record bfloat16; choose another dtype or format")
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, header)
    return _create_raw_writer(file, shape, dtype)


def _create_csv_writer(file: BinaryIO, shape: Shape, dtype: np.dtype) -> Writer:
    """Each line is one sample, or one row of the last axis. Values round-trip exactly."""
    column_count, written_count = shape[-1] if len(shape) > 1 else 1, 0
    text_dtype = {"bool": "uint8", BFLOAT16.name: "float32"}.get(dtype.name, dtype.name)

    def write_samples(samples: np.ndarray) -> None:
        nonlocal written_count
        for start in range(0, samples.size, _CSV_BLOCK_LENGTH):
            cells = (
                samples[start : start + _CSV_BLOCK_LENGTH].astype(text_dtype).astype(bytes).tolist()
            )
            parts = [b","] * (2 * len(cells))
            parts[::2] = cells
            line_ends = slice(2 * ((-written_count - 1) % column_count) + 1, None, 2 * column_count)
            parts[line_ends] = [b"\n"] * len(parts[line_ends])
            file.write(b"".join(parts))
            written_count += len(cells)

    return write_samples


WRITER_FACTORIES = {"npy": _create_npy_writer, "csv": _create_csv_writer, "raw": _create_raw_writer}
