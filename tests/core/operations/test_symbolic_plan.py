"""At any lengths, a symbolic plan has the launches of the plan that Python builds for them."""

import random

import pytest
from helpers.symbolic import LENGTH_SLOTS, SCALAR_SLOT, build_compound_plan, create_evaluator

from isorand._core.arrays.view import CPU
from isorand._core.kernels.argument_block import Header
from isorand._core.operations.plan_builder import ANY_GPU
from isorand._core.operations.symbolic_plan import trace_symbolic_plan
from isorand._core.runtime.bindings import BINDING_COUNT, resolve_word
from isorand._core.runtime.launch_plan import LaunchPlan
from isorand._core.validation import validate_integer

MAX_LENGTHS = 2**35 - 1, 2**7 - 1, 2**19 - 1
HEADER_LENGTH = len(Header._fields)


def generate_lengths():
    """Yield lengths of every magnitude, half of them next to a power of two."""
    rng = random.Random(0)
    for index in range(200):
        exponents = [rng.uniform(1.5, limit.bit_length() - 1) for limit in MAX_LENGTHS]
        near_powers = [2 ** round(x) + rng.choice((-1, 0, 1)) for x in exponents]
        yield near_powers if index % 2 else [int(2**x) for x in exponents]


@pytest.mark.parametrize("device", [CPU, ANY_GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", ["permutation", "categorical", "multinomial"])
def test_launches_match_concrete_plan(name, device):
    def build_symbolic_plan(path):
        pairs = zip(map(path.read_binding, LENGTH_SLOTS), MAX_LENGTHS, strict=True)
        return build_compound_plan(
            name, device, *(validate_integer(x, "length", 1, y) for x, y in pairs)
        )

    plan = trace_symbolic_plan(build_symbolic_plan, LENGTH_SLOTS)
    equal_spec_count = launch_count = 0
    for lengths in generate_lengths():
        bindings = {slot: slot << 48 for slot in range(BINDING_COUNT)}
        bindings.update(zip(LENGTH_SLOTS, lengths, strict=True))
        evaluate, expected = create_evaluator(bindings), build_compound_plan(name, device, *lengths)
        assert evaluate(plan.is_valid) == 1
        assert evaluate(plan.workspace_size) == expected.workspace_size
        assert evaluate(plan.offset_increment) == expected.offset_increment
        enabled = [launch for launch in plan.launches if evaluate(launch.is_enabled)]
        for launch, expected_launch in zip(enabled, expected.launches, strict=True):
            # Python's plan has another kernel if it can drop an axis whose length happens to be 1.
            has_equal_spec = launch.spec == expected_launch.spec
            compared = slice(None if has_equal_spec else HEADER_LENGTH)
            expected_words = [resolve_word(x, bindings) for x in expected_launch.words[compared]]
            assert list(map(evaluate, launch.words[compared])) == expected_words
            equal_spec_count, launch_count = equal_spec_count + has_equal_spec, launch_count + 1
    assert equal_spec_count > 0.9 * launch_count


def test_workspace_size_is_maximum_over_other_arguments():
    def build_symbolic_plan(path):
        length, flag = path.read_binding(LENGTH_SLOTS[0]), path.read_binding(SCALAR_SLOT)
        if flag and length > 99:
            raise ValueError("too long")
        return LaunchPlan(CPU, (), workspace_size=50 if flag else length)

    plan = trace_symbolic_plan(build_symbolic_plan, LENGTH_SLOTS)
    evaluators = [create_evaluator({LENGTH_SLOTS[0]: length}) for length in (10, 99, 100)]
    assert [evaluate(plan.is_valid) for evaluate in evaluators] == [1, 1, 0]
    assert [evaluate(plan.workspace_size) for evaluate in evaluators[:2]] == [50, 99]
