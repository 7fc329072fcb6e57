"""isorand_device.cuh: the fragments as inline assembly, under C++ function templates."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dsl import F32, F64, U32, U64
from isorand._core.dtypes import BFLOAT16, DTYPES_BY_NAME, DType
from isorand._core.engines.counter_layout import FOLD_IN_DOMAIN, SPAWN_DOMAIN
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations.device_code import blocks, samplers
from isorand._core.integrations.device_code.fragment import Fragment, Operand, Table
from isorand._core.kernels.inline_samples import InlineSampler
from isorand._core.platform.processes import map_in_processes

DEVICE_HEADER_NAME = "isorand_device.cuh"
_OPERAND_TYPES = {U32: "u32", U64: "u64", F32: "float", F64: "double"}
_DEFAULT_TYPES = {"bool": "bool", "int64": "long long", "uint32": "unsigned"}
# By kind: a parameter's type, and the members that hold its operands.
_PARAMETER_FORMS = {
    ParameterKind.REAL: ("detail::Real<T>", ["value"]),
    ParameterKind.DOUBLE: ("detail::Float64", ["value"]),
    ParameterKind.INTEGER: ("detail::Integer", ["low", "high"]),
}
_GROUP_DECLARATIONS = "u64 key, u32 c3, u64 group_index"
_STATEMENTS_PER_LINE = 8
_TABLE_WORDS_PER_LINE = 8
_MIN_SAMPLERS_PER_PROCESS = 8  # which take about as long as its start


def _format_declarations(operands: Iterable[Operand]) -> str:
    return ", ".join(f"{_OPERAND_TYPES[x.type]} {x.name}" for x in operands)


def _format_definitions(operands: Iterable[Operand]) -> str:
    return " ".join(f"{_format_declarations([x])};" for x in operands)


def _join_names(operands: Iterable[Operand]) -> str:
    return ", ".join(x.name for x in operands)


def _generate_literals(lines: Sequence[str]) -> Iterator[str]:
    """Yield the PTX `lines` as C++ string literals, with a macro call for each block."""
    for block_operands, run in groupby(lines, blocks.parse_block_operands):
        statements = list(run)
        if block_operands:
            arguments = ",".join(f'"{x}"' for x in block_operands)
            yield from [f"ISORAND_BLOCK({arguments})"] * len(statements)
            continue
        for start in range(0, len(statements), _STATEMENTS_PER_LINE):
            yield f'"{"".join(statements[start : start + _STATEMENTS_PER_LINE])}\\n"'


def _generate_block_macro(engine: str) -> Iterator[str]:
    fragment = blocks.compile_block(engine)
    names = [x.name for x in fragment.outputs + fragment.inputs]
    literals = _generate_literals(blocks.format_block(engine, [f'" {x} "' for x in names]))
    yield " \\\n".join([f"#define ISORAND_BLOCK({', '.join(names)})", *literals])


def _generate_table(table: Table) -> Iterator[str]:
    """A static local variable is emitted only if it is used, and once in a linked program."""
    words = [hex(x) for x in table.words]
    yield f"__device__ inline u64 get_{table.name}_address() {{"
    yield "static const __align__(128) u64 table[] = {"
    for start in range(0, len(words), _TABLE_WORDS_PER_LINE):
        yield f"{','.join(words[start : start + _TABLE_WORDS_PER_LINE])},"
    yield "};\nreturn __cvta_generic_to_global(table);\n}"


class _DefinitionWriter:
    """Formats the contents of the namespace `detail`, and collects the tables that they read."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self.tables: set[Table] = set()

    def _generate_assembly(self, fragment: Fragment) -> Iterator[str]:
        """Yield statements that declare the outputs of `fragment`, and compute them."""
        tables = blocks.list_tables(fragment, self._engine)
        self.tables.update(tables)
        yield _format_definitions(fragment.outputs)
        yield "asm("
        yield from _generate_literals(fragment.format_assembly(tables, "%"))
        outputs = (f'"={x.constraint}"({x.name})' for x in fragment.outputs)
        inputs = (f'"{x.constraint}"({x.name})' for x in fragment.inputs)
        addresses = (f'"l"(get_{x.name}_address())' for x in tables)
        yield f": {', '.join(outputs)}\n: {', '.join([*inputs, *addresses])});"

    def generate_child_stream(self) -> Iterator[str]:
        fragment = samplers.compile_child_stream()
        arguments = _format_declarations(fragment.inputs)
        yield f"ISORAND_INLINE Stream derive_child_stream({arguments}) {{"
        yield from self._generate_assembly(fragment)
        yield "Stream child(child_key);\nchild.c3 = child_c3;\nreturn child;\n}"

    def generate_sampler(self, sampler: InlineSampler) -> Iterator[str]:
        dtype, parameters = sampler.dtype, samplers.list_parameter_operands(sampler)
        kind, bit_count = "B" if dtype is BFLOAT16 else dtype.kind, 8 * dtype.itemsize
        widths = samplers.list_widths(sampler.distribution)
        fast_paths = {width: samplers.compile_fast_path(sampler, width) for width in widths}
        exact = samplers.compile_exact_path(sampler)
        yield f"template <> struct Sampler<{sampler.distribution}, '{kind}', {bit_count}> {{"
        yield f"using Operand = {_OPERAND_TYPES[exact.outputs[0].type]};"
        yield _format_definitions(parameters)
        yield f"static constexpr unsigned group_size = {sampler.distribution.positions_per_block};"
        for width, fast_path in fast_paths.items():
            for setup in fast_path.setups:
                yield f"struct {{ {_format_definitions(setup.outputs)} }} setup{width};"
        yield from self._generate_constructor(parameters, fast_paths)
        yield from self._generate_blocks(fast_paths[1].blocks)
        for width, fast_path in fast_paths.items():
            yield from self._generate_fast_path(width, fast_path)
        declarations = _format_declarations(exact.inputs)
        yield f"static ISORAND_INLINE Operand run_exact_path({declarations}) {{"
        yield from self._generate_assembly(exact)
        yield "return sample0;\n}"
        yield "ISORAND_INLINE Operand compute_exact(u64 key, u32 c3, u64 position) const {"
        yield f"return call_exact_path<Sampler>({_join_names(exact.inputs)});\n}}\n}};"

    def _generate_constructor(
        self, parameters: Sequence[Operand], fast_paths: dict[int, samplers.FastPath]
    ) -> Iterator[str]:
        """It runs the set-up of every width. The compiler removes those that are not used."""
        yield f"ISORAND_INLINE Sampler({_format_declarations(parameters)}) {{"
        yield " ".join(f"this->{x.name} = {x.name};" for x in parameters)
        for width, fast_path in fast_paths.items():
            for setup in fast_path.setups:
                yield "{"
                yield from self._generate_assembly(setup)
                yield f"setup{width} = {{{_join_names(setup.outputs)}}};\n}}"
        yield "}"

    def _generate_blocks(self, fragments: Sequence[Fragment]) -> Iterator[str]:
        outputs = [x for fragment in fragments for x in fragment.outputs]
        yield f"struct Blocks {{ {_format_definitions(outputs)} }};"
        yield f"static ISORAND_INLINE Blocks compute_blocks({_GROUP_DECLARATIONS}) {{"
        for fragment in fragments:
            yield from self._generate_assembly(fragment)
        yield f"return {{{_join_names(outputs)}}};\n}}"

    def _generate_fast_path(self, width: int, fast_path: samplers.FastPath) -> Iterator[str]:
        out = f"Attempt<Operand> (&out)[{width}]"
        declarations = f"{out}, Blocks blocks, {_GROUP_DECLARATIONS}, u64 position"
        yield f"ISORAND_INLINE bool compute_fast({declarations}) const {{"
        for name, parts in ((f"setup{width}", fast_path.setups), ("blocks", fast_path.blocks)):
            yield " ".join(f"auto {x.name} = {name}.{x.name};" for y in parts for x in y.outputs)
        yield from self._generate_assembly(fast_path.remainder)
        yield " ".join(f"out[{i}] = {{sample{i}, is_deferred{i} != 0}};" for i in range(width))
        yield "return is_any_deferred != 0;\n}"


