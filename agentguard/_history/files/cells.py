"""How single values are spelled in a CSV file."""

import math
import re
from unicodedata import normalize
from urllib.parse import quote, unquote

from agentguard._history.rows import LONGEST, OUTCOMES

FEATURE_PREFIX = "f_"

_UNKNOWN = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"))
_FLAGS = {"true": True, "false": False}
_FORMULA_OR_PADDED = re.compile(r"'*[=+\-@\s]|.*\s\Z", re.DOTALL)
_OUTCOMES = {
    word: outcome
    for outcome, words in {
        "ok": "ok success successful succeeded pass passed done complete completed finished true unset 0 101",
        "error": "error errored err fail failed failure false",
        "timeout": "timeout timedout deadlineexceeded 124 408 504",
        "cancelled": "cancelled canceled aborted killed interrupted skipped",
    }.items()
    for word in words.split()
}


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        raise ValueError("write a plain number such as 1234.5, with no unit") from None


def seconds(cell: str) -> float:
    value = _number(cell)
    if not 0 <= value < LONGEST:
        raise ValueError(f"it must be a length of time, from zero to {LONGEST:g} seconds")
    return value


def amount(cell: str) -> float | None:
    """Read a number that may be unknown, which logs also write as a negative one."""
    if cell.lower() in _UNKNOWN:
        return None
    value = _number(cell)
    return value if value >= 0 else None


def size(cell: str) -> float | None:
    value = amount(cell)
    return None if value == math.inf else value


def whole(cell: str) -> int:
    value = _number(cell)
    if not value.is_integer():
        raise ValueError("it must be a whole number")
    return int(value)


def flag(cell: str) -> bool:
    if cell.lower() not in ("true", "false", "1", "0"):
        raise ValueError("it must be true or false")
    return cell.lower() in ("true", "1")


def outcome(cell: str) -> str:
    """Read a word, an HTTP status or an exit code."""
    word = re.sub(r"[\s_-]|\.0?$", "", cell.lower())
    if word in _OUTCOMES:
        return _OUTCOMES[word]
    if word.isdecimal():
        return "ok" if 200 <= int(word) < 400 else "error"
    raise ValueError(f"it must be one of {', '.join(OUTCOMES)}; --column outcome= leaves the column out")


def tidy(value: str) -> str:
    """Make names that look alike equal: macOS may save accents apart, and web pages give no-break spaces."""
    return normalize("NFC", value).replace("\u00a0", " ")


def text(cell: str) -> str:
    """Undo ``guarded``."""
    return cell[1:] if cell.startswith("'") and guarded(cell[1:]) == cell else tidy(cell)


def guarded(value: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula, or that reading would change."""
    return "'" + value if _FORMULA_OR_PADDED.match(value) or tidy(value) != value else value


def feature_heading(name: str) -> str:
    """A header is one line, and its cells are trimmed."""
    return FEATURE_PREFIX + re.sub(r"[%\r\n]|\s\Z", lambda match: quote(match[0]), name)


def feature_name(heading: str) -> str:
    return unquote(heading.removeprefix(FEATURE_PREFIX))


def feature(cell: str) -> float | str | bool | None:
    if cell.startswith("'"):
        return cell[1:] if _needs_apostrophe(cell[1:]) else cell
    try:
        value = float(cell)
    except ValueError:
        word = cell.lower()
        return None if word in _UNKNOWN and word != "none" else _FLAGS.get(word, tidy(cell))
    if "_" in cell:  # float() takes 2024_01 for a number
        return cell
    return value if math.isfinite(value) else None


def feature_cell(value: float | str | bool | None) -> str:
    """Spell a feature so that ``feature`` gives it back with its type."""
    if isinstance(value, str):
        return "'" + value if _needs_apostrophe(value) else value
    return "" if value is None else repr(value).lower().removesuffix(".0")


def _needs_apostrophe(value: str) -> bool:
    bare = value.lstrip("'")
    return bool(_FORMULA_OR_PADDED.match(bare)) or feature(bare) != bare
