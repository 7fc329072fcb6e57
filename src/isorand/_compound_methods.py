"""The methods that choose, shuffle, or draw vectors and matrices."""

from typing import TypedDict, Unpack, overload

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.placement import get_array_placement
from isorand._core.arrays.view import CPU
from isorand._core.dispatch.dispatcher import dispatchers
from isorand._core.dispatch.native.list_shuffle import load_list_shuffler
from isorand._core.dispatch.ordering import (
    choose_items,
    permute_items,
    permute_lines,
    shuffle_items,
)
from isorand._core.dispatch.tokens import compute_probabilities, unpack_tokens
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.tracing import make_function_traceable
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand._docstrings import DRAW_DOCS, STREAM_DOCS, add_method_docs, add_shared_docs
from isorand._type_variables import ItemsT, NumPyArray, OutT
from isorand.typing import (
    Array,
    CudaStreamLike,
    DTypeLike,
    Index,
    Item,
    Parameter,
    Population,
    Samples,
    Size,
)

_BATCH_DOCS = """
    Parameters
    ----------
    size : int or tuple of ints, optional
        The number or shape of the samples, without the axes of one vector or matrix. The leading
        axes of the parameters broadcast against it.
    """
_TOKEN_DOCS = """
    Parameters
    ----------
    temperature : float or array_like, default 1.0
        The divisor of the logits. At 0, the first largest entry has probability 1.
    top_k : int or array_like, optional
        Keep the k largest entries. 0 and -1 keep all.
    top_p : float or array_like, optional
        Keep the fewest largest entries that have this fraction of the remaining weight.
    min_p : float or array_like, optional
        Keep the entries with at least this fraction of the largest weight.
    """


