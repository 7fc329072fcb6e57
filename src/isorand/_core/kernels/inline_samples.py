"""The sample at a given stream, position and parameters, for inlining into a user's own code.

No host has validated the parameters, so every constraint is evaluated here. The functions emit into
the current trace, for any target, and need a current engine. Parameters may have any numeric type.
"""

from collections.abc import Sequence
from typing import NamedTuple

from isorand._core.distributions.base import Distribution
from isorand._core.dsl import Type, Value, Variable, apply_mask, emit_if, get_current_trace
from isorand._core.dtypes import DType
from isorand._core.engines.counter_layout import WordSource
from isorand._core.engines.sampling_context import ExactContext, FastPathContext
from isorand._core.kernels.parameters import evaluate_constraints, sample_distribution, widen_number
from isorand._core.math.casts import get_invalid_sentinel


class Attempt(NamedTuple):
    """The fast path's result. The exact path replaces a sample if either flag is set."""

    samples: Value
    is_deferred: Value  # for each lane
    defers_all: Value  # a scalar: the parameters are invalid, or in a regime that is not inlined


class _InlineContext(FastPathContext):
    """`outer_mask` only ends the loops of an attempt that defers all lanes, so flags omit it."""

    has_costly_fallbacks = True
    outer_mask: Value | None = None

    def defer_lanes(self, mask: Value) -> None:
        trace = get_current_trace()
        active_mask = trace.active_mask
        trace.active_mask = None if active_mask is self.outer_mask else active_mask
        super().defer_lanes(mask)
        trace.active_mask = active_mask


class InlineSampler(NamedTuple):
    """Emits samples of `distribution`, in the storage type of `dtype`."""

    distribution: Distribution
    dtype: DType

    def _widen_parameters(self, parameters: Sequence[Value]) -> list[Value]:
        kinds = self.distribution.parameters.values()
        return [widen_number(x, kind) for x, kind in zip(parameters, kinds, strict=True)]

    def _get_compute_type(self) -> Type:
        return self.distribution.get_compute_type(self.dtype)

    def validate_parameters(self, parameters: Sequence[Value]) -> Value:
        """Return whether `parameters` satisfy all of the distribution's constraints."""
        values = self._widen_parameters(parameters)
        return evaluate_constraints(self.distribution, self.dtype, values)

    def emit_exact_path(self, words: WordSource, parameters: Sequence[Value]) -> Value:
        """Return the sample at one position, or the invalid sentinel: NaN, -1 or False."""
        result = Variable.from_value(get_invalid_sentinel(self.dtype))
        with emit_if(self.validate_parameters(parameters)):
            context = ExactContext(words, self.dtype, self._get_compute_type())
            values = self._widen_parameters(parameters)
            result.set_value(sample_distribution(self.distribution, context, values))
        return result.get_value()

    def emit_first_attempt(self, words: WordSource, parameters: Sequence[Value]) -> Attempt:
        """Emit the fast path, for scalar `parameters`. `words` supplies no retry block."""
        trace, values = get_current_trace(), self._widen_parameters(parameters)
        defers_all = ~self.validate_parameters(parameters)
        context = _InlineContext(words, self.dtype, self._get_compute_type())
        if self.distribution.describe_discrete:
            # Inline, the rare regime of huge variances would raise the caller's register count.
            context.regime = "moderate"
            is_large = self.distribution.describe_discrete(*values).has_large_variance()
            defers_all = defers_all | is_large
        with apply_mask(~defers_all):
            context.outer_mask = trace.active_mask
            result = sample_distribution(self.distribution, context, values)
        is_deferred = trace.target.unpack_mask(context.fallback_mask.get_value(), trace.lane_count)
        return Attempt(result.broadcast_lanes(trace.lane_count), is_deferred, defers_all)

    def emit_fast_path(self, words: WordSource, parameters: Sequence[Value]) -> tuple[Value, Value]:
        """Return the first attempt's samples, and the mask of lanes that need the exact path."""
        samples, is_deferred, defers_all = self.emit_first_attempt(words, parameters)
        return samples, is_deferred | defers_all
