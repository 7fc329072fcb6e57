"""The interface between a cuRAND generator and the state of its engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from isorand._core.dispatch.sequences import DrawRequest
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT
from isorand._core.runtime.generator_state import GeneratorState
from isorand.curand.kinds import Kind

# (state, size, out, cuda_stream, two real parameters) -> samples
Draw: TypeAlias = Callable[[GeneratorState, Any, Any, int | None, Any, Any], Any]


def get_max_offset(kind: Kind) -> int:
    return 2**32 if kind.is_quasi_random and not kind.is_64_bit else MAX_POSITION_COUNT


class EngineState(ABC):
    """The caller must hold the generator's lock. A call that raises changes nothing."""

    def __init__(self, kind: Kind) -> None:
        self._kind, self._max_offset = kind, get_max_offset(kind)

    @abstractmethod
    def get_offset(self) -> int:
        """Return the number of words used, or for a Sobol kind the number of points."""

    @abstractmethod
    def advance_offset(self, increment: int) -> None: ...

    @abstractmethod
    def create_draw(self, request: DrawRequest) -> Draw:
        """Return the function that runs `request`, which is not empty, and advances this state."""

    @abstractmethod
    def encode_state(self) -> dict[str, object]:
        """Return the entry "lanes" of the generator's saved state."""

    @abstractmethod
    def restore_state(self, offset: int, saved: Mapping[str, Any]) -> None:
        """Load the result of `encode_state` into a new instance."""

    def compute_increment(self, request: DrawRequest) -> int:
        """Return what `request` would add to the offset."""
        return request.element_count

    def validate_increment(self, request: DrawRequest) -> None:
        if self.get_offset() + self.compute_increment(request) > self._max_offset:
            raise self._create_overflow_error(request)

    def _create_overflow_error(self, request: DrawRequest) -> OverflowError:
        draw = f"size {request.element_count} at offset {self.get_offset()}"
        return OverflowError(f"{draw} runs past the end of {self._kind}")
