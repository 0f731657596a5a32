"""The history of attempts in a store: added to from the hot path, written in the background."""

import threading
import time
import weakref
from collections import deque

from agentguard._base import checks
from agentguard._base.logs import describe, log
from agentguard._base.settings import settings
from agentguard._history.pools import PoolReporter, WatchedPool
from agentguard._history.reader import Follower
from agentguard._history.rows import HistoryRow, as_columns
from agentguard._history.segments import format as segments
from agentguard._history.segments import index
from agentguard._history.segments.compaction import FAN_IN, FULL, Compactor
from agentguard._runtime.process import ExitStage, on_exit, on_fork, start_thread
from agentguard._stores.protocol import Store

BUFFER_ROWS = 100_000
_INTERVAL = 1.0
_IDLE_ROUNDS = 3
_EXIT_SECONDS = 2.0
_IDS_PER_WRITER = 1 << 36

_shared: "weakref.WeakValueDictionary[int, History]" = weakref.WeakValueDictionary()
_sharing = threading.Lock()
_all: "weakref.WeakSet[History]" = weakref.WeakSet()
_unflushed: "set[History]" = set()


def history_for(store: Store) -> "History":
    """Return the one ``History`` that this process shares for a store.

    Args:
        store: The store that holds the history.
    """
    history = _shared.get(id(store))
    if history is None:
        with _sharing:
            history = _shared.setdefault(id(store), History(store))
    return history


