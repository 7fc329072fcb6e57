"""Loops, tables and failures of user-defined samplers, in kernels."""

import re

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.ptx import assemble_kernel
from helpers.statistical_assertions import assert_fits_distribution, assert_uncorrelated
from helpers.user_samplers import (
    count_trials,
    sample_shifted_gamma,
    simulate_compound_loss,
    simulate_walk,
    trace_program,
)
from scipy import stats

import isorand
from isorand._core.kernels.argument_block import ElementwiseKernelSpec
from isorand._core.programs.distribution import get_distribution

SAMPLE_COUNT = 200_000


def test_counted_loop_with_table_fits_normal(device):
    volatilities = np.linspace(0.5, 2, 20)
    walks = device.create_rng().draw_samples(
        simulate_walk, device.create_array(volatilities), 20, size=SAMPLE_COUNT
    )
    ends = to_numpy(walks)[:, 0]
    assert_fits_distribution(ends, stats.norm(0, np.linalg.norm(volatilities)))
    assert_uncorrelated(ends[1:], ends[:-1])


def test_while_loop_fits_geometric(device):
    counts = device.create_rng().draw_samples(count_trials, 0.2, size=SAMPLE_COUNT)
    assert_fits_distribution(to_numpy(counts), stats.geom(0.2))


def test_nested_loops_match_compound_moments(device):
    losses = device.create_rng().draw_samples(simulate_compound_loss, 3.0, 2.5, size=SAMPLE_COUNT)
    # The cumulants of a compound Poisson sum are the rate times the moments of a claim.
    cumulants = [
        3 * stats.gamma(2.5).expect(lambda x, k=k: x**k, ub=4, conditional=True) for k in (1, 2, 4)
    ]
    mean, variance, fourth = cumulants
    assert abs(losses.mean() - mean) < 5 * np.sqrt(variance / SAMPLE_COUNT)
    assert abs(losses.var() - variance) < 5 * np.sqrt((fourth + 2 * variance**2) / SAMPLE_COUNT)


def test_exact_path_agrees_with_fast_path(device):
    """Calls of 3 samples take only the exact path."""
    expected = device.create_rng().draw_samples(simulate_compound_loss, 30.0, 1.1, size=384)
    rng = device.create_rng()
    parts = [rng.draw_samples(simulate_compound_loss, 30.0, 1.1, size=3) for _ in range(128)]
    assert_bitwise_equal(device.xp.concatenate(parts), expected)


def count_collatz_steps(start):
    count = 0
    while start != 1:
        start, count = 3 * start + 1 if start % 2 else start // 2, count + 1
    return count


def test_loop_bounds_differ_by_element(device):
    @isorand.define_sampler
    def run_loops(_, start):
        def advance_sequence(state):
            value = np.where(state["value"] & 1, 3 * state["value"] + 1, state["value"] >> 1)
            return {"count": state["count"] + 1, "value": value}

        initial = {"value": start, "count": 0}
        final = isorand.run_while_loop(lambda state: state["value"] != 1, advance_sequence, initial)
        return final["count"], isorand.run_loop(start - 5, lambda i, total: total + i * i, 0)

    starts = range(1, 300)
    expected = [(count_collatz_steps(x), sum(i * i for i in range(x - 5))) for x in starts]
    actual = device.create_rng().draw_samples(run_loops, device.create_array(starts))
    assert_bitwise_equal(actual, np.array(expected))


@isorand.define_sampler
def look_up_element(_, table, row, column):
    return table[row, column] + table.size * table.shape[1]


def test_strided_table_with_negative_and_invalid_indices(device):
    table = np.arange(30, dtype=np.int16).reshape(5, 6)
    rows, rng = np.arange(200) % 6 - 3, device.create_rng()
    arguments = device.create_array(table).T[::2], device.create_array(rows)
    assert_bitwise_equal(
        rng.draw_samples(look_up_element, *arguments, -2), table.T[::2][rows, -2].astype(int) + 75
    )
    rows[[77, 150, 199]] = 3, -4, 2**62
    arguments = arguments[0], device.create_array(rows)
    with pytest.raises(IndexError, match=r"table at .*py:\d+ .* \(3, 5\) .* \(77,\).* row=3"):
        rng.draw_samples(look_up_element, *arguments, 0)
    unchecked = to_numpy(rng.draw_samples(look_up_element, *arguments, 0, check=False))
    assert np.flatnonzero(unchecked == -1).tolist() == [77, 150, 199]
    with pytest.raises(ValueError, match="table must not be empty"):
        rng.draw_samples(look_up_element, arguments[0][:0], 0, 0)


