"""The context that supplies a sampler with random words, slow-path branches and rejection loops.

Each sampler is traced twice. `FastPathContext` emits only the first attempt, and records the lanes
that need more in `fallback_mask`. The kernel collects those lanes and recomputes them with
`ExactContext`. The exact path defines the sample values; the fast path must agree with it in every
lane that it does not defer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from isorand._core.dsl import (
    BOOL,
    U32,
    Type,
    Value,
    Variable,
    constant,
    emit_loop,
    get_current_trace,
    update_masked_lanes,
)
from isorand._core.dsl.control import (
    Result,
    apply_mask,
    flatten_result,
    mask_active_lanes,
    reduce_any,
    save_insertion_point,
    unflatten_result,
)
from isorand._core.dsl.values import get_constant_number
from isorand._core.dsl.vectors import join_words
from isorand._core.dtypes import DType
from isorand._core.engines.counter_layout import WordSource


class SamplingContext(ABC):
    """The source of randomness for one sample per lane.

    `dtype` is the output's data type, and `float_type` is the type that the sampler computes in.
    """

    has_costly_fallbacks = False
    """Whether a whole warp waits while the exact path computes each deferred sample."""
    has_cheap_fallbacks = False
    """Whether this is a CPU's fast path, whose fallbacks are recomputed in full vectors."""

    def __init__(self, words: WordSource, dtype: DType, float_type: Type) -> None:
        self.dtype, self.float_type = dtype, float_type
        self.regime = ""
        """A discrete distribution's algorithm, if the kernel has fixed it for all lanes."""
        self.look_up_guide: Callable[[Value], tuple[Value, Value]] | None = None
        """Maps a word to (sample, is_ambiguous), if the kernel has built a guide table."""
        self.words = words
        self._primary_word_count = 0
        self.sample_u32: Callable[[], Value] = self._read_primary_word
        """Returns the next 32 random bits."""

    def _read_primary_word(self) -> Value:
        self._primary_word_count += 1
        return self.words.get_primary_word(self._primary_word_count - 1)

    def sample_u64(self) -> Value:
        """Return the next 64 random bits: two words, the high word first."""
        high, low = self.sample_u32(), self.sample_u32()
        return join_words(high, low)

    def sample_u16(self) -> Value:
        """Return 16 random bits. Call it at most once, in a sampler whose group size is 8."""
        return self.words.get_half_word()

    def approximate_reciprocal(self, x: Value) -> Value:
        """Return `1 / x`, for use in an estimate.

        The fast path's result may be off by 1 ulp, so the sampler must defer the lanes in which
        that error could change the sample.
        """
        return 1 / x

    def accept_with_squeeze(self, is_accepted: Value, exact_test: Callable[[], Value]) -> Value:
        """Return the acceptance test `exact_test()`, skipping it where `is_accepted` is set.

        `is_accepted` is the squeeze: a cheaper condition that implies acceptance.
        """
        return self.branch_to_slow_path(~is_accepted, exact_test, constant(True, BOOL))

    @abstractmethod
    def branch_to_slow_path(
        self, mask: Value, compute_slow: Callable[[], Result], fast_result: Result
    ) -> Result:
        """Return `compute_slow()` in the lanes of `mask`, and `fast_result` in the other lanes.

        `mask` should rarely be set. `compute_slow` takes its words from retry blocks.
        """

    @abstractmethod
    def branch_to_fallback(
        self, mask: Value, compute_slow: Callable[[], Result], fast_result: Result
    ) -> Result:
        """Like `branch_to_slow_path`, but `compute_slow` consumes words as its caller does.

        Use it for an optimisation that only some kernels have, and that must not change the values.
        """

    @abstractmethod
    def retry_until_accepted(
        self, attempt: Callable[..., tuple[Result, Value]], *initial_state: Value
    ) -> Result:
        """Repeat `attempt`, which returns (result, is_accepted), until every lane has accepted.

        If `initial_state` is given, `attempt` receives it on the first iteration, and its own
        previous result on later iterations.
        """


class FastPathContext(SamplingContext):
    """Emits the first attempt only, and defers the lanes that need a slow path or a retry."""

    def __init__(self, words: WordSource, dtype: DType, float_type: Type) -> None:
        super().__init__(words, dtype, float_type)
        self.fallback_mask = Variable.from_value(self._pack_mask(constant(False, BOOL)))
        """The deferred lanes, in the form that `TargetIntrinsics.pack_mask` returns."""

    def _pack_mask(self, mask: Value) -> Value:
        return get_current_trace().target.pack_mask(
            mask.broadcast_lanes(get_current_trace().lane_count)
        )

    def approximate_reciprocal(self, x: Value) -> Value:
        return get_current_trace().target.approximate_reciprocal(x)

    def defer_lanes(self, mask: Value) -> None:
        """Mark the active lanes of `mask` for recomputation by the exact path."""
        self.fallback_mask.set_value(
            self.fallback_mask.get_value() | self._pack_mask(mask_active_lanes(mask))
        )

    def branch_to_slow_path(
        self, mask: Value, compute_slow: Callable[[], Result], fast_result: Result
    ) -> Result:
        self.defer_lanes(mask)
        return fast_result

    def branch_to_fallback(
        self, mask: Value, compute_slow: Callable[[], Result], fast_result: Result
    ) -> Result:
        return self.branch_to_slow_path(mask, compute_slow, fast_result)

    def retry_until_accepted(
        self, attempt: Callable[..., tuple[Result, Value]], *initial_state: Value
    ) -> Result:
        result, is_accepted = attempt(*initial_state)
        if not get_constant_number(is_accepted):
            self.defer_lanes(~is_accepted)
        return result

    def list_fallback_masks(self) -> list[Value]:
        """Return disjoint parts of `fallback_mask`: one for each cause, if they are tracked."""
        return [self.fallback_mask.get_value()]


