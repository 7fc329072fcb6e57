"""isorand_device.cuh: what nvcc and NVRTC make of it, and its values on a GPU."""

import re
import shutil
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest
from helpers import device_code_cases as cases
from helpers.arrays import assert_bitwise_equal, get_numpy_dtype
from helpers.ptx import PTXAS, assemble_ptx

import isorand
from isorand._core.distributions.base import ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand.cli import main

NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=Path(PTXAS).parent)
pytestmark = pytest.mark.skipif(not NVCC, reason="needs nvcc")
PROGRAMS = Path(__file__).with_name("programs")
SAMPLE_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "int64": "long",
    "uint64": "unsigned long long",
    "int32": "int",
    "uint32": "unsigned",
    "int16": "short",
    "uint16": "unsigned short",
    "int8": "signed char",
    "uint8": "unsigned char",
    "bool": "bool",
}
# The 16-bit types are defined here, since their real headers take seconds to compile.
PREAMBLE = """
#include "isorand_device.cuh"
struct __half { unsigned short bits; };
struct __nv_bfloat16 { unsigned short bits; };
using u64 = unsigned long long;
template <int width, typename T>
__device__ isorand::Samples<T, width> broadcast_lanes(T x) {
    isorand::Samples<T, width> lanes;
    for (T &lane : lanes.values) lane = x;
    return lanes;
}
"""
FILL_KERNEL = """
extern "C" __global__ void fill_{dtype}_{width}_{has_lanes:d}(
    {type} *out, u64 offset, unsigned k0, unsigned k1, unsigned c3{declarations}
) {{
    unsigned index = (blockIdx.x * blockDim.x + threadIdx.x) * {width};
    auto result = isorand::{function}<{type}>({{k0, k1, c3}}, offset + index{arguments});
    {store};
}}
"""
THREAD_COUNT = 128


def export_header(directory, names, dtypes=(), engine="philox"):
    dtype_options = ["--dtype", *dtypes] if dtypes else []
    options = ["--target", "device", "--engine", engine, *dtype_options]
    assert main(["export", str(directory), *names, *options]) == 0
    return directory


