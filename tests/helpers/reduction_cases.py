"""Samplers for the tests of reductions. They are shared, so that each kernel is compiled once."""

import numpy as np

import isorand
from helpers.arrays import assert_bitwise_equal
from isorand._core.dispatch.bins import resolve_bins
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.reductions import ReductionCall


@isorand.define_sampler
def sample_table_entry(rng, table, length):
    return table[rng.integers(length)]


@isorand.define_sampler
def sample_walk(rng, step_count):
    """Return a random walk's end and its maximum."""

    def advance_walk(_, state):
        position = state[0] + rng.standard_normal()
        return position, np.maximum(state[1], position)

    return isorand.run_loop(step_count, advance_walk, (0.0, 0.0))


def assert_same_moments(actual, expected):
    for actual_field, expected_field in zip(actual, expected, strict=True):
        assert_bitwise_equal(actual_field, expected_field)


def assert_same_histogram(actual, expected):
    for name, expected_field in vars(expected).items():
        assert_bitwise_equal(getattr(actual, name), expected_field)


def list_gpu_kernels(sampler, *values, sample_count, dtype="float64", bins=None):
    """Return the specs of the kernels that a reduction launches on a GPU. It needs no GPU."""
    state = isorand.default_rng(0, dtype=dtype)._state
    call, _ = ReductionCall.from_values(state, sampler, values, sample_count, None, True)
    if bins is not None:
        call = call._replace(bins=resolve_bins(*bins, call.sampler.program.dtype))
    operation, arguments = call.load_dispatcher()[0], call.bind_arguments(state)
    common = CommonArguments._make(arguments[: len(CommonArguments._fields)])
    normalized = NormalizedCall(operation, common, arguments[len(common) :])
    plan = operation.build_plan(normalized.spec._replace(device=0), normalized.output)
    return list(dict.fromkeys(launch.spec for launch in plan.launches))
