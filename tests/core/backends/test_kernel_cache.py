"""The on-disk kernel cache: reuse, corruption, permissions and invalidation."""

import os
import shutil
import stat
from dataclasses import replace

import pytest
from helpers.subprocesses import run_python

from isorand._core.backends import kernel_cache
from isorand._core.backends.fingerprint import compute_fingerprint
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.gamma import GAMMA
from isorand._core.distributions.normal import NORMAL

DRAW_CODE = "import isorand; print(isorand.default_rng(0).bits(100)[0])"
DISABLE_COMPILER_CODE = "import llvmlite.binding as llvm; del llvm.parse_assembly; "
USER_UID, OTHER_UID = 1000, 1001
FIRST_WORD = str(0x6627E8D5)


def load_code(module_text, compiled_code, target="target"):
    return kernel_cache.load_or_compile(lambda: module_text, target, lambda _: compiled_code)


def test_second_process_does_not_compile(tmp_path):
    assert run_python(DRAW_CODE, ISORAND_CACHE_DIR=tmp_path / "new") == FIRST_WORD
    assert (
        run_python(DISABLE_COMPILER_CODE + DRAW_CODE, ISORAND_CACHE_DIR=tmp_path / "new")
        == FIRST_WORD
    )


@pytest.mark.posix
def test_new_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path / "new"))
    load_code("a", b"A")
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda b: b[:-20] + bytes([b[-20] ^ 1]) + b[-19:],
        lambda b: b[: len(b) // 2],
        lambda b: b"",
    ],
    ids=["flipped bit", "truncated", "empty"],
)
def test_corrupt_file_is_rebuilt(tmp_path, corrupt):
    run_python(DRAW_CODE, ISORAND_CACHE_DIR=tmp_path)
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, content in original_files.items():
        path.write_bytes(corrupt(content))
    assert run_python(DRAW_CODE, ISORAND_CACHE_DIR=tmp_path) == FIRST_WORD
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files


def test_draw_succeeds_with_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(DRAW_CODE, ISORAND_CACHE_DIR=tmp_path / "file" / "cache") == FIRST_WORD


def test_file_with_mismatched_key_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    load_code("a", b"A"), load_code("b", b"B")
    first, second = tmp_path.iterdir()
    first.write_bytes(second.read_bytes())
    assert [load_code(name, name.upper().encode()) for name in "ab"] == [b"A", b"B"]


@pytest.mark.parametrize(
    ("file_uid", "file_mode", "directory_uid", "directory_mode", "is_loaded"),
    [
        (USER_UID, 0o600, USER_UID, 0o700, True),
        (USER_UID, 0o600, OTHER_UID, 0o777, True),
        (OTHER_UID, 0o644, USER_UID, 0o700, False),
        (OTHER_UID, 0o444, 0, 0o555, False),
        (0, 0o644, 0, 0o755, True),
        (0, 0o644, USER_UID, 0o755, True),
        (0, 0o664, 0, 0o755, False),
        (0, 0o646, 0, 0o755, False),
        (0, 0o644, 0, 0o775, False),
        (0, 0o644, 0, 0o1777, False),
        (0, 0o644, OTHER_UID, 0o755, False),
    ],
)
@pytest.mark.posix
def test_trusted_owners_and_modes(
    tmp_path, monkeypatch, file_uid, file_mode, directory_uid, directory_mode, is_loaded
):
    def get_status(descriptor, fstat=os.fstat):
        mode, inode, device, link_count, _, *other_fields = fstat(descriptor)
        is_directory = stat.S_ISDIR(mode)
        mode = stat.S_IFMT(mode) | (directory_mode if is_directory else file_mode)
        uid = directory_uid if is_directory else file_uid
        return os.stat_result((mode, inode, device, link_count, uid, *other_fields))

    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    load_code("a", b"stored")
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: USER_UID)
        patch.setattr(os, "fstat", get_status)
        assert load_code("a", b"rebuilt") == (b"stored" if is_loaded else b"rebuilt")


def make_writable_by_others(path):
    path.chmod(0o666)


def replace_with_symlink(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "modify_file", [make_writable_by_others, replace_with_symlink, replace_with_fifo]
)
@pytest.mark.posix
def test_cache_loads_only_private_regular_files(tmp_path, monkeypatch, modify_file):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    load_code("a", b"untrusted")
    modify_file(*tmp_path.iterdir())
    assert load_code("a", b"rebuilt") == b"rebuilt"
    assert load_code("a", b"again") == b"rebuilt"


@pytest.mark.posix
def test_concurrent_processes_share_cold_cache(tmp_path):
    code = f"""
import isorand, os
read_fd, write_fd = os.pipe()
for _ in range(8):
    if not os.fork():
        os.close(write_fd), os.read(read_fd, 1)
        os._exit(int(isorand.default_rng(0).bits(100)[0] != {FIRST_WORD}))
os.close(write_fd)
print(sum(os.wait()[1] for _ in range(8)))
"""
    assert run_python(code, ISORAND_CACHE_DIR=tmp_path) == "0"
    assert not any(path.suffix for path in tmp_path.iterdir())
    assert run_python(DISABLE_COMPILER_CODE + DRAW_CODE, ISORAND_CACHE_DIR=tmp_path) == FIRST_WORD


def test_source_change_at_any_depth_invalidates_index(tmp_path, project_root):
    shutil.copytree(project_root / "src", tmp_path, copy_function=shutil.copy, dirs_exist_ok=True)
    nested_file = tmp_path / "isorand/a/b/c/nested.py"
    nested_file.parent.mkdir(parents=True)
    nested_file.touch()
    environment = {"ISORAND_CACHE_DIR": tmp_path / "cache", "PYTHONPATH": tmp_path}
    # The file changes after the import, as it does in an upgrade under a running process.
    upgrade = f"import isorand; print(file=open({str(nested_file)!r}, 'a'), flush=True); "
    run_python(upgrade + DRAW_CODE, **environment)
    old_count = len(list((tmp_path / "cache").iterdir()))
    # Each kernel is traced again and gets a new index file, but its IR is not recompiled.
    run_python(DISABLE_COMPILER_CODE + DRAW_CODE, **environment)
    assert len(list((tmp_path / "cache").iterdir())) == old_count * 3 // 2


@pytest.mark.parametrize("fingerprint", [None, "fingerprint"])
def test_targets_get_separate_entries(tmp_path, monkeypatch, fingerprint):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "compute_fingerprint", lambda _: fingerprint)
    for target in ("avx2", "avx512"):
        assert load_code("module", target.encode(), target) == target.encode()
    assert load_code("module", b"recompiled", "avx2") == b"avx2"


def test_samplers_with_equal_names_get_separate_kernels(device):
    def create_distribution(increment):
        return Distribution("shift", lambda _, x: x + increment, {"x": ParameterKind.REAL})

    assert [
        device.run_distribution(create_distribution(increment), 1.0) for increment in (1, 2)
    ] == [2, 3]


def test_fingerprint_covers_fields_and_closures():
    assert compute_fingerprint(GAMMA) == compute_fingerprint(replace(GAMMA))
    assert compute_fingerprint(GAMMA) != compute_fingerprint(replace(GAMMA, sampler=NORMAL.sampler))
    assert compute_fingerprint(replace(GAMMA, sampler=lambda *_: None)) is None
