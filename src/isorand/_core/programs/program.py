"""`Program`: a user-defined sampler as a list of typed nodes, which refers to no Python object.

Equal programs emit equal code, so a program is the key of its kernels in every cache.
"""

from enum import StrEnum
from typing import NamedTuple

from isorand._core.dsl import BOOL, I128, Type
from isorand._core.dtypes import DTYPES_BY_NAME, DType
from isorand._core.engines.draw_layout import MAX_STEP_COUNT

FUNCTION_SCOPE = -1
WIDE_INTEGER = "int128"  # the type of a constant that is an integer parameter of a draw
# With more draws, so many samples need some slow path that deferring them costs too much.
_MAX_DEFERRING_DRAW_COUNT = 4
# Within both, a CPU chunk of the default size takes a fraction of a second.
_MAX_FIXED_COST_DRAW_COUNT, _MAX_FIXED_COST_NODE_COUNT = 16, 200


class Opcode(StrEnum):
    """What a node computes. The comments give the meaning of its `name` and its operands."""

    ARGUMENT = "argument"  # the parameter `name`
    CONSTANT = "constant"  # `name` is the number's text
    CONVERT = "convert"  # (x,)
    NARROW = "narrow"  # (x,): like CONVERT, but an integer that does not fit is a failure
    CHECK = "check"  # (x,): x, which must satisfy the constraint `name` of `VALUE_CONSTRAINTS`
    UFUNC = "ufunc"  # the function `name` of its operands, which have one type
    WHERE = "where"  # (condition, x, y)
    LOOKUP = "lookup"  # the element of the table `name` at the operands
    DRAW = "draw"  # the distribution `name`; the operands are its parameters
    # Opens a loop's scope, which its node index identifies, and is the iteration's index.
    # (count,) or (); `name` is the public function that created the loop.
    ITERATION = "iteration"
    STATE = "state"  # (initial value,): a variable of the loop, at the start of an iteration
    CONDITION = "condition"  # (x,): a loop without a count ends here unless x is true
    LOOP = "loop"  # (ITERATION, the next value of each STATE): runs the loop
    FINAL_STATE = "final_state"  # (STATE,): its value after the loop


class Node(NamedTuple):
    opcode: str
    dtype: str  # a name in DTYPES_BY_NAME, or WIDE_INTEGER
    operands: tuple[int, ...] = ()  # indices of earlier nodes
    name: str = ""
    scope: int = FUNCTION_SCOPE

    @property
    def type(self) -> Type:
        if self.dtype in ("bool", WIDE_INTEGER):
            return BOOL if self.dtype == "bool" else I128
        return DTYPES_BY_NAME[self.dtype].storage_type

    @property
    def number(self) -> float:
        """The value of a constant."""
        return float(self.name) if self.type.kind == "f" else int(self.name)


class Form(StrEnum):
    """How a program receives an argument."""

    OPTION = "option"  # None, a bool or a string, whose effect is part of the nodes
    SCALAR = "scalar"
    ARRAY = "array"  # broadcast against the samples
    TABLE = "table"  # indexed by each sample


class Argument(NamedTuple):
    name: str
    form: str
    dtype: str = ""  # of a table's elements; otherwise "float64", "int64" or "bool"
    ndim: int = 0  # of a table

    @property
    def is_real(self) -> bool:
        return DTYPES_BY_NAME[self.dtype].kind == "f"

    def get_axis_names(self, field: str) -> list[str]:
        """Return the kernel parameter that holds the "length" or the "stride" of each axis."""
        return [f"{self.name}.{field}{axis}" for axis in range(self.ndim)]


class Program(NamedTuple):
    arguments: tuple[Argument, ...]
    nodes: tuple[Node, ...]
    results: tuple[int, ...]  # node indices
    result_shape: tuple[int, ...]  # () for one value, and (len(results),) for a tuple
    dtype_name: str  # of the output
    float_dtype_name: str  # of the arithmetic
    max_iterations: int

    @property
    def dtype(self) -> DType:
        return DTYPES_BY_NAME[self.dtype_name]

    @property
    def result_count(self) -> int:
        return len(self.results)

    @property
    def table_names(self) -> tuple[str, ...]:
        return tuple(x.name for x in self.arguments if x.form == Form.TABLE)

    def count_nodes(self, opcode: Opcode) -> int:
        return sum(node.opcode == opcode for node in self.nodes)

    @property
    def has_loops(self) -> bool:
        return self.count_nodes(Opcode.LOOP) > 0

    @property
    def has_unbounded_loops(self) -> bool:
        return self.count_nodes(Opcode.CONDITION) > 0

    @property
    def is_expensive(self) -> bool:
        """Whether each draw takes its own slow path, instead of deferring the whole sample."""
        return self.has_loops or self.count_nodes(Opcode.DRAW) > _MAX_DEFERRING_DRAW_COUNT

    @property
    def has_variable_cost(self) -> bool:
        """Whether only a measurement can tell how many samples a CPU chunk should have."""
        return (
            self.has_loops
            or self.count_nodes(Opcode.DRAW) > _MAX_FIXED_COST_DRAW_COUNT
            or len(self.nodes) > _MAX_FIXED_COST_NODE_COUNT
        )

    def list_scope(self, scope: int, *opcodes: Opcode) -> list[int]:
        """Return the indices of the nodes of `scope`, or of those that have one of `opcodes`."""
        return [
            index
            for index, node in enumerate(self.nodes)
            if node.scope == scope and (not opcodes or node.opcode in opcodes)
        ]

    def list_steps(self, scope: int) -> list[int]:
        return self.list_scope(scope, Opcode.DRAW, Opcode.LOOP)

    def get_iteration_limit(self, scope: int) -> int:
        """Return the maximum iteration count of a loop. Its steps must have distinct indices."""
        max_count = MAX_STEP_COUNT // max(len(self.list_steps(scope)), 1)
        if self.nodes[scope].operands:
            return max_count
        return min(self.max_iterations, max_count - 1)  # the last test of a condition may draw too
