"""The native functions that Numba's code calls. Each returns a `DrawStatus`.

A scalar draw takes the first of three routes that applies:

1. Numba's code finds the sample in a `SampleBuffer`. The vector kernel fills one for a call site
   that keeps its parameters and draws often enough.
2. `draw` runs the scalar fast path on buffered words, which the engine computes as vectors.
3. `fill` runs the scalar exact path.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from isorand._core.backends.cpu.float_mode import define_ieee_mode_function, is_default_float_mode
from isorand._core.backends.cpu.functions import (
    StructView,
    call_address,
    call_function,
    copy_to_stack,
    define_function,
    emit_return,
    get_string_address,
    get_symbol_address,
    load_words,
    store_words,
)
from isorand._core.distributions.base import ParameterKind
from isorand._core.dsl import (
    F64,
    I64,
    U16,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    get_current_trace,
    minimum,
    where,
)
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dsl.values import count_trailing_zeros
from isorand._core.dsl.vectors import make_constant_vector
from isorand._core.dtypes import INT64
from isorand._core.engines.block_engine import use_engine
from isorand._core.engines.counter_layout import (
    HALF_WORD_DOMAIN,
    GroupWordSource,
    PhiloxStream,
    PositionWordSource,
    derive_child_stream,
)
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations.numba.layout import (
    PRIMARY_WORD_COUNT,
    SAMPLE_BUFFER_LENGTH,
    WORD_BUFFER_LENGTH,
    LookaheadCache,
    SampleBuffer,
    SamplerSpec,
)
from isorand._core.integrations.numba.ownership import DrawStatus, NativeCall, release_shared_claim
from isorand._core.kernels.argument_block import Header, emit_scalar_words
from isorand._core.kernels.fold_in import NUMBER_CONSTRAINT
from isorand._core.kernels.inline_samples import InlineSampler
from isorand._core.kernels.parameters import widen_number
from isorand._core.runtime.offsets import NativeState

LINK_SYMBOL, KERNEL_SYMBOL = "isorand_link_function", "isorand_kernel_address"
REFILL_SYMBOL = "refill_words"
SAMPLER_FUNCTION_NAMES = "draw", "draw_element", "fill"
# A call site gets a buffer after twice this many draws with the same parameters.
_CHECKPOINT_INTERVAL = 16
# A site may take one position in this many, before the unused samples cost more than scalar draws.
_MAX_STRIDE, _MAX_DISCRETE_STRIDE = 3, 8
# Buffers start and end at multiples of this, so that the kernel has no partial step.
_SAMPLE_ALIGNMENT = 64
_MAX_BUFFERED_POSITION = 2**64 - 2 * SAMPLE_BUFFER_LENGTH
_CHUNK_SIZE = 2**22
_WORD_BUFFER_BYTES = 4 * WORD_BUFFER_LENGTH
_NUMBER_TYPES = {"f": F64, "i": I64, "u": U64}


def _load_parameters(request: Value, kinds: str) -> list[Value]:
    return [load_value(request + 8 * i, _NUMBER_TYPES[x], align=8) for i, x in enumerate(kinds)]


def _load_stream(state: StructView) -> PhiloxStream[Value]:
    return PhiloxStream(state["key"], state["c3"])


class _BufferedWordSource:
    """Reads the word buffers, whether or not they are filled, and records which it has read."""

    def __init__(self, cache: StructView, source: PositionWordSource) -> None:
        self._words, self._source = cache.get_address("words"), source
        self._index = source.position & WORD_BUFFER_LENGTH - 1
        self.read_mask = Variable.from_value(constant(0, U64))
        self.get_retry_block: Callable[..., tuple[Value, ...]] = source.get_retry_block

    def _load_element(self, buffer_index: int, type: Any) -> Value:
        self.read_mask.set_value(self.read_mask.get_value() | 1 << buffer_index)
        address = self._words + buffer_index * _WORD_BUFFER_BYTES + self._index * type.size
        return load_value(address, type, align=type.size)

    def get_primary_word(self, word_index: int) -> Value:
        if word_index >= PRIMARY_WORD_COUNT:
            return self._source.get_primary_word(word_index)
        return self._load_element(word_index, U32)

    def get_half_word(self) -> Value:
        return self._load_element(PRIMARY_WORD_COUNT, U16)


def emit_refill_module(engine: str) -> Any:
    """Define `run(state, cache, mask)`, which fills the word buffers of `mask` at the offset."""
    module = ir.Module()
    with define_function(module, "run", 3) as arguments, use_engine(ENGINES[engine]):
        state, cache = (
            StructView(NativeState, arguments[0]),
            StructView(LookaheadCache, arguments[1]),
        )
        start = state["host_offset"] & -WORD_BUFFER_LENGTH
        filled_mask = where(cache["word_start"] == start, cache["word_mask"], 0)
        pending = Variable.from_value(arguments[2] & ~filled_mask)
        cache["word_start"], cache["word_mask"] = start, filled_mask | arguments[2]
        lane_count = min(get_current_trace().target.vector_bits // 16, WORD_BUFFER_LENGTH // 4)
        with emit_loop() as exit_loop_unless:
            exit_loop_unless(pending.get_value() != 0)
            index = count_trailing_zeros(pending.get_value())
            pending.set_value(pending.get_value() ^ 1 << index)
            is_half = index == PRIMARY_WORD_COUNT
            first_block = where(is_half, start >> 3, start >> 2)
            c2 = where(is_half, HALF_WORD_DOMAIN, index).convert_to(U32)
            buffer = cache.get_address("words") + index * _WORD_BUFFER_BYTES
            for block in range(0, WORD_BUFFER_LENGTH // 4, lane_count):
                # A carry into c1 affects only half words past the end of the buffer.
                c0 = first_block + make_constant_vector(range(block, block + lane_count), U64)
                source = GroupWordSource(_load_stream(state), c0, first_block >> 32, True)
                store_value(buffer + 16 * block, source.compute_words(c2))
        emit_return(0)
    return module


class _SamplerEmitter:
    def __init__(self, spec: SamplerSpec) -> None:
        self._spec, self._sampler = spec, InlineSampler(spec.distribution, spec.dtype)

    def _create_call(self, *arguments: Value) -> tuple[NativeCall, list[Value]]:
        call = NativeCall(f"draw {self._spec}", *arguments)
        return call, _load_parameters(call.request, self._spec.parameter_kinds)

    def _run_kernel(
        self, call: NativeCall, parameters: list[Value], start: Value, out: Value, count: Value
    ) -> None:
        """Call the elementwise kernel, which is compiled when it is first needed."""
        cell = get_symbol_address(KERNEL_SYMBOL)
        with emit_if(load_value(cell, U64, align=8) == 0, likely=False):
            call_function(LINK_SYMBOL, get_string_address(f"kernel {self._spec}"), cell)
        kernel = load_value(cell, U64, align=8)
        call.fail_if(kernel == 0, DrawStatus.LINK_FAILED)
        values = map(widen_number, parameters, self._spec.distribution.parameters.values())
        chunk_size, zero = constant(_CHUNK_SIZE, U64), constant(0, U64)
        header = Header(*_load_stream(call.state), start, count, chunk_size, zero)
        block = copy_to_stack([*header, out, *emit_scalar_words(values)])
        with emit_range_loop(zero, (count + (_CHUNK_SIZE - 1)) // _CHUNK_SIZE) as chunk_index:
            call_address(kernel, block, chunk_index, zero)

    def emit_exact_fill(self, *arguments: Value) -> None:
        """The body of `fill`, which runs in the default floating-point mode."""
        (call, parameters), (out, count) = self._create_call(*arguments[:4]), arguments[4:]
        is_checked = (count != 0) | self._spec.distribution.validates_empty_output
        is_invalid = is_checked & ~self._sampler.validate_parameters(parameters)
        call.fail_if(is_invalid, DrawStatus.INVALID_PARAMETER)
        position = call.state["host_offset"]
        call.fail_if(count > ~position, DrawStatus.STREAM_EXHAUSTED)
        with emit_if(count > 1):
            self._run_kernel(call, parameters, position, out, count)
        with emit_if(count == 1):
            words = PositionWordSource(_load_stream(call.state), position)
            store_value(out, self._sampler.emit_exact_path(words, parameters))
        call.state["host_offset"] = position + count
        emit_return(0)

    def emit_fill(self, *arguments: Value) -> None:
        """fill(state, cache, token, request, out, count) stores the next `count` samples."""
        self._create_call(*arguments[:4])[0].ensure_claim()
        emit_return(call_function("exact_fill", *arguments))

    def _draw_exactly(self, call: NativeCall, out: Value) -> None:
        emit_return(call_function("fill", *call.arguments, out, constant(1, U64)))

    def emit_checkpoint(self, *arguments: Value) -> None:
        """Continue a `draw` with repeated parameters, and fill the buffer of a frequent site."""
        (call, parameters), (out, address) = self._create_call(*arguments[:4]), arguments[4:]
        buffer, position = StructView(SampleBuffer, address), call.state["host_offset"]
        is_discrete = self._spec.distribution.describe_discrete is not None
        max_stride = _MAX_DISCRETE_STRIDE if is_discrete else _MAX_STRIDE
        is_dense = position - buffer["checkpoint_position"] <= max_stride * _CHECKPOINT_INTERVAL
        is_repeated = buffer["checkpoint_hash"] == buffer["draw_hash"]
        with emit_if(~(is_dense & is_repeated & self._sampler.validate_parameters(parameters))):
            buffer["checkpoint_hash"], buffer["checkpoint_position"] = buffer["draw_hash"], position
            buffer["repeat_count"] = 0
            emit_return(call_function("refill_and_draw", *arguments[:5], constant(0, U64)))
        start, samples = position & -_SAMPLE_ALIGNMENT, buffer.get_address("samples")
        is_continued = (buffer["length"] != 0) & (buffer["start"] + buffer["length"] == start)
        length = minimum(
            where(is_continued, 2 * buffer["length"], _SAMPLE_ALIGNMENT), SAMPLE_BUFFER_LENGTH
        )
        self._run_kernel(call, parameters, start, samples, length)
        words = load_words(call.request, len(parameters))
        store_words(buffer.get_address("parameters"), words)
        buffer["sampler_id"] = self._spec.identifier
        buffer["start"], buffer["length"] = start, length
        buffer["checkpoint_position"] = start + length
        self._return_buffered_sample(call, buffer, out)

    def _return_buffered_sample(self, call: NativeCall, buffer: StructView, out: Value) -> None:
        position, type = call.state["host_offset"], self._spec.dtype.storage_type
        address = buffer.get_address("samples") + (position - buffer["start"]) * type.size
        store_value(out, load_value(address, type))
        call.state["host_offset"] = position + 1
        emit_return(0)

    def _count_repeats(self, call: NativeCall, buffer: StructView) -> Value:
        """Record this draw. A hash collision only causes an unnecessary buffer fill."""
        draw_hash = constant(self._spec.identifier >> 25 | 1, U64)
        for word in load_words(call.request, len(self._spec.parameter_kinds)):
            draw_hash = draw_hash * 3 + word
        repeat_count = where(buffer["draw_hash"] == draw_hash, buffer["repeat_count"] + 1, 0)
        buffer["draw_hash"], buffer["repeat_count"] = draw_hash, repeat_count
        return repeat_count

    def emit_draw(self, *arguments: Value) -> None:
        """draw(state, cache, token, request, out, sample_buffer) stores the next sample.

        Its rare cases are tail calls, so that it needs no stack frame.
        """
        call = self._create_call(*arguments[:4])[0]
        with emit_if(~call.has_claim(), likely=False):
            emit_return(call_function("draw_and_release", *arguments))
        with emit_if(call.cache["has_default_float_mode"] == 0, likely=False):
            emit_return(call_function("check_mode_and_draw", *arguments))
        self._emit_counted_draw(*arguments)

    def emit_element_draw(self, *arguments: Value) -> None:
        """`draw` for an element of an array. The caller releases the claim after the last."""
        self._create_call(*arguments[:4])[0].ensure_claim()
        emit_return(call_function("draw", *arguments))

    def emit_draw_and_release(self, *arguments: Value) -> None:
        call, status = (
            self._create_call(*arguments[:4])[0],
            call_function("claim_and_draw", *arguments),
        )
        release_shared_claim(call.state, call.cache, call.token)
        emit_return(status)

    def emit_claim_and_draw(self, *arguments: Value) -> None:
        """Numba's code reads no buffer without a claim, so this repeats its lookup."""
        call, (out, address) = self._create_call(*arguments[:4])[0], arguments[4:]
        with emit_if(~call.claim_state()):
            self._draw_exactly(call, out)  # a child may need only one sample
        buffer, position = StructView(SampleBuffer, address), call.state["host_offset"]
        is_hit = position - buffer["start"] < buffer["length"]
        is_hit = is_hit & (buffer["sampler_id"] == self._spec.identifier)
        count = len(self._spec.parameter_kinds)
        saved_words = load_words(buffer.get_address("parameters"), count)
        for saved_word, word in zip(saved_words, load_words(call.request, count), strict=True):
            is_hit = is_hit & (saved_word == word)
        with emit_if(is_hit):
            self._return_buffered_sample(call, buffer, out)
        emit_return(call_function("check_mode_and_draw", *arguments))

    def emit_mode_check(self, *arguments: Value) -> None:
        """The first draw under a claim reads the floating-point mode, which takes up to 4 ns."""
        call, out = self._create_call(*arguments[:4])[0], arguments[4]
        with emit_if(~is_default_float_mode(), likely=False):
            self._draw_exactly(call, out)
        call.cache["has_default_float_mode"] = 1
        self._emit_counted_draw(*arguments)

    def _emit_counted_draw(self, *arguments: Value) -> None:
        call, out = self._create_call(*arguments[:4])[0], arguments[4]
        with emit_if(call.state["host_offset"] > _MAX_BUFFERED_POSITION, likely=False):
            self._draw_exactly(call, out)
        repeat_count = self._count_repeats(call, StructView(SampleBuffer, arguments[5]))
        with emit_if(repeat_count >= _CHECKPOINT_INTERVAL, likely=False):
            emit_return(call_function("checkpoint", *arguments))
        self.emit_fast_path(*arguments[:5])

    def emit_fast_path(self, *arguments: Value) -> None:
        (call, parameters), out = self._create_call(*arguments[:4]), arguments[4]
        with emit_if(~self._sampler.validate_parameters(parameters), likely=False):
            self._draw_exactly(call, out)
        position, cache = call.state["host_offset"], call.cache
        words = _BufferedWordSource(cache, PositionWordSource(_load_stream(call.state), position))
        sample, is_deferred = self._sampler.emit_fast_path(words, parameters)
        is_in_range = position - cache["word_start"] < WORD_BUFFER_LENGTH
        read_mask = words.read_mask.get_value()
        with emit_if(~is_in_range | (read_mask & ~cache["word_mask"] != 0), likely=False):
            emit_return(call_function("refill_and_draw", *arguments, read_mask))
        with emit_if(is_deferred, likely=False):
            self._draw_exactly(call, out)
        store_value(out, sample)
        call.state["host_offset"] = position + 1
        emit_return(0)


