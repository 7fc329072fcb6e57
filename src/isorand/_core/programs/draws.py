"""One draw of a program: by the fast path, by the exact path, or by both.

The exact path is a function that all draws of one distribution and dtype share.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.distributions.base import Distribution
from isorand._core.dsl import (
    BOOL,
    U32,
    Type,
    Value,
    Variable,
    apply_mask,
    constant,
    emit_if,
    emit_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.control import mask_active_lanes, reduce_any
from isorand._core.dsl.trace import trace_function
from isorand._core.dsl.values import count_trailing_zeros
from isorand._core.dsl.vectors import extract_lane, make_constant_vector, select_lane
from isorand._core.dtypes import DType
from isorand._core.engines.counter_layout import GroupWordSource, PhiloxStream, PositionWordSource
from isorand._core.engines.draw_layout import StepWordSource, select_position
from isorand._core.engines.sampling_context import ExactContext, FastPathContext, SamplingContext
from isorand._core.kernels.parameters import sample_distribution, widen_number


def _convert_to_bit_set(mask: Value) -> Value:
    """Return an unsigned integer whose bit i is lane i of `mask`."""
    packed_mask = get_current_trace().target.pack_mask(mask)
    if packed_mask.type != BOOL:
        return packed_mask
    bits = (extract_lane(mask, i).convert_to(U32) << i for i in range(mask.lane_count))
    return reduce(operator.or_, bits)


class Draw(NamedTuple):
    distribution: Distribution
    dtype: DType
    step_index: Value | None  # as for `StepWordSource`
    parameters: Sequence[Value]  # in their own types

    def _emit_sampler(self, context: SamplingContext) -> Value:
        kinds = self.distribution.parameters.values()
        values = list(map(widen_number, self.parameters, kinds))
        result = sample_distribution(self.distribution, context, values)
        return result.broadcast_lanes(get_current_trace().lane_count)

    @property
    def _compute_type(self) -> Type:
        return self.distribution.get_compute_type(self.dtype)

    def emit_fast_path(self, words: GroupWordSource) -> tuple[Value, Value]:
        """Return the samples, and the mask of the lanes that need the exact path, packed."""
        step_words = StepWordSource(words, self.step_index)
        context = FastPathContext(step_words, self.dtype, self._compute_type)
        return self._emit_sampler(context), context.fallback_mask.get_value()

    def _call_exact_path(self, words: PositionWordSource, mask: Value) -> Value:
        """Return the samples of the lanes of `mask`, which may have any lane count."""
        step_indices = [] if self.step_index is None else [self.step_index]
        arguments = [mask, words.position, *words.stream, *self.parameters, *step_indices]
        suffixes = [x.type.kind + x.type.get_intrinsic_suffix(x.lane_count) for x in arguments]
        name, trace = (
            ".".join([self.distribution.name, self.dtype.name, *suffixes]),
            get_current_trace(),
        )
        callee = trace.function.module.globals.get(name) or self._define_function(name, arguments)
        node = trace.builder.call(callee, [x.ir for x in arguments], cconv="fastcc")
        return Value(node, self.dtype.storage_type, words.position.lane_count)

    def _define_function(self, name: str, arguments: Sequence[Value]) -> Any:
        outer_trace, lane_count = get_current_trace(), arguments[1].lane_count
        return_type = self.dtype.storage_type.to_llvm(lane_count)
        signature = ir.FunctionType(return_type, [x.ir.type for x in arguments])
        function = ir.Function(outer_trace.function.module, signature, name)
        function.linkage, function.calling_convention = "internal", "fastcc"
        function.attributes.add("noinline")
        with trace_function(function, outer_trace.target) as trace:
            trace.lane_count, trace.is_outlining = lane_count, True
            trace.outlined_functions = outer_trace.outlined_functions
            mask, position, key, c3, *parameters = (
                Value(node, x.type, x.lane_count)
                for node, x in zip(function.args, arguments, strict=True)
            )
            step_index = None if self.step_index is None else parameters.pop()
            draw = self._replace(step_index=step_index, parameters=parameters)
            words = PositionWordSource(PhiloxStream(key, c3), position)
            step_words = StepWordSource.with_retry_blocks(words, step_index)
            with apply_mask(mask):
                context = ExactContext(step_words, self.dtype, self._compute_type)
                result = draw._emit_sampler(context)
            trace.builder.ret(result.ir)
        return function

    def emit_both_paths(self, words: GroupWordSource) -> Value:
        """Return the samples. Each lane that the fast path defers takes the exact path alone.

        Such lanes are too rare to fill a vector, and scalar code has the shortest latency.
        """
        trace = get_current_trace()
        samples, fallback_mask = self.emit_fast_path(words)
        result = Variable.from_value(samples)
        is_deferred = trace.target.unpack_mask(fallback_mask, trace.lane_count)
        with emit_if(reduce_any(is_deferred), likely=False):
            pending = Variable.from_value(_convert_to_bit_set(is_deferred))
            with emit_loop() as exit_loop_unless:
                lane = count_trailing_zeros(pending.get_value()).convert_to(U32)
                sample = self.emit_exact_lane(words, lane)
                is_selected = make_constant_vector(range(trace.lane_count), U32) == lane
                result.set_value(where(is_selected, sample, result.get_value()))
                pending.set_value(pending.get_value() & (pending.get_value() - 1))
                exit_loop_unless(pending.get_value() != 0)
        return result.get_value()

    def emit_exact_lane(self, words: GroupWordSource, lane: Value) -> Value:
        """Return the scalar sample of the U32 `lane`, by the exact path."""
        draw = self._replace(parameters=[select_lane(x, lane) for x in self.parameters])
        return draw._call_exact_path(select_position(words, lane), constant(True, BOOL))

    def emit_exact_path(self, words: PositionWordSource) -> Value:
        """Return the samples of the active lanes, by the exact path."""
        mask = mask_active_lanes(constant(True, BOOL)).broadcast_lanes(words.position.lane_count)
        return self._call_exact_path(words, mask)
