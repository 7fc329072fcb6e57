"""The division of a CPU launch among threads."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal

import isorand
from isorand._core.runtime.linked_plan import MAX_CHUNK_SIZE, MIN_CHUNK_SIZE, compute_chunk_size


@pytest.mark.parametrize("thread_count", [1, 2, 3, 16])
def test_threads_get_equal_work(thread_count):
    for item_count in np.geomspace(thread_count * MIN_CHUNK_SIZE, 1e9, 200).astype(int).tolist():
        chunk_size = compute_chunk_size(item_count, thread_count)
        chunk_sizes = np.diff([*range(0, item_count, chunk_size), item_count])
        assert chunk_size <= MAX_CHUNK_SIZE
        assert chunk_sizes[::thread_count].sum() < 1.07 * item_count / thread_count


@pytest.mark.parametrize("order", ["C", "F"])
def test_chunks_of_other_sizes_than_powers_of_two(order):
    outputs = [np.empty((601, 500), order=order) for _ in range(2)]
    for thread_count, out in enumerate(outputs, start=1):
        isorand.default_rng(5, threads=thread_count).standard_normal(out=out)
    assert_bitwise_equal(*outputs)
