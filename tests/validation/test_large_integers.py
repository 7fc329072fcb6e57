"""Integers too large to hash or print are rejected with an error that names the argument."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal

import isorand
import isorand.dask
from isorand import curand, qmc

HUGE = 1 << 3_321_928  # about 10**(10**6)
SEED_CONSUMERS = {
    "Generator": isorand.default_rng,
    "Generator.seed": lambda seed: isorand.default_rng(0).seed(seed),
    "Plan": lambda seed: isorand.Plan("normal", size=4, dtype="float32", seed=seed),
    "Sobol": lambda seed: qmc.Sobol(2, seed=seed),
    "Dask": isorand.dask.default_rng,
}


@pytest.mark.parametrize("consumer", SEED_CONSUMERS)
def test_seed_limits(consumer):
    cyclic = []
    cyclic.append(cyclic)
    for seed, message in [
        (HUGE, "at most 65536 bits"),
        (2**65536, "at most 65536 bits"),
        (-HUGE, "at least 0; got a negative integer of 3321929 bits"),
        (Decimal("1e999999999"), "at most 65536 bits"),
        ([1, (2, HUGE)], "at most 65536 bits"),
        (np.array([HUGE], object), "at most 65536 bits"),
        (["0x" + "f" * 10**6], "at most 65536 bits"),
        ([2**65535] * 513, "at most 1048576 32-bit words"),
        (range(10**30), "at most 1048576 32-bit words"),
        (np.broadcast_to(1, 10**12), "at most 1048576 32-bit words"),
        *[(cyclic, "at most 1048576 32-bit words")] * (consumer == "Generator"),
    ]:
        with pytest.raises(ValueError, match=f"seed must .*{message}"):
            SEED_CONSUMERS[consumer](seed)


def test_largest_seed_matches_seed_sequence(device):
    seed = 2**65536 - 1
    for value in (seed, [seed, 1]):
        assert_bitwise_equal(
            device.create_rng(value).random(4),
            device.create_rng(np.random.SeedSequence(value)).random(4),
        )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("size", lambda rng, value: rng.normal(size=value)),
        ("size", lambda rng, value: rng.normal(size=(2, value))),
        ("size", lambda rng, value: rng.normal(size=value >> 3_300_000)),
        ("size", lambda rng, value: rng.normal(size=Fraction(value, 3))),
        ("size", lambda rng, value: rng.choice(5, value, replace=False)),
        ("loc", lambda rng, value: rng.normal(value)),
        ("loc", lambda rng, value: rng.normal([value])),
        ("high", lambda rng, value: rng.integers(0, value)),
        ("n", lambda rng, value: rng.multinomial(value, [0.5, 0.5])),
        ("a", lambda rng, value: rng.choice(value)),
        ("x", lambda rng, value: rng.permutation(value)),
        ("x", lambda rng, value: rng.shuffle(value)),
        ("axis", lambda rng, value: rng.permuted([1, 2], axis=value)),
        ("replace", lambda rng, value: rng.choice(5, replace=value)),
        ("method", lambda rng, value: rng.multivariate_normal([0], [[1]], method=value)),
        ("number", lambda rng, value: rng.fold_in(value).random()),
        ("n_children", lambda rng, value: rng.spawn(value)),
        ("offset", lambda rng, value: setattr(rng, "offset", value)),
        ("offset", lambda rng, value: setattr(rng, "state", rng.state | {"offset": value})),
        ("seed", lambda rng, value: curand.Generator(seed=value)),
        ("d", lambda rng, value: qmc.Sobol(value)),
    ],
)
def test_error_names_argument(device, name, call, sign):
    rng = device.create_rng()
    with pytest.raises((ValueError, TypeError), match=rf"\b{name} (must|is too large)") as error:
        call(rng, sign * HUGE)
    assert len(str(error.value)) < 200
    assert rng.offset == 0


def test_state_with_long_digit_string():
    rng = isorand.default_rng(0)
    with pytest.raises(ValueError, match="state is malformed"):
        rng.state = rng.state | {"offset": "9" * 10**6}
