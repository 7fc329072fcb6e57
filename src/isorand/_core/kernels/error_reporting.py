"""Reporting an invalid parameter from a kernel to the host."""

from isorand._core.dsl import U64, Value, emit_if, minimum, where
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.vectors import reduce_lanes
from isorand._core.kernels.argument_block import Header
from isorand._core.kernels.target import KernelTarget


def report_error(target: KernelTarget, header: Header, is_invalid: Value, index: Value) -> None:
    """Record the lowest `index` among the invalid lanes, unless `header.error_address` is 0."""
    with emit_if(reduce_any(is_invalid) & (header.error_address != 0), likely=False):
        target.record_error_index(
            header.error_address,
            reduce_lanes(where(is_invalid, index.convert_to(U64), -1), minimum),
        )
