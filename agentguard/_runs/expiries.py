"""Budgets that expired inside a run, and expire at the same point again once that has been acted on.

A budget has no identity of its own. It is known by the last call that each task made inside it.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from typing import cast

from agentguard._base.errors import BudgetExceeded, CheckpointError, Reason
from agentguard._budgets.scope import Scope
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._runs import tasks
from agentguard._runs.matching import TURN_SHARE, polls
from agentguard._runs.records import EXPIRED, Expiry, Pin, PinId
from agentguard._runs.state import State
from agentguard._runs.trails import Strand, digest_of
from agentguard._runtime.loop import Loop

_SOON = 0.002
"""When a call that has not ended is taken to end, so that the next look at it is never at once."""


class Tail:
    """A call, as the budgets around it remember it."""

    ended: float | None = None
    was_cut = False
    comes_after: "Replay | None" = None
    """Set if other tasks had got to their last calls before this one ended, and have not yet this time."""

    def __init__(self, key: bytes, began: float) -> None:
        self.key = key
        self.began = began

    @property
    def last_seen(self) -> float:
        return self.began if self.was_cut or self.ended is None else self.ended


class Watch:
    """The calls made in one budget."""

    replays = True
    """False once it has held unfinished work of a scan or a plan, which always goes on."""
    replay: "Replay | None" = None

    def __init__(self) -> None:
        self.tails: dict[int, tuple[Tail, int]] = {}

    def pin(self, scope: Scope, error: BudgetExceeded) -> tuple[PinId, Pin] | None:
        """What replays the budget's expiry. If this is the replay, ``error`` is made to read as it first did."""
        if self.replay is not None:
            text, reason, error.limit, error.elapsed, partial = Expiry(*self.replay.pin.detail).error
            error.args, error.reason = (text,), cast(Reason, reason)
            with suppress(CheckpointError):
                error.partial = error.partial if partial is None else decode(partial)
            return self.replay.pin_id, self.replay.pin
        if not (self.replays and self.tails):
            return None
        last = sorted(self.tails.values(), key=lambda each: each[0].last_seen)
        tails = tuple((tail.key, depth, tail.was_cut or tail.ended is None) for tail, depth in last)
        partial = None
        with suppress(CheckpointError):
            partial = encode(error.partial)
        saved = str(error), error.reason, error.limit, error.elapsed, partial
        expiry = Expiry(scope.name, scope.elapsed, saved, max(0.0, scope.now() - last[-1][0].last_seen), tails)
        return (digest_of(ascii(tails).encode()), 0), Pin(EXPIRED, expiry)


class Replay:
    """Ends a budget once its tasks have got as far as they had."""

    def __init__(self, scope: Scope, pin_id: PinId, pin: Pin, loop: Loop) -> None:
        self.pin_id, self.pin = pin_id, pin
        self._scope, self._loop = scope, loop
        self._expiry = Expiry(*pin.detail)
        self._unmet: dict[bytes, bool | None] = {key: was_cut for key, _, was_cut in self._expiry.tails}
        """Whether each was cut, or None while it waits for those before it."""
        self._busy: set[object] = set()
        """The tasks that are past their last call, and may still be using its result."""
        self._uncut: list[Tail] = []

    def meets(self, tail: Tail, task: object) -> bool:
        """Note a call, and return whether it was cut."""
        was_cut = self._unmet.get(tail.key)
        if was_cut is False:
            self._uncut.append(tail)
        if was_cut is False and task is not self._loop.live.get(self._scope):
            self._busy.add(task)
        if was_cut is False and next(iter(self._unmet)) != tail.key:
            tail.comes_after = self
            self._unmet[tail.key] = None
        elif was_cut is not None:
            self._pass(tail.key)
        return bool(was_cut)

    def _pass(self, key: bytes) -> None:
        del self._unmet[key]
        if not self._unmet and self._expiry.gap:
            self._loop.call_at(self._loop.now() + self._expiry.gap, self._expire_after_gap)

    def _expire_after_gap(self) -> None:
        """The gap counts from a call's end, and one that replays being cancelled takes time to end."""
        now = self._loop.now()
        ends = [now + _SOON if tail.ended is None else tail.ended for tail in self._uncut]
        if self._scope.ended is None and (due := max(ends, default=-inf) + self._expiry.gap) > now + _SOON / 2:
            self._loop.call_at(due, self._expire_after_gap)
        else:
            self._expire()

    async def wait_for_earlier(self, key: bytes, loop: Loop) -> None:
        """What a task does after its last call may take no longer than it could."""
        async for waited in polls(loop):
            ahead = itertools.takewhile(lambda each: each[0] != key, self._unmet.items())
            if all(was_cut is None for _, was_cut in ahead) or waited > TURN_SHARE * self._expiry.elapsed:
                break
        self._pass(key)

    def _expire(self) -> None:
        if self._scope.ended is None:
            self._scope.expire()

    async def cut(self, task: object, loop: Loop) -> Exception:
        """Wait for the budget's end. Returns its error to a task that it does not cancel."""
        self._busy.discard(task)
        async for waited in polls(loop):
            self._busy = {other for other in self._busy if not tasks.has_ended(other)}
            if self._scope.expired or not (self._unmet or self._busy) or waited > self._expiry.elapsed:
                break
        self._expire()
        await loop.checkpoint()
        return self._scope.error()


def _budgets_around(outer: Scope) -> Iterator[Scope]:
    """The user's budgets between a call and its step, item, node or run."""
    scope = outer
    while (parent := scope.parent) is not None and parent.call is scope.call:
        if not scope.internal:
            yield scope
        scope = parent


def _watch_of(scope: Scope) -> Watch:
    if not isinstance(scope.calls, Watch):
        scope.calls = Watch()
    return scope.calls


def enter(state: State, outer: Scope, tail: Tail, strand: Strand, is_saved: bool, loop: Loop) -> Replay | None:
    """Tell the budgets around a call of it. Returns the replay that cuts it, if there is one."""
    cut_by = None
    for depth, scope in enumerate(_budgets_around(outer)):
        for pin_id in state.expiries.get(tail.key, ()):
            if (pin := state.pinned.get(pin_id)) is not None and _watch_of(scope).replay is None:
                expiry = Expiry(*pin.detail)
                if expiry.name == scope.name and any(each[:2] == (tail.key, depth) for each in expiry.tails):
                    _watch_of(scope).replay = Replay(scope, pin_id, pin, loop)
        if scope.deadline != inf or scope.reschedulable or scope.calls is not None:
            watch = _watch_of(scope)
            watch.tails[strand.number] = tail, depth
            if watch.replay is not None and (watch.replay.meets(tail, strand.task) or not is_saved):
                cut_by = watch.replay
    return cut_by


def never_replay(outer: Scope) -> None:
    for scope in _budgets_around(outer):
        _watch_of(scope).replays = False
