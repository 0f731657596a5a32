"""Leases and journals in SQLite."""

import functools
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgpack

from agentguard._errors import CorruptData
from agentguard.stores.protocol import Append, Lease, RunEntry
from agentguard.stores.refusals import lease_void, records_missing, run_held, wrong_position
from agentguard.stores.sqlite.blobs import Blobs
from agentguard.stores.sqlite.database import Database

# A statement with many rows copies them all first, and is compiled once for each number of rows.
_ROWS_AT_ONCE = 190  # Five parameters each, and old builds of SQLite allow 999.
_BYTES_AT_ONCE = 1 << 20

_HELD = "run_id = ? AND token = ?"
_ENTRIES = "SELECT run_id, finished, updated_at, CASE WHEN expires > ? THEN owner END FROM runs"
_CURRENT = "FROM runs WHERE run_id = ?1 AND token = ?2 AND length = ?3"
_CHAIN = """
    WITH RECURSIVE chain (id, run, previous, count, data) AS (
        SELECT last + 1, id, last, length, NULL FROM runs WHERE run_id = ?
        UNION ALL
        SELECT writes.id, writes.run, writes.previous, writes.count, {data} FROM chain JOIN writes
        ON writes.id = chain.previous AND writes.id < chain.id AND writes.run = chain.run
    )
"""
# The first row has the run's length, and the rest its writes from the last to the first.
_READ = _CHAIN.format(data="CAST(writes.data AS BLOB)") + "SELECT count, data FROM chain"
_DROP = _CHAIN.format(data="1") + "DELETE FROM writes WHERE id IN (SELECT id FROM chain WHERE data)"


@functools.cache
def _insert(rows: int) -> str:
    """A void lease or a wrong position leaves ``run`` null, which fails the whole statement."""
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


def _together(writes: Sequence[Append]) -> tuple[str, Sequence[object]] | None:
    """One statement for several writes, if they are few, small and to different runs."""
    if len(writes) > _ROWS_AT_ONCE or sum(len(record) for write in writes for record in write.records) > _BYTES_AT_ONCE:
        return None
    if len({write.lease.run_id for write in writes}) < len(writes):
        return None
    return _insert(len(writes)), list(chain.from_iterable(map(_row, writes)))


def _records(run_id: str, rows: list[Any]) -> list[bytes]:
    records: list[bytes] = []
    try:
        for count, data in rows[:0:-1]:
            if count == 1:
                records.append(data)
            else:
                records += msgpack.unpackb(data)
    except (ValueError, TypeError) as error:
        raise records_missing(run_id) from error
    if rows and (len(records) != rows[0][0] or set(map(type, records)) - {bytes}):
        raise records_missing(run_id)
    return records


class SQLiteStore(Blobs):
    def __init__(self, path: str) -> None:
        super().__init__(Database(os.path.abspath(path)))
        self.url = f"sqlite:///{self._database.path}"

    def __repr__(self) -> str:
        return f"SQLiteStore({self._database.path!r})"

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        lease = Lease(run_id, owner, os.urandom(12).hex())
        with self._database.transaction() as connection:
            now = time.time()
            held = connection.execute("SELECT owner FROM runs WHERE run_id = ? AND expires > ?", (run_id, now))
            for (holder,) in held.fetchall():
                if holder != replacing:
                    raise run_held(run_id, holder)
            connection.execute(
                "INSERT INTO runs (run_id, token, owner, expires, finished, updated_at) VALUES (?1, ?2, ?3, ?4, 0, ?5)"
                " ON CONFLICT (run_id)"
                " DO UPDATE SET token = ?2, owner = ?3, expires = ?4, finished = 0, updated_at = ?5",
                (run_id, lease.token, owner, now + seconds, now),
            )
        return lease

    def renew(self, lease: Lease, seconds: float) -> None:
        with self._database.transaction() as connection:
            _change(connection, lease, "UPDATE runs SET expires = ?", time.time() + seconds)

    def release(self, lease: Lease, *, finished: bool) -> None:
        with self._database.transaction() as connection:
            connection.execute(
                f"UPDATE runs SET token = NULL, owner = NULL, expires = 0, finished = ?, updated_at = ? WHERE {_HELD}",
                (finished, time.time(), lease.run_id, lease.token),
            )

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        # The fewer statements the better: after each, this thread has to win the interpreter lock back.
        if not writes:
            return []
        together = (_insert(1), _row(writes[0])) if len(writes) == 1 else _together(writes)
        if together and self._database.try_commit(*together):
            return [None] * len(writes)
        answers: list[Exception | None] = []
        with self._database.transaction() as connection:
            for start in range(0, len(writes), _ROWS_AT_ONCE):
                answers += _append_all(connection, writes[start : start + _ROWS_AT_ONCE])
        return answers

    def read(self, run_id: str) -> list[bytes]:
        try:
            rows = self._database.query(_READ, (run_id,))
        except CorruptData as error:
            raise CorruptData(f"cannot read run {run_id!r}: {error}") from error
        return _records(run_id, rows)

    def clear(self, lease: Lease) -> None:
        self._drop_records(lease, "UPDATE runs SET length = 0, last = 0")

    def delete(self, lease: Lease) -> None:
        self._drop_records(lease, "DELETE FROM runs")

    def _drop_records(self, lease: Lease, then: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(_DROP, (lease.run_id,))
            _change(connection, lease, then)

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        if finished_before is None:
            return self._entries("")
        return self._entries("WHERE finished AND updated_at < ?", finished_before)

    def entry(self, run_id: str) -> RunEntry | None:
        return next(iter(self._entries("WHERE run_id = ?", run_id)), None)

    def _entries(self, condition: str, *values: object) -> list[RunEntry]:
        rows = self._database.query(f"{_ENTRIES} {condition}", (time.time(), *values))
        return [RunEntry(run_id, bool(finished), updated_at, owner) for run_id, finished, updated_at, owner in rows]

    def close(self) -> None:
        self._database.close()


def _change(connection: sqlite3.Connection, lease: Lease, statement: str, *values: object) -> None:
    if not connection.execute(f"{statement} WHERE {_HELD}", (*values, lease.run_id, lease.token)).rowcount:
        raise lease_void(lease)


def _append_all(connection: sqlite3.Connection, writes: Sequence[Append]) -> list[Exception | None]:
    if together := _together(writes):
        with suppress(sqlite3.IntegrityError):
            connection.execute(*together)
            return [None] * len(writes)
    return [_append(connection, write) for write in writes]


def _append(connection: sqlite3.Connection, write: Append) -> Exception | None:
    lease, position, records = write
    try:
        connection.execute(_insert(1), _row(write))
        return None
    except sqlite3.IntegrityError:
        if not connection.execute(f"SELECT 1 FROM runs WHERE {_HELD}", (lease.run_id, lease.token)).fetchall():
            return lease_void(lease)
    saved = _records(lease.run_id, connection.execute(_READ, (lease.run_id,)).fetchall())
    landed = position <= len(saved) and saved[position : position + len(records)] == list(records)
    return None if landed else wrong_position(write)
