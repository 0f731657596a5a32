"""What a step does to its arguments, saved with its result so that a replay does the same to them."""

import asyncio
import dataclasses
import enum
import functools
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Coroutine, Generator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar, cast

import msgpack

from agentguard._base.errors import CheckpointError
from agentguard._base.logs import log
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.instances import Record, layout_of
from agentguard._codec.known import KnownTypes
from agentguard._runs.calls import UNREPEATABLE, JournaledCall
from agentguard._runs.divergence import ancestors_of
from agentguard._runs.trails import digest_of

T = TypeVar("T")

IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_ADDED, _WHOLE = range(2)
_MOST_GLANCED = 16
_JOINS = ("__aexit__", "_wait", "_wait_for_one", "wait_for", "to_thread", "run_sync", "to_thread_run_sync")


def _snapshot(value: object) -> bytes | None:
    """Only ever compared with another of the same argument, so msgpack's own bytes will do. They are quick."""
    try:
        return digest_of(msgpack.packb(value, default=functools.partial(_state_of, set())))
    except (TypeError, ValueError, OverflowError, CheckpointError):
        try:
            return fingerprint(value)
        except CheckpointError:
            return None


def _state_of(seen: set[int], value: object) -> object:
    cls: type = type(value)
    if not isinstance(layout := layout_of(cls), Record):
        return fingerprint(value)
    if id(value) in seen:
        raise ValueError("objects that share each other can stand for terabytes, and msgpack has no limit")
    seen.add(id(value))
    return cls.__qualname__, *layout.essence(value)


def _glance_at(value: object, depth: int = 2) -> object:
    """Something quick to make that most changes to a value alter."""
    if type(value) in IMMUTABLE:
        return value if type(value) is not float else repr(value)
    parts: Any = value.values() if isinstance(value, dict) else getattr(value, "__dict__", {}).values() or value
    if not isinstance(parts, Collection) or hasattr(value, "__array__"):
        return id(value)
    if not depth or len(parts) > _MOST_GLANCED:
        return len(parts)
    return [_glance_at(part, depth - 1) for part in list(parts)]


def _waits_for_helpers(attempt: object, awaited: object) -> bool:
    """Whether it is waiting for tasks or threads, which are then likely its own."""
    while (frame := getattr(attempt, "cr_frame", None)) is not None:
        if frame.f_code.co_name in _JOINS:
            return True
        attempt = attempt.cr_await  # type: ignore[attr-defined]
    return isinstance(awaited, asyncio.Task) or type(awaited).__name__ == "_GatheringFuture"


def _may_change(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_may_change, value))
    if type(value) in IMMUTABLE or isinstance(value, enum.Enum | type):
        return False
    return isinstance(value, list | dict | set | bytearray | deque) or _has_state(value) or hasattr(value, "__array__")


def _has_state(value: object) -> bool:
    return not callable(value) and (hasattr(value, "__dict__") or dataclasses.is_dataclass(value))


class _Holders:
    """The calls that have been given one object."""

    running = 0
    begun = 0


