"""The exported C library, called from C programs and through ctypes."""

import ctypes
import os
import re
import struct
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.sampler_cases import CASES, OFFSET, SEED, SIZE, compute_digest, load_pinned_digests
from helpers.subprocesses import run_python
from llvmlite import binding

import isorand
from isorand._core.backends.cpu.host import get_host_cpu
from isorand._core.distributions.base import ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import resolve_dtype
from isorand._core.integrations.c_export import entries
from isorand._core.integrations.c_export.abi import Export, get_dtype_suffix
from isorand._core.integrations.device_code import header
from isorand.cli import main

PROGRAM_DIRECTORY = Path(__file__).parent / "programs"
MOCK_ADDRESS, MOCK_CUDA_STREAM = 0x7000, 0x9000
_OPTION_SUFFIXES = {"method": "_inv", "endpoint": "_with_endpoint"}


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    export_directory = tmp_path_factory.mktemp("export") / "new; $directory"
    names = ["Uniform", "gamma", "integers"]
    assert main(["export", str(export_directory), *names, "--dtype", "f32", "int16"]) == 0
    return export_directory


def check_c_program(export_directory, program_name, compiler=("cc", "-std=c99"), **environment):
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{export_directory}", f"-L{export_directory}"]
    libraries = ["-lisorand", "-lm", "-ldl", "-pthread"]
    program = export_directory.parent / program_name
    subprocess.run(
        [*compiler, *flags, PROGRAM_DIRECTORY / f"{program_name}.c", "-o", program, *libraries],
        check=True,
    )
    library_path = f".:{os.environ.get('LD_LIBRARY_PATH', '')}"
    environment = os.environ | environment | {"LD_LIBRARY_PATH": library_path}
    process = subprocess.run(program, cwd=export_directory, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr
    expected = isorand.default_rng(42).gamma(2.5, 0.1, 4 * 1100001, dtype="float32")
    assert_bitwise_equal(np.frombuffer(process.stdout, "float32"), expected)


def compile_mock_driver(name, directory):
    source, library = PROGRAM_DIRECTORY / f"{name}.c", directory / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)


def check_pinned_values(export_directory, device):
    """Check the digest of each exported case, and return the names of their distributions."""
    library, checked_names = ctypes.CDLL(str(export_directory / "libisorand.so")), set()
    for case in CASES:
        name = case.method + "".join(_OPTION_SUFFIXES[option] for option, _ in case.options)
        suffix = get_dtype_suffix(resolve_dtype(case.dtype))
        entry_point = getattr(library, f"isorand_{device.name}_{name}_{suffix}_run", None)
        if entry_point is None or (case.method == "integers" and max(case.parameters) >= 2**63):
            continue
        kinds = DISTRIBUTIONS[name].parameters.values()
        parameter_types = [
            ctypes.c_int64 if kind is ParameterKind.INTEGER else ctypes.c_double for kind in kinds
        ]
        entry_point.argtypes = [ctypes.c_int64, *parameter_types, *[ctypes.c_uint64] * 6]
        out = device.xp.zeros(SIZE, f"u{resolve_dtype(case.dtype).itemsize}")
        address = out.ctypes.data if device.name == "cpu" else out.data.ptr
        assert entry_point(SIZE, *case.parameters, SEED, OFFSET, address, 0, 0, 0) == 0
        assert compute_digest(out) == load_pinned_digests(device.engine)[str(case)], case
        if device.name == "cpu":  # short calls have their own kernel
            singles = np.zeros_like(out[:10_000])
            for index in range(0, singles.size, 2):
                arguments = SEED, OFFSET + index, singles[index:].ctypes.data, 0, 0, 0
                assert entry_point(2, *case.parameters, *arguments) == 0
            assert_bitwise_equal(singles, out[: singles.size])
        checked_names.add(name)
    return checked_names


