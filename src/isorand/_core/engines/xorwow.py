"""XORWOW: Marsaglia, "Xorshift RNGs", J. Stat. Softw. 8(14), 2003, with cuRAND's seeding.

The state is five xorshift words, whose transition M is linear over GF(2), and a Weyl counter. M^n
equals x^n modulo the minimal polynomial of M, evaluated at x = M (Haramoto et al., 2008). A jump
therefore takes 160 steps, and XORs the states that the polynomial's coefficients select.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate

from isorand._core.dsl import U8, U32, Value, Variable, constant, emit_range_loop, get_current_trace
from isorand._core.engines.jump_ahead import EngineState, JumpableEngine, declare_constant_buffer
from isorand._core.engines.philox import LOW_32_MASK, Word

DEGREE = 160
WEYL_INCREMENT = 362437
LOG2_SPACING, DIGIT_BITS = 67, 4
# The bit offsets of the jump digits: those of a step count, then those of a subsequence index.
DIGIT_SHIFTS = (*range(0, 64, DIGIT_BITS), *range(LOG2_SPACING, LOG2_SPACING + 12, DIGIT_BITS))

# cuRAND's constants for scrambling the low (A) and high (B) words of the seed.
_SEED_SALT_A, _SEED_SALT_B = 0xAAD26B49, 0xF7DCEFDD
_SEED_MULTIPLIER_A, _SEED_MULTIPLIER_B = 1099087573, 2591861531
# Marsaglia's initial state, into which the scrambled seed is mixed.
_V0, _V1, _V2, _V3, _V4 = 123456789, 362436069, 521288629, 88675123, 5783321
_INITIAL_WEYL = 6615241


def initialize_state(seed: int) -> list[int]:
    """Return the state for `seed`, as cuRAND's `curand_init` computes it."""
    a, b = (
        _SEED_MULTIPLIER_A * (seed ^ _SEED_SALT_A),
        _SEED_MULTIPLIER_B * (seed >> 32 ^ _SEED_SALT_B),
    )
    words = (_V0 + a, _V1 ^ a, _V2 + b, _V3 ^ b, _V4 + a)
    return [word & LOW_32_MASK for word in (*words, _INITIAL_WEYL + a + b)]


def _apply_xorshift(v: Sequence[Word]) -> list[Word]:
    t = v[0] ^ v[0] >> 2
    return [v[1], v[2], v[3], v[4], (v[4] ^ v[4] << 4 ^ t ^ t << 1) & LOW_32_MASK]


def advance_state(state: EngineState, _: Value) -> tuple[EngineState, list[Value]]:
    v, d = _apply_xorshift(state[:5]), state[5] + WEYL_INCREMENT
    return [*v, d], [v[4] + d]


def _compute_minimal_polynomial() -> int:
    """Return the minimal polynomial of M, with the coefficient of x^i in bit i.

    It is the first linear dependency among successive states, found by Gaussian elimination.
    """
    v, basis = [1, 0, 0, 0, 0], dict[int, int]()
    for power in range(DEGREE + 1):
        # The low DEGREE + 1 bits record which powers of M were summed to form the row.
        row = sum(word << 32 * i for i, word in enumerate(v)) << (DEGREE + 1) | 1 << power
        while row.bit_length() in basis:
            row ^= basis[row.bit_length()]
        basis[row.bit_length()], v = row, _apply_xorshift(v)
    return row


def _multiply_polynomials(a: int, b: int, modulus: int) -> int:
    """Return the product of the GF(2) polynomials `a` and `b`, modulo `modulus`."""
    total = 0
    for power in reversed(range(DEGREE)):
        total = total << 1 ^ (total >> DEGREE - 1) * modulus ^ (b >> power & 1) * a
    return total


@cache
def _compute_jump_polynomials() -> list[list[int]]:
    """Return x^(digit 2^k) for each k in DIGIT_SHIFTS and each digit, as 32 chunks of 5 bits."""
    multiply, square, rows = (
        partial(_multiply_polynomials, modulus=_compute_minimal_polynomial()),
        0b10,
        [],
    )
    for k in range(DIGIT_SHIFTS[-1] + 1):
        if k in DIGIT_SHIFTS:
            for power in accumulate([square] * (2**DIGIT_BITS - 1), multiply, initial=1):
                rows.append([power >> offset & 31 for offset in range(0, DEGREE, 5)])
        square = multiply(square, square)
    return rows


def jump_state(state: EngineState, k: Value, digit: Value) -> EngineState:
    """Return `state` advanced by `digit * 2^k` steps, for a `k` in DIGIT_SHIFTS."""
    polynomials = declare_constant_buffer("xorwow_jumps", _compute_jump_polynomials(), U8)
    row_offset = ((k // DIGIT_BITS << DIGIT_BITS) + digit) * 32
    state_variables = [Variable.from_value(word) for word in state[:5]]
    sums = [Variable.from_value(constant(0, U32), word.lane_count) for word in state[:5]]
    with emit_range_loop(constant(0, U32), 32) as chunk_index:
        coefficients, v = (
            get_current_trace().target.gather_elements(polynomials, row_offset + chunk_index),
            [x.get_value() for x in state_variables],
        )
        for bit in range(5):
            for total, word in zip(sums, v, strict=True):
                total.set_value(total.get_value() ^ word & -(coefficients >> bit & 1))
            v = _apply_xorshift(v)
        for variable, word in zip(state_variables, v, strict=True):
            variable.set_value(word)
    return [
        *(x.get_value() for x in sums),
        state[5] + (k < 32).convert_to(U32) * (WEYL_INCREMENT << k) * digit,
    ]


XORWOW = JumpableEngine(
    "xorwow",
    initialize_state,
    advance_state,
    jump_state,
    LOG2_SPACING,
    rows_per_segment=1024,
    rotation_period=5,
    digit_bits=DIGIT_BITS,
)
