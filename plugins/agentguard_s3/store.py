"""The blocking store protocol over the async bucket."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from agentguard import CheckpointError
from agentguard.stores import Append, Lease, RunEntry, RunLocked
from agentguard_s3.bucket import Bucket, Location
from agentguard_s3.journals import Journals
from agentguard_s3.loop import LoopThread

T = TypeVar("T")

_BLOBS = "blobs/"


def _blob_key(key: str) -> str:
    # MinIO refuses these two as names, and no version has stored a blob under either.
    return _BLOBS + (key.replace(".", "%2E") if key in (".", "..") else quote(key, safe=""))


class _Session:
    def __init__(self, location: Location) -> None:
        self.bucket = Bucket(location)
        self.loop = LoopThread(self.bucket)
        self.journals = Journals(self.bucket)


class _PerProcess:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.session: _Session | None = None


class S3Store:
    def __init__(self, url: str) -> None:
        self._location = Location.parse(url)
        self.url = self._location.url
        # A forked child starts its own session, and keeps its parent's from being collected: that would take the
        # parent's sockets out of the selector that they share.
        self._processes: dict[int, _PerProcess] = {}

    def __repr__(self) -> str:
        return f"S3Store({self.url!r})"

    def _call(self, work: Callable[[_Session], Coroutine[Any, Any, T]]) -> T:
        process = self._processes.setdefault(os.getpid(), _PerProcess())
        with process.lock:
            session = process.session = process.session or _Session(self._location)
            call = session.loop.submit(work(session))
        return call.result()

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        lease = Lease(run_id, owner, os.urandom(12).hex())
        self._call(lambda session: session.journals.acquire(lease, seconds, replacing))
        return lease

    def renew(self, lease: Lease, seconds: float) -> None:
        self._call(lambda session: session.journals.renew(lease, seconds))

    def release(self, lease: Lease, *, finished: bool) -> None:
        with suppress(RunLocked):
            self._call(lambda session: session.journals.release(lease, finished))

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        async def attempt(session: _Session, write: Append) -> Exception | None:
            try:
                await session.journals.append(write)
            except (CheckpointError, RunLocked) as error:
                return error
            return None

        async def together(session: _Session) -> list[Exception | None]:
            return await asyncio.gather(*(attempt(session, write) for write in writes))

        return self._call(together)

    def read(self, run_id: str) -> list[bytes]:
        return self._call(lambda session: session.journals.read(run_id))

    def clear(self, lease: Lease) -> None:
        self._call(lambda session: session.journals.clear(lease))

    def delete(self, lease: Lease) -> None:
        self._call(lambda session: session.journals.delete(lease))

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        return self._call(lambda session: session.journals.entries(finished_before))

    def entry(self, run_id: str) -> RunEntry | None:
        return self._call(lambda session: session.journals.entry(run_id))

    def put_blob(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        if if_absent:
            return self._call(lambda session: session.bucket.put_once(_blob_key(key), data))
        self._call(lambda session: session.bucket.put(_blob_key(key), data))
        return True

    def get_blob(self, key: str) -> bytes | None:
        found = self._call(lambda session: session.bucket.get(_blob_key(key)))
        return found[0] if found else None

    def blob_keys(self, prefix: str) -> list[str]:
        start = _blob_key(prefix) if prefix.strip(".") else _BLOBS
        found = self._call(lambda session: session.bucket.modified(start))
        return sorted(key for name in found if (key := unquote(name.removeprefix(_BLOBS))).startswith(prefix))

    def delete_blobs(self, keys: Sequence[str]) -> None:
        self._call(lambda session: session.bucket.delete([_blob_key(key) for key in keys]))

    def close(self) -> None:
        if process := self._processes.get(os.getpid()):
            with process.lock:
                session, process.session = process.session, None
            if session:
                session.loop.stop(session.bucket.close)
