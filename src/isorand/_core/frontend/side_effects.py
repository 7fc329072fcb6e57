"""Detecting a loop body that changes outer state. It would do so once, not in each iteration."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import length_hint
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from isorand._core.frontend.builder import reject_usage
from isorand._core.frontend.dependencies import MAX_ARRAY_BYTES, generate_instructions

_MAX_ITEM_COUNT = 4096  # a larger container is not compared
_NUMBER_TYPES = (int, float, np.number)


def _read_variables(function: FunctionType) -> dict[str, Any]:
    """Return the assigned closure variables and globals that `function` names."""
    code = function.__code__
    names = {x.argval for x in generate_instructions(code) if x.opname.endswith("_GLOBAL")}
    variables = {x: function.__globals__[x] for x in sorted(names) if x in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is unassigned
            variables[name] = cell.cell_contents
    return variables


def _read_members(value: object, name: str, module_names: set[str]) -> dict[str, Any]:
    """Return the objects that `value` refers to, by name. Those of libraries are left out."""
    if isinstance(value, FunctionType):
        return _read_variables(value) if value.__module__ in module_names else {}
    if isinstance(value, MethodType):
        return {"self": value.__self__, name: value.__func__}
    if isinstance(value, partial):
        return {name: value.func, f"{name}.args": value.args, f"{name}.keywords": value.keywords}
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"{name}[{k!r}]": x for k, x in items} if len(value) <= _MAX_ITEM_COUNT else {}
    if type(value) is SimpleNamespace or type(value).__module__ in module_names:
        return {f"{name}.{k}": x for k, x in getattr(value, "__dict__", {}).items()}
    return {}


def _read_content(value: object) -> Any:
    """Return the mutable state of `value` that is not among its members."""
    if type(value) is np.ndarray:
        return value.nbytes <= MAX_ARRAY_BYTES and value.tobytes()
    return length_hint(value) if isinstance(value, dict | list | set | Iterator) else None


def _get_module_name(function: object) -> str:
    return str(getattr(function.func if type(function) is partial else function, "__module__", ""))


@contextmanager
def reject_side_effects(loop_name: str, *functions: Callable[..., Any]) -> Iterator[None]:
    """Raise if the block changes a variable, a container or an attribute that `functions` reach."""
    module_names = set(map(_get_module_name, functions)) - {"builtins"}
    pending = [(x, "") for x in functions]
    snapshots: dict[int, tuple[Any, str, dict[str, Any], Any]] = {}
    while pending:
        value, name = pending.pop()
        if not isinstance(value, _NUMBER_TYPES) and id(value) not in snapshots:
            members = _read_members(value, name, module_names)
            snapshots[id(value)] = value, name, members, _read_content(value)
            pending += ((x, key) for key, x in members.items())
    yield
    for value, name, members, content in snapshots.values():
        current = _read_members(value, name, module_names)
        changed_names = [k for k, x in members.items() if current.get(k) is not x]
        if changed_names or _read_content(value) != content:
            reject_usage(
                f"the body of {loop_name} changes {[*changed_names, name][0]}, but Python runs it "
                "only during tracing, not in each iteration; make that value part of the state of "
                "run_loop or run_while_loop"
            )
