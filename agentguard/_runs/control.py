"""The steering of one live run: its signals, cancellation, parking, progress and label."""

import threading
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from agentguard._base.error_facts import related
from agentguard._base.errors import AgentGuardError, RunCancelled
from agentguard._budgets.scope import Scope, current_scope
from agentguard._runs import inbox, listener, records
from agentguard._runs.budget_log import BudgetLog
from agentguard._runs.context import Caller, group_of
from agentguard._runs.journal import Journal
from agentguard._runs.progress import ProgressReports
from agentguard._runs.records import Record
from agentguard._runs.states import LIVE_UNSETTLED, LIVE_WAITING, Steering, parked_label
from agentguard._runtime.loop import Flag, Loop
from agentguard._stores.protocol import Label

TIMED_OUT_WAIT = "_agentguard_wait"
"""The attribute of a wait's ``BudgetExceeded`` that holds the wait's id."""


class RunParked(AgentGuardError):
    """What a parked run's scope is cancelled with. The ``resumable`` block absorbs it."""


class Parked(BaseException):
    """The same as a wait raises it, so that no ``except Exception`` takes it for a failure."""


def run_cancelled(run_id: str, why: str) -> RunCancelled:
    return RunCancelled(f"run {run_id!r} is cancelled: {why}. To use its id again, pass fresh=True", run_id=run_id)


@dataclass(eq=False, slots=True)
class OpenWait:
    loop: Loop
    woken: Flag
    name_digest: str | None
    calls: Collection[Caller]
    """Its own journaled call, and those that it is inside."""
    sent_by: float | None
    """For a wait from an earlier session: a signal that was sent after this time came too late."""
    offer: tuple[str, bytes] | None = None
    """A signal's key and value."""
    is_idle: bool = False
    """Whether it has looked for its signal, and can only wait."""


