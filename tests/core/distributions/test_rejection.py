"""Acceptance of each first proposal agrees with the density ratio.

A goodness-of-fit test would not detect an error of 1e-4 in the acceptance probability.
"""

import numpy as np
import pytest
from helpers.devices import Device
from helpers.statistical_assertions import assert_binomial_count
from scipy import stats

from isorand._core.distributions import vonmises
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.gamma import sample_gamma_large_shape
from isorand._core.distributions.normal import sample_normal_and_uniform
from isorand._core.math.fitted import get_coefficients

SAMPLE_COUNT = 2_000_000
CELL_WIDTHS = {"float32": 2.0**-24, "float64": 2.0**-10}
NORMAL = Distribution("proposal normal", lambda context: sample_normal_and_uniform(context)[0])
UNIFORM_LOWER_BOUND = Distribution(
    "acceptance uniform", lambda context: sample_normal_and_uniform(context)[1].lower_bound
)
GAMMA = Distribution("large-shape gamma", sample_gamma_large_shape, {"shape": ParameterKind.REAL})
VON_MISES = Distribution(
    "concentrated von Mises", vonmises.sample_with_normal_proposal, {"kappa": ParameterKind.REAL}
)
SQUEEZE = Distribution(
    "von Mises squeeze",
    lambda _, *arguments: vonmises.compute_squeeze_bound(*arguments),
    {"kappa": ParameterKind.REAL, "square": ParameterKind.REAL},
)
ANGLE = np.polynomial.Polynomial([0, 1, 0, 1 / 24, 0, vonmises.QUINTIC_COEFFICIENT])


@pytest.fixture(params=CELL_WIDTHS)
def first_attempts(device, request):
    """Return the dtype, and each first attempt's normal and its uniform's lower bound."""
    dtype = request.param
    return dtype, *(
        device.run_distribution(distribution, size=SAMPLE_COUNT, dtype=dtype).astype(float)
        for distribution in (NORMAL, UNIFORM_LOWER_BOUND)
    )


def assert_acceptance_matches(samples, proposals, low, probability):
    """Assert acceptance if and only if the uniform in the cell at `low` is below `probability`."""
    cell_width, tolerance = CELL_WIDTHS[samples.dtype.name], 40 * np.finfo(samples.dtype).eps
    accepted = np.isclose(samples, proposals, rtol=tolerance, atol=tolerance)
    assert accepted[low + cell_width + tolerance < probability].all()
    rejected = low > probability + tolerance
    assert rejected.sum() > 1000
    assert accepted[rejected].mean() < 1e-3  # a retry may be close to the first proposal
    cell_fraction = (probability - low) / cell_width
    if cell_width > tolerance:
        for mask in (
            (cell_fraction > 0) & (cell_fraction < 0.5),
            (cell_fraction >= 0.5) & (cell_fraction < 1),
        ):
            assert_binomial_count(accepted[mask].sum(), mask.sum(), cell_fraction[mask].mean())


def test_acceptance_uniform_is_independent_of_proposal_sign(first_attempts):
    _, x, low = first_attempts
    assert_binomial_count(np.count_nonzero((x < 0) == (low < 0.5)), SAMPLE_COUNT, 0.5)


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("normal", stats.norm()), ("exponential", stats.expon())],
    ids=["normal", "exponential"],
)
def test_ziggurat_wedges(device, name, distribution):
    edges = np.array(get_coefficients(f"{name}_ziggurat")["edges"])
    words = device.draw_samples("bits", size=SAMPLE_COUNT, dtype="uint64")
    samples = abs(device.draw_samples(f"standard_{name}", size=SAMPLE_COUNT, dtype="float64"))
    layers = words.astype("uint16") % 1024
    proposals = words / 2.0**64 * edges[layers]
    in_wedge = (layers > 0) & (proposals >= edges[layers + 1])
    layers, proposals, samples = (x[in_wedge] for x in (layers, proposals, samples))
    bottom, top = distribution.pdf(edges[layers]), distribution.pdf(edges[layers + 1])
    probability = (distribution.pdf(proposals) - bottom) / (top - bottom)
    accepted = abs(samples - proposals) < 1e-12
    for mask in (probability < 0.5, probability >= 0.5):
        assert mask.sum() > 1000
        assert_binomial_count(accepted[mask].sum(), mask.sum(), probability[mask].mean())


