"""The bucket sort of long rows, against NumPy's sort of the same keys."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy

import isorand

ITEM_COUNT = 40_003
INDICES = np.arange(ITEM_COUNT)
WEIGHTS = {
    "equal": np.ones(ITEM_COUNT),
    "sorted": 1 / (1 + INDICES) ** 2,
    "every exponent": 2.0 ** (INDICES % 1000 - 1020),
    "few heavy chunks": np.where(INDICES < 300, 1, 1e-30),
    "heavy maxima": np.where(INDICES < 5000, np.where(INDICES % 8, 1e-9, 1), 1e-30),
}


def sort_keys(rng, p):
    exponentials = rng.standard_exponential(len(p))
    return np.argsort(-(p * 2.0**200 / exponentials), kind="stable")


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("k", [150, 600, 3000, ITEM_COUNT])
def test_matches_sorted_keys(device, name, k):
    p = WEIGHTS[name] / WEIGHTS[name].sum()
    expected = sort_keys(isorand.default_rng(k), p)[:k]
    assert_bitwise_equal(
        device.create_rng(k).choice(len(p), k, False, device.create_array(p)), expected
    )


@pytest.mark.parametrize("k", [301, 2500])
def test_batched_keys_with_strided_output(device, k):
    p, seeds = WEIGHTS["sorted"] / WEIGHTS["sorted"].sum(), np.arange(3)
    out = device.create_array(np.zeros((k, 3), "int32")).T
    rng = device.create_rng().fold_in(device.create_array(seeds))
    rng.choice(len(p), None, False, device.create_array(p), out=out)
    for seed in seeds:
        expected = sort_keys(isorand.default_rng(0).fold_in(seed), p)[:k]
        assert to_numpy(out[seed]).tolist() == expected.tolist()


@pytest.mark.parametrize("k", [300, 3000])
def test_support_of_exactly_k(device, k):
    p = device.create_array((INDICES % 13 == 0) & (13 * k > INDICES)) / k
    sample = device.draw_samples("choice", ITEM_COUNT, k, False, p)
    assert sorted(sample) == list(range(0, 13 * k, 13))
    with pytest.raises(ValueError, match=f"at least {k + 1} entries above 0"):
        device.draw_samples("choice", ITEM_COUNT, k + 1, False, p)


@pytest.mark.parametrize("weight", [0, np.nan, 1e308])
def test_unchecked_invalid_weights(device, weight):
    p = device.create_array(np.full(ITEM_COUNT, weight, float))
    assert (device.draw_samples("choice", ITEM_COUNT, 3000, False, p, check=False) == -1).all()