def run_nvcc(directory, *arguments):
    command = [NVCC, "-Werror", "all-warnings", f"-I{directory}", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def compile_to_ptx(directory, source, *options):
    (directory / "kernel.cu").write_text(source, encoding="utf-8")
    process = run_nvcc(directory, "-ptx", "kernel.cu", *options)
    assert process.returncode == 0, process.stderr
    return (directory / "kernel.ptx").read_text(encoding="utf-8")


def list_forms(name):
    """Return each width, and whether the last parameter has a value for each lane."""
    widths = cases.list_widths(name)
    lane_widths = widths[1:] if DISTRIBUTIONS[name].parameters else []
    return [*((x, False) for x in widths), *((x, True) for x in lane_widths)]


def format_fill_kernels(name, dtypes):
    kernels, declarations, arguments = [PREAMBLE], "", ""
    for index, kind in enumerate(DISTRIBUTIONS[name].parameters.values()):
        declarations += f", {'Count' if kind is ParameterKind.INTEGER else 'double'} x{index}"
        arguments += f", x{index}"
    for dtype in dtypes:
        integer_type = (
            "u64" if (name, dtype) == ("integers_with_endpoint", "uint64") else "long long"
        )
        for width, has_lanes in list_forms(name):
            kernel = FILL_KERNEL.format(
                dtype=dtype,
                width=width,
                has_lanes=has_lanes,
                type=SAMPLE_TYPES[dtype],
                function=name if width == 1 else f"{name}{width}",
                declarations=declarations.replace("Count", integer_type),
                arguments=re.sub(r"\w+$", rf"broadcast_lanes<{width}>(\g<0>)", arguments)
                if has_lanes
                else arguments,
                store="out[index] = result"
                if width == 1
                else "for (auto x : result) out[index++] = x",
            )
            kernels.append(kernel)
    return "".join(kernels)


def load_module(directory, source, *options):
    import cupy

    path = directory / f"{uuid.uuid4()}.ptx"  # CuPy caches a module by its path
    path.write_text(compile_to_ptx(directory, source, *options), encoding="utf-8")
    return cupy.RawModule(path=str(path))


def compare_with_python(directory, name, dtypes, engine="philox"):
    import cupy

    export_header(directory, [name], dtypes, engine)
    module = load_module(directory, format_fill_kernels(name, dtypes), "--use_fast_math")
    words = tuple(map(np.uint32, cases.create_rng(engine).state["stream"]))
    for dtype in dtypes:
        numpy_dtype = get_numpy_dtype(dtype)
        for parameters, offset, size in cases.generate_draws(name, dtype):
            if name == "integers_with_endpoint":  # the kernel's parameter type must hold each value
                limits = np.iinfo("uint64" if dtype == "uint64" else "int64")
                parameters = [min(max(x, limits.min), limits.max) for x in parameters]
            expected = cases.compute_expected(name, dtype, parameters, offset, size, engine)
            for width, has_lanes in list_forms(name):
                out = cupy.empty(size, f"u{numpy_dtype.itemsize}")
                arguments = (
                    out,
                    np.uint64(offset),
                    *words,
                    *cases.convert_parameters(name, parameters),
                )
                kernel = module.get_function(f"fill_{dtype}_{width}_{has_lanes:d}")
                kernel((size // width // THREAD_COUNT,), (THREAD_COUNT,), arguments)
                assert_bitwise_equal(out.get().view(numpy_dtype), expected)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with a header of a few functions."""
    names, dtypes = ["gamma", "normal", "poisson", "integers"], ["float32", "int32"]
    return export_header(tmp_path_factory.mktemp("header"), names, dtypes)


@pytest.mark.parametrize(
    ("name", "dtypes", "engine"),
    [
        ("normal", ["float64", "bfloat16"], "philox"),
        ("binomial", ["int64"], "philox"),
        ("bernoulli", ["bool"], "ars"),
    ],
)
def test_fast_math_compiles_to_exact_instructions(tmp_path, name, dtypes, engine):
    export_header(tmp_path, [name], dtypes, engine)
    ptx = compile_to_ptx(tmp_path, format_fill_kernels(name, dtypes), "--use_fast_math")
    assert not cases.find_inexact_instructions(ptx)
    assert "cvt.rn.ftz" not in ptx
    report = assemble_ptx(ptx, tmp_path, "-v")
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", report)) == {"0"}


@pytest.mark.parametrize(
    "loop_body",
    [
        "for (float x : isorand::gamma4<float>(threadIdx.x, 4ull * i, shape, 1)) total += x;",
        "if (total < 1000) total += prepared.sample(threadIdx.x, i);",
    ],
    ids=["function", "object"],
)
@pytest.mark.parametrize("index_type", ["unsigned", "u64"])
def test_loop_holds_only_the_fast_path(directory, loop_body, index_type):
    source = f"""
    __global__ void add_samples(float *out, double shape, unsigned count) {{
        isorand::gamma_distribution<float> prepared(shape, 2);
        float total = 0;
        for ({index_type} i = threadIdx.x; i < count; i += blockDim.x) {loop_body}
        out[threadIdx.x] = total;
    }}"""
    ptx = compile_to_ptx(directory, PREAMBLE + source, "-std=c++17")
    instructions = cases.list_instructions_in_loops(ptx)
    assert {"mul.wide.u32", "ld.global.nc.v4.b32", "call.uni"} <= instructions
    assert "sqrt.rn.f32" in ptx and not {"sqrt.rn.f32", "div.rn.f32"} & instructions
    assert "poisson" not in ptx and "ziggurat" not in ptx


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("gamma<double>(1, 0, 2, 1)", "not exported for this sample type"),
        ("integers<int>(1, 0, 0, 2.5)", "must be an integer"),
        ("poisson4<int>(1, 0, broadcast_lanes<2>(1.5))[0]", "one value for each sample"),
    ],
)
def test_misuse_is_a_compile_error(directory, call, message):
    source = f"{PREAMBLE}__global__ void store(double *out) {{ *out = isorand::{call}; }}"
    (directory / "misuse.cu").write_text(source, encoding="utf-8")
    process = run_nvcc(directory, "-ptx", "misuse.cu")
    assert process.returncode and message in process.stderr


def test_loop_with_changing_rates_keeps_no_setup_registers(directory, tmp_path):
    """Each call's set-up skips a regime. If its outputs stay undefined, the kernel needs 100."""
    source = """
    __global__ void add_counts(int *out, const double *rates, unsigned count) {
        int total = 0;
    #pragma unroll 4
        for (unsigned i = threadIdx.x; i < count; i += 32)
            total += isorand::poisson<int>(blockIdx.x, i, rates[i]);
        out[threadIdx.x] = total;
    }"""
    report = assemble_ptx(compile_to_ptx(directory, PREAMBLE + source), tmp_path, "-v")
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 80


def test_global_names_do_not_clash_with_assembly(directory, tmp_path):
    source = """
    __constant__ float S1, L2, END;
    extern "C" __global__ void fill(int *out) { *out = isorand::poisson<int>(7, 0, S1 + L2 + END); }
    extern "C" __global__ void p1() {}"""
    assemble_ptx(compile_to_ptx(directory, PREAMBLE + source), tmp_path)


def test_manual_example_compiles(tmp_path):
    export_header(tmp_path, ["standard_normal", "poisson"], ["float32", "int32"])
    (source,) = cases.list_manual_blocks("CUDA C++", "cpp")
    assemble_ptx(compile_to_ptx(tmp_path, source), tmp_path, architecture="sm_120")


def test_translation_units_link(directory):
    units = [PROGRAMS / "first_unit.cu", PROGRAMS / "second_unit.cu"]
    for unit in units:
        process = run_nvcc(directory, "-cubin", "-rdc=true", "-std=c++11", unit)
        assert process.returncode == 0, process.stderr
    process = run_nvcc(directory, "-dlink", "-cubin", *(f"{x.stem}.cubin" for x in units))
    assert process.returncode == 0, process.stderr


def test_launch_bounds_with_relocatable_code(directory):
    """The kernel has 32 registers, and the exact path alone would take more."""
    source = """
    __global__ void __launch_bounds__(1024, 2) fill(int *out, double rate) {
        out[threadIdx.x] = isorand::poisson<int>(7, threadIdx.x, rate);
    }"""
    (directory / "bounded.cu").write_text(PREAMBLE + source, encoding="utf-8")
    process = run_nvcc(directory, "-cubin", "-rdc=true", "-arch=sm_90", "bounded.cu")
    assert process.returncode == 0, process.stderr


def test_nvrtc_compiles_to_exact_instructions(directory):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    try:
        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError:
        pytest.skip("needs NVRTC")
    source = format_fill_kernels("gamma", ["float32"]).encode()
    options = [f"-I{directory}".encode(), b"--use_fast_math", b"-arch=compute_90", b"--no-cache"]
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status and not log.strip(b"\0"), log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    assert not cases.find_inexact_instructions(ptx.decode())


@pytest.mark.gpu
@pytest.mark.parametrize("options", [["-rdc=true"], ["-G"], ["-O3", "--use_fast_math"]], ids=str)
def test_program_of_two_units(directory, options):
    units = [PROGRAMS / "first_unit.cu", PROGRAMS / "second_unit.cu"]
    library_option = f"-L{Path(NVCC).parents[1] / 'lib'}"  # nvcc 13.0's wheel searches only lib64
    process = run_nvcc(directory, "-arch=native", library_option, *options, *units, "-o", "program")
    assert process.returncode == 0, process.stderr
    output = subprocess.run([directory / "program"], capture_output=True, text=True, check=True)
    actual = np.array([float.fromhex(x) for x in output.stdout.split()], "float32")
    assert_bitwise_equal(actual, isorand.default_rng(7).gamma(2.5, size=64, dtype="float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_values_under_fast_math(tmp_path, name):
    compare_with_python(tmp_path, name, cases.list_pinned_dtypes(name))


@pytest.mark.gpu
@pytest.mark.deep
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_values_of_every_dtype(tmp_path, name):
    compare_with_python(tmp_path, name, [x.name for x in DISTRIBUTIONS[name].dtypes])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [("gamma", "float64"), ("bernoulli", "bool")])
def test_values_of_ars(tmp_path, name, dtype):
    compare_with_python(tmp_path, name, [dtype], "ars")


@pytest.mark.gpu
def test_child_streams_and_parameters_for_each_thread(directory):
    import cupy

    source = """
    extern "C" __global__ void fill(float *samples, int *counts, const float *values) {
        int i = threadIdx.x;
        samples[i] = isorand::normal<float>(isorand::fold_in(7, i - 100), 9, 0, values[i]);
        isorand::Stream child = isorand::spawn(isorand::fold_in(7, 3), i);
        counts[i] = isorand::poisson4<int>(child, 4, values[i])[2];
    }"""
    kernel = load_module(directory, PREAMBLE + source, "--use_fast_math").get_function("fill")
    values = np.geomspace(1e-42, 1e9, 256, dtype="float32")
    samples, counts = cupy.empty(256, "float32"), cupy.empty(256, "int32")
    kernel((1,), (256,), (samples, counts, cupy.asarray(values)))
    rng, scales = isorand.default_rng(7), values[:, None]
    children = rng.fold_in(np.arange(256) - 100)
    expected = children.normal(0, scales, size=(256, 10), dtype="float32")[:, 9]
    assert_bitwise_equal(samples, expected.copy())
    children = rng.fold_in(3).spawn(256)
    assert counts.get().tolist() == [
        x.poisson(v, 7)[6] for x, v in zip(children, values, strict=True)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [8, 9])
def test_parameters_for_each_lane(directory, offset):
    import cupy

    source = """
    extern "C" __global__ void fill(int *counts, const float *shapes, u64 offset) {
        int start = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
        auto lanes = *reinterpret_cast<const isorand::Samples<float, 4> *>(shapes + start);
        auto rates = isorand::gamma4<float>(5, offset + start, lanes, 3);
        for (int count : isorand::poisson4<int>(6, offset + start, rates)) counts[start++] = count;
    }"""
    kernel = load_module(directory, PREAMBLE + source).get_function("fill")
    shapes = np.exp(np.random.default_rng(0).uniform(-3, 4, 2**15)).astype("float32")
    counts = cupy.empty(shapes.size, "int32")
    arguments = counts, cupy.asarray(shapes), np.uint64(offset)
    kernel((shapes.size // 4 // THREAD_COUNT,), (THREAD_COUNT,), arguments)
    rate_rng, count_rng = isorand.default_rng(5), isorand.default_rng(6)
    rate_rng.offset = count_rng.offset = offset
    rates = rate_rng.gamma(shapes, 3, dtype="float32")
    assert_bitwise_equal(counts, count_rng.poisson(rates, dtype="int32"))


@pytest.mark.gpu
def test_manual_example_in_a_raw_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_header(tmp_path / "include", ["standard_normal", "poisson"], ["float32", "int32"])
    (source,), (code,) = (cases.list_manual_blocks("CUDA C++", x) for x in ("cpp", "py"))
    Path("simulate.cu").write_text(source, encoding="utf-8")
    exec(code, {})
