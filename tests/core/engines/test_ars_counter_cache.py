"""Caching ARS's first two rounds in long CPU draws changes no value."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.philox_reference import compute_primary_word

import isorand
from isorand._core.backends.cpu.target import BATCHED_TILE_SIZE
from isorand._core.engines.ars_counter_cache import MIN_BLOCK_COUNT

SIZE = 3 * BATCHED_TILE_SIZE + 1000
UNCACHED_SIZE = 2 * MIN_BLOCK_COUNT  # a block has 4 positions
# The last two ranges carry into bytes 0 and 1 of counter word c1. The table depends on byte 1.
OFFSETS = [0, 4 * 251 + 3, 2**26 - 5001, 2**34 - BATCHED_TILE_SIZE - 99, 2**42 - SIZE // 2]


def create_rng(offset):
    rng = isorand.default_rng([5, 6], engine="ars", threads=1)  # counter word c3 is nonzero
    rng.offset = offset
    return rng


@pytest.mark.parametrize("offset", OFFSETS[:3])
def test_words_match_reference(offset):
    rng, indices = create_rng(offset), range(0, SIZE, 211)
    words = [[compute_primary_word(rng, offset + i, j) for j in range(2)] for i in indices]
    assert rng.bits(SIZE, "uint64")[indices].tolist() == [high << 32 | low for high, low in words]


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize(
    ("method", "parameters"), [("random", ()), ("bernoulli", (0.5,)), ("poisson", (10,))]
)
def test_long_draw_equals_short_draws(method, parameters, offset):
    """The methods read two words, a half word, and a word whose c1 may change between tiles."""
    long_draw, short_draw = (getattr(create_rng(offset), method) for _ in range(2))
    parts = [short_draw(*parameters, size=UNCACHED_SIZE) for _ in range(0, SIZE, UNCACHED_SIZE)]
    assert_bitwise_equal(long_draw(*parameters, size=SIZE), np.concatenate(parts)[:SIZE])
