"""All code that depends on the operating system. A test keeps such code out of other modules.

`posix` and `windows` implement the same names, which this module selects between. `abi` describes
each system to the compiler and the linkers, and `processes` starts worker processes.
"""

import ctypes
import sys
from _thread import RLock
from functools import cache
from typing import Any
from weakref import WeakSet

if sys.platform == "win32":
    from isorand._core.platform import windows as _system
else:
    from isorand._core.platform import posix as _system

BROKEN_PIPE_EXIT_STATUS = _system.BROKEN_PIPE_EXIT_STATUS
C_RUNTIME_SYMBOLS = _system.C_RUNTIME_SYMBOLS
HAS_LINUX_MADVISE = sys.platform == "linux"
TERMINATION_SIGNALS = _system.TERMINATION_SIGNALS
create_private_file = _system.create_private_file
get_cpu_count = cache(_system.get_cpu_count)
get_user_cache_directory = _system.get_user_cache_directory
is_broken_pipe = _system.is_broken_pipe
is_own_file = _system.is_own_file
is_stdout = _system.is_stdout
is_terminal = _system.is_terminal
open_loaded_library = _system.open_loaded_library
open_trusted_file = _system.open_trusted_file
publish_files = _system.publish_files
register_fork_hooks = _system.register_fork_hooks
split_command = _system.split_command

_get_float_environment = _system.MATH_LIBRARY.fegetenv
_set_float_environment = _system.MATH_LIBRARY.fesetenv
_FloatEnvironment = ctypes.c_uint64 * 4  # large enough for every system's fenv_t


class default_float_mode:
    """Select round-to-nearest and gradual underflow for a `with` block, then restore the mode.

    Parameter validation, tracing and imports (which round literals) must not depend on the
    caller's floating-point mode.
    """

    def __enter__(self) -> None:
        self._saved_environment = _FloatEnvironment()
        _get_float_environment(self._saved_environment)
        _set_float_environment(_system.FE_DFL_ENV)

    def __exit__(self, *_: object) -> None:
        _set_float_environment(self._saved_environment)


_fork_safe_locks: WeakSet[Any] = WeakSet()


def create_fork_safe_lock() -> RLock:
    """Return a reentrant lock that a forked child finds released."""
    _fork_safe_locks.add(lock := RLock())
    return lock


def _release_locks_after_fork() -> None:
    for lock in _fork_safe_locks:
        if not lock._is_owned():  # the forking thread continues, and releases its own
            lock._at_fork_reinit()


register_fork_hooks(after_in_child=_release_locks_after_fork)


def create_fork_blocking_lock() -> RLock:
    """Return a reentrant lock that `fork` waits for, and that the child finds released."""
    lock = RLock()
    register_fork_hooks(
        before=lock.acquire,
        after_in_parent=lock.release,
        after_in_child=lambda: lock._at_fork_reinit(),  # type: ignore[attr-defined]
    )
    return lock
