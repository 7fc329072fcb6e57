"""The lowering of a sampling method: one sample, or an array of them."""

from functools import partial
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.core.imputils import impl_ret_borrowed
from numba.np.arrayobj import load_item

from isorand._core.integrations.numba.draw_typing import Argument, TypedDraw
from isorand._core.integrations.numba.generator_type import WORD
from isorand._core.integrations.numba.lowering import GeneratorLowering, convert_to_word
from isorand._core.kernels.argument_block import get_float_bits

# Smaller arrays take scalar draws, which share their words and samples with later calls.
_MIN_KERNEL_SIZE = 64


def _broadcast_shapes(shapes: Any) -> Any:
    return np.broadcast_shapes(*shapes)


def _allocate_array(shape: Any, dtype: Any) -> Any:
    return np.empty(shape, dtype)


def _broadcast_parameter(parameter: Any, shape: Any) -> Any:
    return np.broadcast_to(parameter, shape)


class DrawLowering:
    def __init__(
        self, context: Any, builder: Any, generator: GeneratorLowering, draw: TypedDraw
    ) -> None:
        self._context, self._builder = context, builder
        self._generator, self._draw = generator, draw
        self._parameters = draw.parameters

    def _call_function(self, function: Any, result_type: Any, *arguments: Argument) -> Argument:
        signature = result_type(*(x.type for x in arguments))
        values = [x.value for x in arguments]
        result = self._context.compile_internal(self._builder, function, signature, values)
        return Argument(result_type, result)

    def _get_array(self, argument: Argument) -> Any:
        return self._context.make_array(argument.type)(self._context, self._builder, argument.value)

    def _get_shape(self, array: Argument) -> Argument:
        return Argument(types.UniTuple(types.intp, array.type.ndim), self._get_array(array).shape)

    def _get_element_pointer(self, array: Argument, indices: Any) -> Any:
        view = self._get_array(array)
        return cgutils.get_item_pointer(self._context, self._builder, array.type, view, indices)

    def _load_words(self, parameters: list[Argument], indices: Any = ()) -> list[Any]:
        context, builder, words = self._context, self._builder, []
        for parameter, kind in zip(parameters, self._draw.spec.parameter_kinds, strict=True):
            value_type, value = parameter
            if isinstance(value, int | float):  # a default
                words.append(WORD(get_float_bits(value) if kind == "f" else value))
                continue
            if isinstance(value_type, types.Array):
                pointer = self._get_element_pointer(parameter, indices)
                value_type, value = (
                    value_type.dtype,
                    load_item(context, builder, value_type, pointer),
                )
            words.append(convert_to_word(context, builder, value, value_type, kind))
        return words

    def _resolve_shape(self) -> Argument:
        context, builder, draw = self._context, self._builder, self._draw
        shape_type = types.UniTuple(types.intp, draw.result_type.ndim)
        if draw.size:
            size_type, size = draw.size
            is_tuple = isinstance(size_type, types.BaseTuple)
            values = cgutils.unpack_tuple(builder, size, len(size_type)) if is_tuple else [size]
            pairs = zip(values, size_type if is_tuple else [size_type], strict=True)
            lengths = [context.cast(builder, *pair, types.intp) for pair in pairs]
            return Argument(shape_type, cgutils.pack_array(builder, lengths, WORD))
        if draw.out:
            return self._get_shape(draw.out)
        shapes = [self._get_shape(x) for x in self._parameters if isinstance(x.type, types.Array)]
        tuple_type = types.BaseTuple.from_types([x.type for x in shapes])
        packed = context.make_tuple(builder, tuple_type, [x.value for x in shapes])
        return self._call_function(_broadcast_shapes, shape_type, Argument(tuple_type, packed))

    def _allocate_output(self, shape: Argument) -> Argument:
        array_type = types.Array(self._draw.result_type.dtype, len(shape.type), "C")
        dtype = Argument(types.DType(array_type.dtype), self._context.get_dummy_value())
        return self._call_function(_allocate_array, array_type, shape, dtype)

    def _validate_output_shape(self, out: Argument, shape: Argument) -> None:
        builder = self._builder
        for axis in range(out.type.ndim):
            lengths = (builder.extract_value(x.value, axis) for x in (shape, self._get_shape(out)))
            with cgutils.if_unlikely(builder, builder.icmp_signed("!=", *lengths)):
                message = "size must equal the shape of out"
                self._context.call_conv.return_user_exc(builder, ValueError, (message,))

    def _iterate_indices(self, array: Argument) -> Any:
        shape = cgutils.unpack_tuple(self._builder, self._get_array(array).shape, array.type.ndim)
        return cgutils.loop_nest(self._builder, shape, WORD)

    def _draw_elements(self, parameters: list[Argument], out: Argument, emit_cleanup: Any) -> None:
        """Draw the elements one by one, in C order. A failure restores the offset."""
        builder, generator = self._builder, self._generator
        drawn_count = cgutils.alloca_once_value(builder, WORD(0))

        def emit_rollback() -> None:
            generator.rewind_offset(builder.load(drawn_count))
            emit_cleanup()

        with self._iterate_indices(out) as indices:
            words = self._load_words(parameters, indices)
            sample = generator.draw_sample(self._draw.spec, words, "draw_element", emit_rollback)
            builder.store(sample, self._get_element_pointer(out, indices), align=1)
            builder.store(builder.add(builder.load(drawn_count), WORD(1)), drawn_count)

    def _fill_with_scalars(self, out: Argument, emit_cleanup: Any) -> None:
        builder, array = self._builder, self._get_array(out)
        # An empty array also takes the kernel's function, which validates the parameters.
        last_index = builder.sub(array.nitems, WORD(1))
        is_small = builder.icmp_unsigned("<", last_index, WORD(_MIN_KERNEL_SIZE - 1))
        with builder.if_else(is_small) as (small_block, large_block):
            with small_block:
                self._draw_elements(self._parameters, out, emit_cleanup)
            with large_block:
                destination = builder.ptrtoint(array.data, WORD), array.nitems
                name, words = f"fill {self._draw.spec}", self._load_words(self._parameters)
                self._generator.call_native(name, words, destination, emit_cleanup)

    def _broadcast_argument(self, parameter: Argument, shape: Argument) -> Argument:
        if not isinstance(parameter.type, types.Array):
            return parameter
        view_type = parameter.type.copy(ndim=len(shape.type), layout="A", readonly=True)
        view = self._call_function(_broadcast_parameter, view_type, parameter, shape)
        # The caller keeps the memory alive, so no later failure has to release the view.
        self._context.nrt.decref(self._builder, *view)
        return view

    def _draw_array(self) -> Any:
        context, builder, out = self._context, self._builder, self._draw.out
        shape = self._resolve_shape()
        if out:
            self._validate_output_shape(out, shape)
        parameters = [self._broadcast_argument(x, shape) for x in self._parameters]
        has_arrays = any(isinstance(x.type, types.Array) for x in parameters)
        release_claim = self._generator.release_shared_claim
        if out and out.type.layout == "C" and not has_arrays:
            self._fill_with_scalars(out, release_claim)
            release_claim()
            return impl_ret_borrowed(context, builder, *out)
        # `out` may overlap a parameter, so it receives a copy of the finished samples.
        samples = self._allocate_output(shape)
        release_samples = partial(context.nrt.decref, builder, *samples)

        def emit_cleanup() -> None:
            release_claim()
            release_samples()

        if has_arrays:
            self._draw_elements(parameters, samples, emit_cleanup)
        else:
            self._fill_with_scalars(samples, emit_cleanup)
        release_claim()
        if not out:
            return samples.value
        with self._iterate_indices(out) as indices:
            source, destination = (self._get_element_pointer(x, indices) for x in (samples, out))
            builder.store(builder.load(source), destination, align=1)
        release_samples()
        return impl_ret_borrowed(context, builder, *out)

    def emit_draw(self) -> Any:
        result_type = self._draw.result_type
        if isinstance(result_type, types.Array):
            return self._draw_array()
        sample = self._generator.draw_sample(self._draw.spec, self._load_words(self._parameters))
        return self._context.data_model_manager[result_type].from_data(self._builder, sample)
