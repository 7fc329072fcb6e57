"""The fused-noise operations select each kernel for the layouts that it supports."""

from math import prod

import pytest

from isorand._core.arrays.view import CPU
from isorand._core.distributions.fused_noise import DROPOUT, GUMBEL_LOGITS
from isorand._core.dtypes import FLOAT32, INT64
from isorand._core.kernels.fused_noise import apply_noise_contiguous, apply_noise_strided
from isorand._core.kernels.tracing import IndirectStateKernel
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.fused_noise import FusedNoiseOperation, count_vector_groups
from isorand._core.operations.operation import CallSpec
from isorand._core.runtime.bindings import Reference, Slot, get_parameter_slot

GPU = 0
ELEMENTWISE = None


def build_plan(noise, device, shape, element_strides, address=0, state_shape=None):
    operation, strides = FusedNoiseOperation(noise), tuple(4 * x for x in element_strides)
    arguments = {k: Reference(get_parameter_slot(i)) for i, k in enumerate(operation.parameters)}
    arguments |= {
        "x": ArraySpec(arguments["x"], shape, strides, FLOAT32),
        "state_array": state_shape
        and ArraySpec.create_contiguous(arguments["state_array"], state_shape, INT64),
    }
    if device == CPU or count_vector_groups(noise, address, prod(shape)) is None:
        arguments["group_count"] = None
    out = ArraySpec(Reference(Slot.OUT), shape, strides, FLOAT32)
    call = CallSpec(arguments, FLOAT32, device, out=out)
    return operation.build_plan(call, operation.infer_output(call))


@pytest.mark.parametrize(
    ("arguments", "expected_body"),
    [
        ((DROPOUT, GPU, (1024,), (1,)), apply_noise_contiguous),
        ((DROPOUT, GPU, (4, 8, 16), (16, 64, 1)), apply_noise_contiguous),
        ((DROPOUT, GPU, (1024,), (1,), 4), ELEMENTWISE),
        ((DROPOUT, GPU, (1000,), (1,)), ELEMENTWISE),
        ((DROPOUT, CPU, (1024,), (1,)), ELEMENTWISE),
        ((GUMBEL_LOGITS, GPU, (1024,), (1,)), ELEMENTWISE),
        ((DROPOUT, GPU, (32, 9), (1, 32)), apply_noise_strided),
        ((GUMBEL_LOGITS, CPU, (32, 9), (1, 32)), apply_noise_strided),
        ((DROPOUT, GPU, (32, 7), (1, 32)), ELEMENTWISE),
    ],
)
def test_kernel_selection(arguments, expected_body):
    plan = build_plan(*arguments)
    assert {getattr(launch.spec, "body", ELEMENTWISE) for launch in plan.launches} == {
        expected_body
    }


@pytest.mark.parametrize("state_shape", [(3,), (4, 3)], ids=["one stream", "row streams"])
def test_state_array_makes_launch_capturable(state_shape):
    plan = build_plan(DROPOUT, GPU, (4, 256), (256, 1), state_shape=state_shape)
    assert [type(launch.spec) for launch in plan.launches] == [IndirectStateKernel]
