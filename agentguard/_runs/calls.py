"""One call in a run: replaying it, or letting it start and saving how it ended."""

import functools
import time
from typing import Any

from agentguard._base.errors import CheckpointError, CorruptData, OutcomeUnknown
from agentguard._budgets.context import NOTHING, Consumer
from agentguard._budgets.scope import Scope
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import LARGE, encode, encode_if_small
from agentguard._codec.errors.saved import describe, rebuild
from agentguard._codec.off_loop import decode_off_loop, encode_off_loop
from agentguard._runs import divergence, expiries, records
from agentguard._runs.context import CallGroup
from agentguard._runs.failures import can_be_pinned
from agentguard._runs.journal import WRITE_GRACE, outlast
from agentguard._runs.known_steps import Identity, KnownStep
from agentguard._runs.order import Order
from agentguard._runs.partials import Partials
from agentguard._runs.placing import PlacedCall
from agentguard._runs.records import (
    ASIDE,
    DETOUR,
    FINAL,
    OTHER_THREAD,
    OVERLAPPED,
    PROVISIONAL,
    SUBSTITUTE,
    Pin,
    Record,
)
from agentguard._runs.trails import Failure, Trail, current_trail, digest_of, next_number
from agentguard._runtime.loop import Loop
from agentguard._runtime.stand_ins import task_here

UNREPEATABLE = b""
"""In place of a call's changes to its arguments, when they could not be saved."""
_TURN_EVERY = 1000
"""Replayed calls never wait, so a task lets the event loop turn after this many."""
_MOST_PATIENCE = 600.0
"""How long a call that was cancelled waits to be cancelled again, before it runs."""
_MOST_AHEAD = 60.0
"""A replay is taken to reach a cancelled call at most this much sooner than the first session did."""


def idempotency_key(nonce: bytes, call: bytes) -> str:
    return digest_of(nonce + call).hex()


