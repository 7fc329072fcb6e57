"""A test method with two kernel launches and a workspace, for the tests of plans and CUDA graphs.

`install_method` adds it as `Generator.staged`. Each output element is its position plus the key.
"""

from contextlib import contextmanager

import isorand
from isorand._core.dispatch.dispatcher import create_dispatcher
from isorand._core.dsl import U64, emit_if, emit_range_loop
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dtypes import INT64
from isorand._core.kernels.tracing import CustomKernelSpec
from isorand._core.operations import registry
from isorand._core.operations.operation import Operation

_ITEMS_PER_WORKER = 4


def write_positions(context):
    out = context.reader.read_word()
    with (
        emit_if(context.target.create_thread_block().is_first_thread()),
        emit_range_loop(context.start, context.stop) as i,
    ):
        store_value(out + 8 * i, context.header.position + i, align=8)


def _add_key(context):
    out, positions = context.reader.read_word(), context.reader.read_word()
    with (
        emit_if(context.target.create_thread_block().is_first_thread()),
        emit_range_loop(context.start, context.stop) as i,
    ):
        position = load_value(positions + 8 * i, U64, align=8)
        store_value(out + 8 * i, position + context.header.key, align=8)


class _StagedOperation(Operation):
    name = "staged"

    def __init__(self):
        self.parameters = {}

    def infer_output(self, call):
        return call.infer_output(call.select_dtype([INT64]), {})

    def add_launches(self, builder, arguments):
        out = builder.out
        positions = builder.allocate_workspace(out.shape, INT64)
        for body, words in [
            (write_positions, [positions.address]),
            (_add_key, [out.address, positions.address]),
        ]:
            builder.add_launch(CustomKernelSpec(body), words, out.size, _ITEMS_PER_WORKER)


@contextmanager
def install_method():
    operation = _StagedOperation()
    dispatcher = create_dispatcher(operation)

    def draw_staged(self, size=None, *, dtype=None, out=None, cuda_stream=None):
        return dispatcher(self._state, size, dtype, out, None, cuda_stream, True)

    isorand.Generator.staged, registry.OPERATIONS["staged"] = draw_staged, operation
    registry.get_method_signatures.cache_clear()
    try:
        yield
    finally:
        del isorand.Generator.staged, registry.OPERATIONS["staged"]
        registry.get_method_signatures.cache_clear()
