"""The tables, and how a file is recognised and set up."""

import sqlite3
import time

from agentguard._base.errors import CorruptData, StoreError

APPLICATION_ID = int.from_bytes(b"AgGd")
VERSION = 2

# The writes of all runs go to the end of one table with no index, so that a commit for a hundred runs dirties a few
# adjacent pages. A run finds its own by following `previous` back from `last`.
_TABLES = (
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        run_id TEXT NOT NULL UNIQUE,
        token TEXT,
        owner TEXT,
        expires REAL NOT NULL,
        finished INTEGER NOT NULL,
        updated_at REAL NOT NULL,
        length INTEGER NOT NULL DEFAULT 0,
        last INTEGER NOT NULL DEFAULT 0
    )""",
    # SQLite has no checksums, and with one damaged byte in its only index a run would seem new and start over.
    "CREATE INDEX spare_run_ids ON runs ('.' || run_id)",
    "CREATE INDEX finished_runs ON runs (updated_at) WHERE finished",
    """CREATE TABLE writes (
        id INTEGER PRIMARY KEY,
        run INTEGER NOT NULL,
        previous INTEGER NOT NULL,
        count INTEGER NOT NULL,
        data BLOB NOT NULL
    )""",
    """CREATE TRIGGER advance AFTER INSERT ON writes BEGIN
        UPDATE runs SET last = NEW.id, length = length + NEW.count WHERE id = NEW.run;
    END""",
    """CREATE TABLE blobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        key TEXT UNIQUE,
        size INTEGER NOT NULL,
        keep_until REAL NOT NULL
    )""",
    "CREATE TABLE chunks (id INTEGER PRIMARY KEY, blob INTEGER NOT NULL, data BLOB NOT NULL)",
    "CREATE INDEX chunks_of_blob ON chunks (blob)",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
_LABELS = (
    "ALTER TABLE runs ADD COLUMN label TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN due REAL",
    "ALTER TABLE runs ADD COLUMN detail TEXT NOT NULL DEFAULT ''",
    "CREATE INDEX unfinished_runs ON runs (label, due) WHERE NOT finished",
)
_MIGRATIONS = (_TABLES, _LABELS)
"""The statements that lead from each version to the next, starting with an empty file."""


def version_of(connection: sqlite3.Connection, path: str) -> int:
    """The version of our tables, or 0 for an empty database. Any other database is refused."""
    [(application, version, tables)] = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if not application and not tables:
        return 0
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's SQLite database: give agentguard a file of its own")
    if not 1 <= version <= VERSION:
        raise CorruptData(f"{path} has schema version {version}, and this agentguard reads {VERSION}: upgrade it")
    return int(version)


def set_up(connection: sqlite3.Connection, path: str, patience: float) -> None:
    """Create the tables, or bring them up to date. Only writing does this: reading leaves an old file as it is."""
    ready = version_of(connection, path) == VERSION
    _switch_to_wal(connection, patience)
    if not ready:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for statements in _MIGRATIONS[version_of(connection, path) :]:
                for statement in statements:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {VERSION}")


def _switch_to_wal(connection: sqlite3.Connection, patience: float) -> None:
    # When processes race to make the first switch, SQLite reports "locked" without waiting for its busy timeout.
    deadline = time.monotonic() + patience
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
