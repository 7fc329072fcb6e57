"""The elementwise kernel of a user-defined sampler, which may fail and have several results."""

from collections.abc import Callable
from copy import copy

from isorand._core.dsl import F64, U64, Value, Variable, constant, emit_if, get_current_trace
from isorand._core.dsl.memory import Buffer, scatter_lanes
from isorand._core.engines.sampling_context import ExactContext, FastPathContext
from isorand._core.kernels.argument_block import NO_ERROR_INDEX, Header
from isorand._core.kernels.array_access import ArrayArgument
from isorand._core.kernels.elementwise import ElementwiseKernel
from isorand._core.kernels.error_reporting import report_error
from isorand._core.kernels.target import FallbackQueue
from isorand._core.programs.distribution import ProgramDistribution
from isorand._core.programs.emission import FAILURE_CODE_BITS, emit_samples, encode_failure

# Without a limit, ptxas adds the registers of the rare exact paths to those of the loops, and one
# or two blocks fill a multiprocessor. Under these, it spills mostly around those paths.
_MAX_REGISTERS, _WIDE_MAX_REGISTERS = 80, 128


def has_earlier_failure(header: Header, index: Value) -> Value:
    """Return whether some thread has reported the failure of a sample before `index`."""
    error_word = Variable.from_value(constant(NO_ERROR_INDEX, U64))
    with emit_if(header.error_address != 0):
        error_buffer = Buffer.from_address(header.error_address, U64)
        error_word.set_value(error_buffer.load_value(0, volatile=True))
    return error_word.get_value() >> FAILURE_CODE_BITS < index.convert_to(U64)


class SamplerKernel(ElementwiseKernel):
    _distribution: ProgramDistribution
    _supports_batches = False  # a program's draws select their counters at run time

    def emit_kernel(self) -> None:
        if self._distribution.program.is_expensive:
            is_wide = self._compute_type == F64 or self._distribution.has_high_register_pressure
            self._target.limit_registers(_WIDE_MAX_REGISTERS if is_wide else _MAX_REGISTERS)
        super().emit_kernel()

    def _get_outputs(self) -> list[ArrayArgument]:
        """Return the array of each result. The last parameter is the distance between them."""
        outputs = [self._out]
        for _ in range(1, self._distribution.program.result_count):
            result_stride = self._parameters.sources[-1]
            assert isinstance(result_stride, Value)
            outputs.append(copy(outputs[-1]))
            outputs[-1].start = outputs[-1].start + result_stride.convert_to(U64)
        return outputs

    def _get_active_mask(self, indices: Value, valid: Value | None) -> Value | None:
        """After a failure the call raises, so later samples need not run to the iteration limit."""
        program = self._distribution.program
        if not program.has_unbounded_loops:
            return valid if program.is_expensive else None
        is_needed = ~has_earlier_failure(self._header, indices)
        return is_needed if valid is None else is_needed & valid

    def _report_failures(self, indices: Value, failure_codes: Value | None) -> None:
        if failure_codes is not None:
            error_words = encode_failure(indices, failure_codes)
            report_error(self._target, self._header, failure_codes != 0, error_words)

    def _compute_step(
        self, item: Value, regime: str, fallback_queue: FallbackQueue
    ) -> Callable[[], None]:
        if self._parameters.array_names:
            item = self._target.prevent_hoisting(item, item)
        words, step = self._indexer.locate_step(item, get_current_trace().lane_count)
        valid = step.valid[0] if step.valid else None
        context = FastPathContext(words, self._dtype, self._compute_type)
        values, _ = self._parameters.load_values(lambda array: array.load_step(step))
        mask = self._get_active_mask(step.indices, valid)
        results, failure_codes = emit_samples(
            self._distribution, self._target, context, values, mask
        )

        def commit_step() -> None:
            self._indexer.store_step(step, results[0])
            for output, result in zip(self._get_outputs()[1:], results[1:], strict=True):
                output.store_step(step, result)
            self._report_failures(step.indices, failure_codes)
            fallback_queue.add_items(item, context.fallback_mask.get_value(), valid)

        return commit_step

    def _emit_exact_path(self, items: Value) -> None:
        get_current_trace().lane_count, get_current_trace().is_outlining = items.lane_count, True
        words, indices = self._indexer.locate_element(items)
        context = ExactContext(words, self._dtype, self._compute_type)
        values, _ = self._parameters.load_values(lambda array: array.gather_elements(indices))
        results, failure_codes = emit_samples(
            self._distribution, self._target, context, values, self._get_active_mask(indices, None)
        )
        for output, result in zip(self._get_outputs(), results, strict=True):
            scatter_lanes(output.get_address(indices), result)
        self._report_failures(indices, failure_codes)
