"""Read the newest rows, and then those that others add."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter

from agentguard._history.rows import FALSE_KILL, HistoryRow, as_rows
from agentguard._history.segments import index
from agentguard._history.segments.format import Part, Ranges
from agentguard._history.segments.index import Seen, SegmentKey
from agentguard._stores.protocol import Store


class Follower:
    """One reader's place in the log. ``History.follow`` gives one. Use it from one thread at a time.

    Args:
        store: The store that holds the history.
        own_ids: Gives the ids of the rows that this process wrote, which ``poll`` leaves out.
    """

    def __init__(self, store: Store, own_ids: Callable[[], Ranges]) -> None:
        self._store = store
        self._own_ids = own_ids
        self._seen = Seen()
        self._known: dict[SegmentKey, Ranges] = {}

    def poll(self, limit: int = 100_000) -> list[HistoryRow]:
        """Return the rows that others have stored since the last look, oldest first, each once.

        Of more than ``limit``, it gives those that ``History.recent`` would. A ``StoreError`` loses nothing.
        """
        self._seen.add(self._own_ids())
        return self.look(limit)

    def look(self, limit: int) -> list[HistoryRow]:
        """Return up to ``limit`` rows that have not been seen yet, those of this process included."""
        seen, known = self._seen.copy(), self._known.copy()
        rows = _newest(list(index.scan(self._store, seen, known)), limit)
        # Forget the ids of rows that have been dropped from the store.
        if len(seen) > 1000 + 2 * sum(map(len, known.values())):
            seen = Seen(chain(*self._known.values(), *known.values()))
        self._seen, self._known = seen, known
        return rows


def _newest(parts: Sequence[Part], limit: int) -> list[HistoryRow]:
    if limit == 0:
        return []
    if sum(part.rows for part in parts) > limit:
        from agentguard._history.arrays import newest

        parts = newest(parts, limit)
    rows = [row for segment, positions in parts for row in as_rows(segment.read(positions))]
    rows.sort(key=attrgetter("started_at"))
    healthy = {(row.task, row.tenant, row.started_at, row.limit) for row in rows if row.cause == FALSE_KILL}
    if not healthy:
        return rows
    return [
        row
        for row in rows
        if row.outcome != "timeout" or (row.task, row.tenant, row.started_at, row.duration) not in healthy
    ]
