"""Draws that a GPU computes ahead of their iteration, against the CPU, which does not."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.ptx import assemble_kernel
from helpers.reduction_cases import assert_same_moments, list_gpu_kernels
from helpers.user_samplers import trace_program

import isorand
from isorand._core.programs.draw_tiles import select_tiled_draws


@isorand.define_sampler
def sum_gammas(rng, shape, count):
    """At a shape near 1, a warp's tile has several times 32 fallbacks."""

    def add_variates(_, total):
        return total + rng.random() + rng.standard_gamma(shape)

    return isorand.run_loop(count, add_variates, 0.0)


@isorand.define_sampler
def sum_nested_draws(rng, shape, count):
    """The inner loop's parameter and count change in each iteration of the outer one."""

    def add_variates(state):
        inner_shape = shape + rng.random()

        def add_inner_variates(_, total):
            return total + rng.standard_gamma(inner_shape) + rng.zipf(3.0, dtype=np.int32)

        return state[0] + rng.random(), isorand.run_loop(
            rng.integers(count + 1), add_inner_variates, state[1]
        )

    return isorand.run_while_loop(lambda state: state[0] < 1, add_variates, (0.0, 0.0))[1]


def list_tiled_names(body, dtype):
    program = trace_program(
        lambda rng: isorand.run_loop(9, lambda _, x: body(rng, x), 1.0), dtype=dtype
    )
    indices, row_count = select_tiled_draws(program)
    return [program.nodes[index].name for index in indices], row_count


@pytest.mark.parametrize(
    ("body", "dtype", "expected"),
    [
        (lambda rng, x: x + rng.normal(), "float32", ([], 0)),
        (lambda rng, x: x + rng.normal(), "float64", (["normal"], 16)),
        (lambda rng, x: rng.gamma(x) + rng.beta(1, 2), "float32", (["beta"], 16)),
        (lambda rng, x: sum(rng.normal() for _ in range(3)), "float64", (["normal"] * 3, 4)),
        (lambda rng, x: sum(rng.normal() for _ in range(9)), "float64", (["normal"] * 4, 4)),
    ],
    ids=["rare fallbacks", "ziggurat", "changing parameter", "shorter tiles", "memory limit"],
)
def test_selection(body, dtype, expected):
    assert list_tiled_names(body, dtype) == expected


def test_ptx_assembles(tmp_path):
    specs = list_gpu_kernels(sum_gammas, np.ones(3), np.arange(3), sample_count=9, dtype="float32")
    assemble_kernel(specs[0], tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sampler", [sum_gammas, sum_nested_draws], ids=lambda x: x.name)
@pytest.mark.parametrize("has_arrays", [False, True], ids=["scalars", "arrays"])
def test_gpu_matches_cpu(sampler, dtype, has_arrays):
    cupy = pytest.importorskip("cupy")
    draws, moments = [], []
    for xp in (cupy, np):
        rng, arguments = isorand.default_rng(0, xp=xp, dtype=dtype), (1.05, 37)
        if has_arrays:
            rng = rng.fold_in(xp.asarray(np.arange(3)))
            arguments = xp.asarray([1.05, 0.3, -1, 1, 9]), xp.asarray([37, 16, 2, 0, 17])
        rng.offset, batch_shape = 2**34 - 3001, (3,) * has_arrays
        size = (*batch_shape, 500, 5)
        draws.append(rng.draw_samples(sampler, *arguments, size=size, check=False))
        moments.append(rng.compute_moments(sampler, *arguments, sample_count=1500, check=False))
    assert_bitwise_equal(*draws)
    assert_same_moments(*moments)


@pytest.mark.gpu
def test_invalid_parameter_fails_only_in_its_iteration():
    """A sample reports its first failure in program order, and none if its loop does not run."""
    cupy = pytest.importorskip("cupy")

    @isorand.define_sampler
    def sum_variates(rng, shape, count):
        def add_variates(_, total):
            return total + rng.exponential(shape) + rng.standard_gamma(shape)

        return isorand.run_loop(count, add_variates, 0.0)

    shapes, counts = np.ones(256), np.full(256, 3)
    shapes[[7, 99]], counts[7] = -1, 0
    rng = isorand.default_rng(0, xp=cupy, dtype="float32")
    with pytest.raises(ValueError, match=r"^scale must be at least 0.* \(99,\)"):
        rng.draw_samples(sum_variates, cupy.asarray(shapes), cupy.asarray(counts))
