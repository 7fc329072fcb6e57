import itertools
import math
import tracemalloc
from collections import Counter, deque

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.compound_cases import create_normals, create_probabilities
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL, assert_chi_square_fit
from helpers.symbolic import build_compound_plan
from scipy import stats

import isorand
from isorand._core.kernels.swap_buckets import BUCKET_LENGTH
from isorand._core.operations.plan_builder import ANY_GPU
from isorand._core.operations.swap_buckets import MAX_ONE_SORT_LENGTH


def assert_row_frequencies(rows, probabilities):
    """Assert that `rows` fit `probabilities`, which maps each possible row to its probability."""
    counts = Counter(map(tuple, to_numpy(rows).tolist()))
    assert set(counts) <= set(probabilities)
    assert_chi_square_fit([counts[row] for row in probabilities], list(probabilities.values()))


def create_batched_rng(device, stream_count):
    return device.create_rng().fold_in(device.xp.arange(stream_count))


@pytest.mark.parametrize(("n", "k"), [(3, 3), (5, 5), (6, 2), (11, 2), (300, 1)])
def test_permutations_are_equally_likely(device, n, k):
    probabilities = dict.fromkeys(itertools.permutations(range(n), k), 1 / math.perm(n, k))
    assert_row_frequencies(
        create_batched_rng(device, 10**6 // n * 3).choice(n, (10**6 // n * 3, k), replace=False),
        probabilities,
    )
    if n == k:
        assert_row_frequencies(
            device.create_rng().permuted(device.xp.tile(device.xp.arange(n), (10**6, 1)), axis=1),
            probabilities,
        )


@pytest.mark.parametrize(
    ("n", "k"),
    [(1, 1), (2, 2), (1000, 1000), (1000, 400), (30_000, 600), (2**26 + 1, 900), (10**12, 900)],
)
def test_choice_matches_forward_fisher_yates(device, n, k):
    bits = 32 if n <= 2**26 else 64
    swapped, expected = {}, []
    for i, word in enumerate(isorand.default_rng(0).bits(k, f"uint{bits}").tolist()):
        assert word * (n - i) % 2**bits >= 2**bits % (n - i)  # Lemire's method accepts the word
        j = i + (word * (n - i) >> bits)
        expected.append(swapped.get(j, j))
        swapped[j] = swapped.get(i, i)
    assert to_numpy(device.create_rng().choice(n, k, replace=False)).tolist() == expected


def test_choice_without_replacement_is_permutation_prefix(device):
    permutation = to_numpy(device.create_rng().permutation(200_003))
    assert_bitwise_equal(np.sort(permutation), np.arange(200_003))
    for k in (1, 20_000, 40_000, 200_002):
        assert_bitwise_equal(device.create_rng().choice(200_003, k, replace=False), permutation[:k])


@pytest.mark.gpu
@pytest.mark.parametrize("items_per_step", [1, 3, 4, 700, 10**8, 5 * 10**11])
@pytest.mark.parametrize(
    ("row_count", "k"),
    [
        (2000, 7),
        (3, BUCKET_LENGTH),
        (3, BUCKET_LENGTH + 1),
        (1, MAX_ONE_SORT_LENGTH),
        (1, MAX_ONE_SORT_LENGTH + 1),
        (2, 7 * 2**20),  # whole windows
        (1, 14 * 2**20 + 1),  # a window of one step
    ],
)
def test_gpu_rows_match_cpu(row_count, k, items_per_step):
    rngs = (isorand.default_rng(0, xp=xp).fold_in(range(row_count)) for xp in ("cupy", "numpy"))
    samples = (rng.choice(k * items_per_step, (row_count, k), replace=False) for rng in rngs)
    assert_bitwise_equal(*samples)


@pytest.mark.gpu
@pytest.mark.deep
@pytest.mark.parametrize(("n", "k"), [(2**31, 3 * 10**7), (2**52, 3 * 10**7), (4 * 10**8,) * 2])
def test_long_gpu_sample_matches_cpu(n, k):
    rngs = (isorand.default_rng(0, xp=xp) for xp in ("cupy", "numpy"))
    assert_bitwise_equal(*(rng.choice(n, k, replace=False) for rng in rngs))


@pytest.mark.gpu
@pytest.mark.parametrize("step", [2, -1])
def test_strided_output_serves_as_workspace(step):
    import cupy

    n = 15_000_001
    actual, expected = (xp.full(n * abs(step), -1, "int32") for xp in (cupy, np))
    for out in (actual, expected):
        isorand.default_rng(0).permutation(n, out=out[::step])
    assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize(("n", "bytes_per_item"), [(3000, 4), (10**6, 11), (10**8, 11.5)])
def test_gpu_workspace_size(n, bytes_per_item):
    assert build_compound_plan("permutation", ANY_GPU, n, 1, 1).workspace_size <= bytes_per_item * n


def test_choice_memory_is_proportional_to_sample_size():
    rng = isorand.default_rng(0)
    rng.choice(10**12, 9, replace=False)
    tracemalloc.start()
    sample = rng.choice(1e12, 1e5, replace=False)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 64 * 10**5 and len(set(sample)) == 10**5
    assert stats.kstest(sample / 1e12, "uniform").pvalue > SIGNIFICANCE_LEVEL


def test_weighted_without_replacement_is_successive_sampling(device):
    p = np.array([0.1, 0, 0.2, 0.3, 0.4])
    probabilities = {}
    for order in itertools.permutations([0, 2, 3, 4], 3):
        probabilities[order] = np.prod(p[list(order)] / (1 - np.cumsum([0, *p[list(order[:-1])]])))
    assert_row_frequencies(
        create_batched_rng(device, 200_000).choice(5, (200_000, 3), False, device.create_array(p)),
        probabilities,
    )


@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (33, 9), (5000, 1), (5000, 313), (5000, 2000), (300_001, 1500)]
)
def test_weighted_choice_selects_smallest_exponential_keys(device, n, k):
    p = create_probabilities(1, n)
    with np.errstate(divide="ignore"):
        expected = np.argsort(isorand.default_rng(0).standard_exponential(n) / p, kind="stable")[:k]
    rng = device.create_rng()
    assert_bitwise_equal(rng.choice(n, k, False, device.create_array(p)), expected)
    assert rng.offset == n


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-2, 1:, ::3]])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
def test_items_are_gathered_by_sampled_indices(device, dtype, view, axis):
    buffer = (create_normals(0, 40, 13, 19) * 30 + 128).astype(dtype)
    x, device_buffer = buffer[view], device.create_array(buffer)
    n = x.shape[axis]
    expected = x.take(isorand.default_rng(0).permutation(n), axis)
    assert_same_values(device.create_rng().permutation(device_buffer[view], axis), expected)
    for replace in (True, False):
        selected = x.take(isorand.default_rng(0).choice(n, (2, 3), replace), axis)
        assert_same_values(
            device.create_rng().choice(device_buffer[view], (2, 3), replace, axis=axis), selected
        )

    lines, rng = np.moveaxis(x, axis, -1), isorand.default_rng(0)
    permuted_lines = np.reshape(
        [rng.permutation(line) for line in lines.reshape(-1, n)], lines.shape
    )
    assert_same_values(
        device.create_rng().permuted(device_buffer[view], axis=axis),
        np.moveaxis(permuted_lines, -1, axis),
    )
    flat = isorand.default_rng(0).permutation(x.ravel()).reshape(x.shape)
    in_place = device.create_array(buffer)[view]
    assert device.create_rng().permuted(in_place, out=in_place) is in_place
    assert_same_values(in_place, flat)

    assert device.create_rng().shuffle(device_buffer[view], axis) is None
    buffer[view] = expected
    assert_same_values(device_buffer, buffer)