class CauseTrackingContext(FastPathContext):
    """A fast path that records which call of `defer_lanes` first deferred each lane.

    Calls beyond `max_cause_count` share the last mask. The kernel must recompute its fallbacks in
    full vectors, on a CPU.
    """

    has_cheap_fallbacks = True

    def __init__(
        self, words: WordSource, dtype: DType, float_type: Type, max_cause_count: int
    ) -> None:
        super().__init__(words, dtype, float_type)
        self._max_cause_count = max_cause_count
        self._cause_masks: list[Variable] = []
        self._initialization_block = save_insertion_point()

    def defer_lanes(self, mask: Value) -> None:
        earlier_lanes = self.fallback_mask.get_value()
        super().defer_lanes(mask)
        if len(self._cause_masks) < self._max_cause_count:
            self._cause_masks.append(Variable(earlier_lanes.type))
            with get_current_trace().use_insertion_point(self._initialization_block):
                self._cause_masks[-1].set_value(0)
        cause_mask, new_lanes = (
            self._cause_masks[-1],
            self.fallback_mask.get_value() ^ earlier_lanes,
        )
        cause_mask.set_value(cause_mask.get_value() | new_lanes)

    def list_fallback_masks(self) -> list[Value]:
        return [mask.get_value() for mask in self._cause_masks]


class ExactContext(SamplingContext):
    """Emits the full algorithm, including its slow paths and rejection loops."""

    def __init__(self, words: WordSource, dtype: DType, float_type: Type) -> None:
        super().__init__(words, dtype, float_type)
        self._call_site_count = 0
        self._initialization_block = save_insertion_point()

    def branch_to_slow_path(
        self, mask: Value, compute_slow: Callable[[], Result], fast_result: Result
    ) -> Result:
        def compute_with_retry_words() -> Result:
            entry_block = save_insertion_point()
            with self._use_placeholder_words() as words:
                result = compute_slow()
            with get_current_trace().use_insertion_point(entry_block):
                self._assign_retry_words(words)
            return result

        return update_masked_lanes(mask, compute_with_retry_words, fast_result)

    def branch_to_fallback(
        self, mask: Value, compute_slow: Callable[[], Result], fast_result: Result
    ) -> Result:
        return update_masked_lanes(mask, compute_slow, fast_result)

    def retry_until_accepted(
        self, attempt: Callable[..., tuple[Result, Value]], *initial_state: Value
    ) -> Result:
        lane_count = get_current_trace().lane_count
        state = [Variable.from_value(value, lane_count) for value in initial_state]
        pending = Variable.from_value(mask_active_lanes(constant(True, BOOL)), lane_count)
        entry_block = save_insertion_point()
        with emit_loop() as exit_loop_unless:
            with apply_mask(pending.get_value()), self._use_placeholder_words() as words:
                result, is_accepted = attempt(*(variable.get_value() for variable in state))
                result_variables = state or [
                    Variable(value.type, lane_count) for value in flatten_result(result)
                ]
                for variable, value in zip(result_variables, flatten_result(result), strict=True):
                    variable.set_active_lanes(value)
            pending.set_value(pending.get_value() & ~is_accepted)
            exit_loop_unless(reduce_any(pending.get_value()))
            with apply_mask(pending.get_value()):
                self._assign_retry_words(words)
        with get_current_trace().use_insertion_point(entry_block):
            for word in words:
                word.set_value(self.sample_u32())
        return unflatten_result(result, [variable.get_value() for variable in result_variables])

    @contextmanager
    def _use_placeholder_words(self) -> Iterator[list[Variable]]:
        """Make `sample_u32` read placeholder variables within the `with` block, and yield them.

        The caller assigns the variables afterwards, when the number of words consumed is known.
        """
        words: list[Variable] = []

        def create_placeholder() -> Value:
            words.append(Variable(U32, get_current_trace().lane_count))
            return words[-1].get_value()

        outer_sample_u32, self.sample_u32 = self.sample_u32, create_placeholder
        yield words
        self.sample_u32 = outer_sample_u32

    def _assign_retry_words(self, words: list[Variable]) -> None:
        """Assign `words` from retry blocks, using a new call site for every four words."""
        for start in range(0, len(words), 4):
            with get_current_trace().use_insertion_point(self._initialization_block):
                attempt_index = Variable.from_value(
                    constant(0, U32), get_current_trace().lane_count
                )
            block = self.words.get_retry_block(self._call_site_count, attempt_index.get_value())
            attempt_index.set_active_lanes(attempt_index.get_value() + 1)
            self._call_site_count += 1
            for word, value in zip(words[start : start + 4], block, strict=False):
                word.set_value(value)
