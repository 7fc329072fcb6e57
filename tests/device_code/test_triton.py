"""`isorand.triton`: what Triton compiles it to, and its values on a GPU."""

import runpy

import numpy as np
import pytest
import torch
from helpers import device_code_cases as cases
from helpers.arrays import assert_bitwise_equal

import isorand
from isorand._core.distributions.registry import DISTRIBUTIONS

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
samplers = pytest.importorskip("isorand.triton")

STREAM_TYPE = ("i64", "i64", "i64", "i32")


@triton.jit
def fill_samples(out, stream, offset, pointers, function: tl.constexpr, width: tl.constexpr):
    start = tl.program_id(0) * (128 * width)
    parameters = [tl.load(pointer) for pointer in pointers]
    dtype: tl.constexpr = out.dtype.element_ty
    samples = function(stream, offset + start + width * tl.arange(0, 128), *parameters, dtype=dtype)
    tl.store(out + start + tl.arange(0, 128 * width), tl.reshape(samples, 128 * width))


@triton.jit
def fill_from_children(samples, counts, constants, stream, values):
    rows = tl.arange(0, 256)
    value = tl.load(values + rows)
    children = samplers.fold_in(stream, rows - 100)
    tl.store(samples + rows, samplers.normal(children, 9, scale=value))
    children = samplers.spawn(samplers.fold_in(stream, -3), rows)
    indices = 4 * rows[:, None] + tl.arange(0, 4)
    tl.store(counts + indices, samplers.poisson4(children, 4, value, dtype=tl.int32))
    tl.store(constants, samplers.gamma(2**64 - 1, 5, 0.1, dtype=tl.float64))
    tl.store(constants + 1 + tl.arange(0, 4), samplers.binomial4(7, 2, 1e6, 0.3))


@triton.jit
def fill_masked_rows(out, stream, seed, offset, rates, row_length, depth, p: tl.float64):
    """Lanes beyond `row_length` load undefined rates, and the loop carries `stream`."""
    for level in range(depth):
        stream = samplers.fold_in(stream, level)
    columns = tl.arange(0, 64)[None, :]
    indices, mask = row_length * tl.arange(0, 4)[:, None] + columns, columns < row_length
    counts = samplers.poisson(stream, offset + indices, tl.load(rates + indices, mask))
    tl.store(out + indices, counts + samplers.geometric(seed, indices, p), mask)


@triton.jit
def store_result(out, function: tl.constexpr, stream, position, parameter, dtype: tl.constexpr):
    tl.store(out, function(stream, position, parameter, 1, dtype=dtype))


@triton.jit
def multiply_with_dropout(out, matrix, seed, step_count):
    rows = tl.arange(0, 64)[:, None]
    indices = 64 * rows + tl.arange(0, 64)
    factor, total = tl.load(matrix + indices), tl.zeros((64, 64), tl.float32)
    for step in range(step_count):
        groups = samplers.bernoulli8(
            samplers.fold_in(seed, step), 64 * rows + 8 * tl.arange(0, 8), 0.1
        )
        scores = tl.where(tl.reshape(groups, 64, 64), 0, tl.dot(factor, factor))
        total += tl.dot(scores.to(tl.float16), factor)
    tl.store(out + indices, total)


def compile_kernel(kernel, signature, **constants):
    from triton.backends.compiler import GPUTarget

    signature = {x: "constexpr" if x in constants else signature[x] for x in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32))


