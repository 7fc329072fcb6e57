"""Philox4x32-10: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3"."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from isorand._core.dsl import Value

Word = TypeVar("Word", int, Value)
LOW_32_MASK = 0xFFFFFFFF

PHILOX_ROUND_COUNT = 10
# The multipliers of counter words c0 and c2.
PHILOX_ROUND_A = 0xD2511F53
PHILOX_ROUND_B = 0xCD9E8D57
# The Weyl increments of key words k0 and k1: the golden ratio's fraction and sqrt(3) - 1.
PHILOX_KEY_A = 0x9E3779B9
PHILOX_KEY_B = 0xBB67AE85


def multiply_low_words(word: Word, multiplier: int) -> tuple[Word, Word]:
    """Multiply the low 32 bits of `word` by `multiplier`; return the high and low words.

    Only the low 32 bits of each result are significant.
    """
    product = (word & LOW_32_MASK) * multiplier
    return product >> 32, product


def compute_philox_block(
    inputs: Sequence[Word],
    multiply: Callable[[Word, int], tuple[Word, Word]] = multiply_low_words,
    round_count: int = PHILOX_ROUND_COUNT,
) -> list[Word]:
    """Return the four output words for `inputs` = (c0, c1, c2, c3, k0, k1).

    `multiply` returns the high and low words of a 32-bit product.
    """
    c0, c1, c2, c3, k0, k1 = inputs
    for _ in range(round_count):
        high0, low0 = multiply(c0, PHILOX_ROUND_A)
        high2, low2 = multiply(c2, PHILOX_ROUND_B)
        c0, c1, c2, c3 = high2 ^ (c1 ^ k0), low2, high0 ^ (c3 ^ k1), low0
        k0, k1 = k0 + PHILOX_KEY_A, k1 + PHILOX_KEY_B
    return [c0, c1, c2, c3]
