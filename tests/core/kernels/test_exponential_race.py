"""The race's bounds, its definition and its stability."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.compound_cases import create_logits, create_normals
from helpers.philox_reference import compute_retry_block
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL
from helpers.token_reference import (
    FILTER_SETTINGS,
    assert_changes_are_bounded,
    compute_gumbel_change_probability,
    compute_reference_probabilities,
    draw_reference_token,
)
from scipy import stats

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import U32, where
from isorand._core.dtypes import FLOAT32
from isorand._core.kernels.exponential_race import (
    compute_rate_lower_bound,
    compute_rate_upper_bound,
)


def compute_rate_bound(_, prefix, is_upper):
    prefix = prefix.convert_to(U32)
    return where(is_upper != 0, compute_rate_upper_bound(prefix), compute_rate_lower_bound(prefix))


def test_rate_bounds_hold_for_every_prefix(device):
    parameters = dict.fromkeys(["prefix", "is_upper"], ParameterKind.INTEGER)
    distribution = Distribution("rate_bound", compute_rate_bound, parameters, dtypes=(FLOAT32,))
    prefixes = np.arange(2**16)
    lower, upper = (
        device.run_distribution(
            distribution, device.create_array(prefixes), is_upper, dtype="float32"
        )
        for is_upper in (0, 1)
    )
    with np.errstate(divide="ignore"):
        max_rates, min_rates = (
            -(2.0**-16) / np.log1p(-(prefixes + suffix) / 2**16) for suffix in (2.0**-53, 1)
        )
    assert (upper >= max_rates * (1 - 2**-21)).all()
    assert (lower <= min_rates * (1 - 2**-19)).all()


@pytest.mark.parametrize("length", [1, 2, 32, 33, 257, 1025, 9000])
def test_indices_match_reference_race(device, length):
    x = create_normals(length, length).astype("float32")
    x[1::5] = -np.inf
    weights, rng = compute_reference_probabilities(x), device.create_rng()
    expected = [draw_reference_token(rng, position, weights) for position in range(40)]
    for size in (40, 140_000):  # many draws read stored weights
        tokens = device.create_rng().categorical(logits=device.create_array(x), size=size)
        assert to_numpy(tokens)[:40].tolist() == expected
    rows = device.create_array(np.tile(x, (40, 1)))
    assert to_numpy(device.create_rng().categorical(logits=rows)).tolist() == expected


@pytest.mark.parametrize("child_distance", [1, 32, 512], ids=["entries", "leaves", "branches"])
def test_prefix_ties_are_resolved_by_suffix_bits(device, child_distance):
    """Each row's weights give two children equal rates at the midpoints of their prefixes."""
    rng, level = device.create_rng(), [1, 32, 512].index(child_distance)
    weights = np.zeros((200, 5000))
    for position, row in enumerate(weights):
        prefixes = [compute_retry_block(rng, position, level, i)[0] & 0xFFFF for i in (0, 1)]
        row[[0, 8 * child_distance]] = -np.log1p(-(np.array(prefixes) + 0.5) / 2**16)
    expected = np.array([draw_reference_token(rng, i, row) for i, row in enumerate(weights)])
    assert stats.binomtest(np.count_nonzero(expected), 200).pvalue > SIGNIFICANCE_LEVEL
    rows = device.create_array(weights)
    assert_bitwise_equal(rng.categorical(rows), expected)
    assert_bitwise_equal(device.create_rng().categorical(rows, size=(2, 200))[0], expected)


def test_gumbel_change_probability_matches_simulation():
    p, q = np.array([0.5, 0.3, 0.2, 0, 0]), np.array([0.4, 0.5, 0, 0.1, 0])
    exponentials = np.random.default_rng(0).exponential(size=(100_000, 5))
    count = ((p / exponentials).argmax(axis=1) != (q / exponentials).argmax(axis=1)).sum()
    expected = compute_gumbel_change_probability(p, q)
    assert stats.binomtest(count, 100_000, expected).pvalue > SIGNIFICANCE_LEVEL


INDICES = np.arange(20_000)
PERTURBATIONS = {
    "bfloat16 rounding": lambda x: (x.view("u4") & 0xFFFF0000).view("f4"),
    "noise": lambda x: x + 0.01 * create_normals(1, *x.shape),
    "ramp": lambda x: x + 0.05 * INDICES / len(INDICES),
    "largest logit": lambda x: x + 0.1 * (x == x.max(axis=1, keepdims=True)),
    "tenth largest logit": lambda x: x + 0.3 * (x == np.sort(x)[:, -10:-9]),
    "alternate leaves": lambda x: x + 0.02 * (INDICES // 32 % 2),
    "tail": lambda x: x + 0.1 * create_normals(1, *x.shape) * (x < np.sort(x)[:, -3000:-2999]),
}


@pytest.mark.parametrize("filter_name", FILTER_SETTINGS)
@pytest.mark.parametrize("perturbation_name", PERTURBATIONS)
def test_changes_are_at_most_three_times_gumbel_max(perturbation_name, filter_name):
    peaked = create_logits(1, len(INDICES))
    logits = np.concatenate([peaked, peaked / 4])
    changed_logits = PERTURBATIONS[perturbation_name](logits).astype("float32")
    assert_changes_are_bounded(logits, changed_logits, FILTER_SETTINGS[filter_name], 50_000)


def test_worst_case_changes_are_at_most_three_times_gumbel_max():
    """One light entry that gains weight changes the winner of each level about equally often."""
    logits = np.zeros((1, len(INDICES)), "float32")
    changed_logits = logits + np.float32(3) * (INDICES == 7)
    assert assert_changes_are_bounded(logits, changed_logits, {}, 10**6) > 0
