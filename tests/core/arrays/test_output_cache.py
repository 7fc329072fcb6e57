"""The memory of large NumPy outputs."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers.subprocesses import run_in_subprocess
from numpy._core.multiarray import get_handler_name

import isorand
from isorand._core.arrays.output_cache import (
    HUGE_PAGE_BYTES,
    MIN_BLOCK_BYTES,
    SIZE_VARIABLE,
    allocate_large_array,
)

pytestmark = pytest.mark.linux
SIZE = MIN_BLOCK_BYTES // 8 + 1001


def allocate_floats(size=SIZE):
    return allocate_large_array(size, np.dtype(np.float64))


def is_block_reused(first_size, second_size):
    """Detect reuse by an element in the last huge page, which the kernel cannot reclaim."""
    array = allocate_floats(first_size)
    index = min(first_size, second_size) - 1
    array[index] = 1.5
    del array
    return allocate_floats(second_size)[index] == 1.5


@pytest.mark.parametrize("size", [SIZE, (SIZE // 2 + 1, 2)])
def test_draws_into_reused_memory(size):
    rng, reference = isorand.default_rng(1), isorand.default_rng(1)
    for _ in range(3):  # the first call runs in Python, and the others in native code
        samples = rng.random(size)
        assert get_handler_name(samples) == "isorand_output_cache"
        assert samples.flags.owndata
        assert samples.ctypes.data % HUGE_PAGE_BYTES == 0
        assert np.array_equal(samples, reference.random(out=np.empty(size)))
        del samples


def test_other_arrays_keep_the_default_handler():
    rng = isorand.default_rng(1)
    rng.random(SIZE)
    assert get_handler_name(rng.random(1000)) == "default_allocator"
    assert get_handler_name(allocate_large_array(SIZE, np.dtype(np.uint8))) == "default_allocator"
    assert get_handler_name() == "default_allocator"


def check_reused_sizes():
    assert is_block_reused(SIZE, SIZE)
    assert is_block_reused(SIZE + 5, SIZE)
    assert not is_block_reused(SIZE, SIZE + 1)
    assert not is_block_reused(2 * SIZE, SIZE)


def test_reuse_needs_a_similar_size():
    run_in_subprocess(check_reused_sizes)  # the heap of this process may hold a large free block


def test_view_keeps_its_block():
    view = allocate_floats()[5:]
    assert not np.shares_memory(view, allocate_floats())


def test_threads_get_distinct_blocks():
    with ThreadPoolExecutor(4) as executor:
        for _ in range(20):
            arrays = list(executor.map(allocate_floats, [SIZE] * 4))
            assert len({array.ctypes.data for array in arrays}) == 4
            del arrays


def test_resize_and_pickle():
    array = allocate_floats()
    array[:3] = 1, 2, 3
    for size in (2 * SIZE, 3):
        array.resize(size, refcheck=False)
        assert array[:3].tolist() == [1, 2, 3]
    assert pickle.loads(pickle.dumps(array)).tolist() == [1, 2, 3]


def test_failed_allocation():
    with pytest.raises(MemoryError):
        allocate_floats(2**59)


def print_memory_state():
    allocate_floats().fill(1)
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    lazy_kibibytes = next(int(line.split()[1]) for line in lines if line.startswith("LazyFree"))
    print(lazy_kibibytes * 1024 > MIN_BLOCK_BYTES // 2, is_block_reused(SIZE, SIZE))


@pytest.mark.parametrize(("limit", "expected"), [("1 GiB", "True True"), ("0", "False False")])
def test_size_limit_and_lazy_free(limit, expected):
    assert run_in_subprocess(print_memory_state, **{SIZE_VARIABLE: limit}) == expected
