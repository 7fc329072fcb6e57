"""Draws under other contexts and allocators, and concurrently with another thread's capture."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import GPU_SLEEP_CYCLES, create_gpu_rng
from helpers.generator_factories import GENERATOR_FACTORIES
from helpers.subprocesses import run_in_subprocess

import isorand
from isorand import curand
from isorand._core.backends.cuda import driver
from isorand.cli import main

pytestmark = pytest.mark.gpu
N = 1000
PLAN_OPTIONS = {"size": N, "dtype": "float64", "seed": 0, "device": "cuda"}


def create_reference():
    return isorand.default_rng(0)


def enqueue_sleep(context):
    """Delay the legacy default stream of `context`."""
    with driver.use_context(context):
        torch.cuda._sleep(GPU_SLEEP_CYCLES // 4)


@contextmanager
def use_green_context():
    """Yield a green context and its handle, and check that it is still current afterwards."""
    torch.zeros(1, device="cuda")  # creates the primary context
    green_context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green_context.set_context()
    handle = driver.get_current_context()
    yield green_context, handle
    assert driver.get_current_context() == handle
    green_context.pop_context()
    torch.cuda.synchronize()


def check_green_context_outputs(export_directory):
    main(["export", export_directory, "normal", "--dtype", "f64", "--target", "cuda"])
    entry_point = ctypes.CDLL(f"{export_directory}/libisorand.so").isorand_cuda_normal_f64_run
    entry_point.argtypes = [ctypes.c_int64, *[ctypes.c_double] * 2, *[ctypes.c_uint64] * 6]
    out, loc = (torch.zeros(N, dtype=torch.float64, device="cuda") for _ in range(2))
    plan, primary = isorand.Plan("normal", **PLAN_OPTIONS), driver.get_primary_context(0)
    with use_green_context() as (_, green):
        for fill in (
            lambda: create_gpu_rng().normal(out=out),
            lambda: create_gpu_rng().normal(loc, out=out),
            lambda: plan.run(out, offset=0),
            lambda: entry_point(N, 0, 1, 0, 0, out.data_ptr(), 0, 0, 0),
            lambda: out.copy_(torch.from_dlpack(create_gpu_rng(np).normal(size=N))),
            lambda: out.copy_(
                create_gpu_rng().normal(create_gpu_rng(np).normal(0, 0, N), check=False)
            ),
        ):
            for delayed_context in (green, green, primary):  # the first iteration loads kernels
                enqueue_sleep(delayed_context)
                out.zero_()
                fill()
                assert_bitwise_equal(out, create_reference().normal(size=N))


def check_green_context_generators(_):
    with use_green_context():
        for create_generator, draw in GENERATOR_FACTORIES.values():
            generator, reference = create_generator(torch), create_generator()
            for _ in range(2):
                enqueue_sleep(driver.get_primary_context(0))
                assert_bitwise_equal(draw(generator, N), draw(reference, N))


def check_green_context_device_arrays(_):
    expected, arrays = create_reference().normal(size=(3, N)), []
    rng = create_gpu_rng(np)
    with use_green_context() as (green_context, green):
        with torch.cuda.stream(green_context.Stream()):
            torch.cuda._sleep(GPU_SLEEP_CYCLES // 4)
            arrays.append(rng.normal(size=N, cuda_stream=torch.cuda.current_stream()))
        assert_bitwise_equal(torch.from_dlpack(arrays[0]), expected[0])
        enqueue_sleep(green)
        arrays.append(rng.normal(size=N))
        assert_bitwise_equal(run_in_thread(arrays[1].to_numpy), expected[1])
        arrays.append(rng.normal(size=N))
    del green_context
    assert_bitwise_equal(arrays[2], expected[2])


def check_green_context_graph(_):
    rng, side_stream = create_gpu_rng(), torch.cuda.Stream()
    out = torch.zeros(N, dtype=torch.float64, device="cuda")
    expected = create_reference().normal(size=(3, N))
    with use_green_context() as (green_context, green):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side_stream):
            rng.normal(out=out)
        enqueue_sleep(green)
        graph.replay()
        assert rng.offset == N
        assert_bitwise_equal(out, expected[0])
        assert_bitwise_equal(rng.normal(size=N), expected[1])
    del green_context
    assert_bitwise_equal(rng.normal(size=N), expected[2])
    assert rng.offset == 3 * N


@pytest.mark.parametrize(
    "check",
    [
        check_green_context_outputs,
        check_green_context_generators,
        check_green_context_device_arrays,
        check_green_context_graph,
    ],
)
def test_green_context_orders_draws(check, tmp_path):
    run_in_subprocess(check, tmp_path)


def check_non_primary_context():
    import cupy

    loc = cupy.zeros(N)
    context = int(driver.call_api("cuCtxCreate", None, 0, 0))
    side_stream = int(driver.call_api("cuStreamCreate", 1))
    for cuda_stream in (0, 0, side_stream):  # the first iteration loads the kernels
        driver_stream = driver.CudaStream(context, cuda_stream)
        address, actual = driver_stream.allocate_memory(8 * N), np.empty(N)
        driver_stream.copy_to_device(address, bytes(8 * N))
        interface = {"data": (address, False), "shape": (N,), "typestr": "<f8", "version": 3}
        out = SimpleNamespace(__cuda_array_interface__=interface)
        enqueue_sleep(driver.get_primary_context(0))
        with driver.use_context(driver.get_primary_context(0) if cuda_stream else context):
            create_reference().normal(out=out, cuda_stream=cuda_stream)
        driver_stream.copy_to_host(actual.ctypes.data, address, 8 * N)
        assert_bitwise_equal(actual, create_reference().normal(size=N))
    assert_bitwise_equal(create_gpu_rng(np).normal(loc), actual)


def test_pooled_memory_uses_the_current_context():
    run_in_subprocess(check_non_primary_context)


def draw_from_each_path(rng, loc, row_ids):
    """Use a new output, a list, an array parameter, scratch memory and row streams."""
    return (
        rng.normal(size=N),
        rng.normal([1, 2], size=(5, 2), check=False),
        rng.normal(loc, check=False),
        rng.permutation(N),
        rng.fold_in(row_ids).fold_in(1).normal(size=(4, 3)),
    )


def check_torch_allocator():
    loc, row_ids = torch.ones(3, dtype=torch.float64, device="cuda"), torch.arange(4).cuda()
    for _ in range(3):  # later captures release the objects of destroyed graphs
        rng = create_gpu_rng()
        reference = create_reference()
        plan = isorand.Plan("normal", **PLAN_OPTIONS)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = draw_from_each_path(rng, loc, row_ids)
            plan_output = torch.empty(N, dtype=torch.float64, device="cuda")
            interface = SimpleNamespace(
                __cuda_array_interface__=plan_output.__cuda_array_interface__
            )
            plan.run(interface, cuda_stream=torch.cuda.current_stream())
        for expected_plan_output in create_reference().normal(size=(3, N)):
            graph.replay()
            expected = draw_from_each_path(reference, np.ones(3), np.arange(4))
            for actual, expected_output in zip(outputs, expected, strict=True):
                assert_bitwise_equal(actual, expected_output)
            assert_bitwise_equal(plan_output, expected_plan_output)
        assert_bitwise_equal(rng.normal(loc), reference.normal(np.ones(3)))
        assert rng.offset == reference.offset
        del outputs, plan_output, actual, graph
        torch.cuda.synchronize()


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_graph_replays_with_torch_allocator(setting):
    run_in_subprocess(check_torch_allocator, PYTORCH_CUDA_ALLOC_CONF=setting)


def check_cupy_async_pool():
    import cupy

    cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
    rng, reference = create_gpu_rng(cupy), create_reference()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        loc, row_ids = cupy.ones(3), cupy.arange(4)
        outputs = draw_from_each_path(rng, loc, row_ids)
        draw_from_each_path(reference, np.ones(3), np.arange(4))
        stream.begin_capture()
        # CuPy can relaunch a graph only if the graph frees all that it allocates.
        list(map(cupy.copyto, outputs, draw_from_each_path(rng, loc, row_ids)))
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
            expected = draw_from_each_path(reference, np.ones(3), np.arange(4))
            for actual, expected_output in zip(outputs, expected, strict=True):
                assert_bitwise_equal(actual, expected_output)


def test_graph_replays_with_cupy_async_pool():
    run_in_subprocess(check_cupy_async_pool)


def check_device_without_memory_pools():
    api, get_attribute = driver.get_api(), driver.get_api().cuDeviceGetAttribute
    pools_attribute = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    api.cuDeviceGetAttribute = lambda attribute, device: (
        (0, 0) if attribute == pools_attribute else get_attribute(attribute, device)
    )
    api.cuMemAllocAsync = api.cuMemFreeAsync = lambda *_: (api.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
    sys.unraisablehook = lambda error: print(error.exc_value)
    rng, reference = create_gpu_rng(np), create_reference()
    assert_bitwise_equal(rng.normal(rng.random(N)), reference.normal(reference.random(N)))
    assert_bitwise_equal(rng.permutation(N), reference.permutation(N))
    with pytest.raises(ValueError, match="scale"):
        rng.normal(0, rng.normal(size=N))
    for _ in range(120):  # more than the device holds, unless each array is freed
        rng.bits(torch.cuda.mem_get_info()[1] // 400, cuda_stream=torch.cuda.Stream())
    for create_generator, draw in GENERATOR_FACTORIES.values():
        assert_bitwise_equal(draw(create_generator(torch), N), draw(create_generator(), N))


def test_device_without_memory_pools():
    assert run_in_subprocess(check_device_without_memory_pools) == ""


def run_in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def create_concurrent_operation(name):
    """Return a function that makes driver calls that a capture in global mode prohibits."""
    side_stream, objects = torch.cuda.Stream(), []
    if name == "drop side-stream array":
        objects.append(create_gpu_rng(np).normal(size=N, cuda_stream=side_stream))
    elif name == "drop default-stream array":
        objects.append(create_gpu_rng(np).normal(size=N))
    elif name == "drop plan":
        objects.append(isorand.Plan("normal", loc=[1.0] * N, **PLAN_OPTIONS))
    elif name == "draw checked array":
        return lambda: to_numpy(create_gpu_rng(np).normal([1.0, 2.0], cuda_stream=side_stream))
    elif name == "read captured offset":
        rng = create_gpu_rng()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            rng.normal(size=N)
        return lambda: (graph, rng.offset)
    elif name == "read mtgp32 state":
        generator = curand.Generator("mtgp32", xp=torch, device="cuda")
        generator.uniform(10**5)
        return lambda: generator.state
    return lambda: (objects.clear(), gc.collect())


def check_concurrent_capture(is_blocking):
    import cupy

    sys.unraisablehook = lambda error: print(error.exc_value)
    names = ["drop side-stream array", "drop default-stream array", "drop plan"]
    names += ["draw checked array", "read captured offset"]
    if is_blocking == "False":  # a blocking stream's capture prohibits the legacy default stream
        names.append("read mtgp32 state")
    for name in names:
        operation, out = create_concurrent_operation(name), cupy.zeros(N)
        torch.cuda.synchronize()
        with cupy.cuda.Stream(non_blocking=is_blocking == "False") as stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            create_gpu_rng(cupy).normal(out=out)
            try:
                run_in_thread(operation)
            finally:
                try:
                    graph = stream.end_capture()
                except RuntimeError as error:
                    print(f"{name}: {error}")
                    graph = None
            if graph:
                graph.launch()
                assert_bitwise_equal(out, create_reference().normal(size=N))


@pytest.mark.parametrize("is_blocking", [False, True])
def test_capture_survives_operations_on_another_thread(is_blocking):
    assert run_in_subprocess(check_concurrent_capture, is_blocking) == ""


def test_context_synchronization_waits_for_non_blocking_streams():
    driver_stream = driver.CudaStream(driver.get_primary_context(0), 0)
    side_stream = torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(side_stream):
            torch.cuda._sleep(GPU_SLEEP_CYCLES)
        driver_stream.synchronize_context()
        assert side_stream.query()


def test_device_array_from_per_thread_stream_is_readable_on_another_thread():
    arrays = []  # freeing one would synchronize the context
    for loc in range(2):  # the first iteration loads the kernels
        with torch.cuda.stream(torch.cuda.ExternalStream(driver.PER_THREAD_STREAM)):
            torch.cuda._sleep(GPU_SLEEP_CYCLES)
        arrays.append(
            array := create_gpu_rng(np).normal(loc, size=N, cuda_stream=driver.PER_THREAD_STREAM)
        )
        assert_bitwise_equal(run_in_thread(array.to_numpy), create_reference().normal(loc, size=N))


def check_row_streams_retain_cupy_stream():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        rows = create_gpu_rng(cupy).fold_in(cupy.arange(4))
    stream_reference = weakref.ref(stream)
    del stream
    assert stream_reference() is not None
    assert_bitwise_equal(rows.normal(), create_reference().fold_in(range(4)).normal())
    del rows
    gc.collect()
    assert stream_reference() is None


def test_row_streams_retain_cupy_stream():
    run_in_subprocess(check_row_streams_retain_cupy_stream)


def test_cuda_array_interface_with_host_pointer_raises():
    memory = np.zeros(N)
    out = SimpleNamespace(__cuda_array_interface__=memory.__array_interface__)
    with pytest.raises(isorand.DeviceError, match="not CUDA memory"):
        create_reference().normal(out=out)
