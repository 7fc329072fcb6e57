"""Every kernel compiles to PTX that NVIDIA's assembler accepts. No GPU is needed."""

import re

import numpy as np
import pytest
from helpers.compound_cases import COMPOUND_CASES
from helpers.devices import Device
from helpers.ptx import assemble_kernel, assemble_ptx, list_implicit_truncations
from helpers.sampler_cases import CUSTOM_KERNEL_CASES

import isorand
from isorand._core.backends.cpu.native import compile_object_code
from isorand._core.backends.cuda import driver
from isorand._core.backends.cuda import kernel as cuda
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.distributions import aten
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.fused_noise import DROPOUT, GUMBEL_LOGITS
from isorand._core.distributions.gamma import GAMMA
from isorand._core.distributions.normal import NORMAL
from isorand._core.distributions.wald import WALD
from isorand._core.dsl import U32
from isorand._core.dsl.memory import store_value
from isorand._core.dtypes import FLOAT32, FLOAT64, FLOAT_DTYPES, INT64
from isorand._core.engines.counter_layout import PhiloxStream, PositionWordSource
from isorand._core.kernels import offset_reservation
from isorand._core.kernels.argument_block import ArrayAccess, ElementwiseKernelSpec
from isorand._core.kernels.fused_noise import (
    TraversalOrder,
    apply_noise_contiguous,
    apply_noise_strided,
)
from isorand._core.kernels.tracing import CustomKernelSpec, IndirectStateKernel
from isorand._core.operations import registry
from isorand.debug import clear_plan_cache, inspect_kernels

DISTRIBUTIONS = list(registry.DISTRIBUTIONS.values())


@pytest.mark.parametrize(
    "spec",
    [
        ElementwiseKernelSpec.create_contiguous_spec(d, dtype)
        for d in DISTRIBUTIONS
        for dtype in d.dtypes
    ],
    ids=lambda spec: f"{spec.distribution}-{spec.out.dtype}",
)
def test_contiguous_kernels_assemble(spec, tmp_path):
    assemble_kernel(spec, tmp_path)


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(
            ElementwiseKernelSpec.create_contiguous_spec(d, dtype),
            marks=() if dtype is FLOAT32 or len(d.dtypes) == 1 else pytest.mark.deep,
            id=f"{d}-{dtype}",
        )
        for d in vars(aten).values()
        if isinstance(d, Distribution) and not d.algorithm
        for dtype in d.dtypes
    ],
)
def test_aten_kernels_assemble(spec, tmp_path):
    assemble_kernel(spec, tmp_path)


@pytest.mark.parametrize(
    ("name", "architecture", "copy_count"),
    [
        ("normal", "sm_75", 32),
        ("normal", "sm_90", 32),
        pytest.param("poisson", "sm_90", 16, marks=pytest.mark.deep),
    ],
)
def test_ars_table_takes_the_free_shared_memory(name, architecture, copy_count, tmp_path):
    spec = ElementwiseKernelSpec.create_contiguous_spec(
        registry.DISTRIBUTIONS[name], FLOAT32, "ars"
    )
    assemble_kernel(spec, tmp_path, architecture)
    assert f"aes_round_table_staged[{1024 * copy_count}]" in (tmp_path / "kernel.ptx").read_text()


def store_word_through_shared_memory(context, byte_count):
    out, position = context.reader.read_word(), context.header.position
    words = PositionWordSource(PhiloxStream(context.header.key, context.header.c3), position)
    buffer = context.target.create_thread_block().allocate_buffer("words", U32, byte_count // 4)
    buffer.store_value(context.target.get_thread_id(), words.get_primary_word(0))
    context.target.synchronize_block()
    store_value(out, buffer.load_value(position), align=4)


def test_function_result_is_truncated_explicitly(tmp_path):
    """The exact path returns the low bits of a float64 sum."""
    sampler = isorand.define_sampler(lambda rng: rng.zipf(3.0, dtype="int32") + rng.random())
    (kernel,) = inspect_kernels(sampler, size=99, target="cuda")
    assert not list_implicit_truncations(kernel.assembly)
    assemble_ptx(kernel.assembly, tmp_path)


@pytest.mark.parametrize(("used_kib", "table_sizes"), [(40, ["1024"]), (48, [])])
def test_ars_table_fits_beside_large_buffers(used_kib, table_sizes, tmp_path):
    spec = CustomKernelSpec(store_word_through_shared_memory, (1024 * used_kib,), engine="ars")
    assemble_kernel(spec, tmp_path)
    ptx = (tmp_path / "kernel.ptx").read_text()
    assert re.findall(r"\.b8 aes_round_table_staged\[(\d+)", ptx) == table_sizes


@pytest.mark.deep
@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=str)
def test_ars_kernels_assemble(distribution, tmp_path):
    for dtype in distribution.dtypes[:2]:
        spec = ElementwiseKernelSpec.create_contiguous_spec(distribution, dtype, "ars")
        assemble_kernel(spec, tmp_path)


