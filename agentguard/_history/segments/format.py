"""The stored form of a batch of rows: columns, sealed with a version and a checksum.

Every row has an id, which it keeps when segments are merged. A writer counts up from a random start, so a segment's
ids are a few ranges.
"""

import math
import sys
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import msgpack

from agentguard._base.errors import CorruptData
from agentguard._codec.seals import seal, unseal
from agentguard._history.rows import Columns, Features, HistoryRow, plain_features

_VERSION = 1
_SAMPLE = 2048

NUMBERS: dict[str, Callable[[float], Any]] = {
    **dict.fromkeys(("started_at", "duration", "size", "limit", "load", "p50", "p95", "waited"), float),
    "attempt": int,
    "priority": int,
    "hedged": bool,
}
"""The fields kept as doubles, with NaN for none. The others are codes into a list of their distinct values."""

Ranges = list[tuple[int, int]]
"""Half-open ranges."""


class Column(NamedTuple):
    values: list[Any] | None
    """What the codes stand for; ``None`` in a column of numbers."""
    typecode: str
    deflated: bool
    data: bytes
    """Little-endian items: one for each row, or one for all."""

    def raw(self) -> bytes:
        return zlib.decompress(self.data) if self.deflated else self.data


@dataclass(frozen=True, slots=True)
class Segment:
    count: int
    ids: Ranges
    columns: dict[str, Column]

    def stored(self, field: str, positions: Sequence[int] | None = None) -> list[Any]:
        """Return a column's values, or some of them, with features still packed."""
        column = self.columns[field]
        items = _little_endian(array(column.typecode, column.raw()))
        constant = len(items) == 1
        picked = items.tolist() if constant or positions is None else list(map(items.__getitem__, positions))
        if column.values is not None:
            picked = list(map(column.values.__getitem__, picked))
        elif NUMBERS[field] is not float:
            picked = list(map(NUMBERS[field], picked))
        elif math.isnan(sum(picked)):
            picked = [None if value != value else value for value in picked]
        return picked * (self.count if positions is None else len(positions)) if constant else picked

    def read(self, positions: Sequence[int] | None = None) -> Columns:
        columns = {field: self.stored(field, positions) for field in HistoryRow._fields}
        features = {packed: packed and unpack(packed) for packed in set(columns["features"])}
        return columns | {"features": list(map(features.__getitem__, columns["features"]))}

    def tasks(self) -> Counter[str]:
        return Counter(self.stored("task"))

    def ids_at(self, positions: Sequence[int] | None) -> Ranges:
        if positions is None:
            return self.ids
        ids = [row for start, end in self.ids for row in range(start, end)]
        return _joined((ids[position], ids[position] + 1) for position in positions)


class Part(NamedTuple):
    """Some rows of a segment."""

    segment: Segment
    positions: Sequence[int] | None = None
    """``None`` for all of them."""

    @property
    def rows(self) -> int:
        return self.segment.count if self.positions is None else len(self.positions)

    def narrowed(self, chosen: Sequence[int]) -> "Part":
        """Keep the rows at these places within the part."""
        return Part(self.segment, chosen if self.positions is None else [self.positions[place] for place in chosen])


def build(columns: Columns, first_id: int) -> Segment:
    """Raises ``TypeError``, ``ValueError`` or ``OverflowError`` for a value that does not suit its field."""
    size = len(columns["task"])
    packed = {**columns, "features": _packed_features(columns["features"])}
    return Segment(size, [(first_id, first_id + size)], {field: _column(field, packed[field]) for field in packed})


def merge(parts: Sequence[Part]) -> Segment:
    columns = {}
    for field in HistoryRow._fields:
        values: list[Any] = []
        for segment, positions in parts:
            values += segment.stored(field, positions)
        columns[field] = _column(field, values)
    ids = _joined(ids for segment, positions in parts for ids in segment.ids_at(positions))
    return Segment(sum(part.rows for part in parts), ids, columns)


def encode(segment: Segment) -> bytes:
    return seal(_pack([_VERSION, segment.count, segment.ids, segment.columns]))


def decode(blob: bytes) -> Segment:
    """Raises ``CorruptData`` for anything but a whole segment of this version."""
    payload = unseal(blob)
    try:
        version, size, ids, columns = unpack(payload)
        if version != _VERSION:
            raise ValueError(f"it has format {version}")
        ranges = [(start, end) for start, end in ids]
        columns.setdefault("origin", _column("origin", [""]))  # 0.1.0 does not write it, and ignores it
        return Segment(size, ranges, {field: Column(*columns[field]) for field in HistoryRow._fields})
    except (ValueError, TypeError, KeyError) as error:
        raise CorruptData(f"not a history segment that this version can read: {error}") from error


def _column(field: str, values: Sequence[Any]) -> Column:
    if values[-1] == values[0] and values.count(values[0]) == len(values):
        values = values[:1]
    distinct = None
    items: array[Any]
    if field in NUMBERS:
        items = _doubles(field, values)
    else:
        codes = dict(zip(dict.fromkeys(values), count()))
        distinct = [value if value is None or field == "features" else str(value) for value in codes]
        items = array("B" if len(codes) <= 256 else "I", list(map(codes.__getitem__, values)))
    data = _little_endian(items).tobytes()
    # Measured times hardly shrink, and trying would be most of the cost of writing and reading them.
    deflate = len(data) > _SAMPLE and len(zlib.compress(data[:_SAMPLE], 1)) < _SAMPLE // 3
    return Column(distinct, items.typecode, deflate, zlib.compress(data, 1) if deflate else data)


def _doubles(field: str, values: Sequence[Any]) -> "array[float]":
    if HistoryRow._field_defaults.get(field, 0) is None:
        return array("d", [math.nan if value is None else value for value in values])
    items = array("d", values)
    if not math.isfinite(sum(values)):
        raise ValueError(f"{field} must be finite")
    return items


def _little_endian(items: "array[Any]") -> "array[Any]":
    if sys.byteorder == "big":
        items.byteswap()
    return items


def _packed_features(maps: Sequence[Features | None]) -> list[bytes | None]:
    """Pack each row's features in one canonical form, so that equal features are equal bytes."""
    pack = msgpack.Packer(unicode_errors="surrogatepass").pack
    identities = list(map(id, maps))
    packed = {
        identity: pack(plain) if features and (plain := plain_features(features)) else None
        for identity, features in dict(zip(identities, maps, strict=True)).items()
    }
    return list(map(packed.__getitem__, identities))


def _joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: Ranges = []
    for start, end in ranges:
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], end)
        else:
            joined.append((start, end))
    return joined


def _pack(value: object) -> bytes:
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")
