"""The memory and the names that Numba's code shares with isorand's native functions."""

import ctypes
import hashlib
from typing import NamedTuple

from isorand._core.backends.cpu.native import make_immortal
from isorand._core.distributions.base import Distribution
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import DTYPES_BY_NAME, DType

MAX_SAMPLER_PARAMETER_COUNT = max(len(x.parameters) for x in DISTRIBUTIONS.values())
SAMPLE_BUFFER_COUNT, SAMPLE_BUFFER_LENGTH = 4, 512
# The word buffers hold the first primary words, and then the half words.
PRIMARY_WORD_COUNT, WORD_BUFFER_LENGTH = 7, 64


class SampleBuffer(ctypes.Structure):
    """The samples that a call site would get at later positions, and its recent draws."""

    _fields_ = (
        ("sampler_id", ctypes.c_uint64),
        ("parameters", ctypes.c_uint64 * MAX_SAMPLER_PARAMETER_COUNT),
        ("draw_hash", ctypes.c_uint64),  # of the latest draw's sampler and parameters
        ("repeat_count", ctypes.c_uint64),  # of that hash, since the checkpoint
        ("checkpoint_hash", ctypes.c_uint64),
        ("checkpoint_position", ctypes.c_uint64),
        ("start", ctypes.c_uint64),  # the position of the first sample
        ("length", ctypes.c_uint64),
        ("samples", ctypes.c_uint64 * SAMPLE_BUFFER_LENGTH),
    )


class LookaheadCache(ctypes.Structure):
    """Words and samples ahead of the offset. It never affects a value.

    It is valid while the state's `lookahead_cache` points to it.
    Allocation initialises only the first four fields.
    """

    _fields_ = (
        ("token", ctypes.c_uint64),  # identifies the thread that holds the claim, or 0
        ("is_shared", ctypes.c_uint64),  # whether several threads may reach it
        ("is_unseeded", ctypes.c_uint64),
        ("is_initialized", ctypes.c_uint64),  # whether the later fields are
        ("has_default_float_mode", ctypes.c_uint64),  # 0 until a draw has read the mode
        ("word_start", ctypes.c_uint64),  # the position of the first word of each buffer
        ("word_mask", ctypes.c_uint64),  # bit i: whether word buffer i is filled
        ("words", ctypes.c_uint32 * WORD_BUFFER_LENGTH * (PRIMARY_WORD_COUNT + 1)),
        ("sample_buffers", SampleBuffer * SAMPLE_BUFFER_COUNT),
    )


class LoopState(ctypes.Structure):
    """The process's record of `prange` loops that involve generators."""

    _fields_ = (
        # Of Python's thread-specific storage. A thread's value identifies its loop, or is 0.
        ("thread_key", ctypes.c_uint64),
        ("next_loop_id", ctypes.c_uint64),
        ("failure_count", ctypes.c_uint64),  # of draws; a worker thread's exception is lost
    )


def _create_thread_key() -> int:
    key: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
    if not key or ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(key)):
        raise MemoryError("cannot allocate a key of thread-specific storage")
    return key


# A loop's identifier is an odd multiple of this, and a thread's identifier is less.
LOOP_ID_UNIT = 2**32
LOOP_STATE_SYMBOL = "isorand_loop_state"
SHARE_SYMBOL, RELEASE_SYMBOL = "isorand_share_cache", "isorand_release_claim"
loop_state = make_immortal(LoopState(_create_thread_key(), LOOP_ID_UNIT))


class SamplerSpec(NamedTuple):
    """A sampler whose parameters are words: the bits of a float64, an int64 or a uint64."""

    distribution: Distribution
    dtype: DType
    engine: str
    parameter_kinds: str  # "f", "i" or "u" for each parameter

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def from_words(cls, name: str, dtype: str, engine: str, parameter_kinds: str) -> "SamplerSpec":
        """Invert `str(spec).split(" ")`."""
        return cls(DISTRIBUTIONS[name], DTYPES_BY_NAME[dtype], engine, parameter_kinds)

    @property
    def identifier(self) -> int:
        """A nonzero number that is the same in every process, as cached functions require."""
        return int.from_bytes(hashlib.sha256(str(self).encode()).digest()[:7], "little") | 1
