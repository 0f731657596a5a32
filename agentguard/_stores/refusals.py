"""The errors that every store gives, in the same words."""

from agentguard._base.errors import CorruptData, RunLocked, StoreError
from agentguard._stores.protocol import Append, Lease


def run_held(run_id: str, owner: str) -> RunLocked:
    return RunLocked(f"run {run_id!r} is held by {owner}", run_id=run_id, owner=owner)


def lease_void(lease: Lease) -> RunLocked:
    return RunLocked(
        f"run {lease.run_id!r} is no longer held by this owner: it was taken over, released or deleted",
        run_id=lease.run_id,
    )


def wrong_position(write: Append) -> StoreError:
    return StoreError(
        f"the journal of run {write.lease.run_id!r} does not end at position {write.position}, so nothing was written"
    )


def records_missing(run_id: str) -> CorruptData:
    return CorruptData(f"the journal of run {run_id!r} is damaged: some of its records are missing")
