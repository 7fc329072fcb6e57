"""Generator kinds and orderings, by name or by cuRAND's numbers."""

import re
from enum import StrEnum
from typing import Any, Self

from isorand._core.validation import validate_integer

_PREFIX = re.compile(r"^(curand_)?(rng_|ordering_)?(pseudo_|quasi_)?")


class _NumberedEnum(StrEnum):
    number: int

    def __new__(cls, name: str, number: int) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.number = name, number
        return member


class Kind(_NumberedEnum):
    """cuRAND's generator types. Each equals its name, and has cuRAND's value as its ``number``.

    Examples
    --------
    >>> from isorand import curand
    >>> {kind.value: kind.number for kind in curand.Kind if not kind.is_quasi_random}
    {'default': 100, 'xorwow': 101, 'mrg32k3a': 121, 'mtgp32': 141, 'philox4_32_10': 161}
    """

    DEFAULT = "default", 100
    XORWOW = "xorwow", 101
    MRG32K3A = "mrg32k3a", 121
    MTGP32 = "mtgp32", 141
    PHILOX4_32_10 = "philox4_32_10", 161
    SOBOL32 = "sobol32", 201
    SCRAMBLED_SOBOL32 = "scrambled_sobol32", 202
    SOBOL64 = "sobol64", 203
    SCRAMBLED_SOBOL64 = "scrambled_sobol64", 204

    @property
    def is_quasi_random(self) -> bool:
        """Whether it is a Sobol kind, which has dimensions and no seed."""
        return self.number > 200

    @property
    def is_64_bit(self) -> bool:
        """Whether `bits` gives uint64."""
        return self.number > 202

    @property
    def is_scrambled(self) -> bool:
        """Whether it is a scrambled Sobol kind."""
        return self.startswith("scrambled")


class Ordering(_NumberedEnum):
    """cuRAND's orderings. Each equals its name, and has cuRAND's value as its ``number``.

    Examples
    --------
    >>> from isorand import curand
    >>> {ordering.value: ordering.number for ordering in curand.Ordering}
    {'best': 100, 'default': 101, 'seeded': 102, 'legacy': 103, 'dynamic': 104}
    """

    BEST = "best", 100
    DEFAULT = "default", 101
    SEEDED = "seeded", 102
    LEGACY = "legacy", 103
    DYNAMIC = "dynamic", 104


def _create_alias_table(members: type[_NumberedEnum]) -> dict[Any, Any]:
    return {key: member for member in members for key in (member.value, member.number)}


_KINDS = _create_alias_table(Kind) | {200: Kind.SOBOL32, "quasi_default": Kind.SOBOL32}
_ORDERINGS = _create_alias_table(Ordering) | {201: Ordering.DEFAULT}


def _parse_member(value: object, argument_name: str, aliases: dict[Any, Any]) -> Any:
    if isinstance(value, str):
        name = value.strip().lower().replace("-", "_")
        member = aliases.get(name.removeprefix("curand_rng_")) or aliases.get(_PREFIX.sub("", name))
    else:
        member = aliases.get(validate_integer(value, argument_name))
    if member is None:
        names = ", ".join(dict.fromkeys(aliases.values()))
        raise ValueError(
            f"{argument_name} must be one of {names}, or cuRAND's number for it; got {value!r}"
        )
    return member


def parse_kind(value: object) -> Kind:
    kind: Kind = _parse_member(value, "kind", _KINDS)
    return kind


def parse_ordering(value: object, kind: Kind) -> Ordering:
    ordering: Ordering = _parse_member(value, "ordering", _ORDERINGS)
    if kind.is_quasi_random and ordering is not Ordering.DEFAULT:
        raise ValueError(f"{kind} has only the default ordering; got {ordering}")
    if ordering is Ordering.SEEDED and kind not in (Kind.DEFAULT, Kind.XORWOW):
        raise ValueError(f"only xorwow has the seeded ordering; got kind {kind}")
    return ordering
