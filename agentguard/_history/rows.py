"""One attempt, as history remembers it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

Features = Mapping[str, float | str | bool | None]


class HistoryRow(NamedTuple):
    """One attempt at a task: what ran, how long it took and how it ended."""

    started_at: float
    """Unix time."""
    task: str
    duration: float
    """Seconds. Only a lower bound unless ``outcome`` is ``ok`` or ``error``."""
    outcome: str = "ok"
    """``ok``, ``error``, ``timeout`` (one of its own limits) or ``cancelled`` (anything else cut it)."""
    tenant: str | None = None
    size: float | None = None
    features: Features | None = None
    limit: float | None = None
    """The seconds in force; in shadow mode, the learned limit that would have been."""
    cause: str = ""
    """What cut it: ``limit``, ``parent``, ``idle`` or ``stalled``. ``shadow`` if ``limit`` would have.

    ``pool`` if the call was given up while it waited for a slot, and never ran.
    """
    action: str = ""
    """What was done about a failure: ``retry``, ``fallback``, ``skipped`` (an optional budget) or ``raised``."""
    stage: str = ""
    """The path of the enclosing budget."""
    attempt: int = 1
    run_id: str | None = None
    priority: int = 0
    load: float | None = None
    p50: float | None = None
    p95: float | None = None
    source: str = ""
    """The tier that predicted: ``default``, ``profile`` or ``model``. Empty without a prediction."""
    pool: str | None = None
    waited: float = 0.0
    """Seconds spent waiting for a slot of ``pool``."""
    hedged: bool = False
    """Whether this was the extra attempt of a hedge."""
    origin: str = ""
    """The module and qualified name of the step's function. Empty if the step was given a name, or was imported."""


Columns = Mapping[str, Sequence[Any]]
"""Many rows: for each field of ``HistoryRow``, its values."""

OUTCOMES = ("ok", "error", "timeout", "cancelled")
LONGEST = 1e10
"""No run lasts this many seconds, which is three centuries."""
FINISHED = ("ok", "error")
FALSE_KILL = "false_kill"
"""The ``cause`` of a row that corrects a timeout: the run was healthy, and was cut after ``limit`` seconds."""


def as_columns(rows: Sequence[HistoryRow]) -> Columns:
    return dict(zip(HistoryRow._fields, zip(*rows, strict=True), strict=True))


def as_rows(columns: Columns) -> Iterator[HistoryRow]:
    return map(HistoryRow._make, zip(*(columns[field] for field in HistoryRow._fields), strict=True))


def plain_features(features: Mapping[str, object]) -> dict[str, float | str | bool]:
    """As they are stored and predicted from: unknown ones left out, and anything but a number as its text."""
    plain: dict[str, float | str | bool] = {}
    for name in sorted(features, key=str):
        value = features[name]
        if isinstance(value, str | bool):
            plain[str(name)] = value
        elif isinstance(value, float | int | Real):
            if math.isfinite(value):
                plain[str(name)] = float(value)
        elif value is not None:
            plain[str(name)] = str(value)
    return plain
