"""Accepted argument types, and agreement with NumPy's signatures and return types."""

import inspect
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.sampler_cases import CASES

import isorand
from isorand._core.operations.registry import OPERATIONS

NUMPY_METHODS = [
    name
    for name, operation in OPERATIONS.items()
    if operation.is_elementwise and hasattr(np.random.Generator, name)
]


@pytest.mark.parametrize("size", [1e3, [1000], (1e3,), np.int32(1000), np.array([1000])])
def test_size_argument_types(device, size):
    for _ in range(2):
        assert_bitwise_equal(
            device.draw_samples("random", size), isorand.default_rng(0).random(1000)
        )


@pytest.mark.parametrize(
    "dtype", ["Float32", "f4", "single", np.float32, np.dtype("f"), torch.float32]
)
def test_dtype_aliases(dtype):
    assert isorand.default_rng(0).random(2, dtype).dtype == np.float32
    assert isorand.default_rng(0, dtype=dtype).random(2).dtype == np.float32


@pytest.mark.parametrize(
    "shape",
    [2, np.float32(2), np.int64(2), np.array(2), Fraction(2), Decimal(2), torch.tensor(2.0)],
)
def test_scalar_parameter_types(device, shape):
    for _ in range(2):
        assert_bitwise_equal(
            device.draw_samples("gamma", shape, size=3), isorand.default_rng(0).gamma(2.0, size=3)
        )


@pytest.mark.parametrize(
    "loc",
    [
        [1, 2, 3],
        (1.0, 2, 3),
        range(1, 4),
        pd.Series([1, 2, 3]),
        pd.Series([1, 2, 3], dtype="Int64"),
    ],
)
def test_host_sequences_are_accepted_on_any_device(device, loc):
    assert_bitwise_equal(
        device.draw_samples("normal", loc), isorand.default_rng(0).normal(np.array([1.0, 2, 3]))
    )


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u8", "f2", "f4", ">f8", "g", "O"])
def test_parameter_array_dtypes(dtype):
    ones, sample = (
        np.ones(70, dtype),
        lambda name, x: getattr(isorand.default_rng(0), name)(x, 9, 70),
    )
    assert_bitwise_equal(sample("normal", ones), sample("normal", 1))
    assert_bitwise_equal(sample("integers", ones), sample("integers", 1))


def test_bounds_accepted_by_numpy():
    rng = isorand.default_rng(0)
    assert rng.integers(0, size=0).shape == (0,)
    assert rng.integers([2**64 - 1, 4], [2**64, 5], dtype="uint64").tolist() == [2**64 - 1, 4]
    assert rng.binomial([np.array(1.0), np.array(2.0)], 1).tolist() == [1, 2]
    assert rng.fold_in([-1, 2**63]).bits().tolist() == [rng.fold_in(i).bits() for i in (-1, 2**63)]


def test_bytes(device):
    rng = device.create_rng()
    assert [rng.bytes(5).hex(), rng.bytes(0), rng.offset] == ["d5e827668d", b"", 2]


def test_lists_of_large_integers_stay_exact():
    bounds = [1, 2**63 + 1]
    x = isorand.default_rng(0).integers(bounds, bounds, dtype="uint64", endpoint=True)
    assert x.tolist() == bounds


@pytest.mark.parametrize("name", NUMPY_METHODS)
def test_signatures_and_return_types_match_numpy(name):
    method, numpy_method = (
        getattr(isorand.default_rng(0), name),
        getattr(np.random.default_rng(0), name),
    )
    expected = inspect.signature(numpy_method).parameters
    positional = [
        p for p in inspect.signature(method).parameters.values() if p.kind != p.KEYWORD_ONLY
    ]
    assert [p.name for p in positional] == list(expected)
    for parameter in positional:
        assert parameter.name == "dtype" or parameter.default == expected[parameter.name].default
    case = next(c for c in CASES if c.method == name and c.dtype[-2:] == "64")
    for size in (None, None, (), 0, 3, (2, 3)):
        result, numpy_result = (
            method(*case.parameters, size=size),
            numpy_method(*case.parameters, size=size),
        )
        assert (type(result), np.shape(result), np.result_type(result)) == (
            type(numpy_result),
            np.shape(numpy_result),
            np.result_type(numpy_result),
        )


@pytest.mark.parametrize("dtype", [int, bool, np.uint8, "int32"])
def test_scalar_integer_type_matches_numpy(dtype):
    expected = type(np.random.default_rng(0).integers(2, dtype=dtype))
    assert type(isorand.default_rng(0).integers(2, dtype=dtype)) is expected
