"""One thread per store: it commits the records of all its runs together, and has their leases renewed.

Being a thread, it keeps leases alive while the event loop is blocked.
"""

import os
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from agentguard._base.errors import CheckpointError, RunLocked, StoreError
from agentguard._codec.seals import seal
from agentguard._runs.records import Record, new_packer
from agentguard._runtime.loop import Flag, Loop
from agentguard._stores.protocol import Append, Lease, Store

TICK = 0.1
MAX_BATCH = 1000

Waiter = tuple[Loop, Flag]


class Log:
    """The writing end of one run's journal, for as long as this process owns the run."""

    def __init__(self, store: Store, lease: Lease, seconds: float, position: int, acquired_at: float) -> None:
        self.store = store
        self.lease = lease
        self.seconds = seconds
        self.position = position
        self.renewed_at = acquired_at
        self.error: Exception | None = None
        """Set for good by the first failure, after which nobody knows which records landed."""
        self.on_tick: Callable[[], list[Record]] = list
        self._renewal: threading.Thread | None = None
        self._finished = threading.Event()
        self._writer = _join(store, self)
        self._put = self._writer.queue.put

    def write(self, record: Record | None, waiter: Waiter | None = None) -> None:
        """Queue a record. ``waiter`` is woken once it, and all before it, are durable or have failed."""
        self._put((self, record, waiter))

    def may_have_lapsed(self) -> bool:
        return time.time() - self.renewed_at > self.seconds

    def _renewal_is_due(self) -> bool:
        return self.error is None and not 0 <= time.time() - self.renewed_at < self.seconds / 3

    def renew_if_due(self) -> None:
        if self._renewal_is_due():
            now = time.time()
            try:
                self.store.renew(self.lease, self.seconds)
                self.renewed_at = now
            except Exception as error:
                # A store that is away for a moment gets another try at the next tick.
                if isinstance(error, RunLocked) or self.may_have_lapsed():
                    self.error = self.error or error

    def renew_in_background(self) -> None:
        """Off the writer's thread, where a round trip for each of many runs would hold up their steps."""
        if self._renewal_is_due() and not (self._renewal and self._renewal.is_alive()):
            self._renewal = threading.Thread(target=self.renew_if_due, name="agentguard-lease", daemon=True)
            self._renewal.start()

    def raise_if_broken(self) -> None:
        error = self.error
        if error is None:
            return
        run_id = self.lease.run_id
        if isinstance(error, RunLocked):
            raise RunLocked(f"run {run_id!r} has been taken over by another owner", run_id=run_id, owner=error.owner)
        kind = CheckpointError if type(error) is CheckpointError else StoreError
        raise kind(f"run {run_id!r} cannot be saved: {error}") from error

    def finish(self, last: Record) -> None:
        """Queue the last record, and stop renewing the lease."""
        with _lock:
            self._put((self, last, self._finished))
            self._writer.logs.discard(self)

    def drain(self) -> None:
        """Block until the last record has been written."""
        self._finished.wait()
        if self._renewal is not None:
            self._renewal.join()


_Item = tuple[Log, Record | None, Waiter | threading.Event | None]


class _Writer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.queue: SimpleQueue[_Item] = SimpleQueue()
        self.logs: set[Log] = set()
        self.pack = new_packer().pack

    def serve(self) -> None:
        queue = self.queue
        next_tick = time.monotonic() + TICK
        while True:
            try:
                batch = [queue.get(timeout=TICK)]
            except Empty:
                batch = []
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), MAX_BATCH))]
            if time.monotonic() >= next_tick:
                with _lock:
                    logs = list(self.logs)
                    if not logs and not batch and queue.empty():
                        del _writers[self.store]
                        return
                for log in logs:
                    log.renew_in_background()
                    batch += [(log, record, None) for record in log.on_tick()]
                next_tick = time.monotonic() + TICK
            if batch:
                self.commit(batch)

    def commit(self, batch: list[_Item]) -> None:
        sealed: dict[Log, list[bytes]] = {}
        waking: dict[Loop, list[Flag]] = {}
        events = []
        for log, record, waiter in batch:
            if record is None:
                log.renew_if_due()
            elif log.error is None:
                records = sealed.setdefault(log, [])
                try:
                    records.append(seal(self.pack(record), log.position + len(records)))
                except Exception as error:
                    log.error = error
            if isinstance(waiter, tuple):
                waking.setdefault(waiter[0], []).append(waiter[1])
            elif waiter is not None:
                events.append(waiter)
        if sealed:
            self.append(sealed)
        for clock, flags in waking.items():
            clock.call_soon(_set_all, flags)
        for event in events:
            event.set()

    def append(self, sealed: dict[Log, list[bytes]]) -> None:
        try:
            errors = self.store.append([Append(log.lease, log.position, records) for log, records in sealed.items()])
        except Exception as error:
            errors = [error] * len(sealed)
        for (log, records), failure in zip(sealed.items(), errors, strict=True):
            log.position += len(records)
            log.error = log.error or failure


def _set_all(flags: list[Flag]) -> None:
    for flag in flags:
        flag.set()


_lock = threading.Lock()
_writers: dict[Store, _Writer] = {}


def _join(store: Store, log: Log) -> _Writer:
    with _lock:
        writer = _writers.get(store)
        if writer is None:
            writer = _writers[store] = _Writer(store)
            threading.Thread(target=writer.serve, name="agentguard-journal", daemon=True).start()
        writer.logs.add(log)
        return writer


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    for writer in _writers.values():
        for log in writer.logs:
            log.error = CheckpointError("it belongs to the process that this one was forked from")
            log._finished.set()
    _writers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