@pytest.mark.parametrize("compiler", [("cc", "-std=c99", "-pedantic"), ("c++", "-xc++")])
def test_c_program_on_cpu(export_directory, compiler):
    check_c_program(export_directory, "on_cpu", compiler, CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_c_program_on_gpu(export_directory):
    check_c_program(export_directory, "on_gpu")


def test_driver_failure_returns_internal_error_status(export_directory, tmp_path):
    compile_mock_driver("failing_driver", tmp_path)
    code = """
import ctypes as c, sys
entry = c.CDLL(sys.argv[1]).isorand_cuda_uniform_f32_run
print(entry(c.c_int64(1), c.c_double(0), c.c_double(1), *map(c.c_uint64, (0, 0, 16, 0, 0, 0))))
"""
    assert run_python(code, export_directory / "libisorand.so", LD_LIBRARY_PATH=tmp_path) == "5"


# Prints the driver calls of two identical calls, each with its status.
RECORDING_CODE = f"""
import ast, ctypes, sys
name, count, parameters, driver_variables = ast.literal_eval(sys.argv[2])
driver, library = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(sys.argv[1])
for variable, value in driver_variables.items():
    ctypes.c_uint64.in_dll(driver, variable).value = value
scalars = [ctypes.c_int64(x) if type(x) is int else ctypes.c_double(x) for x in parameters]
words = map(ctypes.c_uint64, {(SEED, OFFSET, MOCK_ADDRESS, 0, 0, MOCK_CUDA_STREAM)})
arguments = ctypes.c_int64(count), *scalars, *words
for _ in range(2):
    print("status", getattr(library, f"isorand_cuda_{{name}}_run")(*arguments), flush=True)
"""


@pytest.fixture(scope="module")
def record_driver_calls(export_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("driver")
    compile_mock_driver("recording_driver", directory)

    def run_entry_point(name, count, parameters, **driver_variables):
        """Return the printed arguments of each call, by function name."""
        call_text = repr((name, count, parameters, driver_variables))
        library_path = export_directory / "libisorand.so"
        output = run_python(RECORDING_CODE, library_path, call_text, LD_LIBRARY_PATH=directory)
        calls = defaultdict(list)
        for function_name, *arguments in map(str.split, output.splitlines()):
            calls[function_name].append([int(x) if x.isdigit() else x for x in arguments])
        return calls

    return run_entry_point


@pytest.mark.parametrize(
    ("name", "count", "parameters", "expected_words"),
    [
        ("gamma_f32", 1, (2.5, 0.1), struct.unpack("2Q", struct.pack("2d", 2.5, 0.1))),
        ("integers_i16", 2**33 + 1, (-5, 9), (2**64 - 5, 2**64 - 1, 9, 0)),
    ],
)
def test_cuda_entry_point_launches_expected_argument_block(
    record_driver_calls, name, count, parameters, expected_words
):
    calls = record_driver_calls(name, count, parameters, word_count=7 + len(expected_words))
    assert calls["status"] == [[0], [0]]
    assert len(calls["cuInit"]) == len(calls["cuLibraryLoadData"]) == 1
    launch, second_launch = calls["cuLaunchKernel"]
    assert launch == second_launch
    block_count, *configuration = launch[:8]
    assert configuration == [1, 1, 256, 1, 1, 0, MOCK_CUDA_STREAM]
    items_per_block = launch[12]
    assert launch[8:] == [SEED, 0, OFFSET, count, items_per_block, 0, MOCK_ADDRESS, *expected_words]
    assert (block_count - 1) * items_per_block < count <= block_count * items_per_block


@pytest.mark.parametrize(
    ("scale", "driver_variables", "expected_status", "expected_launch_count"),
    [
        (-1.0, {}, 2, 0),
        (1.0, {"pointer_result": 1}, 2, 0),
        (1.0, {"is_capturing": 1}, 3, 0),
        (1.0, {"load_result": 222}, 3, 0),  # CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        (1.0, {"launch_result": 2}, 5, 2),  # CUDA_ERROR_OUT_OF_MEMORY
    ],
)
def test_cuda_entry_point_failure_status(
    record_driver_calls, scale, driver_variables, expected_status, expected_launch_count
):
    calls = record_driver_calls("gamma_f32", 9, (2.5, scale), **driver_variables)
    assert calls["status"] == [[expected_status]] * 2
    assert len(calls["cuLaunchKernel"]) == expected_launch_count
    assert len(calls["cuCtxPushCurrent"]) == len(calls["cuCtxPopCurrent"])


def test_exported_values_match_pinned_digests(export_directory, device):
    assert check_pinned_values(export_directory, device) == {"uniform", "gamma", "integers"}


def test_ars_library_matches_pinned_digests(tmp_path, ars_device):
    options = ["--dtype", "f32", "--target", ars_device.name, "--engine", "ars"]
    assert main(["export", str(tmp_path), "standard_normal", *options]) == 0
    assert '#define ISORAND_ENGINE "ars"' in (tmp_path / "isorand.h").read_text()
    assert check_pinned_values(tmp_path, ars_device) == {"standard_normal"}
    stream = np.array([SEED, 0], "uint64")
    address, library = stream.ctypes.data, ctypes.CDLL(str(tmp_path / "libisorand.so"))
    assert library.isorand_stream_fold_in(*map(ctypes.c_uint64, (address, 7, address))) == 0
    expected = isorand.default_rng(SEED, engine="ars").fold_in(7).state["stream"]
    assert stream.view("uint32")[:3].tolist() == expected


def test_device_target_needs_no_compiler(tmp_path):
    options = ["--dtype", "u32", "--target", "device", "--cc", "no-such-compiler"]
    assert main(["export", str(tmp_path), "bits", *options]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["isorand_device.cuh"]


def test_array_entry_points_can_be_omitted(tmp_path):
    options = ["--dtype", "f32", "--target", "cpu", "--no-arrays"]
    assert main(["export", str(tmp_path), "uniform", *options]) == 0
    for name in ("libisorand.so", "isorand.h", "isorand.rs"):
        content = (tmp_path / name).read_bytes()
        assert (b"cpu_uniform_f32" in content, b"uniform_arrays" in content) == (True, False)


def test_device_header_does_not_depend_on_process_count(monkeypatch):
    header_entries = [("bernoulli", dtype) for dtype in DISTRIBUTIONS["bernoulli"].dtypes[:2]]
    header_entries.append(("standard_normal", resolve_dtype("float32")))  # which has a table
    expected = header.format_device_header(header_entries, "philox", "1")
    monkeypatch.setattr(header, "_MIN_SAMPLERS_PER_PROCESS", 1)
    assert header.format_device_header(header_entries, "philox", "1") == expected


@pytest.mark.deep
def test_full_library_matches_pinned_digests(tmp_path, device):
    assert main(["export", str(tmp_path), "--target", device.name]) == 0
    assert check_pinned_values(tmp_path, device) == set(DISTRIBUTIONS)


def test_entry_points_are_emitted_for_all_distributions():
    for name, distribution in DISTRIBUTIONS.items():
        export = Export(name, distribution.dtypes[0].name)
        module = entries.emit_entry_module(export, ["cpu"], [get_host_cpu()])
        assert f"isorand_cpu_{name}_" in str(binding.parse_assembly(str(module)))


def test_library_exports_declared_symbols_and_depends_only_on_libc(export_directory):
    def inspect_library(*command):
        return subprocess.check_output([*command, export_directory / "libisorand.so"], text=True)

    declared = set(re.findall(r"\b(isorand_\w+)\(", (export_directory / "isorand.h").read_text()))
    assert set(inspect_library("nm", "-Dj", "--defined-only").split()) == declared
    assert len(declared) == 4 + 3 * 2 * 2 * 3  # for each method, form and target
    dependencies = set(re.findall(r"NEEDED.*\[(\w+)", inspect_library("readelf", "-d")))
    assert "libc" in dependencies <= {"libc", "libm", "libdl", "libpthread", "ld"}


@pytest.mark.skipif(not get_host_cpu().is_x86, reason="ISA levels are specific to x86")
def test_cpu_dispatch_selects_supported_isa_level(tmp_path):
    has_avx512 = "avx512vl" in Path("/proc/cpuinfo").read_text()
    for levels, expected_status in [
        (["avx512"], 0 if has_avx512 else 3),
        (["avx512", "baseline"], 0),
    ]:
        export_directory, out = tmp_path / str(len(levels)), np.zeros(999, "uint32")
        main(
            [
                "export",
                str(export_directory),
                "bits",
                "--dtype",
                "u32",
                "--target",
                "cpu",
                "--cpu",
                *levels,
            ]
        )
        entry_point = ctypes.CDLL(str(export_directory / "libisorand.so")).isorand_cpu_bits_u32_run
        assert (
            entry_point(*map(ctypes.c_uint64, (999, 1, 0, out.ctypes.data, 0, 0, 0)))
            == expected_status
        )
        assert_bitwise_equal(out, isorand.default_rng(1).bits(999) * (expected_status == 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("norml", "did you mean 'normal'"),
        ("normal --dtype i8", "normal supports only the dtypes float64"),
        ("normal --dtype real", "dtype must be one of"),
        ("permutation --target device", "has only elementwise methods; got permutation"),
        ("bits --cc no-such-compiler", "needs a C compiler"),
        ("bits --dtype u32 --target cpu --cc false", "could not link"),
    ],
)
def test_export_error_names_cause_and_preserves_files(capsys, tmp_path, arguments, message):
    for name in ("isorand.h", "isorand.rs"):
        (tmp_path / name).write_text("original")
    assert main(["export", str(tmp_path), *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"] * 2
