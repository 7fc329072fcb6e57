"""`BlockEngine`: the counter-based function from which a generator takes every random word."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from isorand._core.dsl import U32, U64, Value, get_current_trace
from isorand._core.dsl.vectors import make_constant_vector

MAX_RUN_WORD_COUNT = 8


class WordRun(NamedTuple):
    """The body of a CPU loop over consecutive blocks, in which only c0 changes."""

    step_block_count: int
    # Maps the scalar inputs of the run's first block, and the U32 index in the run of a step's
    # first block, to the step's words in block order.
    compute_step: Callable[[Sequence[Value], Value], list[Value]]


class BlockEngine(NamedTuple):
    """A function from a 128-bit counter and a 64-bit key to a block of four 32-bit words.

    Each callable takes six U64 values whose low halves are the counter c0 to c3 and the key k0, k1.
    """

    name: str  # the value of `engine=`
    algorithm: str  # in lower case, it names the engine in a saved state
    # Returns the four words in the low halves of U64 values. Philox's also accepts Python integers.
    compute_wide_block: Callable[[Sequence[Any]], list[Any]]
    # Returns the four words of each lane's block, as U32 values.
    compute_blocks: Callable[[Sequence[Value]], list[Value]]
    # Returns the words of all lanes' blocks as one U32 vector. The lane count is that of c0.
    # The flag is true if the 64-bit index (c0, c1) of lane i is known to be that of lane 0 plus i.
    compute_consecutive_words: Callable[[Sequence[Value], bool], Value]
    # Emits the set-up that all runs with one scalar U64 key share.
    prepare_word_run: Callable[[Value], WordRun]
    # If so, a GPU kernel needs shared memory for a `ByteTable`, and CPU code has AES variants.
    uses_aes: bool = False
    # May return a faster `WordRun` for the primary words or half words of one range of blocks, on
    # x86-64. It takes the scalar inputs of the range's first block, the range's U32 block count and
    # `step_block_count`. Only c0 and the word index, which is below `MAX_RUN_WORD_COUNT`, may vary.
    prepare_range_run: Callable[[Sequence[Value], Value, int], WordRun | None] | None = None


def get_default_step_block_count() -> int:
    """Return the number of blocks in eight registers."""
    return get_current_trace().target.vector_bits // 16


def prepare_default_word_run(
    compute_consecutive_words: Callable[[Sequence[Value], bool], Value], key: Value
) -> WordRun:
    """Implement `BlockEngine.prepare_word_run`."""
    block_count = get_default_step_block_count()

    def compute_step(inputs: Sequence[Value], block: Value) -> list[Value]:
        first_c0 = (inputs[0].convert_to(U32) + block).convert_to(U64)
        c0 = first_c0 + make_constant_vector(range(block_count), U64)
        return [compute_consecutive_words([c0, *inputs[1:]], True)]

    return WordRun(block_count, compute_step)


# It has no default, so code that is traced without an engine raises instead of using Philox.
_current_engine: ContextVar[BlockEngine] = ContextVar("engine")
get_current_engine = _current_engine.get


@contextmanager
def use_engine(engine: BlockEngine) -> Iterator[None]:
    """Make the word sources that are traced in the `with` block use `engine`."""
    token = _current_engine.set(engine)
    try:
        yield
    finally:
        _current_engine.reset(token)
