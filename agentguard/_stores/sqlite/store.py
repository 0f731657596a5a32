"""The store protocol on SQLite, and its leases."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence

from agentguard._base.errors import CorruptData
from agentguard._stores.limits import SharedLimits
from agentguard._stores.protocol import Append, Label, Lease, RunEntry, lease_void, run_held
from agentguard._stores.sqlite import journals
from agentguard._stores.sqlite.blobs import Blobs
from agentguard._stores.sqlite.database import PATIENCE, Database
from agentguard._stores.sqlite.limits import SQLiteLimits

_HELD = "run_id = ? AND token = ?"
# Fails for a run that exists, also if only the spare index knows of it.
_CREATE = """
    INSERT INTO runs (run_id, token, owner, expires, finished, updated_at)
    VALUES (CASE WHEN NOT EXISTS (SELECT 1 FROM runs WHERE '.' || run_id = '.' || ?1) THEN ?1 END, ?2, ?3, ?4, 0, ?5)
"""
_RENEW = f"UPDATE runs SET expires = ? WHERE {_HELD}"
_RELEASE = f"UPDATE runs SET token = NULL, owner = NULL, expires = 0, finished = ?, updated_at = ? WHERE {_HELD}"
_ENTRY = "run_id, finished, updated_at, CASE WHEN expires > ? THEN owner END"
_UNLABELLED_RUNS = "(SELECT *, '' AS label, NULL AS due, '' AS detail FROM runs)"


class SQLiteStore(Blobs):
    parallel_calls = 2
    """More threads would only queue for its two connections."""

    def __init__(self, path: str, *, patience: float = PATIENCE, pause: Callable[[float], object] = time.sleep) -> None:
        super().__init__(Database(os.path.abspath(path), patience), pause)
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
                " DO UPDATE SET token = ?2, owner = ?3, expires = ?4, finished = 0, updated_at = ?5,"
                " label = '', due = NULL, detail = ''",
                (run_id, token, owner, now + seconds, now),
            )
        return Lease(run_id, owner, token)

    def renew(self, lease: Lease, seconds: float) -> None:
        if not self.renew_all([(lease, seconds)])[0]:
            raise lease_void(lease)

    def renew_all(self, leases: Sequence[tuple[Lease, float]]) -> list[bool]:
        with self._database.transaction() as connection:
            rows = [(time.time() + seconds, lease.run_id, lease.token) for lease, seconds in leases]
            if connection.executemany(_RENEW, rows).rowcount == len(rows):
                return [True] * len(rows)
            return [bool(connection.execute(_RENEW, row).rowcount) for row in rows]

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
            if not connection.execute(f"{then} WHERE {_HELD}", (lease.run_id, lease.token)).rowcount:
                raise lease_void(lease)

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        if finished_before is None:
            return self._entries("")
        return self._entries("WHERE finished AND updated_at < ?", finished_before)

    def entry(self, run_id: str) -> RunEntry | None:
        return next(iter(self._entries("WHERE run_id = ?", run_id)), None)

    def _entries(self, condition: str, *values: object) -> list[RunEntry]:
        rows = self._database.query(f"SELECT {_ENTRY} FROM runs {condition}", (time.time(), *values))
        return [RunEntry(run_id, bool(finished), updated_at, owner) for run_id, finished, updated_at, owner in rows]

    def label(self, labels: Sequence[tuple[Lease, Label]]) -> None:
        with self._database.transaction() as connection:
            connection.executemany(
                f"UPDATE runs SET label = ?, due = ?, detail = ? WHERE {_HELD}",
                [(*label, lease.run_id, lease.token) for lease, label in labels],
            )

    def unfinished_runs(
        self,
        *,
        labels: Collection[str] | None = None,
        run_ids: Collection[str] | None = None,
        due_by: float | None = None,
    ) -> list[tuple[RunEntry, Label]]:
        conditions = {
            " AND label IN (SELECT value FROM json_each(?))": None if labels is None else json.dumps([*labels]),
            " AND run_id IN (SELECT value FROM json_each(?))": None if run_ids is None else json.dumps([*run_ids]),
            " AND due <= ?": due_by,
        }
        given = {condition: value for condition, value in conditions.items() if value is not None}
        table = _UNLABELLED_RUNS if self._database.query("PRAGMA user_version") == [(1,)] else "runs"
        statement = f"SELECT {_ENTRY}, label, due, detail FROM {table} WHERE NOT finished{''.join(given)}"
        return [
            (RunEntry(run_id, False, updated_at, owner), Label(*label))
            for run_id, _, updated_at, owner, *label in self._database.query(statement, (time.time(), *given.values()))
        ]

    def finished_runs(self, limit: int | None) -> list[tuple[str, float]]:
        statement = "SELECT run_id, updated_at FROM runs WHERE finished ORDER BY updated_at DESC LIMIT ?"
        return self._database.query(statement, (-1 if limit is None else limit,))

    def shared_limits(self) -> SharedLimits:
        return SQLiteLimits(self._database)

    def close(self) -> None:
        self._database.close()
