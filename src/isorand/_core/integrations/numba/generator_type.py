"""The Numba type of a generator, and its conversion from and to Python."""

import ctypes
from typing import Any
from weakref import WeakValueDictionary

from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, box, models, register_model, unbox

from isorand._core.backends.fingerprint import SOURCE_DIGEST
from isorand._core.integrations.numba.callbacks import BATCHED_KEYS_MESSAGE, CAPTURED_STATE_MESSAGE
from isorand._core.integrations.numba.layout import SHARE_SYMBOL, LookaheadCache
from isorand._core.recomputation import get_recomputation_token
from isorand._core.runtime.generator_state import GeneratorState, get_settings
from isorand.errors import CaptureError

TYPE_NAME = "isorand.Generator"
WORD = ir.IntType(64)
# The Python objects of the children that Numba has returned, by the address of their state.
_boxed_children: WeakValueDictionary[int, Any] = WeakValueDictionary()


class GeneratorType(types.Type):  # type: ignore[misc]
    """Its name has a digest of isorand's source, so an upgrade invalidates cached functions."""

    def __init__(self, generator_class: type, engine: str, dtype: str) -> None:
        self.generator_class, self.engine, self.float_dtype = generator_class, engine, dtype
        super().__init__(f"{TYPE_NAME}({engine}, {dtype}, {SOURCE_DIGEST.hex()[:8]})")

    @property
    def key(self) -> object:
        return self.name, self.generator_class


@register_model(GeneratorType)
class GeneratorModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, generator_type: GeneratorType) -> None:
        members = [
            ("state", types.uint64),  # the address of a `NativeState`
            ("cache", types.uint64),  # the address of a `LookaheadCache`
            ("memory", types.MemInfoPointer(types.voidptr)),  # of the cache, and a child's state
            ("owner", types.MemInfoPointer(types.pyobject)),  # the Python generator, or null
        ]
        super().__init__(manager, generator_type, members)

    def share_cache(self, builder: Any, value: Any) -> None:
        call_symbol(
            builder, SHARE_SYMBOL, *(self.get(builder, value, x) for x in ("state", "cache"))
        )

    def as_data(self, builder: Any, value: Any) -> Any:
        """Numba calls this to store a value in a container or a jitclass."""
        self.share_cache(builder, value)
        return super().as_data(builder, value)

    def from_data(self, builder: Any, value: Any) -> Any:
        """A parallel loop stores its inputs without `as_data`, but its workers call this."""
        self.share_cache(builder, result := super().from_data(builder, value))
        return result


def call_symbol(builder: Any, name: str, *words: Any) -> Any:
    function_type = ir.FunctionType(WORD, [WORD] * len(words))
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), words)


def get_field_pointer(builder: Any, address: Any, field: Any, word_index: int = 0) -> Any:
    """Return a pointer to a word of the ctypes `field` of the structure at `address`."""
    field_address = builder.add(address, WORD(field.offset + 8 * word_index))
    return builder.inttoptr(field_address, WORD.as_pointer())


def load_field(builder: Any, address: Any, field: Any, word_index: int = 0) -> Any:
    return builder.load(get_field_pointer(builder, address, field, word_index))


def store_field(builder: Any, address: Any, field: Any, value: Any) -> None:
    builder.store(value, get_field_pointer(builder, address, field))


def initialize_cache(builder: Any, generator: Any, is_unseeded: Any, is_shared: bool) -> None:
    store_field(builder, generator.cache, LookaheadCache.token, WORD(0))
    store_field(builder, generator.cache, LookaheadCache.is_shared, WORD(int(is_shared)))
    store_field(builder, generator.cache, LookaheadCache.is_unseeded, is_unseeded)
    store_field(builder, generator.cache, LookaheadCache.is_initialized, WORD(0))


def _call_python(context: Any, function: Any, *arguments: Any) -> Any:
    """Emit a call of `function`, which steals the references to the objects `arguments`."""
    api = context.pyapi
    callee = api.unserialize(api.serialize_object(function))
    result = api.call_function_objargs(callee, arguments)
    for reference in (callee, *arguments):
        api.decref(reference)
    return result


