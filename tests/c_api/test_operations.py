"""Array parameters, child streams and compound operations of the C library, and its wrappers."""

import os
import re
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.c_library import CLibrary
from helpers.devices import Device
from helpers.symbolic import build_compound_plan

import isorand
from isorand._core.arrays.view import CPU
from isorand._core.operations.plan_builder import ANY_GPU

PROGRAM_DIRECTORY = Path(__file__).parent / "programs"
INVALID, WORKSPACE_TOO_SMALL, INVALID_ELEMENT = 2, 4, 6
NEUTRAL_SETTINGS = {"temperature": 1.0, "top_k": 0.0, "top_p": 1.0, "min_p": 0.0}
OFFSET = 2**40 + 3
requires_rust = pytest.mark.skipif(not shutil.which("rustc"), reason="rustc is not installed")
requires_pkg_config = pytest.mark.skipif(
    not shutil.which("pkg-config"), reason="pkg-config is not installed"
)


@pytest.fixture(scope="module")
def get_library(tmp_path_factory):
    @cache
    def export_library(target):
        names = "gamma", "permutation", "multinomial", "categorical_logits"
        directory = tmp_path_factory.mktemp("export") / "with space"
        return CLibrary(directory, Device(target), *names, "--dtype", "f32", "i64")

    return export_library


@pytest.fixture
def library(get_library, device):
    return get_library(device.name)


def create_rng(offset=OFFSET):
    rng = isorand.default_rng(5)
    rng.offset = offset
    return rng


def check_draw(library, name, lengths, parameters, expected):
    status, actual = library.draw_samples(
        name, lengths, parameters, expected.shape, expected.dtype, offset=OFFSET
    )
    assert status == 0
    assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 20_011])
@pytest.mark.parametrize("strides", [(1, 1), (1, 0), (0, 0), (3, -2)])
def test_array_parameters(library, count, strides):
    values = np.random.default_rng(0).uniform(0.1, 4, 6 * count + 2).astype("float32")
    device_values, start = library.device.create_array(values), 3 * count
    shape, scale = (
        values[start + i + stride * np.arange(count)] for i, stride in enumerate(strides)
    )
    parameters = device_values[start:], strides[0], device_values[start + 1 :], strides[1]
    expected = create_rng().gamma(shape, scale, dtype="float32")
    check_draw(library, "gamma_arrays_f32", [count], parameters, expected)


@pytest.mark.parametrize("count", [1, 999])
def test_invalid_array_element(library, count):
    shape = np.full(count, 2, "float32")
    expected = create_rng(0).gamma(shape, shape, dtype="float32")
    shape[-1], expected[-1] = -1, np.nan
    parameters = [library.device.create_array(shape), 1] * 2
    status, actual = library.draw_samples("gamma_arrays_f32", [count], parameters, count, "float32")
    assert status == (INVALID_ELEMENT if library.device.name == "cpu" else 0)
    np.testing.assert_array_equal(actual, expected)


def test_invalid_parameter_pointers(library):
    memory = library.device.xp.ones(40, "float32")

    def run_gamma(shape, stride):
        arguments = 10, shape, stride, memory, 0, 5, 0, memory[20:], 0, 0, 0
        return library.call_function("gamma_arrays_f32_run", *arguments)

    misaligned = memory.view("uint8")[1:]
    overlapping = (memory[20:], 1), (memory[11:], 1), (memory[38:], -1), (memory[2:], 2)
    for shape, stride in (0, 1), (misaligned, 1), (memory, -(2**62)), *overlapping:
        assert run_gamma(shape, stride) == INVALID
    assert (to_numpy(memory) == 1).all()
    assert run_gamma(memory[10:], 1) == run_gamma(memory[39:], -1) == 0


@pytest.mark.gpu
def test_host_parameter_is_rejected_on_gpu(get_library):
    library, parameters = get_library("cuda"), [np.ones(9, "float32"), 1] * 2
    assert library.draw_samples("gamma_arrays_f32", [9], parameters, 9, "float32")[0] == INVALID