def test_invalid_parameter_of_inner_draw(device):
    rng, shapes = device.create_rng(), np.full(1000, 2.0)
    rng.draw_samples(sample_shifted_gamma, 2.0, size=5), rng.seed(0)
    with pytest.raises(ValueError, match=r"rng.standard_gamma at .*py:\d+, where shape .*=-1.0"):
        rng.draw_samples(sample_shifted_gamma, -1.0, size=5, check=False)
    shapes[[300, 999]] = np.nan, -1
    with pytest.raises(ValueError, match=r"^shape must be at least 0 .* \(300,\), .* shape=nan"):
        rng.draw_samples(sample_shifted_gamma, device.create_array(shapes))
    assert rng.offset == 0
    actual = to_numpy(
        rng.draw_samples(sample_shifted_gamma, device.create_array(shapes), check=False)
    )
    expected = to_numpy(device.create_rng().draw_samples(sample_shifted_gamma, 2.0, size=1000))
    assert_bitwise_equal(actual, np.where(shapes == 2, expected, np.nan))


def test_invalid_parameter_counts_only_in_running_iterations(device):
    @isorand.define_sampler
    def sum_exponentials(rng, count):
        return isorand.run_loop(count, lambda i, total: total + rng.exponential(2 - i), 0.0)

    counts, rng = np.arange(200) % 4, device.create_rng()
    assert np.isfinite(
        to_numpy(rng.draw_samples(sum_exponentials, device.create_array(counts)))
    ).all()
    for count, message in [
        (4, "scale must be at least 0"),
        (2**40, "count must be at most 67108864"),
    ]:
        counts[130] = count
        with pytest.raises(ValueError, match=rf"^{message}.* \(130,\)"):
            rng.draw_samples(sum_exponentials, device.create_array(counts))


def test_endless_loop_raises_after_first_samples(device):
    rng = device.create_rng()
    message = r"run_while_loop at .*py:\d+ did not end within 1000 .* \(0,\).* max_iterations"
    with pytest.raises(RuntimeError, match=message):
        rng.draw_samples(count_trials, 0.0, size=10**5)
    assert rng.offset == 0
    assert (to_numpy(rng.draw_samples(count_trials, 0.0, size=200, check=False)) == -1).all()


def test_nested_loops_share_iteration_limit(device):
    @isorand.define_sampler(max_iterations=100)
    def count_up(_, outer_count, inner_count):
        def add_one(value):
            return value + 1 + isorand.run_loop(inner_count, lambda i, zero: zero, 0)

        return isorand.run_while_loop(lambda value: value < outer_count, add_one, 0)

    counts = np.tile([[100, 101, 10, 11, 1], [0, 0, 9, 9, 500]], 40)
    actual = device.create_rng().draw_samples(
        count_up, *map(device.create_array, counts), check=False
    )
    assert actual.tolist() == [100, -1, 10, -1, 1] * 40


def test_negative_integer_exponent_raises_where_it_runs(device):
    @isorand.define_sampler
    def sum_powers(_, count, exponent):
        return isorand.run_loop(count, lambda _, total: total + 2**exponent, 0)

    rng, counts = device.create_rng(), device.create_array(np.array([0, 2]))
    exponents = np.array([-3, 3])
    assert rng.draw_samples(sum_powers, counts, device.create_array(exponents)).tolist() == [0, 16]
    with pytest.raises(ValueError, match=r"2\.0 \*\* x.*index \(1,\).*exponent=-3"):
        rng.draw_samples(sum_powers, counts, device.create_array(-exponents))
    with pytest.raises(ValueError, match="got exponent=-3"):
        rng.draw_samples(sum_powers, 2, -3)


@pytest.mark.parametrize("function", [lambda _, x: x / 2, lambda _, x: x[1] / 2])
def test_uint64_element_must_fit_int64(device, function):
    rng, sampler = device.create_rng(), isorand.define_sampler(function)
    values = np.array([2**62, 2**62], np.uint64)
    assert (to_numpy(rng.draw_samples(sampler, device.create_array(values), size=2)) == 2**61).all()
    with pytest.raises(ValueError, match=r"less than 2\*\*63"):
        rng.draw_samples(sampler, device.create_array(2 * values), size=2)


def test_integer_result_must_fit_dtype(device):
    sampler, rng = isorand.define_sampler(lambda _, k: 2 * k), device.create_rng()
    assert rng.draw_samples(sampler, 127, size=2, dtype="uint8").tolist() == [254, 254]
    with pytest.raises(ValueError, match=re.escape("result must lie in [0, 255] for uint8")):
        rng.draw_samples(sampler, 128, size=2, dtype="uint8")


@pytest.mark.parametrize(
    ("sampler", "arguments", "dtype", "engine"),
    [
        (simulate_compound_loss, (3.0, 2.5), "float32", "philox"),
        (simulate_walk, ([1.0], 1), None, "ars"),
    ],
)
def test_ptx_assembles(sampler, arguments, dtype, engine, tmp_path):
    program = trace_program(sampler, *arguments, dtype=dtype)
    spec = ElementwiseKernelSpec.create_contiguous_spec(
        get_distribution(program), program.dtype, engine
    )
    assemble_kernel(spec, tmp_path)
