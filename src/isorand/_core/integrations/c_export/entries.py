"""The entry points of one export. Each binds its arguments and runs a `SymbolicPlan`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from isorand._core.backends.cpu.float_mode import define_ieee_mode_function, get_body_name
from isorand._core.backends.cpu.functions import call_function, define_function, emit_return
from isorand._core.backends.cpu.host import CpuSpec
from isorand._core.dsl import F64, I32, I64, I128, U64, Type, Value, constant, emit_if
from isorand._core.dsl.memory import store_value
from isorand._core.engines.counter_layout import PhiloxStream
from isorand._core.integrations.c_export.abi import Export, Status
from isorand._core.integrations.c_export.cpu_dispatch import get_baseline_cpu, is_cpu_supported
from isorand._core.integrations.c_export.emitting import mark_for_inlining, return_unless
from isorand._core.integrations.c_export.execution import (
    PlanExecution,
    create_executor_module,
    load_specialized_object_code,
)
from isorand._core.integrations.c_export.expression_code import ExpressionEmitter
from isorand._core.integrations.c_export.kernels import (
    compile_cpu_kernels,
    link_cpu_kernel,
    link_cuda_kernel,
)
from isorand._core.integrations.c_export.planning import trace_plans
from isorand._core.integrations.c_export.runtime import load_stream
from isorand._core.integrations.c_export.signatures import ArgumentKind, Signature
from isorand._core.integrations.c_export.validation import (
    MemoryRange,
    validate_device_memory,
    validate_memory_ranges,
)
from isorand._core.kernels.argument_block import emit_scalar_words
from isorand._core.kernels.tracing import KernelSpec
from isorand._core.operations.symbolic_plan import SymbolicPlan
from isorand._core.runtime.bindings import Slot
from isorand._core.runtime.executor import LinkedLaunch
from isorand._core.runtime.launch_plan import WORKSPACE_ALIGNMENT
from isorand._core.runtime.scalar_checks import emit_scalar_check, encode_scalar_check

# The arguments that follow a signature's own, in the function that both `_run` forms call.
_COMMON_ARGUMENTS = "key", "c3", "offset", "out", "workspace", "workspace_bytes", "cuda_stream"
_COMMON_SLOTS = {
    "key": Slot.KEY,
    "c3": Slot.C3,
    "offset": Slot.OFFSET,
    "out": Slot.OUT,
    "workspace": Slot.WORKSPACE,
    "cuda_stream": Slot.CUDA_STREAM,
}


def _get_argument_types(signature: Signature) -> list[Type]:
    return [
        x.dtype.storage_type if x.kind is ArgumentKind.SCALAR else U64 for x in signature.arguments
    ]


def _bind_arguments(signature: Signature, arguments: Mapping[str, Value]) -> dict[int, Value]:
    """Return the U64 word of each binding slot that `arguments` determine."""
    words: dict[int, Value] = {}
    for name, value in arguments.items():
        if name in _COMMON_SLOTS:
            words[_COMMON_SLOTS[name]] = value
        elif name not in _COMMON_ARGUMENTS:
            scalar = value.convert_to(I128) if value.type == I64 else value
            value_words = emit_scalar_words([scalar]) if value.type in (I64, F64) else [value]
            words.update(enumerate(value_words, signature.get_slot(name)))
    return words


def _create_seed_stream(seed: Value) -> PhiloxStream[Value]:
    return PhiloxStream(seed, constant(0, U64))


def _emit_workspace_size(plan: SymbolicPlan, emitter: ExpressionEmitter) -> Value:
    """Emit a return for invalid lengths, and return the workspace's byte count as I128."""
    return_unless(emitter.emit_value(plan.is_valid) != 0, Status.INVALID)
    byte_count = emitter.emit_value(plan.workspace_size)
    return_unless(byte_count < 2**63, Status.INVALID)
    return byte_count


