"""The kernel cache's files: which are trusted, and which are evicted.

Entries hold executable code, so a file that another unprivileged user could write is never read.
"""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isorand._core import platform
from isorand._core.backends.byte_sizes import parse_byte_size

SIZE_VARIABLE, DEFAULT_SIZE = "ISORAND_CACHE_SIZE", "256 MiB"
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_BLOCK_SIZE = 4096  # a file occupies a multiple of this many bytes
# An entry, or the temporary file of a write. No other file is counted or deleted.
_FILE_NAME_PATTERN = re.compile(r"isorand-[0-9a-f]{64}(\.[0-9a-f]{16})?")
# Eviction frees 1/8 of the limit, and a process scans again after it has written at most as much.
_EVICTION_DIVISOR = 8

# By directory and size limit: the bytes that this process may write before it scans again.
_write_budgets: dict[tuple[Path, float], float] = {}


def get_cache_directory() -> Path:
    directory = os.environ.get("ISORAND_CACHE_DIR")
    return Path(directory) if directory else platform.get_user_cache_directory() / "isorand"


def is_cache_writable() -> bool:
    return os.access(get_cache_directory(), os.W_OK)


def get_size_limit() -> float:
    """Return the limit in bytes, which may be infinite."""
    return parse_byte_size(os.environ.get(SIZE_VARIABLE, "").strip() or DEFAULT_SIZE, SIZE_VARIABLE)


def _get_file_name(key: bytes) -> str:
    return f"isorand-{key.hex()}"


def _compute_checksum(key: bytes, content: bytes) -> bytes:
    """Cover the key too, so that a file stored under another name is rejected."""
    return hashlib.sha256(key + content).digest()


def read_entry(key: bytes) -> bytes | None:
    """Return the content under `key` and mark it as used, if it is intact and trusted."""
    path = get_cache_directory() / _get_file_name(key)
    with suppress(OSError):
        with open(platform.open_trusted_file(path), "rb", buffering=0) as file:
            stored = file.read()
        checksum, content = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
        if checksum == _compute_checksum(key, content):
            with suppress(OSError):  # the cache may be read-only
                os.utime(path)
            return content
    return None


def write_entry(key: bytes, content: bytes) -> None:
    """Store `content` atomically, unless the directory is unwritable or the limit is too low."""
    directory, size_limit = get_cache_directory(), get_size_limit()
    stored = _compute_checksum(key, content) + content
    if (size := _round_to_blocks(len(stored))) > size_limit:
        return
    path = directory / _get_file_name(key)
    temporary_path = path.with_suffix(f".{os.urandom(8).hex()}")
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with open(platform.create_private_file(temporary_path), "wb") as file:
                file.write(stored)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        budget = _write_budgets.get((directory, size_limit), 0) - size
        _write_budgets[directory, size_limit] = budget if budget >= 0 else evict_entries()


def _round_to_blocks(byte_count: int) -> int:
    return byte_count + -byte_count % _BLOCK_SIZE


def _scan_own_files() -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and the status of each cache file that this user owns."""
    with suppress(OSError), os.scandir(get_cache_directory()) as entries:
        for entry in entries:
            if _FILE_NAME_PATTERN.fullmatch(entry.name):
                with suppress(OSError):  # another process has evicted it, or it is another user's
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode) and platform.is_own_file(entry.path, status):
                        yield entry.path, status


def measure_cache_size() -> int:
    """Return the bytes that count towards the limit."""
    return sum(_round_to_blocks(status.st_size) for _, status in _scan_own_files())


def evict_entries() -> float:
    """Delete the least recently used files above the limit. Return the next write budget."""
    size_limit = get_size_limit()
    files = sorted(_scan_own_files(), key=lambda file: file[1].st_mtime_ns)
    total_size = sum(_round_to_blocks(status.st_size) for _, status in files)
    margin = size_limit / _EVICTION_DIVISOR
    if total_size > size_limit:
        for path, status in files[:-1]:  # `write_entry` has checked that the newest file fits
            if total_size <= size_limit - margin:
                break
            with suppress(OSError):  # another process has evicted it, or has locked it
                os.unlink(path)
            total_size -= _round_to_blocks(status.st_size)
    return min(size_limit - total_size, margin)


def publish_entries() -> Path | None:
    """As root, let every user read the entries. Return a directory that still prevents that."""
    names = [os.path.basename(path) for path, _ in _scan_own_files()]
    return platform.publish_files(get_cache_directory(), names)
