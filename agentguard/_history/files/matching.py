"""Which of a file's rows are runs that history holds already."""

from bisect import bisect_left
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentguard._history import arrays
from agentguard._history.arrays import Floats, Mask
from agentguard._history.segments.format import Part

TRACED = 1 << 63
"""Rows that came from a trace have ids from here up. Their times are a span's, and not exactly the attempt's."""

_ROUNDING = 2.5e-6


class _Fit(NamedTuple):
    """How near a span must be to a row, in seconds, for the two to be one run."""

    lag: float
    """How far the row may stick out of the span."""
    overhead: float
    """How far the span may stick out at either end."""
    difference: float = inf
    """How much their lengths may differ."""


_SAME_SPAN = _Fit(_ROUNDING, _ROUNDING)
_ATTEMPTS_SPAN = _Fit(0.5, 0.5, _ROUNDING)
"""A retried attempt's span has the row's own length. Each start is worked out afterwards, late on a busy machine."""
_STEPS_SPAN = _Fit(0.025, 2.0)
"""A step's span also covers looking for a saved result, and saving the new one."""

Hashes = NDArray[np.uint64]


class RunKeys(NamedTuple):
    """What rows are compared by."""

    whole: Hashes
    task: Hashes
    start: Floats
    end: Floats
    traced: Mask

    @classmethod
    def of(cls, part: Part) -> "RunKeys":
        """Hash what makes two rows the same run, in the form that survives an export."""
        start, duration, size = (arrays.numbers([part], field) for field in ("started_at", "duration", "size"))
        numbers = np.rint(start * 1e6), duration, np.where((size >= 0) & np.isfinite(size), size, -1)
        words = [(column + 0.0).view(np.uint64) for column in numbers]  # adding zero makes -0.0 and 0.0 alike
        for field in ("tenant", "outcome", "features", "task"):
            labels = arrays.labels([part], field)
            named = np.array([hash(name or None) for name in labels.names], dtype=np.int64)
            words.append(named.view(np.uint64).take(labels.codes))
        mixed = np.zeros(part.rows, dtype=np.uint64)
        for word in words:
            mixed ^= word
            for _ in range(2):
                mixed ^= mixed >> np.uint64(32)
                mixed *= np.uint64(0x9E3779B97F4A7C15)
        ids = part.segment.ids_at(part.positions)
        traced = np.repeat([low >= TRACED for low, _ in ids], [high - low for low, high in ids])
        return cls(mixed, words[-1], start, start + duration, traced)

    @classmethod
    def joined(cls, pieces: Iterable["RunKeys"]) -> "RunKeys":
        none = [np.empty(0, dtype) for dtype in (np.uint64, np.uint64, float, float, bool)]
        return cls(*map(np.concatenate, zip(none, *pieces, strict=True)))


def new_rows(offered: RunKeys, stored: RunKeys) -> Mask:
    """Pair each offered row with at most one stored row, and select those that are left over."""
    new = _unpaired(offered.whole, stored.whole)
    if new.any() and (offered.traced.any() or stored.traced.any()):
        free = _unpaired(stored.whole, offered.whole)
        _pair(offered, new, offered.traced, stored, free, stored.traced, _SAME_SPAN)
        for fit in (_ATTEMPTS_SPAN, _STEPS_SPAN):  # whichever of a span and its attempt came first
            _pair(offered, new, offered.traced, stored, free, ~stored.traced, fit)
            _pair(stored, free, stored.traced, offered, new, ~offered.traced, fit)
    return new


def _unpaired(these: Hashes, those: Hashes) -> Mask:
    those = np.sort(those)
    return arrays.ranks(these) >= np.searchsorted(those, these, side="right") - np.searchsorted(those, these)


def _pair(
    spans: RunKeys,
    open_spans: Mask,
    is_span: Mask,
    rows: RunKeys,
    open_rows: Mask,
    is_row: Mask,
    fit: _Fit,
) -> None:
    """Pair spans with rows of their task that lie just inside them, and take both off the open ones."""
    lag, overhead, difference = fit
    outer = np.flatnonzero(open_spans & is_span)
    if not len(outer):
        return
    during = (rows.end >= spans.start[outer].min() - lag) & (rows.start <= spans.end[outer].max() + lag)
    inner = np.flatnonzero(open_rows & is_row & during)
    # Taking the spans that end first, each with the earliest row that fits, leaves the fewest unpaired.
    if difference < inf and len(inner):  # most spans have no row of their length, and need no search
        lengths = np.sort((rows.end - rows.start)[inner])
        own = (spans.end - spans.start)[outer]
        outer = outer[np.searchsorted(lengths, own - difference) < np.searchsorted(lengths, own + difference)]
    outer = outer[np.isin(spans.task[outer], rows.task[inner])]
    outer, inner = outer[np.argsort(spans.end[outer])], inner[np.argsort(-rows.start[inner])]
    waiting: dict[int, list[tuple[float, float, int]]] = {}  # the latest first, so that taking one moves few
    for task, start, end, row in zip(*(column[inner].tolist() for column in rows[1:4]), inner.tolist(), strict=True):
        waiting.setdefault(task, []).append((-start, end, row))
    for task, start, end, span in zip(*(column[outer].tolist() for column in spans[1:4]), outer.tolist(), strict=True):
        near = waiting[task]
        earliest, latest = (bisect_left(near, (-moment,)) for moment in (start - lag, min(start + overhead, end + lag)))
        for place in range(earliest - 1, latest - 1, -1):
            row_start, row_end = -near[place][0], near[place][1]
            if end - overhead <= row_end <= end + lag and abs(row_end - row_start - (end - start)) <= difference:
                open_spans[span] = open_rows[near.pop(place)[2]] = False
                break