class ArgumentWatch:
    """The arguments of one running call that it could change, as they were when it began."""

    def __init__(self, call: JournaledCall, arguments: dict[str, Any], is_stream: bool) -> None:
        self._call, self._is_stream = call, is_stream
        self._before: dict[str, tuple[Any, bytes, int]] = {}
        self._held: dict[str, tuple[tuple[int, int], _Holders, int]] = {}
        self._changes: bytes | None = None
        self._glances: dict[str, object] = {}
        self._own: set[str] = set()
        self._others: set[str] = set()
        """Those that changed while the step's task was suspended."""
        self._lent: Counter[str] = Counter()
        """Those that a step inside this one is watching."""
        self._lenders: dict[str, tuple[ArgumentWatch, str]] = {}
        scratch = call.journal.scratch
        for name, value in arguments.items():
            if _may_change(value) and (snapshot := _snapshot(value)) is not None:
                self._before[name] = value, snapshot, len(value) if type(value) in (list, dict) else -1
                self._glances[name] = _glance_at(value)
                # A step that hands its argument on to a step inside it is not sharing it with another task.
                lender = None
                for outer in (scratch.get((ArgumentWatch, id(each))) for each in ancestors_of(call)):
                    if isinstance(outer, ArgumentWatch) and (lent_as := outer.lend(value)) is not None:
                        lender, self._lenders[name] = outer, (outer, lent_as)
                        break
                holders = scratch.setdefault(key := (id(value), id(lender)), _Holders())
                assert isinstance(holders, _Holders)
                holders.begun += 1
                self._held[name] = key, holders, -1 if holders.running else holders.begun
                holders.running += 1
        if self._before:
            scratch[ArgumentWatch, id(call)] = self

    def lend(self, value: object) -> str | None:
        """Leave one of the arguments to an inner step's watch. Returns its name, or None if it is not one."""
        name = next((name for name, was in self._before.items() if was[0] is value), None)
        if name is not None:
            self._glance(self._own)
            self._lent[name] += 1
        return name

    def take_back(self, name: str, *, changed_inside: bool, changed_by_others: bool) -> None:
        self._lent[name] -= 1
        if name in self._before:
            self._glances[name] = _glance_at(self._before[name][0])
            self._own.update([name] * changed_inside)
            self._others.update([name] * changed_by_others)

    @types.coroutine
    def observe(self, attempt: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Await an attempt, and note which changes are made by its own task."""
        resume, given = attempt.send, None
        while True:
            try:
                awaited = resume(given)
            except StopIteration as returned:
                self._glance(self._own)
                return cast(T, returned.value)
            except BaseException:
                self._glance(self._own)
                raise
            self._glance(self._own)
            try:
                resume, given = attempt.send, (yield awaited)
            except BaseException as error:
                resume, given = attempt.throw, error
            suspended: set[str] = set()
            self._glance(suspended)
            if suspended:
                self._others |= suspended
                self._own |= suspended if _waits_for_helpers(attempt, awaited) else set()

    def _glance(self, changed: set[str]) -> None:
        for name, (value, _, _) in self._before.items():
            seen = _glance_at(value)
            if self._glances[name] != seen and not self._lent[name]:
                self._glances[name] = seen
                changed.add(name)

    def changes(self) -> bytes | None:
        """When the call ends. None if it changed nothing."""
        before, held, self._before, self._held = self._before, self._held, {}, {}
        shared = {name for name, (_, holders, alone_at) in held.items() if holders.begun != alone_at}
        for key, holders, _ in held.values():
            holders.running -= 1
            if not holders.running:
                self._call.journal.scratch.pop(key, None)
        changed = {name: was for name, was in before.items() if _snapshot(was[0]) != was[1]}
        changed = {name: was for name, was in changed.items() if name in self._own or name not in self._others}
        self._call.journal.scratch.pop((ArgumentWatch, id(self._call)), None)
        while self._lenders:
            name, (lender, lent_as) = self._lenders.popitem()
            lender.take_back(lent_as, changed_inside=name in changed, changed_by_others=name in self._others - shared)
        shared |= self._others
        if not changed:
            return self._changes
        if self._is_stream or not shared.isdisjoint(changed):
            why = "other tasks could change it too"
        else:
            described = {name: (*_describe(*was), _snapshot(was[0])) for name, was in changed.items()}
            try:
                self._changes = _with_types(self._call, [was[0] for was in changed.values()], encode, described)
                return self._changes
            except CheckpointError as error:
                why = str(error)
        call = self._call
        if not call.identity.idempotent and call.journal.is_news(("changes", call.step.digest)):
            message = "step %r changed its argument %s, which cannot be saved (%s), so run %r cannot replay it: %s"
            log.warning(message, call.name, min(changed), why, call.journal.run_id, "return the change instead")
        self._changes = UNREPEATABLE
        return UNREPEATABLE


def _describe(value: Any, snapshot: bytes, length: int) -> tuple[int, object]:
    """A list or a dict that has only grown is saved by what was added, or a long run would save it over and over."""
    if type(value) is list and 0 <= length < len(value) and _snapshot(value[:length]) == snapshot:
        return _ADDED, value[length:]
    if type(value) is dict and 0 <= length < len(value) and _snapshot(dict(islice(value.items(), length))) == snapshot:
        return _ADDED, dict(islice(value.items(), length, None))
    return _WHOLE, value


def _with_types(call: JournaledCall, values: list[Any], convert: Callable[[Any, KnownTypes], T], data: object) -> T:
    """An argument's class is at hand on a replay too, so it needs no annotation."""
    with suppress(CheckpointError):
        return convert(data, call.identity.types)
    return convert(data, KnownTypes.of_types(*map(type, values)))


def make_again(call: JournaledCall, changes: bytes, arguments: dict[str, Any]) -> None:
    if changes == UNREPEATABLE:
        raise CheckpointError(
            f"step {call.name!r} in run {call.journal.run_id!r} cannot be replayed: it changed one of its arguments, "
            "and that change could not be saved. Its effect has been made. To replay its result without the change, "
            f"run `{call.journal.command('match', call.key.hex()[:12])}`"
        )
    for name, (how, value, after) in _with_types(call, list(arguments.values()), decode, changes).items():
        if name not in arguments or _snapshot(arguments[name]) == after:
            continue  # A retry may hand over the very object that the first attempt's call changed.
        if how == _WHOLE:
            _restore(arguments[name], value)
        elif isinstance(value, list):
            arguments[name].extend(value)
        else:
            arguments[name].update(value)


def _restore(target: Any, value: Any) -> Any:
    """Make ``target`` equal ``value`` in place, as others may hold it or its parts. Else return ``value``."""
    if type(target) is not type(value) or not _may_change(target):
        return value
    if isinstance(target, list):
        target[:] = _restored_items(target, value)
    elif isinstance(target, tuple):
        parts = [_restore(old, new) for old, new in zip(target, value, strict=False)]
        return target if len(target) == len(value) and all(map(_is_same, parts, target)) else value
    elif isinstance(target, dict):
        restored = {key: _restore(target[key], new) if key in target else new for key, new in value.items()}
        target.clear()
        for key, new in restored.items():
            target[key] = new
    elif isinstance(target, set | deque | bytearray):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)
    elif _has_state(target):
        if hasattr(target, "__dict__"):
            _restore(vars(target), vars(value))
        for name in (slot for kind in type(target).__mro__ for slot in vars(kind).get("__slots__", ())):
            if name not in ("__dict__", "__weakref__") and hasattr(value, name):
                object.__setattr__(target, name, _restore(getattr(target, name, None), getattr(value, name)))
    elif getattr(target, "shape", None) == getattr(value, "shape", ()) != ():
        target[...] = value
    else:
        return value
    return target


def _is_same(one: object, other: object) -> bool:
    return one is other or (not _may_change(one) and one == other)


def _restored_items(target: list[Any], value: list[Any]) -> list[Any]:
    """Items that only moved stay the same objects. One that differs is taken for the old one in its place, changed."""
    unchanged: dict[bytes | None, list[int]] = {}
    for position in reversed(range(len(target))):
        if _may_change(target[position]):
            unchanged.setdefault(_snapshot(target[position]), []).append(position)
    sources = [found.pop() if unchanged and (found := unchanged.get(_snapshot(new))) else None for new in value]
    free = set(range(len(target))) - set(sources) if len(target) <= len(value) else set()
    return [
        target[source] if source is not None else _restore(target[position], new) if position in free else new
        for position, (source, new) in enumerate(zip(sources, value, strict=True))
    ]
