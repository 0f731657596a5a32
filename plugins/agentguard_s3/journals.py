"""Runs as objects.

Each run has one *head*: its lease, its latest records, and the names of the *segments* that hold the earlier ones.
Every change rewrites the head on condition that its ETag is unchanged. So a takeover and a stale owner's write race
for the same condition and exactly one wins, and an append is one request. When the records in the head grow too
large they first move to a segment, which has a name of its own and counts only once a head names it.
"""

import asyncio
import hashlib
import logging
import os
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields, replace
from typing import Any
from urllib.parse import quote

import msgpack

from agentguard.stores import (
    Append,
    CorruptData,
    Lease,
    RunEntry,
    StoreError,
    lease_void,
    records_missing,
    run_held,
    wrong_position,
)
from agentguard.stores.codec import seal, unseal
from agentguard_s3.bucket import CONNECTIONS, Bucket
from agentguard_s3.loop import for_each

_TAIL_BYTES = 64 << 10
_TAIL_RECORDS = 1000
_ATTEMPTS = 8
_REMEMBERED_HEADS = 2000
_CLOCK_SLACK = 5.0


@dataclass(frozen=True, slots=True)
class Head:
    run_id: str
    token: str | None = None
    owner: str | None = None
    expires: float = 0.0
    finished: bool = False
    updated_at: float = 0.0
    length: int = 0
    series: tuple[tuple[str, int], ...] = ()
    """Segments are numbered within a series, so that any number of them take a name and a count."""
    tail: tuple[bytes, ...] = ()
    revision: str = ""
    """An ETag is a hash of the content, so this keeps two versions from ever sharing one."""


@dataclass(slots=True)
class _Known:
    """A head as this process last saw it."""

    head: Head
    etag: str
    open_series: str | None = None
    """The series that may be continued. After any doubt there is none: a lost upload could still arrive."""


def _pack(value: object, position: int = 0) -> bytes:
    return seal(msgpack.packb(value), position)


def _unpack(data: bytes, position: int = 0) -> Any:
    return msgpack.unpackb(unseal(data, position), use_list=False)


def _name(run_id: str) -> str:
    return f"{quote(run_id, safe='')[:80]}-{hashlib.sha256(run_id.encode()).hexdigest()[:32]}"


def _head_key(run_id: str) -> str:
    return f"runs/{_name(run_id)}"


def _segments_prefix(run_id: str) -> str:
    return f"segments/{_name(run_id)}/"


