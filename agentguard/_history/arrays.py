"""Segments' columns as numpy arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentguard._history.segments.format import Part

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indexes = NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class Labels:
    """A column of text: row ``i`` holds ``names[codes[i]]``."""

    names: list[Any]
    codes: NDArray[Any]

    def among(self, *wanted: str | None) -> Mask:
        """Select the rows whose text is one of ``wanted``."""
        return np.array([name in wanted for name in self.names], dtype=bool).take(self.codes)

    def tally(self, mask: Mask, weights: Floats | None = None) -> NDArray[Any]:
        """For each name, count its rows within ``mask``, or sum their weights."""
        return np.bincount(self.codes[mask], None if weights is None else weights[mask], minlength=len(self.names))

    def groups(self, mask: Mask) -> Iterator[tuple[int, Indexes]]:
        """Yield each code that occurs within ``mask``, with the indexes of its rows."""
        rows = np.flatnonzero(mask)
        rows = rows[np.argsort(self.codes[rows], kind="stable")]
        for code, group in enumerate(np.split(rows, np.cumsum(self.tally(mask))[:-1])):
            if len(group):
                yield code, group


def _items(part: Part, field: str) -> NDArray[Any]:
    column = part.segment.columns[field]
    items = np.frombuffer(column.raw(), dtype="<" + column.typecode)
    return items if part.positions is None or len(items) == 1 else items[np.asarray(part.positions, dtype=np.intp)]


def numbers(parts: Sequence[Part], field: str) -> Floats:
    return _joined(parts, [_items(part, field) for part in parts], np.float64)


def labels(parts: Sequence[Part], field: str) -> Labels:
    codes: dict[Any, int] = {}
    recoded = [
        [codes.setdefault(name, len(codes)) for name in part.segment.columns[field].values or ()] for part in parts
    ]
    dtype = np.min_scalar_type(len(codes))
    pieces = [np.array(new, dtype=dtype).take(_items(part, field)) for part, new in zip(parts, recoded, strict=True)]
    return Labels(list(codes), _joined(parts, pieces, dtype))


def _joined(parts: Sequence[Part], pieces: list[NDArray[Any]], dtype: Any) -> NDArray[Any]:
    whole = np.empty(sum(part.rows for part in parts), dtype=dtype)
    start = 0
    for part, piece in zip(parts, pieces, strict=True):
        whole[start : start + part.rows] = piece
        start += part.rows
    return whole


def narrowed(parts: Sequence[Part], chosen: Indexes) -> list[Part]:
    """Keep the rows at these ascending indexes, counted through all the parts."""
    starts = np.cumsum([0, *(part.rows for part in parts)])
    cuts = np.searchsorted(chosen, starts)
    return [
        part.narrowed((chosen[low:high] - start).tolist())
        for part, start, low, high in zip(parts, starts, cuts, cuts[1:], strict=False)
        if high > low
    ]


def ranks(keys: NDArray[Any]) -> Indexes:
    """For each item, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    first = np.arange(len(keys))
    first[1:][ordered[1:] == ordered[:-1]] = 0
    result = np.empty(len(keys), dtype=np.intp)
    result[order] = np.arange(len(keys)) - np.maximum.accumulate(first)
    return result


def newest(parts: Sequence[Part], limit: int) -> list[Part]:
    """Choose the newest rows, with up to half of ``limit`` shared out among the tasks."""
    order = np.argsort(numbers(parts, "started_at"), kind="stable")[::-1]
    tasks = labels(parts, "task")
    share = max(1, limit // (2 * len(tasks.names)))
    reserved = ranks(tasks.codes[order]) < share
    chosen = np.concatenate([order[reserved], order[~reserved][:limit]])[:limit]
    return narrowed(parts, np.sort(chosen))
