"""ARS-7's words: published vectors, the counter layout, and each instruction set."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import philox_reference as layout_reference
from helpers.arrays import to_numpy
from helpers.ars_reference import compute_ars
from helpers.devices import Device
from helpers.sampler_cases import compute_case_digest, load_pinned_digests
from helpers.subprocesses import run_in_subprocess
from llvmlite import binding, ir

from isorand._core.backends.compiler import create_target_machine, optimize_module
from isorand._core.backends.cpu.functions import define_function, emit_return
from isorand._core.backends.cpu.host import CpuSpec, get_host_cpu
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import U64, where
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dtypes import INT64
from isorand._core.engines.ars import ARS, compute_ars_block
from isorand._core.engines.block_engine import get_current_engine

# Each row is a round count, a counter, a key and a block.
VECTORS = [
    [int(round_count), *(int(word, 16) for word in words)]
    for line in Path(__file__).with_name("ars_vectors.txt").read_text().splitlines()
    if not line.startswith("#")
    for _, round_count, *words in [line.split()]
]
X86_TRIPLE, AARCH64_TRIPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def test_published_vectors():
    assert {row[0] for row in VECTORS} == {7, 10}
    for round_count, *words in VECTORS:
        counter, key, block = words[:4], words[4:8], words[8:]
        key_integer = sum(word << 32 * i for i, word in enumerate(key))
        assert compute_ars_block(counter, key_integer, round_count) == block
        assert compute_ars(counter, key, round_count) == block


def select_block_word(context, *parameters):
    *inputs, word_index = (x.convert_to(U64) for x in parameters)
    words = get_current_engine().compute_blocks(inputs)
    return sum(where(word_index == i, word, 0) for i, word in enumerate(words)).convert_to(U64)


BLOCK_WORD = Distribution(
    "block word",
    select_block_word,
    dict.fromkeys(("c0", "c1", "c2", "c3", "k0", "k1", "word_index"), ParameterKind.INTEGER),
    dtypes=(INT64,),
)


def check_compiled_vectors(device):
    """A generator's key has 64 bits, so this takes the vectors whose other key words are 0."""
    rows = np.array([row[1:] for row in VECTORS if row[0] == 7 and row[7:9] == [0, 0]])
    assert len(rows) > 20
    columns = [*np.repeat(rows[:, :6], 4, axis=0).T, np.arange(4 * len(rows)) % 4]
    arrays = (device.create_array(np.ascontiguousarray(x)) for x in columns)
    actual = device.run_distribution(BLOCK_WORD, *arrays, dtype="int64")
    assert actual.tolist() == rows[:, 8:].ravel().tolist()


def test_compiled_blocks_match_published_vectors(ars_device):
    check_compiled_vectors(ars_device)


@pytest.mark.parametrize("offset", [0, 3, 2**34 - 150, 2**64 - 301])
def test_primary_words_match_reference(ars_device, offset):
    rng = ars_device.create_rng([5, 6])  # counter word 3 is nonzero
    high_words, low_words = (
        [layout_reference.compute_primary_word(rng, offset + i, word_index) for i in range(300)]
        for word_index in range(2)
    )
    rng.offset = offset
    assert to_numpy(rng.bits(300)).tolist() == high_words
    rng.offset = offset
    expected = [high << 32 | low for high, low in zip(high_words, low_words, strict=True)]
    assert to_numpy(rng.bits(300, "uint64")).tolist() == expected


def test_retry_blocks_match_reference(ars_device):
    rng, span = ars_device.create_rng(9), 2**63 + 12345  # half of all attempts are rejected

    def sample_reference(position):
        words = [layout_reference.compute_primary_word(rng, position, i) for i in range(2)]
        for attempt in range(64):
            high, low = divmod((words[0] << 32 | words[1]) * span, 2**64)
            if low >= 2**64 % span:
                return high
            words = layout_reference.compute_retry_block(rng, position, 0, attempt)

    actual = to_numpy(rng.integers(span, size=300, dtype="uint64"))
    assert actual.tolist() == [*map(sample_reference, range(300))]


