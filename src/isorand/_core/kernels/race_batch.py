"""The fast path of the exponential races on a CPU, for a batch of consecutive positions.

`sample_path` gives each sample a lane, so it must transpose the weights of different nodes. Here a
128-bit segment holds four children of one sample, which are adjacent both in its block and in the
tree. Each stage is a short loop over the batch, so that a core overlaps its iterations.

Only bounds of the rates are compared. A sample that they leave undecided needs `sample_path`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from isorand._core.dsl import (
    F32,
    I32,
    U16,
    U32,
    U64,
    Type,
    Value,
    constant,
    emit_range_loop,
    fma,
    get_current_trace,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value
from isorand._core.dsl.vectors import (
    bitcast_vector,
    concatenate_lanes,
    deinterleave_lanes,
    make_constant_vector,
    shuffle_lanes,
    shuffle_within_128_bits,
    split_lanes,
)
from isorand._core.engines.block_engine import get_current_engine
from isorand._core.engines.counter_layout import RETRY_DOMAIN, GroupWordSource, PositionWordSource
from isorand._core.kernels.exponential_race import (
    CHILDREN_PER_BLOCK,
    PREFIX_BITS,
    PREFIX_COUNT,
    convert_prefix,
    locate_prefix_block,
)
from isorand._core.kernels.target import KernelTarget
from isorand._core.math.fitted import evaluate_polynomial
from isorand._core.math.logarithm import LN_2

BATCH_SIZE = 96  # in samples; a multiple of the step of every `WordRun`
# A key is the I32 bits of a rate's upper bound, with the child's index in place of the lowest.
MAX_CHILD_COUNT = 256
_KEY_MARGIN = 2.0**-14  # relative; it exceeds the errors of a key and of both bounds
# The key of 2^-80. A weight that is subnormal in float32 has a smaller rate, whatever its U.
_MIN_KEY = 127 - 80 << 23
_SEGMENT_LENGTH = 4  # the 32-bit lanes in 128 bits
# The children that one pass over the batch compares. Only the last pass may take half a block.
_PASS_LENGTHS = 4 * CHILDREN_PER_BLOCK, CHILDREN_PER_BLOCK, _SEGMENT_LENGTH
# 1 / E = 1 / U - 1 / 2 - R(U), and R(U) / U^2 exceeds this for U in (0, 1).
_QUADRATIC_COEFFICIENT = 0.199
# This polynomial of f exceeds -log(1 - f) / f for f in (0, 1 / 2].
_LOGARITHM_COEFFICIENTS = 1, 1 / 2, 1 / 3, 0.424


def estimate_max_rate(prefix: Value) -> Value:
    """Like `compute_rate_upper_bound`, but looser and cheaper. It is infinite for a 0."""
    x = convert_prefix(prefix)
    offset_square = fma(x, x, 0.5 / _QUADRATIC_COEFFICIENT * PREFIX_COUNT**2)
    reciprocal = get_current_trace().target.approximate_reciprocal(x)
    return fma(offset_square, -_QUADRATIC_COEFFICIENT / PREFIX_COUNT**3, reciprocal)


def estimate_max_exponential(prefix: Value) -> Value:
    """Bound 2^16 E from above by `_KEY_MARGIN` or more, unless `prefix` is the largest one."""
    # 1 - U is at least 2^-exponent (1 - f).
    bits = convert_prefix(PREFIX_COUNT - 1 - prefix).bitcast_to(I32)
    exponent = (126 + PREFIX_BITS - (bits >> 23)).convert_to(F32)
    f = 1 - (bits & (1 << 23) - 1 | 126 << 23).bitcast_to(F32)
    scale = PREFIX_COUNT * (1 + _KEY_MARGIN)
    series = evaluate_polynomial(f, [scale * x for x in _LOGARITHM_COEFFICIENTS])
    return fma(series, f, exponent * (LN_2 * scale))


def _get_prefix_index(child: Value, sample: Value) -> Value:
    """Prefixes are stored by block, and then by sample, as the engine computes them."""
    block_index = child // CHILDREN_PER_BLOCK * BATCH_SIZE + sample
    return block_index * CHILDREN_PER_BLOCK + child % CHILDREN_PER_BLOCK


def _compute_keys(blocks: Value, first_child: Value, start: int, weights: Value) -> Value:
    """Return the keys of four children from `first_child + start` on, for each of `blocks`.

    A weight and a prefix of 0 give a NaN of either sign, which loses or leaves the race undecided.
    """
    zeros = constant(0, U16).broadcast_lanes(blocks.lane_count)
    offsets = range(start, start + _SEGMENT_LENGTH)
    pattern = [x for i in offsets for x in (i % CHILDREN_PER_BLOCK, CHILDREN_PER_BLOCK)]
    prefixes = bitcast_vector(shuffle_within_128_bits(pattern, blocks, zeros), U32)
    bounds = weights.convert_to(F32) * estimate_max_rate(prefixes)
    indices = make_constant_vector([*offsets] * (bounds.lane_count // _SEGMENT_LENGTH), U32)
    return (bounds.bitcast_to(U32) & -MAX_CHILD_COUNT | first_child + indices).bitcast_to(I32)


def _merge_keys(a: tuple[Value, ...], b: tuple[Value, ...]) -> tuple[Value, Value]:
    """Return the best and the second best key of two such pairs."""
    return maximum(a[0], b[0]), maximum(maximum(a[1], b[1]), minimum(a[0], b[0]))


def _reduce_segments(best: Value, second: Value) -> tuple[Value, Value]:
    """Merge the keys within each segment of four registers. Segment `i` gives lane `i`."""
    pairs = list(zip(split_lanes(best, 4), split_lanes(second, 4), strict=True))
    while len(pairs) > 1:
        halves = [map(deinterleave_lanes, *pairs[i : i + 2]) for i in range(0, len(pairs), 2)]
        pairs = [_merge_keys(*zip(*x, strict=True)) for x in halves]
    best, second = pairs[0]
    count = best.lane_count // _SEGMENT_LENGTH
    order = [i % count * _SEGMENT_LENGTH + i // count for i in range(best.lane_count)]
    return shuffle_lanes(order, best), shuffle_lanes(order, second)


class RaceBatch:
    """The paths of the U64 `length` samples from the scalar position of `words` on.

    `length` is at most `BATCH_SIZE`, and the positions must have equal high words. It is padded to
    whole steps. Call `locate_weights` and `run_races` for each level.
    """

    def __init__(self, target: KernelTarget, words: PositionWordSource, length: Value) -> None:
        self.lane_count = target.get_lane_count(1)
        self._source = GroupWordSource(words.stream, words.position, words.position >> 32)
        self._run = get_current_engine().prepare_word_run(words.stream.key)
        self._padded_length = length + self.lane_count - 1 & -self.lane_count
        self._prefixes = Buffer.allocate_on_stack(U16, MAX_CHILD_COUNT * BATCH_SIZE)
        # The best and the second best key of each lane of a sample's segment.
        self._segment_keys = [
            Buffer.allocate_on_stack(I32, BATCH_SIZE * _SEGMENT_LENGTH) for _ in range(2)
        ]
        self._addresses = Buffer.allocate_on_stack(U64, BATCH_SIZE)
        self._second_rates, self._best_weights = (
            Buffer.allocate_on_stack(F32, BATCH_SIZE) for _ in range(2)
        )
        self._best_children, self._prefix_indices, self._best_prefixes = (
            Buffer.allocate_on_stack(U32, BATCH_SIZE) for _ in range(3)
        )
        self._nodes, self._is_undecided = (
            Buffer.allocate_on_stack(U32, BATCH_SIZE) for _ in range(2)
        )
        with self.iterate_samples(self.lane_count) as step:
            self._clear_segments(step)
            for buffer in (self._nodes, self._is_undecided):
                buffer.store_value(step, constant(0, U32).broadcast_lanes(self.lane_count))

    def iterate_samples(self, stride: int = 1) -> AbstractContextManager[Value]:
        """Emit a loop that yields the U64 index of every `stride`-th sample."""
        return emit_range_loop(constant(0, U64), self._padded_length, stride)

    def _load_step(self, buffer: Buffer, step: Value) -> Value:
        return buffer.load_value(step, self.lane_count)

    def get_results(self, step: Value) -> tuple[Value, Value]:
        """Return the U32 entries of the samples from `step` on, and which are undecided."""
        return self._load_step(self._nodes, step), self._load_step(self._is_undecided, step) != 0

    def locate_weights(self, get_address: Callable[[Value, Value], Value], lane_count: int) -> None:
        """Store the address of each sample's children's weights, which are padded to whole blocks.

        `get_address(sample, node)` receives the U32 nodes of `lane_count` samples from `sample` on.
        An undecided sample has some node that exists.
        """
        with self.iterate_samples(lane_count) as sample:
            address = get_address(sample, self._nodes.load_value(sample, lane_count))
            self._addresses.store_value(sample, address)

    def run_races(self, level: Value, child_count: Value, weight_type: Type) -> None:
        """Move each sample to one of the `child_count` children of its node."""
        zero = constant(0, U32)
        with emit_range_loop(zero, child_count, CHILDREN_PER_BLOCK) as first_child:
            self._store_prefixes(level, first_child)
        start, padded_count = zero, child_count + _SEGMENT_LENGTH - 1
        for count in _PASS_LENGTHS:
            stop = padded_count & -count
            with emit_range_loop(start, stop, count) as first_child:
                self._compare_children(first_child, count, weight_type)
            start = stop
        with self.iterate_samples(self.lane_count) as step:
            self._find_best_children(step)
        with self.iterate_samples(_SEGMENT_LENGTH) as sample:
            for i in range(_SEGMENT_LENGTH):
                self._gather_best_child(sample + i, weight_type)
        with self.iterate_samples(self.lane_count) as step:
            self._advance_nodes(step, child_count)

    def _locate_block(self, child: Value, sample: Value) -> Buffer:
        first_child = child.convert_to(U64) & -CHILDREN_PER_BLOCK
        return self._prefixes.advance_start(_get_prefix_index(first_child, sample))

    def _store_prefixes(self, level: Value, first_child: Value) -> None:
        c2 = locate_prefix_block(level, first_child // CHILDREN_PER_BLOCK) | RETRY_DOMAIN
        run = self._run
        assert BATCH_SIZE % run.step_block_count == 0, "the last step would overrun the buffer"
        with self.iterate_samples(run.step_block_count) as sample:
            prefixes = self._locate_block(first_child, sample)
            vectors = self._source.compute_run_step(run, c2, sample.convert_to(U32))
            for index, words in enumerate(vectors):
                prefixes.store_value(2 * index * words.lane_count, bitcast_vector(words, U16))

    def _compare_children(self, first_child: Value, count: int, weight_type: Type) -> None:
        """Merge the keys of `count` children into each sample's segment."""
        sample_count = self.lane_count // _SEGMENT_LENGTH
        byte_offset = first_child.convert_to(U64) * weight_type.size
        with self.iterate_samples(sample_count) as sample:
            addresses = [self._addresses.load_value(sample + i) for i in range(sample_count)]
            index = sample * _SEGMENT_LENGTH
            best, second = (self._load_step(buffer, index) for buffer in self._segment_keys)
            for start in range(0, count, _SEGMENT_LENGTH):
                offset = byte_offset + start * weight_type.size
                weights = [load_value(x + offset, weight_type, _SEGMENT_LENGTH) for x in addresses]
                prefixes = self._locate_block(first_child, sample).advance_start(
                    start // CHILDREN_PER_BLOCK * CHILDREN_PER_BLOCK * BATCH_SIZE
                )
                blocks = prefixes.load_value(0, 2 * self.lane_count)
                keys = _compute_keys(blocks, first_child, start, concatenate_lanes(weights))
                best, second = maximum(keys, best), maximum(minimum(keys, best), second)
            for buffer, keys in zip(self._segment_keys, (best, second), strict=True):
                buffer.store_value(index, keys)

    def _clear_segments(self, step: Value) -> None:
        keys = constant(_MIN_KEY, I32).broadcast_lanes(self.lane_count * _SEGMENT_LENGTH)
        for buffer in self._segment_keys:
            buffer.store_value(step * _SEGMENT_LENGTH, keys)

    def _find_best_children(self, step: Value) -> None:
        index, lane_count = step * _SEGMENT_LENGTH, self.lane_count * _SEGMENT_LENGTH
        keys = [buffer.load_value(index, lane_count) for buffer in self._segment_keys]
        best, second = _reduce_segments(*keys)
        self._clear_segments(step)
        child = best.bitcast_to(U32) % MAX_CHILD_COUNT
        self._best_children.store_value(step, child)
        samples = step.convert_to(U32) + make_constant_vector(range(self.lane_count), U32)
        self._prefix_indices.store_value(step, _get_prefix_index(child, samples))
        self._second_rates.store_value(step, second.bitcast_to(F32))

    def _gather_best_child(self, sample: Value, weight_type: Type) -> None:
        child = self._best_children.load_value(sample).convert_to(U64)
        prefix = self._prefixes.load_value(self._prefix_indices.load_value(sample))
        self._best_prefixes.store_value(sample, prefix.convert_to(U32))
        address = self._addresses.load_value(sample) + child * weight_type.size
        self._best_weights.store_value(sample, load_value(address, weight_type).convert_to(F32))

    def _advance_nodes(self, step: Value, child_count: Value) -> None:
        child, prefix, weight, second_rate = (
            self._load_step(buffer, step)
            for buffer in (
                self._best_children,
                self._best_prefixes,
                self._best_weights,
                self._second_rates,
            )
        )
        is_decided = second_rate * estimate_max_exponential(prefix) < weight
        is_decided = is_decided & (prefix != PREFIX_COUNT - 1)
        node = self._load_step(self._nodes, step) * child_count + child
        self._nodes.store_value(step, where(is_decided, node, 0))
        # A select would become a masked store, which is slow on AMD's CPUs.
        was_undecided = self._load_step(self._is_undecided, step)
        self._is_undecided.store_value(step, was_undecided | (~is_decided).convert_to(U32))