def _describe_state(generator: Any) -> tuple[int, int]:
    state: GeneratorState = generator._state
    state.require_host_keys()
    if state.batched_keys is not None:
        raise ValueError(BATCHED_KEYS_MESSAGE)
    if state.device_state:
        state.read_offset()  # which drops a device state whose graphs no longer exist
    if state.device_state:
        raise CaptureError(CAPTURED_STATE_MESSAGE)
    return ctypes.addressof(state), int(state.is_unseeded)


@unbox(GeneratorType)
def unbox_generator(generator_type: GeneratorType, instance: Any, context: Any) -> Any:
    """The draws update the Python generator's own state, so no exit writes the offset back."""
    builder, api, nrt = context.builder, context.pyapi, context.context.nrt
    generator = cgutils.create_struct_proxy(generator_type)(context.context, builder)
    api.incref(instance)
    description = _call_python(context, _describe_state, instance)
    with builder.if_then(cgutils.is_not_null(builder, description), likely=True):
        generator.state, is_unseeded = (
            api.long_as_ulonglong(api.tuple_getitem(description, index)) for index in range(2)
        )
        api.decref(description)
        memory = nrt.meminfo_alloc_unchecked(builder, WORD(ctypes.sizeof(LookaheadCache)))
        with builder.if_else(cgutils.is_null(builder, memory), likely=False) as (failure, success):
            with failure:
                api.err_set_none("PyExc_MemoryError")
            with success:
                generator.memory = memory
                generator.cache = builder.ptrtoint(nrt.meminfo_data(builder, memory), WORD)
                pointer = builder.bitcast(instance, cgutils.voidptr_t)
                generator.owner = api.nrt_meminfo_new_from_pyobject(pointer, instance)
                initialize_cache(builder, generator, is_unseeded, is_shared=True)
                success_block = builder.block
    value = generator._getvalue()

    def emit_cleanup() -> None:
        # Only a value with a cleanup may keep its claim. Numba omits that of a list's items.
        with builder.goto_block(success_block):
            store_field(builder, generator.cache, LookaheadCache.is_shared, WORD(0))
        context.context.data_model_manager[generator_type].share_cache(builder, value)

    is_error = cgutils.is_null(builder, generator.memory)
    return NativeValue(value, is_error=is_error, cleanup=emit_cleanup)


def _wrap_child(generator_class: Any, address: int, is_unseeded: int, memory: Any) -> Any:
    """Return a generator whose state is the child's own memory, which Numba may still refer to."""
    if (generator := _boxed_children.get(address)) is None:
        state = GeneratorState.from_address(address)
        state.settings, state.memory_owner = get_settings(state.settings_id), memory
        state.uses_jax = state.settings.uses_jax
        state.seeding_token = get_recomputation_token()
        state.is_unseeded = bool(is_unseeded)
        generator = _boxed_children[address] = generator_class.__new__(generator_class)
        generator._state = state
    return generator


@box(GeneratorType)
def box_generator(generator_type: GeneratorType, value: Any, context: Any) -> Any:
    builder, api, nrt = context.builder, context.pyapi, context.context.nrt
    generator = cgutils.create_struct_proxy(generator_type)(context.context, builder, value)
    result = cgutils.alloca_once(builder, api.pyobj)
    context.context.data_model_manager[generator_type].share_cache(builder, value)
    with builder.if_else(cgutils.is_null(builder, generator.owner)) as (is_child, has_owner):
        with is_child:
            is_unseeded = load_field(builder, generator.cache, LookaheadCache.is_unseeded)
            arguments = (
                api.unserialize(api.serialize_object(generator_type.generator_class)),
                api.long_from_ulonglong(generator.state),
                api.long_from_ulonglong(is_unseeded),
                api.nrt_meminfo_as_pyobject(generator.memory),  # steals the reference
            )
            builder.store(_call_python(context, _wrap_child, *arguments), result)
        with has_owner:
            instance = builder.bitcast(nrt.meminfo_data(builder, generator.owner), api.pyobj)
            api.incref(instance)
            builder.store(instance, result)
            nrt.decref(builder, generator_type, value)
    return builder.load(result)


@lower_constant(GeneratorType)
def reject_constant(*_: Any) -> None:
    raise errors.TypingError(
        "an isorand generator must be an argument of a Numba function, and not a global or a "
        "closure variable, which Numba would freeze"
    )
