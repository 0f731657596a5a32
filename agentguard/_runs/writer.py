"""One thread per store: it commits the records of all its runs together, and has their leases renewed.

Being a thread, it keeps leases alive while the event loop is blocked.
"""

import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import cast

from agentguard._base.errors import CheckpointError, RunLocked, StoreError
from agentguard._base.logs import log as logger
from agentguard._base.logs import log_once
from agentguard._codec.encoding import LARGE, long_bytes_header
from agentguard._codec.seals import JOURNAL_VERSION, seal, seal_pieces
from agentguard._runs.records import Record, new_packer
from agentguard._runtime.loop import Flag, Loop
from agentguard._runtime.process import on_fork, start_thread
from agentguard._stores.protocol import (
    Append,
    BulkRenewal,
    EffectDurability,
    Label,
    Lease,
    RunIndex,
    Store,
    lease_void,
)
from agentguard._telemetry import metrics

TICK = 0.1
MAX_BATCH = 1000
_SLOW_COMMIT = 2.0
_MOST_RENEWING_THREADS = 16

Waiter = tuple[Loop, Flag]


class Log:
    """The writing end of one run's journal, for as long as this process owns the run. Creating one blocks."""

    def __init__(self, store: Store, lease: Lease, seconds: float, position: int, acquired_at: float) -> None:
        self.store = store
        self.lease = lease
        self.seconds = seconds
        self.position = position
        self.renewed_at = acquired_at
        self.error: Exception | None = None
        """Set for good by the first failure, after which nobody knows which records landed."""
        self.on_tick: Callable[[], list[Record]] = list
        self.renewing = False
        self.drained = threading.Event()
        self._forgetful = cast(EffectDurability, store).why_forgetful() if hasattr(store, "why_forgetful") else None
        self._writer = _join(store, self)
        self._put = self._writer.queue.put

    def write(
        self, record: Record | None, waiter: Waiter | threading.Event | None = None, effect: bool = False
    ) -> None:
        """Queue a record. ``waiter`` is woken once it, and all before it, are durable or have failed."""
        self._put((self, record, waiter, effect))

    def label(self, label: Label) -> None:
        """Queue a label for the store's index, if it has one."""
        if hasattr(self.store, "label"):
            self._put((self, label, None, False))

    def check_effects(self) -> None:
        if self._forgetful is not None:
            raise CheckpointError(
                f"run {self.lease.run_id!r} cannot start a step that is not idempotent, because {self.store.url} "
                f"might forget it and let it happen twice: {self._forgetful}"
            )

    def stalled_for(self) -> float:
        """How long the store has been working on the commit that is under way."""
        since = self._writer.committing_since
        return 0.0 if since is None else time.monotonic() - since

    def may_have_lapsed(self) -> bool:
        return time.time() - self.renewed_at > self.seconds

    def renewal_is_due(self, now: float) -> bool:
        return not 0 <= now - self.renewed_at < self.seconds / 3 and self.error is None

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
            self._put((self, last, self.drained, False))
            self._writer.logs.discard(self)

    def drain(self) -> None:
        """Block until the last record has been written."""
        self.drained.wait()


def _renew(store: Store, logs: Sequence[Log]) -> None:
    """Renew one lease, or several where the store can do so at once."""
    now = time.time()
    errors: list[Exception | None] = [None]
    try:
        if len(logs) == 1:
            store.renew(logs[0].lease, logs[0].seconds)
        else:
            held = cast(BulkRenewal, store).renew_all([(log.lease, log.seconds) for log in logs])
            errors = [None if ours else lease_void(log.lease) for log, ours in zip(logs, held, strict=True)]
    except Exception as error:
        errors = [error] * len(logs)
    metrics.store_took(store.url, "renew", time.time() - now, errors[0])
    for log, failure in zip(logs, errors, strict=True):
        if failure is None:
            log.renewed_at = now
        # A store that is away gets another try at the next tick, and a run that has just ended needs no lease.
        elif (isinstance(failure, RunLocked) or log.may_have_lapsed()) and not log.drained.is_set():
            log.error = log.error or failure


_Item = tuple[Log, Record | Label | None, Waiter | threading.Event | None, bool]


