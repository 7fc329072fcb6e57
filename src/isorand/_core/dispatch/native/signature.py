"""`get_call_signature`: native code that splits a call into a plan cache key and bindings.

The signature is a byte string of everything that a plan may depend on: options, array layouts and
the types of scalars. Addresses and scalar values go to the bindings. A call with an argument that
this code cannot read has no signature, and is normalized in Python.
"""

from collections.abc import Callable, Iterable
from functools import partial

from llvmlite import ir

from isorand._core.backends.cpu.float_mode import define_ieee_mode_function
from isorand._core.backends.cpu.functions import (
    call_function,
    define_function,
    emit_return,
    load_words,
    store_words,
)
from isorand._core.dispatch.native.array_encoding import (
    ArrayUse,
    append_array,
    count_size_elements,
    emit_append_array,
)
from isorand._core.dispatch.native.call_frame import (
    MAX_ENCODED_SIZE,
    CallFrame,
    CommonArguments,
    Descriptor,
    ParameterRecord,
    read_int64,
    require_readable,
)
from isorand._core.dispatch.native.numeric_encoding import (
    append_numeric_argument,
    emit_append_list,
    emit_box_scalar,
    emit_read_number,
)
from isorand._core.dispatch.native.option_encoding import append_option, emit_append_option
from isorand._core.dispatch.native.shard_encoding import append_shard, emit_append_relative_shard
from isorand._core.dsl import (
    U8,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_range_loop,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value
from isorand._core.dsl.values import count_trailing_zeros
from isorand._core.operations.operation import Role
from isorand._core.runtime import python_api as api
from isorand._core.runtime.bindings import Slot
from isorand._core.runtime.executor import load_binding
from isorand._core.runtime.offsets import load_state_field


def _resolve_dynamic_role(
    frame: CallFrame, item: Value, record: ParameterRecord
) -> ParameterRecord:
    """Replace `Role.DYNAMIC` by the role that the type of `item` selects, and encode that role."""
    role = Variable.from_value(record.role)
    with emit_if(record.role == Role.DYNAMIC.value):
        number_address = Buffer.allocate_on_stack(U64, 1).get_address()
        is_integer = call_function("read_number", number_address, item, constant(1, U64)) != 0
        role.set_value(where(is_integer, constant(Role.INTEGER.value, U64), Role.REAL.value))
        with emit_if(api.has_exact_type(item, "bool", "str")):
            role.set_value(Role.OPTION.value)
        frame.append_value(role.get_value().convert_to(U8))
    return record._replace(role=role.get_value())


def _append_parameter(
    frame: CallFrame, item: Value, record: ParameterRecord, slot: Value, state_object: Value
) -> None:
    """Encode an argument that is not None."""
    record = _resolve_dynamic_role(frame, item, record)
    with emit_if(record.is_elementwise_if_none != 0, likely=False):
        frame.store_field("is_size_generic", 0)

    def append_workspace() -> None:
        frame.bind_word(Slot.WORKSPACE, append_array(frame, item, ArrayUse.WORKSPACE))

    def bind_state(words: Iterable[Value]) -> None:
        store_words(frame.load_field("bindings") + 8 * Slot.KEY.value, list(words))
        frame.store_field("is_state_bound", 1)
        frame.append_tag("N")  # the plan does not depend on who supplies the state

    def append_offset() -> None:
        require_readable(api.has_exact_type(item, "int"))
        offset = read_int64(item)
        require_readable(offset < 2**63)
        bind_state([*load_words(api.get_struct_address(state_object), 2), offset])

    def append_state() -> None:
        bind_state(map(api.unbox_uint64, load_words(api.get_tuple_items_address(item), 3)))

    def append_callback() -> None:
        frame.store_field("callback", item)
        frame.append_tag("N")

    def append_other() -> None:
        cases: dict[Role, Callable[[], None]] = {
            Role.OPTION: partial(append_option, frame, item),
            Role.PLACEMENT: partial(append_option, frame, item, by_identity=True),
            Role.WORKSPACE: append_workspace,
            Role.OFFSET: append_offset,
            Role.STATE: append_state,
            Role.CALLBACK: append_callback,
        }
        for role, emit_case in cases.items():
            with emit_if(record.role == role.value):
                emit_case()

    is_numeric = record.role <= Role.INTEGER.value
    append_numeric = partial(append_numeric_argument, frame, item, record, slot)
    emit_if_else(is_numeric, append_numeric, append_other)


def _append_state(frame: CallFrame, state_object: Value) -> Value:
    """Return whether the generator has batched keys."""
    state = api.get_struct_address(state_object)
    frame.append_value(load_state_field(state, "settings_id").convert_to(U32))
    has_batched_keys = load_state_field(state, "has_batched_keys") != 0
    with emit_if(has_batched_keys):
        name = api.get_object_address("batch_descriptor_name")
        descriptor = call_function("PyObject_GetAttr", state_object, name)
        require_readable(descriptor != 0)
        frame.store_field("batched_keys", descriptor)
        layout = api.get_tuple_item(descriptor, 0)
        require_readable(api.get_length(layout) <= MAX_ENCODED_SIZE)
        frame.append_tag("b")
        frame.append_bytes(api.get_bytes_content(layout), api.get_length(layout))
        frame.bind_word(Slot.BATCHED_KEYS, api.unbox_uint64(api.get_tuple_item(descriptor, 1)))
    return has_batched_keys


def _append_output(frame: CallFrame, common: CommonArguments) -> None:
    """A size-generic signature omits the common shape, so that it serves every size."""
    emit_if_else(
        api.is_none(common.out),
        lambda: frame.append_tag("N"),
        lambda: frame.bind_word(Slot.OUT, append_array(frame, common.out, ArrayUse.OUT)),
    )
    count = Variable.from_value(frame.load_field("element_count"))
    with emit_if((frame.load_field("is_size_generic") != 0) & ~api.is_none(common.size)):
        count.set_value(count_size_elements(frame, common.size))
    is_size_generic = (frame.load_field("is_size_generic") != 0) & (count.get_value() != 0)

    def append_shapes() -> None:
        frame.require_capacity()
        with emit_if(frame.load_field("element_count") != 0):
            frame.append_tag("r")
            frame.append_bytes(
                frame.load_field("common_shape"), 8 * frame.load_field("common_ndim")
            )
        append_option(frame, common.size)

    emit_if_else(is_size_generic, lambda: frame.append_tag("*"), append_shapes)
    frame.store_field("is_size_generic", is_size_generic)
    frame.store_field("element_count", count.get_value())


def _append_output_aliases(frame: CallFrame, numeric_mask: Value) -> None:
    """Encode which parameters have the address of `out`, since their draw may be in place.

    Bit i of `numeric_mask` is set if parameter i is a number or an array.
    """
    bindings, remaining = frame.load_field("bindings"), Variable.from_value(numeric_mask)
    with emit_loop() as exit_loop_unless:
        exit_loop_unless(remaining.get_value() != 0)
        index = count_trailing_zeros(remaining.get_value())
        remaining.set_value(remaining.get_value() & (remaining.get_value() - 1))
        word = load_binding(bindings, 2 * index + Slot.FIRST_PARAMETER.value)
        with emit_if(word == load_binding(bindings, Slot.OUT), likely=False):
            frame.require_capacity()
            frame.append_tag("@")
            frame.append_value(index.convert_to(U32))


def _emit_get_call_signature(frame: CallFrame, descriptor_address: Value, arguments: Value) -> None:
    descriptor = Descriptor(*load_words(descriptor_address, len(Descriptor._fields)))
    common = CommonArguments(*load_words(arguments, len(CommonArguments._fields)))
    frame.append_value(descriptor.token.convert_to(U32))
    frame.store_field("ignores_gradients", descriptor.ignores_gradients)
    has_one_stream = ~_append_state(frame, common.state)
    is_unsharded = has_one_stream & api.is_none(common.shard)
    frame.store_field("is_size_generic", (descriptor.is_elementwise != 0) & is_unsharded)
    records, record_size = descriptor_address + 8 * len(descriptor), len(ParameterRecord._fields)
    numeric_mask = Variable.from_value(constant(0, U64))
    with emit_range_loop(constant(0, U64), descriptor.parameter_count) as index:
        item = load_value(arguments + 8 * (len(common) + index), U64)
        record = ParameterRecord(*load_words(records + 8 * record_size * index, record_size))
        slot = 2 * index + Slot.FIRST_PARAMETER.value
        frame.require_capacity()
        emit_if_else(
            api.is_none(item),
            lambda: frame.append_tag("N"),
            lambda: _append_parameter(frame, item, record, slot, common.state),
        )
        is_numeric = (record.role <= Role.INTEGER.value) & ~api.is_none(item)
        numeric_mask.set_value(numeric_mask.get_value() | is_numeric.convert_to(U64) << index)
    frame.require_capacity()
    append_option(frame, common.dtype, by_identity=True)
    append_shard(frame, common, has_one_stream & (descriptor.has_relative_shards != 0))
    append_option(frame, common.check)
    with emit_if(~api.is_none(common.cuda_stream)):
        require_readable(api.has_exact_type(common.cuda_stream, "int"))
        handle = read_int64(common.cuda_stream)
        require_readable(handle < 2**63)
        frame.bind_word(Slot.CUDA_STREAM, handle)
        frame.append_tag("c")
    _append_output(frame, common)
    with emit_if(~api.is_none(common.out)):
        _append_output_aliases(frame, numeric_mask.get_value())
    emit_return(1)


def emit_signature_functions(module: ir.Module) -> None:
    """Define `get_call_signature(frame, descriptor, arguments)` and its callees."""
    # Widening a subnormal float32 depends on the caller's flush-to-zero mode.
    with define_ieee_mode_function(module, 2, "box_scalar") as arguments:
        emit_box_scalar(*arguments)
    with define_function(module, "read_number", 3) as arguments:
        emit_read_number(*arguments)
    emitters: dict[str, Callable[[CallFrame, Value, Value], None]] = {
        "append_option": emit_append_option,
        "append_array": emit_append_array,
        "append_list": emit_append_list,
        "append_relative_shard": emit_append_relative_shard,
        "get_call_signature": _emit_get_call_signature,
    }
    for name, emit_body in emitters.items():
        with define_function(module, name, 3) as (frame, first, second):
            emit_body(CallFrame(frame), first, second)
