"""Repeated draws reuse one plan at every index."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.dispatch_paths import expect_native_hits

from isorand.qmc import Halton, LatinHypercube, Sobol

POINT_COUNT, DRAW_COUNT = 101, 9


@pytest.mark.parametrize("shard", [None, np.s_[90:3:-2, 1:]], ids=["unsharded", "sharded"])
@pytest.mark.parametrize(
    ("engine_class", "start"), [(Sobol, 0), (Sobol, 2**63 - 300), (Halton, 0), (LatinHypercube, 0)]
)
def test_equal_draws_hit_plan_cache_natively(device, engine_class, start, shard):
    engine = engine_class(3, rng=1, xp=device.xp).fast_forward(start)
    out = engine.random(POINT_COUNT, shard=shard)
    engine.random(POINT_COUNT, shard=shard, out=out)
    first_index = engine.num_generated
    with expect_native_hits():
        results = [
            to_numpy(engine.random(POINT_COUNT, shard=shard, out=out)).copy()
            for _ in range(DRAW_COUNT)
        ]
    for draw_index, points in enumerate(results):
        reference = engine_class(3, rng=1).fast_forward(first_index + draw_index * POINT_COUNT)
        assert_bitwise_equal(points, reference.random(POINT_COUNT)[shard or ...])


def test_repeated_draw_stops_at_last_point():
    engine = Sobol(2, bits=4, rng=1)
    for _ in range(4):
        engine.random(4)
    with pytest.raises(ValueError, match="too many"):
        engine.random(4)
    assert engine.num_generated == 16


def test_repeated_draw_uses_assigned_state():
    engine, other = Sobol(2, rng=1), Sobol(3, rng=2)
    engine.random(4)
    engine.state = other.state
    assert_bitwise_equal(engine.random(4), other.random(4))
