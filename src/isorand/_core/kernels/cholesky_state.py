"""The workspace in which a matrix of the blocked Cholesky factorization keeps its progress."""

from typing import NamedTuple

from isorand._core.dsl import F64, U64, Value
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dtypes import FLOAT64, UINT64
from isorand._core.kernels.cholesky import Diagonal
from isorand._core.kernels.phases import PhaseCounters
from isorand._core.kernels.rows import Row


class _StateWord(NamedTuple):
    address: Value

    def get_value(self) -> Value:
        return load_value(self.address, U64, align=8)

    def get_flag(self) -> Value:
        return self.get_value() != 0

    def get_float(self) -> Value:
        return load_value(self.address, F64, align=8)

    def set_value(self, value: Value) -> None:
        store_value(self.address, value if value.type == F64 else value.convert_to(U64), align=8)


class AttemptState(NamedTuple):
    """The scalars of one matrix, which persist between launches."""

    is_pending: _StateWord  # whether an attempt is in progress
    is_eliminating: _StateWord  # whether that attempt needs another panel
    has_both_triangles: _StateWord  # of the trailing matrix; if not, only the upper one
    rank: _StateWord
    status: _StateWord
    shift_scale: _StateWord
    is_at_limit: _StateWord
    was_at_limit: _StateWord
    max_variance: _StateWord
    panel_step_count: _StateWord  # the pivots of the latest panel
    phase: _StateWord  # the current kind of phase of a GPU's launch


class TrailingVectors(NamedTuple):
    """Like `Diagonal.ratios`, these have an element for each row of the trailing matrix."""

    variables: Row  # the index in A
    sources: Row  # the index in the previous trailing matrix
    # Copies that a panel works on, so that it can compact the originals.
    panel_variables: Row
    panel_ratios: Row
    panel_deviations: Row


_SCALAR_COUNT = len(AttemptState._fields) + len(PhaseCounters._fields)


def get_phase_counters(workspace: Row) -> PhaseCounters:
    indices = range(len(AttemptState._fields), _SCALAR_COUNT)
    return PhaseCounters._make(map(workspace.get_address, indices))


def count_workspace_words(size: int) -> int:
    """Return the length of one matrix's row of the kernels' `workspace`."""
    return _SCALAR_COUNT + (len(Diagonal._fields) + len(TrailingVectors._fields)) * size


def split_workspace(workspace: Row, size: Value) -> tuple[AttemptState, Diagonal, TrailingVectors]:
    word_count = len(AttemptState._fields)
    state = AttemptState._make(_StateWord(workspace.get_address(i)) for i in range(word_count))
    address = workspace.get_address(_SCALAR_COUNT)
    dtypes = UINT64, UINT64, UINT64, FLOAT64, FLOAT64
    vectors = (Row(address + 8 * size * i, x) for i, x in enumerate(dtypes, len(Diagonal._fields)))
    return state, Diagonal.from_address(address, size), TrailingVectors._make(vectors)
