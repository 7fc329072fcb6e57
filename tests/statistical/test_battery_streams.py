"""The word streams that tools/battery.py passes to dieharder."""

import runpy
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import philox_reference
from helpers.statistical_assertions import assert_bin_counts

from isorand import default_rng

BATTERY = runpy.run_path(str(Path(__file__).parents[2] / "tools/battery.py"))
ENGINES = ["philox", "ars"]


def read_two_chunks(name, engine="philox"):
    with closing(BATTERY["STREAMS"][name](engine)) as words:
        return np.concatenate([next(words), next(words)])


@pytest.mark.parametrize("engine", ENGINES)
def test_plain_stream_equals_bits(engine):
    words = read_two_chunks("plain", engine)
    assert (words == default_rng(1, engine=engine).bits(words.size)).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_primary_and_retry_words_match_counter_layout(engine):
    rng, rows = default_rng(1, engine=engine), read_two_chunks("primary-and-retry", engine)
    for position in (0, 1, 6, len(rows) - 1):
        expected = [
            philox_reference.compute_primary_word(rng, position, word_index)
            for word_index in range(4)
        ]
        for site, attempt in np.ndindex(2, 2):
            expected += philox_reference.compute_retry_block(rng, position, site, attempt)
        assert rows[position].tolist() == expected


@pytest.mark.parametrize("name", ["children", "first-words", "normal-float32", "gamma-float64"])
def test_bytes_are_uniform(name):
    assert_bin_counts(
        np.bincount(read_two_chunks(name).view("uint8").ravel()), np.full(256, 1 / 256)
    )
