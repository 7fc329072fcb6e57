"""The elementwise kernel for a few elements, each of which one worker computes with scalar code."""

from isorand._core.dsl import Value, emit_if_else
from isorand._core.dsl.memory import scatter_lanes
from isorand._core.engines.counter_layout import PhiloxStream, PositionWordSource
from isorand._core.engines.sampling_context import ExactContext
from isorand._core.kernels.argument_block import ArgumentReader, ElementwiseKernelSpec, Header
from isorand._core.kernels.array_access import ArrayArgument
from isorand._core.kernels.error_reporting import report_error
from isorand._core.kernels.parameters import ParameterArguments, sample_distribution
from isorand._core.kernels.target import KernelTarget
from isorand._core.math.casts import get_invalid_sentinel


def compute_one_element(
    spec: ElementwiseKernelSpec,
    target: KernelTarget,
    header: Header,
    reader: ArgumentReader,
    index: Value,
) -> None:
    """Take the argument block of `spec`, with one run of positions and `items_per_worker` = 1.

    Without a loop over elements, LLVM cannot hoist the set-up of regimes that are not taken.
    """
    dtype = spec.out.dtype
    address = ArrayArgument(reader, spec.out, target).get_address(index)
    parameters = ParameterArguments(reader, spec, target)
    values, is_valid = parameters.load_values(lambda array: array.gather_elements(index))

    def store_sample() -> None:
        words = PositionWordSource(PhiloxStream(header.key, header.c3), header.position + index)
        sampler_context = ExactContext(words, dtype, spec.compute_type)
        scatter_lanes(address, sample_distribution(spec.distribution, sampler_context, values))

    emit_if_else(
        is_valid, store_sample, lambda: scatter_lanes(address, get_invalid_sentinel(dtype))
    )
    report_error(target, header, ~is_valid, index)
