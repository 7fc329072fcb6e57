"""`isorand.debug`: kernel inspection and the plan cache's counters."""

import numpy as np
import pytest
from helpers.dispatch_paths import OpaqueInt

import isorand
from isorand.debug import clear_plan_cache, get_plan_cache_info, inspect_kernels

PHILOX_MULTIPLIER = str(0xD2511F53)


def test_counters_distinguish_misses_and_both_kinds_of_hit():
    rng = isorand.default_rng(0)
    clear_plan_cache()
    assert get_plan_cache_info()[:4] == (0, 0, 0, 0)
    for size in (3, 4, 5, 6, OpaqueInt(3), OpaqueInt(4)):
        rng.normal(size=size)
    info = get_plan_cache_info()
    assert (info.native_hits, info.python_hits, info.misses) == (3, 2, 1)
    assert 0 < info.entry_count < info.max_entry_count


def test_cpu_kernel_has_ir_and_assembly():
    (kernel,) = inspect_kernels("bits", size=9)
    assert "define" in kernel.llvm_ir and PHILOX_MULTIPLIER in kernel.llvm_ir
    assert "run:" in kernel.assembly and ".entry" not in kernel.assembly


@pytest.mark.parametrize(("compute_capability", "ptx_target"), [(75, "sm_50"), (90, "sm_80")])
def test_ptx_needs_no_gpu(compute_capability, ptx_target):
    (kernel,) = inspect_kernels(
        "normal", size=9, dtype="float32", target="cuda", compute_capability=compute_capability
    )
    assert "nvvm" in kernel.llvm_ir
    assert ".entry fill" in kernel.assembly
    assert f".target {ptx_target}" in kernel.assembly


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_code_depends_on_dtypes_and_layouts_but_not_on_values(target):
    def get_ir(**options):
        return [x.llvm_ir for x in inspect_kernels("normal", size=9, target=target, **options)]

    assert get_ir(scale=2.0) == get_ir(scale=3.0) != get_ir(scale=2.0, dtype="float32")
    assert get_ir(scale=np.ones(9)) == get_ir(scale=np.zeros(9)) != get_ir(scale=2.0)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_compound_method_lists_each_kernel_in_launch_order(target):
    variates, normalization = inspect_kernels("dirichlet", alpha=[1, 2], size=9, target=target)
    assert PHILOX_MULTIPLIER in variates.llvm_ir and PHILOX_MULTIPLIER not in normalization.llvm_ir


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("norml", {}, "did you mean 'normal'"),
        ("normal", {"target": "tpu"}, "target"),
        ("normal", {"sigma": 1}, "no parameter 'sigma'"),
        ("normal", {"scale": -1}, "scale must be at least 0"),
        ("gamma", {}, "needs the parameter 'shape'"),
    ],
)
def test_invalid_argument_is_named(name, options, message):
    with pytest.raises((ValueError, isorand.UnsupportedError), match=message):
        inspect_kernels(name, **options)
