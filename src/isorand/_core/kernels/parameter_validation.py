"""A kernel that checks array parameters and writes nothing, to precede an in-place draw."""

from isorand._core.dsl import emit_if
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.vectors import make_constant_vector
from isorand._core.kernels.argument_block import ArrayAccess, ElementwiseKernelSpec
from isorand._core.kernels.array_access import ArrayArgument, VectorStep
from isorand._core.kernels.parameters import ParameterArguments
from isorand._core.kernels.tracing import KernelContext

_GPU_LOAD_BYTES = 16  # the widest load of one thread


def validate_parameters(
    context: KernelContext, spec: ElementwiseKernelSpec, index_access: ArrayAccess | None
) -> None:
    """Report the lowest index whose parameters violate a constraint. A work item is one element.

    The arguments are those of the elementwise kernel of `spec`. With `index_access`, an array of
    the index to report for each work item follows them.
    """
    target, index_type = context.target, spec.index_type
    ArrayArgument(context.reader, spec.out, target)  # only the launcher uses the output's address
    parameters = ParameterArguments(context.reader, spec, target)
    reported_indices = index_access and ArrayArgument(context.reader, index_access, target)
    lane_count = max(target.get_lane_count(4), min(_GPU_LOAD_BYTES // spec.out.dtype.itemsize, 8))
    stop, stride = context.stop.convert_to(index_type), target.thread_count * lane_count
    with context.iterate_items(lane_count) as item:
        first = item.convert_to(index_type)
        indices = first + make_constant_vector(range(lane_count), index_type)
        valid = indices < stop, first + lane_count <= stop
        step = VectorStep(first, indices, valid=valid, ahead=(stride, first + stride < stop))
        _, is_valid = parameters.load_values(lambda array: array.load_step(step))
        with emit_if(reduce_any(~is_valid), likely=False):
            context.report_error(
                ~is_valid & (indices < stop),
                reported_indices.gather_elements(indices) if reported_indices else indices,
            )
