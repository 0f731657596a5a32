"""What a store must do: keep fenced journals, and keep named blobs. It may also offer the optional protocols here.

A store knows nothing about what the bytes mean. Its methods block, are safe to call from any thread, and give up
with ``StoreError`` within a bounded time. agentguard calls them away from the event loop.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from agentguard._base.errors import CorruptData, RunLocked, StoreError

DEFAULT_FOLDER = ".agentguard"


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write one run. It is void once the run has been acquired again, released or deleted.

    Attributes:
        run_id: The run.
        owner: Who took it.
        token: Never given out twice for one run id.
        created: Whether taking the lease made the run, which then need not be read. A store may leave it false.
    """

    run_id: str
    owner: str
    token: str
    created: bool = False


@dataclass(frozen=True, slots=True)
class RunEntry:
    """A run as it is listed.

    Attributes:
        run_id: The run's id.
        finished: Whether it was last released as finished.
        updated_at: The Unix time of the last acquire or release.
        owner: The holder of a lease that has not run out.
        state: One of ``agentguard.runs.STATES``. ``list_runs`` fills it in, and a store leaves it empty.
    """

    run_id: str
    finished: bool
    updated_at: float
    owner: str | None
    state: str = ""


class Append(NamedTuple):
    """Records to add to one run's journal.

    Attributes:
        lease: The writer's lease.
        position: How many records the journal holds before these, so that a write that is sent twice lands once.
            Other bytes at a position that is taken are a ``StoreError``.
        records: The records.
    """

    lease: Lease
    position: int
    records: Sequence[bytes]


class Label(NamedTuple):
    """What an owner has said of its run, so that it can be selected without reading its journal.

    Attributes:
        name: A short word.
        due: A Unix time, if something is then due.
        detail: Any text.
    """

    name: str = ""
    due: float | None = None
    detail: str = ""