def assert_same_values(actual, expected):
    np.testing.assert_array_equal(to_numpy(actual), expected, strict=True)


def test_tensor_input_keeps_type_and_gradient(device):
    order, rng = isorand.default_rng(0).permutation(50), isorand.default_rng(0)
    x = torch.arange(100.0, device=device.name).view(50, 2).requires_grad_()
    result = rng.permutation(x)
    assert_bitwise_equal(result, to_numpy(x)[order])
    result[0].sum().backward()
    assert to_numpy(x.grad)[order[0]].all()
    for y in (x.detach().clone(), x.detach().to(torch.bfloat16).T.contiguous().T):
        initial_version = y._version
        isorand.default_rng(0).shuffle(y)
        assert_bitwise_equal(y.float(), to_numpy(x)[order])
        assert y._version > initial_version
    assert_bitwise_equal(isorand.default_rng(0).permuted(x[:, 0], axis=0), to_numpy(x)[order, 0])
    with pytest.raises(ValueError, match="autograd graph"):
        rng.shuffle(x * 2)
    from_list = isorand.default_rng(0, xp=torch, device=device.name).permutation(list(range(50)))
    assert from_list.device.type == device.name and to_numpy(from_list).tolist() == order.tolist()


def test_non_numeric_items_and_container_types():
    order = isorand.default_rng(0).permutation(5)
    strings = ["a", "bb", "ccc", "dddd", "eeeee"]
    expected = [strings[i] for i in order]
    for create_container in (
        list,
        deque,
        np.array,
        lambda x: np.array(x, object),
        lambda x: np.array(x, "T"),
    ):
        isorand.default_rng(0).shuffle(items := create_container(strings))
        assert list(items) == expected
    for items in (strings, tuple(strings), pd.Series(strings, index=range(9, 14))):
        assert isorand.default_rng(0).permutation(items).tolist() == expected
        assert isorand.default_rng(0).choice(items, replace=False) == expected[0]
    masked = np.ma.masked_equal(np.arange(5), 3)
    isorand.default_rng(0).shuffle(masked)
    assert masked.mask.tolist() == (order == 3).tolist()


