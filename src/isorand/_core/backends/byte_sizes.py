"""Parsing sizes such as "500 MB"."""

import math
import re

_PREFIXES = "kmgt"
_SIZE_PATTERN = re.compile(
    r"(?P<number>(\d+(_\d+)*\.?\d*|\.\d+)(e\+?\d{1,2})?)\s*"
    rf"((?P<prefix>[{_PREFIXES}])(?P<suffix>|i|b|ib)|b|bytes?|)"
)


def parse_byte_size(text: str, name: str) -> float:
    """Return a number of bytes, or infinity. As for `du`, KB is 1000, and K and KiB are 1024."""
    normalized = text.strip().lower()
    if normalized in ("unlimited", "inf", "infinity"):
        return math.inf
    if not (match := _SIZE_PATTERN.fullmatch(normalized)):
        raise ValueError(
            f"{name} must be 'unlimited' or a size such as 500MB, 1.5GiB or 0; got {text!r:.80}"
        )
    exponent = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
    unit: int = (1000 if match["suffix"] == "b" else 1024) ** exponent
    return float(match["number"]) * unit