class History:
    """The rows of one store. ``history_for`` gives the one that a process shares.

    Args:
        store: The store that holds the history.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._inherited_ids: segments.Ranges = []
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._buffer: deque[HistoryRow] = deque(maxlen=BUFFER_ROWS)
        self._unsent: segments.Segment | None = None
        self._first_id = self._next_id = index.new_first_id()
        self._compactor = Compactor(self.store)
        self._pools = PoolReporter(self.store)
        self._writes_since_tidy = FAN_IN  # a short-lived process tidies too
        self._rows_since_tidy = 0
        self._running = False
        self._writer_token = threading.Lock()
        self._wake = threading.Event()
        self._flushes: deque[threading.Event] = deque()
        self._failing = False
        self._warned: set[str] = set()

    def add(self, row: HistoryRow) -> None:
        """Queue ``row`` to be stored. Never waits for the store, and never raises."""
        self._buffer.append(row)
        if not self._running:
            self._start()
        elif len(self._buffer) >= FULL:
            self._hurry()

    def watch_pool(self, pool: WatchedPool) -> None:
        """Keep the store told how full ``pool`` is, for as long as it has work. Call it whenever work comes."""
        if id(pool) not in self._pools.pools:
            self._pools.pools[id(pool)] = pool
        if not self._running:
            self._start()

    def flush(self, timeout: float = 30.0) -> bool:
        """Wait until the rows added so far are stored.

        Args:
            timeout: The most seconds to wait.

        Returns:
            False if the store failed or took too long.
        """
        if not (self._running or self._buffer or self._unsent):
            return True
        done = threading.Event()
        self._flushes.append(done)
        self._wake.set()
        return self._start() and done.wait(timeout) and not self._failing

    def recent(self, limit: int) -> list[HistoryRow]:
        """Return the ``limit`` rows that started last, oldest first. Blocks, and may raise ``StoreError``.

        Up to half of ``limit`` is shared out among the tasks, so that a busy one cannot crowd out the rest. A timeout
        that was marked as a false kill comes as a run that finished, with ``cause="false_kill"``.
        """
        return self.follow(recent=limit)[0]

    def follow(self, *, recent: int = 0) -> tuple[list[HistoryRow], Follower]:
        """Return ``self.recent(recent)``, and a follower whose ``poll()`` goes on from exactly there."""
        if checks.count("recent", recent, least=0):
            self.flush()
        follower = Follower(self.store, self._own_ids)
        return follower.look(recent), follower

    def _own_ids(self) -> segments.Ranges:
        return [*self._inherited_ids, (self._first_id, self._first_id + _IDS_PER_WRITER)]

    def _hurry(self) -> None:
        waiting = len(self._buffer)
        if waiting == BUFFER_ROWS:
            if not self._failing:
                self._warn_once("history for %s is not written as fast as it comes; dropping the oldest waiting rows")
        elif waiting % 64 == 0 and not self._failing:
            self._wake.set()
            if waiting >= 2 * FULL:
                time.sleep(0)  # hands the interpreter to the writer, which a busy loop would starve

    def _start(self) -> bool:
        if not self._writer_token.acquire(blocking=False):
            return True
        self._running = True
        try:
            # Only once: the flush at exit starts a failing history's thread again, and must not so renew itself.
            if self not in _unflushed:
                _unflushed.add(self)
                on_exit(ExitStage.HISTORY, flush_all)
            start_thread("history", self._write_until_idle)
        except RuntimeError:  # out of threads, or the interpreter is ending
            self._running = False
            self._writer_token.release()
            return False
        return True

    def _write_until_idle(self) -> None:
        idle = 0
        while idle < _IDLE_ROUNDS:
            self._wake.wait(_INTERVAL)
            self._wake.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            idle = 0 if self._write_round() else idle + 1
            for done in flushes:
                done.set()
        if not self._failing:
            _unflushed.discard(self)
        self._running = False
        self._writer_token.release()
        # What came while this thread was ending found it still running.
        if self._flushes or (self._buffer and not self._failing):
            self._start()

    def _write_round(self) -> bool:
        """Store what is waiting, and say whether there was any work."""
        before = self._next_id - (self._unsent.count if self._unsent else 0)
        try:
            self._send()
            waiting = len(self._buffer)
            while waiting > 0:
                rows = [self._buffer.popleft() for _ in range(min(waiting, 2 * FULL))]
                waiting -= len(rows)
                self._unsent = self._segment(rows)
                self._send()
            busy = self._pools.report()
        except Exception as error:
            self._failing = True
            self._warn_once("history cannot be written to %s; work goes on without it (%s)", describe(error))
            return False
        self._failing = False
        return busy or self._next_id > before

    def _segment(self, rows: list[HistoryRow]) -> segments.Segment | None:
        try:
            segment = segments.build(as_columns(rows), self._next_id)
        except Exception as error:
            self._warn_once("a history row for %s has a value of the wrong kind, and is left out (%s)", describe(error))
            rows = list(filter(_storable, rows))
            if not rows:
                return None
            segment = segments.build(as_columns(rows), self._next_id)
        self._next_id += segment.count
        return segment

    def _send(self) -> None:
        if self._unsent is None:
            return
        # A write that failed may have landed. Sent again, it has the same row ids, so it is read once.
        index.write(self.store, self._unsent)
        self._writes_since_tidy += 1
        self._rows_since_tidy += self._unsent.count
        self._unsent = None
        if self._writes_since_tidy >= FAN_IN or self._rows_since_tidy > settings.history_rows // 100:
            self._writes_since_tidy = self._rows_since_tidy = 0
            self._compactor.tidy(settings.history_rows)

    def _warn_once(self, message: str, *details: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, self.store.url, *details)

    def after_fork(self) -> None:
        """The parent writes the rows that were waiting. The child knows them already, but none that follow."""
        self._inherited_ids.append((self._first_id, self._next_id + len(self._buffer)))
        self._reset()


def _storable(row: HistoryRow) -> bool:
    try:
        segments.build(as_columns([row]), 0)
    except Exception:
        return False
    return True


def flush_all(timeout: float = _EXIT_SECONDS) -> None:
    """Flush every history of this process, within ``timeout`` seconds in all."""
    deadline = time.monotonic() + timeout
    histories = list(_unflushed)
    for history in histories:
        history.flush(0)  # so that one slow store does not hold up the others
    for history in histories:
        history.flush(max(0.0, deadline - time.monotonic()))


def _after_fork() -> None:
    global _sharing
    _sharing = threading.Lock()
    _unflushed.clear()
    for history in list(_all):
        history.after_fork()


on_fork(in_child=_after_fork)
