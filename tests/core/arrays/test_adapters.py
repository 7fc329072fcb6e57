import tracemalloc

import numpy as np
import pytest
import torch
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, to_numpy
from helpers.guarded_memory import allocate_guarded_pages
from helpers.subprocesses import run_python

import isorand


def sample_reference_normals(size, dtype="float32"):
    return isorand.default_rng(0).normal(size=size, dtype=dtype)


class DlpackOnlyArray:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class LegacyDlpackArray(DlpackOnlyArray):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


@pytest.mark.parametrize("size", [(), 0, 5, (2, 0, 3), (3, 1, 2), torch.Size([4, 2])])
def test_new_tensor_is_like_torch_empty(device, size):
    rng = isorand.default_rng(0, xp=torch, device=device.name, dtype="float32")
    for is_inference in (False, False, True):
        with torch.inference_mode(is_inference):
            actual, expected = rng.random(size), torch.empty(size, device=device.name)
            assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
            assert (actual.device, actual.is_inference()) == (expected.device, is_inference)
            actual.resize_(100)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_torch_output_is_bitwise_equal_to_numpy_output(device, dtype):
    rng = isorand.default_rng(0, xp=torch, device=device.name, dtype=dtype)
    chunks = [rng.normal(size=(3, 99)) for _ in range(2)]
    assert {chunk.device.type for chunk in chunks} == {device.name}
    assert_bitwise_equal(torch.cat(chunks), sample_reference_normals((6, 99), dtype))
    assert rng.normal().shape == rng.integers(5).shape == ()


