"""The store protocol on SQLite, and its leases."""

import os
import sqlite3
import time
from collections.abc import Sequence

from agentguard._base.errors import CorruptData
from agentguard._stores.protocol import Append, Lease, RunEntry
from agentguard._stores.refusals import lease_void, run_held
from agentguard._stores.sqlite import journals
from agentguard._stores.sqlite.blobs import Blobs
from agentguard._stores.sqlite.database import Database

_HELD = "run_id = ? AND token = ?"
# Fails for a run that exists, also if only the spare index knows of it.
_CREATE = """
    INSERT INTO runs (run_id, token, owner, expires, finished, updated_at)
    VALUES (CASE WHEN NOT EXISTS (SELECT 1 FROM runs WHERE '.' || run_id = '.' || ?1) THEN ?1 END, ?2, ?3, ?4, 0, ?5)
"""
_RELEASE = f"UPDATE runs SET token = NULL, owner = NULL, expires = 0, finished = ?, updated_at = ? WHERE {_HELD}"
_ENTRIES = "SELECT run_id, finished, updated_at, CASE WHEN expires > ? THEN owner END FROM runs"


class SQLiteStore(Blobs):
    parallel_calls = 2
    """More threads would only queue for its two connections."""

    def __init__(self, path: str) -> None:
        super().__init__(Database(os.path.abspath(path)))
        self.url = f"sqlite:///{self._database.path}"

    def __repr__(self) -> str:
        return f"SQLiteStore({self._database.path!r})"

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        token, now = os.urandom(12).hex(), time.time()
        if self._database.try_commit(_CREATE, (run_id, token, owner, now + seconds, now)):
            return Lease(run_id, owner, token, created=True)
        with self._database.transaction() as connection:
            journals.ends(connection, run_id)  # A damaged run must not be created anew.
            now = time.time()
            held = connection.execute("SELECT owner FROM runs WHERE run_id = ? AND expires > ?", (run_id, now))
            for (holder,) in held.fetchall():
                if holder != replacing:
                    raise run_held(run_id, holder)
            connection.execute(
                "INSERT INTO runs (run_id, token, owner, expires, finished, updated_at) VALUES (?1, ?2, ?3, ?4, 0, ?5)"
                " ON CONFLICT (run_id)"
                " DO UPDATE SET token = ?2, owner = ?3, expires = ?4, finished = 0, updated_at = ?5",
                (run_id, token, owner, now + seconds, now),
            )
        return Lease(run_id, owner, token)

    def renew(self, lease: Lease, seconds: float) -> None:
        with self._database.transaction() as connection:
            _change(connection, lease, "UPDATE runs SET expires = ?", time.time() + seconds)

    def release(self, lease: Lease, *, finished: bool) -> None:
        values = finished, time.time(), lease.run_id, lease.token
        if not self._database.try_commit(_RELEASE, values):
            with self._database.transaction() as connection:
                connection.execute(_RELEASE, values)

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        # The fewer statements the better: after each, this thread has to win the interpreter lock back.
        if not writes:
            return []
        statement = journals.insert(writes)
        if statement and self._database.try_commit(*statement):
            return [None] * len(writes)
        with self._database.transaction() as connection:
            return list(journals.append(connection, writes))

    def read(self, run_id: str) -> list[bytes]:
        try:
            with self._database.snapshot() as connection:
                return journals.read(connection, run_id) if connection else []
        except CorruptData as error:
            if not isinstance(error.__cause__, sqlite3.Error):
                raise
            raise CorruptData(f"cannot read run {run_id!r}: {error}") from error

    def clear(self, lease: Lease) -> None:
        self._drop_records(lease, "UPDATE runs SET length = 0, last = 0")

    def delete(self, lease: Lease) -> None:
        self._drop_records(lease, "DELETE FROM runs")

    def _drop_records(self, lease: Lease, then: str) -> None:
        with self._database.transaction() as connection:
            journals.drop(connection, lease.run_id)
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
