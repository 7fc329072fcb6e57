"""Philox4x32-10 and the counter layout of docs/counter-layout.md, in pure Python."""

from helpers.ars_reference import compute_ars


def compute_philox(counter, key):
    (a, b, c, d), (k0, k1) = counter, key
    for round_index in range(10):
        high_a, low_a = divmod(a * 0xD2511F53, 2**32)
        high_c, low_c = divmod(c * 0xCD9E8D57, 2**32)
        a = high_c ^ b ^ (k0 + round_index * 0x9E3779B9) % 2**32
        c = high_a ^ d ^ (k1 + round_index * 0xBB67AE85) % 2**32
        b, d = low_c, low_a
    return [a, b, c, d]


def compute_block(rng, index, c2):
    """Return the block of `rng`'s stream with `index` in counter words 0 and 1, and `c2` in 2."""
    k0, k1, c3 = rng.state["stream"]
    counter = index % 2**32, index // 2**32, c2, c3
    if rng.engine == "ars":
        return compute_ars(counter, (k0, k1, 0, 0))
    return compute_philox(counter, (k0, k1))


def compute_primary_word(rng, position, word_index=0):
    return compute_block(rng, position // 4, word_index)[position % 4]


def compute_retry_block(rng, position, site, attempt):
    return compute_block(rng, position, 2 << 28 | site << 20 | attempt)