class _Writer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.queue: SimpleQueue[_Item] = SimpleQueue()
        self.logs: set[Log] = set()
        self.committing_since: float | None = None
        self._packer = new_packer()

    def serve(self) -> None:
        queue = self.queue
        next_tick = time.monotonic() + TICK
        while True:
            try:
                batch = [queue.get(timeout=TICK)]
            except Empty:
                batch = []
            if waiting := queue.qsize():
                batch += [queue.get_nowait() for _ in range(min(waiting, MAX_BATCH))]
            if time.monotonic() >= next_tick:
                with _lock:
                    logs = list(self.logs)
                    if not logs and not batch and queue.empty():
                        del _writers[self.store]
                        return
                self._renew_in_background(logs)
                batch += [(log, record, None, False) for log in logs for record in log.on_tick()]
                next_tick = time.monotonic() + self._interval(logs)
            if batch:
                self._commit(batch)

    def _interval(self, logs: list[Log]) -> float:
        """A tick visits every run, so with thousands of them it comes less often."""
        if len(logs) < 1000:
            return TICK
        return max(TICK, min(TICK * len(logs) / 1000, min(log.seconds for log in logs) / 6))

    def _renew_in_background(self, logs: list[Log]) -> None:
        """Off this thread, where a round trip for each of many runs would hold up their steps."""
        now = time.time()
        due = [log for log in logs if log.renewal_is_due(now) and not log.renewing]
        for log in due:
            log.renewing = True
        size, threads = (MAX_BATCH, 1) if hasattr(self.store, "renew_all") else (1, _MOST_RENEWING_THREADS)
        groups = [due[start : start + size] for start in range(0, len(due), size)]
        for first in range(min(threads, len(groups))):
            try:
                start_thread("lease", self._renew_each, groups[first::threads])
            except RuntimeError:  # Out of threads, or the interpreter is ending.
                self._renew_each(groups[first::threads])

    def _renew_each(self, groups: list[list[Log]]) -> None:
        for group in groups:
            _renew(self.store, group)
            for log in group:
                log.renewing = False

    def _commit(self, batch: list[_Item]) -> None:
        sealed: dict[Log, list[bytes]] = {}
        labels: dict[Log, Label] = {}
        waking: dict[Loop, list[Flag]] = {}
        events = []
        any_effect = False
        self.committing_since = started = time.monotonic()
        for log, record, waiter, effect in batch:
            if record is None:
                if log.renewal_is_due(time.time()):
                    _renew(self.store, [log])
            elif type(record) is Label:
                labels[log] = record
            elif log.error is None:
                any_effect |= effect
                records = sealed.setdefault(log, [])
                try:
                    records.append(self._seal(record, log.position + len(records)))
                except Exception as error:
                    log.error = error
            if isinstance(waiter, tuple):
                waking.setdefault(waiter[0], []).append(waiter[1])
            elif waiter is not None:
                events.append(waiter)
        if sealed:
            failure = self._append(sealed, any_effect)
            metrics.store_took(self.store.url, "commit", time.monotonic() - started, failure)
        if labels:
            self._label(labels)
        took, self.committing_since = time.monotonic() - started, None
        if took > _SLOW_COMMIT:
            logger.warning("the store %s took %.1f s to answer, and steps waited for it", self.store.url, took)
        for loop, flags in waking.items():
            loop.call_soon(_set_all, flags)
        for event in events:
            event.set()

    def _seal(self, record: Record, position: int) -> bytes:
        pack = self._packer.pack
        if sum([len(field) for field in record if type(field) is bytes]) <= LARGE:
            return seal(pack(record), position, JOURNAL_VERSION)
        pieces = [self._packer.pack_array_header(len(record))]
        for field in record:
            is_large = type(field) is bytes and len(field) > LARGE
            pieces += (long_bytes_header(len(field)), field) if is_large else (pack(field),)
        return seal_pieces(pieces, position, JOURNAL_VERSION)

    def _append(self, sealed: dict[Log, list[bytes]], any_effect: bool) -> Exception | None:
        writes = [Append(log.lease, log.position, records) for log, records in sealed.items()]
        try:
            if any_effect and hasattr(self.store, "append_effects"):
                errors = cast(EffectDurability, self.store).append_effects(writes)
            else:
                errors = self.store.append(writes)
        except Exception as error:
            errors = [error] * len(sealed)
        for (log, records), failure in zip(sealed.items(), errors, strict=True):
            log.position += len(records)
            log.error = log.error or failure
        return next(filter(None, errors), None)

    def _label(self, labels: dict[Log, Label]) -> None:
        try:
            if sound := [(log.lease, label) for log, label in labels.items() if log.error is None]:
                cast(RunIndex, self.store).label(sound)
        except Exception as error:  # The state of a run with no label is read from its journal.
            log_once(f"runs in {self.store.url} could not be labelled, so listing them is slower", error)


def _set_all(flags: list[Flag]) -> None:
    for flag in flags:
        flag.set()


_lock = threading.Lock()
_writers: dict[Store, _Writer] = {}


def _join(store: Store, log: Log) -> _Writer:
    with _lock:
        writer = _writers.get(store)
        if writer is None:
            writer = _Writer(store)
            start_thread("journal", writer.serve)
            _writers[store] = writer
        writer.logs.add(log)
        return writer


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    for writer in _writers.values():
        for log in writer.logs:
            log.error = CheckpointError("it belongs to the process that this one was forked from")
            log.drained.set()
    _writers.clear()


on_fork(in_child=_forget)
