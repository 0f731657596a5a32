"""The store protocol on Redis keys."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from agentguard.stores import (
    Append,
    Label,
    Lease,
    RunEntry,
    SharedLimits,
    lease_void,
    records_missing,
    run_held,
    wrong_position,
)
from agentguard_redis import scripts
from agentguard_redis.limits import RedisLimits
from agentguard_redis.server import Server

_LAYOUT_VERSION = 1
_KEYS_AT_ONCE = 500


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    """Redis serves one command at a time, so a long one would hold up every journal."""
    return (names[start : start + _KEYS_AT_ONCE] for start in range(0, len(names), _KEYS_AT_ONCE))


class RedisStore:
    def __init__(self, url: str) -> None:
        self._server = Server(url)
        self.url = self._server.url
        self._root = f"{self._server.prefix}:v{_LAYOUT_VERSION}:"
        self._run_index = self._root + "runs"
        self._blob_index = self._root + "blobs"

    def __repr__(self) -> str:
        return f"RedisStore({self.url!r})"

    def _run_keys(self, run_id: str) -> tuple[str, str]:
        return f"{self._root}run:{run_id}", f"{self._root}journal:{run_id}"

    def _blob_key(self, key: str) -> str:
        return f"{self._root}blob:{key}"

    def _on_run(self, script: str, lease: Lease, *arguments: object) -> int | bytes:
        keys = *self._run_keys(lease.run_id), self._run_index
        answer: int | bytes = self._server.run(
            script, keys, (lease.run_id, lease.token, *arguments), repeatable=script != scripts.DELETE
        )
        return answer

    def _as_holder(self, script: str, lease: Lease, *arguments: object) -> None:
        if not self._on_run(script, lease, *arguments):
            raise lease_void(lease)

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        lease = Lease(run_id, owner, os.urandom(12).hex())
        holder = self._on_run(scripts.ACQUIRE, lease, owner, seconds, *([] if replacing is None else [replacing]))
        if isinstance(holder, bytes):
            raise run_held(run_id, holder.decode())
        return lease

    def renew(self, lease: Lease, seconds: float) -> None:
        self._as_holder(scripts.RENEW, lease, seconds)

    def release(self, lease: Lease, *, finished: bool) -> None:
        self._on_run(scripts.RELEASE, lease, int(finished))

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        return self._append(writes, self._server.run)

    def append_effects(self, writes: Sequence[Append]) -> list[Exception | None]:
        return self._append(writes, self._server.run_and_sync)

    def why_forgetful(self) -> str | None:
        return self._server.why_forgetful()

    def _append(self, writes: Sequence[Append], run: Callable[..., Any]) -> list[Exception | None]:
        keys: list[str] = []
        arguments: list[object] = []
        for lease, position, records in writes:
            keys += self._run_keys(lease.run_id)
            arguments += lease.token, position, len(records), *records
        answers = map(int, run(scripts.APPEND, keys, arguments).decode())
        return [
            None
            if answer == scripts.WRITTEN
            else lease_void(write.lease)
            if answer == scripts.VOID
            else wrong_position(write)
            for write, answer in zip(writes, answers, strict=True)
        ]

    def read(self, run_id: str) -> list[bytes]:
        length, listed, records = self._server.run(scripts.READ, (*self._run_keys(run_id), self._run_index), [run_id])
        if int(length or 0) != len(records) or (length is None and listed is not None):
            raise records_missing(run_id)
        return list(records)

    def clear(self, lease: Lease) -> None:
        self._as_holder(scripts.CLEAR, lease)

    def delete(self, lease: Lease) -> None:
        self._as_holder(scripts.DELETE, lease)

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        if finished_before is None:
            return [entry for entry, _ in self._entries(self._scored("+inf", "-inf"))]
        # A run may have been taken up again since it was listed.
        listed = self._entries(self._scored(f"({finished_before}", "-inf"))
        return [entry for entry, _ in listed if entry.finished and entry.updated_at < finished_before]

    def entry(self, run_id: str) -> RunEntry | None:
        return next((entry for entry, _ in self._entries([run_id])), None)

    def label(self, labels: Sequence[tuple[Lease, Label]]) -> None:
        keys = [self._run_keys(lease.run_id)[0] for lease, _ in labels]
        values = [value for lease, label in labels for value in (lease.token, json.dumps(label))]
        self._server.run(scripts.LABEL, keys, values)

    def unfinished_runs(
        self,
        *,
        labels: Collection[str] | None = None,
        run_ids: Collection[str] | None = None,
        due_by: float | None = None,
    ) -> list[tuple[RunEntry, Label]]:
        return [
            (entry, label)
            for entry, label in self._entries(self._scored("+inf", "+inf") if run_ids is None else [*run_ids])
            if not entry.finished
            and (labels is None or label.name in labels)
            and (due_by is None or (label.due is not None and label.due <= due_by))
        ]

    def finished_runs(self, limit: int | None) -> list[tuple[str, float]]:
        listed = self._entries(self._scored("(+inf", "-inf", -1 if limit is None else limit))
        return [(entry.run_id, entry.updated_at) for entry, _ in listed if entry.finished]

    def _scored(self, high: str, low: str, limit: int = -1) -> list[str]:
        names = self._server.call(lambda client: client.zrevrangebyscore(self._run_index, high, low, 0, limit))
        return [name.decode() for name in names]

    def _entries(self, run_ids: Sequence[str]) -> Iterator[tuple[RunEntry, Label]]:
        for batch in _batches(run_ids):
            rows = self._server.run(scripts.ENTRIES, [self._run_keys(run_id)[0] for run_id in batch])
            for run_id, (finished, updated_at, owner, label) in zip(batch, rows, strict=True):
                if finished is not None:
                    entry = RunEntry(run_id, finished == b"1", float(updated_at), owner.decode() if owner else None)
                    yield entry, Label(*json.loads(label)) if label else Label()

    def put_blob(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        written, _ = self._server.atomically(
            ("SETNX" if if_absent else "SET", self._blob_key(key), data),
            ("ZADD", self._blob_index, 0, key),
            repeatable=not if_absent,
        )
        return bool(written)

    def get_blob(self, key: str) -> bytes | None:
        data: bytes | None = self._server.call(lambda client: client.get(self._blob_key(key)))
        return data

    def blob_keys(self, prefix: str) -> list[str]:
        # No byte of UTF-8 is 0xff, so the upper bound sorts after every key with this prefix.
        low, high = b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"
        return [
            key.decode() for key in self._server.call(lambda client: client.zrangebylex(self._blob_index, low, high))
        ]

    def delete_blobs(self, keys: Sequence[str]) -> None:
        for batch in _batches(keys):
            self._server.run(scripts.DELETE_BLOBS, [self._blob_index, *map(self._blob_key, batch)], batch)

    def shared_limits(self) -> SharedLimits:
        return RedisLimits(self._server)

    def close(self) -> None:
        self._server.close()
