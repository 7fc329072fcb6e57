"""Bindings: the 64-bit words of one call, which relocations copy into a plan's argument blocks."""

import ctypes
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from isorand._core.kernels.argument_block import NO_ERROR_INDEX, get_float_bits
from isorand._core.symbolic.integers import is_symbolic

MAX_PARAMETER_COUNT = 23


class Slot(IntEnum):
    """The index of each word in the bindings. The first five are an `OffsetReservation`."""

    KEY = 0
    C3 = 1
    OFFSET = 2
    OFFSET_INCREMENT = 3  # also the element count of a size-generic plan
    IS_RESERVED = 4
    OUT = 5
    WORKSPACE = 6
    BATCHED_KEYS = 7
    CUDA_STREAM = 8
    ERROR_ADDRESS = 9  # where a checked kernel records the lowest invalid index
    HOST_ERROR_FLAG = 10  # on a GPU: the address of a host word that such a kernel sets
    ERROR_INDEX = 11  # on a CPU: the word that ERROR_ADDRESS points to
    FAILED_LAUNCH = 12  # written by `execute_plan`
    FIRST_PARAMETER = 13  # two words each: an address, a float64 or a 128-bit integer


BINDING_COUNT = Slot.FIRST_PARAMETER + 2 * MAX_PARAMETER_COUNT
Bindings: Any = ctypes.c_uint64 * BINDING_COUNT


@dataclass(frozen=True, slots=True)
class Reference:
    """The word `bindings[slot] + addend`, which is unknown until the plan is executed."""

    slot: int
    addend: int = 0

    def __add__(self, addend: int) -> "Reference":
        return Reference(self.slot, self.addend + addend)


@dataclass(frozen=True, slots=True)
class RealReference(Reference):
    """A scalar parameter that is a float64."""


@dataclass(frozen=True, slots=True)
class IntegerReference(Reference):
    """A scalar parameter that is a 128-bit integer. As a single word, it is its low half."""


Word: TypeAlias = int | Reference


def resolve_word(word: Word, bindings: Any) -> int:
    return int(bindings[word.slot]) + word.addend if isinstance(word, Reference) else word


def get_parameter_slot(parameter_index: int) -> int:
    return Slot.FIRST_PARAMETER + 2 * parameter_index


def encode_scalar(value: float | Reference, is_integer: bool) -> tuple[Word, ...]:
    """Return the words from which `ArgumentReader.read_scalar` reads `value`."""
    if isinstance(value, IntegerReference):
        return (value, Reference(value.slot + 1)) if is_integer else (value,)
    if isinstance(value, Reference):
        return (value, 0) if is_integer else (value,)
    if not is_integer:
        return (get_float_bits(value),)
    integer: Any = value if is_symbolic(value) else int(value)
    return integer, integer >> 64


def create_bindings() -> Any:
    bindings = Bindings()
    bindings[Slot.ERROR_INDEX] = NO_ERROR_INDEX
    return bindings
