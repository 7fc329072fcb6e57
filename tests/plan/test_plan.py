"""`Plan`: construction, validation, offsets, workspaces and CUDA streams."""

import inspect
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import staged_method
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import GPU_SLEEP_CYCLES
from helpers.sampler_cases import ONE_CASE_PER_METHOD
from helpers.subprocesses import run_python

import isorand
from isorand import BufferTooSmallError, InvalidProblemError, Plan, UnsupportedError
from isorand._core.arrays.adapter import array_readers
from isorand._core.operations.registry import OPERATIONS, get_method_signatures


def create_normal_plan(device="cpu", **overrides):
    settings = {"size": (3, 5), "dtype": "float32", "seed": 7, "device": device} | overrides
    return Plan("normal", **settings)


def compute_expected_runs(run_count):
    return isorand.default_rng(7).normal(size=(run_count, 3, 5), dtype="float32")


@pytest.mark.parametrize("case", ONE_CASE_PER_METHOD, ids=str)
def test_runs_match_generator_draws(device, case):
    parameter_names = list(get_method_signatures(isorand.Generator)[case.method].parameters)[1:]
    parameters = dict(zip(parameter_names, case.parameters, strict=False)) | dict(case.options)
    plan = Plan(case.method, size=3001, dtype=case.dtype, seed=3, device=device.name, **parameters)
    out, rng = device.create_array(np.zeros(3001), case.dtype), isorand.default_rng(3)
    for _ in range(3):
        assert_bitwise_equal(plan.run(out), case.draw_samples(rng, size=3001))
    assert (plan.offset, plan.workspace_size, plan.info.distribution) == (9003, 0, case.method)


def test_all_methods_have_test_case_and_description():
    elementwise_names = {name for name, x in OPERATIONS.items() if x.is_elementwise}
    assert {case.method for case in ONE_CASE_PER_METHOD} == elementwise_names
    assert all(x.algorithm for name, x in OPERATIONS.items() if name not in elementwise_names)
    methods = inspect.getmembers(isorand.Generator, inspect.isfunction)
    assert {*OPERATIONS, "draw_samples"} == {
        name
        for name, method in methods
        if {"out", "dtype"} <= inspect.signature(method).parameters.keys()
    }


@pytest.mark.parametrize("size", [2**16 + 3, 2**21 + 3])
def test_large_runs_match_generator_draws(device, size):
    plan, rng = create_normal_plan(device.name, size=size), isorand.default_rng(7)
    out = device.create_array(np.zeros(size), "float32")
    for _ in range(2):
        assert_bitwise_equal(plan.run(out), rng.normal(size=size, dtype="float32"))


@pytest.mark.parametrize("library", ["own", "torch", "old torch"])
def test_offsets_and_layouts(device, library, monkeypatch):
    def create_zeros(*shape):
        if library == "own":
            return device.xp.zeros(shape, "float32")
        return torch.zeros(shape, device=device.name)

    if library == "old torch":
        isorand.default_rng(0, xp=torch).random()  # loads the adapter, which registers its reader
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
        monkeypatch.delitem(array_readers, torch.Tensor, raising=False)
    plan, expected_runs = create_normal_plan(device.name), compute_expected_runs(5)
    outputs = [
        create_zeros(3, 5),
        create_zeros(3, 5),
        create_zeros(5, 3).T,
        create_zeros(3, 10)[:, ::2],
        create_zeros(4, 5)[1:],
    ]
    for out, expected in zip(outputs, expected_runs, strict=True):
        assert plan.run(out) is out
        assert_bitwise_equal(out, expected)
    for offset, expected in [
        (30, expected_runs[2]),
        (0, expected_runs[0]),
        (np.int8(15), expected_runs[1]),
    ]:
        assert_bitwise_equal(plan.run(outputs[0], offset=offset), expected)
    assert plan.offset == 75
    plan.offset = 45
    assert_bitwise_equal(plan.run(outputs[0]), expected_runs[3])
    for out, error, message in [
        (create_zeros(3, 4), BufferTooSmallError, r"shape \(3, 4\), but the plan has \(3, 5\)"),
        (create_zeros(3, 5, 1), InvalidProblemError, "shape"),
        (create_zeros(5, 3), InvalidProblemError, "shape"),
        (create_zeros(3, 5) > 0, InvalidProblemError, "dtype bool, but the plan has float32"),
        ([0.0] * 15, InvalidProblemError, "must be an array"),
    ]:
        with pytest.raises(error, match=message):
            plan.run(out)
    assert plan.offset == 60


