"""The code that Numba compiles for a draw: a lookup in a `SampleBuffer`, or a native call.

It has few basic blocks. Numba's removal of reference counting follows only short paths, and the
atomic increments and decrements that it would otherwise leave cost more than several samples.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

from llvmlite import ir
from numba.core import cgutils, types

from isorand._core.integrations.numba.callbacks import PendingError, load_function
from isorand._core.integrations.numba.generator_type import (
    WORD,
    GeneratorType,
    call_symbol,
    get_field_pointer,
    initialize_cache,
    load_field,
    store_field,
)
from isorand._core.integrations.numba.layout import (
    LOOP_ID_UNIT,
    LOOP_STATE_SYMBOL,
    MAX_SAMPLER_PARAMETER_COUNT,
    RELEASE_SYMBOL,
    SAMPLE_BUFFER_COUNT,
    LookaheadCache,
    SampleBuffer,
    SamplerSpec,
)
from isorand._core.integrations.numba.native_functions import LINK_SYMBOL
from isorand._core.integrations.numba.ownership import DrawStatus
from isorand._core.runtime.offsets import NativeState

_NATIVE_FUNCTION_TYPE = ir.FunctionType(WORD, [WORD] * 6)
_NUMBER_TYPES = {"f": types.float64, "i": types.int64, "u": types.uint64}
_call_site_numbers = itertools.count()
_shared_site_numbers: WeakKeyDictionary[Any, dict[SamplerSpec, int]] = WeakKeyDictionary()


def get_loop_state_pointer(context: Any, builder: Any, field: Any) -> Any:
    address = builder.ptrtoint(context.get_c_value(builder, WORD, LOOP_STATE_SYMBOL), WORD)
    return get_field_pointer(builder, address, field)


def raise_pending_error(context: Any, builder: Any) -> None:
    context.call_conv.return_user_exc(builder, PendingError, ())


def convert_to_word(context: Any, builder: Any, value: Any, value_type: Any, kind: str) -> Any:
    return builder.bitcast(context.cast(builder, value, value_type, _NUMBER_TYPES[kind]), WORD)


def _get_function_cell(context: Any, module: Any, name: str) -> Any:
    """Return the global that points to the native function `name`.

    In each process it starts at a stub, which looks the function up by its name and then calls it.
    """
    if (cell := module.globals.get(name)) is not None:
        return cell
    load_function(name)  # so that a compilation error is raised here
    stub = ir.Function(module, _NATIVE_FUNCTION_TYPE, f"link {name}")
    cell = cgutils.add_global_variable(module, stub.type, name)
    stub.linkage, cell.linkage, cell.initializer = "internal", "internal", stub
    builder = ir.IRBuilder(stub.append_basic_block())
    result = cgutils.alloca_once(builder, WORD, zfill=True)
    arguments = [context.insert_const_string(module, name), result]
    link_type = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
    builder.call(cgutils.get_or_insert_function(module, link_type, LINK_SYMBOL), arguments)
    with builder.if_then(cgutils.is_null(builder, address := builder.load(result))):
        builder.ret(WORD(DrawStatus.LINK_FAILED.value))
    builder.store(function := builder.inttoptr(address, stub.type), cell)
    builder.ret(builder.call(function, stub.args))
    return cell


class GeneratorLowering:
    """Emits the operations of one generator value."""

    def __init__(self, context: Any, builder: Any, generator_type: GeneratorType, value: Any):
        self._context, self._builder, self._type = context, builder, generator_type
        generator = cgutils.create_struct_proxy(generator_type)(context, builder, value)
        self._state, self._cache = generator.state, generator.cache

    def _get_token(self) -> Any:
        builder = self._builder
        function_type = ir.FunctionType(ir.IntType(32), [])  # the low bits on every platform
        get_thread_id = cgutils.get_or_insert_function(
            builder.module, function_type, "PyThread_get_thread_ident"
        )
        # These let LLVM hoist the call out of loops. llvmlite does not know all of them.
        set.update(get_thread_id.attributes, ["readnone", "nounwind", "willreturn", "speculatable"])
        thread_id = builder.zext(builder.call(get_thread_id, []), WORD)
        return builder.or_(thread_id, WORD(LOOP_ID_UNIT))  # never 0

    def call_native(
        self,
        name: str,
        words: Sequence[Any],
        extra_arguments: Sequence[Any] = (WORD(0), WORD(0)),
        emit_cleanup: Callable[[], None] = lambda: None,
    ) -> None:
        """Call the function `name` with the parameters `words`. If it fails, clean up and raise."""
        builder = self._builder
        function = builder.load(_get_function_cell(self._context, builder.module, name))
        request = cgutils.alloca_once(builder, WORD, MAX_SAMPLER_PARAMETER_COUNT)
        for index, word in enumerate(words):
            builder.store(word, cgutils.gep(builder, request, index))
        arguments = self._state, self._cache, self._get_token(), builder.ptrtoint(request, WORD)
        status = builder.call(function, [*arguments, *extra_arguments])
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
            emit_cleanup()
            raise_pending_error(self._context, builder)

    def release_shared_claim(self) -> None:
        call_symbol(self._builder, RELEASE_SYMBOL, self._state, self._cache, self._get_token())

    def _has_claim(self) -> Any:
        builder = self._builder
        current_cache = load_field(builder, self._state, NativeState.lookahead_cache)
        token = load_field(builder, self._cache, LookaheadCache.token)
        return builder.and_(
            builder.icmp_unsigned("==", current_cache, self._cache),
            builder.icmp_unsigned("==", token, self._get_token()),
        )

    def load_offset(self) -> Any:
        return load_field(self._builder, self._state, NativeState.host_offset)

    def _store_offset(self, offset: Any) -> None:
        store_field(self._builder, self._state, NativeState.host_offset, offset)

    def rewind_offset(self, position_count: Any) -> None:
        """Undo the latest draws, unless the claim has failed."""
        with self._builder.if_then(self._has_claim()):
            self._store_offset(self._builder.sub(self.load_offset(), position_count))

    def _select_buffer(self, spec: SamplerSpec, words: Sequence[Any]) -> Any:
        """Return the address of a call site's `SampleBuffer`, which differs from its neighbours'.

        The sites of a function that have one sampler and only default parameters share theirs.
        """
        numbers = _shared_site_numbers.setdefault(self._builder.module, {})
        if not all(isinstance(word, ir.Constant) for word in words):
            numbers = {}
        if spec not in numbers:
            numbers[spec] = next(_call_site_numbers)
        byte_offset = numbers[spec] % SAMPLE_BUFFER_COUNT * ctypes.sizeof(SampleBuffer)
        return self._builder.add(
            self._cache, WORD(LookaheadCache.sample_buffers.offset + byte_offset)
        )

    def draw_sample(
        self,
        spec: SamplerSpec,
        words: Sequence[Any],
        function_name: str = "draw",
        emit_cleanup: Callable[[], None] = lambda: None,
    ) -> Any:
        """Return the next sample, in the storage type of its dtype."""
        builder, storage_type = self._builder, spec.dtype.storage_type.to_llvm()
        buffer = self._select_buffer(spec, words)
        hit_block, miss_block, end_block = (builder.append_basic_block() for _ in range(3))
        position = self.load_offset()
        index = builder.sub(position, load_field(builder, buffer, SampleBuffer.start))
        length = load_field(builder, buffer, SampleBuffer.length)
        conditions = [builder.icmp_unsigned("<", index, length), self._has_claim()]
        sampler_id = load_field(builder, buffer, SampleBuffer.sampler_id)
        conditions.append(builder.icmp_unsigned("==", sampler_id, WORD(spec.identifier)))
        for word_index, word in enumerate(words):
            saved_word = load_field(builder, buffer, SampleBuffer.parameters, word_index)
            conditions.append(builder.icmp_unsigned("==", saved_word, word))
        builder.cbranch(reduce(builder.and_, conditions), hit_block, miss_block).set_weights(
            [99, 1]
        )

        builder.position_at_end(hit_block)
        samples = get_field_pointer(builder, buffer, SampleBuffer.samples)
        samples = builder.bitcast(samples, storage_type.as_pointer())
        buffered_sample = builder.load(builder.gep(samples, [index]))
        self._store_offset(builder.add(position, WORD(1)))
        builder.branch(end_block)

        builder.position_at_end(miss_block)
        out = cgutils.alloca_once(builder, storage_type)
        addresses = builder.ptrtoint(out, WORD), buffer
        self.call_native(f"{function_name} {spec}", words, addresses, emit_cleanup)
        computed_sample, computed_block = builder.load(out), builder.block
        builder.branch(end_block)

        builder.position_at_end(end_block)
        sample = builder.phi(storage_type)
        sample.add_incoming(buffered_sample, hit_block)
        sample.add_incoming(computed_sample, computed_block)
        return sample

    def derive_child(self, steps: Sequence[tuple[Any, str, int]]) -> Any:
        """Return the generator that folds in each step: a word, its kind and a domain."""
        context, builder, state_size = self._context, self._builder, ctypes.sizeof(NativeState)
        child = cgutils.create_struct_proxy(self._type)(context, builder)
        byte_count = WORD(state_size + ctypes.sizeof(LookaheadCache))
        child.memory = context.nrt.meminfo_alloc(builder, byte_count)
        data = context.nrt.meminfo_data(builder, child.memory)
        cgutils.memset(builder, data, WORD(state_size), 0)
        child.state = builder.ptrtoint(data, WORD)
        child.cache = builder.add(child.state, WORD(state_size))
        settings_id = load_field(builder, self._state, NativeState.settings_id)
        store_field(builder, child.state, NativeState.settings_id, settings_id)
        is_unseeded = load_field(builder, self._cache, LookaheadCache.is_unseeded)
        initialize_cache(builder, child, is_unseeded, is_shared=False)
        value, parent = child._getvalue(), self
        for word, kind, domain in steps:
            parent.call_native(
                f"fold_in {self._type.engine} {kind}",
                [word],
                (child.state, WORD(domain)),
                lambda: context.nrt.decref(builder, self._type, value),
            )
            parent = GeneratorLowering(context, builder, self._type, value)
        return value
