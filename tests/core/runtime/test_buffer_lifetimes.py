"""Arrays that are freed or reused while a kernel that accesses them is still queued."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.devices import GPU_SLEEP_CYCLES, create_gpu_rng
from helpers.generator_factories import GENERATOR_FACTORIES

import isorand

pytestmark = pytest.mark.gpu
N = 1000


def create_reference():
    return isorand.default_rng(0)


def iterate_busy_streams():
    """Yield two busy CUDA streams: the first iteration loads kernels, which may synchronize."""
    for _ in range(2):
        torch.cuda.synchronize()
        with torch.cuda.stream(cuda_stream := torch.cuda.Stream()):
            torch.cuda._sleep(GPU_SLEEP_CYCLES)
        yield cuda_stream


@pytest.mark.parametrize(("method", "arguments"), [("random", ()), ("permutation", (9,))])
def test_row_keys_are_reusable_after_draw_on_other_cuda_stream(method, arguments):
    ids = torch.arange(N, device="cuda")
    for cuda_stream in iterate_busy_streams():
        rows = create_gpu_rng().fold_in(ids)
        actual = getattr(rows, method)(*arguments, cuda_stream=cuda_stream)
        rows._state.batched_keys.owner.zero_()  # simulates reuse after the generator is freed
        torch.cuda.synchronize()
    assert_bitwise_equal(actual, getattr(create_reference().fold_in(range(N)), method)(*arguments))


def wrap_cuda_array_interface(tensor):
    interface = tensor.__cuda_array_interface__ | {"version": 3, "stream": 1}
    return SimpleNamespace(__cuda_array_interface__=interface)


def wrap_dlpack(tensor):
    return SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


@pytest.mark.parametrize("wrap_tensor", [wrap_cuda_array_interface, wrap_dlpack])
def test_exchanged_arrays_are_reusable_after_return(wrap_tensor):
    loc, out = (torch.zeros(N, dtype=torch.float64, device="cuda") for _ in range(2))
    for cuda_stream in iterate_busy_streams():
        loc.fill_(1), out.fill_(0)
        create_gpu_rng().normal(
            wrap_tensor(loc), out=wrap_tensor(out), cuda_stream=cuda_stream, check=False
        )
        loc.fill_(2)
        actual = out.clone()
    assert_bitwise_equal(actual, create_reference().normal(1, size=N))


def test_plan_waits_for_pending_device_array_write():
    plan = isorand.Plan("normal", size=N, dtype="float64", seed=0, device="cuda")
    outputs = []  # freeing one would synchronize the device
    for cuda_stream in iterate_busy_streams():
        outputs.append(create_gpu_rng(np).random(N, cuda_stream=cuda_stream))
        plan.run(outputs[-1], offset=0, cuda_stream=torch.cuda.Stream())
    torch.cuda.synchronize()
    assert_bitwise_equal(outputs[-1], create_reference().normal(size=N))


def test_device_array_and_plan_can_be_freed_with_pending_reads():
    outputs = torch.zeros(2, N, dtype=torch.float64, device="cuda")
    for cuda_stream in iterate_busy_streams():
        create_gpu_rng().normal(
            create_gpu_rng(np).random(N), out=outputs[0], cuda_stream=cuda_stream, check=False
        )
        create_gpu_rng(np).normal(size=N)  # reuses the memory if it was freed prematurely
    settings = {"size": N, "dtype": "float64", "seed": 0, "device": "cuda", "check": False}
    for cuda_stream in iterate_busy_streams():
        isorand.Plan("normal", loc=[1.0] * N, **settings).run(outputs[1], cuda_stream=cuda_stream)
        isorand.Plan("normal", loc=[2.0] * N, **settings)
    torch.cuda.synchronize()
    assert_bitwise_equal(outputs[0], create_reference().normal(create_reference().random(N)))
    assert_bitwise_equal(outputs[1], create_reference().normal(1, size=N))


@pytest.mark.parametrize("name", GENERATOR_FACTORIES)
def test_generator_alternates_between_cuda_streams(name):
    cupy, (create_generator, draw) = __import__("cupy"), GENERATOR_FACTORIES[name]
    generator, reference, outputs = create_generator(cupy), create_generator(), []
    cuda_streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    with torch.cuda.stream(torch.cuda.ExternalStream(cuda_streams[0].ptr)):
        torch.cuda._sleep(GPU_SLEEP_CYCLES)
    for cuda_stream in 3 * cuda_streams:
        with cuda_stream:
            outputs.append(draw(generator, N))
    torch.cuda.synchronize()
    for actual in outputs:
        assert_bitwise_equal(actual, draw(reference, N))


def test_empty_device_array_exports_through_dlpack():
    for library in (torch, __import__("cupy")):
        assert library.from_dlpack(create_gpu_rng(np).random((0, 3))).shape == (0, 3)