def compare_with_python(name, dtype, engine="philox"):
    stream = samplers.get_stream(cases.create_rng(engine))
    for parameters, offset, size in cases.generate_draws(name, dtype):
        expected = cases.compute_expected(name, dtype, parameters, offset, size, engine)
        scalars = cases.convert_parameters(name, parameters)
        pointers = tuple(torch.from_numpy(np.array([x])).cuda() for x in scalars)
        for width in cases.list_widths(name):
            out = torch.empty(size, dtype=getattr(torch, dtype), device="cuda")
            function = getattr(samplers, name if width == 1 else f"{name}{width}")
            fill_samples[(size // 128 // width,)](out, stream, offset, pointers, function, width)
            assert_bitwise_equal(out, expected)


def test_default_fusion_leaves_exact_instructions():
    signature = {
        "out": "*fp32",
        "stream": STREAM_TYPE,
        "offset": "i64",
        "pointers": ("*fp32",) * 2,
    }
    kernel = compile_kernel(fill_samples, signature, function=samplers.gamma4, width=4)
    assert kernel.metadata.enable_fp_fusion
    assert not cases.find_inexact_instructions(kernel.asm["ptx"])
    assert kernel.asm["ptx"].count("call.uni") == 1


def test_dropout_between_matrix_products_compiles():
    signature = {"out": "*fp32", "matrix": "*fp16", "seed": "i64", "step_count": "i32"}
    ptx = compile_kernel(multiply_with_dropout, signature).asm["ptx"]
    assert "wgmma" in ptx and not cases.find_inexact_instructions(ptx)


def test_float32_scalar_for_float32_samples_compiles():
    constants = {"function": samplers.normal, "stream": 0, "position": 0, "dtype": tl.float32}
    kernel = compile_kernel(store_result, {"out": "*fp32", "parameter": "fp32"}, **constants)
    assert not cases.find_inexact_instructions(kernel.asm["ptx"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": tl.int32}, "dtype of gamma must be one of float64, .*; got int32"),
        ({"dtype": "float32"}, "must be one of tl.float64, .*; got 'float32'"),
        ({"stream": -1}, r"seed must be an integer in \[0, 18446744073709551615\]; got -1"),
        ({"stream": (7, 0, 0)}, "stream must be .* from get_stream; got a tuple of 3 items"),
        ({"dtype": tl.float64}, "shape is used in float64; got a float32 scalar.* tl.float64"),
        ({"position": 0.5}, "position must be an integer"),
        ({"function": samplers.binomial, "dtype": tl.int64}, "n must be an integer; got a tensor"),
    ],
)
def test_misuse_is_a_compile_error(changes, message):
    constants = {"function": samplers.gamma, "stream": 0, "position": 0, "dtype": tl.float32}
    with pytest.raises(triton.CompilationError) as error_info:
        compile_kernel(store_result, {"out": "*fp32", "parameter": "fp32"}, **constants | changes)
    error = error_info.value
    while error.__cause__:
        error = error.__cause__
    with pytest.raises((TypeError, ValueError), match=message):
        raise error


def test_streams_share_one_specialization():
    """Triton specializes an integer on its width, and on whether it is 1 or a multiple of 16."""
    for seed in (0, 1, 16, 2**32 - 1, 2**64 - 1, 2**100):
        *words, padding = samplers.get_stream(isorand.default_rng(seed))
        assert padding == 0 and all(2**32 < x < 2**63 and x % 16 for x in words)


def test_get_stream_rejects_other_arguments():
    with pytest.raises(TypeError, match="rng must be an isorand Generator; got 7"):
        samplers.get_stream(7)
    with pytest.raises(ValueError, match=r"batched keys of shape \(2,\)"):
        samplers.get_stream(isorand.default_rng(0).fold_in([1, 2]))


def test_public_names_and_docstrings():
    assert {*DISTRIBUTIONS, "gamma4", "bernoulli8"} <= set(samplers.__all__)
    assert all("Returns\n" in getattr(samplers, name).__doc__ for name in samplers.__all__)
    assert not hasattr(samplers, "normal8")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "engine"),
    [
        ("bits", "uint64", "philox"),
        ("bernoulli", "bool", "philox"),
        ("uniform", "float16", "philox"),
        ("normal", "float32", "philox"),
        ("normal", "bfloat16", "ars"),
        ("gamma", "float64", "philox"),
        ("binomial", "int64", "philox"),
        ("integers", "int16", "philox"),
    ],
)
def test_values(name, dtype, engine):
    compare_with_python(name, dtype, engine)


@pytest.mark.gpu
@pytest.mark.deep
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_values_of_every_distribution(name):
    for dtype in cases.list_pinned_dtypes(name)[:2]:
        compare_with_python(name, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["philox", "ars"])
def test_child_streams_and_parameters_for_each_element(engine):
    rng, values = cases.create_rng(engine), np.geomspace(1e-42, 1e9, 256, dtype="float32")
    samples = torch.empty(256, device="cuda")
    counts = torch.empty(256, 4, dtype=torch.int32, device="cuda")
    constants = torch.empty(5, dtype=torch.float64, device="cuda")
    arguments = samplers.get_stream(rng), torch.from_numpy(values).cuda()
    fill_from_children[(1,)](samples, counts, constants, *arguments)
    children = rng.fold_in(np.arange(256) - 100)
    expected = children.normal(0, values[:, None], size=(256, 10), dtype="float32")[:, 9]
    assert_bitwise_equal(samples, expected.copy())
    pairs = zip(rng.fold_in(-3).spawn(256), values, strict=True)
    assert counts.tolist() == [child.poisson(lam, 8)[4:].tolist() for child, lam in pairs]
    assert constants.tolist() == [
        isorand.default_rng(2**64 - 1).gamma(0.1, size=6)[5],
        *isorand.default_rng(7).binomial(10**6, 0.3, size=6)[2:],
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "engine"), [(-5, "philox"), (2**63 + 1, "ars")])
def test_masked_lanes_and_scalar_arguments(seed, engine):
    rng, rates = cases.create_rng(engine), np.geomspace(0.01, 1e9, 4 * 37, dtype="float32")
    out, offset, p = torch.empty(rates.size, dtype=torch.int64, device="cuda"), 2**32 - 50, 1e-9
    arguments = samplers.get_stream(rng), seed, offset, torch.from_numpy(rates).cuda(), 37, 2, p
    fill_masked_rows[(1,)](out, *arguments)
    child = rng.fold_in(0, 1)
    child.offset = offset
    expected = child.poisson(rates) + isorand.default_rng(seed % 2**64).geometric(p, rates.size)
    assert_bitwise_equal(out, expected)


@pytest.mark.gpu
def test_dropout_example(capsys):
    runpy.run_path(str(cases.ROOT / "examples/triton_dropout.py"), run_name="__main__")
    assert capsys.readouterr().out.count("are equal") == 2


@pytest.mark.gpu
def test_manual_example(tmp_path):
    (code,) = cases.list_manual_blocks("Triton", "py")
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "example.py"))
