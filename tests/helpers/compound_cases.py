"""One test case for each algorithm of each compound method, and deterministic inputs.

A case is a function of `rng` and `to_device`, which copies a NumPy array to the device of `rng`.
Its name is its key in digests.json.
"""

import numpy as np

from helpers.float_modes import use_float_modes
from isorand import compute_token_probabilities, default_rng


def create_normals(seed, *shape):
    """Return normal samples that, unlike NumPy's, are bitwise identical on every machine."""
    return default_rng(seed).standard_normal(shape)


def create_weights(seed, *shape):
    return np.maximum(create_normals(seed, *shape), 0)


@use_float_modes()  # a multinomial of 1e18 trials depends on the last bit of each probability
def create_probabilities(seed, n):
    counts = np.floor(create_weights(seed, n) * 2**20) + (n == 1)
    return counts / counts.sum()


def create_covariance(n, rank):
    factor = np.round(create_normals(n, n, rank) * 8)
    return factor @ factor.T


@use_float_modes()  # on aarch64, NumPy rounds to float16 in the current rounding mode
def create_logits(*shape, dtype="float32"):
    return (create_normals(1, *shape) * 3).astype(dtype)


@use_float_modes()
def create_drafts(request_count, draft_length, vocabulary_size):
    """Return draft tokens, and similar float32 draft and target probabilities."""
    shape = request_count, draft_length + 1, vocabulary_size
    target = np.floor(create_weights(2, *shape) * 2**10) + (np.arange(vocabulary_size) == 0)
    draft = (target + np.floor(create_weights(3, *shape) * 2**9))[:, :-1]
    draft, target = ((x / x.sum(2, keepdims=True)).astype("float32") for x in (draft, target))
    return default_rng(4).integers(vocabulary_size, size=draft.shape[:2]), draft, target


def shuffle_and_return(rng, x, axis=0):
    rng.shuffle(x, axis)
    return x


_ROW_INDICES = np.arange(5)
COMPOUND_CASES = {
    "categorical, short rows": lambda rng, to_device: rng.categorical(
        to_device(create_weights(0, 999, 7) + 0.1)
    ),
    "categorical, a chunk": lambda rng, to_device: rng.categorical(
        to_device(create_weights(0, 99, 1000))
    ),
    "categorical, chunks": lambda rng, to_device: rng.categorical(
        logits=to_device(create_logits(40, 40_003))
    ),
    "categorical, halves": lambda rng, to_device: rng.categorical(
        logits=to_device(create_logits(9, 5001, dtype="f2"))
    ),
    "categorical, powers": lambda rng, to_device: rng.categorical(
        to_device(create_weights(0, 99, 300)), temperature=0.3
    ),
    "categorical, tables": lambda rng, to_device: rng.categorical(
        to_device(create_weights(0, 3, 1, 2500)), size=(3, 9999)
    ),
    "categorical, cuts": lambda rng, to_device: rng.categorical(
        logits=to_device(create_logits(5, 20_001)),
        temperature=to_device(_ROW_INDICES / 2),
        top_k=to_device(_ROW_INDICES**5),
        top_p=to_device(0.5 + _ROW_INDICES / 8),
        min_p=1e-4,
        size=(999, 5),
    ),
    "categorical, row streams": lambda rng, to_device: rng.fold_in(
        to_device(_ROW_INDICES)
    ).categorical(logits=to_device(create_logits(5, 9000, dtype="f8")), top_p=0.9),
    "choice": lambda rng, to_device: rng.choice(to_device(np.arange(30).reshape(10, 3)), (5, 7)),
    "draw_tokens": lambda rng, to_device: rng.draw_tokens(
        to_device(create_logits(5, 20_001)),
        top_p=to_device(0.5 + _ROW_INDICES / 8),
        distinct_count=3,
    )[1],
    "compute_token_probabilities": lambda _, to_device: compute_token_probabilities(
        to_device(create_logits(5, 20_001)), top_p=to_device(0.5 + _ROW_INDICES / 8)
    ),
    "verify_draft_tokens": lambda rng, to_device: rng.verify_draft_tokens(
        *map(to_device, create_drafts(40, 3, 2100))
    )[0],
    "choice, weighted": lambda rng, to_device: rng.choice(
        1000, 100_001, p=to_device(create_probabilities(0, 1000))
    ),
    "choice, a few of many": lambda rng, to_device: rng.choice(10**12, 5000, replace=False),
    "choice, most": lambda rng, to_device: rng.choice(6000, (50, 100), replace=False),
    "choice, a short race": lambda rng, to_device: rng.choice(
        70_001, 50, False, to_device(create_probabilities(0, 70_001))
    ),
    "choice, a long race": lambda rng, to_device: rng.choice(
        9001, 3000, False, to_device(create_probabilities(0, 9001))
    ),
    "choice, bucket sort of chunks": lambda rng, to_device: rng.choice(
        70_001, 600, False, to_device(create_probabilities(0, 70_001))
    ),
    "permutation": lambda rng, to_device: rng.permutation(300_001),
    "permutation, row streams": lambda rng, to_device: rng.fold_in(
        to_device(_ROW_INDICES)
    ).permutation(77, dtype="int32"),
    "permuted": lambda rng, to_device: rng.permuted(
        to_device(create_normals(0, 20, 30, 7)), axis=1
    ),
    "shuffle": lambda rng, to_device: shuffle_and_return(
        rng, to_device(create_normals(0, 500, 9)), 0
    ),
    "multinomial": lambda rng, to_device: rng.multinomial(
        to_device(10 ** np.arange(19)), to_device(create_probabilities(0, 77)), (9, 19)
    ),
    "multinomial, wide": lambda rng, to_device: rng.multinomial(
        10**6, to_device(create_probabilities(0, 20_001)), 3
    ),
    "hypergeometric": lambda rng, to_device: rng.multivariate_hypergeometric(
        to_device(_ROW_INDICES**9), 9999, 2000
    ),
    "dirichlet, short": lambda rng, to_device: rng.dirichlet(
        to_device(np.array([1e-3, 0, 0.5, 9])), 9999
    ),
    "dirichlet, minute": lambda rng, to_device: rng.dirichlet(
        to_device(np.full(50, 1e-4)), 999, dtype="float32"
    ),
    "dirichlet, long": lambda rng, to_device: rng.dirichlet(
        to_device(create_weights(0, 3, 9001)), dtype="bfloat16"
    ),
    "multivariate_normal": lambda rng, to_device: rng.multivariate_normal(
        to_device(_ROW_INDICES), to_device(create_covariance(5, 3)), 9999
    ),
    "multivariate_normal, wide": lambda rng, to_device: rng.multivariate_normal(
        to_device(create_normals(0, 7, 300)),
        to_device(create_covariance(300, 400)),
        dtype="float32",
    ),
    "wishart": lambda rng, to_device: rng.wishart(10.5, to_device(create_covariance(11, 20)), 99),
}
