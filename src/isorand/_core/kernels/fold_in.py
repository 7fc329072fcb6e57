"""Child stream derivation as a kernel, so that `fold_in` runs on the device of its arguments."""

from isorand._core.distributions.base import Constraint, ParameterKind
from isorand._core.dsl import BOOL, U64, Value, constant, emit_if, minimum
from isorand._core.dsl.memory import scatter_lanes
from isorand._core.dsl.vectors import make_constant_vector
from isorand._core.dtypes import INT64
from isorand._core.engines.block_engine import get_current_engine
from isorand._core.engines.counter_layout import PhiloxStream, derive_child_stream
from isorand._core.kernels.offset_reservation import restart_device_offset
from isorand._core.kernels.parameters import widen_parameter
from isorand._core.kernels.rows import ElementsArgument
from isorand._core.kernels.tracing import KernelContext

NUMBER_CONSTRAINT = Constraint(
    ("number",), "lie in [-2**63, 2**64)", lambda _, n: (n >= -(2**63)) & (n < 2**64)
)

Operand = ElementsArgument | Value


def derive_streams(
    context: KernelContext,
    out: Value,
    key: Operand,
    c3: Operand,
    number: Operand,
    next_number: Operand | None,
    domain: Value,
    generator_state: Value | None,
) -> None:
    """Write the key and c3 of child `number`, or of its child `next_number`, for each work item.

    In a CUDA graph, it also restarts the offset of the children's `generator_state`.
    """
    if generator_state is not None:
        with emit_if((context.worker_id == 0) & (context.target.get_thread_id() == 0)):
            restart_device_offset(generator_state)
    lane_count = context.target.get_lane_count(1)
    with context.iterate_items(lane_count) as first:
        # The lanes past the end repeat the last item.
        item = minimum(first + make_constant_vector(range(lane_count), U64), context.stop - 1)
        is_valid = constant(True, BOOL)

        def read_operand(operand: Operand) -> Value:
            nonlocal is_valid
            if isinstance(operand, Value):
                return operand
            element = operand.gather_elements(item)
            value = widen_parameter(element, operand.dtype, ParameterKind.INTEGER)
            if operand.dtype.kind == "f":
                is_valid = is_valid & NUMBER_CONSTRAINT.predicate(INT64, value)
            return value.convert_to(U64)

        stream = PhiloxStream(read_operand(key), read_operand(c3))
        for index in (read_operand(x) for x in (number, next_number) if x is not None):
            stream = derive_child_stream(stream, index, domain, get_current_engine())
        for i, word in enumerate(stream):
            scatter_lanes(out + 16 * item + 8 * i, word)
        context.report_error(~is_valid, item)
