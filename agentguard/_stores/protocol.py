"""What a store must do: keep fenced journals, and keep named blobs.

A store knows nothing about what the bytes mean. Its methods block, are safe to call from any thread, and give up
with ``StoreError`` within a bounded time. agentguard calls them away from the event loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write one run. It is void once the run has been acquired again, released or deleted."""

    run_id: str
    owner: str
    token: str
    """Never given out twice for one run id."""
    created: bool = False
    """Whether taking the lease made the run, which then need not be read. A store may leave it false."""


@dataclass(frozen=True, slots=True)
class RunEntry:
    run_id: str
    finished: bool
    updated_at: float
    """Unix time of the last acquire or release."""
    owner: str | None
    """The holder of a lease that has not run out."""


class Append(NamedTuple):
    lease: Lease
    position: int
    """How many records the journal holds before these, so that a write that is sent twice lands once.

    Other bytes at a position that is taken are a ``StoreError``.
    """
    records: Sequence[bytes]


class Store(Protocol):
    @property
    def url(self) -> str:
        """Where the store is, without credentials: safe for logs, spans and errors."""

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        """Take the run for ``seconds``, creating it if need be, and mark it unfinished.

        Raises ``RunLocked``, with ``owner`` set, while a lease that has not run out is held by anyone but
        ``replacing``. That includes ``owner`` itself.
        """

    def renew(self, lease: Lease, seconds: float) -> None:
        """Extend a lease, also one that ran out while nobody took the run. Raises ``RunLocked`` if it is void."""

    def release(self, lease: Lease, *, finished: bool) -> None:
        """Give the run up. Does nothing if the lease is void."""

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        """Make writes to different runs durable, in one commit where the store can.

        Each write lands whole or not at all. Returns for each ``None``, ``RunLocked`` if its lease is void, or
        ``StoreError``; may raise ``StoreError`` for all of them.
        """

    def read(self, run_id: str) -> list[bytes]:
        """Return a run's records in order; none for an unknown run. Raises ``CorruptData`` if some are missing."""

    def clear(self, lease: Lease) -> None:
        """Drop all the run's records at once, and keep the lease. Raises ``RunLocked`` if it is void."""

    def delete(self, lease: Lease) -> None:
        """Remove the run. Raises ``RunLocked`` if the lease is void."""

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        """List all runs, or only those that finished before a Unix time."""

    def entry(self, run_id: str) -> RunEntry | None: ...

    def put_blob(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        """Write a blob whole. Returns false if ``if_absent`` found one there."""

    def get_blob(self, key: str) -> bytes | None: ...

    def blob_keys(self, prefix: str) -> list[str]:
        """List the keys that start with ``prefix``, sorted."""

    def delete_blobs(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None:
        """Give back connections and threads. Later calls open them again."""
