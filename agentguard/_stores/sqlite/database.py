"""Connections to one file: opened on first use, closed before a fork, and opened again if the file is replaced."""

import functools
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from agentguard._base.errors import CheckpointError, CorruptData, StoreError
from agentguard._runtime.process import ExitStage, on_exit, on_fork
from agentguard._stores.protocol import DEFAULT_FOLDER
from agentguard._stores.sqlite import schema

PATIENCE = 30.0
"""Seconds to wait for another writer."""

_MAX_OPEN_FILES = 32
_TRUST_FILE_FOR = 0.02
_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    "temp_store = MEMORY",
    "secure_delete = FAST",
    "journal_size_limit = 67108864",
)


class _Slot:
    """A connection, and the lock that gives it to one thread at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.connection: sqlite3.Connection | None = None

    def close(self) -> None:
        with self.lock:
            connection, self.connection = self.connection, None
            if connection is not None:
                connection.close()


class Database:
    """Reads have a connection of their own, so that they never hold up a write."""

    def __init__(self, path: str, patience: float) -> None:
        self.path = path
        self._patience = patience
        self._writer = _Slot()
        self._reader = _Slot()
        self._file: tuple[int, int] | None = None
        self._file_seen_at = 0.0
        self._process = _process()
        self._process.add(self)

    def query(self, statement: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one reading statement. A store that does not exist has no rows, and is not created."""
        with self._reading() as connection:
            return connection.execute(statement, parameters).fetchall() if connection else []

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection | None]:
        """For several reading statements that must agree. ``None`` if the store does not exist."""
        with self._reading() as connection, connection or nullcontext():
            if connection:
                connection.execute("BEGIN")
            yield connection

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        with self._using(self._reader):
            if self._reader.connection is None:
                self._reader.connection = self._open_reader()
            yield self._reader.connection

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._using(self._writer):
            if self._writer.connection is None:
                self._writer.connection = self._open_writer()
            with self._writer.connection as connection:
                # A deferred transaction that later writes fails at once when another process got there first.
                connection.execute("BEGIN IMMEDIATE")
                yield connection

    def try_commit(self, statement: str, parameters: Sequence[object]) -> bool:
        """Commit one statement with the least work. False if it broke a constraint or needs a ``transaction``."""
        # A write to a file that has been deleted would succeed, and be lost. Looking every time would cost too much.
        if time.monotonic() - self._file_seen_at > _TRUST_FILE_FOR and not self._is_same_file():
            return False
        writer = self._writer
        if not writer.lock.acquire(timeout=self._patience):
            raise self._busy()
        try:
            if writer.connection is None:
                return False
            writer.connection.execute(statement, parameters)
            return True
        except sqlite3.IntegrityError:
            return False
        except sqlite3.Error as error:
            raise self._failure(error) from error
        finally:
            writer.lock.release()

    def close(self) -> None:
        with self._writer.lock, self._reader.lock:
            self._reader.close()
            self._writer.close()
            self._file = None

    def close_if_idle(self) -> None:
        for slot in (self._reader, self._writer):
            if slot.lock.acquire(blocking=False):
                try:
                    slot.close()
                finally:
                    slot.lock.release()

    def hold(self) -> None:
        self._writer.lock.acquire()
        self._reader.lock.acquire()
        self.close()

    def let_go(self) -> None:
        self._reader.lock.release()
        self._writer.lock.release()

    @contextmanager
    def _using(self, slot: _Slot) -> Iterator[None]:
        try:
            if self._file is not None and not self._is_same_file():
                self.close()
            if not slot.lock.acquire(timeout=self._patience):
                raise self._busy()
            try:
                yield
            finally:
                slot.lock.release()
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            raise self._failure(error) from error

    def _is_same_file(self) -> bool:
        self._file_seen_at = time.monotonic()
        try:
            return self._file == self._identity()
        except OSError:
            return False

    def _identity(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return None
        return status.st_dev, status.st_ino

    def _open_reader(self) -> sqlite3.Connection | None:
        if self._identity() is None:
            return None
        with self._connecting() as connection:
            if schema.version_of(connection, self.path):
                return connection
        connection.close()
        return None

    def _open_writer(self) -> sqlite3.Connection:
        with self._process.opening:
            _create(Path(self.path))
        with self._connecting() as connection:
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}").fetchall()
            schema.set_up(connection, self.path, self._patience)
            return connection

    @contextmanager
    def _connecting(self) -> Iterator[sqlite3.Connection]:
        self._process.make_room(self)
        with self._process.opening:
            connection = sqlite3.connect(
                Path(self.path).as_uri() + "?mode=rw",
                uri=True,
                timeout=self._patience,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=256,
            )
            self._file = self._file or self._identity()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise

    def _busy(self) -> StoreError:
        return StoreError(f"the store {self.path} stayed busy for {self._patience:g} s")

    def _failure(self, error: Exception) -> CheckpointError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return StoreError(f"{self.path} is not an agentguard store: it is not a SQLite database")
        if code == sqlite3.SQLITE_CORRUPT or isinstance(error, UnicodeDecodeError):
            return CorruptData(f"the store {self.path} is damaged: {error}")
        if code == sqlite3.SQLITE_BUSY:
            return self._busy()
        return StoreError(f"cannot use the store {self.path}: {error}")


def _create(path: Path) -> None:
    """Make the file for its owner alone; SQLite gives its side files the same mode."""
    ours = path.parent.name == DEFAULT_FOLDER
    path.parent.mkdir(mode=0o700 if ours else 0o777, parents=True, exist_ok=True)
    if ours and not (ignore := path.parent / ".gitignore").exists():
        ignore.write_text("*\n")
    with suppress(FileExistsError):
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


class _Process:
    """All the databases of this process."""

    def __init__(self) -> None:
        # Closing any descriptor of a file drops the process's locks on it, so creating and connecting take turns.
        self.opening = threading.Lock()
        self._joining = threading.RLock()
        self._all: weakref.WeakSet[Database] = weakref.WeakSet()
        self._recent: dict[Database, None] = {}
        self._held: list[Database] = []
        on_fork(before=self._hold, in_parent=self._let_go, in_child=self._let_go)

    def add(self, database: Database) -> None:
        with self._joining:
            self._all.add(database)

    def make_room(self, database: Database) -> None:
        """Keep a process that uses a file per job from running out of descriptors."""
        on_exit(ExitStage.STORES, self._close)
        with self.opening:
            self._recent.pop(database, None)
            self._recent[database] = None
            surplus = list(self._recent)[:-_MAX_OPEN_FILES]
            for oldest in surplus:
                del self._recent[oldest]
        for oldest in surplus:
            oldest.close_if_idle()

    def _close(self) -> None:
        for database in list(self._recent):
            database.close_if_idle()

    def _hold(self) -> None:
        # A child that inherits a connection believes it has the parent's file locks, and loses committed rows.
        self._joining.acquire()
        self._held = list(self._all)
        for database in self._held:
            database.hold()

    def _let_go(self) -> None:
        while self._held:
            self._held.pop().let_go()
        self._joining.release()


_process = functools.cache(_Process)
