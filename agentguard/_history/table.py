"""Stored rows as numpy columns, for questions about all of them."""

from collections.abc import Iterable, Sequence

import numpy as np

from agentguard._history.arrays import Floats, Indexes, Labels, labels, narrowed, numbers
from agentguard._history.rows import HistoryRow, as_rows
from agentguard._history.segments import index
from agentguard._history.segments.format import Part, Ranges
from agentguard._history.segments.index import SegmentKey
from agentguard._history.writer import history_for
from agentguard._stores.protocol import Store


class Table:
    """All of a store's history at one moment, in the order it was stored. Get one from ``Table.load``.

    Columns are unpacked on first use.

    Args:
        parts: The stored rows.
        entries: The keys of the segments that they came from, for ``is_current``.
    """

    def __init__(self, parts: Sequence[Part], entries: Iterable[SegmentKey] = ()) -> None:
        self.parts = parts
        self._entries = set(entries)
        self._numbers: dict[str, Floats] = {}
        self._labels: dict[str, Labels] = {}

    @classmethod
    def load(cls, store: Store) -> "Table":
        """Read the history in ``store``, with the rows that this process has yet to write."""
        history_for(store).flush()
        known: dict[SegmentKey, Ranges] = {}
        return cls(list(index.scan(store, known=known)), known)

    def is_current(self, store: Store) -> bool:
        """Whether the history in ``store`` is still as it was loaded. Costs one listing."""
        return self._entries == set(index.entries(store))

    def __len__(self) -> int:
        return sum(part.rows for part in self.parts)

    def numbers(self, field: str) -> Floats:
        """Return the numeric ``field`` of ``HistoryRow``, with NaN for none."""
        if field not in self._numbers:
            self._numbers[field] = numbers(self.parts, field)
        return self._numbers[field]

    def labels(self, field: str) -> Labels:
        """Return the text ``field`` of ``HistoryRow``."""
        if field not in self._labels:
            self._labels[field] = labels(self.parts, field)
        return self._labels[field]

    def rows(self, indexes: Indexes) -> list[HistoryRow]:
        """Return the rows at ``indexes``, in the order given."""
        ascending, places = np.unique(indexes, return_inverse=True)
        parts = narrowed(self.parts, ascending)
        rows = [row for segment, positions in parts for row in as_rows(segment.read(positions))]
        return [rows[place] for place in places]
