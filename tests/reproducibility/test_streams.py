"""Seeding, `spawn`, `fold_in`, row streams and state round trips."""

import copy
import json
import pickle

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy

import isorand


def get_philox_stream(rng):
    return tuple(rng.state["stream"])


def test_seeds_and_children_have_distinct_streams():
    rng = isorand.default_rng(1)
    seeded_generators = [
        isorand.default_rng(s) for s in (1 + 2**40, 1 + 2**64, [1], [1, 1], None, None)
    ]
    children = [*rng.spawn(25_000), *rng.spawn(25_000), *map(rng.fold_in, range(1000))]
    generators = [rng, *seeded_generators, *children, rng.fold_in(1, 2), rng.fold_in(2, 1)]
    assert len({int(generator.bits(dtype="uint64")) for generator in generators}) == len(generators)


def test_wide_and_sequence_seeds_use_seed_sequence():
    for seed in (2**64, [1, 2, 3], np.array([1, 2, 3]), (7,)):
        expected = tuple(np.random.SeedSequence(seed).generate_state(3))
        assert get_philox_stream(isorand.default_rng(seed)) == expected
        assert get_philox_stream(isorand.default_rng(np.random.SeedSequence(seed))) == expected


def test_equal_seeds_of_different_types_share_stream():
    seeds = (1000, 1e3, np.uint16(1000), np.array(1000))
    assert {get_philox_stream(isorand.default_rng(seed)) for seed in seeds} == {(1000, 0, 0)}


@pytest.mark.parametrize(
    "create_numpy_rng", [np.random.default_rng, np.random.PCG64, np.random.RandomState]
)
def test_numpy_generators_are_accepted_as_seeds(create_numpy_rng):
    first, same, other = (
        get_philox_stream(isorand.default_rng(create_numpy_rng(seed))) for seed in (1, 1, 2)
    )
    assert first == same != other


def test_default_rng_returns_existing_generator():
    rng = isorand.default_rng(1)
    assert isorand.default_rng(rng) is rng
    with pytest.raises(ValueError, match="keeps its settings"):
        isorand.default_rng(rng, dtype="float32")


def test_seed_resets_state(device):
    rng = device.create_rng(1)
    rng.normal(size=9), rng.spawn(2)
    rng.seed(5)
    assert rng.state == isorand.default_rng(5).state


def test_fold_in_chains_and_preserves_parent_state():
    rng = isorand.default_rng(1)
    expected = get_philox_stream(rng.fold_in(3, 4))
    assert rng.state == isorand.default_rng(1).state
    rng.random(10)
    assert get_philox_stream(rng.fold_in(3).fold_in(4)) == expected


@pytest.mark.parametrize("width", [1, 3, 4, 131, 9000])
@pytest.mark.parametrize("method", ["standard_normal", "bernoulli"])
def test_row_streams_match_scalar_fold_in(device, method, width):
    ids = [5, 0, 5, 2**40, -1, *range(20)]
    rows, parent = device.create_rng(2).fold_in(device.create_array(ids)), isorand.default_rng(2)
    row_generators = [parent.fold_in(i) for i in ids]
    for _ in range(2):
        expected = np.stack(
            [getattr(generator, method)(size=width) for generator in row_generators]
        )
        assert_bitwise_equal(getattr(rows, method)(size=(len(ids), width)), expected)
    assert rows.offset == 2 * width


def test_row_streams_broadcast_chain_shard_and_spawn(device):
    a, b, parent = np.arange(3)[:, None], np.arange(100, 140, dtype="uint8"), isorand.default_rng(2)
    rows = device.create_rng(2).fold_in(device.create_array(a), 7).fold_in(device.create_array(b))
    row_generators = [[parent.fold_in(i, 7, j) for j in b] for i in a[:, 0]]
    assert_bitwise_equal(
        rows.spawn(2)[1].bits(),
        np.uint32([[g.spawn(2)[1].bits() for g in r] for r in row_generators]),
    )
    expected = np.array(
        [[generator.normal(size=10) for generator in row] for row in row_generators]
    )
    assert_bitwise_equal(
        rows.normal(size=(3, 40, 10), shard=np.s_[1:, 5::3, 1:8]), expected[1:, 5::3, 1:8]
    )


@pytest.mark.parametrize("ids", [[4, 9], np.array([4, 9]), np.array([4.0, 9.0]), range(4, 10, 5)])
def test_host_row_ids_work_on_all_devices(device, ids):
    expected = [isorand.default_rng(2).fold_in(i).random() for i in (4, 9)]
    assert to_numpy(device.create_rng(2).fold_in(ids).random()).tolist() == expected


def test_empty_row_ids(device):
    rows = device.create_rng().fold_in(device.create_array([], "int64"))
    assert rows.normal(size=(0, 5)).shape == (0, 5)
    assert rows.state["shape"] == [0]


def copy_through_json(rng):
    restored = isorand.default_rng()
    restored.state = json.loads(json.dumps(rng.state))
    return restored


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize(
    "clone",
    [copy_through_json, copy.copy, copy.deepcopy, lambda rng: pickle.loads(pickle.dumps(rng))],
)
def test_copy_continues_original_sequence(device, clone, is_batched):
    rng = device.create_rng([8, 9]).fold_in(device.create_array([1, 2]) if is_batched else 1)
    rng.offset = 2**63 + 1
    rng.spawn(3)
    restored = clone(rng)
    assert_bitwise_equal(restored.normal(size=(2, 9)), rng.normal(size=(2, 9)))
    assert restored.spawn(1)[0].state == rng.spawn(1)[0].state


def test_pickle_preserves_settings(device):
    restored = pickle.loads(pickle.dumps(device.create_rng(dtype="float32", threads=1)))
    x = restored.random(3)
    assert isinstance(x, device.xp.ndarray)
    assert x.dtype == np.float32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"engine": "pcg"}, "engine 'pcg'"),
        ({"stream": [1, 2]}, "malformed"),
        ({"stream": [1, 2, 2**32]}, "stream must be at most"),
        ({"offset": "-1"}, "offset must be at least 0"),
        ({"spawned": None}, "spawned must be an integer"),
    ],
)
def test_invalid_state_is_rejected_without_side_effects(overrides, message):
    rng = isorand.default_rng(1)
    initial_state = rng.state
    with pytest.raises(ValueError, match=message):
        rng.state = isorand.default_rng(2).state | overrides
    assert rng.state == initial_state


@pytest.mark.parametrize("second", [np.array([3, -1, 5], "int32"), np.array([2.0, 0, 2**63]), 7])
def test_two_row_ids_match_scalar_fold_in(device, second):
    first, rng = np.array([[2**64 - 1], [4]], "uint64"), isorand.default_rng(0)
    numbers = (device.create_array(x) if isinstance(x, np.ndarray) else x for x in (first, second))
    expected = [rng.fold_in(int(a), int(b), 9).bits() for a, b in np.broadcast(first, second)]
    assert to_numpy(device.create_rng().fold_in(*numbers, 9).bits()).ravel().tolist() == expected


def test_invalid_second_row_id(device):
    ids, rng = device.create_array([1, 2]), device.create_rng()
    with pytest.raises(ValueError, match=r"number must lie in .* at index \(1,\)"):
        rng.fold_in(ids, device.create_array([0, 2.0**64]))
    with pytest.raises(ValueError, match="number must lie in"):
        rng.fold_in(ids, 2**64)
    with pytest.raises(ValueError, match=r"must broadcast; got shapes \(2,\) and \(3,\)"):
        rng.fold_in(ids, device.create_array([1, 2, 3]))
