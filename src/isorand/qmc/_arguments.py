"""The documentation and the types of the arguments that the engines share."""

from typing import TypedDict

from isorand.typing import CudaStreamLike, DTypeLike, Index, Seed

ENGINE_DOCS = """
    Parameters
    ----------
    rng : int, array_like, SeedSequence, BitGenerator or Generator, optional
        The seed of the randomization. An isorand generator spawns a child for it.
    optimization : None
        Accepted for compatibility with SciPy. It must be None.
    seed : int, array_like, SeedSequence, BitGenerator or Generator, optional
        Another name for `rng`.

    Raises
    ------
    ValueError
        If an argument is out of range, or `optimization` is not None.
    TypeError
        If both `rng` and `seed` are given.
    """
POINT_DOCS = """
    Parameters
    ----------
    n : int, optional
        The number of points; by default as many as `out` holds, or 1.
    workers : int, optional
        The maximum number of CPU threads; by default one for each available core.

    Returns
    -------
    array
        `out` if it is given, and otherwise a new array of shape ``(n, d)``.

    Raises
    ------
    ValueError
        If the sequence has too few points left.
    CaptureError
        If a CUDA graph is being captured.
    """


class EngineOptions(TypedDict, total=False):
    """The keyword arguments of an engine that do not affect its array type."""

    scramble: bool
    optimization: None
    rng: Seed
    seed: Seed
    dtype: DTypeLike


class DrawOptions(TypedDict, total=False):
    """The keyword arguments of a draw that do not affect the type of its result."""

    workers: int | None
    dtype: DTypeLike
    shard: Index
    cuda_stream: CudaStreamLike
