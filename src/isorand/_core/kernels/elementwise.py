"""The elementwise kernel: one independent sample for each output element.

Each tile is first filled by the fast path, which never loops or waits for a lane. The exact path
then recomputes the few fallback elements, and computes the partial steps at the ends.

An output may be one of the parameters, because each element is loaded before it is stored, and only
a fallback is computed again after that. The fast path stores a fallback's parameter back unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from isorand._core.dsl import (
    BOOL,
    U32,
    Value,
    Variable,
    apply_mask,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    get_current_trace,
    minimum,
    where,
)
from isorand._core.dsl.control import Speculation, reduce_any, speculate_branches
from isorand._core.dsl.memory import Buffer, scatter_lanes
from isorand._core.engines.block_engine import (
    MAX_RUN_WORD_COUNT,
    WordRun,
    get_default_step_block_count,
)
from isorand._core.engines.counter_layout import GroupWordSource, WordSource
from isorand._core.engines.sampling_context import (
    CauseTrackingContext,
    ExactContext,
    FastPathContext,
)
from isorand._core.kernels.argument_block import ArgumentReader, ElementwiseKernelSpec, Header
from isorand._core.kernels.array_access import ArrayArgument
from isorand._core.kernels.error_reporting import report_error
from isorand._core.kernels.guide_table import GuideTable
from isorand._core.kernels.indexers import WorkItemIndexer, select_indexer
from isorand._core.kernels.parameters import ParameterArguments, sample_distribution
from isorand._core.kernels.step_batch import StepBatch, get_run_word_source
from isorand._core.kernels.target import FallbackQueue, KernelTarget, TilingConfig
from isorand._core.math.casts import get_invalid_sentinel


class ElementwiseKernel:
    """Reads the argument block of an `ElementwiseKernelSpec` and emits its kernel."""

    _supports_batches = True

    def __init__(
        self,
        spec: ElementwiseKernelSpec,
        target: KernelTarget,
        header: Header,
        reader: ArgumentReader,
        worker_id: Value,
    ) -> None:
        self._distribution, self._dtype = spec.distribution, spec.out.dtype
        self._target, self._tiling = target, target.get_tiling_config(spec)
        self._compute_type = spec.compute_type
        self._guide_table: GuideTable | None = None
        # Replaces a step's word source, while the loops of a `WordRun` are being emitted.
        self._get_word_source: Callable[[GroupWordSource], WordSource] | None = None
        self._has_register_pressure = (
            target.thread_count > 1
            and self._distribution.has_high_register_pressure
            and self._compute_type.size == 8
        )
        self._spec, self._header = spec, header
        self._out = ArrayArgument(reader, spec.out, target)
        self._parameters = ParameterArguments(reader, spec, target)
        self._start = worker_id * self._header.items_per_worker
        self._indexer = select_indexer(spec)(spec, target, header, self._out, self._start, reader)

    @cached_property
    def _word_buffer(self) -> Buffer:
        """The batches of all regimes share it, to keep the stack frame small."""
        return Buffer.allocate_on_stack(U32, MAX_RUN_WORD_COUNT * self._tiling.batch_size)

    def emit_kernel(self) -> None:
        tiling, target = self._tiling, self._target
        item_count = minimum(
            self._header.work_item_count - self._start, self._header.items_per_worker
        ).convert_to(U32)
        # Scalar parameters determine a discrete sampler's algorithm for the whole launch, so each
        # algorithm has its own loop.
        regimes = {"": constant(True, BOOL)}
        if self._spec.uses_guide_table and self._distribution.describe_discrete:
            discrete = self._distribution.describe_discrete(*self._parameters.sources)
            self._guide_table = guide_table = GuideTable(target, discrete, item_count)
            is_large = discrete.has_large_variance()
            regimes = {
                "guided": guide_table.is_built,
                "moderate": ~guide_table.is_built & ~is_large,
                "large": is_large,
            }
        with emit_range_loop(constant(0, U32), item_count, tiling.tile_size) as tile_start:
            fallback_queue = target.create_fallback_queue(tiling, tile_start)
            tile_stop = minimum(tile_start + tiling.tile_size, item_count)
            with self._indexer.enter_tile(tile_start, tile_stop) as (fast_stop, exact_start):
                for regime, applies in regimes.items():
                    with emit_if(applies):
                        self._emit_fast_path(
                            tile_start + target.get_first_item(tiling),
                            fast_stop,
                            regime,
                            fallback_queue,
                        )
            with fallback_queue.drain_items(exact_start, tile_stop) as items:
                self._emit_exact_path(items)

    def _get_indexer(self, item: Value) -> WorkItemIndexer:
        """Return the indexer. Under register pressure, it recomputes Philox's round keys."""
        return (
            self._indexer.prevent_key_hoisting(item)
            if self._has_register_pressure
            else self._indexer
        )

    def _emit_fast_path(
        self, start: Value, stop: Value, regime: str, fallback_queue: FallbackQueue
    ) -> None:
        """Emit the fast path for the items from `start` to `stop`.

        The main loop speculates that no rare branch is taken, which needs fewer registers and
        branches. After a failed speculation, a second loop runs the remaining steps with all
        branches.
        """
        tiling = self._target.get_tiling_config(self._spec, regime)
        item = Variable.from_value(start)
        get_current_trace().lane_count, stride = tiling.lane_count, tiling.stride
        tile_stop, has_short_last_step = stop, tiling.granule_size < tiling.lane_count
        if has_short_last_step:
            stop = stop - (stop - start) % stride
        if tiling.unroll_count > 1:
            with emit_loop() as exit_loop_unless:
                items = [item.get_value() + i * stride for i in range(tiling.unroll_count)]
                exit_loop_unless(items[-1] < stop)
                for commit_step in [
                    self._compute_step(step_item, regime, fallback_queue) for step_item in items
                ]:
                    commit_step()
                item.set_value(items[-1] + stride)
        word_run = self._prepare_word_run(tiling, start, stop)
        with emit_loop() as exit_loop_unless:
            exit_loop_unless(item.get_value() < stop)

            def speculate_step(step_item: Variable) -> tuple[Callable[[], None], Speculation]:
                with speculate_branches(self._has_register_pressure) as speculation:
                    commit_step = self._compute_step(step_item.get_value(), regime, fallback_queue)
                return commit_step, speculation

            def compute_or_exit() -> tuple[Callable[[], None], Speculation]:
                commit_step, speculation = speculate_step(item)
                if speculation.is_used:
                    has_succeeded = ~speculation.has_failed.get_value()
                    exit_loop_unless(self._target.reduce_all_in_warp(has_succeeded))
                return commit_step, speculation

            with self._enter_batch(tiling, word_run, item, stop, speculate_step, compute_or_exit):
                commit_step, speculation = compute_or_exit()
                commit_step()
                item.set_value(item.get_value() + stride)
        if speculation.is_used:
            with emit_range_loop(item.get_value(), stop, stride) as remaining_item:
                self._compute_step(remaining_item, regime, fallback_queue)()
        if has_short_last_step:
            get_current_trace().lane_count = tiling.granule_size
            with emit_range_loop(stop, tile_stop, tiling.granule_size) as last_item:
                self._compute_step(last_item, regime, fallback_queue)()

    def _prepare_word_run(self, tiling: TilingConfig, start: Value, stop: Value) -> WordRun | None:
        if not (tiling.batch_size and self._supports_batches):
            return None
        group_size = self._distribution.positions_per_block
        source, _ = self._indexer.locate_step(start, group_size)
        step_block_count = (
            tiling.lane_count // group_size if tiling.fuses_aes else get_default_step_block_count()
        )
        return source.prepare_run((stop - start) // group_size, step_block_count)

    @contextmanager
    def _enter_batch(
        self,
        tiling: TilingConfig,
        word_run: WordRun | None,
        item: Variable,
        stop: Value,
        compute_step: Callable[[Variable], object],
        compute_first_step: Callable[[], object],
    ) -> Iterator[None]:
        """Emit the `with` block for each step of the batch at `item`, or once if there is none."""
        if word_run is None:
            yield
            return
        group_size = self._distribution.positions_per_block
        if tiling.fuses_aes:
            source, step = self._indexer.locate_step(item.get_value(), group_size)
            self._out.prefetch_elements(step.first, tiling.lane_count)
            self._get_word_source = partial(get_run_word_source, word_run, source)
            yield
            self._get_word_source = None
            return
        batch = StepBatch(tiling, group_size, item.get_value(), stop, self._word_buffer)
        self._get_word_source = batch.get_word_source
        with batch.record_inputs():
            compute_first_step()
        arrays = [x for x in self._parameters.sources if isinstance(x, ArrayArgument)]
        batch.store_words(
            word_run, self._indexer, [self._out, *arrays], self._distribution.uses_one_word
        )
        batch.store_precomputed_values(lambda x: compute_step(Variable.from_value(x)))
        with batch.iterate_steps():
            yield
        self._get_word_source = None

    def _create_context(self, words: WordSource) -> FastPathContext:
        if cause_count := self._tiling.max_cause_count:
            return CauseTrackingContext(words, self._dtype, self._compute_type, cause_count)
        return FastPathContext(words, self._dtype, self._compute_type)

    def _compute_step(
        self, item: Value, regime: str, fallback_queue: FallbackQueue
    ) -> Callable[[], None]:
        """Compute one step, and return a function that stores it and enqueues its fallbacks."""
        # The artificial dependency stops LLVM from keeping an induction variable for each address.
        if self._parameters.array_names or self._has_register_pressure:
            item = self._target.prevent_hoisting(item, item)
        words, step = self._get_indexer(item).locate_step(item, get_current_trace().lane_count)
        word_source = self._get_word_source(words) if self._get_word_source else words
        context = self._create_context(word_source)
        context.regime = regime
        if self._guide_table and regime == "guided":
            context.look_up_guide = self._guide_table.lookup_cell
        elements: dict[object, Value] = {}  # by source, in the array's storage type
        values, is_valid = self._parameters.load_values(
            lambda array: elements.setdefault(array, array.load_step(step))
        )
        # One flag for the step is cheaper to keep than a mask of its lanes.
        has_invalid_lane = reduce_any(~is_valid)
        with apply_mask(~has_invalid_lane):
            result = sample_distribution(self._distribution, context, values)
        context.defer_lanes(has_invalid_lane)
        if self._spec.in_place_index is not None:
            original = elements[self._parameters.sources[self._spec.in_place_index]]
            is_fallback = self._target.unpack_mask(
                context.fallback_mask.get_value(), original.lane_count
            )
            result = where(is_fallback, original.bitcast_to(result.type), result)

        def commit_step() -> None:
            self._indexer.store_step(step, result)
            for cause, mask in enumerate(context.list_fallback_masks()):
                fallback_queue.add_items(item, mask, step.valid[0] if step.valid else None, cause)

        return commit_step

    def _emit_exact_path(self, items: Value) -> None:
        """Compute and store `items` by the exact path, and report invalid parameters."""
        get_current_trace().lane_count, get_current_trace().is_outlining = items.lane_count, True
        words, index = self._get_indexer(items).locate_element(items)
        values, is_valid = self._parameters.load_values(lambda array: array.gather_elements(index))
        with apply_mask(is_valid):
            context = ExactContext(words, self._dtype, self._compute_type)
            context.look_up_guide = self._guide_table.search_cdf if self._guide_table else None
            result = sample_distribution(self._distribution, context, values)
        scatter_lanes(
            self._out.get_address(index), where(is_valid, result, get_invalid_sentinel(self._dtype))
        )
        if self._parameters.array_names:
            report_error(self._target, self._header, ~is_valid, index)