class JournaledCall(PlacedCall):
    """Make one, ``find`` it, and then ``replay`` it, or run it and ``save`` or ``fail``."""

    outer: Scope
    saved: bytes | None = None
    """The result that it replays."""
    consumer: Consumer | None = None
    pin: Pin | None = None
    """The failure that it replays."""
    was_substitute = False
    """Whether what it replays is still provisional."""
    announced = False
    items: list[Any] | None = None
    """What it has yielded, if it is a stream."""
    _acts_at_first_item: int | None = None
    _tail: expiries.Tail | None = None
    _cut_by: expiries.Replay | None = None
    _partials: Partials | None = None
    _items_saved = 0
    _begun = -1
    _number = 0
    _has_ended = False

    def idempotency_key(self) -> str:
        self.announce()  # So that a resumed run gives this key to this call, and not to an identical one.
        return idempotency_key(self.journal.state.nonce, self.key)

    def inner_group(self, *, for_fallback: bool = False) -> CallGroup:
        start = Trail(self.branch, self.strand, b"", b"", self.loop.now(), self.trail.failures)
        return CallGroup(self.journal, self, digest_of(self.key + b"fallback") if for_fallback else self.key, start)

    # Values

    def decode(self, value: bytes) -> Any:
        return load(value, self.identity, self.journal.run_id)

    def _encode(self, what: str, value: object) -> bytes:
        try:
            return encode(value, self.identity.types)
        except CheckpointError as error:
            raise CheckpointError(f"the {what} of step {self.name!r} cannot be saved: {error}") from error

    def yielded(self, item: object) -> None:
        """Keep a copy of a stream's item, safe from what its consumer does to it."""
        assert self.consumer is not None
        if self.items is None:
            self.items, self._acts_at_first_item = self.consumer.handed_over, self.journal.failures.acts
        self.items.append(self.decode(self._encode("item", item)))
        self.journal.failures.open_streams.setdefault(self.strand.task, set()).add(self._save_items)

    def _save_items(self) -> None:
        assert self.items is not None
        self.announce()
        before, self._items_saved = self._items_saved, len(self.items)
        self.journal.note((records.ITEMS, self.key, before, self._encode("item", self.items[before:])))

    async def hand_over_saved_items(self) -> None:
        """Those that were acted on while the stream ran, so that its consumer does the same again."""
        if self.consumer is not None and (saved := self.journal.state.items.pop(self.key, None)) is not None:
            items = [item for chunk in saved[1] for item in self.decode(chunk)]
            self.items, self._items_saved = self.consumer.handed_over, len(items)
            self._acts_at_first_item = -1
            await self.consumer.take(items)

    # Replaying

    def begin(self, outer: Scope) -> bytes | None:
        """Return its saved result, if it has one that replays."""
        state, key = self.journal.state, self.key
        self.outer = outer
        if self.graph_ids is not None:
            self.graph_ids.append(key)
        if outer.parent is not None and outer.parent.call is outer.call:
            self._tail = expiries.Tail(key, self.began)
            self._cut_by = expiries.enter(state, outer, self._tail, self.strand, self.is_saved, self.loop)
        if not self.is_saved:
            return None
        if state.pinned:
            self.pin = state.pinned.get((key, self.tries))
        saved = state.results.get(key)
        if self.pin is not None and self.pin.kind == records.FELL_BACK and saved is not None:
            self.pin = None
            self.was_substitute = saved[0] != FINAL
            return saved[1]
        if saved is None or saved[0] != FINAL or self.pin is not None or self._cut_by is not None:
            return None
        if state.changes and state.changes.get(key) == UNREPEATABLE:
            if self.identity.idempotent:
                return None
            if self.step.digest in state.matched_by_position:
                del state.changes[key]
        return saved[1]

    @property
    def changes(self) -> bytes | None:
        """What the saved call did to its arguments."""
        if self.pin is not None:
            return self.pin.changes
        return None if self.saved is None else self.journal.state.changes.get(self.key)

    def replay_at_once(self, value: bytes) -> Any:
        """Return the saved result, or ``NOTHING`` if there is something to wait for first."""
        if len(value) > LARGE or self.strand.calls % _TURN_EVERY == 0 or (self._tail and self._tail.comes_after):
            return NOTHING
        if self.group.saved.concurrent and (order := self._order()) is not None and not order.goes_at_once(self.key):
            return NOTHING
        return self._replayed(self.decode(value))

    def _order(self) -> Order | None:
        is_local = self.thread == self.branch.thread and not self.loop.blocking
        return self.group.orders.get(self.branch.labels) if is_local else None

    async def replay(self, value: bytes) -> Any:
        try:
            types = self.identity.types
            result = await decode_off_loop(value, types) if len(value) > LARGE else decode(value, types)
        except CheckpointError as error:
            raise _unloadable(error, self.identity, self.journal.run_id) from error
        if self.strand.calls % _TURN_EVERY == 0:
            await self.loop.checkpoint()
        if (order := self._order()) is not None and not order.goes_at_once(self.key):
            await order.wait_for_turn(self.key, self.loop)
        if self._tail is not None and self._tail.comes_after is not None:
            await self._tail.comes_after.wait_for_earlier(self.key, self.loop)
        return self._replayed(result)

    def _replayed(self, result: object) -> Any:
        self._follow_failures()
        self._end(None)
        return result

    def _follow_failures(self) -> None:
        """An effect that is met again follows the failures before it, as it did when it was made."""
        state, chain = self.journal.state, self.trail.failures
        if self.key in state.effects or self.key in state.beneath:
            if chain is not None and not (chain[0].pinned or chain[0].followed) and self.key in state.waived:
                self.journal.failures.acted_on()
            self.group.follow_failures(self.trail, self.strand.task)

    @property
    def replays_failure(self) -> bool:
        return self.pin is not None or self._cut_by is not None

    async def replay_failure(self) -> Exception | None:
        """Return its saved error, or wait to be cancelled as it was. None if that did not happen, and it is to run."""
        pin = self.pin
        self._follow_failures()
        if self._cut_by is not None:
            return await self._cut_by.cut(self.strand.task, self.loop)
        assert pin is not None
        if pin.kind == records.CANCELLED:
            await self.loop.sleep(pin.detail)
            if (order := self._order()) is not None:
                await order.wait_for_failures(self.loop)
            if pin.items is not None:
                raise CheckpointError(
                    f"stream {self.name!r} is read further than run {self.journal.run_id!r} had read it when it acted "
                    "on its items. To read it anew, enter the run with retry=True"
                )
            self.pin = None
            self.journal.record((records.UNPIN, ((self.key, self.tries),), None))
            return None
        if pin.items is None and (order := self._order()) is not None:
            await order.wait_for_earlier(self.key, self.loop, self.outer.remaining)
        error = rebuild(pin.detail, self.identity.types)
        self.journal.tell_of_replay(f"a failure of step {self.name!r}", error)
        return error

    # Before it runs

    def start(self, stage: str) -> Any:
        """It is to run. Returns its last partial result."""
        journal, branch = self.journal, self.branch
        self.stage, self.started = stage, time.time()
        journal.running[self], self._number = None, next_number()
        self._begun = branch.begun = branch.begun + 1
        if branch.running:
            self.flags |= OVERLAPPED
        branch.running += 1
        if self.group.effects is not None and not self.identity.idempotent:
            self.group.effects.append(self)
        if not self.is_saved:
            return None
        journal.failures.superseded((self.key, self.tries))
        self._follow_failures()
        partial = journal.state.partials.get(self.key)
        return None if partial is None else self.decode(partial)

    @property
    def unsettled(self) -> bool:
        return self.key in self.journal.state.unsettled

    def outcome_unknown(self) -> OutcomeUnknown:
        run_id, call_id, name = self.journal.run_id, self.key.hex(), self.name
        return OutcomeUnknown(
            f"step {name!r} in run {run_id!r} started and did not return, so its effect may or may not have happened. "
            f"Find out, then settle call {call_id} with agentguard.runs.settle() or `agentguard runs settle`. "
            "If repeating the step is harmless, mark it idempotent=True",
            run_id=run_id,
            call_id=call_id,
            step=name,
        )

    @property
    def may_diverge(self) -> bool:
        return bool(self.group.saved.places or self.group.owner or self.journal.state.unplaced)

    async def refuse_if_diverged(self) -> None:
        if (conflict := divergence.find_conflict(self, self.loop)) is not None:
            await divergence.wait_or_refuse(self, conflict, self.loop)

    async def intend(self) -> None:
        """Make it durable that an effect is about to start."""
        journal = self.journal
        if self.unsettled:
            raise self.outcome_unknown()
        journal.log.check_effects()
        await self.loop.stop_if_cancelled()  # Or it would pin the very failure that cancelled it.
        journal.failures.acted_on()
        self.group.follow_failures(self.trail, self.strand.task)
        ancestors = list(divergence.ancestors_of(self))[::-1]
        for ancestor in ancestors:
            ancestor.announce()
        self.announced = True
        effect = self.step.digest, divergence.bound_ancestors(self), tuple(ancestor.key for ancestor in ancestors)
        record = *self._head(records.INTENT), *effect, self.place()
        if self._may_be_met_again():
            self._remember(record)
        else:
            journal.state.note_effect(self.key)
        try:
            await journal.commit(record, effect=True)
        except BaseException:
            self.not_performed()
            raise

    def not_performed(self) -> None:
        self.journal.record((records.CLEARED, self.key))

    def clear_inner_effects(self) -> None:
        state = self.journal.state
        for call in list(state.beneath.get(self.key, ())):
            if call in state.unsettled and state.effects[call].ancestors[-1] == self.key:
                self.journal.record((records.CLEARED, call))

    def announce(self) -> None:
        if not self.announced and self in self.journal.running:
            self.announced = True
            self._note((*self._head(records.RUNNING), self.place()))

    # An effect's fallback, which runs at most once

    def saved_substitute(self) -> Any:
        saved = self.journal.state.results.get(self.key)
        return NOTHING if saved is None else self.decode(saved[1])

    async def claim_fallback(self) -> bool:
        if self.key in self.journal.state.fell_back:
            return False
        self.journal.state.fell_back.add(self.key)
        await self.journal.commit((records.FALLBACK, self.key), effect=True)
        return True

    # While it runs

    def offer(self, partial: object) -> None:
        if self._partials is None:
            encoded = functools.partial(self._encode, "partial result")
            self._partials = Partials(self.journal, self.key, self.started, encoded)
        self._partials.offer(partial)

    def overdue_records(self, before: float) -> list[Record]:
        overdue = [] if self._partials is None else self._partials.overdue_records()
        if not self.announced and self.identity.idempotent and self.started < before:
            self.announced = True
            overdue.append((*self._head(records.RUNNING), self.place()))
        return overdue

    def retry(self, error: Exception, inner: CallGroup) -> None:
        """Its attempt, whose calls were ``inner``, has failed, and another is about to start."""
        self.journal.failures.retried(error, self.key, inner.root)
        if self.journal.on_retry is not None:
            self.journal.on_retry(error, self.key)

    def falls_back(self, error: Exception) -> None:
        """An effect in the fallback acts on the error, after which the step must not get another try."""
        if not self.unsettled and (failure := self._failure(records.FELL_BACK, error, None)) is not None:
            self.announce()
            trail = self.trail
            self.trail = Trail(
                trail.branch, trail.strand, trail.after, trail.anchor, trail.at, (failure, trail.failures)
            )

    # When it ends

    async def save(
        self, result: object, attempts: int, substitute: bool, degraded: bool, changes: bytes | None, wait: bool = True
    ) -> None:
        """Without ``wait``, the result is only sure to be durable before whatever is saved after it."""
        journal, is_effect = self.journal, not self.identity.idempotent
        # An effect cannot be made again for a better result.
        improvable = (degraded or self.group.doubted) and not is_effect
        standing = SUBSTITUTE if substitute else PROVISIONAL if improvable else FINAL
        try:
            value = encode_if_small(result, self.identity.types)
            if value is None:
                value = await encode_off_loop(result, self.identity.types, shielded=is_effect)
        except CheckpointError as error:
            raise CheckpointError(f"the result of step {self.name!r} cannot be saved: {error}") from error
        self._stop(keep_partial=standing != FINAL)
        seconds = time.time() - self.started
        record = *self._head(records.RESULT), seconds, attempts, standing, value, self.place(), changes
        before = gone_on = None
        if wait and self.flags & (ASIDE | OTHER_THREAD) == ASIDE:
            before, gone_on = self.branch.last_saved, self.loop.flag()
            self.branch.last_saved = gone_on
        try:
            if wait:
                await outlast(self.loop, journal.send(record, self.loop, is_effect))
            else:
                journal.note(record)
            if journal.log.error is not None:
                journal.log.raise_if_broken()
            if before is not None and not before.is_set():
                # trio wakes the tasks of one commit in any order, and a replay goes by the journal's.
                await self.loop.wait(before, WRITE_GRACE, shielded=True)
        finally:
            if gone_on is not None:
                gone_on.set()
            # Also if cancelled meanwhile: the record is on its way, and a retry must not take the call for lost.
            self._saved(record, standing)
        if standing != FINAL:
            journal.failures.superseded((self.key, self.tries))
            journal.failures.provisional[self.key] = None
            if self._acts_at_first_item not in (None, journal.failures.acts):
                journal.failures.acted_on()  # A stream's items are acted on before it is saved.
        self._end(None)

    def _saved(self, record: Record, standing: int) -> None:
        state = self.journal.state
        if self._may_be_met_again():
            self._remember(record)
        elif standing != SUBSTITUTE and (state.unsettled or state.partials):
            state.unsettled.discard(self.key)
            state.partials.pop(self.key, None)
        if standing == FINAL and self.inner is not None and record[11] != UNREPEATABLE:
            for group, call in self.inner:
                self.journal.failures.drop_inside(group)
                state.forget(group, call)

    def _may_be_met_again(self) -> bool:
        """Only such calls are kept in memory: those inside a step that may be retried, or a graph's task."""
        return self.group.owner is not None or self.graph_ids is not None

    def _remember(self, record: Record) -> None:
        self.journal.state.apply(record)
        if (owner := self.group.owner) is not None:
            if owner.inner is None:
                owner.inner = []
            owner.inner.append((self.group.key, self.key))

    def _note(self, record: Record) -> None:
        if self._may_be_met_again():
            self._remember(record)
        self.journal.note(record)

    def fail(
        self, error: BaseException, attempts: int, outcome: str, error_type: str | None, changes: bytes | None
    ) -> None:
        self.group.loose = True
        if self._has_ended or not self.key:
            return
        ran = self in self.journal.running
        if ran:
            self._stop(keep_partial=True)
            seconds = time.time() - self.started
            self._note((*self._head(records.FAILURE), seconds, attempts, outcome, error_type, self.place()))
        failure, was_cut = None, self.outer.expired_scope() is not None
        if self._tail is not None:
            self._tail.was_cut = was_cut
        is_cut = was_cut and outcome == "cancelled"  # The budget's own expiry is the failure then.
        if self.pin is not None or (ran and (self.items or not is_cut)):
            was_left = self.consumer is not None and not isinstance(error, Exception)
            if isinstance(error, self.loop.cancelled) or was_left or is_cut:
                failure = self._failure(records.CANCELLED, error, changes)
            elif isinstance(error, Exception):
                failure = self._failure(records.RAISED, error, changes)
        elif self.is_saved and not ran and self._cut_by is None:
            self.group.saved.taken.pop(self.key, None)  # Its result reached nobody, so it has not been met.
            return
        if self.pin.not_performed if self.pin else (self._did_nothing() and self._cut_by is None):
            self.group.given_back.setdefault(self.same, []).append((self, self.tries + 1))
        self._end(failure)

    def _did_nothing(self) -> bool:
        return not self.identity.idempotent and not self.unsettled

    def _failure(self, kind: int, error: BaseException, changes: bytes | None) -> Failure | None:
        pin = self.pin
        is_replayed = pin is not None and (pin.kind == kind or kind == records.CANCELLED)
        if pin is None or not is_replayed:
            if not can_be_pinned(error):
                return None
            now = self.loop.now()
            patience = 2 * (now - self.began) + min(self.began - self.branch.began, _MOST_AHEAD) + 1
            detail: object = min(patience, _MOST_PATIENCE)
            if kind != records.CANCELLED:
                detail = describe(error, self.identity.types)
            items = None if self.items is None else self._encode("item", self.items)
            pin = Pin(kind, detail, self._did_nothing(), changes, items)
        failure = Failure((self.key, self.tries), pin, self.group.key, self.strand.task)
        failure.pinned = is_replayed
        self.journal.failures.add(failure, self.branch, error, self._number or failure.number)
        return failure

    def _stop(self, *, keep_partial: bool) -> None:
        branch = self.branch
        self.journal.running.pop(self, None)
        if self.items is not None:
            streams = self.journal.failures.open_streams
            if others := streams.pop(self.strand.task, set()) - {self._save_items}:
                streams[self.strand.task] = others
        branch.running -= 1
        if branch.begun != self._begun:
            self.flags |= OVERLAPPED
        if keep_partial and self._partials is not None:
            self._partials.flush()

    def _end(self, failure: Failure | None) -> None:
        trail, saved, key, now = self.trail, self.group.saved, self.key, self.loop.now()
        self._has_ended = True
        anchor = key
        if saved.concurrent:
            saved.taken[key] = self.strand, self.strand.calls
            place = saved.places.get(key)
            if place is None or place.flags & DETOUR:
                anchor = trail.anchor
        else:
            saved.taken[key] = True
            if not self.is_saved:
                anchor = trail.anchor
        if self._tail is not None:
            self._tail.ended = now
        chain = trail.failures if failure is None else (failure, trail.failures)
        current_trail.set(Trail(self.branch, self.strand, key, anchor, now, chain))


