"""Sobol' points."""

from collections.abc import Mapping
from typing import Any, Unpack, overload

import numpy as np

from isorand._core.dispatch.points import PointTable
from isorand._core.dtypes import DType
from isorand._core.engines import sobol
from isorand._core.validation import validate_integer
from isorand._docstrings import DRAW_DOCS, SETTINGS_DOCS, add_shared_docs
from isorand._type_variables import (
    ArrayNamespace,
    ArrayT,
    CpuDevice,
    NumPyArray,
    NumPyNamespace,
    OutT,
)
from isorand.qmc._arguments import ENGINE_DOCS, POINT_DOCS, DrawOptions, EngineOptions
from isorand.qmc.engine import QMCEngine
from isorand.typing import Array, CudaStreamLike, Device, DTypeLike, Index, Namespace, Samples, Seed


@add_shared_docs(ENGINE_DOCS, SETTINGS_DOCS)
class Sobol(QMCEngine[ArrayT]):
    """Sobol's low-discrepancy sequence, with Joe and Kuo's direction numbers.

    The points are balanced when their number is a power of two. Unscrambled, they equal SciPy's.

    Parameters
    ----------
    d : int
        The number of dimensions, at most 21,201.
    scramble : bool, default True
        Whether to apply a random linear map to the binary digits, and then a digital shift.
    bits : int, optional
        The number of binary digits of a coordinate, 64 by default and at most. The sequence has
        ``2**bits`` points.

    Examples
    --------
    >>> from isorand import qmc
    >>> qmc.Sobol(2, rng=42).random(2)
    array([[0.92047668, 0.23704164],
           [0.46604421, 0.57170819]])
    """

    MAXDIM = sobol.MAX_DIMENSIONS
    _NAME = "sobol"

    @overload
    def __init__(
        self,
        d: int,
        *,
        bits: int | None = None,
        xp: ArrayNamespace[ArrayT],
        device: Device = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Sobol[NumPyArray]",
        d: int,
        *,
        bits: int | None = None,
        xp: NumPyNamespace = np,
        device: CpuDevice = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Sobol[Any]",
        d: int,
        *,
        bits: int | None = None,
        xp: Namespace = np,
        device: Device = None,
        **options: Unpack[EngineOptions],
    ) -> None: ...
    def __init__(
        self,
        d: int,
        *,
        scramble: bool = True,
        bits: int | None = None,
        rng: Seed = None,
        optimization: None = None,
        seed: Seed = None,
        xp: object = np,
        device: Device = None,
        dtype: DTypeLike = "float64",
    ) -> None:
        design = {"d": d, "scramble": scramble, "bits": 64 if bits is None else bits}
        super().__init__(design, optimization, rng, seed, xp, device, dtype)

    def _validate_design(self, design: Mapping[str, Any]) -> dict[str, Any]:
        return super()._validate_design(design) | {
            "bits": validate_integer(design["bits"], "bits", 1, 64)
        }

    @property
    def bits(self) -> int:
        """The bits of a coordinate; there are 2**bits points."""
        return int(self._design["bits"])

    @property
    def maxn(self) -> int:
        """The number of points: 2**bits."""
        return 1 << self.bits

    def _select_parameters(self, n: int, method_name: str, dtype: DType) -> tuple[float, float]:
        half_step = 0.5 / self.maxn
        # Quantiles of a coarse grid have mean 0 and equal tails only at the midpoints of its steps.
        shift = half_step if self.scramble and self.bits < 32 else 0
        return half_step, shift

    def _build_table(self, dimensions: list[int], is_64_bit: bool) -> PointTable:
        dimension_count = max(dimensions) + 1
        if self.scramble:
            table = sobol.build_scrambled_table(
                self._create_scrambling_generator().bits((dimension_count, 65), "uint64")
            )
        else:
            table = sobol.build_unscrambled_table(dimension_count)
        table = table[:, dimensions] >> 64 - self.bits << 64 - self.bits
        if is_64_bit and self.bits > 32:
            return PointTable.from_array(sobol.Sobol64Sequence, table)
        return PointTable.from_array(sobol.Sobol32Sequence, (table >> 32).astype(np.uint32))

    @overload
    def random_base2(self, m: int, *, out: OutT, **options: Unpack[DrawOptions]) -> OutT: ...
    @overload
    def random_base2(
        self, m: int, *, out: None = None, **options: Unpack[DrawOptions]
    ) -> ArrayT: ...
    @add_shared_docs(POINT_DOCS, DRAW_DOCS)
    def random_base2(
        self,
        m: int,
        *,
        workers: int | None = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Draw the next ``2**m`` points, which keeps the sequence balanced.

        Parameters
        ----------
        m : int
            The base-2 logarithm of the number of points.

        Returns
        -------
        array
            `out` if it is given, and otherwise a new array of shape ``(2**m, d)``.

        Raises
        ------
        ValueError
            If the total number of points would not be a power of two.

        Examples
        --------
        >>> from isorand import qmc
        >>> qmc.Sobol(2, scramble=False).random_base2(1)
        array([[0. , 0. ],
               [0.5, 0.5]])
        """
        n = 1 << validate_integer(m, "m", 0, 62)
        with self._lock:
            total = self.num_generated + n
            if total & (total - 1):
                raise ValueError(
                    f"{self.num_generated} points and 2**{m} more make {total}, which is no power "
                    "of two, so they would not be balanced; `random` accepts any n"
                )
            return self._draw_points("random", n, workers, dtype, out, shard, cuda_stream)
