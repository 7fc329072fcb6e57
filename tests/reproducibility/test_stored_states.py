"""States and pickles from every release load, and corrupt states are rejected."""

import base64
import copy
import json
import pickle

import pytest

pytest.importorskip("dask")
from helpers.stored_states import (
    GENERATOR_CLASSES,
    STORED_DIRECTORY,
    create_example_generators,
    draw_next_values,
)

import isorand

RECORDS = {
    f"{path.stem} {record['name']}": record
    for path in sorted(STORED_DIRECTORY.iterdir())
    for record in map(json.loads, path.read_text().splitlines())
}
EXAMPLE_NAMES = [name.partition(" ")[2] for name in RECORDS if name.startswith(isorand.__version__)]
MISSING = object()
INVALID_VALUES = [
    MISSING,
    None,
    "",
    "x",
    "-1",
    "9" * 30,
    -1,
    0.5,
    float("inf"),
    2**70,
    [None],
    {"a": 1},
]


def create_generator(name):
    return GENERATOR_CLASSES[name.split()[0]][0]()


@pytest.fixture(scope="module")
def states():
    return {name: generator.state for name, generator in create_example_generators().items()}


def test_current_version_stores_all_examples(states):
    assert list(states) == EXAMPLE_NAMES, "run the module helpers.stored_states"


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_stored_state_and_pickle_resume_sequence(record):
    name, generator = record["name"], create_generator(record["name"])
    generator.state = record["state"]
    assert draw_next_values(name, generator) == record["next"]
    if "pickle" in record:
        loaded = pickle.loads(base64.b64decode(record["pickle"]))
        assert type(loaded) is type(generator)
        assert draw_next_values(name, loaded) == record["next"]


def test_stored_pickle_preserves_settings():
    rng = pickle.loads(base64.b64decode(RECORDS["0.1.0 Generator"]["pickle"]))
    assert rng.random(1).dtype == "float32"


def generate_corrupt_copies(value):
    """Yield copies of `value` in which one entry, at any depth, is missing or invalid."""
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        nested_copies = (
            generate_corrupt_copies(value[key]) if isinstance(value[key], dict | list) else ()
        )
        for replacement in (*INVALID_VALUES, *nested_copies):
            corrupt_copy = copy.copy(value)
            corrupt_copy[key] = replacement
            if replacement is MISSING:
                del corrupt_copy[key]
            yield corrupt_copy


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_corrupt_state_is_rejected_or_usable(states, name):
    generator, rejected_count = create_generator(name), 0
    for state in (None, [], "state", *generate_corrupt_copies(states[name])):
        generator.state = initial_state = states[name]
        try:
            generator.state = state
        except (TypeError, ValueError) as error:
            assert str(error).startswith("state "), state
            assert generator.state == initial_state
            rejected_count += 1
        else:
            generator.state = generator.state
            draw_next_values(name, generator)
    assert rejected_count > 50


@pytest.mark.parametrize("name", [x for x in EXAMPLE_NAMES if x != "BitGenerator"])
def test_newer_version_or_float_offset_is_rejected(states, name):
    state, generator = states[name], create_generator(name)
    with pytest.raises(ValueError, match=r"got version 2 of .*, which needs a newer isorand"):
        generator.state = state | {"version": 2}
    offset_field = "offset" if "offset" in state else "index"
    with pytest.raises(ValueError, match=f"{offset_field} must be an integer or a decimal string"):
        generator.state = state | {offset_field: float(state[offset_field])}


@pytest.mark.parametrize("engine_name", ["xorwow", "philox", "mtgp32"])
def test_offset_inconsistent_with_subsequences_is_rejected(states, engine_name):
    with pytest.raises(ValueError, match="but the subsequences are at"):
        create_generator("curand").state = states[f"curand {engine_name}"] | {"offset": str(2**63)}


def test_spawn_count_overflow_raises():
    rng = isorand.default_rng(0)
    rng.state = initial_state = rng.state | {"spawned": 2**64 - 2}
    with pytest.raises(OverflowError, match="2 children after"):
        rng.spawn(2)
    assert rng.state == initial_state


def test_pickling_plan_raises():
    with pytest.raises(TypeError, match="make it again, and set its offset"):
        pickle.dumps(isorand.Plan("random", size=3, dtype="float64", seed=1))
