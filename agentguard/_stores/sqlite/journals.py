"""Writing and following the chain of a run's records."""

import functools
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise

import msgpack

from agentguard._stores.protocol import Append, lease_void, records_missing, wrong_position

Statement = tuple[str, Sequence[object]]

# A statement with many rows copies them all first, and is compiled once for each number of rows.
_ROWS_AT_ONCE = 190  # Five parameters each, and old builds of SQLite allow 999.
_BYTES_AT_ONCE = 1 << 20

_CURRENT = "FROM runs WHERE run_id = ?1 AND token = ?2 AND length = ?3"

# Follows the writes of run ?1 back from ?2, until it has passed ?3 bytes. The first row is only a starting point.
_CHAIN = """
    WITH RECURSIVE chain (id, previous, passed) AS (
        SELECT ?2 + 1, ?2, NULL
        UNION ALL
        SELECT writes.id, writes.previous, ifnull(passed, 0) + length(data) FROM chain JOIN writes
        ON writes.id = chain.previous AND writes.id < chain.id AND run = ?1 AND ifnull(passed, 0) < ?3
    )
"""
# Many writes come back as one row. sqlite3 gives up the interpreter lock for each row, and beside a busy thread it
# took seconds to win it back ten thousand times.
_PAGE = (
    _CHAIN
    + """
    SELECT min(min(writes.previous, writes.id - 1)), group_concat(count), group_concat(length(data)),
        CAST(group_concat({}, '') AS BLOB)
    FROM chain CROSS JOIN writes ON writes.id = chain.id WHERE passed IS NOT NULL
"""
)
_DROP = _CHAIN + "DELETE FROM writes WHERE id IN (SELECT id FROM chain WHERE passed IS NOT NULL)"
_JOINS_ANY_BYTES = sqlite3.sqlite_version_info >= (3, 40)  # Older versions may stop at a NUL.


def insert(writes: Sequence[Append]) -> Statement | None:
    """One statement for all the writes, if they are few, small and to different runs.

    A void lease or a wrong position leaves ``run`` null, which fails the whole statement.
    """
    if len(writes) == 1:
        return None if _is_large(writes[0]) else (_insert(1), _row(writes[0]))
    if len(writes) > _ROWS_AT_ONCE or sum(len(record) for write in writes for record in write.records) > _BYTES_AT_ONCE:
        return None
    if len({write.lease.run_id for write in writes}) < len(writes):
        return None
    return _insert(len(writes)), list(chain.from_iterable(map(_row, writes)))


def _is_large(write: Append) -> bool:
    return sum(map(len, write.records)) > _BYTES_AT_ONCE


@functools.cache
def _insert(rows: int) -> str:
    start = "INSERT INTO writes (run, previous, count, data)"
    if rows == 1:
        return f"{start} VALUES ((SELECT id {_CURRENT}), (SELECT last {_CURRENT}), ?4, ?5)"
    return (
        f"{start} SELECT id, last, column4, column5 FROM (VALUES {', '.join(['(?, ?, ?, ?, ?)'] * rows)})"
        " LEFT JOIN runs ON run_id = column1 AND token = column2 AND length = column3"
    )


def _row(write: Append) -> tuple[str, str, int, int, bytes]:
    lease, position, records = write
    data = records[0] if len(records) == 1 else msgpack.packb(list(records))
    return lease.run_id, lease.token, position, len(records), data


def append(connection: sqlite3.Connection, writes: Sequence[Append]) -> Iterator[Exception | None]:
    """Inside a transaction, give each write its own answer."""
    for start in range(0, len(writes), _ROWS_AT_ONCE):
        part = writes[start : start + _ROWS_AT_ONCE]
        if _attempt(connection, part):
            yield from [None] * len(part)
        else:
            yield from (None if _attempt(connection, [write]) else _diagnose(connection, write) for write in part)


def _attempt(connection: sqlite3.Connection, writes: Sequence[Append]) -> bool:
    with suppress(sqlite3.IntegrityError):
        if statement := insert(writes):
            connection.execute(*statement)
            return True
        if len(writes) == 1:
            _insert_large(connection, writes[0])
            return True
    return False


def _insert_large(connection: sqlite3.Connection, write: Append) -> None:
    """A row for each record, filled in place: SQLite would copy a bound value twice."""
    statement = _insert(1).replace("?5", "zeroblob(?5)")
    for position, record in enumerate(write.records, write.position):
        row = connection.execute(statement, (write.lease.run_id, write.lease.token, position, 1, len(record))).lastrowid
        with connection.blobopen("writes", "data", row or 0) as blob:
            blob.write(record)


def _diagnose(connection: sqlite3.Connection, write: Append) -> Exception | None:
    lease, position, records = write
    if connection.execute("SELECT token FROM runs WHERE run_id = ?", (lease.run_id,)).fetchall() != [(lease.token,)]:
        return lease_void(lease)
    saved = read(connection, lease.run_id)
    landed = position <= len(saved) and saved[position : position + len(records)] == list(records)
    return None if landed else wrong_position(write)


def ends(connection: sqlite3.Connection, run_id: str) -> tuple[int, int, int]:
    """A run's row, its last write and its length. A run that only the spare index knows is damaged."""
    rows = connection.execute("SELECT id, last, length FROM runs WHERE run_id = ?", (run_id,)).fetchall()
    if not rows and connection.execute("SELECT 1 FROM runs WHERE '.' || run_id = ?", (f".{run_id}",)).fetchall():
        raise records_missing(run_id)
    return rows[0] if rows else (0, 0, 0)


def read(connection: sqlite3.Connection, run_id: str) -> list[bytes]:
    run, last, length = ends(connection, run_id)
    page = _PAGE.format("data" if _JOINS_ANY_BYTES else "hex(data)")
    records: list[bytes] = []
    try:
        while last:
            [(last, counts, sizes, joined)] = connection.execute(page, (run, last, _BYTES_AT_ONCE)).fetchall()
            joined = joined or b"" if _JOINS_ANY_BYTES else bytes.fromhex((joined or b"").decode())
            spans = pairwise(accumulate(map(int, sizes.split(",")), initial=0))
            for count, (start, end) in zip(counts.split(","), spans, strict=True):
                if count == "1":
                    records.append(joined[start:end])
                else:
                    records += reversed(msgpack.unpackb(joined[start:end]))
    except (AttributeError, TypeError, ValueError) as error:
        raise records_missing(run_id) from error
    if len(records) != length or set(map(type, records)) - {bytes}:
        raise records_missing(run_id)
    return records[::-1]


def drop(connection: sqlite3.Connection, run_id: str) -> None:
    run, last, _ = ends(connection, run_id)
    connection.execute(_DROP, (run, last, float("inf")))
