"""Removing runs. One that made effects leaves a marker, so that entering its id again cannot repeat them."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from agentguard._base import checks
from agentguard._base.errors import AgentGuardError, CheckpointError, CorruptData, RunLocked
from agentguard._base.logs import describe, log
from agentguard._base.settings import settings
from agentguard._runs import inbox, leases, records
from agentguard._runs.state import State
from agentguard._runtime.process import start_thread
from agentguard._stores.protocol import Lease, RunEntry, Store

_SWEEP_EVERY = 3600.0

_swept_at: dict[str, float] = {}


class Pruning(NamedTuple):
    deleted: list[str]
    unsettled: list[str]


def kept_for() -> float:
    return checks.seconds("keep_finished_runs", settings.keep_finished_runs)


def _state(store: Store, run_id: str) -> State | None:
    """None if the journal is damaged."""
    with suppress(CorruptData):
        return State(records.read(store, run_id))
    return None


def remove(store: Store, lease: Lease) -> None:
    state = _state(store, lease.run_id)
    if state is None or state.made_effects:
        inbox.mark_deleted(store, lease.run_id)
    inbox.discard(store, lease.run_id, signals=True, deletion=False)
    store.delete(lease)


def refusal_if_deleted(store: Store, run_id: str) -> CheckpointError | None:
    marker = inbox.deletion(store, run_id)
    if marker is None:
        return None
    return CheckpointError(
        f"run {run_id!r} made effects, and was deleted on {datetime.fromtimestamp(marker.sent_at):%Y-%m-%d}, so "
        "entering it would make them again. Use another id, or pass fresh=True if they are to be repeated"
    )


def prune(store: Store, entries: Iterable[RunEntry]) -> Pruning:
    """Delete the runs that are settled, and that nobody holds or has entered since they were listed."""
    pruning = Pruning([], [])
    for entry in entries:
        run_id = entry.run_id
        state = None if entry.finished else _state(store, run_id)
        latest = store.entry(run_id)
        if latest is None or latest.updated_at != entry.updated_at or leases.without_dead_owner(latest).owner:
            continue
        if state is not None and state.unsettled:
            pruning.unsettled.append(run_id)
            continue
        with suppress(RunLocked), leases.briefly_held(store, run_id, finished=entry.finished, wait=0) as lease:
            remove(store, lease)
            pruning.deleted.append(run_id)
    return pruning


def sweep_if_due(store: Store) -> threading.Thread | None:
    """Start removing the finished runs that are past their time."""
    now, keep = time.time(), kept_for()
    if keep >= now or now - _swept_at.get(store.url, 0.0) < min(_SWEEP_EVERY, keep):
        return None
    _swept_at[store.url] = now
    return start_thread("retention", _sweep, store, now - keep)


def _sweep(store: Store, before: float) -> None:
    try:
        prune(store, store.runs(finished_before=before))
    except AgentGuardError as error:
        log.warning("old runs could not be removed: %s", describe(error))
