"""The methods of `Generator` that reduce a sampler's draw without storing it."""

from functools import partial

from isorand._core.dispatch.bins import resolve_bins
from isorand._core.dispatch.reductions import ReductionCall, run_moments, run_reduction
from isorand._core.dispatch.samplers import Sampler, require_sampler
from isorand._core.runtime.generator_state import GeneratorState
from isorand._docstrings import REDUCTION_DOCS, SAMPLER_DOCS, add_shared_docs
from isorand._reduction_results import (
    Histogram,
    Moments,
    create_histogram,
    create_moments,
    report_nonfinite_samples,
)
from isorand.typing import DTypeLike, Parameter


class ReductionMethods:
    """Methods of `Generator` whose memory does not grow with the number of samples."""

    _state: GeneratorState

    @add_shared_docs(REDUCTION_DOCS, SAMPLER_DOCS)
    def compute_moments(
        self,
        sampler: Sampler,
        /,
        *arguments: Parameter | None,
        sample_count: int | float,
        dtype: DTypeLike = None,
        check: bool = True,
        **keywords: Parameter | None,
    ) -> Moments:
        """Compute the mean, variance and standard error of a sampler, without storing its samples.

        The samples are those of ``draw_samples(sampler, ..., size=(sample_count, *shape))``, where
        ``shape`` is that of the broadcast arguments, and the offset advances likewise. The results
        have the same bits on every device.

        Returns
        -------
        Moments
            Statistics in float64, each with the shape of the broadcast arguments.

        Examples
        --------
        >>> @isorand.define_sampler
        ... def sample_half_normal(rng, scale):
        ...     return abs(rng.normal(0, scale))
        >>> rng = isorand.default_rng(42)
        >>> moments = rng.compute_moments(sample_half_normal, [1.0, 2.0], sample_count=1e6)
        >>> moments.mean.round(4), moments.standard_error.round(4)
        (array([0.7978, 1.5939]), array([0.0006, 0.0012]))
        """
        require_sampler(sampler)
        values = sampler.bind_arguments(arguments, keywords)
        return run_moments(self._state, sampler, values, sample_count, dtype, check, create_moments)

    @add_shared_docs(REDUCTION_DOCS, SAMPLER_DOCS)
    def compute_histogram(
        self,
        sampler: Sampler,
        /,
        *arguments: Parameter | None,
        sample_count: int | float,
        bins: int | Parameter = 10,
        range: tuple[float, float] | None = None,
        dtype: DTypeLike = None,
        check: bool = True,
        **keywords: Parameter | None,
    ) -> Histogram:
        """Compute the histogram of a sampler, without storing its samples.

        It equals ``np.histogram`` of the samples that `compute_moments` reduces.

        Returns
        -------
        Histogram
            It unpacks as ``counts, edges``, with one row of counts for each parameter value.

        Warns
        -----
        RuntimeWarning
            If some samples are not finite and are in no bin.

        Examples
        --------
        >>> @isorand.define_sampler
        ... def sample_half_normal(rng, scale):
        ...     return abs(rng.normal(0, scale))
        >>> counts, edges = isorand.default_rng(42).compute_histogram(
        ...     sample_half_normal, 1.0, sample_count=1e4, bins=3, range=(0, 3)
        ... )
        >>> counts
        array([6837, 2680,  449])
        """
        require_sampler(sampler)
        state, values = self._state, sampler.bind_arguments(arguments, keywords)
        call, _ = ReductionCall.from_values(state, sampler, values, sample_count, dtype, check)
        resolved_bins = resolve_bins(bins, range, call.sampler.program.dtype)
        create_result = partial(create_histogram, resolved_bins.edges)
        return report_nonfinite_samples(
            *run_reduction(call._replace(bins=resolved_bins), state, create_result)
        )
