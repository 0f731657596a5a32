"""The time left and the spending, as entries in ``_meta``. The trace travels beside them, put there by mcp itself."""

import math
from collections.abc import Mapping
from typing import Any

TIMEOUT_KEY = "agentguard/timeout-ms"
CAPS_KEY = "agentguard/caps"
SPENT_KEY = "agentguard/spent"
_MOST_MILLISECONDS = 10**15


def entries_for(seconds: float) -> dict[str, int]:
    """Rounded up, so that the caller meets its own expiry before the server's answer to it."""
    return {TIMEOUT_KEY: math.ceil(seconds * 1000)} if seconds * 1000 < _MOST_MILLISECONDS else {}


def seconds_in(meta: Mapping[str, Any] | None) -> float:
    """``math.inf`` if the entry is missing or malformed."""
    milliseconds = amount((meta or {}).get(TIMEOUT_KEY))
    return math.inf if milliseconds is None else milliseconds / 1000


def amount(value: object) -> float | None:
    """A peer's number, if it is one that a time or a count can be."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _MOST_MILLISECONDS:
        return float(value)
    return None