class Journals:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._known: dict[str, _Known] = {}
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def acquire(self, lease: Lease, seconds: float, replacing: str | None) -> None:
        for _ in range(_ATTEMPTS):
            known = await self._fetch(_head_key(lease.run_id))
            head, now = known.head if known else Head(lease.run_id), self._bucket.now()
            if head.token == lease.token:  # Our own write, whose answer was lost.
                return
            if head.owner is not None and head.expires > now and head.owner != replacing:
                raise run_held(lease.run_id, head.owner)
            taken = replace(
                head, token=lease.token, owner=lease.owner, expires=now + seconds, finished=False, updated_at=now
            )
            if written := await self._swap(known, taken):
                self._remember(lease, written)
                return
        raise self._contended(lease)

    async def renew(self, lease: Lease, seconds: float) -> None:
        async def extend(known: _Known) -> Head:
            return replace(known.head, expires=self._bucket.now() + seconds)

        await self._change(lease, extend)

    async def release(self, lease: Lease, finished: bool) -> None:
        async def give_up(known: _Known) -> Head:
            now = self._bucket.now()
            return replace(known.head, token=None, owner=None, expires=0.0, finished=finished, updated_at=now)

        await self._change(lease, give_up)

    async def append(self, write: Append) -> None:
        lease, position, records = write

        async def extend(known: _Known) -> Head:
            head = known.head
            if position != head.length:
                saved = await self._records(head) or []
                if position > len(saved) or saved[position : position + len(records)] != list(records):
                    raise _Misplaced(write)
                return head
            head = replace(head, length=position + len(records), tail=(*head.tail, *records))
            if len(head.tail) > _TAIL_RECORDS or sum(map(len, head.tail)) > _TAIL_BYTES:
                return await self._move_tail(known, head)
            return head

        await self._change(lease, extend)

    async def _move_tail(self, known: _Known, head: Head) -> Head:
        series = dict(head.series)
        name = known.open_series = known.open_series or os.urandom(8).hex()
        number = series.get(name, 0)
        await self._bucket.put(f"{_segments_prefix(head.run_id)}{name}-{number}", _pack(head.tail, number))
        return replace(head, tail=(), series=tuple((series | {name: number + 1}).items()))

    async def clear(self, lease: Lease) -> None:
        # Listed before the head is changed. If that succeeds we still owned the run, so none is a successor's.
        segments = list(await self._bucket.modified(_segments_prefix(lease.run_id)))

        async def empty(known: _Known) -> Head:
            known.open_series = None
            return replace(known.head, length=0, series=(), tail=())

        await self._change(lease, empty)
        await self._bucket.delete(segments)

    async def delete(self, lease: Lease) -> None:
        await self.clear(lease)
        key = _head_key(lease.run_id)
        async with self._turn(lease):
            self._known.pop(lease.token, None)
            for _ in range(_ATTEMPTS):
                known = await self._fetch(key)
                if known is None or known.head.token != lease.token:
                    return
                if await self._bucket.delete_if(key, known.etag):
                    return
        raise self._contended(lease)

    async def read(self, run_id: str) -> list[bytes]:
        known = await self._fetch(_head_key(run_id))
        while known:
            if (records := await self._records(known.head)) is not None:
                return records
            # Segments also vanish when the run is cleared while we read it.
            before, known = known, await self._fetch(_head_key(run_id))
            if known and dict(known.head.series).keys() & dict(before.head.series).keys():
                raise records_missing(run_id)
        return []

    async def _records(self, head: Head) -> list[bytes] | None:
        """``None`` if a segment is not there."""

        async def segment(place: tuple[str, int]) -> tuple[bytes, ...] | None:
            name, number = place
            found = await self._bucket.get(f"{_segments_prefix(head.run_id)}{name}-{number}")
            try:
                return _unpack(found[0], number) if found else None
            except CorruptData as error:
                raise records_missing(head.run_id) from error

        places = [(name, number) for name, count in head.series for number in range(count)]
        segments = await for_each(segment, places, at_once=CONNECTIONS)
        if None in segments:
            return None
        records = [record for part in (*segments, head.tail) for record in part or ()]
        if len(records) != head.length:
            raise records_missing(head.run_id)
        return records

    async def entry(self, run_id: str) -> RunEntry | None:
        return self._entry(await self._fetch(_head_key(run_id)))

    async def entries(self, finished_before: float | None) -> list[RunEntry]:
        async def readable(key: str) -> RunEntry | None:
            try:
                return self._entry(await self._fetch(key))
            except CorruptData:
                logging.getLogger("agentguard").warning("the run at %s is damaged, and is left out of the listing", key)
                return None

        heads = await self._bucket.modified("runs/")
        keys = [key for key, at in heads.items() if finished_before is None or at < finished_before + _CLOCK_SLACK]
        return [
            entry
            for entry in await for_each(readable, keys, at_once=CONNECTIONS)
            if entry and (finished_before is None or (entry.finished and entry.updated_at < finished_before))
        ]

    def _entry(self, known: _Known | None) -> RunEntry | None:
        if known is None:
            return None
        head = known.head
        owner = head.owner if head.expires > self._bucket.now() else None
        return RunEntry(head.run_id, head.finished, head.updated_at, owner)

    async def _change(self, lease: Lease, edit: Callable[[_Known], Awaitable[Head]]) -> None:
        """Rewrite the head of a run that the lease holds. ``edit`` is called again if the head had moved on."""
        async with self._turn(lease):
            # Forgotten until the write is confirmed, since one that fails may still have landed.
            known = self._known.pop(lease.token, None)
            for _ in range(_ATTEMPTS):
                remembered = known is not None
                known = known or await self._fetch(_head_key(lease.run_id))
                if known is None or known.head.token != lease.token:
                    raise lease_void(lease)
                try:
                    written = await self._swap(known, await edit(known))
                except _Misplaced as error:
                    if not remembered:
                        raise wrong_position(error.args[0]) from None
                    written = None
                if written:
                    self._remember(lease, written)
                    return
                known = None
        raise self._contended(lease)

    def _turn(self, lease: Lease) -> asyncio.Lock:
        """Keeps a renewal and an append from failing each other's condition."""
        return self._turns.setdefault(lease.token, asyncio.Lock())

    def _remember(self, lease: Lease, known: _Known) -> None:
        if known.head.token == lease.token:
            self._known[lease.token] = known
            if len(self._known) > _REMEMBERED_HEADS:
                del self._known[next(iter(self._known))]

    async def _swap(self, known: _Known | None, head: Head) -> _Known | None:
        head = replace(head, revision=os.urandom(8).hex())
        data = _pack([getattr(head, column.name) for column in fields(Head)])
        condition = {"IfMatch": known.etag} if known else {"IfNoneMatch": "*"}
        etag = await self._bucket.put(_head_key(head.run_id), data, **condition)
        return _Known(head, etag, known.open_series if known else None) if etag else None

    async def _fetch(self, key: str) -> _Known | None:
        found = await self._bucket.get(key)
        try:
            return _Known(Head(*_unpack(found[0])), found[1]) if found else None
        except CorruptData as error:
            raise CorruptData(f"cannot read {self._bucket.location.root}{key}: {error}") from None

    def _contended(self, lease: Lease) -> StoreError:
        return StoreError(
            f"run {lease.run_id!r} in {self._bucket.location.url} kept changing while it was being written"
        )


class _Misplaced(Exception):
    """A write does not fit the head, which is only certain if the head is fresh."""
