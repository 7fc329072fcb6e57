"""Setting flush-to-zero and the rounding mode through C's fenv.h, as other libraries may."""

import ctypes
import platform
import sys
from contextlib import contextmanager

FLOAT_MODES = ["flush", "upward", "downward", "inward"]  # "inward" rounds toward zero
# The index of the SIMD control register in fenv_t, in 32-bit words; its flush-to-zero mask;
# and the values of FE_UPWARD, FE_DOWNWARD and FE_TOWARDZERO.
_CONTROL_WORD_INDEX, _FLUSH_MASK, *_ROUNDING_CONSTANTS = {
    ("linux", "x86_64"): (7, 0x8040, 0x800, 0x400, 0xC00),
    ("linux", "aarch64"): (0, 1 << 24, 1 << 22, 2 << 22, 3 << 22),
    ("darwin", "arm64"): (2, 1 << 24, 1 << 22, 2 << 22, 3 << 22),
    ("win32", "AMD64"): (0, 0x400, 0x200, 0x100, 0x300),
}[sys.platform, platform.machine()]
_ROUNDING_MODES = dict(zip(FLOAT_MODES[1:], _ROUNDING_CONSTANTS, strict=True))
_libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def detect_active_modes(one=1.0, epsilon=2.0**-60, smallest_normal=2.0**-1022):
    """Return the set of active modes. The operands are parameters to prevent constant folding."""
    probes = {
        "flush": smallest_normal / 2 == 0,
        "upward": one + epsilon > one,
        "downward": -one - epsilon < -one,
        "inward": one - epsilon < one and epsilon - one > -one,
    }
    return {mode for mode, is_active in probes.items() if is_active}


@contextmanager
def use_float_modes(*modes):
    """Run the `with` block in `modes`, and assert that it leaves them unchanged.

    No `modes` selects the IEEE 754 defaults.
    """
    saved_environment = (ctypes.c_uint32 * 8)()
    _libm.fegetenv(saved_environment)
    new_environment = type(saved_environment)(*saved_environment)
    new_environment[_CONTROL_WORD_INDEX] = new_environment[
        _CONTROL_WORD_INDEX
    ] & ~_FLUSH_MASK | _FLUSH_MASK * ("flush" in modes)
    _libm.fesetenv(new_environment)
    _libm.fesetround(sum(_ROUNDING_MODES.get(mode, 0) for mode in modes))
    try:
        yield
        assert detect_active_modes() == set(modes)
    finally:
        _libm.fesetenv(saved_environment)
