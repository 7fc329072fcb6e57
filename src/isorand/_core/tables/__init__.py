"""Published constant tables. tools/tables.py builds them, and NOTICE has their licences."""

import lzma
from functools import cache
from pathlib import Path

import numpy as np


@cache
def load_table(name: str, row_count: int) -> np.ndarray:
    """Return a uint32 table. The file groups bytes by significance, which compresses better."""
    byte_planes = np.frombuffer(
        lzma.decompress(Path(__file__).with_name(f"{name}.xz").read_bytes()), "u1"
    )
    return byte_planes.reshape(4, -1).T.copy().view("<u4").reshape(row_count, -1)
