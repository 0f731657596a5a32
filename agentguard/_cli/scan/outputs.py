"""Where the items' output is kept: a little in the run's journal, the rest in files."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple

from agentguard._isolation.process.child import watched_folder
from agentguard._stores.protocol import Store

TINY = 64
"""Bytes that take no more room in the journal than the name of a file would."""
SMALL = 32 << 10
SMALL_IN_ALL = 8 << 20
"""A journal is read into memory whole, so only this much small output goes into it."""
CHUNK = 1 << 20

_BLOBS = "scan-output/"
_BLOB_BYTES = 4 << 20

Kept = bytes | tuple[str, int, int]
"""The bytes, or the name, size and CRC of their file."""


class Output(NamedTuple):
    """What one command did, as it is saved."""

    returncode: int
    stdout: Kept
    stderr: Kept
    files_after: bytes = b""
    """A digest of the files that its words name, as it left them."""


def database_of(store: Store) -> str | None:
    return store.url.removeprefix("sqlite:///") if store.url.startswith("sqlite:///") else None


def _key(run_id: str) -> str:
    return hashlib.sha256(os.fsencode(run_id)).hexdigest()[:24]


class OutputFiles:
    """One run's files. They lie beside a SQLite store. Any other store gets a copy, which other machines can read."""

    def __init__(self, store: Store, run_id: str, stack: ExitStack) -> None:
        database = database_of(store)
        self._store, self._prefix = store, f"{_BLOBS}{_key(run_id)}/"
        self.is_remote = database is None
        self._folder = f"{database}-output/{_key(run_id)}" if database else stack.enter_context(watched_folder())
        self._journal_room = SMALL_IN_ALL

    def create(self) -> tuple[str, BinaryIO]:
        if not os.path.isdir(self._folder):
            for folder in (os.path.dirname(self._folder), self._folder):
                os.makedirs(folder, 0o700, exist_ok=True)
        name = os.urandom(8).hex()
        return name, open(self._path(name), "wb")

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, os.path.basename(name))

    def fits_journal(self, size: int) -> bool:
        """If so, the room is taken."""
        if TINY < size <= self._journal_room:
            self._journal_room -= size
            return True
        return size <= TINY

    def chunks(self, kept: Kept, size: int = CHUNK) -> Iterator[bytes]:
        if isinstance(kept, bytes):
            yield from filter(None, [kept])
            return
        with open(self._path(kept[0]), "rb", buffering=0) as file:
            yield from iter(lambda: file.read(size), b"")

    def discard(self, kept: Kept) -> None:
        if not isinstance(kept, bytes):
            with suppress(OSError):
                os.remove(self._path(kept[0]))

    # These block.

    def upload(self, *streams: Kept) -> None:
        for kept in streams:
            if not isinstance(kept, bytes):
                for number, data in enumerate(self.chunks(kept, _BLOB_BYTES)):
                    self._store.put_blob(f"{self._prefix}{kept[0]}/{number}", data)

    def recover(self, kept: Kept) -> bool:
        """Make an earlier session's output ready to read. False if it is gone or damaged."""
        if isinstance(kept, bytes):
            return True
        name, size, checksum = kept
        if self.is_remote and not os.path.exists(self._path(name)):
            with open(self._path(name), "wb") as file:
                for number in range(-(-size // _BLOB_BYTES)):
                    file.write(self._store.get_blob(f"{self._prefix}{name}/{number}") or b"")
        try:
            found = 0
            for data in self.chunks(kept):
                found = zlib.crc32(data, found)
            return (os.path.getsize(self._path(name)), found) == (size, checksum)
        except FileNotFoundError:
            return False

    def clear(self) -> None:
        if self.is_remote:
            self._store.delete_blobs(self._store.blob_keys(self._prefix))
        else:
            shutil.rmtree(self._folder, ignore_errors=True)


def remove_orphans(store: Store) -> None:
    """Remove the output of scans whose runs have been deleted."""
    database = database_of(store)
    # Listed before the runs, since a run is there before its output.
    folders = os.listdir(f"{database}-output") if database and os.path.isdir(f"{database}-output") else []
    blobs = [] if database else store.blob_keys(_BLOBS)
    if folders or blobs:
        wanted = {_key(run.run_id) for run in store.runs()}
        for name in set(folders) - wanted:
            shutil.rmtree(f"{database}-output/{name}", ignore_errors=True)
        if orphans := [key for key in blobs if key.split("/")[1] not in wanted]:
            store.delete_blobs(orphans)


class Spool:
    """Takes one stream of one command as it arrives."""

    def __init__(self, files: OutputFiles) -> None:
        self._files = files
        self._held = b""
        self._file: BinaryIO | None = None
        self._name, self._size, self._checksum = "", 0, 0
        self.error: OSError | None = None

    def add(self, data: bytes) -> None:
        if self._file is None and len(self._held) + len(data) <= SMALL:
            self._held += data
        else:
            self._write(data)

    def _write(self, data: bytes) -> None:
        if self.error is None:
            try:
                if self._file is None:
                    self._name, self._file = self._files.create()
                    data, self._held = self._held + data, b""
                self._file.write(data)
            except OSError as error:
                self.error = error
            self._size, self._checksum = self._size + len(data), zlib.crc32(data, self._checksum)

    def close(self) -> Kept:
        """If it could not be written, ``error`` is set and what was in a file is dropped."""
        if self._file is None and not self._files.fits_journal(len(self._held)):
            self._write(b"")
        if self._file is None:
            return self._held
        try:
            self._file.close()
        except OSError as error:
            self.error = self.error or error
        kept = self._name, self._size, self._checksum
        if self.error is not None:
            self._files.discard(kept)
            return b""
        return kept