@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, "philox") for name in CUSTOM_KERNEL_CASES]
    + [pytest.param(name, "ars", marks=pytest.mark.deep) for name in COMPOUND_CASES],
)
def test_custom_kernels_assemble(name, engine, tmp_path, monkeypatch):
    specs, find_plan = set(), NormalizedCall.find_plan

    def record_gpu_kernels(call, *arguments):
        if not call.operation.has_opaque_output:  # only a CPU swaps items in place
            plan = call.operation.build_plan(call.spec._replace(device=0), call.output)
            specs.update(launch.spec for launch in plan.launches)
        return find_plan(call, *arguments)

    monkeypatch.setattr(NormalizedCall, "find_plan", record_gpu_kernels)
    monkeypatch.setattr(driver, "get_multiprocessor_count", lambda device: 132)
    clear_plan_cache()
    CUSTOM_KERNEL_CASES[name](Device("cpu", engine))
    assert specs
    for spec in specs:
        assemble_kernel(spec, tmp_path)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=str)
def test_strided_kernels_assemble(distribution, tmp_path):
    kinds = distribution.parameters.values()
    arrays = tuple(
        ArrayAccess(INT64 if kind is ParameterKind.INTEGER else FLOAT32, 2) for kind in kinds
    )
    assemble_kernel(
        ElementwiseKernelSpec(
            distribution, ArrayAccess(distribution.dtypes[0], 2), arrays, 2, True
        ),
        tmp_path,
    )


@pytest.mark.parametrize(
    ("dtype", "is_transposed"), [("float64", False), ("float16", False), ("float32", True)]
)
def test_in_place_kernels_assemble(dtype, is_transposed, tmp_path):
    rng, x = isorand.default_rng(0), np.ones((64, 64), dtype)
    x = x.T if is_transposed else x
    common = CommonArguments(rng._state, None, None, x, None, None, True)
    call = NormalizedCall(registry.OPERATIONS["normal"], common, (x, 1.0))
    plan = call.operation.build_plan(call.spec._replace(device=0), call.output)
    validation_spec, *sampler_specs = dict.fromkeys(launch.spec for launch in plan.launches)
    assert [spec.in_place_index for spec in sampler_specs] == [0]
    for spec in (validation_spec, *sampler_specs):
        assemble_kernel(spec, tmp_path)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_120"])
def test_kernels_assemble_for_other_architectures(architecture, tmp_path):
    arrays = (ArrayAccess(FLOAT32, 0), None)
    assemble_kernel(
        ElementwiseKernelSpec(GAMMA, ArrayAccess(FLOAT32, 0), arrays),
        tmp_path,
        architecture,
    )
    assemble_kernel(
        ElementwiseKernelSpec.create_contiguous_spec(WALD, FLOAT64), tmp_path, architecture
    )


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_graph_kernels_assemble(architecture, tmp_path):
    batched_spec = ElementwiseKernelSpec.create_contiguous_spec(NORMAL, FLOAT32)._replace(
        run_axis_count=1
    )
    for spec in (
        batched_spec,
        CustomKernelSpec(offset_reservation.reserve_device_offsets),
        CustomKernelSpec(offset_reservation.rollback_device_offsets),
    ):
        assemble_kernel(IndirectStateKernel(spec), tmp_path, architecture)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_fused_noise_kernels_assemble(dtype, tmp_path):
    for noise, output_dtype in ((DROPOUT, dtype), (GUMBEL_LOGITS, dtype.compute_dtype)):
        assemble_kernel(
            ElementwiseKernelSpec(
                noise, ArrayAccess(output_dtype, 0), (ArrayAccess(dtype, 0), None)
            ),
            tmp_path,
        )
        assemble_kernel(
            CustomKernelSpec(
                apply_noise_strided, (noise, dtype, output_dtype, TraversalOrder(3, 1, True))
            ),
            tmp_path,
        )
    assemble_kernel(
        CustomKernelSpec(apply_noise_contiguous, (DROPOUT, dtype, dtype, TraversalOrder(4), 2)),
        tmp_path,
    )


@pytest.mark.parametrize("needs_wide_index", [False, True])
def test_transposed_output_kernel_assembles(needs_wide_index, tmp_path):
    layout = {
        "run_axis_count": 1,
        "is_transposed": True,
        "is_padded": True,
        "needs_wide_index": needs_wide_index,
    }
    assemble_kernel(
        ElementwiseKernelSpec(GAMMA, ArrayAccess(FLOAT32, 2), (None, None), **layout),
        tmp_path,
    )


@pytest.mark.parametrize(
    ("n", "k"),
    [(10**8, 10**8), (2**40, 10**7), (2**62, 99)]
    + [
        pytest.param(n, k, marks=pytest.mark.deep)
        for n, k in [(2**40, 99), (2**31, 10**5), (2 * 10**7, 10**7), (2**31, 2**31)]
    ],
)
def test_gpu_shuffle_kernels_assemble(n, k, tmp_path):
    for kernel in inspect_kernels("choice", a=n, size=k, replace=False, target="cuda"):
        assert not list_implicit_truncations(kernel.assembly)
        assemble_ptx(kernel.assembly, tmp_path)


def test_launcher_compiles():
    assert b"cuLaunchKernel" in compile_object_code(cuda.emit_launcher_module())
    assert b"cuStreamSynchronize" in compile_object_code(cuda.emit_launcher_module(waits=True))