def _generate_interface(distribution: Distribution, dtypes: Sequence[DType]) -> Iterator[str]:
    """Yield the public class template and function templates of `distribution`."""
    forms = {name: _PARAMETER_FORMS[kind] for name, kind in distribution.parameters.items()}
    parameters = [f"{type} {name}" for name, (type, _) in forms.items()]
    operands = [f"{name}.{member}" for name, (_, members) in forms.items() for member in members]
    default, class_name = distribution.default_dtype, f"{distribution}_distribution"
    template = f"template <typename T{f' = {_DEFAULT_TYPES[default.name]}' if default else ''}>"
    base = f"detail::Distribution<detail::{distribution}, T>"
    yield f"// {distribution}: {', '.join(map(str, dtypes))}"
    yield f"{template}\nstruct {class_name} : {base} {{"
    yield f"    ISORAND_INLINE explicit {class_name}({', '.join(parameters)})"
    yield f"        : {base}({', '.join(operands)}) {{}}\n}};"
    declarations = ", ".join(["Stream stream", "unsigned long long position", *parameters])
    for width in samplers.list_widths(distribution):
        result_type, suffix = ("T", "") if width == 1 else (f"Samples<T, {width}>", width)
        name = samplers.format_function_name(distribution, width)
        yield f"{template}\nISORAND_INLINE {result_type} {name}({declarations}) {{"
        yield f"    return {class_name}<T>({', '.join(forms)}).sample{suffix}(stream, position);"
        yield "}"
        if forms and width > 1:
            yield from _generate_lane_overload(distribution, template, width)
    yield ""


