"""Three statistical tests that reduce on the device, so that a GPU can test 2^40 samples.

Each must also detect a small injected defect with 1/16 of the sample count.
"""

from math import isqrt
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers.arrays import to_numpy
from helpers.statistical_assertions import (
    SIGNIFICANCE_LEVEL,
    assert_bin_counts,
    assert_fits_distribution,
)
from scipy import stats

import isorand

BIN_COUNT, BLOCK_SIZE, WINDOW_SIZE = 2**12, 2**16, 64


class Workload(NamedTuple):
    device: str
    sample_count: int
    chunk_size: int


def generate_chunks(workload, method, dtype, inject_defect):
    rng = isorand.default_rng(3, xp=torch, device=workload.device)
    x = torch.empty(workload.chunk_size, dtype=dtype, device=workload.device)
    for _ in range(workload.sample_count // workload.chunk_size):
        getattr(rng, method)(out=x)
        inject_defect(rng, x, workload.sample_count)
        yield x


def inject_no_defect(rng, x, sample_count):
    pass


def inject_counter_wraparound(rng, x, sample_count):
    rng.offset %= sample_count // 2


def inject_tail_truncation(rng, x, sample_count):
    """Clamp `x` where 256 samples are expected in each tail: a probability of 2^-32 at 2^40."""
    limit = float(stats.norm.isf(256 / sample_count))
    x.clamp_(-limit, limit)


def inject_duplicate_samples(rng, x, sample_count):
    """Copy elements to the next index, at a rate that gives a lag-1 z-score of 12."""
    stride = isqrt(sample_count) // 12 | 1
    x[1::stride] = x[:-1:stride]


def check_bin_counts(workload, inject_defect):
    uniforms = generate_chunks(workload, "random", torch.float32, inject_defect)
    counts = sum(x.histc(BIN_COUNT, 0, 1).long() for x in uniforms)
    # Values within half an ulp below a bin edge round up to it, which 2^40 samples can detect.
    edges = np.arange(1, BIN_COUNT, dtype="float32") / BIN_COUNT
    effective_edges = (edges.astype(float) + np.nextafter(edges, 0)) / 2
    assert_bin_counts(
        to_numpy(counts), np.diff(np.r_[0, effective_edges, 1]), workload.sample_count
    )


def check_far_tails(workload, inject_defect):
    """Fit each block's minimum and maximum, with tail bins down to an expected count of 1."""
    normals = generate_chunks(workload, "standard_normal", torch.float32, inject_defect)
    extremes = [torch.stack(x.view(-1, BLOCK_SIZE).aminmax(dim=1)) for x in normals]
    minima, maxima = to_numpy(torch.cat(extremes, dim=1))
    distribution = SimpleNamespace(
        cdf=lambda x: np.exp(BLOCK_SIZE * stats.norm.logcdf(x)),
        sf=lambda x: -np.expm1(BLOCK_SIZE * stats.norm.logcdf(x)),
    )
    assert_fits_distribution(maxima, distribution)
    assert_fits_distribution(-minima, distribution)


def check_serial_correlation(workload, inject_defect):
    """Test each index pair in a window, and each lag. float16 enables tensor cores."""
    normals = generate_chunks(workload, "standard_normal", torch.float16, inject_defect)
    batches = (x.view(-1, 4096, WINDOW_SIZE) for x in normals)  # 4096 rows avoid overflow
    products = to_numpy(sum((rows.mT @ rows).sum(0, dtype=torch.float64) for rows in batches))
    scores = products / np.sqrt(workload.sample_count / WINDOW_SIZE)
    lags = [scores.diagonal(lag) for lag in range(1, WINDOW_SIZE)]
    pairs = np.concatenate(lags)
    z = np.r_[pairs, [lag.sum() / np.sqrt(lag.size) for lag in lags]]
    assert 2 * stats.norm.sf(abs(z).max()) * z.size > SIGNIFICANCE_LEVEL, abs(z).max()
    assert stats.chi2.sf(pairs @ pairs, pairs.size) > SIGNIFICANCE_LEVEL, pairs @ pairs / pairs.size


DEFECT_BY_CHECK = {
    check_bin_counts: inject_counter_wraparound,
    check_far_tails: inject_tail_truncation,
    check_serial_correlation: inject_duplicate_samples,
}
pytestmark = [
    pytest.mark.parametrize("check", DEFECT_BY_CHECK),
    pytest.mark.parametrize(
        "workload",
        [
            pytest.param(Workload("cpu", 2**25, 2**20), id="cpu"),
            pytest.param(
                Workload("cuda", 2**40, 2**28), id="cuda", marks=[pytest.mark.gpu, pytest.mark.deep]
            ),
        ],
    ),
]


def test_generator_passes_check(check, workload):
    check(workload, inject_no_defect)


def test_check_detects_injected_defect(check, workload):
    reduced_workload = workload._replace(sample_count=workload.sample_count // 16)
    check(reduced_workload, inject_no_defect)
    with pytest.raises(AssertionError):
        check(reduced_workload, DEFECT_BY_CHECK[check])
