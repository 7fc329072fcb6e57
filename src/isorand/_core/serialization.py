"""The format of state dictionaries. Each starts with a format version and an engine name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from isorand._core.validation import validate_integer

STATE_VERSION = 1


def create_state_dict(engine: str, **fields: object) -> dict[str, Any]:
    """Pass large integers as strings or 32-bit words, which every JSON parser reads exactly."""
    return {"version": STATE_VERSION, "engine": engine, **fields}


def parse_large_integer(value: object, field_name: str, max_value: int) -> int:
    """Parse an integer or a decimal string. Reject a float: a JSON parser may have rounded it."""
    if not isinstance(value, str | Integral):
        raise TypeError(f"{field_name} must be an integer or a decimal string; got {value!r:.80}")
    return validate_integer(int(value), field_name, 0, max_value)


@contextmanager
def validate_state_dict(state: object, engine: str) -> Iterator[None]:
    """Check `version` and `engine`, and report errors in the `with` block as a malformed state."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict; got {type(state).__name__}")
    version = state.get("version")
    if (version, state.get("engine")) != (STATE_VERSION, engine):
        actual = f"version {version!r} of engine {state.get('engine')!r}"
        hint = ", which needs a newer isorand" * (
            isinstance(version, int) and version > STATE_VERSION
        )
        raise ValueError(
            f"state must be version {STATE_VERSION} of engine {engine!r}; got {actual}{hint}"
        )
    try:
        yield
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"missing key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"state is malformed: {reason}") from None
