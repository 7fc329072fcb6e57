"""`isorand.numba_cuda`: what numba-cuda compiles it to, and its values on a GPU."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import device_code_cases as cases
from helpers.arrays import assert_bitwise_equal
from helpers.ptx import assemble_ptx
from helpers.subprocesses import run_python

import isorand
from isorand._core.distributions.registry import DISTRIBUTIONS

pytest.importorskip("numba_cuda")
cuda = pytest.importorskip("numba.cuda")
samplers = pytest.importorskip("isorand.numba_cuda")

pytestmark = pytest.mark.filterwarnings("ignore:Grid size")


@cache
def create_fill_kernel(name, width):
    function = getattr(samplers, name if width == 1 else f"{name}{width}")

    def fill_samples(out, stream, offset, parameters):
        index = cuda.grid(1)
        out[index] = function(*(stream, offset + index) + parameters + (out.dtype,))  # noqa: RUF005

    def fill_groups(out, stream, offset, parameters):
        index = cuda.grid(1) * width
        for sample in function(*(stream, offset + index) + parameters + (out.dtype,)):  # noqa: RUF005
            out[index] = sample
            index += 1

    return cuda.jit(fastmath=True)(fill_samples if width == 1 else fill_groups)


def fill_from_children(samples, counts, stream, values):
    i = cuda.grid(1)
    samples[i] = samplers.normal(samplers.fold_in(stream, i - 100), 9, scale=values[i])
    child = samplers.spawn(samplers.fold_in(7, -3), i)
    counts[i] = samplers.poisson4(child, 4, values[i], dtype=np.int32)[2]


@pytest.fixture
def current_device(monkeypatch):
    """numba-cuda compiles an overload for the current device, so this supplies one."""
    device = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)


@pytest.fixture
def compile_to_ptx(current_device):
    options = {"cc": (9, 0), "fastmath": True}
    return lambda kernel, signature: cuda.compile_ptx(kernel, signature, **options)[0]


def compare_with_python(name, dtype, engine="philox"):
    stream = samplers.get_stream(cases.create_rng(engine))
    for parameters, offset, size in cases.generate_draws(name, dtype):
        expected = cases.compute_expected(name, dtype, parameters, offset, size, engine)
        arguments = stream, np.int64(offset), tuple(cases.convert_parameters(name, parameters))
        for width in cases.list_widths(name):
            out = cuda.to_device(np.zeros(size, dtype))
            create_fill_kernel(name, width)[size // width // 128, 128](out, *arguments)
            assert_bitwise_equal(out.copy_to_host(), expected)


def test_fastmath_compiles_to_exact_instructions(compile_to_ptx, tmp_path):
    signature = "void(float64[::1], int32[::1], UniTuple(uint64, 2), float32[::1])"
    ptx = compile_to_ptx(fill_from_children, signature)
    assert not cases.find_inexact_instructions(ptx)
    assert "cvt.ftz" not in ptx
    assemble_ptx(ptx, tmp_path, "--compile-only")


def test_debug_build_assembles(current_device, tmp_path):
    def store_sample(out):
        out[0] = samplers.standard_normal(7, 0)

    options = {"cc": (9, 0), "debug": True, "opt": False, "output": "ptx"}
    modules, _ = cuda.compile_all(store_sample, "void(float64[::1])", **options)
    assert any("ziggurat" in ptx for ptx in modules)
    for ptx in modules:
        assemble_ptx(ptx, tmp_path, "--compile-only", "--device-debug")


def test_first_use_in_a_kernel():
    """Nothing reads the attribute `random` before Numba types the kernel, in a new process."""
    code = """
import isorand.numba_cuda, numba.cuda.dispatcher, types
device = types.SimpleNamespace(compute_capability=(9, 0))
numba.cuda.dispatcher.get_current_device = lambda: device
def store_sample(out):
    out[0] = isorand.numba_cuda.random(7, 0)
numba.cuda.compile_ptx(store_sample, "void(float64[::1])", cc=(9, 0))
"""
    run_python(code)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: samplers.gamma(1, 0, x, dtype=np.int32), "dtype of gamma must be one of"),
        (lambda x: samplers.gamma(1, 0, x, dtype="float32"), "dtype must be a type such as"),
        (lambda x: samplers.gamma(x, 0, 2), "stream must be an integer or come from get_stream"),
        (lambda x: samplers.gamma(1, x, 2), "position must be an integer; got float64"),
        (lambda x: samplers.binomial(1, 0, x, 0.5), "n must be an integer; got float64"),
        (lambda x: samplers.fold_in(1, x), "number must be an integer; got float64"),
    ],
)
def test_misuse_is_a_typing_error(compile_to_ptx, function, message):
    with pytest.raises(Exception, match=message):
        compile_to_ptx(function, "(float64,)")


def test_host_call_raises():
    with pytest.raises(isorand.UnsupportedError, match="normal can be called only in"):
        samplers.normal(0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "engine"),
    [
        ("bits", "uint64", "philox"),
        ("bernoulli", "bool", "philox"),
        ("uniform", "float16", "philox"),
        ("normal", "float32", "ars"),
        ("gamma", "float64", "philox"),
        ("binomial", "int64", "philox"),
        ("integers", "int16", "philox"),
    ],
)
def test_values_under_fastmath(name, dtype, engine):
    compare_with_python(name, dtype, engine)


@pytest.mark.gpu
@pytest.mark.deep
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_values_of_every_distribution(name):
    for dtype in cases.list_pinned_dtypes(name)[:2]:
        compare_with_python(name, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["philox", "ars"])
def test_child_streams_and_parameters_for_each_thread(engine):
    rng, values = cases.create_rng(engine), np.geomspace(1e-42, 1e9, 256, dtype="float32")
    samples, counts = cuda.to_device(np.zeros(256)), cuda.to_device(np.zeros(256, "int32"))
    kernel = cuda.jit(fastmath=True)(fill_from_children)
    kernel[1, 256](samples, counts, samplers.get_stream(rng), cuda.to_device(values))
    expected = rng.fold_in(np.arange(256) - 100).normal(0, values[:, None], size=(256, 10))[:, 9]
    assert_bitwise_equal(samples.copy_to_host(), expected.copy())
    pairs = zip(isorand.default_rng(7).fold_in(-3).spawn(256), values, strict=True)
    assert counts.copy_to_host().tolist() == [child.poisson(lam, 7)[6] for child, lam in pairs]


@pytest.mark.gpu
def test_manual_example():
    (code,) = cases.list_manual_blocks("numba-cuda", "py")
    exec(code, {})