@pytest.mark.parametrize("n", [10, 2**14])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.complex64], ids=str)
def test_tensor_dtypes_and_sizes(device, dtype, n):
    x, order = torch.arange(n, device=device.name).to(dtype), isorand.default_rng(0).permutation(n)
    for result in (isorand.default_rng(0).permutation(x), isorand.default_rng(0).permuted(x)):
        assert result.dtype == dtype and result.tolist() == order.tolist()
    isorand.default_rng(0).shuffle(x)
    assert x.tolist() == order.tolist()


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_matrices_and_long_ranges():
    x = np.arange(12).reshape(3, 4)
    assert_bitwise_equal(
        isorand.default_rng(0).permuted(np.matrix(x)), isorand.default_rng(0).permuted(x)
    )
    for n in (10, 10**12):
        selected = isorand.default_rng(0).choice(range(5, -3 * n + 5, -3), 4, replace=False)
        assert_bitwise_equal(selected, 5 - 3 * isorand.default_rng(0).choice(n, 4, replace=False))


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize("n", [2**16, 2**16 + 1])
def test_choice_from_long_range_matches_list(device, xp, n):
    def sample_choice(items, *size, **options):
        return isorand.default_rng(0, xp=xp, device=device.name).choice(items, *size, **options)

    items, invalid_p = range(100, 100 - 3 * n, -3), [np.nan] * n
    for size in ((), (5,)):
        assert type(sample_choice(items, *size)) is type(sample_choice(list(items), *size))
        assert_bitwise_equal(sample_choice(items, *size), sample_choice(list(items), *size))
    assert sample_choice(items, 2, p=invalid_p, check=False).tolist() == [items[-1]] * 2
    with pytest.raises(ValueError, match="axis"):
        sample_choice(items, axis=5)


def test_failed_gather_restores_offset():
    rng = isorand.default_rng(0)
    with pytest.raises(ValueError, match=r"x overlaps itself: shape \(5,\), byte strides \(0,\)"):
        rng.shuffle(torch.zeros(1).expand(5))
    with pytest.raises(RuntimeError):
        rng.shuffle(torch.zeros(1).expand(5, 2))
    with pytest.raises(MemoryError):
        rng.choice(np.broadcast_to(0.0, (2, 10**12)), 1000)
    assert rng.offset == 0


def test_empty_inputs_keep_offset(device):
    rng = device.create_rng()
    for result in (
        rng.permutation(0),
        rng.choice(0, 0),
        rng.choice([], 0, False),
        rng.permuted([]),
    ):
        assert result.shape == (0,)
    rng.shuffle([])
    rng.shuffle(device.xp.empty((0, 3)))
    assert rng.offset == 0
