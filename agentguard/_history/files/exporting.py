"""Write history as CSV that imports back whole."""

import re
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import IO

import numpy as np

from agentguard._history import arrays
from agentguard._history.arrays import Floats, Indexes, Labels
from agentguard._history.files import cells
from agentguard._history.files.headings import LAYOUT, TIE
from agentguard._history.files.source import BATCH
from agentguard._history.rows import Features
from agentguard._history.segments.format import NUMBERS, unpack
from agentguard._history.table import Table

_Column = Callable[[Indexes], Iterable[str]]
"""Gives the cells of some rows."""


def export_csv(table: Table, out: IO[str], *, task: str | None = None) -> int:
    """Write history as CSV, in the order the attempts started.

    Args:
        table: The history.
        out: A text file, opened with ``newline=""``.
        task: Only this task.

    Returns:
        How many rows were written.
    """
    started = table.numbers("started_at")
    order = np.argsort(started, kind="stable")
    if task is not None:
        order = order[table.labels("task").among(task)[order]]
    microseconds = np.rint(started * 1e6).astype(np.int64)
    columns: dict[str, _Column] = {
        "started_at": lambda rows: np.datetime_as_string(microseconds[rows].view("M8[us]"), timezone="UTC").tolist()
    }
    for name, (field, _) in list(LAYOUT.items())[1:]:
        if field in NUMBERS:
            columns[name] = _numbers(arrays.numbers(table.parts, field), NUMBERS[field])
        else:
            labels = table.labels(field)
            columns[name] = _texts(labels, (_quoted(cells.guarded(text or "")) for text in labels.names))
    features = table.labels("features")
    maps: list[Features] = [unpack(packed) if packed else {} for packed in features.names]
    for name in sorted({name for each in maps for name in each}):
        spelled = (_quoted(cells.feature_cell(each.get(name))) for each in maps)
        columns[_quoted(cells.feature_heading(name))] = _texts(features, spelled)
    if (np.diff(microseconds[order]) == 0).any():
        columns[TIE] = _numbers(arrays.ranks(microseconds).astype(float), int)
    out.write(",".join(columns) + "\r\n")
    for start in range(0, len(order), BATCH):
        rows = zip(*(column(order[start : start + BATCH]) for column in columns.values()), strict=False)
        out.write("\r\n".join(map(",".join, rows)) + "\r\n")
    return len(order)


def _quoted(cell: str) -> str:
    """Each distinct text is quoted once. ``csv.writer`` would look through every cell, which takes most of its time."""
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",\r\n]', cell) else cell


def _texts(labels: Labels, spelled: Iterable[str]) -> _Column:
    names = np.array(list(spelled), dtype=object)
    return lambda rows: names[labels.codes[rows]].tolist()


def _numbers(values: Floats, kind: Callable[[float], float]) -> _Column:
    def spell(rows: Indexes) -> Iterable[str]:
        distinct, places = np.unique(values[rows], return_inverse=True)
        names = np.array(list(map(repr, distinct.tolist())), dtype=object)
        plain = np.flatnonzero(distinct == np.floor(distinct))
        names[plain] = [cells.feature_cell(kind(value)) for value in distinct[plain].tolist()]
        names[np.isnan(distinct)] = ""
        return repeat(names[0]) if len(names) == 1 else names[places].tolist()

    return spell
