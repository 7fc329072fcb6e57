"""A path down a tree of weights, by an exponential race among the children of each node.

The child with the largest rate w / E wins, where w is its weight and E = -log(1 - U) is a standard
exponential of its own. That is the Gumbel-max trick. So for a small change of the weights, each
level changes its winner at most as often as one Gumbel-max draw over all entries does.

U depends on the sample's position, the level and the child's index in its node. Its 16 leading
bits are half a word of a retry block, and bound the rate from above. That decides nearly all races.
In the others, each child that may still win takes 52 more bits from a block of its own, and the
rates are compared in float64. This comparison defines the values.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from isorand._core.dsl import (
    BOOL,
    F32,
    F64,
    I32,
    U32,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_range_loop,
    fma,
    get_current_trace,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.values import count_trailing_zeros
from isorand._core.dsl.vectors import join_words
from isorand._core.engines.counter_layout import ATTEMPT_BITS, PositionWordSource
from isorand._core.engines.uniform_conversion import convert_to_open_uniform
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.token_weights import select_larger, select_smaller
from isorand._core.math.logarithm import log1p

CHILDREN_PER_BLOCK = 8
_CHILDREN_PER_WARP_THREAD = 2  # a race of a warp is bound by the latency of one thread
MAX_LEVEL_COUNT = 3
PREFIX_BITS = 16
PREFIX_COUNT = 1 << PREFIX_BITS
# The call sites of level 0. Each other level adds its number.
_PREFIX_CALL_SITE, _SUFFIX_CALL_SITE = 0, MAX_LEVEL_COUNT
_ROUNDING_MARGIN = 2.0**-18  # relative; the bounds have float32 errors of a few ulp
# 1 / E = 1 / U - 1 / 2 - U / 12 - R(U), and R(U) / U^4 exceeds this for U in (0, 1).
_QUARTIC_COEFFICIENT = 0.15

# (level, node, first_child) -> the weights of `count_thread_children` children, or 0 if missing.
WeightLoader = Callable[[Value, Value, Value], tuple[Value, ...]]


def count_thread_children(group: ThreadGroup) -> int:
    """Return the number of consecutive children that a thread of `group` visits together."""
    return CHILDREN_PER_BLOCK if group.size == 1 else _CHILDREN_PER_WARP_THREAD


def locate_prefix_block(level: Value, block: Value) -> Value:
    """Return the call site and the attempt of the prefixes of `block`, as bits of a counter."""
    return block + (level + _PREFIX_CALL_SITE << ATTEMPT_BITS)


def convert_prefix(prefix: Value) -> Value:
    return prefix.bitcast_to(I32).convert_to(F32)


def compute_rate_upper_bound(prefix: Value) -> Value:
    """Bound 2^-16 / E from above, for every U whose leading bits are the U32 `prefix`."""
    x = convert_prefix(prefix)
    square = x * x
    # The addend keeps the result finite for x = 0, and is below the smallest 2^16 U.
    reciprocal = get_current_trace().target.approximate_reciprocal(x + 2.0**-60)
    bound = fma(x, -1 / 12 / PREFIX_COUNT**2, reciprocal - 0.5 / PREFIX_COUNT)
    return fma(square * square, -_QUARTIC_COEFFICIENT / PREFIX_COUNT**5, bound)


def compute_rate_lower_bound(prefix: Value) -> Value:
    """Like `compute_rate_upper_bound`, but from below, with a margin for the errors of both."""
    max_exponential = -log1p(convert_prefix(prefix + 1) * (-1 / PREFIX_COUNT))
    return ((1 - _ROUNDING_MARGIN) / PREFIX_COUNT) / max_exponential


def _select_child(values: Sequence[Value], index: Value) -> Value:
    selected = values[0]
    for i, value in enumerate(values[1:], start=1):
        selected = where(index == i, value, selected)
    return selected


class _Race:
    """The race at one node, for each lane. The threads of `group` share the children."""

    def __init__(
        self, group: ThreadGroup, words: PositionWordSource, level: Value, lane_count: int
    ) -> None:
        self._group, self._words, self._level = group, words, level
        self._best_bound, self._second_bound, self._min_winning_rate = (
            Variable.from_value(constant(0, F32), lane_count) for _ in range(3)
        )
        # The index of the child with the best bound in the high half, and its prefix in the low.
        self._best_child = Variable.from_value(constant(0, U32), lane_count)
        self._exact_rate = Variable.from_value(constant(-1, F64), lane_count)
        self._exact_winner = Variable.from_value(constant(0, U32), lane_count)
        self.is_ambiguous = Variable.from_value(constant(False, BOOL), lane_count)

    def visit_children(self, first_child: Value, weights: Sequence[Value], is_exact: Value) -> None:
        """Enter the children from `first_child` on into the exact race, or that of the bounds."""
        block = first_child // CHILDREN_PER_BLOCK
        words = list(self._words.get_retry_block(0, locate_prefix_block(self._level, block)))
        while (half := len(words) // 2) >= len(weights) // 2:
            is_low = first_child & 2 * half == 0
            words = [where(is_low, *pair) for pair in zip(words[:half], words[half:], strict=True)]
        prefixes = [x for word in words for x in (word & PREFIX_COUNT - 1, word >> PREFIX_BITS)]
        bounds = [
            weight.convert_to(F32) * compute_rate_upper_bound(prefix)
            for weight, prefix in zip(weights, prefixes, strict=True)
        ]
        emit_if_else(
            is_exact,
            lambda: self._compare_exact_rates(first_child, weights, prefixes, bounds),
            lambda: self._compare_bounds(first_child, prefixes, bounds),
        )

    def _compare_bounds(
        self, first_child: Value, prefixes: Sequence[Value], bounds: Sequence[Value]
    ) -> None:
        for i, (prefix, bound) in enumerate(zip(prefixes, bounds, strict=True)):
            best, child = self._best_bound.get_value(), prefix | first_child + i << PREFIX_BITS
            self._best_child.set_value(where(bound > best, child, self._best_child.get_value()))
            self._second_bound.set_value(
                select_larger(select_smaller(bound, best), self._second_bound.get_value())
            )
            self._best_bound.set_value(select_larger(bound, best))

    def find_probable_winner(self, is_active: Value) -> Value:
        """Return a child with about the best bound, and set `is_ambiguous` if another may win."""
        group, best, child = self._group, self._best_bound.get_value(), self._best_child.get_value()
        second, prefix = self._second_bound.get_value(), child & PREFIX_COUNT - 1
        min_rate = best / compute_rate_upper_bound(prefix) * compute_rate_lower_bound(prefix)
        has_rival = second >= min_rate
        if group.size > 1:
            lane_id = group.thread_rank.convert_to(U32)
            key = best.bitcast_to(U32) & -group.size | lane_id
            best_lane_id = group.reduce_values(key, maximum) % group.size
            min_rate, child = (
                group.target.shuffle_from_lane(x, best_lane_id) for x in (min_rate, child)
            )
            rival_bound = where(lane_id == best_lane_id, second, best)
            has_rival = ~group.target.reduce_all_in_warp(rival_bound < min_rate)
        self._min_winning_rate.set_value(min_rate)
        self.is_ambiguous.set_value(is_active & has_rival)
        return child >> PREFIX_BITS

    def _compare_exact_rates(
        self,
        first_child: Value,
        weights: Sequence[Value],
        prefixes: Sequence[Value],
        bounds: Sequence[Value],
    ) -> None:
        min_rate = self._min_winning_rate.get_value()
        bits = [
            ((bound >= min_rate) & (weight > 0)).convert_to(U32) << i
            for i, (weight, bound) in enumerate(zip(weights, bounds, strict=True))
        ]
        contenders = Variable.from_value(
            where(self.is_ambiguous.get_value(), reduce(operator.or_, bits), 0)
        )
        with emit_loop() as exit_loop_unless:
            mask = contenders.get_value()
            exit_loop_unless(reduce_any(mask != 0))
            contenders.set_value(mask & mask - 1)
            index = count_trailing_zeros(mask | 1 << CHILDREN_PER_BLOCK)
            attempt = first_child + index + (self._level + _SUFFIX_CALL_SITE << ATTEMPT_BITS)
            high, low, *_ = self._words.get_retry_block(0, attempt)
            prefix = convert_prefix(_select_child(prefixes, index)).convert_to(F64)
            scaled_uniform = prefix + convert_to_open_uniform(join_words(high, low))
            exponential = -log1p(scaled_uniform * (-1 / PREFIX_COUNT))
            rate = _select_child(weights, index).convert_to(F64) / exponential
            is_better = (mask != 0) & (rate > self._exact_rate.get_value())
            self._exact_rate.set_value(where(is_better, rate, self._exact_rate.get_value()))
            self._exact_winner.set_value(
                where(is_better, first_child + index, self._exact_winner.get_value())
            )

    def find_exact_winner(self) -> Value:
        """Return the child with the largest rate; of equal ones, the first."""
        rate, winner = self._exact_rate.get_value(), self._exact_winner.get_value()
        if self._group.size == 1:
            return winner
        is_best = rate == self._group.reduce_values(rate, maximum)
        return self._group.reduce_values(where(is_best, winner, -1), minimum)


def sample_path(
    group: ThreadGroup,
    words: PositionWordSource,
    level_count: Value,
    get_child_count: Callable[[Value], Value],
    load_weights: WeightLoader,
    is_active: Value,
) -> Value:
    """Return the U32 index of an entry for each lane of `words`, or 0 unless `is_active`.

    The children of level 0 are the entries. Child `i` of node `n` is node or entry
    `n * get_child_count(level) + i`. `group` is at most a warp, and has one lane if it has several
    threads.
    """
    lane_count, zero = words.position.lane_count, constant(0, U32)
    node, winner = (Variable.from_value(zero, lane_count) for _ in range(2))
    # The levels and the two passes are loops, so that the engine and the loads are emitted once.
    with emit_range_loop(zero, level_count) as depth:
        level = level_count - 1 - depth
        child_count, race = get_child_count(level), _Race(group, words, level, lane_count)
        is_exact = Variable.from_value(constant(False, BOOL))
        with emit_loop() as exit_loop_unless:
            with group.iterate_vectors(child_count, count_thread_children(group)) as first_child:
                weights = load_weights(level, node.get_value(), first_child)
                race.visit_children(first_child, weights, is_exact.get_value())
            exit_loop_unless(~is_exact.get_value())
            winner.set_value(race.find_probable_winner(is_active))
            exit_loop_unless(reduce_any(race.is_ambiguous.get_value()))
            is_exact.set_value(True)
        with emit_if(is_exact.get_value(), likely=False):
            winner.set_value(
                where(race.is_ambiguous.get_value(), race.find_exact_winner(), winner.get_value())
            )
        node.set_value(where(is_active, node.get_value() * child_count + winner.get_value(), 0))
    return node.get_value()
