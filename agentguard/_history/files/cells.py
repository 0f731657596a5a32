"""How single values are spelled in a CSV file."""

import math
import re
from datetime import UTC, datetime
from urllib.parse import quote, unquote

from agentguard._history.rows import LONGEST, OUTCOMES

FEATURE_PREFIX = "f_"

_UNKNOWN = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"))
_FLAGS = {"true": True, "false": False}
_YEAR_FIRST = re.compile(r"^(\d{4})[/.](\d\d)[/.](\d\d)")
_FORMULA_OR_PADDED = re.compile(r"'*[=+\-@\s]|.*\s\Z", re.DOTALL)
_YEAR_3000 = 32_503_680_000


def moment(cell: str) -> float:
    """Read ISO 8601, which is UTC unless it says otherwise, or Unix time in seconds, ms, µs or ns."""
    try:
        if cell[4:5] == "-":
            return _iso(cell.removesuffix("UTC").rstrip())
        if _YEAR_FIRST.match(cell):
            return moment(_YEAR_FIRST.sub(r"\1-\2-\3", cell))
        count = float(cell)
        return next(count / unit for unit in (1, 1e3, 1e6, 1e9) if 0 <= count / unit < _YEAR_3000)
    except (ValueError, StopIteration):
        raise ValueError("write it as ISO 8601 (2026-02-04T15:30:00Z) or as Unix time") from None


def _iso(cell: str) -> float:
    parsed = datetime.fromisoformat(cell)
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        raise ValueError("write a plain number such as 1234.5, with no unit or thousands separator") from None


def seconds(cell: str) -> float:
    value = _number(cell)
    if not 0 <= value < LONGEST:
        raise ValueError(f"it must be a number of seconds, from zero to {LONGEST:g}")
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
    word = cell.lower().replace("canceled", "cancelled")
    if word not in OUTCOMES:
        raise ValueError(f"it must be one of {', '.join(OUTCOMES)}")
    return word


def text(cell: str) -> str:
    """Undo ``guarded``."""
    return cell[1:] if cell.startswith("'") and _FORMULA_OR_PADDED.match(cell) else cell


def guarded(value: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula, or that reading would trim."""
    return "'" + value if _FORMULA_OR_PADDED.match(value) else value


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
        return None if word in _UNKNOWN and word != "none" else _FLAGS.get(word, cell)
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
