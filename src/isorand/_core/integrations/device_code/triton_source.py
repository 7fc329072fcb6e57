"""The fragments as Triton functions.

Triton compiles source text, and a scalar function of `map_elementwise` takes no constants. So the
source of each specialization is generated, when a kernel first needs it.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import triton.language as tl

from isorand._core.distributions.base import ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dsl import F32, F64, U32, U64
from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations.device_code import samplers, triton_arguments
from isorand._core.integrations.device_code.fragment import Fragment
from isorand._core.integrations.device_code.llvm_assembly import generate_standalone_calls
from isorand._core.integrations.device_code.python_interface import execute_source, select_sampler
from isorand._core.kernels.inline_samples import InlineSampler
from isorand.errors import UnsupportedError

_OPERAND_TYPES = {U32: "tl.uint32", U64: "tl.uint64", F32: "tl.float32", F64: "tl.float64"}
TYPE_NAMES = {name: "int1" if name == "bool" else name for name in DTYPES_BY_NAME}

_SPECIALIZATION = """
@triton.jit(noinline=True)
def compute_exact(key, c3, position{parameters}):
    {exact_calls}
    return sample0

@triton.jit
def replace_deferred({samples}, {flags}, is_any_deferred, key, c3, position{parameters}):
    is_unaligned = position % {width} != 0
    if (is_any_deferred != 0) | is_unaligned:
        mask = tl.where(is_unaligned, {full_mask}, {mask})
        while mask != 0:
            lowest_bit = mask & (0 - mask)
            exact = compute_exact(key, c3, position + ({lane}){parameters})
            {selections}
            mask ^= lowest_bit
    return {samples}

@triton.jit
def draw_samples(stream, position{arguments}):
    key, c3 = decode_stream(stream)
    position = convert_to_word(position, "position", 0)
    group_index = position // {positions_per_block}
    {conversions}
    {fast_calls}
    arguments = {samples}, {flags}, is_any_deferred, key, c3, position{parameters}
    if len(sample0.shape) == 0:
        {samples} = replace_deferred(*arguments)
    else:
        {samples} = tl.map_elementwise(replace_deferred, *arguments)
    return {result}
"""
_CHILD_STREAM = """
@triton.jit
def derive_child(key, c3, index, domain):
    {calls}
    return child_key, child_c3
"""


def _format_calls(fragments: Sequence[Fragment], engine: str) -> str:
    """Return statements that assign the outputs of `fragments`, at one level of indentation."""
    statements = []
    for call in generate_standalone_calls(fragments, engine):
        outputs = "".join(f"{x.name}, " for x in call.outputs)
        inputs = ", ".join(x.name for x in call.inputs)
        types = "".join(f"{_OPERAND_TYPES[x.type]}, " for x in call.outputs)
        arguments = f"{call.text!r}, {call.constraints!r}, [{inputs}], ({types})"
        statements.append(f"({outputs}) = tl.inline_asm_elementwise({arguments}, True, 1)")
    return "\n    ".join(statements)


def _generate_conversions(sampler: InlineSampler) -> Iterator[str]:
    operands = iter(samplers.list_parameter_operands(sampler))
    for index, (name, kind) in enumerate(sampler.distribution.parameters.items()):
        operand = next(operands)
        if kind is ParameterKind.INTEGER:
            high = next(operands)
            yield f"{operand.name}, {high.name} = split_integer(argument{index}, {name!r})"
        else:
            type = _OPERAND_TYPES[operand.type]
            yield f"{operand.name} = convert_to_float(argument{index}, {name!r}, {type})"


def _format_join(names: Sequence[str]) -> str:
    """Return an expression whose trailing axes of length 2 hold `names`, in C order."""
    if len(names) == 1:
        return names[0]
    return f"tl.join({_format_join(names[::2])}, {_format_join(names[1::2])})"


def _format_result(sampler: InlineSampler, sample_names: Sequence[str]) -> str:
    dtype, type = sampler.dtype, f"tl.{TYPE_NAMES[sampler.dtype.name]}"
    is_float16 = dtype.kind == "f" and dtype.itemsize == 2
    conversion = f".to(tl.uint16).to({type}, bitcast=True)" if is_float16 else f".to({type})"
    joined = _format_join([name + conversion for name in sample_names])
    width = len(sample_names)
    return joined if width == 1 else f"tl.reshape({joined}, sample0.shape + ({width},))"


def _execute_source(source: str, label: str) -> dict[str, Any]:
    """Triton identifies a function by its module and name, so `label` becomes the module."""
    return execute_source(
        source, label, vars(triton_arguments) | {"__name__": f"isorand.triton.{label}"}
    )


@cache
def _define_specialization(sampler: InlineSampler, width: int, engine: str) -> Any:
    sample_names = [f"sample{i}" for i in range(width)]
    flags = [f"is_deferred{i}" for i in range(width)]
    parameters = "".join(f", {x.name}" for x in samplers.list_parameter_operands(sampler))
    selections = (
        f"{name} = tl.where(lowest_bit == {1 << i}, exact, {name})"
        for i, name in enumerate(sample_names)
    )
    lane_terms = (f"(lowest_bit >= {1 << i}).to(tl.uint32)" for i in range(1, width))
    source = _SPECIALIZATION.format(
        width=width,
        positions_per_block=sampler.distribution.positions_per_block,
        samples=", ".join(sample_names),
        flags=", ".join(flags),
        parameters=parameters,
        arguments="".join(f", argument{i}" for i in range(len(sampler.distribution.parameters))),
        exact_calls=_format_calls([samplers.compile_exact_path(sampler)], engine),
        fast_calls=_format_calls(samplers.compile_fast_path(sampler, width).fragments, engine),
        conversions="\n    ".join(_generate_conversions(sampler)),
        full_mask=2**width - 1,
        mask=" | ".join(f"tl.where({flag} != 0, {1 << i}, 0)" for i, flag in enumerate(flags)),
        lane=" + ".join(lane_terms) or "0",
        selections="\n            ".join(selections),
        result=_format_result(sampler, sample_names),
    )
    label = f"{sampler.distribution}_{sampler.dtype}_{width}_{engine}"
    return _execute_source(source, label)["draw_samples"]


def define_sampler(name: str, dtype: object, width: int, engine_index: int) -> Any:
    """Return the function of a stream, positions and parameters for these constants."""
    names_by_type = {getattr(tl, type_name): x for x, type_name in TYPE_NAMES.items()}
    if not isinstance(dtype, tl.dtype) or dtype not in names_by_type:
        type_names = ", ".join(f"tl.{TYPE_NAMES[x.name]}" for x in DISTRIBUTIONS[name].dtypes)
        raise UnsupportedError(f"dtype of {name} must be one of {type_names}; got {dtype!r}")
    sampler = select_sampler(name, names_by_type[dtype])
    return _define_specialization(sampler, width, list(ENGINES)[engine_index])


@cache
def define_child_stream(engine_index: int) -> Any:
    """Return the function that maps a key, c3, an index and a domain to a child's key and c3."""
    engine = list(ENGINES)[engine_index]
    source = _CHILD_STREAM.format(calls=_format_calls([samplers.compile_child_stream()], engine))
    return _execute_source(source, f"child_{engine}")["derive_child"]
