"""Slices of a `DeviceArray` are views, as in NumPy."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal

import isorand

pytestmark = pytest.mark.gpu
SHAPE = 5, 7


def draw_array(device):
    return isorand.default_rng(0, device=device).random(SHAPE)


@pytest.mark.parametrize(
    "index", [..., 2, (1, -1), np.s_[..., :-1], np.s_[..., -1], np.s_[1::2, 3:], np.s_[3:3]]
)
def test_slice_matches_numpy(index):
    assert_bitwise_equal(draw_array("cuda")[index].to_numpy(), np.asarray(draw_array("cpu")[index]))


def test_slice_shares_memory():
    array, expected = draw_array("cuda"), draw_array("cpu")
    for target in (array, expected):
        isorand.default_rng(1).random(out=target[:, 2])
    assert_bitwise_equal(array.to_numpy(), expected)


@pytest.mark.parametrize("index", [[0, 1], True, None, np.s_[::-1], 5, (0, 0, 0)])
def test_invalid_index(index):
    with pytest.raises(IndexError):
        draw_array("cuda")[index]