@pytest.mark.parametrize("shape", [1.25, 2.5, 30])
def test_gamma(device, first_attempts, shape):
    dtype, x, low = first_attempts
    d = shape - 1 / 3
    v = np.maximum(1 + x / np.sqrt(9 * d), 1e-99) ** 3
    probability = np.exp(x * x / 2 + d * (1 - v + np.log(v)))
    samples = device.run_distribution(GAMMA, shape, size=SAMPLE_COUNT, dtype=dtype)
    assert_acceptance_matches(samples, d * v, 1 - low - CELL_WIDTHS[dtype], probability)


@pytest.mark.parametrize("kappa", [vonmises.MIN_NORMAL_PROPOSAL_KAPPA, 4, 50])
def test_von_mises(device, first_attempts, kappa):
    dtype, x, low = first_attempts
    y = x / np.sqrt(kappa - vonmises.PRECISION_OFFSET)
    densities = np.exp(kappa * (np.cos(ANGLE(y)) - 1) + x * x / 2) * ANGLE.deriv()(y)
    probability = np.where(abs(ANGLE(y)) < np.pi, densities, 0)
    assert probability.max() < 1 + 1e-12
    assert_acceptance_matches(
        device.run_distribution(VON_MISES, kappa, size=SAMPLE_COUNT, dtype=dtype),
        ANGLE(y),
        low,
        probability,
    )


def test_von_mises_squeeze_is_below_acceptance_bound():
    """Compare directly, since an error of 1e-7 would wrongly accept only one sample in 1e8."""
    kappa, y = (
        np.geomspace(vonmises.MIN_NORMAL_PROPOSAL_KAPPA, 1e3, 30)[:, None],
        np.geomspace(1e-3, 30, 9999),
    )
    angle = ANGLE(y)
    exponent = vonmises.PRECISION_OFFSET * y * y / 2 + kappa * (
        2 * np.sin(angle / 2) ** 2 - y * y / 2
    )
    with np.errstate(over="ignore"):
        bound = np.where(angle < np.pi, np.exp(-exponent), 0)
    assert (Device("cpu").run_distribution(SQUEEZE, kappa, y * y) <= bound + 1e-14).all()


def test_wald(device, first_attempts):
    dtype, x, low = first_attempts
    mean, scale = 2.0, 3.0
    larger_root = mean + mean / (2 * scale) * (
        mean * x * x + abs(x) * np.sqrt(mean * (4 * scale + mean * x * x))
    )
    samples = device.draw_samples("wald", mean, scale, size=SAMPLE_COUNT, dtype=dtype)
    assert_acceptance_matches(samples, larger_root, low, mean / (mean + larger_root))


@pytest.mark.parametrize("a", [1.2, 1.5, 2.5])
def test_zipf(device, a):
    def compute_envelope_tail(x):
        return x ** (1 - a) / (a - 1)

    area = (1 + compute_envelope_tail(1.5)) * np.exp(
        -device.draw_samples("standard_exponential", 5 * SAMPLE_COUNT)
    )
    x = (area * (a - 1)) ** (1 / (1 - a))
    k = np.maximum(np.floor(x + 0.5), 1)
    accepted, excess = (
        device.draw_samples("zipf", a, size=5 * SAMPLE_COUNT) == k,
        (area - compute_envelope_tail(k + 0.5)) * k**a,
    )
    assert accepted[(excess < 1 - 1e-9) & (k < 1e5)].all()
    for min_k, max_k in [(2, 2), (3, 7), (8, 1000)]:
        rejected = (excess > 1 + 1e-9) & (min_k <= k) & (k <= max_k)
        assert_binomial_count(
            accepted[rejected].sum(), rejected.sum(), stats.zipf.pmf(k[rejected], a).mean()
        )