@pytest.mark.parametrize("count", [0, 1, 2, 9, 1000, 70_001])
def test_permutation(library, count):
    check_draw(library, "permutation_i64", [count], [], create_rng().permutation(count))


@pytest.mark.parametrize(
    "lengths",
    [(0, 2, 3), (2, 0, 3), (1, 1, 1), (3, 1, 2), (1, 3, 5), (700, 2, 49), (2, 2, 8193)],
    ids=str,
)
def test_multinomial(library, lengths):
    count, row_count, category_count = lengths
    pvals = np.random.default_rng(0).dirichlet(np.ones(category_count), row_count)
    expected = create_rng().multinomial(10**6, pvals, (count, row_count))
    parameters = 10**6, library.device.create_array(pvals)
    check_draw(library, "multinomial_i64", lengths, parameters, expected)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.7}, {"top_k": 3.0, "top_p": 0.9, "min_p": 0.01}], ids=str
)
@pytest.mark.parametrize(
    "lengths", [(0, 2, 3), (1, 1, 1), (3, 2, 7), (1, 3, 5003), (9001, 1, 70), (5000, 2, 9)], ids=str
)
def test_categorical(library, lengths, settings):
    logits = np.random.default_rng(0).normal(size=lengths[1:]).astype("float32")
    expected = create_rng().categorical(logits=logits, size=lengths[:2], **settings)
    parameters = library.device.create_array(logits), *(NEUTRAL_SETTINGS | settings).values()
    check_draw(library, "categorical_logits_f32", lengths, parameters, expected)


def test_categorical_with_dense_rows(library):
    logits = np.random.default_rng(0).normal(size=(3, 33_001)).astype("float32")
    expected = create_rng().categorical(logits=logits, size=(1, 3), top_p=0.9)
    parameters = library.device.create_array(logits), *(NEUTRAL_SETTINGS | {"top_p": 0.9}).values()
    check_draw(library, "categorical_logits_f32", (1, *logits.shape), parameters, expected)


def test_invalid_rows_and_settings(library):
    def run_categorical(logits, **settings):
        parameters = library.device.create_array(logits, "float32")
        arguments = parameters, *(NEUTRAL_SETTINGS | settings).values()
        return library.draw_samples("categorical_logits_f32", (1, 2, 2), arguments, 2, "int64")

    assert run_categorical([[0, 1], [0, 1]], top_k=1.5)[0] == INVALID
    assert run_categorical([[0, 1], [0, 1]], temperature=-1.0)[0] == INVALID
    status, indices = run_categorical([[-np.inf, 1], [0, np.nan]])
    assert status == INVALID_ELEMENT if library.device.name == "cpu" else [*indices] == [1, -1]
    pvals = library.device.create_array([0.5, 0.5])
    assert library.draw_samples("multinomial_i64", (1, 1, 2), (-1, pvals), 2, "int64")[0] == INVALID


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("permutation_i64", [-1]),
        ("permutation_i64", [2**59]),
        ("multinomial_i64", [1, 1, 0]),
        ("multinomial_i64", [1, 1, 2**31]),
        ("multinomial_i64", [2**59, 2**59, 2**30]),
        ("categorical_logits_f32", [2**32, 2**32, 1]),
    ],
)
def test_invalid_lengths(library, name, lengths):
    assert library.get_workspace_size(name, *lengths) is None


@pytest.mark.parametrize("name", ["permutation", "multinomial"])
def test_workspace_size_matches_python_plan(library, name):
    device = CPU if library.device.name == "cpu" else ANY_GPU
    for lengths in (3, 1, 1), (10**6 + 1, 7, 1025), (2**31 + 1, 3, 3), (2**25, 2, 2**31 - 1):
        actual = library.get_workspace_size(
            f"{name}_i64", *lengths[: 1 + 2 * (name != "permutation")]
        )
        assert actual == build_compound_plan(name, device, *lengths).workspace_size


@pytest.mark.gpu
@pytest.mark.deep
def test_permutation_with_two_sorts(get_library):
    expected = create_rng().permutation(3 * 10**7)
    check_draw(get_library("cuda"), "permutation_i64", [expected.size], [], expected)


