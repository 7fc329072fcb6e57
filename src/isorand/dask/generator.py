"""The lazy generator, whose methods reserve offsets and build Dask graphs."""

import copy
from typing import TYPE_CHECKING, Any, NoReturn, cast

import dask.array
import numpy as np
from dask.delayed import Delayed

import isorand
from isorand._core import arrays
from isorand._core.dispatch.samplers import Sampler
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._docstrings import (
    DRAW_DOCS,
    LAZY_DRAW_DOCS,
    REDUCTION_DOCS,
    SAMPLER_DOCS,
    SETTINGS_DOCS,
    add_shared_docs,
)
from isorand.dask._graphs import create_lazy_array
from isorand.dask._operands import trace_lazy_call
from isorand.dask._reductions import create_lazy_reduction
from isorand.dask._sampling_methods import SamplingMethods
from isorand.typing import Chunks, DTypeLike, Namespace, Parameter, Seed, Size

_SETTINGS_DOCS = """
    Parameters
    ----------
    xp : module or str, default numpy
        The library of the chunks: ``numpy`` or ``cupy``.
    """
_REDUCTION_DOCS = """
    Parameters
    ----------
    chunks : int or "auto", default "auto"
        The approximate part of `sample_count` for each task. It changes no result.
    """


@hide_from_dynamo
@add_shared_docs(_SETTINGS_DOCS, SETTINGS_DOCS)
class Generator(SamplingMethods):
    """A generator of lazy Dask arrays, which equal the draws of `isorand.Generator`.

    It has each method of that class that takes ``shard``, with ``chunks`` in its place. A call
    advances the offset immediately, and no chunking, scheduling or task retry changes a value.
    Array parameters may be Dask arrays, and are validated when their chunks are computed.

    Raises
    ------
    TypeError
        If `xp` is another library, or `seed` is an isorand generator.

    Examples
    --------
    >>> import isorand.dask
    >>> isorand.dask.Generator(42).normal(size=(1000, 1000), chunks=500).numblocks
    (2, 2)
    """

    def __init__(
        self,
        seed: Seed = None,
        *,
        xp: Namespace = np,
        dtype: DTypeLike = "float64",
        engine: str = DEFAULT_ENGINE,
    ) -> None:
        self._xp = arrays.get_namespace_name(xp)
        if self._xp not in ("numpy", "cupy"):
            raise TypeError(f"xp must be numpy or cupy, whose arrays Dask can hold; got {self._xp}")
        if isinstance(seed, Generator | isorand.Generator):
            raise TypeError("seed must not be a generator; assign its `state` to a new one instead")
        # Holds the key and offset, and draws nothing. Pickles store both attributes by name.
        self._counter = isorand.Generator(seed, dtype=dtype, engine=engine)

    def _wrap_generator(self, eager_generator: isorand.Generator) -> "Generator":
        generator = object.__new__(type(self))
        generator._xp, generator._counter = self._xp, eager_generator
        return generator

    def __copy__(self) -> "Generator":
        return self._wrap_generator(copy.copy(self._counter))

    def __repr__(self) -> str:
        engine = "" if self.engine == DEFAULT_ENGINE else f", engine={self.engine}"
        return f"isorand.dask.Generator(xp={self._xp}{engine}, offset={self.offset})"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The default float dtype of new arrays, equal to their `dtype` attribute."""
        return cast(np.dtype[Any], self._counter.dtype)

    @property
    def engine(self) -> str:
        """The source of the random words: "philox" or "ars"."""
        return self._counter.engine

    @property
    def offset(self) -> int:
        """The number of positions that earlier calls have reserved."""
        return self._counter.offset

    @offset.setter
    def offset(self, offset: int) -> None:
        self._counter.offset = offset

    @property
    def state(self) -> dict[str, Any]:
        """The state, in the same format as that of `isorand.Generator`."""
        return self._counter.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._counter.state = state

    @add_shared_docs(SETTINGS_DOCS)
    def seed(self, seed: Seed = None) -> None:
        """Reset the stream, the offset and the number of children to those of a new generator.

        Examples
        --------
        >>> import isorand.dask
        >>> rng = isorand.dask.default_rng(1)
        >>> rng.seed(42)
        >>> rng.state == isorand.default_rng(42).state
        True
        """
        self._counter.seed(seed)

    def spawn(self, n_children: int) -> list["Generator"]:
        """Create independent child generators, with the streams of `isorand.Generator.spawn`.

        Parameters
        ----------
        n_children : int
            The number of children.

        Returns
        -------
        list of Generator
            The lazy children.

        Examples
        --------
        >>> import isorand.dask
        >>> first, second = isorand.dask.default_rng(42).spawn(2)
        >>> second.random(1).compute()
        array([0.02655547])
        """
        return [self._wrap_generator(child) for child in self._counter.spawn(n_children)]

    def fold_in(self, *numbers: Parameter) -> "Generator":
        """Derive an independent generator, with the stream of `isorand.Generator.fold_in`.

        Parameters
        ----------
        *numbers : int, str, or array_like of either
            Identifiers. Arrays must be in memory.

        Returns
        -------
        Generator
            A lazy generator at offset 0.

        Examples
        --------
        >>> import isorand.dask
        >>> isorand.dask.default_rng(42).fold_in("dropout", 7).random(2).compute()
        array([0.74938195, 0.10339531])
        """
        return self._wrap_generator(self._counter.fold_in(*numbers))

    @add_shared_docs(_REDUCTION_DOCS, REDUCTION_DOCS, SAMPLER_DOCS)
    def compute_moments(
        self,
        sampler: Sampler,
        /,
        *arguments: Parameter | dask.array.Array | None,
        sample_count: int | float,
        dtype: DTypeLike = None,
        check: bool = True,
        chunks: int | float | str = "auto",
        **keywords: Parameter | dask.array.Array | None,
    ) -> Delayed:
        """Compute the result of `isorand.Generator.compute_moments` lazily, in parallel tasks.

        Returns
        -------
        dask.delayed.Delayed
            It computes to a `~isorand.Moments`, with the bits of the eager result.

        Examples
        --------
        >>> import isorand.dask
        >>> @isorand.define_sampler
        ... def sample_half_normal(rng, scale):
        ...     return abs(rng.normal(0, scale))
        >>> rng = isorand.dask.default_rng(42)
        >>> lazy = rng.compute_moments(sample_half_normal, [1.0, 2.0], sample_count=1e6, chunks=3e5)
        >>> lazy.compute().mean.round(4)
        array([0.7978, 1.5939])
        """
        options = sample_count, dtype, check, chunks
        state = self._counter._state
        return create_lazy_reduction(state, self._xp, sampler, arguments, keywords, *options)

    @add_shared_docs(_REDUCTION_DOCS, REDUCTION_DOCS, SAMPLER_DOCS)
    def compute_histogram(
        self,
        sampler: Sampler,
        /,
        *arguments: Parameter | dask.array.Array | None,
        sample_count: int | float,
        bins: int | Parameter = 10,
        range: tuple[float, float] | None = None,
        dtype: DTypeLike = None,
        check: bool = True,
        chunks: int | float | str = "auto",
        **keywords: Parameter | dask.array.Array | None,
    ) -> Delayed:
        """Compute the result of `isorand.Generator.compute_histogram` lazily, in parallel tasks.

        Returns
        -------
        dask.delayed.Delayed
            It computes to a `~isorand.Histogram` that equals the eager result.

        Examples
        --------
        >>> import isorand.dask
        >>> @isorand.define_sampler
        ... def sample_half_normal(rng, scale):
        ...     return abs(rng.normal(0, scale))
        >>> lazy = isorand.dask.default_rng(42).compute_histogram(
        ...     sample_half_normal, 1.0, sample_count=1e4, bins=3, range=(0, 3)
        ... )
        >>> lazy.compute().counts
        array([6837, 2680,  449])
        """
        options = sample_count, dtype, check, chunks, (bins, range)
        state = self._counter._state
        return create_lazy_reduction(state, self._xp, sampler, arguments, keywords, *options)

    @add_shared_docs(LAZY_DRAW_DOCS, SAMPLER_DOCS, DRAW_DOCS)
    def draw_samples(
        self,
        sampler: Sampler,
        /,
        *arguments: Parameter | dask.array.Array | None,
        size: Size = None,
        dtype: DTypeLike = None,
        check: bool = True,
        chunks: Chunks = "auto",
        **keywords: Parameter | dask.array.Array | None,
    ) -> dask.array.Array:
        """Draw from a user-defined sampler lazily, as `isorand.Generator.draw_samples` does.

        This call traces the sampler, so the workers need isorand but not the sampler's code.

        Examples
        --------
        >>> import isorand.dask
        >>> @isorand.define_sampler
        ... def sample_half_normal(rng, scale):
        ...     return abs(rng.normal(0, scale))
        >>> rng = isorand.dask.default_rng(42)
        >>> rng.draw_samples(sample_half_normal, 2.0, size=3, chunks=2).compute()
        array([1.08500281, 1.85872508, 0.40425222])
        """
        state = self._counter._state
        operation, values = trace_lazy_call(
            sampler, arguments, keywords, dtype, state.settings.dtype
        )
        return create_lazy_array(state, self._xp, operation, size, chunks, check=check, **values)

    if not TYPE_CHECKING:  # a type checker would accept every name

        def __getattr__(self, name: str) -> NoReturn:
            is_eager_method = callable(getattr(isorand.Generator, name, None))
            hint = "; it cannot be computed in chunks" if is_eager_method else ""
            raise AttributeError(f"a lazy generator has no {name!r}{hint}")


@hide_from_dynamo
@add_shared_docs(_SETTINGS_DOCS, SETTINGS_DOCS)
def default_rng(
    seed: Seed = None,
    *,
    xp: Namespace = np,
    dtype: DTypeLike = "float64",
    engine: str = DEFAULT_ENGINE,
) -> Generator:
    """Create a lazy `Generator`, or return `seed` if it is one.

    Returns
    -------
    Generator
        A generator of Dask arrays.

    Raises
    ------
    TypeError
        If `xp` is another library, or `seed` is a generator whose settings would have to change.

    Examples
    --------
    >>> import isorand.dask
    >>> lazy = isorand.dask.default_rng(42).normal(size=1000, chunks=300)
    >>> np.array_equal(lazy.compute(), isorand.default_rng(42).normal(size=1000))
    True
    """
    has_default_settings = (xp, dtype) == (np, "float64")
    if (
        isinstance(seed, Generator)
        and has_default_settings
        and engine in (DEFAULT_ENGINE, seed.engine)
    ):
        return seed
    return Generator(seed, xp=xp, dtype=dtype, engine=engine)
