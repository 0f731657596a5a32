"""Add a file's rows to a store's history: all that are new, or none."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from agentguard._base.errors import StoreError
from agentguard._base.settings import settings
from agentguard._history.files.matching import TRACED, RunKeys, new_rows
from agentguard._history.files.read import AnyFile, read_batches
from agentguard._history.segments import format as segments
from agentguard._history.segments import index
from agentguard._history.segments.compaction import Compactor
from agentguard._history.segments.format import Part
from agentguard._history.writer import history_for
from agentguard._runtime.owners import has_died, this_process
from agentguard._stores.protocol import Store

_ABANDONED_AFTER = 120.0
_WAIT_FOR_TURN = 600.0


@dataclass(frozen=True, slots=True)
class Imported:
    """What an import did.

    Attributes:
        added: The rows that were added.
        known: The file's runs that history held already.
        surplus: How far history is now above the ``history_rows`` setting. A process that records steps will drop
            that many rows.
    """

    added: int
    known: int
    surplus: int


def import_file(store: Store, path: AnyFile) -> Imported:
    """Add the runs in a file that history lacks: all of them, or none.

    Args:
        store: The store that holds the history.
        path: A file in any format that ``agentguard history import`` takes, or a ``HistoryFile`` with options.

    Raises:
        ValueError: The file is bad or ambiguous.
        StoreError: The store failed.
    """
    with tempfile.TemporaryFile() as spool:
        # The whole file is checked before the store is touched.
        lengths, keys = [], []
        next_id = index.new_first_id()
        for columns, traced in read_batches(path):
            segment = segments.build(columns, next_id + TRACED * traced)
            next_id += segment.count
            lengths.append(spool.write(segments.encode(segment)))
            keys.append(RunKeys.of(Part(segment)))
        spool.seek(0)
        history_for(store).flush()
        with _transaction(store) as transaction:
            stored = RunKeys.joined(map(RunKeys.of, index.scan(store)))
            new = new_rows(RunKeys.joined(keys), stored)
            start = 0
            for length in lengths:
                segment = segments.decode(spool.read(length))
                places = np.flatnonzero(new[start : start + segment.count]).tolist()
                start += segment.count
                if len(places) == segment.count:
                    transaction.write(segment)
                elif places:
                    transaction.write(segments.merge([Part(segment, places)]))
    with suppress(StoreError):  # the import is whole, and the next writer tidies too
        Compactor(store).tidy(bound=None)  # the bound is the recording application's to set
    added = int(new.sum())
    return Imported(added, len(new) - added, max(0, len(stored.whole) + added - settings.history_rows))


class _Transaction:
    """Segments that readers ignore while a marker exists. The marker also makes imports take turns."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._name = index.new_origin()
        self._marker = index.UNFINISHED + self._name
        self._written = 0

    def begin(self) -> None:
        deadline = time.monotonic() + _WAIT_FOR_TURN
        while True:
            self._sign()
            others = [key for key in self._store.blob_keys(index.UNFINISHED) if key != self._marker]
            if not any(map(self._is_running, others)):
                break
            self._store.delete_blobs([self._marker])
            if time.monotonic() > deadline:
                raise StoreError(f"another import into {self._store.url} is still running")
            time.sleep(random.uniform(0.02, 0.5))
        for marker in others:
            self._discard(marker)

    def write(self, segment: segments.Segment) -> None:
        self._check()
        self._sign()
        self._written += 1
        index.write(self._store, segment, origin=f"{self._name}.{self._written}")

    def commit(self) -> None:
        self._check()
        self._store.delete_blobs([self._marker])

    def abort(self) -> None:
        self._sign()
        self._discard(self._marker)

    def _sign(self) -> None:
        self._store.put_blob(self._marker, f"{time.time()} {this_process()}".encode())

    def _check(self) -> None:
        if self._store.get_blob(self._marker) is None:
            raise StoreError("this import stalled for so long that another took its turn; nothing was added")

    def _is_running(self, marker: str) -> bool:
        signature = self._store.get_blob(marker)
        if signature is None:
            return True  # it has just committed or stepped back, so look again
        try:
            signed, owner = signature.decode().split(" ", 1)
            return time.time() - float(signed) < _ABANDONED_AFTER and not has_died(owner)
        except ValueError:
            return False

    def _discard(self, marker: str) -> None:
        name = marker.removeprefix(index.UNFINISHED)
        keys = [key for key in self._store.blob_keys(index.SEGMENTS) if f"-{name}." in key]
        # A process found dead may have committed just before it ended.
        if self._store.get_blob(marker) is not None:
            self._store.delete_blobs(keys)
            self._store.delete_blobs([marker])


@contextmanager
def _transaction(store: Store) -> Iterator[_Transaction]:
    transaction = _Transaction(store)
    try:
        transaction.begin()
        yield transaction
        transaction.commit()
    except BaseException:
        with suppress(StoreError):  # the marker goes on hiding the rows, and the next import clears them
            transaction.abort()
        raise
