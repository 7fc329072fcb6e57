"""The token distribution by sorting, the race of docs/tokens.md, and Gumbel-max's stability."""

import math

import numpy as np
from scipy import special, stats

from helpers.philox_reference import compute_retry_block
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL
from isorand import default_rng

FILTER_SETTINGS = {
    "none": {},
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.9},
    "narrow top-p": {"top_p": 0.3},
    "min-p": {"min_p": 0.05},
    "all": {"temperature": 0.7, "top_k": 200, "top_p": 0.95, "min_p": 0.001},
}


def compute_reference_probabilities(x, temperature=1, top_k=0, top_p=1, min_p=0):
    """Return the probabilities of logits `x` after temperature and truncation, by sorting."""
    x = x.astype(float)
    w, descending = special.softmax(x / temperature), np.sort(x)[::-1]
    if 0 < top_k < len(x):
        w[x < descending[top_k - 1]] = 0
    if top_p < 1:
        cumulative_sums = np.cumsum(np.sort(w)[::-1])
        w[x < descending[np.searchsorted(cumulative_sums, top_p * cumulative_sums[-1])]] = 0
    w[w < min_p * w.max()] = 0
    return w / w.sum()


def _find_race_winner(rng, position, level, weights):
    rates = np.zeros(len(weights))
    for child in map(int, np.flatnonzero(weights)):
        word = compute_retry_block(rng, position, level, child // 8)[child % 8 // 2]
        high, low, _, _ = compute_retry_block(rng, position, 3 + level, child)
        prefix, suffix = word >> 16 * (child % 2) & 0xFFFF, (high << 32 | low) / 2**64
        rates[child] = weights[child] / -math.log1p(-(prefix + suffix) / 2**16)
    return int(rates.argmax())


def draw_reference_token(rng, position, weights):
    """Return the index that `rng` draws at `position`, with all bits of every uniform."""
    leaf_count = -(-len(weights) // 32)
    fanout = max(8, 2 ** ((leaf_count - 1).bit_length() // 2))
    node = np.pad(weights, (0, -len(weights) % (32 * fanout))).reshape(-1, fanout, 32)
    index = 0
    for level in (2, 1, 0):
        winner = _find_race_winner(rng, position, level, node.reshape(len(node), -1).sum(axis=1))
        index, node = index * len(node) + winner, node[winner]
    return index


def compute_gumbel_change_probability(p, q):
    """Return how often Gumbel-max with shared noise draws different indices from `p` and `q`.

    Index i wins both with probability 1 / sum_j max(p_j / p_i, q_j / q_i): Moulton and Jiang, 2018.
    """
    order = np.argsort(np.arctan2(q, p))
    p, q = p[order], q[order]
    is_shared = (p > 0) & (q > 0)
    p_below, q_above = np.cumsum(p)[is_shared], (q.sum() - np.cumsum(q))[is_shared]
    return max(1 - (1 / (p_below / p[is_shared] + q_above / q[is_shared])).sum(), 0)


def assert_changes_are_bounded(logits, changed_logits, settings, sample_count):
    """Assert at most 3 times Gumbel-max's changes. Return the number of changed tokens."""
    pair = logits, changed_logits
    first, second = (
        default_rng(0).categorical(logits=x, size=(sample_count, len(x)), **settings) for x in pair
    )
    gumbel_count = sample_count * sum(
        compute_gumbel_change_probability(
            *(compute_reference_probabilities(x, **settings) for x in rows)
        )
        for rows in zip(*pair, strict=True)
    )
    change_count = int((first != second).sum())
    assert change_count <= stats.poisson.isf(SIGNIFICANCE_LEVEL, 3 * gumbel_count + 1e-6)
    return change_count
