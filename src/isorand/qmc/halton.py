"""Halton points."""

from typing import Any, Unpack, overload

import numpy as np

from isorand._core.dispatch.points import PointTable
from isorand._core.engines import halton
from isorand._core.platform import default_float_mode
from isorand._docstrings import SETTINGS_DOCS, add_shared_docs
from isorand._type_variables import ArrayNamespace, ArrayT, CpuDevice, NumPyArray, NumPyNamespace
from isorand.qmc._arguments import ENGINE_DOCS, EngineOptions
from isorand.qmc.engine import QMCEngine
from isorand.typing import Device, DTypeLike, Namespace, Seed


@add_shared_docs(ENGINE_DOCS, SETTINGS_DOCS)
class Halton(QMCEngine[ArrayT]):
    """Halton's low-discrepancy sequence: the radical inverse in one prime base for each dimension.

    It has ``2**50`` points, and needs no particular number of them. Unscrambled, they equal
    SciPy's.

    Parameters
    ----------
    d : int
        The number of dimensions, at most 100,000.
    scramble : bool, default True
        Whether to apply a random affine map to each digit.

    Examples
    --------
    >>> from isorand import qmc
    >>> qmc.Halton(2, scramble=False).random(3)
    array([[0.        , 0.        ],
           [0.5       , 0.33333333],
           [0.25      , 0.66666667]])
    """

    MAXDIM = halton.MAX_DIMENSIONS
    _NAME = "halton"

    @overload
    def __init__(
        self,
        d: int,
        *,
        xp: ArrayNamespace[ArrayT],
        device: Device = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Halton[NumPyArray]",
        d: int,
        *,
        xp: NumPyNamespace = np,
        device: CpuDevice = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Halton[Any]",
        d: int,
        *,
        xp: Namespace = np,
        device: Device = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    def __init__(
        self,
        d: int,
        *,
        scramble: bool = True,
        optimization: None = None,
        rng: Seed = None,
        seed: Seed = None,
        xp: object = np,
        device: Device = None,
        dtype: DTypeLike = "float64",
    ) -> None:
        super().__init__({"d": d, "scramble": scramble}, optimization, rng, seed, xp, device, dtype)

    @property
    def maxn(self) -> int:
        """The number of points: 2**50."""
        return halton.MAX_POINTS

    def _build_table(self, dimensions: list[int], is_64_bit: bool) -> PointTable:
        sample_integers = self._create_scrambling_generator().integers if self.scramble else None
        with default_float_mode():
            table = halton.build_table(max(dimensions) + 1, sample_integers)
        return PointTable.from_array(halton.HaltonSequence, table[:, dimensions])
