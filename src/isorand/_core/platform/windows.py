"""Windows. `posix` documents each public name."""

import ctypes
import errno
import msvcrt
import os
import shlex
import signal
import stat
import sys
from collections.abc import Callable, Collection
from ctypes import wintypes
from pathlib import Path
from typing import BinaryIO

from isorand._core.platform import windows_security

assert sys.platform == "win32"  # for type checkers

BROKEN_PIPE_EXIT_STATUS = 141  # what a POSIX shell reports for SIGPIPE
TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
MATH_LIBRARY = ctypes.PyDLL("ucrtbase")
# <fenv.h> defines this fenv_t itself: all exceptions are masked, and no status flag is set.
FE_DFL_ENV = (ctypes.c_uint32 * 2)(0x3F00003F, 0)
# The JIT linker searches every loaded DLL, and another C runtime's `fma` may round twice.
_MATH_FUNCTIONS = [x + y for x in ("ceil", "floor", "fma", "rint", "trunc") for y in ("", "f")]
C_RUNTIME_SYMBOLS = {
    name: ctypes.cast(MATH_LIBRARY[name], ctypes.c_void_p).value or 0
    for name in (*_MATH_FUNCTIONS, "free", "malloc")
}

create_private_file = windows_security.create_private_file
open_trusted_file = windows_security.open_trusted_file


def register_fork_hooks(**hooks: Callable[[], object]) -> None:
    """Do nothing, since Windows has no `fork`."""


def open_loaded_library(name: str, extension_path: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def split_command(command: str) -> list[str]:
    """A backslash is a path separator, and not an escape character."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape, lexer.quotes = True, "", "", '"'
    return list(lexer)


def get_cpu_count() -> int:
    """Count every processor group. An affinity mask describes only one, of at most 64 CPUs."""
    return os.cpu_count() or 1


def get_user_cache_directory() -> Path:
    return Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local"))


def is_own_file(path: str, status: os.stat_result) -> bool:
    return windows_security.is_owned_by_user(path)


def publish_files(directory: Path, names: Collection[str]) -> Path | None:
    """Do nothing, since each user trusts only their own files."""
    return None


def is_stdout(path: Path) -> bool:
    """Only regular files have an identity: all pipes and devices would compare equal."""
    return path.is_file() and os.path.samestat(path.stat(), os.fstat(1))


def is_terminal(file: BinaryIO) -> bool:
    """`isatty` is true for every character device, including NUL."""
    handle, mode = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno())), wintypes.DWORD()
    return bool(ctypes.WinDLL("kernel32").GetConsoleMode(handle, ctypes.byref(mode)))


def is_broken_pipe(error: BaseException) -> bool:
    """The C runtime reports a write to a closed pipe as EINVAL."""
    if not isinstance(error, OSError) or error.filename is not None:
        return False
    return error.errno == errno.EPIPE or (
        error.errno == errno.EINVAL and stat.S_ISFIFO(os.fstat(1).st_mode)
    )
