"""The `device` and `dtype` attributes of generators and quasi-random engines."""

import pickle

import numpy as np
import pytest

import isorand
from isorand import qmc

PLACEMENTS = [
    *((xp, "cpu") for xp in ("numpy", "torch", "jax.numpy")),
    *(
        pytest.param(xp, "cuda", marks=pytest.mark.gpu)
        for xp in ("numpy", "torch", "cupy", "jax.numpy")
    ),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("xp", "device_name"), PLACEMENTS)
def test_attributes_equal_those_of_samples(xp, device_name, dtype):
    xp = pytest.importorskip(xp)
    rng = isorand.default_rng(0, xp=xp, device=device_name, dtype=dtype)
    samples = rng.random(3)
    recreated = isorand.default_rng(0, xp=xp, device=rng.device, dtype=rng.dtype)
    engine = qmc.Sobol(2, rng=0, xp=xp, device=device_name, dtype=dtype)
    for source in (rng, rng.fold_in(1), pickle.loads(pickle.dumps(rng)), recreated, engine):
        assert (source.device, source.dtype) == (samples.device, samples.dtype)
        assert type(source.device) is type(samples.device)
        assert type(source.dtype) is type(samples.dtype)


@pytest.mark.parametrize("xp", ["numpy", "torch", "jax.numpy"])
def test_library_allocates_with_attributes(xp):
    xp = pytest.importorskip(xp)
    rng = isorand.default_rng(0, xp=xp, device="cpu", dtype="float16")
    zeros = xp.zeros(3, device=rng.device, dtype=rng.dtype)
    assert (zeros.device, zeros.dtype) == (rng.device, xp.float16)


@pytest.mark.parametrize("name", ["device", "dtype"])
def test_attributes_are_read_only(name):
    rng = isorand.default_rng(0)
    with pytest.raises(AttributeError):
        setattr(rng, name, getattr(rng, name))


def test_attributes_compile_without_graph_break():
    torch = pytest.importorskip("torch")

    @torch.compile(backend="eager", fullgraph=True)
    def create_ones(rng):
        return torch.ones(3, device=rng.device, dtype=rng.dtype)

    for dtype in (torch.float16, torch.float64):
        assert create_ones(isorand.default_rng(0, xp=torch, dtype=dtype)).dtype is dtype


def test_dask_generator_has_dtype_and_no_device():
    pytest.importorskip("dask.array")
    import isorand.dask

    rng = isorand.dask.default_rng(0, dtype="float32")
    assert rng.dtype == rng.normal(size=3).dtype == np.float32
    assert not hasattr(rng, "device")