def emit_sampler_module(spec: SamplerSpec) -> Any:
    module, emitter = ir.Module(), _SamplerEmitter(spec)
    with use_engine(ENGINES[spec.engine]):
        with define_ieee_mode_function(module, 6, "exact_fill") as arguments:
            emitter.emit_exact_fill(*arguments)
        with define_function(module, "fill", 6) as arguments:
            emitter.emit_fill(*arguments)
        with define_function(module, "refill_and_draw", 6) as arguments:
            call_function(REFILL_SYMBOL, *arguments[:2], arguments[5])
            emitter.emit_fast_path(*arguments[:5])
        for name, emit_body in {
            "checkpoint": emitter.emit_checkpoint,
            "check_mode_and_draw": emitter.emit_mode_check,
            "claim_and_draw": emitter.emit_claim_and_draw,
            "draw_and_release": emitter.emit_draw_and_release,
            "draw": emitter.emit_draw,
            "draw_element": emitter.emit_element_draw,
        }.items():
            with define_function(module, name, 6) as arguments:
                emit_body(*arguments)
    return module


def emit_fold_in_module(engine: str, kind: str) -> Any:
    """Define `run(state, cache, token, request, child, domain)`. `child` may be `state`."""
    module = ir.Module()
    with define_function(module, "run", 6) as (*arguments, child, domain):
        call = NativeCall(f"fold_in {engine} {kind}", *arguments)
        call.fail_if(call.is_state_unusable(), DrawStatus.UNUSABLE_STATE)
        (number,) = _load_parameters(call.request, kind)
        number = widen_number(number, ParameterKind.INTEGER)
        is_valid = NUMBER_CONSTRAINT.predicate(INT64, number)
        call.fail_if(~is_valid, DrawStatus.INVALID_PARAMETER)
        stream = _load_stream(call.state)
        store_words(
            child, derive_child_stream(stream, number.convert_to(U64), domain, ENGINES[engine])
        )
        emit_return(0)
    return module


def emit_set_offset_module() -> Any:
    """Define `run(state, cache, token, request, 0, 0)`."""
    module = ir.Module()
    with define_function(module, "run", 6) as arguments:
        call = NativeCall("set_offset", *arguments[:4])
        (offset,) = _load_parameters(call.request, "i")
        call.fail_if(offset < 0, DrawStatus.INVALID_PARAMETER)
        call.ensure_claim()
        call.state["host_offset"] = offset
        release_shared_claim(call.state, call.cache, call.token)
        emit_return(0)
    return module
