"""CUDA streams, contexts, allocators and `DeviceArray`."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, to_numpy
from helpers.devices import GPU_SLEEP_CYCLES, create_gpu_rng
from helpers.subprocesses import run_python

import isorand
from isorand._core.backends.cuda import driver

pytestmark = pytest.mark.gpu
N = 100_003


@pytest.fixture
def cupy():
    return __import__("cupy")


def compute_expected(dtype="float64"):
    return isorand.default_rng(0).normal(size=N, dtype=dtype)


def enqueue_sleep_on_stream(stream_handle):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream_handle)):
        torch.cuda._sleep(GPU_SLEEP_CYCLES)


def test_torch_current_stream_is_used_without_waiting():
    cuda_stream, out = torch.cuda.Stream(), torch.empty(2 * N, dtype=torch.float64, device="cuda")
    for _ in range(2):  # the first iteration loads the kernels
        with torch.cuda.stream(cuda_stream):
            torch.cuda._sleep(GPU_SLEEP_CYCLES)
            out.zero_()
            (
                create_gpu_rng().normal(out=out[::2]),
                create_gpu_rng().normal(size=N),
                create_gpu_rng().gamma(out, check=False),
            )
            create_gpu_rng().fold_in(out[:9].long()).normal(size=(9, 9))
            is_pending = not cuda_stream.query()
        cuda_stream.synchronize()
    assert is_pending
    assert_bitwise_equal(out[::2], compute_expected())


def test_cupy_current_stream_is_used(cupy):
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True) as cuda_stream:
            out = cupy.ones(N)
            enqueue_sleep_on_stream(cuda_stream.ptr)
            out.fill(0)
            create_gpu_rng(cupy).normal(out=out)
            is_pending = not cuda_stream.done
            cuda_stream.synchronize()
        assert_bitwise_equal(out, compute_expected())
    assert is_pending


@pytest.mark.parametrize("library", ["torch", "cupy", "numpy"])
@pytest.mark.parametrize("stream_type", ["torch", "cupy", "integer"])
def test_cuda_stream_argument_overrides_current_stream(cupy, library, stream_type):
    cuda_stream = cupy.cuda.Stream(non_blocking=True)
    stream_arguments = {
        "torch": torch.cuda.ExternalStream(cuda_stream.ptr),
        "cupy": cuda_stream,
        "integer": cuda_stream.ptr,
    }
    out = torch.ones(N, dtype=torch.float64, device="cuda")
    create_gpu_rng().normal(size=N)
    torch.cuda.synchronize()
    enqueue_sleep_on_stream(cuda_stream.ptr)
    with torch.cuda.stream(stream_arguments["torch"]):
        out.zero_()
    create_gpu_rng().normal(out=out, cuda_stream=stream_arguments[stream_type])
    allocated_output = create_gpu_rng(library).normal(
        size=N, cuda_stream=stream_arguments[stream_type]
    )
    cuda_stream.synchronize()
    assert_bitwise_equal(out, compute_expected())
    assert_bitwise_equal(allocated_output, compute_expected())


def test_draw_waits_for_parameter_producer_stream(cupy):
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True) as cuda_stream:
            loc = cupy.ones(N)
            enqueue_sleep_on_stream(cuda_stream.ptr)
            loc.fill(0)
            assert_bitwise_equal(create_gpu_rng().normal(loc), compute_expected())


def test_output_uses_array_library_allocator(cupy):
    gc.collect()
    initial_bytes = torch.cuda.memory_allocated(), cupy.get_default_memory_pool().used_bytes()
    outputs = create_gpu_rng().normal(size=2**20), create_gpu_rng(cupy).normal(size=2**20)
    final_bytes = torch.cuda.memory_allocated(), cupy.get_default_memory_pool().used_bytes()
    assert np.subtract(final_bytes, initial_bytes).tolist() == [outputs[1].nbytes] * 2


def test_cuda_array_interface_output(cupy):
    memory = cupy.ones(2 * N)
    with cupy.cuda.Stream(non_blocking=True) as cuda_stream:
        cupy.cuda.Device().synchronize()
        enqueue_sleep_on_stream(cuda_stream.ptr)
        memory.fill(0)
        interface = memory[1::2].__cuda_array_interface__
    isorand.default_rng(0).normal(out=SimpleNamespace(__cuda_array_interface__=interface))
    cuda_stream.synchronize()
    assert_bitwise_equal(memory[1::2], compute_expected())
    assert not memory[::2].any()
    for data_override, message in [((0, True), "read-only"), ((1, False), "must be aligned")]:
        invalid_interface = interface | {
            "data": (interface["data"][0] + data_override[0], data_override[1])
        }
        with pytest.raises(ValueError, match=message):
            isorand.default_rng(0).normal(
                out=SimpleNamespace(__cuda_array_interface__=invalid_interface)
            )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_device_array_exports_through_dlpack(dtype):
    for _ in range(2):
        array = create_gpu_rng(np).normal(size=N, dtype=dtype)
        assert (array.shape, array.dtype, array.device) == ((N,), dtype, "cuda:0")
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.from_dlpack(array)
            del array
            create_gpu_rng(np).random(size=N, dtype=dtype)  # reuses prematurely freed memory
            assert_bitwise_equal(tensor, compute_expected(dtype))


def test_device_array_as_output_parameter_and_row_ids(cupy):
    rng, reference = create_gpu_rng(np), isorand.default_rng(0)
    x = rng.normal(out=rng.random(N))
    assert_bitwise_equal(
        cupy.from_dlpack(rng.normal(x)), reference.normal(reference.normal(out=reference.random(N)))
    )
    rows = rng.fold_in(rng.integers(99, size=5), [1, 2, 3, 4, 5]).normal([1, 2], size=(5, 2))
    assert_bitwise_equal(
        rows,
        reference.fold_in(reference.integers(99, size=5), range(1, 6)).normal([1, 2], 1, (5, 2)),
    )
    assert to_numpy(rng.normal()).shape == ()
    assert to_numpy(rng.normal(size=(0, 3))).shape == (0, 3)


def test_device_arrays_are_freed_and_exhaustion_raises():
    rng, total_bytes = create_gpu_rng(np), torch.cuda.mem_get_info()[1]
    for _ in range(40):
        assert torch.from_dlpack(rng.bits(total_bytes // 100)).is_cuda
    offset = rng.offset
    with pytest.raises(MemoryError):
        rng.bits(total_bytes)
    assert rng.offset == offset


def test_parameter_on_other_device_is_rejected():
    for rng, loc, message in [
        (create_gpu_rng(), np.zeros(3), "loc is on cpu, but the draw is on cuda:0"),
        (create_gpu_rng(), torch.zeros(3), "loc is on cpu, but the draw is on cuda:0"),
        (isorand.default_rng(0), torch.zeros(3).cuda(), "loc is on cuda:0, but the draw is on cpu"),
    ]:
        with pytest.raises(ValueError, match=message):
            rng.normal(loc)
        assert rng.offset == 0
    with pytest.raises(ValueError, match="cuda:99 does not exist"):
        isorand.default_rng(device="cuda:99")


def test_gpu_row_streams_support_cpu_draw():
    rows = isorand.default_rng(0).fold_in(torch.arange(5, device="cuda"))
    assert_bitwise_equal(rows.normal(), isorand.default_rng(0).fold_in(range(5)).normal())


def test_draw_uses_output_context_and_restores_current_context():
    create_gpu_rng().normal(size=N)
    primary_context = int(driver.call_api("cuCtxGetCurrent"))
    other_context = int(driver.call_api("cuCtxCreate", None, 0, 0))
    address = int(driver.call_api("cuMemAlloc", 8 * N))
    driver.call_api("cuCtxPopCurrent")
    interface = {"data": (address, False), "shape": (N,), "typestr": "<f8", "version": 3}
    out = SimpleNamespace(__cuda_array_interface__=interface)
    with pytest.raises(ValueError, match=r"scale=-1.0 at index \(7,\)"):
        isorand.default_rng(0).normal(0, torch.arange(6, 6 - N, -1).cuda(), out=out)
    isorand.default_rng(0).normal(out=out)
    assert int(driver.call_api("cuCtxGetCurrent")) == primary_context
    actual = np.empty(N)
    driver.CudaStream(other_context, 0).copy_to_host(actual.ctypes.data, address, actual.nbytes)
    driver.call_api("cuCtxDestroy", other_context)
    assert_bitwise_equal(actual, compute_expected())


def test_cuda_draw_loads_no_array_library_toolkit_or_curand():
    code = """
import isorand, sys
print(isorand.default_rng(0, device="cuda").bits(1).to_numpy()[0])
assert not {"torch", "cupy"} & set(sys.modules)
memory_map = open("/proc/self/maps").read()
assert not any(name in memory_map for name in ("curand.so", "nvrtc.so", "cudart.so"))
"""
    assert int(run_python(code)) == 0x6627E8D5
