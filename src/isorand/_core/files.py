"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def is_special_file(path: Path) -> bool:
    """Return whether `path` is a FIFO or a device, which cannot be replaced by a rename."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def write_file_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the `with` block does not raise."""
    if is_special_file(path):
        with path.open("wb") as file:
            yield file
        return
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the directory {path.parent} does not exist")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only")
    path = path.resolve()  # replace the target of a symbolic link, and not the link
    temporary_path = path.with_name(f".isorand-{os.urandom(8).hex()}")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
