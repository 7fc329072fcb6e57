"""Engines with a small state and a jump-ahead function, which run as many subsequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from isorand._core.dsl import (
    U32,
    U64,
    Type,
    Value,
    Variable,
    emit_if,
    emit_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.vectors import join_words
from isorand._core.engines.philox_simd import compute_blocks

EngineState = Sequence[Value]  # the state's words, as U32


@dataclass(frozen=True, eq=False, repr=False)
class JumpableEngine:
    """The definition of an engine. Its subsequences are equally spaced along one sequence."""

    name: str
    # Maps a seed to the initial state of subsequence 0.
    initialize_state: Callable[[int], Sequence[int]]
    # Maps (state, seed) to the next state and the output words.
    advance_state: Callable[[EngineState, Value], tuple[EngineState, list[Value]]]
    # Maps (state, k, digit) to the state after digit * 2^k steps. `digit` must not be 0.
    jump_state: Callable[[EngineState, Value, Value], EngineState]
    # Subsequences are 2^log2_spacing steps apart.
    log2_spacing: int
    # The number of output rows that a GPU thread generates per jump.
    rows_per_segment: int
    words_per_step: int = 1
    # The number of steps after which each state word is back in its original register.
    rotation_period: int = 1
    # The bit width of the `digit` argument of `jump_state`.
    digit_bits: int = 1

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def state_word_count(self) -> int:
        return len(self.initialize_state(0))

    def skip_ahead(
        self, state: EngineState, step_count: Value, log2_scale: Value | int = 0
    ) -> EngineState:
        """Return `state` advanced by `step_count * 2^log2_scale` steps; `step_count` is a U64."""
        state_variables, remaining_steps = (
            [Variable.from_value(x, step_count.lane_count) for x in state],
            Variable.from_value(step_count),
        )
        k = Variable(U32)
        k.set_value(log2_scale)
        with emit_loop() as exit_loop_unless:
            exit_loop_unless(reduce_any(remaining_steps.get_value() != 0))
            digit = remaining_steps.get_value().convert_to(U32) & (1 << self.digit_bits) - 1
            with emit_if(reduce_any(digit != 0)):
                jumped_state = self.jump_state(
                    [x.get_value() for x in state_variables], k.get_value(), digit
                )
                for variable, value in zip(state_variables, jumped_state, strict=True):
                    variable.set_value(where(digit != 0, value, variable.get_value()))
            remaining_steps.set_value(remaining_steps.get_value() >> self.digit_bits)
            k.set_value(k.get_value() + self.digit_bits)
        return [x.get_value() for x in state_variables]


def declare_constant_buffer(name: str, rows: Sequence[Sequence[int]], type: Type = U32) -> Buffer:
    """Return the constant global `name`, which holds `rows` as unsigned integers of `type`."""
    content = np.array(rows, f"u{type.size}").tobytes()
    return Buffer.declare_global(name, type, content, get_current_trace().target.address_space)


def _advance_philox(counter: EngineState, seed: Value) -> tuple[EngineState, list[Value]]:
    c0, c1, c2 = counter
    words = compute_blocks(
        [*(x.convert_to(U64) for x in counter), seed.make_constant(0), seed, seed >> 32]
    )
    return (c0 + 1, c1 + (c0 + 1 == 0).convert_to(U32), c2), words


def _jump_philox(counter: EngineState, k: Value, _: Value) -> EngineState:
    """Add 2^k to the 96-bit counter (c0, c1, c2)."""
    c0, c1, c2 = counter
    index = join_words(c1, c0) + where(k < 64, 1 << k.convert_to(U64), 0)
    return index.convert_to(U32), (index >> 32).convert_to(U32), c2 + where(k < 64, 0, 1 << k)


PHILOX = JumpableEngine(
    "philox",
    lambda _: (0, 0, 0),
    _advance_philox,
    _jump_philox,
    log2_spacing=64,
    rows_per_segment=32,
    words_per_step=4,
)