def replay_in_line(
    group: CallGroup, trail: Trail, step: KnownStep, arguments: bytes, outer: Scope, loop: Loop
) -> bytes | None:
    """The saved result of a call that one task makes just where it made it before, which is what most of a resume is.

    This is ``find``, ``begin`` and ``replay_at_once`` with every special case left out. None if one of them applies.
    """
    saved, state = group.saved, group.journal.state
    branch, strand = trail.branch, trail.strand
    if saved.concurrent or state.pinned or trail.failures or group.given_back or branch.others_failures:
        return None
    key = digest_of(group.key + step.digest + arguments)
    place = saved.places.get(key)
    if place is None or place.after != trail.after or place.labels != branch.labels or key in saved.taken:
        return None
    result = state.results.get(key)
    if result is None or result[0] != FINAL or len(result[1]) > LARGE or key in state.changes:
        return None
    if key in saved.twins or place.same or strand.calls % _TURN_EVERY == _TURN_EVERY - 1:
        return None
    if not (loop.current_task() or task_here(loop)) is strand.task is branch.task:
        return None
    now = loop.now()
    if outer.parent is not None and outer.parent.call is outer.call:
        tail = expiries.Tail(key, now)
        tail.ended = now
        expiries.enter(state, outer, tail, strand, True, loop)
    saved.taken[key] = True
    strand.calls += 1
    current_trail.set(Trail(branch, strand, key, key, now, None))
    return result[1]


def load(value: bytes, identity: Identity, run_id: str) -> Any:
    try:
        return decode(value, identity.types)
    except CheckpointError as error:
        raise _unloadable(error, identity, run_id) from error


def _unloadable(error: CheckpointError, identity: Identity, run_id: str) -> CheckpointError:
    kind = CorruptData if isinstance(error, CorruptData) else CheckpointError
    return kind(f"what was saved for step {identity.name!r} in run {run_id!r} cannot be loaded: {error}")
