"""`fold_in` with strings, compared with the specification in docs/counter-layout.md."""

import enum
import hashlib

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.philox_reference import compute_philox

import isorand

NAMES = ["", "5", "a", "a\0", "blocks.0.weight", "\u00e9", "e\u0301", "\ud800", "x" * 1000]
# The first 16 bytes of SHA-256("abc").
ABC_DIGEST = bytes.fromhex("ba7816bf8f01cfea414140de5dae2223")
ABC_STREAM = [0x1AA5DBA8, 0xBE99AF42, 0xE0C8FD68]  # for the seed 7


def compute_reference_stream(parent_stream, digest):
    k0, k1, c3 = parent_stream
    for low, high in np.frombuffer(digest[:16], "<u4").reshape(2, 2).tolist():
        k0, k1, c3, _ = compute_philox((low, high, 5 << 28, c3), (k0, k1))
    return [k0, k1, c3]


def test_stream_is_pinned():
    expected = compute_reference_stream((7, 0, 0), ABC_DIGEST)
    assert isorand.default_rng(7).fold_in("abc").state["stream"] == expected == ABC_STREAM


def test_streams_match_reference():
    rng = isorand.default_rng([1, 2])
    digests = [hashlib.sha256(name.encode(errors="surrogatepass")).digest() for name in NAMES]
    expected = [compute_reference_stream(rng.state["stream"], digest) for digest in digests]
    assert [rng.fold_in(name).state["stream"] for name in NAMES] == expected
    assert rng.fold_in(NAMES).state["stream"] == np.ravel(expected).tolist()


def test_strings_and_integers_have_distinct_streams():
    rng, digest_numbers = isorand.default_rng(7), np.frombuffer(ABC_DIGEST, "<u8").tolist()
    paths = [*zip(NAMES), [5], ["abc"], ["ab", "c"], ["c", "ab"], ["abc", ""], digest_numbers]
    assert len({tuple(rng.fold_in(*path).state["stream"]) for path in paths}) == len(paths)


def test_strings_chain_with_integers():
    rng = isorand.default_rng(7)
    assert rng.fold_in("a", 3, "b").state == rng.fold_in("a").fold_in(3).fold_in("b").state
    assert rng.state == isorand.default_rng(7).state


def test_string_subclasses_equal_their_value():
    rng, member = isorand.default_rng(7), enum.StrEnum("Split", {"TRAIN": "train"}).TRAIN
    for name in (member, np.str_("train"), np.array("train")):
        assert rng.fold_in(name).state == rng.fold_in("train").state


@pytest.mark.parametrize("dtype", [None, "U", "T", object])
def test_string_arrays_broadcast_with_batched_keys(device, dtype):
    names = [["query"], ["key"]]
    argument = names if dtype is None else np.array(names, dtype)
    batched_rng = device.create_rng(7).fold_in(device.create_array([4, 9, 2]))
    samples = batched_rng.fold_in(argument, "weight").normal(size=(2, 3, 5))
    reference_rng = isorand.default_rng(7)
    expected = [
        [reference_rng.fold_in(number, name, "weight").normal(size=5) for number in (4, 9, 2)]
        for (name,) in names
    ]
    assert_bitwise_equal(samples, np.array(expected))


def test_empty_string_array_keeps_shape():
    assert isorand.default_rng(7).fold_in(np.empty((0, 3), "U1")).state["shape"] == [0, 3]


def test_pandas_column_equals_list():
    column = pytest.importorskip("pandas").Series(["a", "b"])
    rng = isorand.default_rng(7)
    for dtype in (object, "string", "category"):
        assert rng.fold_in(column.astype(dtype)).state == rng.fold_in(["a", "b"]).state


@pytest.mark.parametrize("value", [b"a", ["a", 1], [1, "a"], ["a", None], [["a"], ["b", "c"]]])
def test_bytes_mixed_and_ragged_arguments_raise(value):
    with pytest.raises(TypeError):
        isorand.default_rng(7).fold_in(value)


@pytest.mark.parametrize("names", ["a", ["a", "b"]])
def test_dask_generator_matches_eager_generator(names):
    lazy_rng = pytest.importorskip("isorand.dask").default_rng(7).fold_in(names)
    expected = isorand.default_rng(7).fold_in(names).normal(size=(2, 6))
    assert_bitwise_equal(lazy_rng.normal(size=(2, 6), chunks=(1, 4)).compute(), expected)
