"""The unoptimized tier's elementwise kernel, which reads its specialization at run time.

One loop serves every distribution, layout and mix of scalar and array parameters. For each element
it calls a *scalar sampler*: the exact path of one distribution and dtype, at one lane.

The argument block holds a `Header`, a `_LoopArguments`, and then one `_Operand` for each of: the
runs' positions, the runs' keys, the output, the reported indices, and the parameters.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import (
    BOOL,
    F64,
    I128,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.dtypes import DTYPES_BY_NAME, FLOAT64, INT64, IOTA, UINT64, DType
from isorand._core.engines.counter_layout import PhiloxStream, PositionWordSource
from isorand._core.engines.sampling_context import ExactContext
from isorand._core.kernels.argument_block import (
    ArgumentReader,
    ArrayAccess,
    Axis,
    ElementwiseKernelSpec,
    Header,
    RunLayout,
)
from isorand._core.kernels.parameters import sample_distribution, widen_parameter
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_from_storage, get_invalid_sentinel

_ARRAY_DTYPES = (IOTA, *DTYPES_BY_NAME.values())
_SCALAR = len(_ARRAY_DTYPES)  # as a `dtype_index`
_WIDE_DTYPES = {"f": FLOAT64, "i": INT64, "u": UINT64, "b": UINT64}
_UNBOUNDED_LENGTH = 2**64 - 1
_POSITIONS, _KEYS, _OUT, _REPORTED_INDEX, _FIRST_PARAMETER = range(5)  # operand indices
_MAX_OPERAND_COUNT = 64
_VALUE_SIZE = 16  # the bytes of an F64 or an I128 in a scalar sampler's `values`


class _LoopArguments(NamedTuple):
    sampler_address: Any
    array_mask: Any  # bit i: whether parameter i is an array
    operand_count: Any
    run_length: Any
    has_batched_keys: Any
    stores_output: Any  # 0 for a launch that only validates


class _Operand(NamedTuple):
    """A strided array or a scalar. The length and the stride of each axis follow it."""

    start: Any  # or a scalar's low word
    high_word: Any = 0  # of an integer scalar
    axis_count: Any = 0
    dtype_index: Any = _SCALAR
    is_integer: Any = 0


class SamplerArguments(NamedTuple):
    """The U64 arguments of a scalar sampler, which returns whether the parameters are valid."""

    key: Value
    c3: Value
    position: Value
    values: Value  # the address of the widened parameters
    array_mask: Value
    out: Value  # the address of the element


def _encode_layout(
    words: Iterator[Any], access: ArrayAccess, is_integer: bool = False
) -> tuple[Any, ...]:
    """Consume the words of a `StridedLayout`, and return those of an `_Operand`."""
    start = next(words)
    axes = [Axis(*islice(words, len(Axis._fields))) for _ in range(access.axis_count)]
    outer_stride = axes.pop().stride if axes else access.dtype.itemsize
    operand = _Operand(start, 0, len(axes) + 1, _ARRAY_DTYPES.index(access.dtype), int(is_integer))
    inner_words = (word for axis in axes for word in (axis.length, axis.stride))
    return *operand, *inner_words, _UNBOUNDED_LENGTH, outer_stride


def convert_argument_block(
    spec: ElementwiseKernelSpec,
    block: Sequence[Any],
    sampler_address: int,
    stores_output: bool = True,
    index_access: ArrayAccess | None = None,
) -> tuple[Any, ...]:
    """Convert the argument block of `spec`'s kernel to that of `run_generic_loop`.

    Without `stores_output`, `block` and `index_access` are those of `validate_parameters`.
    """
    words = iter(block)
    header, out = Header(*islice(words, len(Header._fields))), _encode_layout(words, spec.out)
    parameters: list[Any] = []
    for access, kind in zip(spec.parameters, spec.distribution.parameters.values(), strict=True):
        is_integer = kind is ParameterKind.INTEGER
        if access:
            parameters += _encode_layout(words, access, is_integer)
        else:
            parameters += _Operand(*islice(words, 1 + is_integer))
    indices = (*_Operand(0, axis_count=1), _UNBOUNDED_LENGTH, 1)
    if index_access:
        indices = _encode_layout(words, index_access)
    positions = keys = tuple(_Operand(0))
    run_length = _UNBOUNDED_LENGTH
    if spec.run_axis_count:
        run_count, run_length, *_ = islice(words, len(RunLayout._fields) + len(Axis._fields))
        header = header._replace(work_item_count=run_count * run_length)  # without idle items
        run_access = ArrayAccess(IOTA, spec.run_axis_count)
        positions = _encode_layout(words, run_access)
        keys = _encode_layout(words, run_access) if spec.has_batched_keys else keys
    arguments = _LoopArguments(
        sampler_address,
        sum(1 << index for index, access in enumerate(spec.parameters) if access),
        _FIRST_PARAMETER + len(spec.parameters),
        run_length,
        int(spec.has_batched_keys),
        int(stores_output),
    )
    return *header, *arguments, *positions, *keys, *out, *indices, *parameters


def _compute_address(start: Value, axes: Value, axes_end: Value, index: Value) -> Value:
    address, quotient = Variable.from_value(start), Variable.from_value(index)
    with emit_range_loop(axes, axes_end, 16) as axis:
        length, stride = load_value(axis, U64), load_value(axis + 8, U64)
        address.set_value(address.get_value() + quotient.get_value() % length * stride)
        quotient.set_value(quotient.get_value() // length)
    return address.get_value()


def _widen_element(operand: _Operand, address: Value, destination: Value) -> None:
    """Store the array element at `address` as `widen_parameter` would convert it."""
    for wide_dtype in (FLOAT64, INT64, UINT64):
        dtypes = [x for x in _ARRAY_DTYPES if _WIDE_DTYPES[x.kind] is wide_dtype]
        dtype_mask = constant(sum(1 << _ARRAY_DTYPES.index(x) for x in dtypes), U64)
        with emit_if(dtype_mask >> operand.dtype_index & 1 != 0):
            number = Variable(wide_dtype.storage_type)
            for dtype in dtypes:
                with emit_if(operand.dtype_index == _ARRAY_DTYPES.index(dtype)):
                    element = address if dtype is IOTA else load_value(address, dtype.storage_type)
                    number.set_value(convert_from_storage(element, dtype).convert_to(number.type))
            for kind in (ParameterKind.INTEGER, ParameterKind.DOUBLE):
                with emit_if(operand.is_integer == int(kind is ParameterKind.INTEGER)):
                    store_value(destination, widen_parameter(number.get_value(), wide_dtype, kind))


def run_generic_loop(context: KernelContext, block: Value, call_sampler: Any) -> None:
    """Emit the loop over the elements. `call_sampler(address, *arguments)` emits a call."""
    header, arguments = context.header, context.reader.read_fields(_LoopArguments)
    addresses = Buffer.allocate_on_stack(U64, _MAX_OPERAND_COUNT)
    values = Buffer.allocate_on_stack(I128, _MAX_OPERAND_COUNT).get_address()
    with emit_range_loop(context.start, context.stop) as index:
        run, column = index // arguments.run_length, index % arguments.run_length
        cursor = Variable.from_value(block + 8 * context.reader.word_count)
        with emit_range_loop(constant(0, U64), arguments.operand_count) as operand_index:
            start = cursor.get_value()
            operand = ArgumentReader(lambda i: load_value(start + 8 * i, U64)).read_fields(_Operand)
            axes = start + 8 * len(_Operand._fields)
            cursor.set_value(axes_end := axes + 16 * operand.axis_count)
            address = _compute_address(
                operand.start, axes, axes_end, where(operand_index < _OUT, run, index)
            )
            addresses.store_value(operand_index, address)
            destination = values + _VALUE_SIZE * operand_index
            store_value(destination, operand.start)
            store_value(destination + 8, operand.high_word)
            with emit_if((operand_index >= _FIRST_PARAMETER) & (operand.dtype_index != _SCALAR)):
                _widen_element(operand, address, destination)
        key, c3 = Variable.from_value(header.key), Variable.from_value(header.c3)
        with emit_if(arguments.has_batched_keys != 0):
            key.set_value(load_value(addresses.load_value(_KEYS), U64))
            c3.set_value(load_value(addresses.load_value(_KEYS) + 8, U64))
        sampler_arguments = SamplerArguments(
            key.get_value(),
            c3.get_value(),
            header.position + addresses.load_value(_POSITIONS) + column,
            values + _VALUE_SIZE * _FIRST_PARAMETER,
            arguments.array_mask,
            where(arguments.stores_output != 0, addresses.load_value(_OUT), values),
        )
        is_valid = call_sampler(arguments.sampler_address, *sampler_arguments)
        context.report_error(is_valid == 0, addresses.load_value(_REPORTED_INDEX))


def trace_scalar_sampler(
    distribution: Distribution, dtype: DType, arguments: SamplerArguments
) -> Value:
    """Emit the store of one sample, or of the invalid sentinel. Return whether it is a sample."""
    get_current_trace().is_outlining = True
    values = {
        name: load_value(
            arguments.values + _VALUE_SIZE * index, I128 if kind is ParameterKind.INTEGER else F64
        )
        for index, (name, kind) in enumerate(distribution.parameters.items())
    }
    is_valid = constant(True, BOOL)
    for names, _, predicate, _ in distribution.constraints:
        # The host checks the constraints that involve only scalars.
        mask = sum(1 << index for index, name in enumerate(values) if name in names)
        is_satisfied = predicate(dtype, *map(values.get, names))
        is_valid = is_valid & ((arguments.array_mask & mask == 0) | is_satisfied)

    def store_sample() -> None:
        words = PositionWordSource(PhiloxStream(arguments.key, arguments.c3), arguments.position)
        context = ExactContext(words, dtype, distribution.get_compute_type(dtype))
        store_value(arguments.out, sample_distribution(distribution, context, [*values.values()]))

    emit_if_else(
        is_valid, store_sample, lambda: store_value(arguments.out, get_invalid_sentinel(dtype))
    )
    return is_valid
