"""MRG32k3a: L'Ecuyer, Operations Research 47(1), 1999, with cuRAND's seeding.

The state is the last three terms of two recurrences, oldest first. Each modulus is just below 2^32,
so a product is reduced by adding (2^32 - modulus) times its high word to its low word.
"""

from functools import cache

import numpy as np

from isorand._core.dsl import U32, U64, Value, Variable, emit_range_loop, where
from isorand._core.engines.jump_ahead import EngineState, JumpableEngine, declare_constant_buffer
from isorand._core.engines.philox import LOW_32_MASK

M1, M2 = 2**32 - 209, 2**32 - 22853
# The recurrences' multipliers. A13 and A23, which multiply the oldest terms, are negated.
A12, A13, A21, A23 = 1403580, 810728, 527612, 1370589
# Exceeds the highest set bit of any subsequence's starting offset.
JUMP_MATRIX_COUNT = 96

# cuRAND's constants for scrambling the low (A) and high (B) words of the seed.
_SEED_SALT_A, _SEED_SALT_B = 0x55555555, 0xAAAAAAAA
_DEFAULT_STATE_WORD = 12345


def initialize_state(seed: int) -> list[int]:
    a, b = (seed & LOW_32_MASK ^ _SEED_SALT_A, seed >> 32 ^ _SEED_SALT_B) if seed else (1, 1)
    x, y = (
        [_DEFAULT_STATE_WORD * k % M1 for k in (a, b, a)],
        [_DEFAULT_STATE_WORD * k % M2 for k in (b, a, b)],
    )
    if not (any(x) and any(y)):
        raise ValueError(f"seed {seed:#x} gives one of MRG32k3a's recurrences an all-zero state")
    return x + y


def _reduce_partially(p: Value, modulus: int) -> Value:
    """Return a smaller U64 that is congruent to `p` modulo `modulus`."""
    return (p >> 32) * (2**32 - modulus) + (p & LOW_32_MASK)


def _reduce_modulo(p: Value, modulus: int) -> Value:
    """Return `p % modulus` as a U32.

    With complement = 2^32 - modulus, this requires (p >> 32) * complement < 2^32 - 2 * complement.
    """
    complement, low = 2**32 - modulus, p.convert_to(U32)
    r = (p >> 32).convert_to(U32) * complement + low
    return where((r < low) | (r >= modulus), r + complement, r)


def advance_state(state: EngineState, _: Value) -> tuple[EngineState, list[Value]]:
    """Return the next state and its output word, the combined value z in [1, M1]."""
    x0, x1, x2, y0, y1, y2 = state
    x = _reduce_modulo(x1.convert_to(U64) * A12 + (M1 - x0).convert_to(U64) * A13, M1)
    y = _reduce_modulo(
        _reduce_partially(y2.convert_to(U64) * A21 + (M2 - y0).convert_to(U64) * A23, M2), M2
    )
    return (x1, x2, x, y1, y2, y), [where(x > y, x - y, x - y + M1)]


@cache
def _compute_jump_matrices() -> list[list[int]]:
    """Return both recurrences' transition matrices to the power 2^k, as one row for each k."""
    first = np.array([[0, 1, 0], [0, 0, 1], [M1 - A13, A12, 0]], object)
    second = np.array([[0, 1, 0], [0, 0, 1], [M2 - A23, 0, A21]], object)
    rows = []
    for _ in range(JUMP_MATRIX_COUNT):
        rows.append([*first.flat, *second.flat])
        first, second = first @ first % M1, second @ second % M2
    return rows


def jump_state(state: EngineState, k: Value, _: Value) -> EngineState:
    """Return `state` advanced by 2^k steps."""
    matrices = declare_constant_buffer("mrg32k3a_jumps", _compute_jump_matrices())
    result = [Variable.from_value(term) for term in state]
    # A run-time loop compiles in a third of the time of the unrolled code.
    with emit_range_loop(k * 6, k * 6 + 3) as row:
        for offset, modulus in ((0, M1), (3, M2)):
            a, b, c = (
                _reduce_partially(
                    matrices.load_value(3 * (row + offset) + i).convert_to(U64)
                    * term.convert_to(U64),
                    modulus,
                )
                for i, term in enumerate(state[offset : offset + 3])
            )
            result[offset].set_value(result[offset + 1].get_value())
            result[offset + 1].set_value(result[offset + 2].get_value())
            result[offset + 2].set_value(
                _reduce_modulo(_reduce_partially(a + b + c, modulus), modulus)
            )
    return [term.get_value() for term in result]


MRG32K3A = JumpableEngine(
    "mrg32k3a",
    initialize_state,
    advance_state,
    jump_state,
    log2_spacing=76,
    rows_per_segment=128,
    rotation_period=3,
)
