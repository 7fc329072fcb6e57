"""The elementwise methods, with NumPy's names, arguments, defaults and return types."""

import builtins
import math

import numpy as np

from isorand._core.dispatch.dispatcher import dispatchers
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import resolve_dtype
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.validation import validate_integer
from isorand._docstrings import DRAW_DOCS, add_method_docs
from isorand.typing import Array, CudaStreamLike, DTypeLike, Index, Parameter, Samples, Size

_INT64_ZERO = np.int64(0)  # adding an int to it takes a fifth of the time of `np.int64(int)`


@add_method_docs(DRAW_DOCS, distributions=DISTRIBUTIONS)
class ElementwiseMethods:
    """Methods of `Generator` that draw one independent sample for each element."""

    _state: GeneratorState

    def bits(
        self,
        size: Size = None,
        dtype: DTypeLike = None,
        *,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> int | Samples:
        """Draw raw random words.

        Every bit is 0 or 1 with equal probability, independently of the others. The words are
        the engine's output sequence.

        See Also
        --------
        bytes : The same words as a byte string.
        integers : Uniform integers in a range.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.bits(size=3)
        array([2632642643, 2012563771,  314527917], dtype=uint32)
        >>> rng.bits(size=2, dtype="uint64")
        array([ 6287785768818327708, 18220193169398534457], dtype=uint64)
        """
        return dispatchers.bits(self._state, size, dtype, out, shard, cuda_stream, True)

    def random(
        self,
        size: Size = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        *,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> float | Samples:
        """Draw uniform floats from the open interval (0, 1).

        For ``0 < x < 1``, the density is::

            pdf(x) = 1

        Neither 0 nor 1 occurs in any dtype, so the logarithm of a sample is finite.

        See Also
        --------
        uniform : Any other interval.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.random(size=3)
        array([0.61295988, 0.46858652, 0.07323174])
        >>> rng.random()
        0.34086154953381353
        >>> rng.random(out=np.empty(2, "float32"))
        array([0.98771864, 0.32706338], dtype=float32)
        """
        return dispatchers.random(self._state, size, dtype, out, shard, cuda_stream, True)

    def uniform(
        self,
        low: Parameter = 0.0,
        high: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw uniform floats from the open interval (low, high).

        For ``low < x < high``, the density is::

            pdf(x) = 1 / (high - low)

        Neither bound occurs, unless the dtype has no value between them. The sample is then `low`.

        Parameters
        ----------
        low : float or array_like, default 0.0
            The lower bound.
        high : float or array_like, default 1.0
            The upper bound.

        See Also
        --------
        random : The interval (0, 1).
        integers : Uniform integers.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.uniform(-1, 1, size=3)
        array([ 0.22591976, -0.06282696, -0.85353653])
        >>> rng.uniform(0, 5, size=3)
        array([1.70430775, 4.93859325, 1.63531691])
        """
        return dispatchers.uniform(
            self._state, size, dtype, out, shard, cuda_stream, check, low, high
        )

    def standard_normal(
        self,
        size: Size = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        *,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> float | Samples:
        """Draw from the normal distribution with mean 0 and standard deviation 1.

        The density is::

            pdf(x) = exp(-x**2 / 2) / sqrt(2 * pi)

        See Also
        --------
        normal : Any mean and standard deviation.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.standard_normal(size=3)
        array([-0.54250141,  0.92936254,  0.20212611])
        >>> rng.standard_normal(2, dtype="float32")
        array([ 0.41011295, -2.2482116 ], dtype=float32)
        """
        return dispatchers.standard_normal(self._state, size, dtype, out, shard, cuda_stream, True)

    def normal(
        self,
        loc: Parameter = 0.0,
        scale: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a normal (Gaussian) distribution.

        The density is::

            pdf(x) = exp(-(x - loc)**2 / (2 * scale**2)) / (scale * sqrt(2 * pi))

        Parameters
        ----------
        loc : float or array_like, default 0.0
            The mean.
        scale : float or array_like, default 1.0
            The standard deviation. At 0, every sample is `loc`.

        See Also
        --------
        standard_normal, truncated_normal, multivariate_normal

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.normal(0, 1, size=3)
        array([-0.54250141,  0.92936254,  0.20212611])
        >>> rng.normal(3, 0.5, size=3)
        array([3.39164716, 3.93925969, 2.71774899])

        Parameters broadcast, here with one mean for each column:

        >>> rng.normal([0, 100], 1, size=(2, 2))
        array([[ -1.06598477,  99.08767467],
               [  2.00082405, 100.71529236]])

        A shard equals that part of the whole draw:

        >>> whole = isorand.default_rng(7).normal(size=1000)
        >>> part = isorand.default_rng(7).normal(size=1000, shard=np.s_[500:])
        >>> np.array_equal(part, whole[500:])
        True
        """
        return dispatchers.normal(
            self._state, size, dtype, out, shard, cuda_stream, check, loc, scale
        )

    def lognormal(
        self,
        mean: Parameter = 0.0,
        sigma: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a log-normal distribution: the exponential of a normal sample.

        For ``x > 0``, the density is::

            pdf(x) = exp(-(log(x) - mean)**2 / (2 * sigma**2)) / (x * sigma * sqrt(2 * pi))

        The samples have median ``exp(mean)`` and mean ``exp(mean + sigma**2 / 2)``.

        Parameters
        ----------
        mean : float or array_like, default 0.0
            The mean of the logarithm.
        sigma : float or array_like, default 1.0
            The standard deviation of the logarithm.

        See Also
        --------
        normal

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.lognormal(0, 0.75, size=3)
        array([0.6657267 , 2.00776448, 1.16368836])
        >>> rng.lognormal(1, 0.25, size=3)
        array([3.30627964, 4.34762554, 2.36050244])
        """
        return dispatchers.lognormal(
            self._state, size, dtype, out, shard, cuda_stream, check, mean, sigma
        )

    def standard_exponential(
        self,
        size: Size = None,
        dtype: DTypeLike = None,
        method: str = "zig",
        out: Array | None = None,
        *,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> float | Samples:
        """Draw from the exponential distribution with mean 1.

        For ``x > 0``, the density is::

            pdf(x) = exp(-x)

        No sample is 0.

        Parameters
        ----------
        method : {"zig", "inv"}, default "zig"
            With "inv", the sample is the negated logarithm of a uniform. The two methods give
            different values.

        See Also
        --------
        exponential : Any mean.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.standard_exponential(size=3)
        array([0.41172906, 1.21494434, 0.33971829])
        """
        return dispatchers.standard_exponential(
            self._state, size, dtype, out, shard, cuda_stream, True, method
        )

    def exponential(
        self,
        scale: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from an exponential distribution.

        For ``x > 0``, the density is::

            pdf(x) = exp(-x / scale) / scale

        It is the time between the events of a Poisson process with rate ``1 / scale``.

        Parameters
        ----------
        scale : float or array_like, default 1.0
            The mean, which is the inverse of the rate.

        See Also
        --------
        standard_exponential, gamma, geometric

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.exponential(1, size=3)
        array([0.41172906, 1.21494434, 0.33971829])
        >>> rng.exponential(2, size=3)
        array([2.28546576, 4.7635128 , 1.33502223])
        """
        return dispatchers.exponential(
            self._state, size, dtype, out, shard, cuda_stream, check, scale
        )

    def standard_gamma(
        self,
        shape: Parameter,
        size: Size = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        *,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a gamma distribution with scale 1.

        For ``x > 0``, the density is::

            pdf(x) = x**(shape - 1) * exp(-x) / gamma(shape)

        The mean and the variance both equal `shape`.

        Parameters
        ----------
        shape : float or array_like
            The shape parameter. At 0, every sample is 0.

        See Also
        --------
        gamma : Any scale.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.standard_gamma(2.5, size=3)
        array([1.51855505, 1.31881906, 1.41417196])
        >>> rng.standard_gamma(6, size=3)
        array([6.73703841, 7.08617754, 2.77322703])
        """
        return dispatchers.standard_gamma(
            self._state, size, dtype, out, shard, cuda_stream, check, shape
        )

    def gamma(
        self,
        shape: Parameter,
        scale: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a gamma distribution.

        For ``x > 0``, the density is::

            pdf(x) = x**(shape - 1) * exp(-x / scale) / (gamma(shape) * scale**shape)

        The mean is ``shape * scale`` and the variance ``shape * scale**2``. For an integer
        `shape`, it is the sum of that many exponential samples with mean `scale`.

        Parameters
        ----------
        shape : float or array_like
            The shape parameter, often written k or alpha. At 0, every sample is 0.
        scale : float or array_like, default 1.0
            The scale parameter, which is the inverse of the rate.

        See Also
        --------
        standard_gamma, exponential, chisquare

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.gamma(2, 1.5, size=3)
        array([1.66112336, 1.40943197, 1.52910076])
        >>> rng.gamma(9, 0.5, size=3)
        array([4.98784941, 5.19848116, 2.4653508 ])

        An invalid parameter raises, and leaves the generator unchanged:

        >>> rng.gamma(-1.0)
        Traceback (most recent call last):
            ...
        ValueError: shape must be at least 0 and finite in float64; got shape=-1.0
        """
        return dispatchers.gamma(
            self._state, size, dtype, out, shard, cuda_stream, check, shape, scale
        )

    def bernoulli(
        self,
        p: Parameter = 0.5,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> bool | Samples:
        """Draw booleans that are True with probability `p`.

        For ``k = 0, 1``, the probability mass function is::

            pmf(k) = p**k * (1 - p)**(1 - k)

        Every bit of the float64 `p` counts, so small probabilities are exact. In a numeric dtype
        the samples are 1 and 0.

        Parameters
        ----------
        p : float or array_like, default 0.5
            The probability of True.

        See Also
        --------
        binomial : The number of successes in several trials.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.bernoulli(0.3, size=6)
        array([ True, False,  True, False, False,  True])
        >>> rng.bernoulli(0.8, size=6, dtype="int8")
        array([1, 1, 0, 1, 1, 1], dtype=int8)
        """
        return dispatchers.bernoulli(self._state, size, dtype, out, shard, cuda_stream, check, p)

    def integers(
        self,
        low: Parameter,
        high: Parameter | None = None,
        size: Size = None,
        dtype: DTypeLike = None,
        endpoint: bool = False,
        *,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> np.int64 | Samples:
        """Draw uniform integers from `low` up to, but excluding, `high`.

        For ``low <= k < high``, the probability mass function is::

            pmf(k) = 1 / (high - low)

        There is no modulo bias. As in NumPy, a scalar result is a NumPy integer unless `dtype` is
        ``int`` or ``bool``.

        Parameters
        ----------
        low : int or array_like
            The least value. If `high` is None, this is the upper bound and the least value is 0.
        high : int or array_like, optional
            The upper bound.
        endpoint : bool, default False
            Whether `high` is included. If so, `low` may equal `high`.

        See Also
        --------
        choice : Integers with weights, or without replacement.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.integers(0, 10, size=6)
        array([6, 4, 0, 3, 9, 3])
        >>> rng.integers(6)
        np.int64(3)
        >>> rng.integers(1, 6, size=6, dtype="uint8", endpoint=True)
        array([3, 5, 4, 4, 5, 5], dtype=uint8)
        """
        result = dispatchers.integers(
            self._state, size, dtype, out, shard, cuda_stream, check, low, high, endpoint
        )
        if not isinstance(result, int) or dtype is int or dtype is bool:
            return result
        return (
            _INT64_ZERO + result
            if dtype is None
            else np.dtype(resolve_dtype(dtype).name).type(result)
        )

    def beta(
        self,
        a: Parameter,
        b: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a beta distribution.

        For ``0 <= x <= 1``, the density is::

            pdf(x) = x**(a - 1) * (1 - x)**(b - 1) / beta(a, b)

        The mean is ``a / (a + b)``.

        Parameters
        ----------
        a : float or array_like
            The first shape parameter. A larger value moves the mass toward 1.
        b : float or array_like
            The second shape parameter. A larger value moves the mass toward 0.

        See Also
        --------
        dirichlet : The generalization to vectors.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.beta(2, 5, size=3)
        array([0.14605575, 0.29645994, 0.29732389])
        >>> rng.beta(8, 3, size=3)
        array([0.91520325, 0.93360099, 0.49279523])
        """
        return dispatchers.beta(self._state, size, dtype, out, shard, cuda_stream, check, a, b)

    def binomial(
        self,
        n: Parameter,
        p: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Samples:
        """Draw the number of successes in `n` independent trials.

        For ``k = 0, 1, ..., n``, the probability mass function is::

            pmf(k) = comb(n, k) * p**k * (1 - p)**(n - k)

        The mean is ``n * p``. The cost of a sample is bounded for every `n`.

        Parameters
        ----------
        n : int or array_like
            The number of trials.
        p : float or array_like
            The probability that one trial succeeds.

        See Also
        --------
        bernoulli, multinomial, hypergeometric

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.binomial(20, 0.2, size=6)
        array([4, 4, 2, 3, 8, 3])
        >>> rng.binomial(20, 0.7, size=6)
        array([14, 14, 12, 13, 14, 12])
        """
        return dispatchers.binomial(self._state, size, dtype, out, shard, cuda_stream, check, n, p)

    def chisquare(
        self,
        df: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a chi-square distribution.

        For ``x > 0``, the density is::

            pdf(x) = x**(df / 2 - 1) * exp(-x / 2) / (2**(df / 2) * gamma(df / 2))

        For an integer `df`, it is the sum of the squares of `df` standard normal samples.

        Parameters
        ----------
        df : float or array_like
            The degrees of freedom, which equal the mean.

        See Also
        --------
        noncentral_chisquare, gamma

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.chisquare(3, size=3)
        array([1.42156319, 1.15986229, 1.28343881])
        >>> rng.chisquare(8, size=3)
        array([9.0798275 , 9.65914518, 2.92978277])
        """
        return dispatchers.chisquare(self._state, size, dtype, out, shard, cuda_stream, check, df)

    def f(
        self,
        dfnum: Parameter,
        dfden: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from an F (Fisher-Snedecor) distribution.

        For ``x > 0``, the density is::

            pdf(x) = (
                sqrt((dfnum * x)**dfnum * dfden**dfden / (dfnum * x + dfden)**(dfnum + dfden))
                / (x * beta(dfnum / 2, dfden / 2))
            )

        It is the ratio of two chi-square samples, each divided by its degrees of freedom.

        Parameters
        ----------
        dfnum : float or array_like
            The degrees of freedom of the numerator.
        dfden : float or array_like
            The degrees of freedom of the denominator.

        See Also
        --------
        noncentral_f, chisquare

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.f(5, 20, size=3)
        array([0.49863152, 0.89369454, 0.91179476])
        >>> rng.f(40, 60, size=3)
        array([1.48404546, 1.60139179, 0.59417625])
        """
        return dispatchers.f(self._state, size, dtype, out, shard, cuda_stream, check, dfnum, dfden)

    def geometric(
        self,
        p: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Samples:
        """Draw the number of trials up to and including the first success.

        For ``k = 1, 2, ...``, the probability mass function is::

            pmf(k) = (1 - p)**(k - 1) * p

        The mean is ``1 / p``.

        Parameters
        ----------
        p : float or array_like
            The probability that one trial succeeds.

        See Also
        --------
        negative_binomial : The number of failures before several successes.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.geometric(0.25, size=6)
        array([ 2,  3, 10,  4,  1,  4])
        >>> rng.geometric(0.5, size=6)
        array([1, 2, 1, 1, 1, 1])
        """
        return dispatchers.geometric(self._state, size, dtype, out, shard, cuda_stream, check, p)

    def gumbel(
        self,
        loc: Parameter = 0.0,
        scale: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a Gumbel distribution, the type I extreme value distribution of maxima.

        The density is::

            pdf(x) = exp(-(x - loc) / scale - exp(-(x - loc) / scale)) / scale

        The mean is about ``loc + 0.5772 * scale``.

        Parameters
        ----------
        loc : float or array_like, default 0.0
            The mode.
        scale : float or array_like, default 1.0
            The scale. The standard deviation is ``scale * pi / sqrt(6)``.

        See Also
        --------
        categorical : Draws from logits directly, without Gumbel noise.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.gumbel(0, 1, size=3)
        array([ 0.88738976, -0.19469826,  1.07963856])
        >>> rng.gumbel(3, 2, size=3)
        array([2.73315469, 1.2643236 , 3.80839848])
        """
        return dispatchers.gumbel(
            self._state, size, dtype, out, shard, cuda_stream, check, loc, scale
        )

    def hypergeometric(
        self,
        ngood: Parameter,
        nbad: Parameter,
        nsample: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Samples:
        """Draw the number of good items in a sample taken without replacement.

        For ``max(0, nsample - nbad) <= k <= min(ngood, nsample)``, the probability mass function
        is::

            pmf(k) = comb(ngood, k) * comb(nbad, nsample - k) / comb(ngood + nbad, nsample)

        The mean is ``nsample * ngood / (ngood + nbad)``.

        Parameters
        ----------
        ngood : int or array_like
            The number of good items in the population.
        nbad : int or array_like
            The number of other items in the population.
        nsample : int or array_like
            The number of items taken.

        See Also
        --------
        multivariate_hypergeometric : More than two kinds of item.
        binomial : Sampling with replacement.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.hypergeometric(15, 35, 12, size=6)
        array([4, 3, 2, 3, 7, 3])
        >>> rng.hypergeometric(40, 10, 20, size=6)
        array([16, 16, 15, 15, 16, 15])
        """
        return dispatchers.hypergeometric(
            self._state, size, dtype, out, shard, cuda_stream, check, ngood, nbad, nsample
        )

    def laplace(
        self,
        loc: Parameter = 0.0,
        scale: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a Laplace (double exponential) distribution.

        The density is::

            pdf(x) = exp(-abs(x - loc) / scale) / (2 * scale)

        The variance is ``2 * scale**2``.

        Parameters
        ----------
        loc : float or array_like, default 0.0
            The mean, median and mode.
        scale : float or array_like, default 1.0
            The mean absolute deviation from `loc`.

        See Also
        --------
        exponential

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.laplace(0, 1, size=3)
        array([-0.41172906,  1.21494434,  0.33971829])
        >>> rng.laplace(3, 2, size=3)
        array([5.28546576, 7.7635128 , 1.66497777])
        """
        return dispatchers.laplace(
            self._state, size, dtype, out, shard, cuda_stream, check, loc, scale
        )

    def logistic(
        self,
        loc: Parameter = 0.0,
        scale: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a logistic distribution, whose CDF is the sigmoid function.

        The density is::

            pdf(x) = 1 / (4 * scale * cosh((x - loc) / (2 * scale))**2)

        Parameters
        ----------
        loc : float or array_like, default 0.0
            The mean, median and mode.
        scale : float or array_like, default 1.0
            The scale. The standard deviation is ``scale * pi / sqrt(3)``.

        See Also
        --------
        gumbel

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.logistic(0, 1, size=3)
        array([-0.45977113,  0.12581965,  2.53807465])
        >>> rng.logistic(4, 2, size=3)
        array([ 5.31891444, -4.77463222,  5.44299434])
        """
        return dispatchers.logistic(
            self._state, size, dtype, out, shard, cuda_stream, check, loc, scale
        )

    def logseries(
        self,
        p: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Samples:
        """Draw from a logarithmic series distribution.

        For ``k = 1, 2, ...``, the probability mass function is::

            pmf(k) = -p**k / (k * log(1 - p))

        Parameters
        ----------
        p : float or array_like
            The limit of the ratio of successive probabilities. At 0, every sample is 1.

        See Also
        --------
        geometric, zipf

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.logseries(0.9, size=6)
        array([2, 2, 1, 1, 5, 3])
        >>> rng.logseries(0.6, size=6)
        array([4, 1, 3, 1, 2, 1])
        """
        return dispatchers.logseries(self._state, size, dtype, out, shard, cuda_stream, check, p)

    def negative_binomial(
        self,
        n: Parameter,
        p: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Samples:
        """Draw the number of failures before the `n`-th success.

        For ``k = 0, 1, ...``, the probability mass function is::

            pmf(k) = gamma(k + n) / (gamma(n) * factorial(k)) * p**n * (1 - p)**k

        The mean is ``n * (1 - p) / p``.

        Parameters
        ----------
        n : float or array_like
            The number of successes. It need not be an integer.
        p : float or array_like
            The probability that one trial succeeds.

        See Also
        --------
        geometric, poisson

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.negative_binomial(3, 0.5, size=6)
        array([1, 2, 0, 2, 5, 0])
        >>> rng.negative_binomial(10, 0.5, size=6)
        array([ 4, 13, 17,  8, 10, 11])
        """
        return dispatchers.negative_binomial(
            self._state, size, dtype, out, shard, cuda_stream, check, n, p
        )

    def noncentral_chisquare(
        self,
        df: Parameter,
        nonc: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a noncentral chi-square distribution.

        For ``x > 0``, the density is::

            pdf(x) = (
                exp(-(x + nonc) / 2) * (x / nonc)**(df / 4 - 1 / 2)
                * iv(df / 2 - 1, sqrt(nonc * x)) / 2
            )

        Here ``iv`` is the modified Bessel function of the first kind. For an integer `df`, it is
        the sum of the squares of `df` normal samples with variance 1. The mean is ``df + nonc``.

        Parameters
        ----------
        df : float or array_like
            The degrees of freedom.
        nonc : float or array_like
            The noncentrality: the sum of the squared means of those normal samples.

        See Also
        --------
        chisquare : The case ``nonc = 0``.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.noncentral_chisquare(3, 2, size=3)
        array([1.37365931, 9.30607197, 8.45889536])
        >>> rng.noncentral_chisquare(3, 12, size=3)
        array([26.01792045, 28.82668557, 22.19552297])
        """
        return dispatchers.noncentral_chisquare(
            self._state, size, dtype, out, shard, cuda_stream, check, df, nonc
        )

    def noncentral_f(
        self,
        dfnum: Parameter,
        dfden: Parameter,
        nonc: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a noncentral F distribution.

        A sample is this ratio of independent samples::

            (noncentral_chisquare(dfnum, nonc) / dfnum) / (chisquare(dfden) / dfden)

        For ``dfden > 2``, the mean is ``dfden * (dfnum + nonc) / (dfnum * (dfden - 2))``.

        Parameters
        ----------
        dfnum : float or array_like
            The degrees of freedom of the numerator.
        dfden : float or array_like
            The degrees of freedom of the denominator.
        nonc : float or array_like
            The noncentrality of the numerator.

        See Also
        --------
        f : The case ``nonc = 0``.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.noncentral_f(5, 30, 2, size=3)
        array([0.99977378, 2.00102357, 3.50663325])
        >>> rng.noncentral_f(5, 30, 12, size=3)
        array([7.10733548, 7.9356513 , 2.49689386])
        """
        return dispatchers.noncentral_f(
            self._state, size, dtype, out, shard, cuda_stream, check, dfnum, dfden, nonc
        )

    def pareto(
        self,
        a: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a Pareto type II (Lomax) distribution, whose support starts at 0.

        For ``x >= 0``, the density is::

            pdf(x) = a / (1 + x)**(a + 1)

        For the type I distribution with minimum ``m``, compute ``m * (1 + rng.pareto(a))``.

        Parameters
        ----------
        a : float or array_like
            The tail index. Only moments of order below `a` are finite.

        See Also
        --------
        zipf : A discrete power law.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.pareto(4, size=3)
        array([0.10841633, 0.35491143, 0.08864039])
        >>> rng.pareto(8, size=3)
        array([0.15354708, 0.34678403, 0.08701878])
        """
        return dispatchers.pareto(self._state, size, dtype, out, shard, cuda_stream, check, a)

    def poisson(
        self,
        lam: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Samples:
        """Draw from a Poisson distribution.

        For ``k = 0, 1, ...``, the probability mass function is::

            pmf(k) = lam**k * exp(-lam) / factorial(k)

        It is the number of independent events in an interval in which `lam` are expected. Large
        rates are sampled exactly too, without a normal approximation.

        Parameters
        ----------
        lam : float or array_like, default 1.0
            The mean, which equals the variance.

        See Also
        --------
        exponential, negative_binomial

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.poisson(3, size=6)
        array([3, 3, 1, 2, 7, 2])
        >>> rng.poisson(12, size=6, dtype="int32")
        array([12, 11, 15, 13, 13, 15], dtype=int32)
        """
        return dispatchers.poisson(self._state, size, dtype, out, shard, cuda_stream, check, lam)

    def power(
        self,
        a: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a power function distribution on [0, 1].

        For ``0 <= x <= 1``, the density is::

            pdf(x) = a * x**(a - 1)

        The CDF is ``x**a``.

        Parameters
        ----------
        a : float or array_like
            The exponent. At 1 the distribution is uniform.

        See Also
        --------
        beta : This distribution is ``beta(a, 1)``.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.power(2, size=3)
        array([0.81394333, 0.54472611, 0.84378366])
        >>> rng.power(5, size=3)
        array([0.79568924, 0.62104528, 0.87502552])
        """
        return dispatchers.power(self._state, size, dtype, out, shard, cuda_stream, check, a)

    def rayleigh(
        self,
        scale: Parameter = 1.0,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a Rayleigh distribution.

        For ``x >= 0``, the density is::

            pdf(x) = x / scale**2 * exp(-x**2 / (2 * scale**2))

        It is the length of a vector of two independent normal samples with mean 0.

        Parameters
        ----------
        scale : float or array_like, default 1.0
            The mode, and the standard deviation of those normal samples.

        See Also
        --------
        weibull, chisquare

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.rayleigh(1, size=3)
        array([0.90744594, 1.55881002, 0.82427943])
        >>> rng.rayleigh(2, size=3)
        array([3.0235514 , 4.36509464, 2.31086324])
        """
        return dispatchers.rayleigh(self._state, size, dtype, out, shard, cuda_stream, check, scale)

    def standard_cauchy(
        self,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> float | Samples:
        """Draw from the Cauchy distribution with median 0 and quartiles -1 and 1.

        The density is::

            pdf(x) = 1 / (pi * (1 + x**2))

        It has neither a mean nor a variance.

        See Also
        --------
        standard_t : This distribution is ``standard_t(1)``.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.standard_cauchy(size=3)
        array([-0.37056175,  0.09901   ,  4.26965108])
        """
        return dispatchers.standard_cauchy(self._state, size, dtype, out, shard, cuda_stream, True)

    def standard_t(
        self,
        df: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from Student's t distribution.

        The density is::

            pdf(x) = (1 + x**2 / df)**(-(df + 1) / 2) / (sqrt(df) * beta(1 / 2, df / 2))

        It approaches the standard normal distribution as `df` grows.

        Parameters
        ----------
        df : float or array_like
            The degrees of freedom. Only moments of order below `df` are finite.

        See Also
        --------
        standard_cauchy, standard_normal

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.standard_t(2, size=3)
        array([ 0.28240153, -1.49730764,  0.29805908])
        >>> rng.standard_t(30, size=3)
        array([-0.1822668 ,  0.46611131,  0.16018534])
        """
        return dispatchers.standard_t(self._state, size, dtype, out, shard, cuda_stream, check, df)

    def triangular(
        self,
        left: Parameter,
        mode: Parameter,
        right: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a triangular distribution on the open interval (left, right).

        For ``left < x < right``, the density is::

            pdf(x) = 2 / (right - left) * min(
                (x - left) / (mode - left), (right - x) / (right - mode)
            )

        The mean is ``(left + mode + right) / 3``.

        Parameters
        ----------
        left : float or array_like
            The lower bound.
        mode : float or array_like
            The position of the peak. It may equal either bound.
        right : float or array_like
            The upper bound.

        See Also
        --------
        uniform

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.triangular(0, 1, 4, size=3)
        array([1.8448941 , 1.4747353 , 0.54122726])
        >>> rng.triangular(1, 5, 6, size=3)
        array([3.61098276, 5.75219615, 3.5575902 ])
        """
        return dispatchers.triangular(
            self._state, size, dtype, out, shard, cuda_stream, check, left, mode, right
        )

    def truncated_normal(
        self,
        loc: Parameter = 0.0,
        scale: Parameter = 1.0,
        low: Parameter = -math.inf,
        high: Parameter = math.inf,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a normal distribution conditioned on the open interval (low, high).

        For ``low < x < high``, the density is::

            pdf(x) = exp(-(x - loc)**2 / (2 * scale**2)) / (
                scale * sqrt(2 * pi) * (ndtr((high - loc) / scale) - ndtr((low - loc) / scale))
            )

        Here ``ndtr`` is the standard normal CDF. The bounds are in the units of the samples, not
        in standard deviations, and may lie arbitrarily far in a tail.

        Parameters
        ----------
        loc : float or array_like, default 0.0
            The mean before truncation.
        scale : float or array_like, default 1.0
            The standard deviation before truncation.
        low : float or array_like, default -inf
            The lower bound.
        high : float or array_like, default inf
            The upper bound.

        See Also
        --------
        normal

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.truncated_normal(0, 1, -1, 2, size=3)
        array([ 0.41361214,  0.10607267, -0.77692212])
        >>> rng.truncated_normal(low=3, size=3)
        array([3.35316287, 3.24773228, 3.64494419])
        """
        return dispatchers.truncated_normal(
            self._state, size, dtype, out, shard, cuda_stream, check, loc, scale, low, high
        )

    def vonmises(
        self,
        mu: Parameter,
        kappa: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw angles from a von Mises distribution on the circle.

        For ``-pi < x < pi``, the density is::

            pdf(x) = exp(kappa * cos(x - mu)) / (2 * pi * iv(0, kappa))

        Here ``iv`` is the modified Bessel function of the first kind.

        Parameters
        ----------
        mu : float or array_like
            The mode, in radians.
        kappa : float or array_like
            The concentration. At 0 the angle is uniform; for large values the variance is about
            ``1 / kappa``. It may be infinite.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.vonmises(0, 4, size=3)
        array([-0.29453878, -0.50983315,  0.10935266])
        >>> rng.vonmises(2, 1, size=3)
        array([1.354636  , 1.80855232, 2.57802217])
        """
        return dispatchers.vonmises(
            self._state, size, dtype, out, shard, cuda_stream, check, mu, kappa
        )

    def wald(
        self,
        mean: Parameter,
        scale: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a Wald (inverse Gaussian) distribution.

        For ``x > 0``, the density is::

            pdf(x) = (
                sqrt(scale / (2 * pi * x**3)) * exp(-scale * (x - mean)**2 / (2 * mean**2 * x))
            )

        It is the time at which a Brownian motion with positive drift first reaches a level.

        Parameters
        ----------
        mean : float or array_like
            The mean.
        scale : float or array_like
            The shape parameter, often written lambda. The variance is ``mean**3 / scale``.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.wald(1, 2, size=3)
        array([1.46417579, 1.90765302, 0.86692451])
        >>> rng.wald(2, 20, size=3)
        array([1.56217123, 1.11350431, 2.39030798])
        """
        return dispatchers.wald(
            self._state, size, dtype, out, shard, cuda_stream, check, mean, scale
        )

    def weibull(
        self,
        a: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> float | Samples:
        """Draw from a Weibull distribution with scale 1.

        For ``x > 0``, the density is::

            pdf(x) = a * x**(a - 1) * exp(-x**a)

        Multiply the samples to obtain another scale.

        Parameters
        ----------
        a : float or array_like
            The shape parameter. At 1 the distribution is exponential; at 0 every sample is 0.

        See Also
        --------
        exponential, rayleigh

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.weibull(1.5, size=3)
        array([0.55344485, 1.13859932, 0.48686956])
        >>> rng.weibull(5, size=3)
        array([1.02704375, 1.18954114, 0.92234139])
        """
        return dispatchers.weibull(self._state, size, dtype, out, shard, cuda_stream, check, a)

    def zipf(
        self,
        a: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Samples:
        """Draw from a Zipf (zeta) distribution.

        For ``k = 1, 2, ...``, the probability mass function is::

            pmf(k) = k**-a / zeta(a)

        For an integer dtype, the distribution is conditioned on ``k`` fitting that dtype. For a
        float dtype it is not, and a count beyond the dtype's range is infinite.

        Parameters
        ----------
        a : float or array_like
            The exponent. It may be infinite, and every sample is then 1.

        See Also
        --------
        pareto : A continuous power law.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.zipf(2, size=6)
        array([1, 2, 1, 2, 6, 1])
        >>> rng.zipf(3, size=6)
        array([1, 1, 3, 1, 1, 1])
        """
        return dispatchers.zipf(self._state, size, dtype, out, shard, cuda_stream, check, a)

    def bytes(self, length: int) -> builtins.bytes:
        """Draw a string of random bytes, on the host.

        The bytes are the uint32 words of `bits`, low byte first, so the offset advances by
        ``ceil(length / 4)``. They are not suitable for cryptography.

        Parameters
        ----------
        length : int
            The number of bytes.

        Returns
        -------
        bytes
            A string of `length` bytes.

        Raises
        ------
        ValueError
            If `length` is negative, or the generator has batched keys.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.bytes(6).hex()
        '53f0ea9c3b49'
        """
        if self._state.batched_keys is not None:
            raise ValueError("bytes needs a generator with one stream; this has one for each row")
        count = validate_integer(length, "length", 0)
        self.bits(out=(words := np.empty(-(-count // 4), np.uint32)))
        return builtins.bytes(words.view(np.uint8)[:count])
