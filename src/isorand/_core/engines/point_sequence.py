"""The interface between quasi-random sequences and the kernels that generate their points."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

from isorand._core.dsl import Type, Value
from isorand._core.engines.counter_layout import PhiloxStream

# Maps a row index to that row of the sequence's table, at each lane's dimension.
TableReader: TypeAlias = Callable[[Value | int], Value]


class PointSequence(ABC):
    """A quasi-random sequence. Each lane generates one dimension, at a stride of 2^log2_stride."""

    table_type: ClassVar[Type]
    # Whether a CPU has enough registers to run the sequence at the largest lane count.
    has_low_register_pressure = False

    def __init__(
        self, stream: PhiloxStream[Value], log2_stride: Value, parameters: Sequence[Value]
    ) -> None:
        self.stream, self.log2_stride, self.parameters = stream, log2_stride, parameters

    @abstractmethod
    def initialize_state(self, index: Value, read_table: TableReader) -> Sequence[Value]:
        """Return the state at each lane's point `index`.

        If the state will be advanced, the lanes' indices may differ only below bit `log2_stride`.
        """

    @abstractmethod
    def advance_state(
        self, state: Sequence[Value], read_table: TableReader
    ) -> tuple[Sequence[Value], Value]:
        """Return the next state, and the coordinate of `state`: a word, or a float64 in [0, 1)."""
