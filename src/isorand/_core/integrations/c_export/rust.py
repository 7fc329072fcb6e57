"""The text of `isorand.rs`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from string import Template
from textwrap import indent

from isorand._core.dtypes import BOOLEAN, DType
from isorand._core.integrations.c_export.abi import STATUS_MESSAGES, Export, Status
from isorand._core.integrations.c_export.signatures import (
    Argument,
    ArgumentKind,
    Signature,
    list_signatures,
)
from isorand._core.runtime.launch_plan import WORKSPACE_ALIGNMENT

_TEMPLATE_PATH = Path(__file__).with_name("module_template.rs")
_TRAILING_PARAMETERS = (
    "offset: u64, out: *mut c_void, workspace: *mut c_void, workspace_bytes: usize, "
    "cuda_stream: *mut c_void"
)


def _format_type(dtype: DType) -> str:
    """The 16-bit floats are their bits, since Rust has no stable type for them."""
    return "bool" if dtype is BOOLEAN else f"{dtype.storage_type.kind}{dtype.storage_type.bits}"


def _format_c_parameters(arguments: Iterable[Argument]) -> str:
    return ", ".join(
        f"{x.name}: {'*const ' if x.kind is ArgumentKind.ARRAY else ''}{_format_type(x.dtype)}"
        for x in arguments
    )


def _format_declarations(signature: Signature, target: str) -> Iterator[str]:
    prefix, parameters = (
        signature.get_symbol_prefix(target),
        _format_c_parameters(signature.arguments),
    )
    for suffix, stream in ("run", "seed: u64"), ("run_stream", "stream: *const Stream"):
        yield f"pub fn {prefix}_{suffix}({parameters}, {stream}, {_TRAILING_PARAMETERS}) -> c_int;"
    lengths = _format_c_parameters(signature.list_arguments(ArgumentKind.LENGTH))
    yield f"pub fn {prefix}_workspace_size({lengths}, bytes: *mut usize) -> c_int;"


def _format_c_argument(argument: Argument) -> str:
    suffixes = {ArgumentKind.LENGTH: " as i64", ArgumentKind.ARRAY: ".as_ptr()"}
    return argument.name + suffixes.get(argument.kind, "")


def _format_method(signature: Signature) -> Iterator[str]:
    """The length of each array's first axis, and each stride, follow from the slices' lengths."""
    inputs, out = signature.list_arguments(ArgumentKind.ARRAY), signature.out
    dense_arrays = [*(x for x in inputs if not x.stride), out]
    inferred_lengths = [array.shape[0] for array in dense_arrays]
    parameters = ["&mut self"]
    for x in signature.arguments:
        if x.kind is ArgumentKind.ARRAY:
            parameters.append(f"{x.name}: &[{_format_type(x.dtype)}]")
        elif x.kind is ArgumentKind.SCALAR:
            parameters.append(f"{x.name}: {_format_type(x.dtype)}")
        elif x.kind is ArgumentKind.LENGTH and x.name not in inferred_lengths:
            parameters.append(f"{x.name}: usize")
    parameters.append(f"out: &mut [{_format_type(out.dtype)}]")

    yield f"/// `{signature.summary}`"
    notes = [f"`{x.name}` has shape `({', '.join(x.shape)})`" for x in dense_arrays]
    notes += [f"`{x.name}` has `n` elements, or one for all samples" for x in inputs if x.stride]
    yield from (f"/// - {x}" for x in (*notes, *(f"`{x}`" for x in signature.notes)))
    yield f"pub fn {signature.name}({', '.join(parameters)}) -> Result<(), Error> {{"
    for x in dense_arrays:
        inner_shape = ", ".join(x.shape[1:])
        yield f'    let {x.shape[0]} = infer_length("{x.name}", {x.name}.len(), &[{inner_shape}])?;'
    for x in filter(lambda x: x.stride, inputs):
        yield f'    let {x.stride} = get_stride("{x.name}", {x.name}.len(), n)?;'
    prefix = f"ffi::{signature.get_symbol_prefix('cpu')}"
    lengths = ", ".join(map(_format_c_argument, signature.list_arguments(ArgumentKind.LENGTH)))
    arguments = ", ".join(map(_format_c_argument, signature.arguments))
    yield f"""\
    self.run_entry_point(
        out.len(),
        |bytes| unsafe {{ {prefix}_workspace_size({lengths}, bytes) }},
        |stream, offset, workspace, bytes| unsafe {{
            {prefix}_run_stream(
                {arguments},
                stream, offset, out.as_mut_ptr().cast(), workspace, bytes, std::ptr::null_mut(),
            )
        }},
    )
}}"""


def _join_lines(lines: Iterable[str], depth: int) -> str:
    return indent("\n".join(lines), "    " * depth)


def format_rust_module(
    exports: Sequence[Export], targets: Sequence[str], version: str, engine: str
) -> str:
    signatures = [signature for export in exports for signature in list_signatures(export)]
    variants = {x: x.name.title().replace("_", "") for x in Status if x is not Status.SUCCESS}
    methods = [_join_lines(_format_method(x), 1) for x in signatures if "cpu" in targets]
    declarations = (
        line for x in signatures for target in targets for line in _format_declarations(x, target)
    )
    return Template(_TEMPLATE_PATH.read_text("utf-8")).substitute(
        version=version,
        engine=engine,
        workspace_alignment=WORKSPACE_ALIGNMENT,
        error_variants=_join_lines((f"{name}," for name in variants.values()), 1),
        error_messages=_join_lines(
            (
                f'Self::{name} => formatter.write_str("{STATUS_MESSAGES[x]}"),'
                for x, name in variants.items()
            ),
            3,
        ),
        status_arms=_join_lines(
            (f"{x.value} => Err(Error::{name})," for x, name in variants.items()), 2
        ),
        methods="\n\n".join(methods),
        declarations=_join_lines(declarations, 2),
    )
