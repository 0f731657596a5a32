"""Blobs, written and removed a chunk at a time so that journal writes get their turn in between.

A row of ``blobs`` with no key is either still being written or no longer wanted, and is swept after ``keep_until``.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from agentguard._base.errors import CorruptData, StoreError
from agentguard._stores.sqlite.database import Database

CHUNK = 1 << 20
_ABANDONED_AFTER = 3600.0
_SWEPT_AT_ONCE = 8


class Blobs:
    def __init__(self, database: Database, pause: Callable[[float], object]) -> None:
        self._database = database
        self._pause = pause

    def put_blob(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        view = memoryview(data)
        *leading, last = [view[start : start + CHUNK] for start in range(0, len(data) or 1, CHUNK)]
        blob = None
        for chunk in leading:
            with self._turn() as connection:
                blob = _add_chunk(connection, blob, chunk)
        with self._database.transaction() as connection:
            blob = _add_chunk(connection, blob, last)
            taken = if_absent and connection.execute("SELECT 1 FROM blobs WHERE key = ?", (key,)).fetchall()
            if not taken:
                connection.execute("UPDATE blobs SET key = NULL WHERE key = ?", (key,))
            connection.execute("UPDATE blobs SET key = ?, keep_until = 0 WHERE id = ?", (None if taken else key, blob))
            more = _sweep(connection)
        self._finish_sweep(more)
        return not taken

    def get_blob(self, key: str) -> bytes | None:
        rows = self._database.query(
            "SELECT size, CAST(data AS BLOB) FROM blobs LEFT JOIN chunks ON blob = blobs.id"
            " WHERE key = ? ORDER BY chunks.id",
            (key,),
        )
        if not rows:
            return None
        data = b"".join(chunk or b"" for _, chunk in rows)
        if len(data) != rows[0][0]:
            raise CorruptData(f"the blob {key!r} in {self._database.path} is damaged: part of it is missing")
        return data

    def blob_keys(self, prefix: str) -> list[str]:
        # No byte of UTF-8 is 0xff, so the upper bound sorts after every key with this prefix.
        rows = self._database.query(
            "SELECT key FROM blobs WHERE key >= ? AND key < CAST(? AS TEXT) ORDER BY key",
            (prefix, prefix.encode() + b"\xff"),
        )
        return [key for (key,) in rows]

    def delete_blobs(self, keys: Sequence[str]) -> None:
        if keys:
            with self._database.transaction() as connection:
                connection.executemany("UPDATE blobs SET key = NULL WHERE key = ?", [(key,) for key in keys])
                more = _sweep(connection)
            self._finish_sweep(more)

    def _finish_sweep(self, more: bool) -> None:
        while more:
            with self._turn() as connection:
                more = _sweep(connection)

    @contextmanager
    def _turn(self) -> Iterator[sqlite3.Connection]:
        """Write, then stand back for as long: SQLite keeps no queue, so waiting writers need a gap to find."""
        with self._database.transaction() as connection:
            started = time.monotonic()
            yield connection
        self._pause(min(time.monotonic() - started, 0.05))


def _add_chunk(connection: sqlite3.Connection, blob: int | None, chunk: memoryview) -> int | None:
    keep_until = time.time() + _ABANDONED_AFTER
    if blob is None:
        blob = connection.execute("INSERT INTO blobs (size, keep_until) VALUES (0, ?)", (keep_until,)).lastrowid
    grown = connection.execute(
        "UPDATE blobs SET size = size + ?, keep_until = ? WHERE id = ? AND keep_until > 0",
        (len(chunk), keep_until, blob),
    )
    if not grown.rowcount:
        raise StoreError("a blob was removed while it was being written")
    connection.execute("INSERT INTO chunks (blob, data) VALUES (?, ?)", (blob, chunk))
    return blob


def _sweep(connection: sqlite3.Connection) -> bool:
    """Remove a few unwanted chunks, and say whether more may be left."""
    connection.execute(
        "UPDATE blobs SET keep_until = 0 WHERE key IS NULL AND keep_until BETWEEN 1 AND ?", (time.time(),)
    )
    unwanted = "key IS NULL AND keep_until = 0"
    chunks = connection.execute(
        f"SELECT chunks.id, length(data) FROM blobs JOIN chunks ON blob = blobs.id WHERE {unwanted} LIMIT 1000"
    ).fetchall()
    allowance = _SWEPT_AT_ONCE * CHUNK
    more = len(chunks) == 1000
    for chunk, size in chunks:
        if allowance <= 0:
            more = True
            break
        connection.execute("DELETE FROM chunks WHERE id = ?", (chunk,))
        allowance -= size
    connection.execute(
        f"DELETE FROM blobs WHERE {unwanted} AND NOT EXISTS (SELECT 1 FROM chunks WHERE blob = blobs.id)"
    )
    return more
