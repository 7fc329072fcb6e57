"""Builds the published tables in src/isorand/_core/tables. NOTICE there has their licences.

Run `python tools/tables.py` with the test extra installed. Joe and Kuo's numbers are read from
SciPy, and Saito and Matsumoto's parameters from their header in the nvidia-curand wheel.
"""

import lzma
import re
from importlib.metadata import files
from pathlib import Path

import numpy as np

TABLES_DIRECTORY = Path(__file__).parents[1] / "src/isorand/_core/tables"


def find_package_file(package: str, name: str) -> Path:
    return Path(next(file for file in files(package) if file.name == name).locate())


def build_joe_kuo_table() -> np.ndarray:
    """Row 0 holds each dimension's polynomial, and row k its m_k, or 0 past the degree."""
    source = np.load(find_package_file("scipy", "_sobol_direction_numbers.npz"))
    return np.vstack([source["poly"], source["vinit"].T])


def build_mtgp32_table() -> np.ndarray:
    """Return a row per parameter set: pos, sh1, sh2, 4 recursion rows and 4 tempering rows."""
    header = find_package_file("nvidia-curand", "curand_mtgp32dc_p_11213.h").read_text()
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    text = text[text.index("= {") :].split("};")[0]
    numbers = np.array([int(x, 0) for x in re.findall(r"\b\d\w*", text)]).reshape(200, -1)
    assert (numbers[:, 0] == 11213).all() and (numbers[:, 52] == 0xFFF80000).all()
    basis = np.array([1, 2, 4, 8])
    return numbers[:, [1, 2, 3, *(4 + basis), *(20 + basis)]]


def split_byte_planes(table: np.ndarray) -> bytes:
    """Group the bytes by significance, lowest first. The high bytes are mostly 0 and compress."""
    return table.astype("<u4").reshape(-1, 1).view("u1").T.tobytes()


BUILDERS = {"joe_kuo": build_joe_kuo_table, "mtgp32": build_mtgp32_table}

if __name__ == "__main__":
    for name, build_table in BUILDERS.items():
        (TABLES_DIRECTORY / f"{name}.xz").write_bytes(
            lzma.compress(split_byte_planes(build_table()))
        )
