"""Linux, with glibc or musl, and macOS."""

import ctypes
import os
import shlex
import signal
import stat
import sys
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

assert sys.platform != "win32"  # for type checkers

BROKEN_PIPE_EXIT_STATUS = 128 + signal.SIGPIPE
TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
MATH_LIBRARY = ctypes.PyDLL(None)  # the interpreter links it, under each system's own name
# The addresses of C functions for which the JIT linker must not search the process.
C_RUNTIME_SYMBOLS: dict[str, int] = {}
_ROOT_UID = 0

register_fork_hooks = os.register_at_fork
split_command = shlex.split

if sys.platform == "darwin":
    FE_DFL_ENV = ctypes.byref(ctypes.c_char.in_dll(MATH_LIBRARY, "_FE_DFL_ENV"))
    _DEFAULT_CACHE_DIRECTORY = "~/Library/Caches"
    _DIRECTORY_ACCESS_MODE = os.O_RDONLY

    def get_cpu_count() -> int:
        """Return the number of CPUs. macOS has no affinity mask."""
        return os.cpu_count() or 1

else:
    FE_DFL_ENV = ctypes.c_void_p(-1)
    _DEFAULT_CACHE_DIRECTORY = "~/.cache"
    _DIRECTORY_ACCESS_MODE = os.O_PATH  # needs no permission to list the directory

    def get_cpu_count() -> int:
        """Return the number of CPUs in this process's affinity mask."""
        return len(os.sched_getaffinity(0))


def open_loaded_library(name: str, extension_path: str) -> ctypes.CDLL:
    """Return the library `name`, which the extension module at `extension_path` has loaded."""
    return ctypes.CDLL(extension_path)  # `dlsym` also searches its dependencies


def get_user_cache_directory() -> Path:
    """Return the directory in which this user's applications keep their caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(_DEFAULT_CACHE_DIRECTORY))


def is_own_file(path: str, status: os.stat_result) -> bool:
    """Return whether this user owns the file at `path`, whose `lstat` is `status`."""
    return status.st_uid == os.geteuid()


def _is_protected(status: os.stat_result) -> bool:
    """Return whether only this user and root can write the file or directory."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), _ROOT_UID) and not is_shared


def _is_trusted(file: os.stat_result, directory: os.stat_result) -> bool:
    """Root's files also need a protected directory, or a user could link any of them into it."""
    is_own = file.st_uid == os.geteuid()
    return (
        stat.S_ISREG(file.st_mode) and _is_protected(file) and (is_own or _is_protected(directory))
    )


def open_trusted_file(path: Path) -> int:
    """Return a descriptor for reading `path`. Raise `OSError` if another user could write it."""
    with ExitStack() as cleanup, ExitStack() as cleanup_on_error:
        directory = os.open(path.parent, _DIRECTORY_ACCESS_MODE | os.O_DIRECTORY)
        cleanup.callback(os.close, directory)
        # In a shared directory, the name may be a symbolic link or a FIFO that blocks on open.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(path.name, flags, dir_fd=directory)
        cleanup_on_error.callback(os.close, descriptor)
        if not _is_trusted(os.fstat(descriptor), os.fstat(directory)):
            raise PermissionError(f"{path} is not a regular file that only this user can write")
        cleanup_on_error.pop_all()
        return descriptor


def create_private_file(path: Path) -> int:
    """Return a descriptor for writing the new file `path`, which other users cannot open."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def publish_files(directory: Path, names: Collection[str]) -> Path | None:
    """As root, let every user read the files `names`. Return a directory that still prevents that.

    Users trust only root's files, so this does nothing for another caller. The mode of `directory`
    is changed only if it holds no other file.
    """
    if os.geteuid() != _ROOT_UID:
        return None
    directory = directory.resolve()
    status = directory.stat()
    if not _is_protected(status):  # another user could also replace a file before its `chmod`
        return directory
    for path in (directory / name for name in names):
        file_status = path.lstat()
        if file_status.st_mode & 0o044 != 0o044 and _is_protected(file_status):
            path.chmod(0o644)
    if set(os.listdir(directory)) <= set(names):
        directory.chmod(status.st_mode | 0o055)
    paths = directory, *directory.parents
    return next((path for path in paths if not path.stat().st_mode & stat.S_IXOTH), None)


def is_stdout(path: Path) -> bool:
    """Return whether `path` names this process's standard output, as /dev/stdout does."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(1))


def is_terminal(file: BinaryIO) -> bool:
    return file.isatty()


def is_broken_pipe(error: BaseException) -> bool:
    """Return whether `error` is from a write to a pipe whose reader has exited."""
    return isinstance(error, BrokenPipeError)