@add_method_docs(_TOKEN_DOCS, _BATCH_DOCS, DRAW_DOCS)
class CompoundMethods:
    """Methods of `Generator` whose samples or parameters are not single numbers."""

    _state: GeneratorState

    def categorical(
        self,
        weights: Parameter | None = None,
        *,
        logits: Parameter | None = None,
        temperature: Parameter = 1.0,
        top_k: Parameter | None = None,
        top_p: Parameter | None = None,
        min_p: Parameter | None = None,
        size: Size = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> Item | Samples:
        """Draw an index from each row of unnormalized weights or logits.

        Index ``i`` has probability proportional to ``weights[i]``, or to ``exp(logits[i])``.
        `temperature`, `top_k`, `top_p` and `min_p` apply in that order, and each is a number or has
        one entry for each row. A truncation keeps every entry that equals the last one kept.

        A small change of the logits or weights changes at most three times as many indices as it
        would with the Gumbel-max trick.

        Parameters
        ----------
        weights : array_like, shape (..., K), optional
            Non-negative weights. An entry of 0 is never drawn.
        logits : array_like, shape (..., K), optional
            In place of `weights`, their logarithms. An entry of ``-inf`` is never drawn.
        dtype : {int64, int32}, optional
            By default that of `out`, or int64.

        Raises
        ------
        ValueError
            If a row has a NaN, a negative or infinite weight, or no positive weight; or if a
            setting is out of range.
        TypeError
            Unless exactly one of `weights` and `logits` is given.

        See Also
        --------
        draw_tokens : Also log probabilities, and several distinct indices.
        choice : Items instead of indices. It is faster for many draws from one row.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.categorical([1, 4, 2, 3], size=6)
        array([1, 1, 3, 3, 1, 3])
        >>> rng.categorical(logits=[[0, 3, 2], [5, 1, 4]], temperature=0.8, top_k=2)
        array([1, 2])
        """
        return dispatchers.categorical(
            self._state,
            size,
            dtype,
            out,
            shard,
            cuda_stream,
            check,
            weights,
            logits,
            temperature,
            top_k,
            top_p,
            min_p,
        )

    def draw_tokens(
        self,
        logits: Parameter,
        *,
        temperature: Parameter = 1.0,
        top_k: Parameter | None = None,
        top_p: Parameter | None = None,
        min_p: Parameter | None = None,
        distinct_count: int | None = None,
        size: Size = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> tuple[Item | Samples, Item | Samples]:
        """Draw tokens as `categorical` does, and return them with their log probabilities.

        Parameters
        ----------
        logits : array_like, shape (..., V)
            Unnormalized log probabilities. An entry of ``-inf`` is never drawn.
        distinct_count : int, optional
            Draw this many tokens from each row without replacement, at most 65,536. The filters
            apply once, before the first draw. Both results gain a last axis, in the order drawn.
        size : int or tuple of ints, optional
            The shape of the batch; by default that of the broadcast leading axes.
        dtype : {int64, int32}, optional
            The dtype of the tokens; by default that of `out`, or int64.
        out : array, shape (..., 2), optional
            A writable array for each token and then the bits of its log probability.
        check : bool, default True
            Whether an invalid row raises. If False, the host does not wait for a GPU. An invalid
            row then gives -1 and NaN, and a row that has no token left gives -1 and ``-inf``.

        Returns
        -------
        tokens : array or int
            The indices into the rows.
        log_probabilities : array or float
            The tokens' entries of ``compute_token_probabilities(logits, ..., log=True)``, in
            float64 for int64 tokens and in float32 for int32. Both results are views of one array.

        Raises
        ------
        ValueError
            If a row has a NaN, ``+inf`` or only ``-inf``, or keeps fewer than `distinct_count`
            entries; or if a setting is out of range.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> logits = np.log([[0.1, 0.4, 0.2, 0.3]])
        >>> tokens, log_probabilities = rng.draw_tokens(logits, distinct_count=3)
        >>> tokens, np.exp(log_probabilities)
        (array([[1, 2, 3]]), array([[0.4, 0.2, 0.3]]))
        """
        packed = dispatchers.draw_tokens(
            self._state,
            size,
            dtype,
            out,
            None,
            cuda_stream,
            check,
            logits,
            temperature,
            top_k,
            top_p,
            min_p,
            distinct_count,
        )
        return unpack_tokens(packed)

    def verify_draft_tokens(
        self,
        draft_tokens: Parameter,
        draft_probabilities: Parameter | None,
        target_probabilities: Parameter,
        *,
        size: Size = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> tuple[Samples, Samples]:
        """Accept a prefix of each draft and draw one more token, for speculative decoding.

        Draft token ``x`` is accepted with probability ``min(1, p[x] / q[x])``, where ``p`` and
        ``q`` are the target and draft probabilities of its step. The first rejected token is
        replaced by a draw from ``max(p - q, 0)``. If none is rejected, a draw from the next ``p``
        follows. The tokens then have the target model's distribution.

        Parameters
        ----------
        draft_tokens : array_like, shape (..., K)
            The tokens that were drawn from `draft_probabilities`. A shorter draft ends in -1s.
        draft_probabilities : array_like, shape (..., K, V), or None
            The distribution of each draft token. None means that the tokens were selected
            deterministically, as by greedy decoding or a lookup.
        target_probabilities : array_like, shape (..., K + 1, V)
            The target model's distribution at each draft token, and after the last one.
        size : int or tuple of ints, optional
            The shape of the batch; by default that of the broadcast leading axes.
        dtype : {int64, int32}, optional
            By default that of `out`, or int64.
        out : array, shape (..., K + 2), optional
            A writable array for each request's tokens and then its count.
        check : bool, default True
            Whether to validate every row, and raise for an invalid one. If False, the host does
            not wait for a GPU, and only the entries that the draw needs are read. If one of
            those is invalid, the request's tokens and count are -1.

        Returns
        -------
        tokens : array, shape (..., K + 1)
            The accepted tokens, one new token, and then -1s.
        accepted_counts : array, shape (...)
            The number of accepted draft tokens. Both results are views of one array.

        Raises
        ------
        ValueError
            If a token is out of range, or a row of probabilities has a negative or non-finite
            entry or does not sum to 1.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> draft = [[0.5, 0.5, 0.0], [0.1, 0.8, 0.1]]
        >>> target = [[0.6, 0.2, 0.2], [0.1, 0.0, 0.9], [1.0, 0.0, 0.0]]
        >>> rng.verify_draft_tokens([[0, 1], [0, 2]], draft, target)
        (array([[ 0,  2, -1],
               [ 0,  2,  0]]), array([1, 2]))
        """
        packed = dispatchers.verify_draft_tokens(
            self._state,
            size,
            dtype,
            out,
            None,
            cuda_stream,
            check,
            draft_tokens,
            draft_probabilities,
            target_probabilities,
        )
        return packed[..., :-1], packed[..., -1]

    def choice(
        self,
        a: Population,
        size: Size = None,
        replace: bool = True,
        p: Parameter | None = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> int | Item | Samples:
        """Draw items from a population, with or without replacement.

        Item ``i`` has probability ``p[i]``. Without replacement, each later item is drawn from
        those that remain, in proportion to `p`.

        Parameters
        ----------
        a : int or array_like
            The items. An integer stands for ``range(a)``, which is never stored. Items in an array
            keep its library, device and dtype.
        size : int or tuple of ints, optional
            The shape of the draw, which replaces `axis` in the result; by default one item.
        replace : bool, default True
            Whether an item may be drawn more than once.
        p : array_like, optional
            The probability of each item; by default all are equal.
        axis : int, default 0
            The axis of `a` that indexes the items.
        shuffle : bool, default True
            Accepted for compatibility with NumPy. The items are always in the order drawn.
        dtype : {int64, int32}, optional
            By default that of `out`, or int64.

        Raises
        ------
        ValueError
            If `p` has a negative or non-finite entry or does not sum to 1, or if there are too few
            items to draw from. A draw without replacement cannot have a `shard`.
        TypeError
            If `dtype` or `out` is given and `a` is not an integer.

        See Also
        --------
        categorical : Indices from unnormalized weights or logits, for many rows at once.
        permutation : All the items, in a random order.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.choice(4, p=[0.1, 0.2, 0.3, 0.4], size=6)
        array([3, 2, 0, 2, 3, 2])
        >>> rng.choice(["red", "green", "blue"], 2, replace=False)
        array(['green', 'red'], dtype='<U5')
        >>> rng.choice(10**12, 2, replace=False)
        array([825866827092, 658315527048])
        """
        return choose_items(
            self._state, a, size, replace, p, axis, dtype, out, shard, cuda_stream, check
        )

    def permutation(
        self,
        x: Population,
        axis: int = 0,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Return a range of integers, or a copy of an array, in a uniformly random order.

        Each of the ``n!`` orders of ``n`` items is equally likely.

        Parameters
        ----------
        x : int or array_like
            The items. An integer stands for ``range(x)``. Items in an array keep its library,
            device and dtype.
        axis : int, default 0
            The axis of `x` that indexes the items.
        dtype : {int64, int32}, optional
            By default that of `out`, or int64.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array.

        Raises
        ------
        ValueError
            If `x` is negative, or `axis` is out of range.
        TypeError
            If `dtype` or `out` is given and `x` is not an integer.

        See Also
        --------
        shuffle : The same order, in place.
        permuted : An independent order for each row or column.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.permutation(8)
        array([4, 0, 2, 1, 7, 5, 3, 6])
        >>> rng.permutation(np.arange(6).reshape(3, 2))
        array([[4, 5],
               [0, 1],
               [2, 3]])
        """
        return permute_items(self._state, x, axis, dtype, out, cuda_stream)

    def permuted(
        self,
        x: Population,
        *,
        axis: int | None = None,
        out: Array | None = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Shuffle each one-dimensional slice of an array independently.

        Parameters
        ----------
        x : array_like
            The array. The result keeps its library, device and dtype.
        axis : int, optional
            The axis along which the slices lie. By default all elements are shuffled together.
        out : array, optional
            An array of the same shape for the result. It may be `x`.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array.

        Raises
        ------
        ValueError
            If `axis` is out of range.

        See Also
        --------
        permutation : One order for all the slices.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.permuted([[0, 1, 2, 3], [0, 1, 2, 3]], axis=1)
        array([[2, 0, 1, 3],
               [3, 1, 0, 2]])
        """
        return permute_lines(self._state, x, axis, out, cuda_stream)

    @add_shared_docs(STREAM_DOCS)
    def shuffle(self, x: Population, axis: int = 0, *, cuda_stream: CudaStreamLike = None) -> None:
        """Put the items of a list or an array in a uniformly random order, in place.

        The order is the one that `permutation` gives at the same offset.

        Parameters
        ----------
        x : array or MutableSequence
            The items.
        axis : int, default 0
            The axis of `x` that indexes the items.

        Raises
        ------
        TypeError
            If `x` is neither an array nor a mutable sequence.
        ValueError
            If `x` is a read-only array, or `axis` is out of range.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> letters = list("abcde")
        >>> rng.shuffle(letters)
        >>> letters
        ['d', 'c', 'b', 'a', 'e']
        """
        state = self._state
        # Two frequent cases are inline, because another Python call would add a fifth to them.
        is_plain = axis == 0 and cuda_stream is None and state.batched_keys is None
        if is_plain and type(x) is list:
            load_list_shuffler()(dispatchers.permutation, state, x)
        elif is_plain and type(x) is np.ndarray and x.ndim == 1 and not x.dtype.hasobject:
            with state.lock:
                dispatchers.shuffle(state, None, None, x, None, None, True, 0, False)
        else:
            shuffle_items(state, x, axis, cuda_stream)

    def multinomial(
        self,
        n: Parameter,
        pvals: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> Samples:
        """Draw how many of `n` independent trials fall in each of K categories.

        For counts ``k`` that sum to `n`, the probability mass function is::

            pmf(k) = factorial(n) * prod(pvals**k / factorial(k))

        The cost of a sample does not grow with `n`.

        Parameters
        ----------
        n : int or array_like
            The number of trials, below ``2**63``.
        pvals : array_like, shape (..., K)
            The probability of each category. The last category receives 1 minus the sum of the
            others.
        dtype : {int64, int32}, optional
            By default that of `out`, or int64.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array of shape ``(*size, K)``.

        Raises
        ------
        ValueError
            If `n` is negative, an entry of `pvals` is outside [0, 1], or the entries before the
            last sum to more than 1.

        See Also
        --------
        binomial : Two categories.
        categorical : The category of each trial.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.multinomial(100, [0.2, 0.3, 0.5], size=2)
        array([[21, 29, 50],
               [23, 38, 39]])
        """
        return dispatchers.multinomial(
            self._state, size, dtype, out, shard, cuda_stream, check, n, pvals
        )

    def multivariate_hypergeometric(
        self,
        colors: Parameter,
        nsample: Parameter,
        size: Size = None,
        method: str = "marginals",
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> Samples:
        """Draw how many items of each of K kinds are in a sample taken without replacement.

        For counts ``k`` that sum to `nsample`, the probability mass function is::

            pmf(k) = prod(comb(colors, k)) / comb(sum(colors), nsample)

        Parameters
        ----------
        colors : array_like of ints, shape (..., K)
            The number of items of each kind in the population; fewer than ``10**9`` in all.
        nsample : int or array_like
            The number of items taken.
        method : {"marginals", "count"}, default "marginals"
            Accepted for compatibility with NumPy. Both give the same values.
        dtype : {int64, int32}, optional
            By default that of `out`, or int64.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array of shape ``(*size, K)``.

        Raises
        ------
        ValueError
            If a count is negative, or `nsample` exceeds the population.

        See Also
        --------
        hypergeometric : Two kinds of item.
        multinomial : Sampling with replacement.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.multivariate_hypergeometric([40, 60, 100], 80, size=2)
        array([[17, 23, 40],
               [12, 20, 48]])
        """
        return dispatchers.multivariate_hypergeometric(
            self._state, size, dtype, out, shard, cuda_stream, check, colors, nsample, method
        )

    def dirichlet(
        self,
        alpha: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> Samples:
        """Draw vectors of K non-negative numbers that sum to 1 from a Dirichlet distribution.

        On that simplex, the density is::

            pdf(x) = gamma(sum(alpha)) * prod(x**(alpha - 1) / gamma(alpha))

        The mean is ``alpha / sum(alpha)``.

        Parameters
        ----------
        alpha : array_like, shape (..., K)
            The concentration of each component. A component whose concentration is 0 is 0.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array of shape ``(*size, K)``.

        Raises
        ------
        ValueError
            If an entry of `alpha` is negative or not finite, or is positive and below 1e-305
            (1e-35 in float32 and the half types).

        See Also
        --------
        beta : Two components.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.dirichlet([2, 3, 5], size=2)
        array([[0.1749085 , 0.27025968, 0.55483182],
               [0.28269164, 0.45635763, 0.26095073]])
        """
        return dispatchers.dirichlet(
            self._state, size, dtype, out, shard, cuda_stream, check, alpha
        )

    def multivariate_normal(
        self,
        mean: Parameter,
        cov: Parameter | None = None,
        size: Size = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
        factor: Parameter | None = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> Samples:
        """Draw vectors of D entries from a multivariate normal distribution.

        If `cov` is invertible, the density is::

            pdf(x) = exp(-(x - mean) @ inv(cov) @ (x - mean) / 2) / sqrt(det(2 * pi * cov))

        Each call factors `cov`. To draw from one distribution repeatedly, pass `factor` instead.

        Parameters
        ----------
        mean : array_like, shape (..., D)
            The mean vector.
        cov : array_like, shape (..., D, D), optional
            The covariance matrix: symmetric and positive semidefinite, and possibly singular.
        check_valid : {"warn", "raise", "ignore"}, default "warn"
            An invalid `cov` raises unless this is "ignore". NumPy only warns by default.
        tol : float, default 1e-8
            The tolerance of the tests for symmetry and semidefiniteness.
        method : {"svd", "eigh", "cholesky"}, default "svd"
            Accepted for compatibility with NumPy. Each uses a pivoted Cholesky factorization.
        factor : array_like, shape (..., D, K), optional
            In place of `cov`, a matrix of any rank. The covariance is ``factor @ factor.T``.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array of shape ``(*size, D)``.

        Raises
        ------
        ValueError
            If an entry is not finite, or `cov` is not symmetric and semidefinite up to `tol`.
        TypeError
            Unless exactly one of `cov` and `factor` is given.

        See Also
        --------
        normal, wishart

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.multivariate_normal([0, 10], [[2, 1], [1, 1]], size=2)
        array([[-0.76721285, 10.27355213],
               [ 0.28584948, 10.69679747]])
        >>> rng.multivariate_normal([0, 0], factor=[[1], [2]])
        array([1.87851938, 3.75703875])
        """
        return dispatchers.multivariate_normal(
            self._state,
            size,
            dtype,
            out,
            shard,
            cuda_stream,
            check,
            mean,
            cov,
            check_valid,
            tol,
            method,
            factor,
        )

    def wishart(
        self,
        df: float,
        scale: Parameter,
        size: Size = None,
        *,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
        check: bool = True,
    ) -> Samples:
        """Draw symmetric D x D matrices from a Wishart distribution.

        For an integer `df`, a sample is ``X.T @ X``, where the `df` rows of ``X`` are normal
        vectors with mean 0 and covariance `scale`. The mean is ``df * scale``.

        Parameters
        ----------
        df : float
            The degrees of freedom, above ``D - 1``.
        scale : array_like, shape (..., D, D)
            A symmetric, positive semidefinite matrix.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array of shape ``(*size, D, D)``.

        Raises
        ------
        ValueError
            If `df` is too small, or `scale` is not finite, symmetric and semidefinite.

        See Also
        --------
        chisquare : The case of one dimension.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.wishart(5, [[2, 1], [1, 1]], size=1)
        array([[[9.77795901, 6.94389644],
                [6.94389644, 6.36413032]]])
        """
        return dispatchers.wishart(
            self._state, size, dtype, out, shard, cuda_stream, check, df, scale
        )


class _Options(TypedDict, total=False):
    """The keyword arguments of the functions below that do not affect the type of the result."""

    dtype: DTypeLike
    cuda_stream: CudaStreamLike
    check: bool


class _ProbabilityOptions(_Options, total=False):
    temperature: Parameter
    top_k: Parameter | None
    top_p: Parameter | None
    min_p: Parameter | None
    log: bool


@overload
def compute_token_probabilities(
    logits: Parameter, *, out: OutT, **options: Unpack[_ProbabilityOptions]
) -> OutT: ...
@overload  # precedes the next one because the result's dtype may differ from that of `logits`
def compute_token_probabilities(
    logits: NumPyArray, *, out: None = None, **options: Unpack[_ProbabilityOptions]
) -> NumPyArray: ...
@overload
def compute_token_probabilities(  # type: ignore[overload-overlap]
    logits: ItemsT, *, out: None = None, **options: Unpack[_ProbabilityOptions]
) -> ItemsT: ...
@overload
def compute_token_probabilities(
    logits: Parameter, *, out: None = None, **options: Unpack[_ProbabilityOptions]
) -> NumPyArray: ...
@make_function_traceable
@add_shared_docs(_TOKEN_DOCS, DRAW_DOCS)
def compute_token_probabilities(
    logits: Parameter,
    *,
    temperature: Parameter = 1.0,
    top_k: Parameter | None = None,
    top_p: Parameter | None = None,
    min_p: Parameter | None = None,
    log: bool = False,
    dtype: DTypeLike = None,
    out: Array | None = None,
    cuda_stream: CudaStreamLike = None,
    check: bool = True,
) -> Samples:
    """Compute the distribution from which `Generator.categorical` draws.

    The settings apply in the order of the signature, and each is a number or has one entry for
    each row. The result has the same bits on every device.

    Parameters
    ----------
    logits : array_like, shape (..., V)
        Unnormalized log probabilities.
    log : bool, default False
        Whether to return logarithms. They are computed directly, and so do not underflow.
    dtype : dtype, optional
        A float type. By default that of `out`, or else the type of the arithmetic: float32 for
        logits that are floats of at most 32 bits, and float64 for others.
    check : bool, default True
        Whether an invalid row raises. If False, the host does not wait for a GPU, and the row's
        results are NaN.

    Returns
    -------
    array, shape (..., V)
        `out`, or a new array with the library and the device of `logits`.

    Raises
    ------
    ValueError
        If a row has a NaN, ``+inf`` or only ``-inf``, or a setting is out of range.

    See Also
    --------
    Generator.draw_tokens : The log probabilities of only the drawn tokens.

    Examples
    --------
    >>> isorand.compute_token_probabilities(np.log([1, 4, 2, 2]), top_k=2)
    array([0.  , 0.5 , 0.25, 0.25])
    """
    return compute_probabilities(
        dtype, out, cuda_stream, check, logits, temperature, top_k, top_p, min_p, log
    )


@overload
def multinomial_counts(
    cdf: Parameter, uniforms: Parameter, *, out: OutT, **options: Unpack[_Options]
) -> OutT: ...
@overload
def multinomial_counts(
    cdf: Parameter, uniforms: NumPyArray, *, out: None = None, **options: Unpack[_Options]
) -> NumPyArray: ...
@overload
def multinomial_counts(
    cdf: Parameter, uniforms: ItemsT, *, out: None = None, **options: Unpack[_Options]
) -> ItemsT: ...
@overload
def multinomial_counts(
    cdf: Parameter, uniforms: Parameter, *, out: None = None, **options: Unpack[_Options]
) -> Samples: ...
@hide_from_dynamo
@add_shared_docs(DRAW_DOCS)
def multinomial_counts(
    cdf: Parameter,
    uniforms: Parameter,
    *,
    dtype: DTypeLike = None,
    out: Array | None = None,
    cuda_stream: CudaStreamLike = None,
    check: bool = True,
) -> Samples:
    """Count given uniform samples by category.

    A uniform ``u`` belongs to category ``k`` if ``cdf[k - 1] <= u < cdf[k]``. One at or above the
    end of `cdf` belongs to the last category that has any probability. The leading axes of `cdf`
    and `uniforms` broadcast.

    Parameters
    ----------
    cdf : array_like, shape (..., K)
        The cumulative probabilities of the categories.
    uniforms : array_like, shape (..., N)
        Numbers in [0, 1].
    dtype : {int64, int32}, optional
        By default that of `out`, or int64.

    Returns
    -------
    array
        `out` if it is given, and otherwise a new array of shape ``(..., K)``, with the library and
        device of `uniforms`.

    Raises
    ------
    ValueError
        If `cdf` decreases or does not end at 1, or a uniform is outside [0, 1].

    See Also
    --------
    Generator.multinomial : Draws the counts directly.

    Examples
    --------
    >>> isorand.multinomial_counts([0.5, 1], [0.1, 0.5, 0.9])
    array([1, 2])
    """
    placement = get_array_placement(uniforms if arrays.get_array_adapter(uniforms) else cdf)
    state = GeneratorState(Settings("numpy", CPU, "float64", None))
    return dispatchers.multinomial_counts(
        state, None, dtype, out, None, cuda_stream, check, cdf, uniforms, placement
    )
