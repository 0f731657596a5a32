"""Removing runs."""

import logging
import threading
import time
from collections.abc import Iterable

from agentguard._base.errors import AgentGuardError, RunLocked
from agentguard._runs import leases
from agentguard._stores.protocol import RunEntry, Store

KEEP_FINISHED = 7 * 86_400.0
SWEEP_EVERY = 3600.0
BRIEF_LEASE = 30.0

_swept_at: dict[str, float] = {}


def delete_unchanged(store: Store, entries: Iterable[RunEntry]) -> list[str]:
    """Delete those runs that nobody holds or has entered since they were listed."""
    deleted = []
    for entry in entries:
        latest = store.entry(entry.run_id)
        if latest is not None and latest.updated_at == entry.updated_at:
            try:
                store.delete(leases.acquire(store, entry.run_id, BRIEF_LEASE))
            except RunLocked:
                continue
            deleted.append(entry.run_id)
    return deleted


def sweep_if_due(store: Store) -> threading.Thread | None:
    """Start removing the finished runs that are past their time."""
    now = time.time()
    if now - _swept_at.get(store.url, 0.0) < SWEEP_EVERY:
        return None
    _swept_at[store.url] = now

    def sweep() -> None:
        try:
            delete_unchanged(store, store.runs(finished_before=now - KEEP_FINISHED))
        except AgentGuardError as error:
            logging.getLogger("agentguard").warning("old runs could not be removed: %s", error)

    thread = threading.Thread(target=sweep, name="agentguard-retention", daemon=True)
    thread.start()
    return thread
