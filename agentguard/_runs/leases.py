"""Taking a run: at once from an owner whose process has died, and after a moment from one that is just leaving."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from agentguard._base.errors import RunLocked
from agentguard._runtime.owners import has_died, this_process
from agentguard._stores.protocol import Lease, RunEntry, Store, outage_pauses

LEAVING_TAKES = 1.0
"""How long an owner is waited for, unless the caller says otherwise."""
BRIEF_LEASE = 30.0


def acquire(store: Store, run_id: str, seconds: float) -> Lease:
    me = this_process()
    try:
        return store.acquire(run_id, me, seconds)
    except RunLocked as locked:
        if not has_died(locked.owner):
            raise
        return store.acquire(run_id, me, seconds, replacing=locked.owner)


@contextmanager
def briefly_held(store: Store, run_id: str, *, finished: bool, wait: float = LEAVING_TAKES) -> Iterator[Lease]:
    """Hold a run in order to change it from outside. ``finished`` is how to leave it."""
    for _ in outage_pauses(wait):
        try:
            lease = acquire(store, run_id, BRIEF_LEASE)
            break
        except RunLocked as error:
            refusal = error
    else:
        raise refusal
    try:
        yield lease
    finally:
        store.release(lease, finished=finished)


def without_dead_owner(entry: RunEntry) -> RunEntry:
    return replace(entry, owner=None) if entry.owner is not None and has_died(entry.owner) else entry