def _generate_lane_overload(distribution: Distribution, template: str, width: int) -> Iterator[str]:
    """Yield the overload in which some parameters are `Samples`, with a value for each lane."""
    names = list(distribution.parameters)
    types = [f"P{index}" for index in range(len(names))]
    declarations = ", ".join(map(" ".join, zip(types, names, strict=True)))
    yield f"{template[:-1]}, {', '.join(f'typename {x}' for x in types)}>"
    result_type = f"detail::IfAnyLanes<Samples<T, {width}>, {', '.join(types)}>::type"
    yield f"ISORAND_INLINE typename {result_type}"
    name = samplers.format_function_name(distribution, width)
    yield f"{name}(Stream stream, unsigned long long position, {declarations}) {{"
    function = f"detail::sample_lanes<{distribution}_distribution<T>, T, {width}>"
    yield f"    return {function}(stream, position, {', '.join(names)});"
    yield "}"


def _compile_sampler(engine: str, entry: tuple[str, str]) -> tuple[list[str], set[Table]]:
    """Return the lines and tables of `entry`, the names of a distribution and a dtype."""
    writer, sampler = (
        _DefinitionWriter(engine),
        InlineSampler(DISTRIBUTIONS[entry[0]], DTYPES_BY_NAME[entry[1]]),
    )
    return [*writer.generate_sampler(sampler)], writer.tables


def format_device_header(
    entries: Iterable[tuple[str, DType]],
    engine: str,
    version: str,
    on_progress: Callable[[], object] = lambda: None,
) -> str:
    """Return the header for `entries`, each the name of a distribution and one of its dtypes."""
    dtypes_by_name: dict[str, list[DType]] = {}
    for name, dtype in dict.fromkeys(entries):
        dtypes_by_name.setdefault(name, []).append(dtype)
    writer = _DefinitionWriter(engine)
    child_stream = [*writer.generate_child_stream()]
    specializations: list[str] = []
    names = [(name, dtype.name) for name, dtypes in dtypes_by_name.items() for dtype in dtypes]
    compile_sampler = partial(_compile_sampler, engine)
    for lines, used_tables in map_in_processes(compile_sampler, names, _MIN_SAMPLERS_PER_PROCESS):
        specializations += lines
        writer.tables |= used_tables
        on_progress()
    functions = (
        line
        for name, dtypes in dtypes_by_name.items()
        for line in _generate_interface(DISTRIBUTIONS[name], dtypes)
    )
    tables = (line for table in sorted(writer.tables) for line in _generate_table(table))
    fields = {
        "VERSION": version,
        "VERSION_NAMESPACE": "v" + re.sub(r"\W", "_", version),
        "ENGINE": engine,
        "ALGORITHM": ENGINES[engine].algorithm,
        "FOLD_IN_DOMAIN": hex(FOLD_IN_DOMAIN),
        "SPAWN_DOMAIN": hex(SPAWN_DOMAIN),
        "DEFINITIONS": "\n".join([*_generate_block_macro(engine), *tables, *child_stream]),
        "DISTRIBUTION_TAGS": "\n".join(f"struct {name};" for name in dtypes_by_name),
        "SPECIALIZATIONS": "\n".join(specializations),
        "FUNCTIONS": "\n".join(functions).rstrip(),
    }
    template = Path(__file__).with_name("header_template.cuh").read_text(encoding="utf-8")
    return re.sub(r"@(\w+)@", lambda match: fields[match[1]], template)
