"""Conversion and comparison of arrays of any supported library."""

import ml_dtypes
import numpy as np

import isorand

FLOAT_DTYPES = ["float64", "float32", "float16", "bfloat16"]


def get_numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def to_numpy(array):
    """Convert `array` of any supported library and device to a NumPy array on the host."""
    if isinstance(array, isorand.DeviceArray):
        return array.to_numpy()
    if type(array).__module__.startswith("torch"):
        import torch

        if array.dtype == torch.bfloat16:
            return to_numpy(array.view(torch.int16)).view(ml_dtypes.bfloat16)
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_bitwise_equal(actual, expected):
    """Assert that `actual` and `expected` have the same shape, dtype and bit patterns."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    unsigned_dtype = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned_dtype), expected.view(unsigned_dtype))
