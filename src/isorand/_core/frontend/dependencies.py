"""Guards: cheap tests that nothing which a function can read has changed since it was traced.

The search starts from the function's code, globals, closure and defaults, and follows helpers,
containers, arrays, and the attributes that some reachable code names. The attributes of Python's
and NumPy's own modules count as constants. If it meets state that it cannot observe, there is no
guard, and the function must be traced for each call.
"""

import builtins
import dis
import random
import sys
from collections.abc import Callable, Container, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from itertools import chain
from operator import is_
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from isorand._core.arrays.adapter import NativeCheck

Guard = tuple[NativeCheck, ...]

# Beyond either, a guard would cost about as much as a trace.
_MAX_OBJECT_COUNT, MAX_ARRAY_BYTES = 4096, 2**22
_MISSING = object()
# Their functions depend only on their arguments, except for _IMPURE_NAMES.
_PURE_PACKAGES = {
    *("isorand", "numpy", "scipy", "builtins", "math", "cmath", "operator", "_operator"),
    *("functools", "_functools", "itertools", "collections", "typing", "abc", "enum"),
    *("fractions", "statistics"),
}
_IMPURE_NAMES = {
    *("open", "input", "eval", "exec", "globals", "vars", "getattr", "hasattr", "__import__"),
    *("__dict__", "__globals__", "__closure__", "attrgetter", "methodcaller", "load"),
    *("loadtxt", "genfromtxt", "fromfile", "memmap"),
}
_ATTRIBUTE_OPCODES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_IMMUTABLE_TYPES = frozenset(
    {
        NoneType,
        EllipsisType,
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        Fraction,
        Decimal,
        object,
    }
    | {
        NotImplementedType,
        np.ufunc,
        type(np.clip),
        type(NativeCheck.function),
        MemberDescriptorType,
    }
)
# A subclass of these has no state other than its items and its attributes.
_TRANSPARENT_BASES = {object, tuple, list, dict, set, frozenset, int, float, str, SimpleNamespace}
_STATELESS_BASE_MODULES = ("abc", "enum", "typing")
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
# Special methods that no use of an existing instance in a sampler calls for its result.
_LIFECYCLE_METHODS = {
    *("__new__", "__init__", "__repr__", "__setattr__", "__delattr__", "__getstate__"),
    *("__setstate__", "__getnewargs__", "__replace__"),
}
_IMMUTABLE_TYPE_FLAG = 1 << 8  # set for classes that are implemented in C
# The attributes that hold all the state of a wrapper of a function.
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    cached_property: ("func",),
    type(lru_cache(abs)): ("__wrapped__",),
}


class _OpaqueStateError(Exception):
    """The function can read state that no guard can observe."""


def _is_pure_module(module_name: object) -> bool:
    """Return False for a user's module. Raise for a standard one that has state, such as `time`."""
    package = str(module_name).partition(".")[0]
    if package not in _PURE_PACKAGES and package in sys.stdlib_module_names:
        raise _OpaqueStateError
    return package in _PURE_PACKAGES


def _list_user_classes(cls: type) -> list[type]:
    """Return the classes of the method resolution order that are not a library's."""
    return [
        base
        for base in cls.__mro__
        if base not in _TRANSPARENT_BASES
        # A class that `exec` or a metaclass has created may claim a library's module.
        and not (
            _is_pure_module(base.__module__)
            and getattr(sys.modules.get(base.__module__), base.__name__, None) is base
        )
    ]


def _reject_outer_generator(value: object, name: str, code: CodeType) -> None:
    """Another generator would run once, during the trace, and give all samples the same number."""
    owner = value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else value
    if isinstance(owner, _GENERATOR_TYPES):
        raise TypeError(
            f"{code.co_name} at {code.co_filename}:{code.co_firstlineno} uses {name}, which would "
            "give every sample the same number; draw from the sampler's first parameter instead"
        )


def generate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from generate_instructions(constant)


