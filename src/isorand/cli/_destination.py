"""The output file and format of `isorand sample`."""

import math
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from isorand._core import platform
from isorand._core.files import is_special_file, write_file_atomically
from isorand.cli import _formats as formats


class Destination:
    def __init__(self, path: Path, format: str | None) -> None:
        self._path, self.is_stdout = path, str(path) == "-" or platform.is_stdout(path)
        self._is_stream = self.is_stdout or is_special_file(path)
        output_format = format or formats.infer_format(path) or ("raw" if self._is_stream else None)
        if output_format is None:
            raise ValueError(f"{path} should end in .npy, .csv or .bin, or --format must be given")
        self._format: str = output_format

    @contextmanager
    def open_writer(self, shape: formats.Shape | None, dtype: np.dtype) -> Iterator[formats.Writer]:
        """Yield a function that writes chunks. `shape` is None for unbounded output."""
        if shape is None and (self._format == "npy" or not self._is_stream):
            raise ValueError("--size inf needs raw bytes or CSV, sent to a pipe with -o -")
        with self._open_stdout() if self.is_stdout else write_file_atomically(self._path) as file:
            if self._format != "csv" and platform.is_terminal(file):
                raise ValueError(
                    "cannot write binary output to a terminal; use a pipe or --format csv"
                )
            if shape is not None and not self._is_stream:
                self._require_disk_space(
                    math.prod(shape) * (2 if self._format == "csv" else dtype.itemsize)
                )
            yield formats.WRITER_FACTORIES[self._format](file, shape or (), dtype)

    @contextmanager
    def _open_stdout(self) -> Iterator[BinaryIO]:
        # Bypass sys.stdout, whose flush at exit would report a broken pipe again.
        with open(sys.stdout.fileno(), "wb", closefd=False) as file:
            yield file

    def _require_disk_space(self, byte_count: int) -> None:
        free_bytes = shutil.disk_usage(self._path.resolve().parent).free
        if byte_count > free_bytes:
            raise OSError(
                f"{self._path} needs at least {byte_count:_} bytes; {free_bytes:_} are free"
            )
