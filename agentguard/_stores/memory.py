"""A store that lasts as long as its process."""

import functools
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from agentguard._runtime.process import on_fork
from agentguard._stores.limits import MemoryLimits, SharedLimits
from agentguard._stores.protocol import Append, Lease, RunEntry, lease_void, run_held, wrong_position


@functools.cache
def _shared_lock() -> threading.Lock:
    lock = threading.Lock()
    # Otherwise a child could inherit it from a thread that the child does not have.
    on_fork(before=lock.acquire, in_parent=lock.release, in_child=lock.release)
    return lock


@dataclass(slots=True)
class _Run:
    lease: Lease | None = None
    expires: float = 0.0
    finished: bool = False
    updated_at: float = 0.0
    records: list[bytes] = field(default_factory=list)

    @property
    def owner(self) -> str | None:
        return self.lease.owner if self.lease and self.expires > time.time() else None

    def entry(self, run_id: str) -> RunEntry:
        return RunEntry(run_id, self.finished, self.updated_at, self.owner)


class MemoryStore:
    def __init__(self, url: str = "memory://") -> None:
        self.url = url
        self._lock = _shared_lock()
        self._runs: dict[str, _Run] = {}
        self._blobs: dict[str, bytes] = {}
        self._limits = MemoryLimits()

    def __repr__(self) -> str:
        return f"MemoryStore({self.url!r})"

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        lease = Lease(run_id, owner, os.urandom(12).hex())
        with self._lock:
            run = self._runs.setdefault(run_id, _Run())
            holder = run.owner
            if holder is not None and holder != replacing:
                raise run_held(run_id, holder)
            run.lease, run.finished, run.updated_at = lease, False, time.time()
            run.expires = run.updated_at + seconds
        return lease

    def renew(self, lease: Lease, seconds: float) -> None:
        with self._lock:
            self._require(lease).expires = time.time() + seconds

    def release(self, lease: Lease, *, finished: bool) -> None:
        with self._lock:
            if run := self._held(lease):
                run.lease, run.finished, run.updated_at = None, finished, time.time()

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        with self._lock:
            return [self._append(write) for write in writes]

    def _append(self, write: Append) -> Exception | None:
        lease, position, records = write
        run = self._held(lease)
        if run is None:
            return lease_void(lease)
        if position == len(run.records):
            run.records += records
        elif position > len(run.records) or run.records[position : position + len(records)] != list(records):
            return wrong_position(write)
        return None

    def read(self, run_id: str) -> list[bytes]:
        with self._lock:
            return self._runs[run_id].records.copy() if run_id in self._runs else []

    def clear(self, lease: Lease) -> None:
        with self._lock:
            self._require(lease).records.clear()

    def delete(self, lease: Lease) -> None:
        with self._lock:
            self._require(lease)
            del self._runs[lease.run_id]

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        with self._lock:
            return [
                run.entry(run_id)
                for run_id, run in self._runs.items()
                if finished_before is None or (run.finished and run.updated_at < finished_before)
            ]

    def entry(self, run_id: str) -> RunEntry | None:
        with self._lock:
            return self._runs[run_id].entry(run_id) if run_id in self._runs else None

    def put_blob(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        with self._lock:
            if if_absent and key in self._blobs:
                return False
            self._blobs[key] = bytes(data)
            return True

    def get_blob(self, key: str) -> bytes | None:
        return self._blobs.get(key)

    def blob_keys(self, prefix: str) -> list[str]:
        with self._lock:
            return sorted(key for key in self._blobs if key.startswith(prefix))

    def delete_blobs(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self._blobs.pop(key, None)

    def shared_limits(self) -> SharedLimits:
        return self._limits

    def close(self) -> None:
        """There is nothing to give back, and the data stays."""

    def _held(self, lease: Lease) -> _Run | None:
        run = self._runs.get(lease.run_id)
        return run if run and run.lease and run.lease.token == lease.token else None

    def _require(self, lease: Lease) -> _Run:
        if run := self._held(lease):
            return run
        raise lease_void(lease)
