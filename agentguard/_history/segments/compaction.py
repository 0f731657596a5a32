"""Keep history in few segments and within its bound. Any number of processes may do so at once."""

import hashlib
from collections import Counter, defaultdict
from contextlib import suppress

from agentguard._history.segments import index
from agentguard._history.segments.format import Part, Ranges, merge
from agentguard._history.segments.index import Seen, SegmentKey
from agentguard._stores.protocol import Store

FULL = 8192
"""A segment of this many rows is not merged again."""
FAN_IN = 8
_RARE = 100


def _after(source: SegmentKey) -> int:
    """Rewritten rows sort after their sources, so that it is the sources that pass for spare copies."""
    return source.written + 1


class Compactor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._damaged: set[SegmentKey] = set()
        self._contents: dict[SegmentKey, tuple[Ranges, Counter[str]]] = {}

    def tidy(self, bound: int | None) -> None:
        # A segment that has gone means that another process is at the same job.
        with suppress(KeyError):
            listed = index.entries(self._store)
            while group := self._next_group(listed):
                self._merge(group)
                listed = index.entries(self._store)
            if bound is not None and sum(entry.rows for entry in listed) > bound:
                self._trim(listed, bound)

    def _next_group(self, listed: list[SegmentKey]) -> list[SegmentKey]:
        """Find segments of like size, so that a row is rewritten only a few times on its way to a full one."""
        tiers = defaultdict(list)
        for entry in listed:
            if entry.rows < FULL and entry not in self._damaged:
                tiers[(entry.rows.bit_length() - 1) // 3].append(entry)
        for _, group in sorted(tiers.items()):
            if len(group) >= FAN_IN:
                return group[: max(FAN_IN, min(256, FULL // group[0].rows))]
        return []

    def _merge(self, group: list[SegmentKey]) -> None:
        seen = Seen()
        parts = {}
        for entry in group:
            if segment := index.load(self._store, entry):
                parts[entry] = seen.new_part(segment)
            else:
                self._damaged.add(entry)
        if parts:
            keys = [entry.key for entry in parts]
            # Processes that merge the same segments write the same key.
            origin = hashlib.blake2b("".join(keys).encode(), digest_size=8).hexdigest()
            index.write(self._store, merge(list(parts.values())), written=_after(max(parts)), origin=origin)
            self._store.delete_blobs(keys)

    def _trim(self, listed: list[SegmentKey], bound: int) -> None:
        """Drop the rows stored longest ago, to a little under the bound so that this is seldom needed."""
        self._contents = {entry: self._contents.get(entry) or self._survey(entry) for entry in listed}
        room = bound - bound // 50
        seen = Seen()
        tasks: Counter[str] = Counter()
        older = list(listed)
        copies = []
        while older:
            ids, counts = self._contents[older[-1]]
            if older[-1].rows > room:
                break
            entry = older.pop()
            fresh = sum(end - start for start, end in seen.add(ids))
            room -= fresh
            if fresh:
                tasks += counts
            elif ids:
                copies.append(entry)
        if older:
            parts = self._survivors(older, seen, tasks, room, spare=min(FULL, bound // 100))
            if parts:
                index.write(self._store, merge(parts), written=_after(older[-1]))
        self._store.delete_blobs([entry.key for entry in older + copies])

    def _survey(self, entry: SegmentKey) -> tuple[Ranges, Counter[str]]:
        segment = index.load(self._store, entry)
        return (segment.ids, segment.tasks()) if segment else ([], Counter())

    def _survivors(self, older: list[SegmentKey], seen: Seen, tasks: Counter[str], room: int, spare: int) -> list[Part]:
        """Keep the last rows that there is room for, and some of any task that would else be left with few."""
        parts: list[Part] = []
        for entry in reversed(older):
            if not room and not (spare and any(tasks[task] < _RARE for task in self._contents[entry][1])):
                continue
            segment = index.load(self._store, entry)
            if segment is None:
                continue
            part = seen.new_part(segment)
            chosen = []
            for place, task in reversed(list(enumerate(segment.stored("task", part.positions)))):
                if room:
                    room -= 1
                elif spare and tasks[task] < _RARE:
                    spare -= 1
                else:
                    continue
                tasks[task] += 1
                chosen.append(place)
            if chosen:
                parts.insert(0, part.narrowed(chosen[::-1]))
        return parts