class RunControl:
    def __init__(self, journal: Journal, scope: Scope) -> None:
        self.journal = journal
        self.steering = Steering(journal.state.control)
        self.steering.waiting.clear()
        self.waits: dict[OpenWait, None] = {}
        self.parked = False
        self.cancellation: RunCancelled | None = None
        self._scope = scope
        self._progress = ProgressReports()
        self._label = Label()
        self._unknown: set[bytes] = set()
        self._has_unsettled = bool(journal.state.unsettled)
        self._lock = threading.Lock()
        self._delivering = threading.Lock()
        self._queues: dict[str, dict[OpenWait, None]] = {}
        self._unclaimed: dict[str, deque[str]] = {}
        """The keys of the signals that were there at the last look, by name."""
        self._offered: set[str] = set()
        self._spent: deque[tuple[str, threading.Event]] = deque()
        """Signals to delete once the journal has them."""
        self._look_again = False

    def start(self, inputs: bytes | None) -> None:
        """Call once the run's scope has been entered."""
        if self.steering.inputs is None and inputs is not None:
            self.record("inputs", inputs)
        self._scope.on_beat = self._progress.on_beat
        self._scope.on_budget_end = BudgetLog(self.journal.note).add
        self.journal.on_retry = lambda error, step: self._wait_anew(self._waits_behind(error), step)
        if self.journal.is_engine_retry:
            self._wait_anew(self.steering.ended_by, b"")
        _live[self.journal] = self
        listener.join(self.journal.store, self.journal.run_id, self)
        self._relabel()

    def record(self, *fields: object) -> None:
        record: Record = (records.CONTROL, *fields)
        with self._lock:
            self.steering.apply(record)
            self.journal.note(record)
        self._relabel()

    def _relabel(self) -> None:
        with self._lock:
            name = LIVE_UNSETTLED if self._has_unsettled else LIVE_WAITING if self.steering.waiting else ""
            if name != self._label.name and not self.journal.closed and self.journal in _live:
                self._label = Label(name)
                self.journal.log.label(self._label)

    # Waits

    def open(self, wait: OpenWait) -> None:
        with self._lock:
            self.waits[wait] = None
            if wait.name_digest is not None:
                self._queues.setdefault(wait.name_digest, {})[wait] = None

    def close(self, wait: OpenWait) -> None:
        """A signal that it was offered and did not take goes to the next wait."""
        with self._lock:
            del self.waits[wait]
            self._dequeue(wait)
            if wait.offer is not None:
                self._offered.discard(wait.offer[0])
                if wait.offer[0] not in self.steering.taken:
                    self._unclaimed, self._look_again = {}, True

    def _dequeue(self, wait: OpenWait) -> None:
        if wait.name_digest in self._queues:
            self._queues[wait.name_digest].pop(wait, None)
            if not self._queues[wait.name_digest]:
                del self._queues[wait.name_digest]

    def _wait_anew(self, waits: tuple[bytes, ...], within: bytes) -> None:
        """A step, or the whole run, starts over because ``waits`` timed out. Other effects may follow them now."""
        if waits:
            # First, so that a crash between the two never leaves a new outcome bound to the old one's effects.
            self.journal.record((records.UNPIN, tuple((call, 0) for call in waits), within))
            self.record("retry", waits)

    def _waits_behind(self, error: BaseException | None) -> tuple[bytes, ...]:
        marks = () if error is None else (vars(link).get(TIMED_OUT_WAIT) for link in related(error))
        return tuple(call for call in marks if call in self.steering.timed_out)

    def take(self, call: bytes, key: str, value: bytes) -> None:
        self.record("woke", call, key, value)
        self._spend(key)

    def _spend(self, key: str) -> None:
        durable = threading.Event()
        self.journal.log.write(None, durable)
        self._spent.append((key, durable))

    def deliver(self, name_digest: str = "") -> None:
        """Offer the stored signals, of one name or of all, to those that wait for them. Blocks."""
        store = self.journal.store
        with self._delivering:
            if not (name_digest in self._queues if name_digest else self._queues):
                return
            known = self._unclaimed.get(name_digest)
            found = {name_digest: known} if known else self._look(name_digest)
            for name, keys in found.items():
                while keys and name in self._queues:
                    message = inbox.read(store, keys[0])
                    if message is not None and not self._offer(name, keys, message):
                        break
                    keys.popleft()

    def _look(self, name_digest: str) -> dict[str, deque[str]]:
        found: dict[str, deque[str]] = {}
        keys = inbox.signal_keys(self.journal.store, self.journal.run_id, name_digest)
        with self._lock:
            spent = {key for key, _ in self._spent.copy()}
            for key in keys:
                if key not in self.steering.taken and key not in self._offered:
                    found.setdefault(inbox.parts(key)[1], deque()).append(key)
                elif key in self.steering.taken and key not in spent:
                    self._spend(key)  # An earlier session took it, and died before deleting it.
            self._unclaimed.update(found)
        return found

    def _offer(self, name_digest: str, keys: deque[str], message: inbox.Message) -> bool:
        key = keys[0]
        with self._lock:
            if self._unclaimed.get(name_digest) is not keys:
                return False  # An earlier signal has been given back meanwhile, and the next look finds it.
            waiting = self._queues.get(name_digest, ())
            wait = next((each for each in waiting if each.sent_by is None or message.sent_at <= each.sent_by), None)
            if wait is None:
                return False
            self._dequeue(wait)
            self._offered.add(key)
            wait.offer = key, message.payload
        wait.loop.call_soon(wait.woken.set)
        return True

    def is_busy(self) -> bool:
        """Whether any call can get further before a signal or a time comes."""
        waits, running = self.waits.copy(), self.journal.running.copy()
        if any(wait.offer is not None or not wait.is_idle for wait in waits):
            return True
        held_up = {call for wait in waits for call in wait.calls}
        queued = [call for call in running if isinstance(call, Caller) and call.is_queued]
        while queued:  # A call that waits keeps its slot, and so holds up those that queue for it.
            pools = {call.pool for call in held_up if not call.is_queued}
            if not (behind := [call for call in queued if call.pool in pools]):
                break
            held_up.update(each for call in behind for each in call.with_enclosing())
            queued = [call for call in queued if call not in held_up]
        return bool(running.keys() - held_up)

    def park(self) -> None:
        self.parked = True
        self._scope.cancel(RunParked(f"run {self.journal.run_id!r} is parked"))

    # What the listener calls

    def hear(self, kind: str) -> None:
        if kind == inbox.SIGNAL_BELL:
            self.deliver()
        elif (why := inbox.cancellation(self.journal.store, self.journal.run_id)) is not None:
            self.cancellation = run_cancelled(self.journal.run_id, why)
            self._scope.cancel(self.cancellation)

    def is_awaiting_signal(self) -> bool:
        return bool(self._queues)

    def tick(self) -> None:
        journal = self.journal
        if progress := self._progress.sample():
            self.record("progress", *progress)
        if journal.state.unsettled or self._has_unsettled:
            # A call whose result is being saved is in neither place, so it takes two looks to be sure.
            unknown = journal.state.unsettled.copy() - {call.key for call in journal.running.copy()}
            self._has_unsettled = bool(unknown if self._has_unsettled else unknown & self._unknown)
            self._unknown = unknown
            self._relabel()
        if journal.log.error is not None:
            for wait in self.waits.copy():
                wait.loop.call_soon(wait.woken.set)
        if self._look_again:
            self._look_again = False
            self.deliver()
        if self._spent:
            self.delete_spent()

    def delete_spent(self) -> None:
        with self._lock:
            keys = []
            while self._spent and self._spent[0][1].is_set():
                keys.append(self._spent.popleft()[0])
        if keys and self.journal.log.error is None:
            self.journal.store.delete_blobs(keys)

    # Leaving

    def stop(self, state: str, reason: str | None, error: BaseException | None) -> None:
        """Queue what is to be known of the run after this session. Its last record must follow."""
        if _live.pop(self.journal, None) is None:
            return
        listener.leave(self.journal.store, self.journal.run_id, self)
        if progress := self._progress.sample(last=True):
            self.record("progress", *progress)
        if reason is not None:
            self.record("stopped", reason)
        if (waits := self._waits_behind(error)) != self.steering.ended_by:
            self.record("ended by", waits)
        if state != "finished":
            self.journal.log.label(parked_label(self.steering.waiting.values()) if state == "waiting" else Label(state))


_live: dict[Journal, RunControl] = {}


def current_journal() -> Journal | None:
    scope = current_scope()
    run = None if scope is None or scope.call is None else scope.call.run
    return None if run is None else group_of(run).journal


def current_control() -> RunControl | None:
    """That of the innermost run. Raises if the run has ended, or cannot be saved."""
    journal = current_journal()
    if journal is None:
        return None
    journal.check_open()
    return _live[journal]
