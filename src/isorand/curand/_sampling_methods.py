"""The sampling methods of cuRAND's `Generator`. The generated stub has their overloads."""

from collections.abc import Callable
from typing import Generic

from isorand._docstrings import DRAW_DOCS, add_method_docs
from isorand._type_variables import ArrayT
from isorand.typing import Array, CudaStreamLike, DTypeLike, Samples, Size

_CURAND_DOCS = """
    Parameters
    ----------
    size : int or tuple of ints, optional
        The shape of the draw; by default that of `out`. For a Sobol kind, the element count is a
        multiple of the dimensions, and the output holds one dimension after another.
    dtype : {float32, float64}, optional
        By default that of `out`, or float32.
    cuda_stream : stream or int, optional
        The CUDA stream to run on; by default the generator's.

    Returns
    -------
    array
        `out` if it is given, and otherwise a new array of the generator's library.

    Raises
    ------
    TypeError
        If neither `size` nor `out` is given.
    CaptureError
        If a CUDA graph is being captured.
    """


@add_method_docs(_CURAND_DOCS, DRAW_DOCS)
class SamplingMethods(Generic[ArrayT]):
    _draw_samples: Callable[..., Samples]

    def bits(
        self, size: Size = None, *, out: Array | None = None, cuda_stream: CudaStreamLike = None
    ) -> Samples:
        """Draw raw words, as ``curandGenerate`` and ``curandGenerateLongLong`` do.

        They are uint32, or uint64 for a 64-bit kind. `out` may have the signed dtype instead.

        Examples
        --------
        >>> from isorand import curand
        >>> curand.Generator("xorwow", seed=0).bits(2)
        array([3179217846, 3955638199], dtype=uint32)
        """
        return self._draw_samples("bits", size, None, out, cuda_stream, None, None)

    def uniform(
        self,
        size: Size = None,
        dtype: DTypeLike = None,
        *,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Draw uniform floats from (0, 1], as ``curandGenerateUniform`` does.

        Examples
        --------
        >>> from isorand import curand
        >>> curand.Generator("xorwow", seed=0).uniform(3)
        array([0.74021935, 0.9209938 , 0.03902049], dtype=float32)
        """
        return self._draw_samples("uniform", size, dtype, out, cuda_stream, None, None)

    def normal(
        self,
        size: Size = None,
        mean: float = 0.0,
        stddev: float = 1.0,
        dtype: DTypeLike = None,
        *,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Draw from a normal distribution, as ``curandGenerateNormal`` does.

        The values agree with cuRAND's up to rounding. An odd size is accepted too.

        Parameters
        ----------
        mean : float, default 0.0
            The mean.
        stddev : float, default 1.0
            The standard deviation.

        Raises
        ------
        ValueError
            If `stddev` is negative, or a parameter is not finite.

        Examples
        --------
        >>> from isorand import curand
        >>> curand.Generator("xorwow", seed=0).normal(3, mean=10, stddev=2)
        array([10.585073,  8.563282, 10.199994], dtype=float32)
        """
        return self._draw_samples("normal", size, dtype, out, cuda_stream, mean, stddev)

    def lognormal(
        self,
        size: Size = None,
        mean: float = 0.0,
        stddev: float = 1.0,
        dtype: DTypeLike = None,
        *,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Draw the exponentials of the samples of `normal`, as ``curandGenerateLogNormal`` does.

        Parameters
        ----------
        mean : float, default 0.0
            The mean of the logarithm.
        stddev : float, default 1.0
            The standard deviation of the logarithm.

        Raises
        ------
        ValueError
            If `stddev` is negative, or a parameter is not finite.

        Examples
        --------
        >>> from isorand import curand
        >>> curand.Generator("xorwow", seed=0).lognormal(3)
        array([1.3398218 , 0.48755166, 1.1051675 ], dtype=float32)
        """
        return self._draw_samples("lognormal", size, dtype, out, cuda_stream, mean, stddev)

    def poisson(
        self,
        size: Size = None,
        lam: float = 1.0,
        dtype: DTypeLike = None,
        *,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Draw from a Poisson distribution.

        The sampler is exact, and agrees with ``curandGeneratePoisson`` only in distribution.

        Parameters
        ----------
        lam : float, default 1.0
            The mean.
        dtype : {uint32, int32, int64}, optional
            By default that of `out`, or uint32.

        Raises
        ------
        ValueError
            If `lam` is negative, or so large that a count might overflow the dtype.

        Examples
        --------
        >>> from isorand import curand
        >>> curand.Generator("xorwow", seed=0).poisson(6, lam=4)
        array([3, 1, 5, 4, 2, 3], dtype=uint32)
        """
        return self._draw_samples("poisson", size, dtype, out, cuda_stream, lam, None)
