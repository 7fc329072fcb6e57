"""Edge cases of DLPack and the CUDA Array Interface that common libraries do not produce."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal

import isorand
from isorand._core.arrays import dlpack, load_adapter


class PatchedProducer:
    """A DLPack producer that overrides `fields` in the tensor that NumPy exports for `array`."""

    def __init__(self, array, **fields):
        self._array, self._fields, self.__dlpack_device__ = array, fields, array.__dlpack_device__

    def __dlpack__(self, max_version):
        capsule = self._array.__dlpack__(max_version=max_version)
        address = dlpack.get_capsule_pointer(capsule, b"dltensor_versioned")
        managed = dlpack._VersionedTensor.from_address(address)
        for name, value in self._fields.items():
            setattr(managed if hasattr(managed, name) else managed.tensor, name, value)
        return capsule


def sample_reference_uniforms(size):
    return isorand.default_rng(0).random(size)


def test_dlpack_byte_offset_with_null_strides():
    buffer = np.zeros((3, 4))
    isorand.default_rng(0).random(out=PatchedProducer(buffer[:2], byte_offset=32, strides=None))
    assert_bitwise_equal(buffer, np.vstack([np.zeros(4), sample_reference_uniforms((2, 4))]))


def test_dlpack_scalar_and_empty_outputs():
    rng, scalar = isorand.default_rng(0), np.zeros(())
    rng.random(out=PatchedProducer(np.zeros((0, 3)), data=0))
    rng.random(out=PatchedProducer(scalar, shape=None, strides=None))
    assert scalar == sample_reference_uniforms(None)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"flags": 2}, ValueError, "out is read-only"),  # DLPACK_FLAG_BITMASK_IS_COPIED
        ({"version": (2, 0)}, TypeError, "DLPack version 2"),
        ({"lanes": 4}, TypeError, "float64 x 4"),
        ({"data": 0}, ValueError, "null data pointer"),
    ],
)
def test_invalid_dlpack_output_is_rejected(fields, error, message):
    with pytest.raises(error, match=message):
        isorand.default_rng(0).random(out=PatchedProducer(np.zeros(3), **fields))


@pytest.mark.parametrize("length", [0, 3])
def test_exported_data_pointer_is_null_only_if_empty(length):
    view = load_adapter("numpy").create_view(np.zeros((length, 2)), "out", None)._replace(device=0)
    capsule = dlpack.export_capsule(view, (1, 0))
    assert dlpack._parse_capsule(capsule)[0].data == (view.address if length else 0)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"data": (0, False)}, ValueError, "null data pointer"),
        ({"strides": (8, 8)}, ValueError, r"shape \(3,\) but strides \(8, 8\)"),
        ({"typestr": ">f8"}, TypeError, "got >f8"),
        ({"mask": object()}, TypeError, "masked"),
    ],
)
def test_invalid_cuda_array_interface_is_rejected(overrides, error, message):
    interface = {"data": (256, False), "shape": (3,), "typestr": "<f8", "version": 3} | overrides
    with pytest.raises(error, match=message):
        isorand.default_rng(0).random(out=SimpleNamespace(__cuda_array_interface__=interface))
