"""NumPy's `bitgen_t`: its C functions, each call of which reserves one position, and its lock."""

from llvmlite import ir

from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.functions import (
    call_function,
    copy_to_stack,
    define_function,
    load_words,
)
from isorand._core.backends.cpu.native import link_function
from isorand._core.distributions.base import Distribution
from isorand._core.dsl import U64, Variable, constant, emit_if, get_current_trace, where
from isorand._core.dsl.memory import update_atomically
from isorand._core.dtypes import DType
from isorand._core.engines.block_engine import use_engine
from isorand._core.engines.counter_layout import (
    MAX_POSITION_COUNT,
    PhiloxStream,
    PositionWordSource,
)
from isorand._core.engines.registry import ENGINES
from isorand._core.engines.sampling_context import ExactContext
from isorand._core.kernels.parameters import sample_distribution
from isorand._core.platform import create_fork_safe_lock
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.library import get_runtime_symbols
from isorand._core.runtime.offsets import NativeState, OffsetReservation
from isorand.errors import CaptureError


def _emit_module(distribution: Distribution, dtype: DType, engine: str) -> ir.Module:
    module = ir.Module()
    with (
        define_function(module, "run", 1, dtype.storage_type) as (state,),
        use_engine(ENGINES[engine]),
    ):
        request = copy_to_stack([constant(x, U64) for x in OffsetReservation(0, 0, 0, 1, 0)])
        has_failed = call_function("reserve_offsets", state, request) != 0
        key, c3, offset = load_words(request, 3)
        # C cannot raise, and a constant word would hang a rejection loop. So a failed call reads
        # another key at the last position, which no draw can use.
        key_increment = Variable.from_value(constant(0, U64))
        with emit_if(has_failed, likely=False):
            counter = state + NativeState.overrun_count.offset
            key_increment.set_value(update_atomically("add", counter, constant(1, U64)))
        stream = PhiloxStream(key + key_increment.get_value(), c3)
        words = PositionWordSource(stream, where(has_failed, MAX_POSITION_COUNT, offset))
        context = ExactContext(words, dtype, distribution.get_compute_type(dtype))
        get_current_trace().builder.ret(sample_distribution(distribution, context, ()).ir)
    return module


@memoize_compilation
def get_sampler_address(distribution: Distribution, dtype: DType, engine: str) -> int:
    """The function runs in its caller's floating-point mode, so the sampler must not round."""
    return link_function(lambda: _emit_module(distribution, dtype, engine), get_runtime_symbols())


def validate_bitgen_state(state: GeneratorState) -> None:
    state.require_host_keys()
    state.require_unborrowed()
    if state.batched_keys is not None:
        raise ValueError("a bit generator needs one stream; this generator has one for each row")
    if state.device_state:
        state.read_offset()  # which drops a device state whose graphs no longer exist
    if state.device_state:
        raise CaptureError(
            "a CUDA graph has captured this generator, so NumPy's C code cannot advance it; "
            "use the bit generator of a child from `spawn`"
        )


class BitGeneratorLock:
    """The lock that NumPy holds while it uses a `bitgen_t`. It raises the errors that C cannot."""

    def __init__(self, state: GeneratorState) -> None:
        self._state, self._lock = state, create_fork_safe_lock()
        self._start_offsets: list[int] = []

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not self._lock.acquire(blocking, timeout):
            return False
        try:
            validate_bitgen_state(self._state)
            self._start_offsets.append(self._state.host_offset)
        except BaseException:
            self._lock.release()
            raise
        self._state.overrun_count = 0
        return True

    def release(self) -> None:
        try:
            start_offset = self._start_offsets.pop()
            if self._state.overrun_count:
                self._state.overrun_count = 0
                validate_bitgen_state(self._state)  # another thread may have captured it
                self._state.write_offset(start_offset)
                raise OverflowError(
                    f"a draw at offset {start_offset} runs past the stream's 2**64 - 1 positions"
                )
        finally:
            self._lock.release()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()
