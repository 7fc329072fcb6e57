"""Kernels that reserve positions from an offset in GPU memory, which graph replays advance.

Each is launched as an `IndirectStateKernel` whose state is the `DeviceGeneratorState`. Its
arguments are the address of the draw's `PhiloxState`, the address of the generator's state, and the
number of positions.
"""

from llvmlite import ir

from isorand._core.dsl import U64, Value, emit_if, get_current_trace
from isorand._core.dsl.memory import compare_exchange, load_value, store_value, update_atomically
from isorand._core.kernels.argument_block import PhiloxState
from isorand._core.kernels.tracing import KernelContext

POSITION_BYTE_OFFSET = 8 * PhiloxState._fields.index("position")
# The word after a generator's `PhiloxState`: its offset after the graph that derives its keys.
RESTART_POSITION_BYTE_OFFSET = 8 * len(PhiloxState._fields)


def restart_device_offset(generator_state: Value) -> None:
    position = load_value(generator_state + RESTART_POSITION_BYTE_OFFSET, U64, align=8)
    store_value(generator_state + POSITION_BYTE_OFFSET, position, align=8)


def reserve_device_offsets(context: KernelContext) -> None:
    """Advance the generator's offset by `position_count`, and write `draw_state`.

    The update is atomic, because other CUDA streams may reserve concurrently.
    """
    draw_state, generator_state, position_count = (context.reader.read_word() for _ in range(3))
    with emit_if(context.target.create_thread_block().is_first_thread()):
        position = update_atomically("add", generator_state + POSITION_BYTE_OFFSET, position_count)
        with emit_if(position_count > ~position, likely=False):
            # A graph replay cannot raise, and a wrapped offset would repeat the stream.
            get_current_trace().call_function("llvm.trap", ir.VoidType(), [])
        for i, word in enumerate(PhiloxState(context.header.key, context.header.c3, position)):
            store_value(draw_state + 8 * i, word, align=8)


def rollback_device_offsets(context: KernelContext) -> None:
    """Undo the reservation in `draw_state`, unless a later reservation has followed it."""
    draw_state, generator_state, position_count = (context.reader.read_word() for _ in range(3))
    with emit_if(context.target.create_thread_block().is_first_thread()):
        position = load_value(draw_state + POSITION_BYTE_OFFSET, U64, align=8)
        compare_exchange(
            generator_state + POSITION_BYTE_OFFSET, position + position_count, position
        )