class _EntryEmitter:
    """Defines the three functions of one signature and target."""

    def __init__(self, module: Any, signature: Signature, plan: SymbolicPlan, target: str) -> None:
        self._module, self._signature, self._plan, self._target = module, signature, plan, target
        self._prefix = signature.get_symbol_prefix(target)

    def emit_workspace_size_function(self) -> None:
        names = [x.name for x in self._signature.list_arguments(ArgumentKind.LENGTH)]
        name = f"{self._prefix}_workspace_size"
        with define_function(self._module, name, len(names) + 1, I32) as (*lengths, result_address):
            return_unless(result_address != 0, Status.INVALID)
            words = _bind_arguments(self._signature, dict(zip(names, lengths, strict=True)))
            byte_count = _emit_workspace_size(self._plan, ExpressionEmitter(words))
            store_value(result_address, byte_count.convert_to(U64))
            emit_return(Status.SUCCESS)

    def emit_run_functions(
        self, link_kernel: Callable[[KernelSpec], LinkedLaunch], cpus: Sequence[CpuSpec]
    ) -> None:
        """They set the float mode once, which is faster than if the check and each kernel did."""
        module, types = self._module, _get_argument_types(self._signature)
        names = [*(x.name for x in self._signature.arguments), *_COMMON_ARGUMENTS]
        shared_name, shared_types = f"run_{self._prefix}", types + [U64] * len(_COMMON_ARGUMENTS)
        with define_ieee_mode_function(module, shared_types, shared_name) as values:
            self._emit_run(dict(zip(names, values, strict=True)), link_kernel, cpus)
        mark_for_inlining(module.globals[shared_name])
        index = len(types)  # of the seed or stream, which replaces `key` and `c3`
        for suffix, read_stream in ("run", _create_seed_stream), ("run_stream", load_stream):
            with define_function(
                module, f"{self._prefix}_{suffix}", shared_types[:-1], I32
            ) as values:
                arguments = *values[:index], *read_stream(values[index]), *values[index + 1 :]
                emit_return(call_function(shared_name, *arguments))

    def _link_scalar_check(self) -> LinkedLaunch | None:
        if (check := self._plan.scalar_check) is None:
            return None
        name = f"check_{self._signature.name}"
        if name not in self._module.globals:  # all targets share it
            emit_scalar_check(self._module, name, check)
        function = self._module.globals[get_body_name(name)]
        return LinkedLaunch(function, 0, tuple(encode_scalar_check(check)))

    def _emit_run(
        self,
        arguments: Mapping[str, Value],
        link_kernel: Callable[[KernelSpec], LinkedLaunch],
        cpus: Sequence[CpuSpec],
    ) -> None:
        plan, execution = self._plan, PlanExecution(_bind_arguments(self._signature, arguments))
        workspace_size = _emit_workspace_size(plan, execution.emitter)
        increment = execution.emitter.emit_value(plan.offset_increment)
        return_unless(increment <= (~arguments["offset"]).convert_to(I128), Status.INVALID)
        given_size = arguments["workspace_bytes"].convert_to(I128)
        return_unless((arguments["workspace"] != 0) | (given_size == 0), Status.INVALID)
        if check := self._link_scalar_check():
            with emit_if(execution.emitter.emit_value(plan.is_check_enabled) != 0):
                execution.emit_launch(check)
        return_unless(increment != 0, Status.SUCCESS)
        return_unless(workspace_size <= given_size, Status.WORKSPACE_TOO_SMALL)

        inputs = self._signature.list_arguments(ArgumentKind.ARRAY)
        ranges = [MemoryRange.from_argument(self._signature.out, arguments, is_written=True)]
        ranges += [MemoryRange.from_argument(x, arguments, is_written=False) for x in inputs]
        if plan.workspace_size != 0:
            workspace = arguments["workspace"]
            ranges.append(MemoryRange.from_size(workspace, workspace_size, WORKSPACE_ALIGNMENT))
        validate_memory_ranges(ranges)
        if self._target == "cpu":
            return_unless(is_cpu_supported(cpus[-1]), Status.UNSUPPORTED)
        elif len(ranges) > 1:  # otherwise the launcher checks `out`
            validate_device_memory(ranges, arguments["cuda_stream"])
        execution.emit_guarded_launches(plan.launches, link_kernel)
        emit_return(Status.SUCCESS)


def emit_entry_module(export: Export, targets: Sequence[str], cpus: Sequence[CpuSpec]) -> Any:
    module = create_executor_module(is_inlined=export.is_elementwise)
    linkers = {
        "cpu": cache(partial(link_cpu_kernel, module, cpus=cpus)),
        "cuda": cache(partial(link_cuda_kernel, module)),
    }
    for target in targets:
        for signature, plan in trace_plans(export, target):
            emitter = _EntryEmitter(module, signature, plan, target)
            emitter.emit_workspace_size_function()
            emitter.emit_run_functions(linkers[target], cpus)
    return module


def compile_export(
    export: Export, targets: tuple[str, ...], cpus: tuple[CpuSpec, ...]
) -> dict[str, bytes]:
    """Return object files by name: entry points for the baseline CPU, and kernels for `cpus`."""
    emit_entries = partial(emit_entry_module, export, targets, cpus)
    entry_code = load_specialized_object_code(emit_entries, get_baseline_cpu())
    plans = trace_plans(export, "cpu") if "cpu" in targets else []
    specs = dict.fromkeys(launch.spec for _, plan in plans for launch in plan.launches)
    return {f"{export.name}_{export.dtype}": entry_code} | compile_cpu_kernels(specs, cpus)