def test_cached_run_validates_arguments():
    plan, read_only = create_normal_plan(), np.zeros((3, 5), "float32")
    plan.run(read_only), plan.run(tensor := torch.zeros(3, 5))
    read_only.flags.writeable = False
    for out, options, message in [
        (read_only, {}, "read-only"),
        (torch.zeros(3, 5, dtype=torch.int32), {}, "dtype"),
        (torch.zeros(3, 5, device="meta"), {}, "meta"),
        (torch.zeros(3, 5).to_sparse(), {}, "dense"),
        (torch._neg_view(torch.zeros(3, 5)), {}, "dense"),
        (torch.zeros(3, 5, requires_grad=True) * 2, {}, "autograd"),
        (tensor, {"offset": -1}, "at least 0"),
        (tensor, {"offset": 2**64}, "at most"),
        (tensor, {"offset": 0.5}, "must be an integer"),
        (tensor, {"cuda_stream": 0}, "for the cpu"),
        (tensor, {"workspace": bytes(8)}, "workspace must be an array"),
    ]:
        with pytest.raises(InvalidProblemError, match=message):
            plan.run(out, **options)
    version = tensor._version
    assert_bitwise_equal(plan.run(tensor), compute_expected_runs(3)[2])
    assert tensor._version > version


def test_run_past_end_of_stream_raises(device):
    plan, out = create_normal_plan(device.name), device.create_array(np.zeros((3, 5)), "float32")
    plan.run(out)
    plan.offset = 2**64 - 16
    assert_bitwise_equal(to_numpy(plan.run(out)).copy(), plan.run(out, offset=2**64 - 16))
    for options in ({}, {"offset": 2**64 - 15}):
        with pytest.raises(OverflowError):
            plan.run(out, **options)
    assert plan.offset == 2**64 - 1


@pytest.mark.parametrize(
    ("name", "overrides", "error", "message"),
    [
        ("norml", {}, UnsupportedError, "did you mean 'normal'"),
        ("spawn", {}, UnsupportedError, "no distribution"),
        ("normal", {"dtype": "int32"}, UnsupportedError, "one of float64"),
        ("normal", {"dtype": "complex64"}, UnsupportedError, "complex64"),
        ("normal", {"size": (3, -1)}, InvalidProblemError, "size must be at least 0"),
        ("normal", {"size": "3"}, InvalidProblemError, "size"),
        ("normal", {"scale": -1}, InvalidProblemError, "scale must be at least 0"),
        ("normal", {"scale": -1, "size": 0}, InvalidProblemError, "scale must be at least 0"),
        ("normal", {"scale": [1, -2, 1, 1]}, InvalidProblemError, r"-2.0 at index \(1,\)"),
        ("normal", {"scale": [1, 2]}, InvalidProblemError, "broadcast"),
        ("normal", {"scale": "1"}, InvalidProblemError, "real"),
        ("normal", {"sigma": 1}, InvalidProblemError, "no parameter 'sigma'; it takes loc"),
        ("normal", {"out": None}, InvalidProblemError, "give it to run"),
        ("normal", {"check": None}, InvalidProblemError, "check must be True or False"),
        ("normal", {"seed": -1}, InvalidProblemError, "seed"),
        ("normal", {"device": "tpu"}, InvalidProblemError, "device"),
        ("gamma", {}, InvalidProblemError, "needs the parameter 'shape'"),
    ],
)
def test_constructor_error_names_cause(device, name, overrides, error, message):
    settings = {"size": 4, "dtype": "float32", "seed": 0, "device": device.name} | overrides
    with pytest.raises(error, match=message) as exception_info:
        Plan(name, **settings)
    assert type(exception_info.value) is error


def test_missing_gpu_raises_device_error():
    code = """
import isorand
try:
    isorand.Plan("random", size=1, dtype=float, seed=0, device="cuda")
except isorand.DeviceError as error:
    print(error)
"""
    assert "NVIDIA" in run_python(code, CUDA_VISIBLE_DEVICES="")


def test_empty_and_very_large_sizes(device):
    plan = create_normal_plan(device.name, size=(0, 3))
    out = device.create_array(np.zeros((0, 3)), "float32")
    assert plan.run(out) is plan.run(out)
    assert plan.offset == 0
    assert create_normal_plan(device.name, size=(1e6, 1e9)).shape == (10**6, 10**9)


def test_sharded_plan_copies_lists_and_rereads_arrays(device):
    loc, scale = [1, 2, 3, 4, 5], device.create_array([[1], [2], [3]], "float32")
    plan = create_normal_plan(device.name, loc=loc, scale=scale, size=(9, 5), shard=np.s_[3:6])
    out = device.create_array(np.zeros((3, 5)), "float32")
    rng = isorand.default_rng(7, dtype="float32")
    loc.clear()
    for _ in range(2):
        scale *= 2
        assert_bitwise_equal(
            plan.run(out), rng.normal(range(1, 6), to_numpy(scale), (9, 5), shard=np.s_[3:6])
        )
    scale *= -1
    with pytest.raises(InvalidProblemError, match="scale must be at least 0"):
        plan.run(out)
    assert plan.offset == 90


def test_run_does_not_compile_or_allocate(tmp_path):
    code = """
import isorand, numpy as np, os, sys
plans = [isorand.Plan("Standard-Exponential", size=9, dtype="f4", seed=0)]
plans += [isorand.Plan("exponential", size=9, dtype="f4", seed=0, scale=np.ones(9))]
cache_files = set(os.listdir(sys.argv[1]))
[plan.run(np.empty(9, "f4")) for plan in 2 * plans]
print(cache_files == set(os.listdir(sys.argv[1])))
"""
    assert run_python(code, tmp_path, ISORAND_CACHE_DIR=tmp_path) == "True"
    plan, out = create_normal_plan(size=10**6, loc=np.zeros(10**6)), np.empty(10**6, "float32")
    tracemalloc.start()
    plan.run(out)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**5


