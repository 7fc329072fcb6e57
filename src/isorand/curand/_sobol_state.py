"""The state of the Sobol kinds. The offset counts points, and a draw is dimension-major."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from isorand._core.arrays.conversion import convert_scalar
from isorand._core.dispatch.points import PointDraw, PointTable, create_point_draw
from isorand._core.dispatch.sequences import DrawRequest
from isorand._core.distributions.discrete.distribution import MAX_INVERSION_VARIANCE
from isorand._core.engines import sobol
from isorand._core.operations.curand.conversions import create_word_converter
from isorand._core.runtime.generator_state import GeneratorState
from isorand.curand._engine_state import Draw, EngineState
from isorand.curand.kinds import Kind
from isorand.generator import Generator
from isorand.typing import Size

MAX_DIMENSIONS = 20_000
_SCRAMBLING_SEED = 0


def _get_word_dtype(kind: Kind) -> np.dtype[Any]:
    return np.dtype("<u8" if kind.is_64_bit else "<u4")


def _create_point_table(kind: Kind, rows: np.ndarray) -> PointTable:
    return PointTable.from_array(
        sobol.Sobol64Sequence if kind.is_64_bit else sobol.Sobol32Sequence,
        rows.astype(_get_word_dtype(kind)),
    )


@lru_cache(maxsize=16)
def _build_default_table(kind: Kind, dimension_count: int) -> PointTable:
    if kind.is_scrambled:
        rows = sobol.build_scrambled_table(
            Generator(_SCRAMBLING_SEED).bits((dimension_count, 65), "uint64")
        )
    else:
        rows = sobol.build_unscrambled_table(dimension_count)
    return _create_point_table(kind, rows if kind.is_64_bit else rows >> 32)


def validate_user_tables(
    kind: Kind, direction_vectors: npt.ArrayLike | None, scramble_constants: npt.ArrayLike | None
) -> np.ndarray | None:
    """Return one row for each dimension: its direction vectors, then its scramble constant."""
    if direction_vectors is None and scramble_constants is None:
        return None
    if not kind.is_scrambled or direction_vectors is None or scramble_constants is None:
        raise ValueError(
            "direction_vectors and scramble_constants must be given together, for a scrambled kind"
        )
    word_dtype, bits = _get_word_dtype(kind), 8 * _get_word_dtype(kind).itemsize
    vectors, constants = (
        x if isinstance(x, np.ndarray) else np.array(x, word_dtype)
        for x in (direction_vectors, scramble_constants)
    )
    if vectors.dtype != word_dtype or constants.dtype != word_dtype:
        raise TypeError(
            f"the tables of {kind} must be {word_dtype}; got {vectors.dtype} and {constants.dtype}"
        )
    if constants.ndim != 1 or vectors.shape != (len(constants), bits):
        shapes = f"{vectors.shape} and {constants.shape}"
        raise ValueError(
            f"the tables of {kind} must have shapes (d, {bits}) and (d,); got {shapes}"
        )
    return np.column_stack([vectors, constants])


def encode_tables(tables: np.ndarray | None) -> str | None:
    return None if tables is None else base64.b64encode(tables.tobytes()).decode()


def decode_tables(kind: Kind, text: str | None) -> np.ndarray | None:
    if text is None:
        return None
    if not kind.is_scrambled:
        raise ValueError(f"{kind} has no tables")
    words = np.frombuffer(base64.b64decode(text, validate=True), _get_word_dtype(kind))
    return words.reshape(-1, 8 * words.itemsize + 1)


class SobolState(EngineState):
    def __init__(self, kind: Kind, dimension_count: int, user_tables: np.ndarray | None) -> None:
        super().__init__(kind)
        self._offset = 0
        if user_tables is None:
            self._table = _build_default_table(kind, dimension_count)
            return
        if dimension_count > len(user_tables):
            raise ValueError(
                f"the tables have {len(user_tables)} dimensions; got dimensions={dimension_count}"
            )
        selected = user_tables[:dimension_count]
        rows = np.zeros((sobol.TABLE_ROW_COUNT, dimension_count), selected.dtype)
        rows[1 : selected.shape[1]], rows[-1] = selected[:, :-1].T, selected[:, -1]
        self._table = _create_point_table(kind, rows)

    def get_offset(self) -> int:
        return self._offset

    def advance_offset(self, increment: int) -> None:
        self._offset += increment

    def compute_increment(self, request: DrawRequest) -> int:
        return request.element_count // self._table.dimension_count

    def _create_point_draw(self, request: DrawRequest) -> PointDraw:
        return create_point_draw(request, self._table, create_word_converter, is_point_major=False)

    def _create_poisson_draw(self, request: DrawRequest) -> PointDraw:
        large_method = request.method._replace(name="large_poisson")
        draw_small = self._create_point_draw(request)
        draw_large = self._create_point_draw(replace(request, method=large_method))
        element_count = float(request.element_count)

        def draw_counts(
            state: GeneratorState,
            index: int,
            size: Size,
            out: Any,
            cuda_stream: int | None,
            lam: object,
            _: object,
        ) -> Any:
            lam = convert_scalar(lam, "lam")
            draw = draw_large if lam > MAX_INVERSION_VARIANCE else draw_small
            return draw(state, index, size, out, cuda_stream, lam, element_count)

        return draw_counts

    def create_draw(self, request: DrawRequest) -> Draw:
        is_poisson = request.method.name == "poisson"
        draw_points = (self._create_poisson_draw if is_poisson else self._create_point_draw)(
            request
        )
        point_count = self.compute_increment(request)
        max_index = self._max_offset - point_count

        def draw_samples(
            state: GeneratorState,
            size: Size,
            out: Any,
            cuda_stream: int | None,
            first_parameter: object,
            second_parameter: object,
        ) -> Any:
            index = self._offset
            if index > max_index:
                raise self._create_overflow_error(request)
            samples = draw_points(
                state, index, size, out, cuda_stream, first_parameter, second_parameter
            )
            self._offset = index + point_count
            return samples

        return draw_samples

    def encode_state(self) -> dict[str, object]:
        return {}

    def restore_state(self, offset: int, saved: Mapping[str, Any]) -> None:
        self._offset = offset
