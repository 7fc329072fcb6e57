"""The kernel cache's size limit."""

import math
import os

import pytest

from isorand._core.backends import cache_files, kernel_cache

BLOCK_SIZE = 4096


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISORAND_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ISORAND_CACHE_SIZE", "64 KiB")  # 16 blocks


def make_key(index):
    return index.to_bytes(32, "big")


def write_entries(directory, indices):
    """Write one block for each index, with a modification time that increases with it."""
    for index in indices:
        cache_files.write_entry(make_key(index), b"code")
        os.utime(directory / f"isorand-{make_key(index).hex()}", (index, index))


def list_indices(directory):
    return sorted(int(path.name.removeprefix("isorand-"), 16) for path in directory.iterdir())


def test_least_recently_used_entries_are_evicted(tmp_path):
    write_entries(tmp_path, range(16))
    assert cache_files.read_entry(make_key(1)) == b"code"
    assert list_indices(tmp_path) == list(range(16))
    write_entries(tmp_path, [16])
    assert list_indices(tmp_path) == [1, *range(4, 17)]


def test_limit_holds_after_every_write(tmp_path):
    for index in range(60):
        cache_files.write_entry(make_key(index), bytes(index * 997 % 20_000))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 16 * BLOCK_SIZE
        assert cache_files.read_entry(make_key(index)) is not None


def test_lowered_limit_applies_at_next_write(tmp_path, monkeypatch):
    write_entries(tmp_path, range(12))
    monkeypatch.setenv("ISORAND_CACHE_SIZE", "32k")
    write_entries(tmp_path, [12])
    assert list_indices(tmp_path) == list(range(6, 13))


@pytest.mark.posix
def test_foreign_files_are_neither_counted_nor_deleted(tmp_path):
    entry_name = f"isorand-{'f' * 64}"
    files = [tmp_path / x for x in ("notes", "e" * 64, f"{entry_name}.bak", f"old-{entry_name}")]
    (directory := tmp_path / f"isorand-{'d' * 64}").mkdir()
    for path in (*files, directory / entry_name):
        path.write_bytes(bytes(20 * BLOCK_SIZE))
        os.utime(path, (0, 0))
    (link := tmp_path / entry_name).symlink_to(files[0])
    os.utime(link, (0, 0), follow_symlinks=False)
    write_entries(tmp_path, range(1, 40))
    assert all(path.exists() for path in (*files, directory / entry_name, link))
    assert 14 * BLOCK_SIZE <= cache_files.measure_cache_size() <= 16 * BLOCK_SIZE


@pytest.mark.posix
def test_other_users_entries_are_not_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    write_entries(tmp_path, range(20))
    assert list_indices(tmp_path) == list(range(20))


def test_abandoned_temporary_file_is_evicted(tmp_path):
    (path := tmp_path / f"isorand-{'f' * 64}.{'0' * 16}").write_bytes(b"partial")
    os.utime(path, (0, 0))
    write_entries(tmp_path, range(1, 17))
    assert not path.exists()


@pytest.mark.parametrize("limit", ["0", "64K"])
def test_entry_above_limit_is_not_stored(tmp_path, monkeypatch, limit):
    write_entries(tmp_path, [0])
    monkeypatch.setenv("ISORAND_CACHE_SIZE", limit)
    code = bytes(16 * BLOCK_SIZE)
    assert kernel_cache.load_or_compile(lambda: "module", "target", lambda _: code) == code
    assert list_indices(tmp_path) == [0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", 256 * 2**20),
        ("0", 0),
        ("4096", 4096),
        ("10 bytes", 10),
        ("1_000_000", 10**6),
        ("1e9", 10**9),
        ("500MB", 500 * 10**6),
        (" 500 mb ", 500 * 10**6),
        ("500M", 500 * 2**20),
        ("512Mi", 2**29),
        ("1.5GiB", 3 * 2**29),
        (".5g", 2**29),
        ("2 TB", 2 * 10**12),
        ("Unlimited", math.inf),
    ],
)
def test_size_spellings(monkeypatch, text, expected):
    monkeypatch.setenv("ISORAND_CACHE_SIZE", text)
    assert cache_files.get_size_limit() == expected


@pytest.mark.parametrize("text", ["-1", "1,5GB", "GB", "5 GG", "nan", "10%", "1e999"])
def test_invalid_size_raises_before_compiling(monkeypatch, text):
    monkeypatch.setenv("ISORAND_CACHE_SIZE", text)
    with pytest.raises(ValueError, match=f"ISORAND_CACHE_SIZE must be .* got '{text}'"):
        kernel_cache.load_or_compile(pytest.fail, "target", pytest.fail)