def test_workspace_and_offset_checks(library):
    size = library.get_workspace_size("permutation_i64", 100)
    memory = library.device.xp.zeros(800 + size + 16, "uint8")

    def run_permutation(workspace, byte_count, offset=0):
        arguments = 100, 5, offset, memory, workspace, byte_count, 0
        return library.call_function("permutation_i64_run", *arguments)

    assert run_permutation(memory[800:], size - 1) == run_permutation(0, 0) == WORKSPACE_TOO_SMALL
    assert run_permutation(memory[808:], size) == run_permutation(memory[784:], size) == INVALID
    assert run_permutation(memory[800:], size, 2**64 - 100) == INVALID
    assert not to_numpy(memory).any()
    assert run_permutation(memory[800:], size, 2**64 - 101) == 0


def run_program(directory, build_command, source, tmp_path):
    """Build `source` with the flags from pkg-config, and return the program's output."""
    environment = os.environ | {"PKG_CONFIG_PATH": directory, "LD_LIBRARY_PATH": directory}
    program = tmp_path / "program"
    if build_command[0] == "rustc":
        shutil.copy(directory / "isorand.rs", tmp_path)
        source, flags = shutil.copy(source, tmp_path / "main.rs"), ["-L", directory]
    else:
        query = ["pkg-config", "--cflags", "--libs", f"isorand = {isorand.__version__}"]
        flags = shlex.split(subprocess.check_output(query, env=environment, text=True))
    subprocess.run([*build_command, source, "-o", program, *flags], check=True)
    return subprocess.check_output([program], env=environment)


C_WARNINGS = "-pedantic", "-Wall", "-Wextra", "-Werror"
BUILD_COMMANDS = {
    "c": pytest.param(("cc", "-xc", "-std=c99", *C_WARNINGS), "c", marks=requires_pkg_config),
    "c++": pytest.param(("c++", "-xc++", *C_WARNINGS), "c", marks=requires_pkg_config),
    "rust": pytest.param(("rustc", "--edition=2021", "-Dwarnings"), "rust", marks=requires_rust),
}
for_each_language = pytest.mark.parametrize(
    ("build_command", "language"), BUILD_COMMANDS.values(), ids=BUILD_COMMANDS
)


@for_each_language
def test_program_matches_python(get_library, tmp_path, build_command, language):
    source = PROGRAM_DIRECTORY / {"c": "operations.c", "rust": "operations.rs"}[language]
    output = run_program(get_library("cpu").directory, build_command, source, tmp_path)
    rng = isorand.default_rng(42).fold_in(-7).spawn(2)[1]
    logits = np.float32([[0, 1, 2], [2, 1, 0]])
    expected = [
        rng.gamma(2.5, 0.1, 5, dtype="float32"),
        rng.gamma(np.float32([0.5, 1, 8]), 2, dtype="float32"),
        rng.permutation(100),
        rng.categorical(logits=logits, temperature=0.5, top_k=2, size=(20, 2)),
        rng.multinomial(1000, [0.25, 0.25, 0.5], 4),
    ]
    assert output == b"".join(x.tobytes() for x in expected)


@for_each_language
def test_documented_examples_run(get_library, project_root, tmp_path, build_command, language):
    page = (project_root / "docs/c.md").read_text()
    blocks = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
    programs = [block for block in blocks if " main(" in block]
    assert programs
    for program in programs:
        (source := tmp_path / "example").write_text(program)
        run_program(get_library("cpu").directory, build_command, source, tmp_path)


@pytest.mark.deep
@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_categorical_weights(tmp_path, device, dtype):
    library = CLibrary(tmp_path, device, "categorical", "--dtype", dtype)
    weights = np.random.default_rng(0).random((3, 2000)).astype(dtype)
    for temperature in (1.0, 0.5):
        expected = create_rng().categorical(weights, temperature=temperature, size=(50, 3))
        parameters = device.create_array(weights), temperature, 0.0, 1.0, 0.0
        check_draw(library, f"categorical_f{dtype[-2:]}", (50, 3, 2000), parameters, expected)
