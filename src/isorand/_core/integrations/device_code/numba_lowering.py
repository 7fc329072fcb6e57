"""The fragments as LLVM IR for numba-cuda. Values are passed in dictionaries, by operand name."""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir

from isorand._core.dsl import BOOL, U32, U64
from isorand._core.integrations.device_code import samplers
from isorand._core.integrations.device_code.blocks import list_tables
from isorand._core.integrations.device_code.fragment import Fragment, Table
from isorand._core.integrations.device_code.llvm_assembly import convert_fragment
from isorand._core.kernels.inline_samples import InlineSampler

_GLOBAL_ADDRESS_SPACE = 1


def _get_table_address(module: ir.Module, table: Table) -> Any:
    """Define `table` in `module` once. `ptxas -g` crashes on a table inside a function."""
    name = f"isorand_{table.name}"
    if (variable := module.globals.get(name)) is None:
        array_type = ir.ArrayType(U64.to_llvm(), len(table.words))
        variable = ir.GlobalVariable(module, array_type, name, _GLOBAL_ADDRESS_SPACE)
        variable.initializer = array_type(table.words)
        variable.linkage, variable.global_constant, variable.align = "linkonce_odr", True, 128
    return variable.ptrtoint(U64.to_llvm())


def emit_fragments(
    builder: Any, fragments: Iterable[Fragment], engine: str, inputs: dict[str, Any]
) -> dict[str, Any]:
    """Emit `fragments` in order. Return `inputs` and all of their outputs."""
    values = dict(inputs)
    for fragment in fragments:
        for table in list_tables(fragment, engine):
            values[table.name] = _get_table_address(builder.module, table)
        call = convert_fragment(fragment, engine)
        types = [x.type.to_llvm() for x in call.outputs]
        result_type = types[0] if len(types) == 1 else ir.LiteralStructType(types)
        signature = ir.FunctionType(result_type, [x.type.to_llvm() for x in call.inputs])
        assembly = ir.InlineAsm(signature, call.text.replace("\n", "\\0A"), call.constraints)
        arguments = [values[x.name] for x in call.inputs]
        result = builder.call(assembly, arguments, attrs=("readnone", "nounwind"))
        for index, output in enumerate(call.outputs):
            values[output.name] = (
                result if len(types) == 1 else builder.extract_value(result, index)
            )
    return values


def _call_exact_path(
    builder: Any, sampler: InlineSampler, engine: str, inputs: dict[str, Any]
) -> Any:
    fragment = samplers.compile_exact_path(sampler)
    name = f"isorand_{engine}_{sampler.distribution}_{sampler.dtype}"
    if (function := builder.module.globals.get(name)) is None:
        (output,), types = fragment.outputs, [x.type.to_llvm() for x in fragment.inputs]
        function = ir.Function(builder.module, ir.FunctionType(output.type.to_llvm(), types), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        callee_builder = ir.IRBuilder(function.append_basic_block())
        arguments = dict(zip((x.name for x in fragment.inputs), function.args, strict=True))
        values = emit_fragments(callee_builder, [fragment], engine, arguments)
        callee_builder.ret(values[output.name])
    return builder.call(function, [inputs[x.name] for x in fragment.inputs])


def emit_samples(
    builder: Any, sampler: InlineSampler, width: int, engine: str, inputs: dict[str, Any]
) -> Sequence[Any]:
    """Return the operands of `width` samples, given the inputs of the exact path's fragment."""
    u32, u64, position = U32.to_llvm(), U64.to_llvm(), inputs["position"]
    group_index = builder.udiv(position, u64(sampler.distribution.positions_per_block))
    group_inputs = inputs | {"group_index": group_index}
    values = emit_fragments(
        builder, samplers.compile_fast_path(sampler, width).fragments, engine, group_inputs
    )
    with builder.goto_entry_block():
        slots = [builder.alloca(values["sample0"].type) for _ in range(width)]
    for lane, slot in enumerate(slots):
        builder.store(values[f"sample{lane}"], slot)
    is_unaligned = builder.icmp_unsigned("!=", builder.urem(position, u64(width)), u64(0))
    is_deferred = builder.icmp_unsigned("!=", values["is_any_deferred"], u32(0))
    with builder.if_then(builder.or_(is_deferred, is_unaligned), likely=False):
        first_mask = builder.select(is_unaligned, u32(2**width - 1), u32(0))
        for lane in range(width):
            first_mask = builder.or_(
                first_mask, builder.shl(values[f"is_deferred{lane}"], u32(lane))
            )
        # The threads of a warp share each call, even if they have deferred different lanes.
        entry_block = builder.block
        loop_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop_block)
        builder.position_at_end(loop_block)
        mask = builder.phi(u32)
        deferred_lane = builder.cttz(mask, BOOL.to_llvm()(1))
        lane_position = builder.add(position, builder.zext(deferred_lane, u64))
        exact = _call_exact_path(builder, sampler, engine, inputs | {"position": lane_position})
        for lane, slot in enumerate(slots):
            is_selected = builder.icmp_unsigned("==", deferred_lane, u32(lane))
            builder.store(builder.select(is_selected, exact, builder.load(slot)), slot)
        next_mask = builder.and_(mask, builder.sub(mask, u32(1)))
        mask.add_incoming(first_mask, entry_block)
        mask.add_incoming(next_mask, loop_block)
        builder.cbranch(builder.icmp_unsigned("!=", next_mask, u32(0)), loop_block, exit_block)
        builder.position_at_end(exit_block)
    return [builder.load(slot) for slot in slots]
