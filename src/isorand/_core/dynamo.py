"""Control which of isorand's functions `torch.compile` traces, without importing PyTorch.

Dynamo reaches a function in two ways. It inlines calls while it traces a caller, which the
attribute `_torchdynamo_disable` turns into a graph break. It also intercepts each new Python frame,
which a skip strategy on the code object prevents. Neither adds any cost to a call.
"""

import sys
from collections.abc import Callable
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, TypeVar

TargetT = TypeVar("TargetT")
_pending_code_objects: list[CodeType] = []
_GRAPH_BREAK_REASON = (
    "only the sampling methods and fold_in of an isorand.Generator can be traced; with "
    "fullgraph=True or torch.export, seed and draw outside the function and pass the samples in"
)


def apply_skip_strategies() -> None:
    """If PyTorch is imported, make Dynamo skip each registered frame and all of its callees."""
    extension = getattr(sys.modules.get("torch"), "_C", None)
    eval_frame: Any = getattr(getattr(extension, "_dynamo", None), "eval_frame", None)
    if hasattr(eval_frame, "set_code_exec_strategy"):
        skip = eval_frame._FrameAction.SKIP
        for code in tuple(_pending_code_objects):
            eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
        _pending_code_objects.clear()


class _DisableFlag:
    """A true value. Dynamo's test of it triggers the setup for a PyTorch imported after isorand."""

    def __bool__(self) -> bool:
        apply_skip_strategies()
        return True


class _SetupFlag:
    """A false value. Dynamo tests it just before it inlines a function, which runs `setup`."""

    def __init__(self, setup: Callable[[], None]) -> None:
        self._setup = setup

    def __bool__(self) -> bool:
        apply_skip_strategies()
        self._setup()
        return False


def inline_after_setup(function: Callable[..., Any], setup: Callable[[], None]) -> None:
    """As `allow_dynamo_inlining`, but Dynamo calls `setup` before each inlining of `function`."""
    vars(allow_dynamo_inlining(function))["_torchdynamo_disable"] = _SetupFlag(setup)


def evaluate_while_tracing(function: TargetT) -> TargetT:
    """`torch.compiler.assume_constant_result`: Dynamo calls `function` instead of tracing it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


class OpaqueProperty:
    """A read-only property that Dynamo evaluates eagerly, in its guards too, and does not trace.

    Its value becomes an input of the graph. Traced code must read it through
    `super().__getattribute__`, which PyTorch 2.11 requires.
    """

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter, self.__doc__ = hide_from_dynamo(getter), getter.__doc__

    def _get_value(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._getter(instance)

    # Dynamo traces a `__get__` that is a plain function. CPython passes it the descriptor anyway.
    __get__: Any = staticmethod(_get_value)

    def __set__(self, instance: object, value: object) -> None:
        raise AttributeError(f"{self._getter.__name__} is read-only")


def is_dynamo_tracing() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


@evaluate_while_tracing
def is_self_created_by_trace() -> bool:
    """Return whether the frame that Dynamo is tracing created the calling method's `self`.

    Comparing a trace identifier in the object would guard on it, and recompile for each trace.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationNew

    variable = InstructionTranslator.current_tx().output.current_tx.symbolic_locals["self"]
    return isinstance(variable.realize().mutation_type, AttributeMutationNew)


def get_fx_trace() -> object | None:
    """Return an object that identifies the running `make_fx` or export, on any thread, or None."""
    return getattr(sys.modules.get("torch.fx._symbolic_trace"), "CURRENT_PATCHER", None)


def is_graph_tracing() -> bool:
    """`is_dynamo_tracing() or get_fx_trace()` in one call, since each `fold_in` makes it."""
    modules = sys.modules
    if "torch.fx._symbolic_trace" not in modules:
        return False
    if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
        return True
    return getattr(modules["torch.fx._symbolic_trace"], "CURRENT_PATCHER", None) is not None


def allow_dynamo_inlining(function: TargetT) -> TargetT:
    """Let Dynamo inline `function` into a traced caller, but never compile it as its own frame."""
    vars(function)["_torchdynamo_disable"] = False
    _pending_code_objects.append(function.__code__)  # type: ignore[attr-defined]
    apply_skip_strategies()
    return function


def hide_from_dynamo(target: TargetT) -> TargetT:
    """Make each call of `target` a graph break that runs eagerly, and return `target` itself.

    For a class, this applies to the methods and properties that it and its isorand bases define,
    except those marked by `allow_dynamo_inlining`.
    """
    if isinstance(target, type):
        for base in target.__mro__:
            if base.__module__.startswith("isorand."):
                for member in vars(base).values():
                    hide_from_dynamo(member)
    elif isinstance(target, property):
        hide_from_dynamo(target.fget)
        hide_from_dynamo(target.fset)
    elif isinstance(target, cached_property):
        hide_from_dynamo(target.func)
    elif isinstance(target, FunctionType) and "_torchdynamo_disable" not in vars(target):
        allow_dynamo_inlining(target)
        vars(target)["_torchdynamo_disable"] = _DisableFlag()
        vars(target)["_torchdynamo_disable_msg"] = _GRAPH_BREAK_REASON
    return target


hide_from_dynamo(OpaqueProperty._get_value)
