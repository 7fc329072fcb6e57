"""`define_sampler`, and the method that draws from its result."""

from collections.abc import Callable
from functools import partial
from typing import Any, overload

from isorand._core.dispatch.samplers import Sampler, dispatch_sampler
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.draw_layout import MAX_STEP_COUNT
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.validation import format_value, validate_integer
from isorand._docstrings import DRAW_DOCS, SAMPLER_DOCS, add_method_docs
from isorand._elementwise_methods import ElementwiseMethods
from isorand.typing import Array, CudaStreamLike, DTypeLike, Index, Item, Parameter, Samples, Size

_DEFAULT_MAX_ITERATIONS = 2**20


@overload
def define_sampler(function: Callable[..., Any], /, *, max_iterations: int = ...) -> Sampler: ...
@overload
def define_sampler(*, max_iterations: int = ...) -> Callable[[Callable[..., Any]], Sampler]: ...
@hide_from_dynamo
def define_sampler(
    function: Callable[..., Any] | None = None, /, *, max_iterations: int = _DEFAULT_MAX_ITERATIONS
) -> Any:
    """Turn a Python function that computes one sample into a compiled sampler.

    The function is traced and compiled at its first draw, and again if anything that it reads has
    changed. Its first parameter has the elementwise methods of `Generator`, each of which draws
    one number. Those numbers support operators, ufuncs, ``np.where`` and ``astype``.

    Parameters
    ----------
    function : callable, optional
        ``function(rng, *parameters)``, which returns a number or a tuple of numbers.
    max_iterations : int, default 2**20
        The limit on the iterations of one `run_while_loop` or `sample_until_accepted` in one
        sample, including those of the loops nested in it. At most ``2**26``.

    Returns
    -------
    Sampler or callable
        The sampler; without `function`, a decorator that creates it.

    Raises
    ------
    TypeError
        If `function` is not callable, or has no positional parameter for the generator.
    ValueError
        If `max_iterations` is out of range.

    See Also
    --------
    Generator.draw_samples, Generator.compute_moments, Generator.compute_histogram

    Examples
    --------
    >>> @isorand.define_sampler
    ... def sample_half_normal(rng, scale):
    ...     return abs(rng.normal(0, scale))
    >>> isorand.default_rng(42).draw_samples(sample_half_normal, 2.0, size=3)
    array([1.08500281, 1.85872508, 0.40425222])
    """
    max_iterations = validate_integer(max_iterations, "max_iterations", 1, MAX_STEP_COUNT)
    if function is None:
        return partial(define_sampler, max_iterations=max_iterations)
    if not callable(function):
        raise TypeError(f"define_sampler needs a function; got {format_value(function)}")
    return Sampler(function, max_iterations, ElementwiseMethods)


@add_method_docs(SAMPLER_DOCS, DRAW_DOCS)
class SamplerMethods:
    """The method of `Generator` that draws from a user-defined sampler."""

    _state: GeneratorState

    def draw_samples(
        self,
        sampler: Sampler,
        /,
        *arguments: Parameter | None,
        size: Size = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
        **keywords: Parameter | None,
    ) -> Item | Samples:
        """Draw from a user-defined sampler, in one kernel.

        Each sample takes one position of the stream, however many draws the sampler makes. If it
        returns a tuple, the result has one more axis, which `size` and `shard` exclude.

        Examples
        --------
        >>> @isorand.define_sampler
        ... def sample_half_normal(rng, scale):
        ...     return abs(rng.normal(0, scale))
        >>> isorand.default_rng(42).draw_samples(sample_half_normal, [1.0, 100.0], size=(2, 2))
        array([[ 0.54250141, 92.93625405],
               [ 0.20212611, 78.32943232]])
        """
        common = self._state, size, dtype, out, shard, cuda_stream, check
        return dispatch_sampler(sampler, common, arguments, keywords)
