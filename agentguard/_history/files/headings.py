"""Which column of a table holds what: in our own CSV, in JMeter's, and in GNU parallel's job log."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from agentguard._history.files import cells

LAYOUT: dict[str, tuple[str, Callable[[str], object]]] = {
    "started_at": ("started_at", str),
    "task": ("task", cells.text),
    "tenant": ("tenant", cells.text),
    "size": ("size", cells.size),
    "duration_s": ("duration", cells.seconds),
    "outcome": ("outcome", cells.outcome),
    "requested_s": ("limit", cells.amount),
    "cause": ("cause", cells.text),
    "action": ("action", cells.text),
    "stage": ("stage", cells.text),
    "attempt": ("attempt", cells.whole),
    "run_id": ("run_id", cells.text),
    "priority": ("priority", cells.whole),
    "load": ("load", cells.amount),
    "p50_s": ("p50", cells.amount),
    "p95_s": ("p95", cells.amount),
    "source": ("source", cells.text),
    "pool": ("pool", cells.text),
    "waited_s": ("waited", cells.seconds),
    "hedged": ("hedged", cells.flag),
    "step_origin": ("origin", cells.text),
}
"""For each of our columns: the field that it fills, and how a cell is read. ``Dates`` reads the first."""

REQUIRED = ("started_at", "task", "duration_s")
TIE = "same_start"
"""An export numbers the runs that start together, so that equal ones are not taken for repeats."""

_IN_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "µs": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}


class Origin(NamedTuple):
    """Where one of our columns comes from."""

    places: tuple[int, ...]
    in_a_second: float = 1
    derive: Callable[..., str] | None = None
    """Makes our cell from those at ``places``."""


def _program(command: str) -> str:
    """Each job has its own arguments, so the task is the program that they share."""
    word = re.match(r"""(?:\w+=\S*\s+)*["'(]*([^\s"';]*)""", command.strip())
    return (word and word[1].rpartition("/")[2]) or command


def _job_outcome(exit_code: str, signal: str) -> str:
    code, number = (cell.strip().removesuffix(".0") for cell in (exit_code, signal))
    if not code.isdecimal():  # `parallel --timeout` leaves -1
        return "timeout"
    if number != "0":
        return "cancelled" if number in ("1", "2", "9", "15") else "error"
    return "error" if code.isdecimal() and code not in ("0", "124") else code


def _sample_outcome(success: str, code: str = "") -> str:
    return "timeout" if "timeout" in code.lower() else success


_Dialect = dict[str, tuple[Callable[..., str] | None, str]]
_JOB_LOG: _Dialect = {
    "started_at": (None, "starttime"),
    "duration_s": (None, "jobruntime"),
    "task": (_program, "command"),
    "outcome": (_job_outcome, "exitval signal"),
}
_JMETER: _Dialect = {
    "started_at": (None, "timestamp"),
    "duration_ms": (None, "elapsed"),
    "task": (None, "label"),
    "outcome": (_sample_outcome, "success responsecode"),
}


def key(heading: str) -> str:
    """What is left of a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", heading).lower()


_NAMES = {key(name): (name, 1.0) for name in LAYOUT} | {
    key(name[:-1] + unit): (name, amount)
    for name in LAYOUT
    if name.endswith("_s")
    for unit, amount in _IN_A_SECOND.items()
}


def _ours(heading: str) -> tuple[str, float] | None:
    """The column that a heading names, and its unit."""
    if heading.startswith(cells.FEATURE_PREFIX):
        return heading, 1
    if re.match(r"[Ff][\W_]", heading):
        return cells.FEATURE_PREFIX + re.sub(r"[\W_]+", "_", heading[2:]).strip("_").lower(), 1
    return _NAMES.get(key(heading))


def is_job_log(headings: Sequence[str]) -> bool:
    return {"starttime", "jobruntime"} <= set(map(key, headings))


def check_chosen(chosen: Mapping[str, str]) -> None:
    for name in chosen:
        if _ours(name) is None:
            raise ValueError(
                f"--column cannot fill {name!r}; the columns are {', '.join(LAYOUT)} and f_NAME, "
                f"and those that end in _s may end in {', '.join('_' + unit for unit in _IN_A_SECOND)}"
            )


def origins(headings: Sequence[str], chosen: Mapping[str, str]) -> dict[str, Origin | None]:
    """Find our columns among a line's cells. ``None`` stands for one whose chosen heading is not there."""
    keys = list(map(key, headings))
    found: dict[str, Origin | None] = {}

    def add(name: str, places: tuple[int, ...] | None, derive: Callable[..., str] | None = None) -> None:
        if ours := _ours(name):
            found.setdefault(ours[0], None if places is None else Origin(places, ours[1], derive))

    for name, heading in chosen.items():
        matches = [place for place, each in enumerate(keys) if each == key(heading)]
        matches.sort(key=lambda place: headings[place] != heading)
        add(name, () if not heading else (matches[0],) if matches else None)
    taken = {place for origin in found.values() if origin for place in origin.places}
    for place, heading in enumerate(headings):
        if place not in taken:
            add(heading, (place,))
    dialect = _JOB_LOG if is_job_log(headings) else _JMETER if {"timestamp", "elapsed"} <= set(keys) else {}
    for name, (derive, wanted) in dialect.items():
        places = tuple(keys.index(each) for each in wanted.split() if each in keys)
        if wanted.split()[0] in keys and (derive is not _job_outcome or len(places) == 2):
            add(name, places, derive)
    if "status" in keys and keys.index("status") not in taken:
        add("outcome", (keys.index("status"),))
    return {name: origin for name, origin in found.items() if origin is None or origin.places}
