"""Write history as CSV that imports back whole."""

import csv
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from agentguard._history import arrays
from agentguard._history.files import cells
from agentguard._history.files.csv_files import LAYOUT
from agentguard._history.segments.format import NUMBERS, Part, merge
from agentguard._history.table import Table

_BATCH = 16_384


def export_csv(table: Table, out: IO[str], *, task: str | None = None) -> int:
    """Write the rows in the order they started, and return how many. Open ``out`` with ``newline=""``."""
    order = np.argsort(table.numbers("started_at"), kind="stable")
    if task is not None:
        order = order[table.labels("task").among(task)[order]]
    features = sorted({name for part in table.parts for name in part.segment.feature_names()})
    writer = csv.writer(out)
    writer.writerow([*LAYOUT, *map(cells.feature_heading, features)])
    for start in range(0, len(order), _BATCH):
        ascending, places = np.unique(order[start : start + _BATCH], return_inverse=True)
        batch = Part(merge(arrays.narrowed(table.parts, ascending)), places.tolist())
        columns = batch.segment.read(batch.positions)
        spelled = [_spelled(field, columns[field]) for field, _ in LAYOUT.values()]
        for name in features:
            spelled.append([cells.feature_cell(row.get(name)) if row else "" for row in columns["features"]])
        writer.writerows(zip(*spelled, strict=True))
    return len(order)


def _spelled(field: str, values: Sequence[Any]) -> Sequence[str]:
    if field == "started_at":
        moments = np.rint(np.array(values) * 1e6).astype(np.int64).astype("datetime64[us]")
        return list(np.datetime_as_string(moments, timezone="UTC").tolist())
    spell = cells.feature_cell if field in NUMBERS else cells.guarded
    spellings = {value: "" if value is None else spell(value) for value in set(values)}
    return list(map(spellings.__getitem__, values))
