"""A run's state: what its ``CONTROL`` records mean, and how the state follows from them or from a store's label.

After its kind, a ``CONTROL`` record has a tag and then these fields:

    inputs     value
    wait       call, signal name, time, description   it waits for that signal, until that time; either may be None
    left       call                                   it no longer waits, and has no outcome
    woke       call, signal's key, value              a sleep has neither
    timed out  call
    retry                                             waits that timed out may wait anew
    progress   done, total, expected Unix time of the end
    stopped    reason
    budget     see ``budget_log``
"""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from typing import NamedTuple, cast

from agentguard._base.errors import CorruptData
from agentguard._runs import inbox, records
from agentguard._runs.records import Record
from agentguard._runs.state import State
from agentguard._runtime.owners import has_died
from agentguard._stores.protocol import Label, RunEntry, RunIndex, Store

STATES = ("running", "waiting", "interrupted", "incomplete", "failed", "unsettled", "cancelled", "finished")

LIVE_WAITING, LIVE_UNSETTLED = "live waiting", "live unsettled"
_WHILE_HELD = {"": "running", LIVE_WAITING: "waiting", LIVE_UNSETTLED: "unsettled"}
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
            case "progress", done, total, ends_at:
                self.progress = done, total, ends_at
            case "stopped", reason:
                self.reason = reason

    def _end(self, call: bytes) -> None:
        self.begun.pop(call, None)
        self.waiting.pop(call, None)


def parked_label(waits: Collection[WaitInfo]) -> Label:
    due = min((wait.until for wait in waits if wait.until is not None), default=None)
    return Label("waiting", due, " ".join({inbox.digest(wait.name) for wait in waits if wait.name is not None}))


def _has_come(label: Label, signalled: Collection[str]) -> bool:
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

    def standing(self, store: Store, entry: RunEntry) -> Standing:
        if entry.finished:
            return Standing("finished")
        if (why := inbox.cancellation(store, entry.run_id)) is not None:
            return Standing("cancelled", why)
        state, waits = self.state, self.steering.waiting.values()
        live = entry.owner is not None
        if unknown := len(state.unsettled - state.interrupted.keys() if live else state.unsettled):
            effects = "an effect" if unknown == 1 else f"{unknown:,} effects"
            cause = f" ({self.steering.reason})" if self.steering.reason else ""
            return Standing("unsettled", f"the outcome of {effects} is unknown{cause}")
        if live and (self.ending is not None or not waits):
            return Standing("running")
        if live or self.ending == "waiting":
            label = parked_label(waits)
            if not live and _has_come(label, {inbox.parts(key)[1] for key in inbox.signal_keys(store, entry.run_id)}):
                return Standing("interrupted", "it was parked, and its signal or its time has come")
            more = f", and {len(waits) - 3:,} more" if len(waits) > 3 else ""
            return Standing("waiting", "; ".join(map(str, list(waits)[:3])) + more)
        if self.ending is None:
            return Standing("interrupted", "its process ended, or lost the store, in the middle of the run")
        if self._amended:
            return Standing("interrupted", "it was settled or retried, and can go on")
        return Standing(AFTER_SESSION[self.ending], self.steering.reason)


def select(store: Store, states: Collection[str], limit: int | None) -> list[RunEntry]:
    """The runs in these states, the most recent first."""
    if hasattr(store, "unfinished_runs"):
        index = cast(RunIndex, store)
        found = index.finished_runs(limit) if "finished" in states else []
        if set(states) == {"finished"}:
            return found
        found += _Selection(store).among_labelled(index, states)
    else:
        entries = store.runs()
        found = [replace(entry, state="finished") for entry in entries if entry.finished and "finished" in states]
        if set(states) != {"finished"}:
            found += _Selection(store).among([(entry, Label()) for entry in entries if not entry.finished], states)
    return sorted(found, key=lambda entry: entry.updated_at, reverse=True)[:limit]


class _Selection:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._labels_are_kept = False
        self._has_died: Callable[[str], bool] = cache(has_died)
        self._cancelled = {inbox.run_id_in(store, key) for key in store.blob_keys(inbox.CANCELLED)}
        self._signalled: dict[str, set[str]] = {}

    def among_labelled(self, index: RunIndex, states: Collection[str]) -> list[RunEntry]:
        self._labels_are_kept = True
        if "waiting" in states or "interrupted" in states:
            for key in self._store.blob_keys(inbox.SIGNALS):
                self._signalled.setdefault(inbox.run_id_in(self._store, key), set()).add(inbox.parts(key)[1])
        labelled = index.unfinished_runs(labels=[*_WHILE_HELD, *states])
        if "interrupted" in states and "waiting" not in states:
            labelled += index.unfinished_runs(labels=["waiting"], due_by=time.time())
            labelled += index.unfinished_runs(run_ids=self._signalled) if self._signalled else []
        if "cancelled" in states and (others := self._cancelled - {entry.run_id for entry, _ in labelled}):
            labelled += index.unfinished_runs(run_ids=others)
        return self.among({entry.run_id: (entry, label) for entry, label in labelled}.values(), states)

    def among(self, labelled: Iterable[tuple[RunEntry, Label]], states: Collection[str]) -> list[RunEntry]:
        found = []
        for entry, label in labelled:
            owner = None if entry.owner is None or self._has_died(entry.owner) else entry.owner
            if (state := self._state(entry, owner, label)) in states:
                found.append(RunEntry(entry.run_id, False, entry.updated_at, owner, state))
        return found

    def _state(self, entry: RunEntry, owner: str | None, label: Label) -> str:
        if entry.run_id in self._cancelled:
            return "cancelled"
        if label.name == "waiting" and _has_come(label, self._signalled.get(entry.run_id, ())):
            return "interrupted"
        if label.name not in _WHILE_HELD:
            return label.name
        if owner is not None and self._labels_are_kept:
            return _WHILE_HELD[label.name]
        try:
            story = Story(records.read(self._store, entry.run_id))
        except CorruptData:
            return "failed"  # One damaged run must not hide the others. Inspecting it tells more.
        return story.standing(self._store, replace(entry, owner=owner)).state
