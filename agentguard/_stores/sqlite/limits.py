"""Shared pools' records on SQLite."""

import time
from collections.abc import Generator

from agentguard._stores.limits import WATCH_SECONDS, LimitRecord
from agentguard._stores.sqlite.database import Database

POLL = 0.01
"""SQLite cannot tell one process of another's write."""


class SQLiteLimits:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self, name: str) -> LimitRecord:
        with self._database.snapshot() as connection:
            row = None
            if connection and connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'limits'").fetchall():
                row = connection.execute("SELECT data FROM limits WHERE name = ?", (name,)).fetchone()
        return LimitRecord(row and row[0], time.time())

    def swap(self, name: str, old: bytes | None, new: bytes, *, announce: bool) -> bool:
        with self._database.transaction() as connection:
            if old is None:
                connection.execute("CREATE TABLE IF NOT EXISTS limits (name TEXT PRIMARY KEY, data BLOB NOT NULL)")
                return bool(connection.execute("INSERT OR IGNORE INTO limits VALUES (?, ?)", (name, new)).rowcount)
            swap = "UPDATE limits SET data = ? WHERE name = ? AND data = ?"
            return bool(connection.execute(swap, (new, name, old)).rowcount)

    def watch(self, name: str) -> Generator[bool, None, None]:
        seen, quiet_since = self.read(name)
        yield True
        while True:
            time.sleep(POLL)
            data, now = self.read(name)
            if data != seen or now - quiet_since >= WATCH_SECONDS:
                yield data != seen
                seen, quiet_since = data, now
