"""`ProgramBuilder`: the nodes and the open scopes of the sampler that is being traced."""

import inspect
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

import numpy as np

from isorand._core.dtypes import DType
from isorand._core.programs.program import FUNCTION_SCOPE, WIDE_INTEGER, Node, Opcode

# Compile time is proportional to both. The first also keeps failure codes within their bits.
MAX_NODE_COUNT, MAX_DRAW_COUNT = 10_000, 256
_FALLIBLE_OPCODES = (Opcode.DRAW, Opcode.LOOKUP, Opcode.CHECK)
# These are never hoisted out of a loop, so they run as often as the source says.
_PINNED_OPCODES = (
    *_FALLIBLE_OPCODES,
    Opcode.STATE,
    Opcode.CONDITION,
    Opcode.LOOP,
    Opcode.FINAL_STATE,
)
_LOCATED_OPCODES = (*_FALLIBLE_OPCODES, Opcode.ITERATION)
_LIBRARY_PACKAGES = ("isorand", "numpy", "scipy", "contextlib")


def find_user_line() -> tuple[str, int]:
    """Return the file name and the line number of the innermost frame of the user's code."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES:
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)


def reject_usage(message: str, error_type: type[Exception] = TypeError) -> NoReturn:
    """Raise an error whose message ends with the user's line."""
    file_name, line_number = find_user_line()
    source = linecache.getline(file_name, line_number).strip()
    raise error_type(f"{message}\n  at {file_name}:{line_number}" + (source and f": {source}"))


class Scope:
    """The function or one tracing of a loop's body. Its values are invalid once it is closed."""

    def __init__(self, node_index: int) -> None:
        self.node_index, self.is_open = node_index, True


class ProgramBuilder:
    def __init__(self, float_dtype: DType) -> None:
        self.float_dtype = float_dtype.name
        self.nodes: list[Node] = []
        self.locations: list[str] = []
        self.scope = Scope(FUNCTION_SCOPE)

    def add_node(self, opcode: Opcode, dtype: str, *operands: int, name: str = "") -> int:
        """Append a node, and return its index. A pure one goes to the outermost possible scope."""
        scope = max((self.nodes[x].scope for x in operands), default=FUNCTION_SCOPE)
        if opcode in _PINNED_OPCODES:
            scope = self.scope.node_index
        elif opcode is Opcode.ITERATION:
            scope = len(self.nodes)
        self.nodes.append(Node(opcode.value, dtype, operands, name, scope))
        is_located = opcode in _LOCATED_OPCODES
        self.locations.append("{}:{}".format(*find_user_line()) if is_located else "")
        draw_count = opcode is Opcode.DRAW and sum(x.opcode == opcode for x in self.nodes)
        if len(self.nodes) > MAX_NODE_COUNT or draw_count > MAX_DRAW_COUNT:
            reject_usage(
                f"a sampler may have at most {MAX_DRAW_COUNT} draws and {MAX_NODE_COUNT} "
                "operations, and a Python loop repeats its body; use isorand.run_loop",
                ValueError,
            )
        return len(self.nodes) - 1

    def add_constant(self, number: float, dtype: str) -> int:
        """`number` is rounded to a float `dtype`, and must fit an integer one."""
        if dtype.startswith("float"):
            with np.errstate(over="ignore"):
                text = repr(float(np.dtype(dtype).type(number)))
        else:
            bit_count = 120 if dtype == WIDE_INTEGER else 8 * np.dtype(dtype).itemsize - 1
            if not -(2**bit_count) <= number < 2**bit_count:
                reject_usage(f"the integer {number} does not fit {dtype}", OverflowError)
            text = str(int(number))
        return self.add_node(Opcode.CONSTANT, dtype, name=text)

    def add_conversion(self, node_index: int, dtype: str) -> int:
        if self.nodes[node_index].dtype == dtype:
            return node_index
        return self.add_node(Opcode.CONVERT, dtype, node_index)

    def discard_nodes(self, start: int) -> None:
        del self.nodes[start:], self.locations[start:]

    @contextmanager
    def open_scope(self, node_index: int) -> Iterator[None]:
        outer_scope, self.scope = self.scope, Scope(node_index)
        try:
            yield
        finally:
            self.scope.is_open, self.scope = False, outer_scope


_current_builder: ContextVar[ProgramBuilder | None] = ContextVar("builder", default=None)


def get_current_builder(subject: str) -> ProgramBuilder:
    """`subject` is what needs the builder, for the error that is raised without one."""
    builder = _current_builder.get()
    if builder is None:
        reject_usage(
            f"{subject} can be used only while a sampler is traced; decorate the function with "
            "isorand.define_sampler, and pass it to rng.draw_samples",
            RuntimeError,
        )
    return builder


@contextmanager
def use_builder(builder: ProgramBuilder) -> Iterator[None]:
    token = _current_builder.set(builder)
    try:
        with builder.open_scope(FUNCTION_SCOPE):
            yield
    finally:
        _current_builder.reset(token)
