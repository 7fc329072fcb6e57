"""The platform package on the system that runs the tests."""

import ctypes
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.devices import Device
from helpers.dispatch_paths import expect_native_hits
from helpers.float_modes import FLOAT_MODES, detect_active_modes, use_float_modes
from helpers.sampler_cases import (
    CASES,
    CUSTOM_KERNEL_CASES,
    compute_case_digest,
    load_pinned_digests,
)
from helpers.subprocesses import run_in_subprocess, run_python

import isorand
from isorand._core import platform
from isorand._core.backends import cache_files
from isorand._core.integrations import precompilation
from isorand._core.runtime.library import get_runtime_symbols
from isorand.cli import main

MUSL_STACK_SIZE = 128 * 1024  # the smallest default of any system's threads


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_default_float_mode_is_set_and_restored(mode):
    with use_float_modes(mode), platform.default_float_mode():
        assert detect_active_modes() == set()


def test_default_cache_directory(tmp_path, monkeypatch):
    for name in ("ISORAND_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    parent = {"linux": ".cache", "darwin": "Library/Caches", "win32": "AppData/Local"}[sys.platform]
    assert cache_files.get_cache_directory() == tmp_path / parent / "isorand"
    monkeypatch.setenv("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME", str(tmp_path))
    assert cache_files.get_cache_directory() == tmp_path / "isorand"


def test_private_file_is_own_and_trusted(tmp_path):
    path, content = tmp_path / "é 名", bytes(range(256)) + b"\r\n"
    with open(platform.create_private_file(path), "wb") as file:
        file.write(content)
    with pytest.raises(FileExistsError):
        platform.create_private_file(path)
    assert platform.is_own_file(str(path), path.stat())
    with open(platform.open_trusted_file(path), "rb") as file:
        assert file.read() == content


def set_windows_acl(path, sddl):
    advapi32, descriptor = ctypes.windll.advapi32, ctypes.c_void_p()
    assert advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        sddl, 1, ctypes.byref(descriptor), None
    )
    dacl_security_information = 4
    assert advapi32.SetFileSecurityW(str(path), dacl_security_information, descriptor)


@pytest.mark.windows
@pytest.mark.parametrize(("rights", "is_trusted"), [("FR", True), ("FA", False)])
def test_file_that_everyone_can_write_is_not_trusted(tmp_path, rights, is_trusted):
    from isorand._core.platform.windows_security import _get_user_sid

    os.close(platform.create_private_file(path := tmp_path / "entry"))
    set_windows_acl(path, f"D:P(A;;FA;;;{_get_user_sid()})(A;;{rights};;;WD)")
    if is_trusted:
        os.close(platform.open_trusted_file(path))
    else:
        with pytest.raises(PermissionError, match="only this user can write"):
            platform.open_trusted_file(path)


@pytest.mark.windows
def test_command_keeps_backslashes():
    arguments = [r"C:\Program Files\gcc.exe", r"-LC:\it's#1"]
    assert platform.split_command(subprocess.list2cmdline(arguments)) == arguments


def test_binary_output_to_null_device(capfd):
    assert main(["sample", "bits", "--size", "1000", "-o", os.devnull]) == 0
    assert capfd.readouterr().out.startswith("bits(): 1_000 uint32")


def test_spawned_workers_fill_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precompilation, "FASTEST_START_METHOD", "spawn")
    assert main(["compile", "bits", "-j", "2"]) == 0
    code = "import isorand, llvmlite.binding as llvm; del llvm.parse_assembly; "
    assert int(run_python(code + "print(isorand.default_rng(0).bits(9)[0])")) == 0x6627E8D5


@pytest.mark.parametrize("type_code", "iIlLqQ")
def test_c_integer_types_take_native_path(type_code):
    """NumPy has two integer types of one size: `long` equals `int` on Windows, else `long long`."""
    counts, rng = np.array([3, 2**31 - 1], type_code), isorand.default_rng(1)
    expected = isorand.default_rng(1).binomial(counts.tolist(), 0.5, (3, 2))
    actual = [rng.binomial(counts, 0.5), rng.binomial(counts, 0.5)]
    with expect_native_hits():
        actual.append(rng.binomial(counts, 0.5))
    assert_bitwise_equal(np.array(actual), expected)


def print_digests_on_small_stack(*names):
    def print_digests():
        print(*(compute_case_digest(name, Device("cpu")) for name in names))

    threading.stack_size(MUSL_STACK_SIZE)
    thread = threading.Thread(target=print_digests)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(
            ["gamma(7.5,0.3):float64", "poisson(4):int64", "categorical, short rows"], id="some"
        ),
        pytest.param(None, id="all", marks=pytest.mark.deep),
    ],
)
def test_small_thread_stack_suffices(names, tmp_path):
    digests = load_pinned_digests()
    # The short list is also compiled on that stack.
    environment = {"ISORAND_CACHE_DIR": tmp_path} if names else {}
    names = names or [*map(str, CASES), *CUSTOM_KERNEL_CASES]
    actual = run_in_subprocess(print_digests_on_small_stack, *names, **environment)
    assert actual.split() == [digests[name] for name in names]


@pytest.mark.linux
def test_generated_code_is_not_writable():
    address = get_runtime_symbols()["execute_plan"]
    mappings = re.findall(r"^(\w+)-(\w+) (...)", Path("/proc/self/maps").read_text(), re.M)
    assert [x for start, stop, x in mappings if int(start, 16) <= address < int(stop, 16)] == [
        "r-x"
    ]
