"""`isorand compile`, and draws from the cache that it fills."""

import fcntl
import os
import pty
import stat
import struct
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import numpy as np
import pytest
from helpers.dispatch_paths import expect_native_hits
from helpers.subprocesses import run_in_subprocess

import isorand
from isorand._core.backends import cache_files
from isorand._core.backends.cpu import native
from isorand._core.backends.cpu.host import X86_LEVELS, get_host_cpu, select_portable_cpus
from isorand._core.backends.cuda import ptx
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import FLOAT32
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations import precompilation
from isorand._core.kernels.argument_block import ElementwiseKernelSpec
from isorand.cli import main
from isorand.cli._compile import _select_dtypes

NOBODY_UID = 65534
ARGUMENTS = ["Uniform,shuffle", "--dtype", "f32", "--cuda", "sm_90", "--engine", "all", "-j", "2"]


def run_on_terminal(arguments, cache_directory):
    """Run the command with a restrictive umask, and return what it writes to its terminal."""
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "isorand", "compile", *arguments]
    environment = os.environ | {"ISORAND_CACHE_DIR": str(cache_directory)}
    with open(reader, "rb", buffering=0) as terminal, open(writer, "wb") as file:
        process = subprocess.run(command, stdout=file, stderr=file, env=environment, umask=0o077)
        os.set_blocking(reader, False)
        output = b"".join(iter(lambda: terminal.read(4096), None)).decode()
    assert process.returncode == 0, output
    return output


@pytest.fixture(scope="module")
def filled_cache():
    with tempfile.TemporaryDirectory() as parent:  # other users cannot enter pytest's directories
        os.chmod(parent, 0o755)
        directory = Path(parent, "cache")
        yield directory, run_on_terminal(ARGUMENTS, directory)


def check_draws_compile_nothing():
    native.optimize_module = native.parse_module = ptx.optimize_module = None
    rng, array, items = isorand.default_rng(0), np.arange(9), list(range(9))
    ars_rng, out = isorand.default_rng(0, engine="ars"), np.empty((3, 3), "float32").T
    spec = ElementwiseKernelSpec.create_contiguous_spec(DISTRIBUTIONS["uniform"], FLOAT32)
    assert b".target sm_80" in ptx.compile_ptx(spec, 80)
    if os.geteuid() == 0:
        os.setuid(NOBODY_UID)  # the interpreter's own files may be unreadable from here on

    def draw_samples():
        rng.uniform(1, 2, 9, dtype="float32"), rng.shuffle(array), rng.shuffle(items)
        ars_rng.uniform(1, 2, 9, dtype="float32")

    draw_samples(), draw_samples()
    with expect_native_hits():
        draw_samples()
    rng.fold_in(1).uniform(array[:3], 9, out=out)  # an unoptimized draw in another layout
    print(isorand.default_rng(0).uniform(size=2**19, dtype="float32")[-1])


def test_read_only_cache_serves_another_user(filled_cache):
    directory, output = filled_cache
    assert "modules/s" in output and f"modules are cached in {directory}" in output
    assert "warning" not in output
    files = sorted(directory.iterdir())
    directory.chmod(stat.S_IMODE(directory.stat().st_mode) & 0o555)
    actual = run_in_subprocess(
        check_draws_compile_nothing, ISORAND_CACHE_DIR=directory, ISORAND_TIER="auto"
    )
    directory.chmod(stat.S_IMODE(directory.stat().st_mode) | 0o200)
    assert actual == str(isorand.default_rng(0).uniform(size=2**19, dtype="float32")[-1])
    assert sorted(directory.iterdir()) == files
    assert not any(path.stat().st_mode & 0o022 for path in (directory, *files))