class Store(Protocol):
    """Keeps runs and blobs. ``agentguard.stores.conformance`` tests each rule given here.

    A store may set ``parallel_calls`` to the most threads that are worth using on it at once.
    """

    @property
    def url(self) -> str:
        """Where the store is, without credentials: safe for logs, spans and errors."""

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        """Take a run, creating it if need be, and mark it unfinished.

        Args:
            run_id: Any text.
            owner: Who takes it.
            seconds: When the lease runs out, unless it is renewed.
            replacing: An owner whose lease does not count.

        Raises:
            RunLocked: Anyone but ``replacing`` holds a lease that has not run out, ``owner`` itself included. The
                error's ``owner`` says who.
        """

    def renew(self, lease: Lease, seconds: float) -> None:
        """Extend a lease, also one that ran out while nobody took the run.

        Args:
            lease: The lease.
            seconds: How long it is to last from now.

        Raises:
            RunLocked: The lease is void.
        """

    def release(self, lease: Lease, *, finished: bool) -> None:
        """Give a run up.

        Args:
            lease: The lease. If it is void, nothing happens.
            finished: Whether the run has nothing left to do.
        """

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        """Make writes durable, in one commit where the store can.

        Args:
            writes: Each is to a different run, and lands whole or not at all.

        Returns:
            For each write ``None``, ``RunLocked`` if its lease is void, or ``StoreError``.

        Raises:
            StoreError: All of them failed.
        """

    def read(self, run_id: str) -> list[bytes]:
        """Return a run's records in order.

        Args:
            run_id: The run. An unknown one has no records.

        Raises:
            CorruptData: Some records are missing.
        """

    def clear(self, lease: Lease) -> None:
        """Drop all of a run's records at once.

        Args:
            lease: The lease, which is kept.

        Raises:
            RunLocked: The lease is void.
        """

    def delete(self, lease: Lease) -> None:
        """Remove a run.

        Args:
            lease: The lease, which becomes void.

        Raises:
            RunLocked: The lease is void.
        """

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        """List the runs, in any order.

        Args:
            finished_before: List only those that finished before this Unix time.
        """

    def entry(self, run_id: str) -> RunEntry | None:
        """Return a run as it is listed, or ``None`` if it is unknown.

        Args:
            run_id: The run.
        """

    def put_blob(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        """Write a blob whole.

        Args:
            key: Any text.
            data: The blob.
            if_absent: Leave a blob that is already there.

        Returns:
            Whether it was written.
        """

    def get_blob(self, key: str) -> bytes | None:
        """Return a blob, or ``None`` if there is none.

        Args:
            key: The blob's key.
        """

    def blob_keys(self, prefix: str) -> list[str]:
        """List keys, sorted.

        Args:
            prefix: What they start with.
        """

    def delete_blobs(self, keys: Sequence[str]) -> None:
        """Remove blobs.

        Args:
            keys: Their keys. Unknown ones are skipped.
        """

    def close(self) -> None:
        """Give back connections and threads. Later calls open them again."""


class RunIndex(Protocol):
    """Optional: selects runs quickly. Without it, listing runs by state reads the journal of each unfinished one."""

    def label(self, labels: Sequence[tuple[Lease, Label]]) -> None:
        """Replace runs' labels. A label outlasts ``release``, and ``acquire`` resets it to ``Label()``.

        Args:
            labels: Each run's lease and its new label. A void lease is skipped.
        """

    def unfinished_runs(
        self,
        *,
        labels: Collection[str] | None = None,
        run_ids: Collection[str] | None = None,
        due_by: float | None = None,
    ) -> list[tuple[RunEntry, Label]]:
        """List, in any order, the unfinished runs that meet every condition given.

        Args:
            labels: The label's name is one of these.
            run_ids: The run is one of these.
            due_by: The label has a ``due`` time, no later than this.
        """

    def finished_runs(self, limit: int | None) -> list[tuple[str, float]]:
        """List the id and ``updated_at`` of the finished runs, the most recent first.

        Args:
            limit: The most to list, or ``None`` for all.
        """


class BulkRenewal(Protocol):
    """Optional: keeps thousands of live runs at the cost of one."""

    def renew_all(self, leases: Sequence[tuple[Lease, float]]) -> list[bool]:
        """As ``Store.renew``, in one commit.

        Args:
            leases: Each lease, and the seconds that it is to last from now.

        Returns:
            For each lease, false if it is void.
        """


class EffectDurability(Protocol):
    """Optional, for a store whose ``append`` may return before the records are on a disk."""

    def why_forgetful(self) -> str | None:
        """Say why a restart of the server would lose records, and what to do about it. Effects are then refused."""

    def append_effects(self, writes: Sequence[Append]) -> list[Exception | None]:
        """As ``Store.append``, and wait for the disk.

        Args:
            writes: Writes of which at least one records an effect.
        """


def outage_pauses(seconds: float) -> Iterator[None]:
    """Yield for each try at a server that is away: at once, and then after pauses that grow to a quarter of a second.

    Args:
        seconds: How long to keep trying.
    """
    give_up = time.monotonic() + seconds
    pause = 0.002
    yield
    while (left := give_up - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, 0.25)
        yield


def run_held(run_id: str, owner: str) -> RunLocked:
    """The error for acquiring a run that is held.

    Args:
        run_id: The run.
        owner: Who holds it.
    """
    return RunLocked(f"run {run_id!r} is held by {owner}", run_id=run_id, owner=owner)


def lease_void(lease: Lease) -> RunLocked:
    """The error for using a void lease.

    Args:
        lease: The lease.
    """
    return RunLocked(
        f"run {lease.run_id!r} is no longer held by this owner: it was taken over, released or deleted",
        run_id=lease.run_id,
    )


def wrong_position(write: Append) -> StoreError:
    """The error for a write that does not continue its journal.

    Args:
        write: The write.
    """
    return StoreError(
        f"the journal of run {write.lease.run_id!r} does not end at position {write.position}, so nothing was written"
    )


def records_missing(run_id: str) -> CorruptData:
    """The error for a journal with gaps.

    Args:
        run_id: The run.
    """
    return CorruptData(f"the journal of run {run_id!r} is damaged: some of its records are missing")
