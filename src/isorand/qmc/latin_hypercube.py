"""Latin hypercube designs."""

import math
from collections.abc import Mapping
from typing import Any, Unpack, overload

import numpy as np

from isorand._core.dispatch.points import PointTable
from isorand._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from isorand._core.engines import latin_hypercube
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT
from isorand._core.kernels.points import Converter
from isorand._core.operations.qmc.conversions import create_latin_converter
from isorand._core.validation import validate_integer
from isorand._docstrings import SETTINGS_DOCS, add_shared_docs
from isorand._type_variables import ArrayNamespace, ArrayT, CpuDevice, NumPyArray, NumPyNamespace
from isorand.qmc._arguments import ENGINE_DOCS, EngineOptions
from isorand.qmc.engine import QMCEngine
from isorand.typing import Device, DTypeLike, Namespace, Seed

# The largest n for which every cell of [0, 1) contains a value of the dtype, in ascending order.
_MAX_CELL_COUNTS = {
    BFLOAT16: 2**8,
    FLOAT16: 2**11,
    FLOAT32: 2**24,
    FLOAT64: latin_hypercube.MAX_POINTS,
}


@add_shared_docs(ENGINE_DOCS, SETTINGS_DOCS)
class LatinHypercube(QMCEngine[ArrayT]):
    """Latin hypercube designs: n points, with one in each of n equal intervals of every axis.

    Each draw is a new design.

    Parameters
    ----------
    d : int
        The number of dimensions, at most ``2**24``.
    scramble : bool, default True
        Whether each point is uniform in its cell. Otherwise it is at the center.
    strength : {1, 2}, default 1
        With 2, n must be the square of a prime p, and `d` at most p + 1. Any two dimensions then
        also have one point in each cell of a p by p grid.

    Examples
    --------
    >>> from isorand import qmc
    >>> qmc.LatinHypercube(2, scramble=False, rng=42).random(4)
    array([[0.125, 0.625],
           [0.375, 0.875],
           [0.625, 0.125],
           [0.875, 0.375]])
    """

    MAXDIM = 2**24
    _NAME = "latin_hypercube"
    _RESTARTS_EACH_DRAW = True

    @overload
    def __init__(
        self,
        d: int,
        *,
        strength: int = 1,
        xp: ArrayNamespace[ArrayT],
        device: Device = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "LatinHypercube[NumPyArray]",
        d: int,
        *,
        strength: int = 1,
        xp: NumPyNamespace = np,
        device: CpuDevice = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "LatinHypercube[Any]",
        d: int,
        *,
        strength: int = 1,
        xp: Namespace = np,
        device: Device = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    def __init__(
        self,
        d: int,
        *,
        scramble: bool = True,
        strength: int = 1,
        optimization: None = None,
        rng: Seed = None,
        seed: Seed = None,
        xp: object = np,
        device: Device = None,
        dtype: DTypeLike = "float64",
    ) -> None:
        design = {"d": d, "scramble": scramble, "strength": strength}
        super().__init__(design, optimization, rng, seed, xp, device, dtype)

    def _validate_design(self, design: Mapping[str, Any]) -> dict[str, Any]:
        strength = validate_integer(design["strength"], "strength", 1, 2)
        return super()._validate_design(design) | {"strength": strength}

    @property
    def maxn(self) -> int:
        """The maximum total of points over all draws. One draw has at most 2**40."""
        return MAX_POSITION_COUNT + 1

    def _build_table(self, dimensions: list[int], is_64_bit: bool) -> PointTable:
        sequence = (
            latin_hypercube.LatinHypercubeSequence
            if self._design["strength"] == 1
            else latin_hypercube.OrthogonalLatinHypercubeSequence
        )
        return PointTable.from_array(sequence, np.array([dimensions], np.uint64))

    def _get_converter_factory(self) -> Converter:
        return create_latin_converter

    def _select_parameters(self, n: int, method_name: str, dtype: DType) -> tuple[float, float]:
        validate_integer(n, "n", 0, latin_hypercube.MAX_POINTS)
        p = math.isqrt(n)
        if self._design["strength"] == 2 and n:
            if p < 2 or p * p != n or any(p % k == 0 for k in range(2, math.isqrt(p) + 1)):
                raise ValueError(f"with strength=2, n must be the square of a prime; got {n}")
            if self.d > p + 1:
                raise ValueError(
                    f"with strength=2 and n={n}, d must be at most {p + 1}; got {self.d}"
                )
        if method_name == "random" and n > _MAX_CELL_COUNTS[dtype]:
            wider_dtype = next(x for x, max_count in _MAX_CELL_COUNTS.items() if n <= max_count)
            raise ValueError(
                f"n must be at most {_MAX_CELL_COUNTS[dtype]} for {dtype} to have a value in every "
                f'cell; got n={n}; use dtype="{wider_dtype}"'
            )
        # float32 coordinates are truncated to multiples of 2**-24; the margin keeps them above 0.
        margin = n * 2**-24 if method_name == "random" and dtype is FLOAT32 else 0
        return n, margin if self.scramble else latin_hypercube.CENTERED_MARGIN