def test_too_low_size_limit_is_an_error(filled_cache, tmp_path):
    for path in filled_cache[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    environment = os.environ | {"ISORAND_CACHE_DIR": str(tmp_path), "ISORAND_CACHE_SIZE": "40k"}
    command = [sys.executable, "-m", "isorand", "compile", *ARGUMENTS]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.endswith("raise ISORAND_CACHE_SIZE\n") and process.stderr.count("\n") == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root publishes its files")
def test_publishing_keeps_mode_of_directory_with_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    tmp_path.chmod(0o700)
    (tmp_path / "notes").touch(0o600)
    cache_files.write_entry(bytes(32), b"code")
    assert cache_files.publish_entries() == tmp_path
    modes = [stat.S_IMODE(x.stat().st_mode) for x in (tmp_path, *sorted(tmp_path.iterdir()))]
    assert modes == [0o700, 0o644, 0o600]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", precompilation.METHOD_NAMES)
def test_jobs_for_each_target(name, engine):
    levels = list(X86_LEVELS) if get_host_cpu().is_x86 else []
    cpus = select_portable_cpus(levels, ENGINES[engine].uses_aes)
    dtypes_by_method = {name: precompilation.get_supported_dtypes(name)[:2]}
    selection = precompilation.Selection(dtypes_by_method, engine, cpus, [50, 80], True, False)
    runtime_jobs, jobs = (
        precompilation.remove_duplicate_jobs(precompilation.generate_jobs(x))
        for x in (selection._replace(dtypes_by_method={}), selection)
    )
    for target in (*cpus, 50, 80):
        assert sum(x.target == target for x in jobs) > sum(x.target == target for x in runtime_jobs)


@pytest.mark.parametrize("name", ["categorical", "draw_tokens"])
def test_jobs_cover_small_and_large_token_batches(name):
    dtypes_by_method = {name: precompilation.get_supported_dtypes(name)[:1]}
    selection = precompilation.Selection(
        dtypes_by_method, "philox", [get_host_cpu()], [80], False, False
    )
    specs = [x.emit_module for x in precompilation.generate_jobs(selection) if x.target == 80]
    arguments = [dict(zip(x.options[1], x.options[2:], strict=True)) for x in specs]
    assert len({x["has_few_blocks"] for x in arguments if "has_few_blocks" in x}) == 2


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ([], "{'normal': [float64, float32], 'poisson': [int64]}"),
        (["f32"], "{'normal': [float32], 'poisson': [float32, int64]}"),
        (["Int32,bfloat16"], "{'normal': [bfloat16], 'poisson': [int32, bfloat16]}"),
    ],
)
def test_dtype_selection(dtypes, expected):
    assert str(_select_dtypes(["normal", "poisson"], dtypes)) == expected


def test_arrays_option_selects_each_combination():
    dtypes_by_method = {"normal": [FLOAT32]}
    cpus = [get_host_cpu()]
    selection = precompilation.Selection(dtypes_by_method, "philox", cpus, [80], False, True)
    specs = [job.emit_module for job in precompilation.generate_jobs(selection) if job.target == 80]
    assert {spec.distribution for spec in specs} == {DISTRIBUTIONS["normal"]}
    assert {tuple(x and x.dtype for x in spec.parameters) for spec in specs} == {
        (loc, scale) for loc in (None, FLOAT32) for scale in (None, FLOAT32)
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nromal", "did you mean 'normal'"),
        ("normal --dtype int8", "supports the dtype int8"),
        ("--dtype float99", "dtype must be one of"),
        ("--cpu avx3", "--cpu must be one of"),
        ("--engine mt", "--engine must be one of"),
        ("--cuda hopper", "such as sm_90"),
        ("--cuda 3.5", "from 5.0"),
        ("--no-cpu-kernels", "needs --cuda"),
        ("-j 0", "--jobs must be"),
    ],
)
def test_invalid_arguments(capsys, arguments, message):
    assert main(["compile", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_unwritable_cache_is_an_error(capsys, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["compile"]) == 1
    assert "cannot write the cache directory" in capsys.readouterr().err
