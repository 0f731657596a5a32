"""List, inspect, settle, delete and prune resumable runs. These functions block: they are for scripts and tools."""

import time
from dataclasses import dataclass, replace
from typing import Any

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import CheckpointError
from agentguard._budgets.context import NOTHING
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.known import KnownTypes
from agentguard._codec.seals import seal
from agentguard._runs import leases, records, retention
from agentguard._runs.calls import idempotency_key
from agentguard._runs.records import Record
from agentguard._runs.state import State
from agentguard._stores.protocol import Append, RunEntry, Store
from agentguard._stores.urls import open_store


@dataclass(frozen=True, slots=True)
class CallInfo:
    """The latest state of one call. Arguments are never stored."""

    id: str
    parent: str | None
    name: str
    stage: str
    """The path of the budget that it was called in."""
    started_at: float
    seconds: float | None
    outcome: str
    """``ok``, ``degraded``, ``error``, ``timeout``, ``cancelled``, ``running``, ``interrupted`` or ``settled``."""
    session: int
    attempts: int = 1
    error_type: str | None = None
    unsettled: bool = False
    idempotency_key: str = ""


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """One entry into the run. ``ended_at`` is None if it is going on, or if its process died."""

    started_at: float
    ended_at: float | None = None
    outcome: str = "interrupted"
    trace_id: str | None = None


@dataclass(frozen=True, slots=True)
class RunInfo:
    id: str
    finished: bool
    owner: str | None
    version: str | int | None
    sessions: tuple[SessionInfo, ...]
    calls: tuple[CallInfo, ...]
    """In order of their start."""
    notes: dict[str, Any]

    @property
    def unsettled(self) -> tuple[CallInfo, ...]:
        return tuple(call for call in self.calls if call.unsettled)


def list_runs(*, store: str | Store | None = None) -> list[RunEntry]:
    """All runs, the most recent first."""
    return [leases.as_it_stands(run) for run in sorted(open_store(store).runs(), key=lambda run: -run.updated_at)]


def _find(store: Store, run_id: str) -> RunEntry:
    entry = store.entry(checks.text("run_id", run_id))
    if entry is None:
        raise CheckpointError(f"there is no run {run_id!r} in {store.url}")
    return leases.as_it_stands(entry)


def inspect_run(run_id: str, *, store: str | Store | None = None) -> RunInfo:
    """What a run has done so far. It may be running."""
    opened = open_store(store)
    entry = _find(opened, run_id)
    state = State()
    sessions: list[SessionInfo] = []
    latest: dict[bytes, tuple[Record, int]] = {}
    settled: set[bytes] = set()
    notes: dict[str, bytes] = {}
    for record in records.read(opened, run_id):
        state.apply(record)
        kind = record[0]
        if kind in (records.RUNNING, records.INTENT, records.RESULT, records.FAILURE):
            call, session = record[1], len(sessions) - 1
            # Meeting an unknown outcome again runs nothing, and must not hide the attempt that left it.
            if kind != records.FAILURE or call not in state.unsettled or latest[call][1] == session:
                latest[call] = record, session
        elif kind == records.SETTLED:
            settled.add(record[1])
        elif kind == records.SESSION:
            traceparent = record[2].get("traceparent")
            sessions.append(SessionInfo(record[1], trace_id=traceparent and traceparent.split("-")[1]))
        elif kind == records.CLOSE and sessions and sessions[-1].ended_at is None:
            sessions[-1] = replace(sessions[-1], ended_at=record[1], outcome=record[2])
        elif kind == records.NOTE:
            notes[record[1]] = record[2]
    if entry.owner is not None and sessions and sessions[-1].ended_at is None:
        sessions[-1] = replace(sessions[-1], outcome="running")

    def describe(record: Record, session: int) -> CallInfo:
        kind, key, parent, name, stage, started_at, *rest = record
        running = sessions[session].outcome == "running"
        seconds, attempts, outcome, error_type = None, 1, "running" if running else "interrupted", None
        if kind == records.RESULT:
            seconds, attempts, outcome = rest[0], rest[1], "ok" if rest[2] == records.FINAL else "degraded"
        elif kind == records.FAILURE:
            seconds, attempts, outcome, error_type = rest
        return CallInfo(
            key.hex(),
            parent.hex() or None,
            name,
            stage,
            started_at,
            seconds,
            "settled" if key in settled else outcome,
            session,
            attempts,
            error_type,
            key in state.unsettled and outcome != "running",
            idempotency_key(state.nonce, key),
        )

    calls = sorted((describe(*found) for found in latest.values()), key=lambda call: call.started_at)
    values = {name: decode(value) for name, value in notes.items()}
    return RunInfo(run_id, entry.finished, entry.owner, state.version, tuple(sessions), tuple(calls), values)


def settle(
    run_id: str, call_id: str, *, result: object = NOTHING, rerun: bool = False, store: str | Store | None = None
) -> None:
    """Resolve an ``OutcomeUnknown``: the effect happened and gave ``result``, or it did not and may ``rerun``.

    ``call_id`` may be shortened while it stays unique. Raises ``RunLocked`` while the run is held.
    """
    if checks.flag("rerun", rerun) == (result is not NOTHING):
        raise ValueError("give either result= or rerun=True")
    checks.text("call_id", call_id)
    value = None if rerun else encode(result, _types_of(result))
    opened = open_store(store)
    finished = _find(opened, run_id).finished
    lease = leases.acquire(opened, run_id, retention.BRIEF_LEASE)
    try:
        journal = list(records.read(opened, run_id))
        state = State(journal)
        matches = [key for key in state.unsettled if key.hex().startswith(call_id.lower())]
        if len(matches) != 1:
            raise CheckpointError(f"{call_id!r} matches {len(matches)} unsettled calls of run {run_id!r}, not one")
        if rerun and state.was_acted_on(matches[0]):
            raise CheckpointError(
                f"run {run_id!r} has acted on this call's fallback value, so running it again could repeat what "
                "followed. Make the effect yourself if it is still wanted, and settle the call with a result"
            )
        record = (records.RERUN, matches[0]) if rerun else (records.SETTLED, matches[0], value)
        sealed = seal(records.new_packer().pack(record), len(journal))
        if error := opened.append([Append(lease, len(journal), [sealed])])[0]:
            raise error
    finally:
        opened.release(lease, finished=finished)


def _types_of(result: object) -> KnownTypes:
    """The step is not at hand here. Its own annotations decide what is loaded when the run resumes."""

    def stand_in() -> None: ...

    items = result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else ()
    stand_in.__annotations__ = {str(index): kind for index, kind in enumerate({type(result), *map(type, items)})}
    return KnownTypes.of(stand_in)


def delete_run(run_id: str, *, store: str | Store | None = None) -> None:
    """Forget a run, so that its id starts over. Raises ``RunLocked`` while it is held."""
    opened = open_store(store)
    _find(opened, run_id)
    opened.delete(leases.acquire(opened, run_id, retention.BRIEF_LEASE))


def prune_runs(
    *, older_than: Seconds = retention.KEEP_FINISHED, unfinished: bool = False, store: str | Store | None = None
) -> list[str]:
    """Delete the finished runs last entered more than ``older_than`` ago, and return their ids.

    With ``unfinished``, the others of that age go too. A run that is held stays.
    """
    before = time.time() - checks.seconds("older_than", older_than)
    opened = open_store(store)
    runs = opened.runs() if checks.flag("unfinished", unfinished) else opened.runs(finished_before=before)
    return retention.delete_unchanged(opened, [run for run in runs if run.updated_at < before])
