"""MTGP32 with exponent 11213: Saito and Matsumoto, ACM TOMS 39(2), 2013.

Word n + 351 depends on words n, n + 1 and n + pos, so 256 words can be computed in parallel.
"""

from functools import cache

import numpy as np

from isorand._core.tables import load_table

STATE_WORD_COUNT = 351
PARALLEL_WORD_COUNT = 256
PARAMETER_SET_COUNT = 200
PARAMETER_SET_WORD_COUNT = 35


@cache
def load_parameter_sets() -> np.ndarray:
    """Return one row per parameter set: two tables of 16 entries, then pos, sh1 and sh2."""
    published_sets = load_table("mtgp32", PARAMETER_SET_COUNT)
    index_bits = (np.arange(16, dtype=np.uint32)[:, None] >> np.arange(4, dtype=np.uint32)) & 1
    tables = np.bitwise_xor.reduce(published_sets[:, 3:].reshape(-1, 2, 1, 4) * index_bits, axis=-1)
    return np.hstack([tables.reshape(-1, 32), published_sets[:, :3]])