def test_concurrent_runs_use_disjoint_positions():
    plan = Plan("bits", size=5000, dtype="uint64", seed=1)
    # Contiguous rows and strided rows use different launch plans.
    outputs = [np.zeros((100, 5000 * step), "uint64")[:, ::step] for step in (1, 1, 2, 2)]
    threads = [threading.Thread(target=lambda o=o: [plan.run(row) for row in o]) for o in outputs]
    for method_name in ("start", "join"):
        for thread in threads:
            getattr(thread, method_name)()
    expected = isorand.default_rng(1).bits(plan.offset, "uint64")
    assert_bitwise_equal(np.sort(np.ravel(outputs)), np.sort(expected))


def test_run_rereads_zero_dimensional_parameter(device):
    scale = device.create_array(1.0)
    plan, out = create_normal_plan(device.name, scale=scale), device.xp.empty((3, 5), "float32")
    for value in (1, 0, 0, 2, 0):
        scale[...] = value
        assert_bitwise_equal(
            plan.run(out, offset=0), device.create_rng(7).normal(0, value, (3, 5), dtype="float32")
        )


def test_integer_list_parameter_is_exact():
    plan = Plan("multinomial", n=[2**53 + 1, 1.0], pvals=[0.5, 0.5], size=2, dtype="int64", seed=0)
    out, workspace = np.empty((2, 2), "int64"), np.empty(plan.workspace_size, "uint8")
    assert plan.run(out, workspace=workspace).sum(1).tolist() == [2**53 + 1, 1]


def test_info_describes_kernel(device):
    info = create_normal_plan(device.name, dtype="float16").info
    assert (info.dtype, info.precision, info.target[:3]) == ("float16", "float32", device.name[:3])
    assert info.architecture.startswith("sm_") == (device.name == "cuda")
    assert "inverse CDF" in info.method and "bit for bit" in info.determinism
    assert Plan("choice", a=5, size=0, dtype="int64", seed=0).info.precision == "integer"
    assert create_normal_plan(dtype="float64").info.method == "ziggurat"
    assert Plan("poisson", size=0, dtype="float32", seed=0).info.precision == "float64"
    assert Plan("bits", size=0, dtype="uint32", seed=0).info.precision == "integer"


def test_temporary_memory_comes_from_workspace(device):
    out = device.create_array(np.zeros(9), "int64")
    memory = device.create_array(np.zeros(40), "int64")
    with staged_method.install_method():
        plan = Plan("staged", size=9, dtype="int64", seed=100, device=device.name)
        assert plan.workspace_size == 80
        for workspace, error, message in [
            (None, BufferTooSmallError, "80 bytes; got none"),
            (memory[:9], BufferTooSmallError, "80 bytes; got 72"),
            (memory[::2], InvalidProblemError, "contiguous"),
            (memory[1:], InvalidProblemError, "aligned"),
        ]:
            with pytest.raises(error, match=message):
                plan.run(out, workspace=workspace)
        with pytest.raises(InvalidProblemError, match="overlaps"):
            plan.run(memory[4:13], workspace=memory)
        plan.run(out, workspace=memory), plan.run(out, workspace=memory[:10])
    assert to_numpy(out).tolist() == list(range(109, 118))
    assert to_numpy(memory).tolist() == [*range(9, 18), *[0] * 31]


@pytest.mark.gpu
def test_arrays_on_other_device_are_rejected():
    cpu_tensor, cuda_tensor = torch.zeros(3, 5), torch.zeros(3, 5, device="cuda")
    for plan, matching, mismatched in [
        (create_normal_plan(), cpu_tensor, cuda_tensor),
        (create_normal_plan("cuda"), cuda_tensor, cpu_tensor),
    ]:
        plan.run(matching)
        with pytest.raises(InvalidProblemError, match="out is on"):
            plan.run(mismatched)
        with pytest.raises(InvalidProblemError, match="workspace is on"):
            plan.run(matching, workspace=mismatched)


@pytest.mark.gpu
@pytest.mark.parametrize("is_explicit_stream", [True, False])
def test_run_uses_selected_cuda_stream_without_waiting(is_explicit_stream):
    plan, out = create_normal_plan("cuda"), torch.zeros(3, 5, device="cuda")
    plan.run(out.zero_()), torch.cuda._sleep(1), torch.cuda.synchronize()
    with torch.cuda.stream(cuda_stream := torch.cuda.Stream()):
        torch.cuda._sleep(GPU_SLEEP_CYCLES)
        out.zero_()
        if not is_explicit_stream:
            plan.run(out)
    if is_explicit_stream:
        plan.run(out, cuda_stream=cuda_stream)
    assert not cuda_stream.query()
    cuda_stream.synchronize()
    assert_bitwise_equal(out, compute_expected_runs(2)[1])
