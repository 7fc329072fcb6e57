"""The fragments that every language receives: their set-up, and their form as LLVM assembly."""

import re

import pytest
from helpers.ptx import assemble_ptx

from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dsl import F32, U32
from isorand._core.dtypes import FLOAT32, FLOAT64, INT64
from isorand._core.integrations.device_code import samplers
from isorand._core.integrations.device_code.fragment import Fragment, Operand
from isorand._core.integrations.device_code.hoisting import split_blocks, split_setup
from isorand._core.integrations.device_code.llvm_assembly import generate_standalone_calls
from isorand._core.kernels.inline_samples import InlineSampler

PARAMETER, WORD, SAMPLE = Operand("scale", F32), Operand("word", U32), Operand("sample", F32)


def split_statements(*statements):
    fragment = Fragment((SAMPLE,), (WORD, PARAMETER), statements)
    return [list(x.statements) for x in split_setup(fragment, [PARAMETER])]


def test_setup_keeps_only_branches_on_parameters():
    setup, remainder = split_statements(
        *("mov.b32 r1,scale", "mov.b32 r2,word", "setp.gt.f32 p1,r1,0f00000000", "@!p1 bra END"),
        *("setp.eq.b32 p2,r2,0", "@p2 bra END", "sqrt.rn.f32 r3,r1", "mul.rn.f32 r4,r3,r2"),
        *("mov.b32 sample,r4", "END:"),
    )
    assert setup == [
        *("mov.b32 r1,scale", "setp.gt.f32 p1,r1,0f00000000", "mov.b32 r3,0", "@!p1 bra S1"),
        *("sqrt.rn.f32 r3,r1", "S1:", "selp.b32 state0,1,0,p1", "mov.b32 state1,r3"),
    ]
    assert remainder == [
        *("setp.ne.b32 p1,state0,0", "mov.b32 r3,state1", "mov.b32 r1,scale", "mov.b32 r2,word"),
        *("@!p1 bra END", "setp.eq.b32 p2,r2,0", "@p2 bra END", "mul.rn.f32 r4,r3,r2"),
        *("mov.b32 sample,r4", "END:"),
    ]


def test_setup_after_a_join_is_unconditional():
    setup, _ = split_statements(
        *("mov.b32 r1,scale", "setp.gt.f32 p1,r1,0f00000000", "@p1 bra L1", "mov.b32 r2,word"),
        *("L1:", "sqrt.rn.f32 r3,r1", "mov.b32 sample,r3"),
    )
    assert "sqrt.rn.f32 r3,r1" in setup and not any("bra" in x for x in setup)


def test_block_under_a_branch_is_not_shared():
    blocks = [f"block {{r{i}0,r{i}1,r{i}2,r{i}3}},r1,r1,r1,r1,r1,r1" for i in (1, 2)]
    statements = (
        *("mov.b32 r1,word", blocks[0], "mov.b32 r2,scale", "setp.gt.f32 p1,r2,r10", "@p1 bra END"),
        *(blocks[1], "mov.b32 sample,r20", "END:"),
    )
    shared, remainder = split_blocks(Fragment((SAMPLE,), (WORD, PARAMETER), statements), [WORD])
    assert shared.statements == ("mov.b32 r1,word", blocks[0], "mov.b32 shared0,r10")
    assert blocks[1] in remainder.statements and blocks[0] not in remainder.statements


@pytest.mark.parametrize(
    "statements",
    [
        ("mov.b32 r2,r1", "L1:", "add.rn.f32 r2,r2,r1", "setp.lt.f32 p1,r2,r1", "@p1 bra L1"),
        ("add.cc.u32 r3,r1,r1", "addc.u32 r2,r1,r1"),
        ("ld.global.nc.b32 r2,[r1]",),
    ],
    ids=["loop variable", "carry", "load"],
)
def test_statements_that_stay(statements):
    statements = ["mov.b32 r1,scale", *statements, "mov.b32 sample,r2"]
    assert split_statements(*statements) == [statements]


def format_kernel(calls):
    """Return PTX that runs the inline assembly `calls` in order, as LLVM would print it."""
    lines, registers = [], {}
    for call in calls:
        for operand in call.inputs + call.outputs:
            if operand.name not in registers or operand in call.outputs:
                registers[operand.name] = f"%value{len(lines)}"
                lines.append(f".reg .b{operand.type.bits} {registers[operand.name]};")
        names = [registers[x.name] for x in call.outputs + call.inputs]
        lines.append(re.sub(r"\$(\d+)", lambda match, x=names: x[int(match[1])], call.text))
    header = ".version 7.8\n.target sm_75\n.address_size 64\n.visible .entry run() {"
    return "\n".join([header, *lines, "ret;\n}"])


def assemble_sampler(sampler, engine, directory):
    widths = samplers.list_widths(sampler.distribution)
    fragments = [
        x for width in widths for x in samplers.compile_fast_path(sampler, width).fragments
    ]
    fragments += [samplers.compile_exact_path(sampler), samplers.compile_child_stream()]
    calls = generate_standalone_calls(fragments, engine)
    assemble_ptx(format_kernel(calls), directory)


@pytest.mark.parametrize(
    ("name", "dtype", "engine"),
    [
        ("vonmises", FLOAT32, "philox"),
        ("exponential", FLOAT64, "ars"),
        ("integers", INT64, "philox"),
    ],
)
def test_self_contained_assembly_is_valid(tmp_path, name, dtype, engine):
    assemble_sampler(InlineSampler(DISTRIBUTIONS[name], dtype), engine, tmp_path)


@pytest.mark.deep
@pytest.mark.parametrize("distribution", DISTRIBUTIONS.values(), ids=str)
def test_assembly_of_every_dtype_is_valid(tmp_path, distribution):
    for dtype in distribution.dtypes:
        assemble_sampler(InlineSampler(distribution, dtype), "philox", tmp_path)
