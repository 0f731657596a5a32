"""``inspect_run``: what a journal says, for people and tools."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from agentguard._base import checks
from agentguard._base.errors import CheckpointError, CorruptData
from agentguard._budgets.meters import NONE, Spend
from agentguard._codec.decoding import decode
from agentguard._runs import budget_log, leases, records
from agentguard._runs.budget_log import BudgetInfo
from agentguard._runs.calls import idempotency_key
from agentguard._runs.progress import RunProgress
from agentguard._runs.records import Record
from agentguard._runs.spending import CapInfo
from agentguard._runs.states import Story, WaitInfo
from agentguard._stores.protocol import RunEntry, Store
from agentguard._stores.urls import open_store


@dataclass(frozen=True, slots=True)
class CallInfo:
    """The latest state of one call. Its arguments are never stored.

    Attributes:
        id: What ``settle`` knows it by.
        parent: The id of the call that it is inside.
        name: The step's name.
        stage: The path of the budget that it was called in.
        started_at: A Unix time.
        seconds: How long it took, if it ended.
        outcome: ``ok``, ``degraded``, ``error``, ``timeout``, ``cancelled``, ``running``, ``waiting``,
            ``interrupted`` or ``settled``.
        session: The index of the session that last ran it.
        attempts: How many attempts that took.
        error_type: The name of its error's class.
        unsettled: Whether it is an effect whose outcome is unknown.
        idempotency_key: What ``idempotency_key()`` gave inside it.
        item: The label of the scan's item that it was called for.
    """

    id: str
    parent: str | None
    name: str
    stage: str
    started_at: float
    seconds: float | None
    outcome: str
    session: int
    attempts: int = 1
    error_type: str | None = None
    unsettled: bool = False
    idempotency_key: str = ""
    item: str | None = None


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """One entry into a run.

    Attributes:
        started_at: A Unix time.
        ended_at: None if the session is going on, or if its process died.
        outcome: ``ok``, ``degraded``, ``error``, ``timeout``, ``cancelled``, ``waiting``, ``running`` or
            ``interrupted``.
        trace_id: Its trace, if it was traced.
        reason: Why it ended with the run unfinished.
    """

    started_at: float
    ended_at: float | None = None
    outcome: str = "interrupted"
    trace_id: str | None = None
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Unloaded:
    """Stands for inputs or a note of a class that this process does not know.

    Attributes:
        why: What to do about it.
    """

    why: str


@dataclass(frozen=True, slots=True)
class RunInfo:
    """What a run has done so far.

    Attributes:
        id: The run's id.
        finished: Whether nothing is left to do.
        owner: The process that holds it.
        version: The ``version`` that it was saved under.
        sessions: Each entry into it.
        calls: Its calls, in order of their start.
        notes: The latest ``note`` of each name.
        state: One of ``STATES``.
        reason: Why it stopped, or what it waits for. None while it runs, and once it is finished.
        inputs: The ``inputs`` that it was started with.
        progress: What its outermost scan or heartbeat last reported.
        waits: What it waits for.
        budgets: The named budgets that have ended in it.
        spent: The tokens and dollars that all its sessions have spent.
        caps: Its budgets that cap tokens or dollars.
    """

    id: str
    finished: bool
    owner: str | None
    version: str | int | None
    sessions: tuple[SessionInfo, ...]
    calls: tuple[CallInfo, ...]
    notes: dict[str, Any]
    state: str = ""
    reason: str | None = None
    inputs: Any = None
    progress: RunProgress | None = None
    waits: tuple[WaitInfo, ...] = ()
    budgets: tuple[BudgetInfo, ...] = ()
    spent: Spend = NONE
    caps: tuple[CapInfo, ...] = ()

    @property
    def unsettled(self) -> tuple[CallInfo, ...]:
        """The effects whose outcome is unknown."""
        return tuple(call for call in self.calls if call.unsettled)


def find_run(store: Store, run_id: str) -> RunEntry:
    entry = store.entry(checks.text("run_id", run_id))
    if entry is None:
        raise CheckpointError(f"there is no run {run_id!r} in {store.url}")
    return leases.without_dead_owner(entry)


def inspect_run(run_id: str, *, store: str | Store | None = None) -> RunInfo:
    """Read what a run has done so far. It may be running.

    Args:
        run_id: The run's id.
        store: A store or its URL, if not the default one.

    Raises:
        CheckpointError: There is no such run.
    """
    opened = open_store(store)
    entry = find_run(opened, run_id)
    report = _Report(records.read(opened, run_id))
    if entry.owner is None and report.ending is None:
        entry = find_run(opened, run_id)  # It may have been entered just before we read.
    sessions = report.sessions
    if entry.owner is not None and sessions and sessions[-1].ended_at is None:
        sessions[-1] = replace(sessions[-1], outcome="running")
    state, reason = report.standing(opened, entry)
    steering = report.steering
    return RunInfo(
        run_id,
        entry.finished,
        entry.owner,
        report.state.version,
        tuple(sessions),
        tuple(sorted((report.describe(*found) for found in report.latest.values()), key=lambda call: call.started_at)),
        {name: _loaded(value) for name, value in report.notes.items()},
        state,
        reason,
        None if steering.inputs is None else _loaded(steering.inputs),
        report.progress(live=entry.owner is not None),
        tuple(steering.waiting.values()) if state == "waiting" else (),
        budgets=tuple(report.budgets),
        spent=report.state.spending.total,
        caps=tuple(report.state.spending.caps()),
    )


def _loaded(value: bytes) -> Any:
    try:
        return decode(value)
    except CorruptData:
        raise
    except CheckpointError as error:
        return Unloaded(str(error))


class _Report(Story):
    def __init__(self, journal: Iterable[Record]) -> None:
        self.sessions: list[SessionInfo] = []
        self.latest: dict[bytes, tuple[Record, int]] = {}
        self.notes: dict[str, bytes] = {}
        self.budgets: list[BudgetInfo] = []
        self._settled: set[bytes] = set()
        super().__init__(journal)

    def apply(self, record: Record) -> None:
        super().apply(record)
        kind, sessions = record[0], self.sessions
        if kind in (records.RUNNING, records.INTENT, records.RESULT, records.FAILURE):
            call, session = record[1], len(sessions) - 1
            # Meeting an unknown outcome again runs nothing, and must not hide the attempt that left it.
            if kind != records.FAILURE or call not in self.state.unsettled or self.latest[call][1] == session:
                self.latest[call] = record, session
        elif kind == records.SETTLED:
            self._settled.add(record[1])
        elif kind == records.SESSION:
            traceparent = record[2].get("traceparent")
            sessions.append(SessionInfo(record[1], trace_id=traceparent and traceparent.split("-")[1]))
        elif kind == records.CLOSE and sessions and sessions[-1].ended_at is None:
            sessions[-1] = replace(sessions[-1], ended_at=record[1], outcome=record[2], reason=self.steering.reason)
        elif record[:2] == (records.CONTROL, budget_log.TAG):
            path, started_at, seconds, limit, outcome, error_type = record[2:]
            self.budgets.append(BudgetInfo(path, started_at, seconds, limit, outcome, error_type, len(sessions) - 1))
        elif kind == records.NOTE:
            self.notes[record[1]] = record[2]

    def describe(self, record: Record, session: int) -> CallInfo:
        kind, key, parent, name, stage, started_at, *rest = record
        running = self.sessions[session].outcome == "running"
        seconds, attempts, outcome, error_type = None, 1, "running" if running else "interrupted", None
        if running and key in self.steering.waiting:
            outcome = "waiting"
        elif kind == records.RESULT:
            seconds, attempts, outcome = rest[0], rest[1], "ok" if rest[2] == records.FINAL else "degraded"
        elif kind == records.FAILURE:
            seconds, attempts, outcome, error_type = rest[:4]
        return CallInfo(
            key.hex(),
            parent.hex() or None,
            name,
            stage,
            started_at,
            seconds,
            "settled" if key in self._settled else outcome,
            session,
            attempts,
            error_type,
            key in self.state.unsettled and outcome != "running",
            idempotency_key(self.state.nonce, key),
            records.item_of(record),
        )

    def progress(self, *, live: bool) -> RunProgress | None:
        if self.steering.progress is None:
            return None
        done, total, ends_at = self.steering.progress
        return RunProgress(done, total, max(0.0, ends_at - time.time()) if live and ends_at is not None else None)
