"""Calls of `execute_plan` on static images, which LLVM specializes at compile time.

Interpreting an image takes about 15 ns, much of a one-sample call. An elementwise entry point
therefore inlines `execute_plan`, whose loops over the constant image are then unrolled.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from llvmlite import binding, ir

from isorand._core.backends import kernel_cache
from isorand._core.backends.compiler import create_target_machine, optimize_module
from isorand._core.backends.cpu.functions import call_function, emit_return
from isorand._core.backends.cpu.host import CpuSpec
from isorand._core.dsl import U64, Value, constant, emit_if, get_current_trace, where
from isorand._core.dsl.memory import Buffer
from isorand._core.integrations.c_export.abi import Status
from isorand._core.integrations.c_export.emitting import define_words, mark_for_inlining
from isorand._core.integrations.c_export.expression_code import ExpressionEmitter
from isorand._core.kernels.argument_block import NO_ERROR_INDEX
from isorand._core.kernels.tracing import KernelSpec
from isorand._core.operations.symbolic_plan import GuardedLaunch
from isorand._core.runtime.bindings import BINDING_COUNT, Reference, Slot, Word
from isorand._core.runtime.executor import (
    ALL_CHUNKS,
    INVALID_ELEMENT,
    INVALID_SCALAR,
    SUCCESS,
    LinkedLaunch,
    build_image,
    emit_execute_plan,
)
from isorand._core.runtime.linked_plan import MAX_CHUNK_SIZE
from isorand._core.symbolic.expressions import (
    Expression,
    Operand,
    Operator,
    get_terms,
    list_subexpressions,
)

_MAX_COMPUTED_WORD_COUNT = 128  # of one launch
_PIPELINE_OPTIONS = {
    "speed_level": 2,
    "loop_unrolling": True,
    "loop_vectorization": False,
    "slp_vectorization": False,
}


def create_executor_module(is_inlined: bool) -> Any:
    """Return a module with a private `execute_plan`."""
    module = ir.Module()
    emit_execute_plan(module)
    module.globals["execute_plan"].linkage = "internal"
    if is_inlined:
        mark_for_inlining(module.globals["execute_plan"])
    return module


def _is_relocatable(operand: Operand) -> bool:
    """Return whether `operand` is a constant, or a constant plus one binding."""
    terms = [(x, factor) for x, factor in get_terms(operand).items() if isinstance(x, Expression)]
    return [(x.operator, factor) for x, factor in terms] in ([], [(Operator.BINDING, 1)])


def _convert_to_word(operand: Operand, slots: Mapping[Operand, int]) -> Word:
    """`operand` must be relocatable, or else be computed into one of `slots`."""
    if isinstance(operand, int):
        return operand
    if operand in slots:
        return Reference(slots[operand])
    slot = list_subexpressions([operand])[0].operands[0]
    assert isinstance(slot, int)
    return Reference(slot, get_terms(operand).get(1, 0))


class PlanExecution:
    """Emits the launches of one call. A word that is an expression gets a binding of its own."""

    def __init__(self, words: Mapping[int, Value]) -> None:
        """`words` has the value of each slot that the call's arguments determine."""
        self._bindings = Buffer.allocate_on_stack(U64, BINDING_COUNT + _MAX_COMPUTED_WORD_COUNT)
        words = {
            **words,
            Slot.ERROR_ADDRESS: self._bindings.get_address() + 8 * Slot.ERROR_INDEX,
            Slot.ERROR_INDEX: constant(NO_ERROR_INDEX, U64),
        }
        for slot, word in words.items():
            self._bindings.store_value(int(slot), word)
        self.emitter = ExpressionEmitter(words)

    def emit_launch(self, launch: LinkedLaunch) -> None:
        """Emit `launch`, and a return of its `Status` if it fails.

        Each launch has its own image, because LLVM does not unroll `execute_plan`'s outer loop.
        """
        module = get_current_trace().function.module
        image = Buffer(define_words(module, "image", build_image([launch])), U64).get_address()
        count, *chunk_arguments = (constant(x, U64) for x in (1, MAX_CHUNK_SIZE, ALL_CHUNKS))
        bindings = self._bindings.get_address()
        status = call_function("execute_plan", image, count, bindings, *chunk_arguments)
        with emit_if(status != SUCCESS, likely=False):
            # Any other failure comes from the CUDA launcher, which returns a `Status`.
            status = where(status == INVALID_SCALAR, Status.INVALID.value, status)
            emit_return(where(status == INVALID_ELEMENT, Status.INVALID_ELEMENT.value, status))

    def emit_guarded_launches(
        self, launches: Sequence[GuardedLaunch], link_kernel: Callable[[KernelSpec], LinkedLaunch]
    ) -> None:
        """An expression that only one launch needs is evaluated only if that launch is enabled."""
        computed_words = [
            list(dict.fromkeys(x for x in launch.words if not _is_relocatable(x)))
            for launch in launches
        ]
        use_counts = Counter(x for words in computed_words for x in list_subexpressions(words))
        self.emitter.emit_expressions(x for x, count in use_counts.items() if count > 1)
        for launch, expressions in zip(launches, computed_words, strict=True):
            assert len(expressions) <= _MAX_COMPUTED_WORD_COUNT
            slots = {x: slot for slot, x in enumerate(expressions, BINDING_COUNT)}
            words = [_convert_to_word(x, slots) for x in launch.words]
            with emit_if(self.emitter.emit_value(launch.is_enabled) != 0):
                scope = self.emitter.create_scope()
                for expression, slot in slots.items():
                    self._bindings.store_value(slot, scope.emit_word(expression))
                kernel = link_kernel(launch.spec)
                self.emit_launch(kernel._replace(words=words, alignment_mask=launch.alignment_mask))


def _compile_module(module: Any, cpu: CpuSpec) -> bytes:
    llvm_machine = create_target_machine(*cpu[:3])
    parsed, tuning = optimize_module(module, llvm_machine), binding.create_pipeline_tuning_options()
    for name, value in _PIPELINE_OPTIONS.items():
        setattr(tuning, name, value)
    passes = binding.create_pass_builder(llvm_machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(llvm_machine.emit_object(parsed))


def load_specialized_object_code(emit_module: Callable[[], Any], cpu: CpuSpec) -> bytes:
    """Like `load_object_code`, but with a second optimization pipeline that unrolls loops."""
    target = cpu, _PIPELINE_OPTIONS
    return kernel_cache.load_or_compile(emit_module, target, partial(_compile_module, cpu=cpu))
