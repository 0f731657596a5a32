"""Where segments lie in a store, and how to read each row once while other processes rearrange them.

A segment never changes. It is deleted only after its rows have been written elsewhere, or to make room. So a row may
for a while be in two segments, and readers go by row ids; nobody needs a lock.
"""

import os
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentguard._base.errors import CorruptData, StoreError
from agentguard._base.logs import log_once
from agentguard._history.segments.format import Part, Ranges, Segment, decode, encode
from agentguard._stores.protocol import Store

PREFIX = "history/1/"
SEGMENTS = PREFIX + "rows/"
# Sorts after the segments, so a listing that sees an unfinished import's rows sees this too.
UNFINISHED = PREFIX + "unfinished/"

_LISTINGS = 50


class SegmentKey(NamedTuple):
    """What a segment's key says about it."""

    written: int
    """Unix time in microseconds."""
    rows: int
    origin: str
    """Makes the key unique, and names the import that wrote it, if one did."""

    @property
    def key(self) -> str:
        return f"{SEGMENTS}{self.written:017}-{self.rows}-{self.origin}"


def new_origin() -> str:
    return os.urandom(8).hex()


def new_first_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def write(store: Store, segment: Segment, *, written: int | None = None, origin: str | None = None) -> None:
    entry = SegmentKey(time.time_ns() // 1000 if written is None else written, segment.count, origin or new_origin())
    store.put_blob(entry.key, encode(segment))


def parse_key(key: str) -> SegmentKey | None:
    try:
        written, rows, origin = key.removeprefix(SEGMENTS).split("-")
        return SegmentKey(int(written), int(rows), origin)
    except ValueError:
        return None


def entries(store: Store) -> list[SegmentKey]:
    """List the segments in the order they were written, but for those of imports that have not finished."""
    keys = store.blob_keys(PREFIX)
    unfinished = {key.removeprefix(UNFINISHED) for key in keys if key.startswith(UNFINISHED)}
    return [entry for entry in map(parse_key, keys) if entry and entry.origin.partition(".")[0] not in unfinished]


def load(store: Store, entry: SegmentKey) -> Segment | None:
    """Return ``None`` for a damaged segment. Raises ``KeyError`` for one that has gone since it was listed."""
    try:
        blob = store.get_blob(entry.key)
        if blob is None:
            raise KeyError(entry.key)
        return decode(blob)
    except CorruptData as error:
        log_once(f"skipping {entry.rows} history rows in {store.url}: {entry.key} is unreadable ({error})")
        return None


class Seen:
    """A set of row ids."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self._edges: list[int] = []  # start, end, start, end, ... ascending
        self.add(ranges)

    def __len__(self) -> int:
        """How many ranges it takes."""
        return len(self._edges) // 2

    def copy(self) -> "Seen":
        other = Seen()
        other._edges = self._edges.copy()
        return other

    def add(self, ranges: Iterable[tuple[int, int]]) -> Ranges:
        """Add ids, and return the places, counted along ``ranges``, of those that are new."""
        fresh = []
        offset = 0
        for start, end in ranges:
            low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
            cuts = [start, *self._edges[low:high], end]
            for index in range(low % 2, len(cuts) - 1, 2):
                if cuts[index] < cuts[index + 1]:
                    fresh.append((offset + cuts[index] - start, offset + cuts[index + 1] - start))
            self._edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
            offset += end - start
        return fresh

    def new_part(self, segment: Segment) -> Part:
        """Add a segment's ids, and return its rows that are new."""
        fresh = self.add(segment.ids)
        if sum(end - start for start, end in fresh) == segment.count:
            return Part(segment)
        return Part(segment, [position for start, end in fresh for position in range(start, end)])


def scan(store: Store, seen: Seen | None = None, known: dict[SegmentKey, Ranges] | None = None) -> Iterator[Part]:
    """Yield each stored row that is not in ``seen``, and add it there.

    ``known`` holds the ids of segments that need no second reading. Afterwards it holds those of the present ones.
    """
    seen = Seen() if seen is None else seen
    known = {} if known is None else known
    for _ in range(_LISTINGS):
        listed = entries(store)
        moved = False
        for entry in listed:
            if entry in known:
                continue
            try:
                segment = load(store, entry)
            except KeyError:
                moved = True
                continue
            known[entry] = segment.ids if segment else []
            if segment and (part := seen.new_part(segment)).rows:
                yield part
        if not moved:
            for entry in known.keys() - set(listed):
                del known[entry]
            return
    raise StoreError(f"history in {store.url} lists segments that cannot be fetched")