def test_half_words_match_reference(ars_device):
    rng = ars_device.create_rng(4)
    blocks = [layout_reference.compute_block(rng, index, 1 << 28) for index in range(40)]
    expected = np.array(blocks, "<u4").view("<u2").ravel() < 2**15
    assert to_numpy(rng.bernoulli(0.5, 320)).tolist() == expected.tolist()


def test_children_match_reference(ars_device):
    rng, number = ars_device.create_rng([1, 2]), 2**40 + 3
    expected = layout_reference.compute_block(rng, number, 3 << 28)[:3]
    for argument in (number, np.int64(number), ars_device.create_array([number])):
        assert rng.fold_in(argument).state["stream"] == expected
    assert rng.spawn(3)[2].state["stream"] == layout_reference.compute_block(rng, 2, 4 << 28)[:3]


INSTRUCTION_SET_CASES = ["standard_gamma(0.7):float64", "choice, most", "permutation, row streams"]


def print_digests_without_features(*feature_names):
    """Runs in a subprocess, as on a CPU that lacks these features."""
    features = binding.get_host_cpu_features()
    features.update(dict.fromkeys(feature_names, False))
    binding.get_host_cpu_features = lambda: features
    get_host_cpu.cache_clear()
    check_compiled_vectors(device := Device("cpu", "ars"))
    digests = [compute_case_digest(name, device) for name in INSTRUCTION_SET_CASES]
    print(json.dumps([get_host_cpu().aes_bits, digests]))


@pytest.mark.skipif(not binding.get_host_cpu_features().get("aes"), reason="needs AES instructions")
@pytest.mark.skipif(not get_host_cpu().is_x86, reason="removes features of x86-64")
@pytest.mark.parametrize(
    ("missing_features", "aes_bits"),
    [
        (["vaes"], 128),
        (["aes", "vaes"], 0),
        pytest.param(["vaes", "avx2", "avx512vl"], 128, marks=pytest.mark.deep),
    ],
    ids=str,
)
def test_instruction_sets_give_pinned_digests(missing_features, aes_bits):
    output = run_in_subprocess(print_digests_without_features, *missing_features, ISORAND_CPU="")
    expected = [load_pinned_digests("ars")[name] for name in INSTRUCTION_SET_CASES]
    assert json.loads(output) == [aes_bits, expected]


def create_cpu(triple, name, vector_bits):
    return CpuSpec(triple, name, "", vector_bits, has_float16_conversion=True)


@pytest.mark.parametrize(
    ("cpu", "expected_counts"),
    [
        (
            create_cpu(X86_TRIPLE, "x86-64-v4", 512).enable_aes(has_vaes=True),
            {r"vaesenc\s.*zmm": 24, r"vaesenclast\s.*zmm": 4},
        ),
        (
            create_cpu(X86_TRIPLE, "x86-64-v3", 256).enable_aes(has_vaes=True),
            {r"vaesenc\s.*ymm": 48, r"vaesenclast\s.*ymm": 8},
        ),
        (
            create_cpu(X86_TRIPLE, "x86-64-v4", 512).enable_aes(),
            {r"vaesenc\s.*xmm": 96, r"vaesenclast\s.*xmm": 16},
        ),
        (create_cpu(X86_TRIPLE, "x86-64", 128).enable_aes(), {r"\taesenc\s": 96, "vaes": 0}),
        (create_cpu(X86_TRIPLE, "x86-64", 128), {"aesenc": 0}),
        (create_cpu(AARCH64_TRIPLE, "generic", 128).enable_aes(), {r"aese\s": 112, "aesmc": 96}),
        (create_cpu(AARCH64_TRIPLE, "generic", 128), {r"aese\s": 0}),
    ],
    ids=lambda x: f"{x.triple[:7]}-{x.vector_bits}-{x.aes_bits}" if isinstance(x, CpuSpec) else "",
)
def test_instruction_counts_of_16_blocks(cpu, expected_counts):
    module = ir.Module()
    with define_function(module, "run", 6, cpu=cpu) as (address, *other_inputs):
        inputs = [load_value(address, U64, 16), *other_inputs]
        store_value(address, ARS.compute_consecutive_words(inputs, True))
        emit_return(0)
    machine = create_target_machine(*cpu[:3])
    assembly = machine.emit_assembly(optimize_module(module, machine))
    assert {x: len(re.findall(x, assembly)) for x in expected_counts} == expected_counts
