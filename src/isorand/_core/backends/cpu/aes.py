"""AES rounds with the instructions of x86-64 (AES-NI and VAES) and of AArch64.

Blocks and round keys are U64 vectors with two lanes for each 128-bit block.
"""

from collections.abc import Sequence

from isorand._core.backends.cpu.scheduling import MAX_BARRIER_REGISTERS, insert_register_barrier
from isorand._core.dsl import U8, U64, Value, get_current_trace
from isorand._core.dsl.vectors import bitcast_vector, concatenate_lanes, shuffle_lanes, split_lanes

AES_BLOCK_BITS = 128


def _call_intrinsic(name: str, *operands: Value) -> Value:
    first, nodes = operands[0], [operand.ir for operand in operands]
    node = get_current_trace().call_function(f"llvm.{name}", first.ir.type, nodes)
    return Value(node, first.type, first.lane_count)


def _apply_x86_step(state: Value, key: Value, step: int, round_count: int) -> Value:
    """`aesenc` adds its key at the end of a round, so step 0 only adds the first key."""
    if step == 0:
        return state ^ key
    name = "aesenclast" if step == round_count else "aesenc"
    suffix = "" if state.lane_count == 2 else f".{64 * state.lane_count}"
    return _call_intrinsic(f"x86.aesni.{name}{suffix}", state, key)


def _apply_aarch64_step(state: Value, key: Value, step: int, round_count: int) -> Value:
    """`aese` adds its key at the start of a round, so the last step only adds the last key."""
    if step == round_count:
        return state ^ key
    state = _call_intrinsic("aarch64.crypto.aese", *(bitcast_vector(x, U8) for x in (state, key)))
    if step < round_count - 1:
        state = _call_intrinsic("aarch64.crypto.aesmc", state)
    return bitcast_vector(state, U64)


def _encrypt_registers(
    states: Sequence[Value], round_keys: Sequence[Sequence[Value]], steps: range, is_x86: bool
) -> Sequence[Value]:
    """`round_keys[i][j]` is key `i` of register `j`."""
    apply_step = _apply_x86_step if is_x86 else _apply_aarch64_step
    for step in steps:
        pairs = zip(states, round_keys[step], strict=True)
        states = [apply_step(state, key, step, len(round_keys) - 1) for state, key in pairs]
        # LLVM would emit all rounds of one register before the next one's, and each would stall.
        if is_x86 and step > 0 and len(states) > 1:
            states = insert_register_barrier(states)
    return states


def encrypt_aes_blocks(
    blocks: Value, round_keys: Sequence[Value], steps: range, register_bits: int, is_x86: bool
) -> Value:
    """Implement `TargetIntrinsics.encrypt_aes_blocks` with registers of up to `register_bits`."""
    register_count = max(64 * blocks.lane_count // register_bits, 1)
    states = split_lanes(blocks, register_count)
    keys = [
        split_lanes(key, register_count)
        if key.lane_count == blocks.lane_count
        else [shuffle_lanes([0, 1] * (states[0].lane_count // 2), key)] * register_count
        for key in round_keys
    ]
    results: list[Value] = []
    for start in range(0, register_count, MAX_BARRIER_REGISTERS):
        group = slice(start, start + MAX_BARRIER_REGISTERS)
        results += _encrypt_registers(states[group], [x[group] for x in keys], steps, is_x86)
    return concatenate_lanes(results)