def test_out_determines_library_device_and_dtype(device):
    out, rng = torch.zeros(2, 500, device=device.name), isorand.default_rng(0)
    for row in out:
        assert rng.normal(out=row) is row
    assert_bitwise_equal(out, sample_reference_normals((2, 500)))
    isorand.default_rng(0).normal(out=out.T)
    assert_bitwise_equal(out.T, sample_reference_normals((500, 2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32])
def test_torch_parameters(device, dtype):
    loc = torch.arange(-100, 100, device=device.name).to(dtype)
    x = isorand.default_rng(0, xp=torch, device=device.name).normal(loc[::2])
    assert_bitwise_equal(x, isorand.default_rng(0).normal(np.arange(-100.0, 100, 2)))


@pytest.mark.parametrize("create_tensor", [torch.nn.Parameter, torch.clone])
def test_autograd_detects_fill_of_saved_tensor(device, create_tensor):
    rng = isorand.default_rng(0)
    for _ in range(2):
        weight, x = (
            create_tensor(torch.ones(8, device=device.name)),
            torch.ones(8, device=device.name),
        )
        loss = (weight * x.requires_grad_()).sum()
        rng.normal(out=weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_rejected_call_keeps_tensor_version():
    rng = isorand.default_rng(0)
    weight, x = rng.normal(out=torch.empty(3)), torch.ones(3, requires_grad=True)
    loss = (weight * x).sum()
    with pytest.raises(ValueError, match="scale"):
        rng.normal(0, -1, out=weight)
    loss.backward()
    assert_bitwise_equal(x.grad, weight)


def test_interrupted_fill_increments_tensor_version(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    rng = isorand.default_rng(0)
    version = (out := rng.normal(out=torch.empty(2**21)))._version
    monkeypatch.setattr(
        "isorand._core.backends.cpu.thread_pool.run_parallel_chunks", raise_interrupt
    )
    with pytest.raises(KeyboardInterrupt):
        rng.normal(out=out)
    assert out._version > version


def test_unsupported_tensors_are_rejected():
    rng, leaf = isorand.default_rng(0), torch.ones(3, requires_grad=True)
    rng.normal(out=torch.ones(3))
    with pytest.raises(ValueError, match="loc requires grad"):
        rng.normal(leaf)
    with pytest.raises(ValueError, match="autograd graph"):
        rng.normal(out=leaf * 2)
    with pytest.raises(ValueError, match="out is on meta"):
        rng.normal(out=torch.ones(3, device="meta"))
    with pytest.raises(TypeError, match="dense tensor"):
        rng.normal(out=torch.ones(3).to_sparse())
    with pytest.raises(ValueError, match="out overlaps itself"):
        rng.normal(out=torch.ones(1).expand(3))
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="memory of its own"):
        rng.normal(out=freed)


@pytest.mark.parametrize("replace", [True, False])
def test_unchecked_invalid_weights_select_last_item(device, replace):
    items = torch.arange(5.0, device=device.name)
    selected = isorand.default_rng(0).choice(items, 2, replace, -items, check=False)
    assert selected.tolist() == [4, 4]


def test_inference_tensors(device):
    with torch.inference_mode():
        for _ in range(2):
            out = isorand.default_rng(0).normal(out=torch.empty(9, device=device.name))
    assert_bitwise_equal(out, sample_reference_normals(9))


@pytest.mark.parametrize("wrapper_class", [DlpackOnlyArray, LegacyDlpackArray])
def test_dlpack_out_and_parameter(device, wrapper_class):
    buffer, zeros = device.xp.ones((40, 9), "float32"), device.xp.zeros(4)
    isorand.default_rng(0).normal(wrapper_class(zeros), out=wrapper_class(buffer[3:, 1::2]))
    assert_bitwise_equal(buffer[3:, 1::2], sample_reference_normals((37, 4)))
    assert (to_numpy(buffer)[:, ::2] == 1).all()


def test_dlpack_bfloat16(device):
    out = torch.zeros(300, dtype=torch.bfloat16, device=device.name)
    isorand.default_rng(0).normal(out=DlpackOnlyArray(out))
    assert_bitwise_equal(out, sample_reference_normals(300, "bfloat16"))


def test_read_only_dlpack_output_is_rejected():
    read_only = np.zeros(3)
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        isorand.default_rng(0).normal(out=DlpackOnlyArray(read_only))


def test_jax_array_is_valid_as_parameter_but_not_as_out():
    code = """
import isorand, jax.numpy as jnp, pytest
x = jnp.arange(3.0)
assert isorand.default_rng(0).normal(x, 0).tolist() == [0, 1, 2]
with pytest.raises(ValueError, match="out is read-only"):
    isorand.default_rng(0).normal(out=x)
print(x)
"""
    assert run_python(code, JAX_PLATFORMS="cpu") == "[0. 1. 2.]"


@pytest.mark.parametrize("step", [1, -1])
def test_parameter_may_alias_output(device, step):
    x = device.create_array(np.linspace(0.5, 3, 50_000))
    expected = isorand.default_rng(0).gamma(to_numpy(x)[::step].copy())
    assert_bitwise_equal(device.create_rng(0).gamma(x[::step], out=x), expected)


def test_interleaved_and_unaligned_outputs():
    buffer = np.zeros(20, "float32")
    interleaved = np.lib.stride_tricks.as_strided(buffer, (3, 3), (16, 12))
    assert_bitwise_equal(
        isorand.default_rng(0).normal(out=interleaved), sample_reference_normals((3, 3))
    )
    field = np.zeros(100, [("a", "u1"), ("x", "f4")])["x"]
    assert_bitwise_equal(isorand.default_rng(0).normal(out=field), sample_reference_normals(100))
    unaligned = np.zeros(401, "u1")[1:].view("f4")
    assert_bitwise_equal(
        isorand.default_rng(0).normal(out=unaligned), sample_reference_normals(100)
    )


def test_memory_accesses_stay_in_bounds():
    page = allocate_guarded_pages(1).view("float32")
    for size in (1, 3, 15, 33, 70, 1023):
        for view in (page[:size], page[-size:], page[-size:][::-1]):
            assert_bitwise_equal(
                isorand.default_rng(0).normal(out=view), sample_reference_normals(size)
            )
            view[:] = 0
            assert_bitwise_equal(
                isorand.default_rng(0).normal(view, dtype="float32"), sample_reference_normals(size)
            )


def test_fill_allocates_no_temporary_arrays():
    rng, out, shape = isorand.default_rng(0), np.empty((1000, 2000))[:, ::2], np.ones(1000, "int8")
    rng.gamma(shape, out=out)
    tracemalloc.start()
    rng.gamma(shape, out=out)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100_000
