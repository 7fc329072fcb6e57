"""A repeated `fold_in` of arrays runs natively, with the streams and errors of the first call."""

import pickle

import numpy as np
import pytest
import torch
from helpers.arrays import to_numpy
from helpers.dispatch_paths import expect_native_hits

import isorand

IDS = np.array([3, -1, 2**40])
CALLS = {
    "one array": lambda rng, x: rng.fold_in(x),
    "two arrays": lambda rng, x: rng.fold_in(x, x + 1),
    "array and integer": lambda rng, x: rng.fold_in(x, -5),
    "integer and array": lambda rng, x: rng.fold_in(2**64 - 1, x),
    "batched parent": lambda rng, x: rng.fold_in(x).fold_in(7, x),
}


@pytest.fixture(params=["device", "torch"])
def create_ids(request, device):
    if request.param == "device":
        return device.create_array
    return lambda ids: torch.tensor(ids, device=device.name)


@pytest.mark.parametrize("name", CALLS)
def test_rows_match_scalar_fold_in(device, create_ids, monkeypatch, name):
    call, rng = CALLS[name], device.create_rng(2**63 + 1)
    for _ in range(2):
        call(rng, create_ids(IDS))
    ids = create_ids(IDS + 1)
    with expect_native_hits(), monkeypatch.context() as patch:
        patch.delattr(isorand.Generator, "_fold_in_arrays")
        rows = call(rng, ids)
    expected = [call(isorand.default_rng(2**63 + 1), int(i)).bits() for i in IDS + 1]
    assert to_numpy(pickle.loads(pickle.dumps(rows)).bits()).tolist() == expected
    assert to_numpy(rows.bits()).tolist() == expected


@pytest.mark.parametrize("number", [None, 2**64, -(2**63) - 1, 2.0**70, 0.5, 1j])
def test_invalid_number_raises_after_valid_calls(number):
    rng = isorand.default_rng(0)
    for valid_numbers in [(), (1,), (1.0,), (2**64 - 1,)] * 2:
        rng.fold_in(IDS, *valid_numbers)
    with pytest.raises((TypeError, ValueError), match="number"):
        rng.fold_in(IDS, number)


def test_vmap_after_native_calls():
    rng, ids = isorand.default_rng(0, xp=torch), torch.arange(6).reshape(2, 3)
    expected = torch.stack([rng.fold_in(row).random() for row in ids])
    assert torch.equal(torch.vmap(lambda row: rng.fold_in(row).random())(ids), expected)


@pytest.mark.gpu
def test_capture_after_native_calls_restarts_offset():
    import cupy

    rng, ids = isorand.default_rng(0, xp=cupy), cupy.asarray(IDS)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(3):
            expected = to_numpy(rng.fold_in(ids, ids).bits()).tolist()
        stream.begin_capture()
        actual = rng.fold_in(ids, ids).bits()
        graph = stream.end_capture()
        for _ in range(2):
            graph.launch()
            stream.synchronize()
            assert to_numpy(actual).tolist() == expected