def _list_items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _has_same_items(container: object, snapshot: list[object]) -> bool:
    items = _list_items(container)
    return len(items) == len(snapshot) and all(map(is_, items, snapshot))


def _has_same_content(
    array: np.ndarray, shape: tuple[int, ...], dtype: object, data: bytes
) -> bool:
    return array.shape == shape and array.dtype is dtype and array.tobytes() == data


class _DependencyCollector:
    def __init__(self) -> None:
        self._checks: dict[tuple[int, str], NativeCheck] = {}  # by owner and name
        self._visited: dict[int, Any] = {}
        self._pending: list[Any] = []
        self._attribute_names: set[str] = set()
        self._namespaces: list[Any] = []  # the objects whose attributes the code may read

    def collect_checks(self, function: Callable[..., Any]) -> Guard:
        self._pending.append(function)
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if type(value) not in _IMMUTABLE_TYPES and id(value) not in self._visited:
                    self._visited[id(value)] = value
                    self._visit_value(value)
                if len(self._visited) + len(self._checks) > _MAX_OBJECT_COUNT:
                    raise _OpaqueStateError
            for owner in self._namespaces:
                self._visit_attributes(owner)
        return tuple(self._checks.values())

    def _watch_value(self, owner: object, name: str, read_value: Callable[[], Any]) -> Any:
        """Require that `read_value()` keeps returning the same object, and visit that object."""
        if (id(owner), name) not in self._checks:
            self._checks[id(owner), name] = NativeCheck(read_value, value := read_value())
            self._pending.append(value)
        return self._checks[id(owner), name].expected

    def _watch_attribute(self, owner: object, name: str) -> Any:
        return self._watch_value(owner, f".{name}", partial(getattr, owner, name, _MISSING))

    def _watch_entry(self, owner: object, name: str) -> Any:
        """`owner` is a dict, or an object whose own dict never changes its identity."""
        namespace = owner if isinstance(owner, dict) else vars(owner)
        return self._watch_value(owner, name, partial(namespace.get, name, _MISSING))

    def _require_true(self, owner: object, predicate: Callable[..., bool], *snapshot: Any) -> None:
        self._checks[id(owner), ""] = NativeCheck(partial(predicate, owner, *snapshot), True)

    def _visit_value(self, value: object) -> None:
        if type(value) in _WRAPPER_ATTRIBUTES:
            self._pending += (getattr(value, name) for name in _WRAPPER_ATTRIBUTES[type(value)])
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, BuiltinFunctionType):
            self._require_pure_name(value.__name__)
            self._pending.append(value.__self__)
        elif isinstance(value, ModuleType):
            if not _is_pure_module(value.__name__):
                self._add_namespace(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value) is np.ndarray:
            if value.dtype.hasobject or value.nbytes > MAX_ARRAY_BYTES:
                raise _OpaqueStateError
            self._require_true(value, _has_same_content, value.shape, value.dtype, value.tobytes())
        elif type(value).__module__.startswith("isorand.") and hasattr(value, "__wrapped__"):
            self._pending.append(value.__wrapped__)  # another sampler
            self._namespaces.append(value)
        elif not isinstance(value, np.number | np.bool_ | np.dtype):
            self._visit_instance(value)

    def _require_pure_name(self, name: str) -> None:
        if name in _IMPURE_NAMES:
            raise _OpaqueStateError

    def _visit_function(self, function: FunctionType) -> None:
        if _is_pure_module(function.__globals__.get("__name__")):
            self._require_pure_name(function.__name__)
            if function.__closure__:  # a wrapper, which may hold the user's objects
                raise _OpaqueStateError
            return
        self._checks[id(function), ""] = NativeCheck(
            partial(getattr, function, "__code__"), function.__code__
        )
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch_attribute(function, name)
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                _reject_outer_generator(self._watch_attribute(cell, "cell_contents"), name, code)
            except ValueError:  # the variable is unassigned
                raise _OpaqueStateError from None
        self._namespaces.append(function)
        self._visit_code(code, function.__globals__)

    def _visit_code(self, code: CodeType, global_variables: dict[str, Any]) -> None:
        loaded, path = None, ""  # the global or the module attribute that was loaded last
        for instruction in generate_instructions(code):
            opcode, name = instruction.opname, instruction.argval
            owner, loaded = loaded, None
            if opcode in ("LOAD_GLOBAL", "LOAD_NAME"):
                loaded, path = self._watch_entry(global_variables, name), name
                if loaded is _MISSING:
                    self._pending.append(vars(builtins).get(name))
            elif opcode in _ATTRIBUTE_OPCODES:
                self._require_pure_name(name)
                self._attribute_names.add(name)
                if isinstance(owner, ModuleType):
                    loaded, path = vars(owner).get(name), f"{path}.{name}"
            elif opcode == "MATCH_CLASS" or (opcode == "IMPORT_NAME" and not _is_pure_module(name)):
                raise _OpaqueStateError
            _reject_outer_generator(loaded, path, code)

    def _add_namespace(self, owner: object) -> None:
        if "__getattr__" in vars(owner) or "__getattribute__" in vars(owner):
            raise _OpaqueStateError
        self._namespaces.append(owner)

    def _visit_class(self, cls: type, skipped_methods: Container[str] = ()) -> None:
        for base in _list_user_classes(cls):
            if base.__flags__ & _IMMUTABLE_TYPE_FLAG:
                raise _OpaqueStateError
            self._add_namespace(base)
            for name, member in vars(base).items():
                is_special = name.startswith("__") and isinstance(member, FunctionType)
                if is_special and name not in skipped_methods:
                    self._watch_entry(base, name)

    def _visit_instance(self, instance: object) -> None:
        cls = type(instance)
        native_bases = {x for x in cls.__mro__ if x.__flags__ & _IMMUTABLE_TYPE_FLAG}
        # A library's methods read attributes that the user's code does not name.
        library_bases = {*cls.__mro__} - {*_list_user_classes(cls), *_TRANSPARENT_BASES}
        if native_bases - _TRANSPARENT_BASES or any(
            x.__module__ not in _STATELESS_BASE_MODULES for x in library_bases
        ):
            raise _OpaqueStateError
        if isinstance(instance, tuple | frozenset):
            self._pending += instance
        elif isinstance(instance, list | set | dict):
            self._require_true(instance, _has_same_items, items := _list_items(instance))
            self._pending += items
        if cls is SimpleNamespace or cls not in native_bases:
            self._visit_class(cls, _LIFECYCLE_METHODS)
            self._namespaces.append(instance)

    def _visit_attributes(self, owner: object) -> None:
        """Watch the named attributes that `owner` has, or that it could come to shadow."""
        cls, own_names = type(owner), getattr(owner, "__dict__", {})
        bases = owner.__mro__ if isinstance(owner, type) else _list_user_classes(cls)
        inherited = dict(chain.from_iterable(vars(x).items() for x in reversed(bases)))
        for name in sorted(self._attribute_names & {*own_names, *inherited}):
            if isinstance(owner, type | ModuleType):
                self._watch_entry(owner, name)
            elif isinstance(inherited.get(name), MemberDescriptorType):  # a slot
                self._watch_attribute(owner, name)
            elif hasattr(owner, "__dict__"):
                self._checks[id(owner), "__dict__"] = NativeCheck(
                    partial(getattr, owner, "__dict__"), own_names
                )
                self._watch_entry(own_names, name)


def create_guard(function: Callable[..., Any]) -> Guard | None:
    """Return checks that pass for as long as a new trace of `function` would be the same."""
    try:
        return _DependencyCollector().collect_checks(function)
    except _OpaqueStateError:
        return None


def is_guard_valid(guard: Guard | None) -> bool:
    return guard is not None and all(function() is expected for function, expected in guard)
