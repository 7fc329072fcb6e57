"""Philox's rounds as AVX2 inline assembly, for long runs of blocks with one key.

Three independent states hide a round's latency. They take 12 of the 16 registers, so the round keys
are memory operands. LLVM's register allocator spills states instead, and its code takes a fifth
longer.
"""

from collections.abc import Sequence

from llvmlite import ir

from isorand._core.dsl import U32, Value, constant, get_current_trace
from isorand._core.dsl.memory import Buffer
from isorand._core.engines.philox import (
    PHILOX_KEY_A,
    PHILOX_KEY_B,
    PHILOX_ROUND_A,
    PHILOX_ROUND_B,
    PHILOX_ROUND_COUNT,
)

LANE_COUNT, STATE_COUNT = 8, 3
# Half of the products before this round are scalars, which LLVM hoists out of the loop.
FIRST_ASSEMBLY_ROUND = 2
_ROUND_COUNT = PHILOX_ROUND_COUNT - FIRST_ASSEMBLY_ROUND
_REGISTER_BYTES = 32
_TEMPORARY_COUNT = 4  # two products and the two multipliers


def store_round_operands(k0: Value, k1: Value) -> Buffer:
    """Return a buffer of broadcast U32 pairs: the multipliers, then the keys of each round."""
    operands = [constant(PHILOX_ROUND_A, U32), constant(PHILOX_ROUND_B, U32)]
    for round_index in range(FIRST_ASSEMBLY_ROUND, PHILOX_ROUND_COUNT):
        operands += [k1 + round_index * PHILOX_KEY_B, k0 + round_index * PHILOX_KEY_A]
    buffer = Buffer.allocate_on_stack(U32, len(operands) * LANE_COUNT)
    for index, operand in enumerate(operands):
        buffer.store_value(index * LANE_COUNT, operand.broadcast_lanes(LANE_COUNT))
    return buffer


def apply_remaining_rounds(
    states: Sequence[Sequence[Value]], round_operands: Buffer
) -> list[Sequence[Value]]:
    """Apply the rounds from `FIRST_ASSEMBLY_ROUND` on to `STATE_COUNT` states of four words.

    The lanes are ordered as by `philox_simd._multiply_with_lane_swap`.
    """
    builder = get_current_trace().builder
    words = [word.broadcast_lanes(LANE_COUNT).ir for state in states for word in state]
    inputs, output_count = [round_operands.pointer, *words], len(words) + _TEMPORARY_COUNT
    result_type = ir.LiteralStructType([words[0].type] * output_count)
    constraints = ["=&x"] * output_count + ["r", *map(str, range(len(words))), "~{memory}"]
    signature = ir.FunctionType(result_type, [x.type for x in inputs])
    code = ir.InlineAsm(signature, _format_rounds(), ",".join(constraints))
    outputs = builder.call(code, inputs, attrs=("nounwind",))
    results = [Value(builder.extract_value(outputs, i), U32, LANE_COUNT) for i in range(len(words))]
    return [results[start : start + 4] for start in range(0, len(results), 4)]


def _format_rounds() -> str:
    """Return the assembly. Its operands are the states' words, the temporaries and an address."""
    operands = (f"${4 * STATE_COUNT + i}" for i in range(_TEMPORARY_COUNT + 1))
    high, even, *multipliers, address = operands
    instructions = [
        f"vmovaps {i * _REGISTER_BYTES}({address}), {x}" for i, x in enumerate(multipliers)
    ]
    for round_index in range(_ROUND_COUNT):
        for state in range(STATE_COUNT):
            # A round works in place and rotates the words' registers, with a period of 4 rounds.
            c0, c1, c2, c3 = (f"${4 * state + (i + round_index) % 4}" for i in range(4))
            for column, (factor, addend) in enumerate([(c0, c3), (c2, c1)]):
                multiplier = multipliers[column]
                key = f"{(2 * (1 + round_index) + column) * _REGISTER_BYTES}({address})"
                instructions += [
                    f"vpsrlq $$32, {factor}, {high}",
                    f"vpmuludq {multiplier}, {factor}, {even}",
                    f"vpmuludq {multiplier}, {high}, {high}",
                    f"vshufps $$0xDD, {high}, {even}, {high}",
                    f"vpxor {key}, {addend}, {addend}",
                    f"vpmulld {multiplier}, {factor}, {factor}",
                    f"vpxor {high}, {addend}, {addend}",
                ]
    return "\n".join(instructions)
