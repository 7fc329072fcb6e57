"""The state of the LLVM function being emitted, and the interface to its target."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from llvmlite import ir

from isorand._core.dsl.builder import TextBuilder

if TYPE_CHECKING:
    from isorand._core.dsl.control import Speculation
    from isorand._core.dsl.memory import Buffer, ByteTable, LookupTable
    from isorand._core.dsl.values import Value


class TargetIntrinsics(Protocol):
    """Operations with fixed semantics whose fastest implementation depends on the target."""

    address_space: int
    has_float16_conversion: bool
    vector_bits: int
    has_simd: bool  # whether lanes share vector registers, as in optimized CPU code
    # Whether `outline_function` applies to every call. Otherwise see `Trace.is_outlining`.
    outlines_scalar_calls: bool
    aes_bits: int  # the widest register that AES instructions accept, or 0 if there are none
    # Of a float32 `LookupTable` that vectors read with permutes, which ignore high index bits.
    max_register_rows: int

    def pack_mask(self, mask: "Value") -> "Value":
        """Return `mask` in the cheapest form to keep across branches: as is, or as a bit set."""

    def unpack_mask(self, packed_mask: "Value", lane_count: int) -> "Value":
        """Return the mask of `lane_count` lanes for which `pack_mask` returned `packed_mask`."""

    def gather_elements(self, buffer: "Buffer", index: "Value") -> "Value":
        """Load `buffer[index]` for each lane, converted to U32."""

    def reduce_any(self, mask: "Value") -> "Value":
        """Return a scalar that is true if any lane of `mask` is set."""

    def multiply_wide(self, a: "Value", b: "Value") -> tuple["Value", "Value"]:
        """Return the high and low halves of the product of two U32 or two U64 values."""

    def emit_division(self, a: "Value", b: "Value", emit_default: Callable[[], "Value"]) -> "Value":
        """Return `a / b`, bit-identical to the IEEE division that `emit_default` emits."""

    def emit_sqrt(self, x: "Value", emit_default: Callable[[], "Value"]) -> "Value":
        """Return `sqrt(x)`, bit-identical to the IEEE square root that `emit_default` emits."""

    def clamp(
        self, x: "Value", lower: "Value", upper: "Value", emit_default: Callable[[], "Value"]
    ) -> "Value":
        """Clamp `x`, bit-identically to the selects that `emit_default` emits.

        A zero `lower` must be +0, and a zero `upper` must be -0.
        """

    def approximate_reciprocal(self, x: "Value") -> "Value":
        """Return `1 / x` within 1 ulp, if neither is subnormal. The bits depend on the target."""

    def convert_to_bfloat16(self, x: "Value") -> "Value | None":
        """Return the bits of the bfloat16 nearest to `x`.

        Returns None if the target has no conversion instruction that preserves subnormals.
        """

    def insert_scheduling_barrier(self, value: "Value") -> "Value":
        """Return `value`, forcing all of its registers to be computed before any is used."""

    def prevent_hoisting(self, value: "Value", loop_counter: "Value") -> "Value":
        """Return the integer `value` with an artificial dependency on the U32 `loop_counter`.

        LLVM then cannot hoist expressions of `value`, which lowers register pressure.
        """

    def prepare_min_max_constant(self, value: "Value") -> "Value":
        """Return the constant `value` in the fastest form for an operand of a minimum or maximum.

        On a GPU, expressions of a float64 result are not hoisted out of loops.
        """

    def look_up_rows(self, table: "LookupTable", index: "Value") -> list["Value"]:
        """Load each lane's 16-byte row of `table`, and return one value per column."""

    def look_up_byte(self, table: "ByteTable", word: "Value", byte_index: int) -> "Value":
        """Load the entry of `table` for byte `byte_index` of the scalar U32 `word`."""

    def encrypt_aes_blocks(
        self, blocks: "Value", round_keys: Sequence["Value"], steps: range
    ) -> "Value":
        """Add the first key to `blocks`, then apply an AES round with each of the other keys.

        The last round omits MixColumns. A block is two U64 lanes, and a key is one block or one for
        each of `blocks`. `aes_bits` must not be 0. Only the keys with indices in `steps` are
        applied, and only x86-64 supports fewer than all.
        """


class Trace:
    """The builder and execution state of one LLVM function while it is being emitted."""

    def __init__(self, function: Any, target: TargetIntrinsics) -> None:
        self.function = function
        self.target = target
        # Stack slots and tables copied to shared memory are set up in a separate entry block.
        self.prologue = function.append_basic_block()
        body = function.append_basic_block()
        ir.IRBuilder(self.prologue).branch(body)
        self.builder = TextBuilder(body)
        self.lane_count = 1
        self.loop_depth = 0
        # The execution mask. None means that all lanes are active.
        self.active_mask: Value | None = None
        # Whether functions decorated with `outline_function` are called instead of inlined.
        self.is_outlining = False
        self.speculation: Speculation | None = None
        # Returns a buffer in which an earlier loop has stored the lanes of a value, if it can.
        self.locate_precomputed: Callable[[Value], Buffer | None] = lambda value: None
        self.outlined_functions: dict[str, Any] = {}

    def call_function(self, name: str, return_type: ir.Type, arguments: Sequence[Any]) -> Any:
        """Emit a call to the intrinsic or external function `name`, declaring it if necessary."""
        module = self.function.module
        if (callee := module.globals.get(name)) is None:
            signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
            callee = ir.Function(module, signature, name)
        # The verifier checks the argument types of intrinsics only, so llvmlite checks the others.
        if name.startswith("llvm.") and not isinstance(return_type, ir.VoidType):
            return self.builder.call_intrinsic(callee, return_type, arguments)
        return self.builder.call(callee, arguments)

    @contextmanager
    def use_insertion_point(self, block: ir.Block) -> Iterator[None]:
        """Insert the `with` block's code, which must not branch, before `block`'s terminator."""
        outer_builder, self.builder = self.builder, TextBuilder(None, self.builder.value_ids)
        self.builder.position_before(block.terminator)
        yield
        self.builder = outer_builder

    def allocate_stack_slot(self, llvm_type: ir.Type) -> Any:
        with self.use_insertion_point(self.prologue):
            return self.builder.alloca(llvm_type)


_current_trace: ContextVar[Trace] = ContextVar("trace")
get_current_trace = _current_trace.get


@contextmanager
def trace_function(function: ir.Function, target: TargetIntrinsics) -> Iterator[Trace]:
    """Make a new `Trace` of `function` current for the `with` block, and yield it."""
    trace = Trace(function, target)
    token = _current_trace.set(trace)
    try:
        yield trace
    finally:
        _current_trace.reset(token)


def emit_inline_assembly(
    text: str, return_type: ir.Type, constraints: str, operands: Sequence[Any]
) -> Any:
    """Emit inline assembly that has no side effects.

    An empty `text` emits no instruction, but hides from LLVM how the result depends on `operands`.
    """
    code = ir.InlineAsm(ir.FunctionType(return_type, [x.type for x in operands]), text, constraints)
    node = get_current_trace().builder.call(code, operands, attrs=("readnone", "nounwind"))
    # Without this attribute, LLVM keeps the call even if its result is unused.
    set.add(node.attributes, "willreturn")
    return node
