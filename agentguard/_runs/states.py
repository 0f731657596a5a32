"""A run's state: what its ``CONTROL`` records mean, and how the state follows from them.

After its kind, a ``CONTROL`` record has a tag and then these fields:

    inputs     value
    wait       call, signal name, time, description   it waits for that signal, until that time; either may be None
    left       call                                   it no longer waits, and has no outcome
    woke       call, signal's key, value              a sleep has neither
    timed out  call
    retry      calls                                  these waits, which timed out, may wait anew; with no field, all
    ended by   calls                                  the waits whose timeout was the error that ended a session
    progress   done, total, expected Unix time of the end
    stopped    reason
    budget     see ``budget_log``
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from agentguard._runs import inbox, records
from agentguard._runs.records import Record
from agentguard._runs.state import State
from agentguard._stores.protocol import Label, RunEntry, Store

STATES = ("running", "waiting", "interrupted", "incomplete", "failed", "unsettled", "cancelled", "finished")

LIVE_WAITING, LIVE_UNSETTLED = "live waiting", "live unsettled"
WHILE_HELD = {"": "running", LIVE_WAITING: "waiting", LIVE_UNSETTLED: "unsettled"}
"""Labels that mean nothing once their owner is gone. Any other is a state, given as the run was left."""

AFTER_SESSION = {
    "ok": "incomplete",
    "degraded": "incomplete",
    "error": "failed",
    "timeout": "failed",
    "cancelled": "interrupted",
    "waiting": "waiting",
}
"""The state of an unfinished run, by how its last session ended."""


@dataclass(frozen=True, slots=True)
class WaitInfo:
    """Something that a run waits for.

    Attributes:
        name: The signal's name. None for a sleep, or for an agent's approval.
        until: The Unix time at which the wait ends by itself, if it does.
        description: The same in words.
    """

    name: str | None
    until: float | None
    description: str

    def __str__(self) -> str:
        if self.until is None:
            return self.description
        try:
            return f"{self.description} until {datetime.fromtimestamp(self.until).astimezone():%Y-%m-%d %H:%M:%S %Z}"
        except (OverflowError, ValueError, OSError):
            return self.description


class Steering:
    """What the ``CONTROL`` records of a run add up to."""

    def __init__(self, control_records: Iterable[Record] = ()) -> None:
        self.inputs: bytes | None = None
        self.begun: dict[bytes, WaitInfo] = {}
        """The waits that have no outcome yet."""
        self.woken: dict[bytes, bytes | None] = {}
        self.timed_out: set[bytes] = set()
        self.ended_by: tuple[bytes, ...] = ()
        self.taken: set[str] = set()
        self.progress: tuple[float | None, float | None, float | None] | None = None
        # These two are about the latest session.
        self.waiting: dict[bytes, WaitInfo] = {}
        self.reason: str | None = None
        for record in control_records:
            self.apply(record)

    def apply(self, record: Record) -> None:
        match record[1:]:
            case "inputs", value:
                self.inputs = value
            case "wait", call, name, until, description:
                self.begun[call] = self.waiting[call] = WaitInfo(name, until, description)
            case "left", call:
                self.waiting.pop(call, None)
            case "woke", call, key, value:
                self._end(call)
                self.woken[call] = value
                self.taken.add(key)
            case "timed out", call:
                self._end(call)
                self.timed_out.add(call)
            case ("retry",):
                self.timed_out.clear()
            case "retry", calls:
                self.timed_out.difference_update(calls)
                self.ended_by = ()
            case "ended by", calls:
                self.ended_by = calls
            case "progress", done, total, ends_at:
                self.progress = done, total, ends_at
            case "stopped", reason:
                self.reason = reason

    def has_outcome(self, call: bytes) -> bool:
        return call in self.woken or call in self.timed_out

    def _end(self, call: bytes) -> None:
        self.begun.pop(call, None)
        self.waiting.pop(call, None)


def parked_label(waits: Collection[WaitInfo]) -> Label:
    due = min((wait.until for wait in waits if wait.until is not None), default=None)
    return Label("waiting", due, " ".join({inbox.digest(wait.name) for wait in waits if wait.name is not None}))


def has_come(label: Label, signalled: Collection[str]) -> bool:
    timely = label.due is not None and label.due <= time.time()
    return timely or (bool(signalled) and any(name in signalled for name in label.detail.split()))


class Standing(NamedTuple):
    state: str
    reason: str | None = None


class Story:
    """A journal, read for what it says about its run's state."""

    def __init__(self, journal: Iterable[Record] = ()) -> None:
        self.state = State()
        self.steering = Steering()
        self.ending: str | None = None
        """How the latest session ended, if it did."""
        self._amended = False
        for record in journal:
            self.apply(record)

    def apply(self, record: Record) -> None:
        self.state.apply(record)
        kind = record[0]
        if kind == records.CONTROL:
            self.steering.apply(record)
        elif kind == records.SESSION:
            self.ending, self.steering.reason, self.steering.waiting = None, None, {}
        elif kind == records.CLOSE and self.ending is None:  # An entry that is refused has no session.
            self.ending, self._amended = record[2], False
        if kind in (records.SETTLED, records.RERUN, records.RETRY, records.MATCH):
            self._amended = True

    def label(self, *, live: bool) -> Label:
        """The run's state, leaving aside what others have left for it."""
        state, waits = self.state, self.steering.waiting.values()
        if state.unsettled - state.interrupted.keys() if live else state.unsettled:
            return Label("unsettled")
        if live:
            return Label("waiting" if waits and self.ending in (None, "waiting") else "running")
        if self.ending == "waiting":
            return parked_label(waits)
        return Label("interrupted" if self.ending is None or self._amended else AFTER_SESSION[self.ending])

    def standing(self, store: Store, entry: RunEntry) -> Standing:
        if entry.finished:
            return Standing("finished")
        if (why := inbox.cancellation(store, entry.run_id)) is not None:
            return Standing("cancelled", why)
        label, reason = self.label(live=entry.owner is not None), self.steering.reason
        if label.name == "unsettled":
            reason = "the outcome of an effect is unknown" + (f" ({reason})" if reason else "")
        elif label.name == "waiting":
            if has_come(label, {inbox.parts(key)[1] for key in inbox.signal_keys(store, entry.run_id)}):
                return Standing("interrupted", "it was parked, and its signal or its time has come")
            waits = list(self.steering.waiting.values())
            reason = "; ".join(map(str, waits[:3])) + (f", and {len(waits) - 3:,} more" if len(waits) > 3 else "")
        elif label.name == "running":
            reason = None
        elif self.ending is None:
            reason = "its process ended, or lost the store, in the middle of the run"
        elif self._amended:
            reason = "it was settled or retried, and can go on"
        return Standing(label.name, reason)
