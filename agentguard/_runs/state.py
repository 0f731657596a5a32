"""What a journal says about a run, folded from its records."""

from collections.abc import Iterable
from typing import NamedTuple

from agentguard._runs import records as kinds
from agentguard._runs.records import (
    ASIDE,
    FINAL,
    PROVISIONAL,
    SUBSTITUTE,
    Expiry,
    Opener,
    Pin,
    PinId,
    Place,
    Record,
    SavedStep,
)
from agentguard._runs.spending import Spending

_new = tuple.__new__


class Effect(NamedTuple):
    """A call of a step that is not idempotent."""

    function: bytes
    scope: int | bytes | None
    """How many of its nearest ancestors it binds: another call in the place of one of those has diverged.

    In format 1, a digest of the keyed calls and scan items around it, or None if it has a ``key`` itself.
    """
    ancestors: tuple[bytes, ...]

    @property
    def bound(self) -> tuple[bytes, ...]:
        return self.ancestors[len(self.ancestors) - self.scope :] if isinstance(self.scope, int) else ()


class State:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.version: str | int | None = None
        self.nonce = b""
        self.sessions = 0
        self.trace: dict[str, str] = {}
        self.finished = False
        self.control: list[Record] = []
        self.spending = Spending()
        self.kept: dict[str, bytes] = {}
        self.labels: dict[bytes, set[str]] = {}
        """The labels that earlier sessions gave to like calls, less those that this one has met again."""

        self.results: dict[bytes, tuple[int, bytes]] = {}
        self.changes: dict[bytes, bytes] = {}
        self.partials: dict[bytes, bytes] = {}
        self.items: dict[bytes, tuple[int, list[bytes]]] = {}
        """For each stream that did not end: how many effects came before its items, and those that were acted on."""
        self.interrupted: dict[bytes, Record] = {}
        """Calls that were running when the latest session died."""

        self.steps: dict[bytes, SavedStep] = {}
        self.groups: dict[bytes, dict[bytes, Place]] = {}
        """The calls of each group, in the order in which they ended."""
        self.irregular: set[bytes] = set()
        """The groups that have identical calls, or calls from several tasks."""
        self.branches: dict[tuple[bytes, bytes], tuple[int, Opener]] = {}
        """The session in which each branch and scan was first entered, and by whom."""
        self.unplaced: dict[bytes, str] = {}
        """The calls that only format 1 has recorded, with their steps' names."""
        self.matched_by_position: set[bytes] = set()

        self.effects: dict[bytes, Effect] = {}
        self.effect_order: list[bytes] = []
        self.beneath: dict[bytes, dict[bytes, None]] = {}
        """For each call, the effects inside it."""
        self.binding: dict[bytes, set[bytes]] = {}
        """For each call, the effects inside it that bind it."""
        self.waived: set[bytes] = set()
        """Effects that followed a failure which has been tried again, so that others may be made in their place."""
        self.unsettled: set[bytes] = set()
        self.fell_back: set[bytes] = set()

        self.pinned: dict[PinId, Pin] = {}
        self.expiries: dict[bytes, list[PinId]] = {}
        """For each call, the pinned expiries of budgets in which it was a task's last."""
        self.engine_attempt = 0
        self._has_effects = False
        self._pinned_at: dict[PinId, int] = {}
        self._timed_out_at: dict[PinId, int] = {}
        self._pinned_results: list[bytes] = []
        self._first_setback: int | None = None
        """How many effects came before the first failure or incomplete result that was acted on."""
        self._escaped: tuple[PinId, ...] = ()
        self._since_effect: list[bytes] | None = []
        for record in records:
            self.apply(record)

    @property
    def made_effects(self) -> bool:
        return bool(self._has_effects or self.effects or self.fell_back)

    @property
    def calls(self) -> set[bytes]:
        return {call for group in self.groups.values() for call in group} | self.unplaced.keys()

    def was_acted_on(self, unsettled: bytes) -> bool:
        """Whether the run has gone on with an unsettled call's fallback value, which must then keep replaying."""
        return unsettled in self.results and self.results[unsettled][0] == FINAL

    def follows_setback(self, call: bytes) -> bool:
        """Whether a retry would let another effect be made in the place of this call."""
        later = () if self._first_setback is None else self.effect_order[self._first_setback :]
        return any(effect == call or effect in self.beneath.get(call, ()) for effect in later)

    def note_effect(self, call: bytes) -> None:
        """An effect has started that this session will not meet again, so no more of it need be kept."""
        self.unsettled.add(call)
        self._has_effects = True

    def stop_reading(self) -> None:
        """The records that follow are this session's, among which there is no retry."""
        self._since_effect = None

    def forget(self, group: bytes, call: bytes) -> None:
        """Free the memory of a call that this session will not meet again."""
        self.groups.pop(group, None)
        self.irregular.discard(group)
        self.results.pop(call, None)
        self.changes.pop(call, None)

    def apply(self, record: Record) -> None:
        kind, call = record[0], record[1]
        if kind == kinds.RESULT:
            self.results[call] = record[8:10]
            if self._since_effect is not None:
                self._since_effect.append(call)
            self._locate(record, 10)
            if self.interrupted:
                self.interrupted.pop(call, None)
            if self.unsettled and record[8] != SUBSTITUTE:
                self.unsettled.discard(call)
            if self.items:
                self.items.pop(call, None)
            if self.partials and record[8] == FINAL:
                self.partials.pop(call, None)
            if len(record) > 11 and record[11] is not None:
                self.changes[call] = record[11]
            elif self.changes:
                self.changes.pop(call, None)
        elif kind in (kinds.RUNNING, kinds.INTENT):
            self.interrupted[call] = record
            self._locate(record, kinds.PLACE_AT[kind])
            if kind == kinds.INTENT:
                self._add_effect(call, Effect(*record[6:9]))
        elif kind == kinds.FAILURE:
            self.interrupted.pop(call, None)
            self._locate(record, 10)
            if len(record) == 10:
                self._note_setback()  # Format 1 does not say whether it was acted on.
        elif kind == kinds.MOVED:
            self._locate(record, 3)
        elif kind in (kinds.FALLBACK, kinds.CLEARED, kinds.RERUN, kinds.SETTLED):
            self._apply_to_effect(kind, call, record)
        elif kind in (kinds.PINNED, kinds.PIN, kinds.UNPIN, kinds.INCOMPLETE, kinds.ESCAPED, kinds.RETRY):
            self._apply_to_pins(kind, record)
        else:
            self._apply_other(kind, record)

    def _locate(self, record: Record, at: int) -> None:
        call = record[1]
        if len(record) <= at:
            self.unplaced[call] = record[3]
            return
        place = _new(Place, record[at])
        key = place.group or record[2]
        group = self.groups.get(key)
        if group is None:
            group = self.groups[key] = {}
        elif call in group and record[0] != kinds.MOVED:
            del group[call]
        group[call] = place
        if place.same or place.flags & ASIDE:
            self.irregular.add(key)
        if self.unplaced:
            self.unplaced.pop(call, None)

    def _add_effect(self, call: bytes, effect: Effect) -> None:
        self.unsettled.add(call)
        self.effects[call] = effect
        self.effect_order.append(call)
        self.waived.discard(call)
        self._since_effect = self._since_effect and []
        for ancestor in effect.ancestors:
            self.beneath.setdefault(ancestor, {})[call] = None
        for ancestor in effect.bound:
            self.binding.setdefault(ancestor, set()).add(call)

    def _unbind(self, call: bytes, effect: Effect) -> None:
        for ancestor in effect.bound:
            self.binding.get(ancestor, set()).discard(call)

    def _apply_to_effect(self, kind: int, call: bytes, record: Record) -> None:
        if kind == kinds.FALLBACK:
            self.fell_back.add(call)
            return
        self.unsettled.discard(call)
        if kind != kinds.CLEARED:
            self._unpin_settled(call)
        if kind == kinds.SETTLED:
            if not self.was_acted_on(call):
                self.results[call] = FINAL, record[2]
            return
        if (effect := self.effects.pop(call, None)) is not None:
            self._unbind(call, effect)
            for ancestor in effect.ancestors:
                self.beneath.get(ancestor, {}).pop(call, None)
        if kind == kinds.RERUN:
            self.results.pop(call, None)
            self.fell_back.discard(call)

    def _unpin_settled(self, call: bytes) -> None:
        """What a person has found out wins over the error of that call, and of the calls and budgets around it."""
        effect = self.effects.get(call)
        involved = {call, *(effect.ancestors if effect else ())}
        for pin_id, pin in list(self.pinned.items()):
            cut = [key for key, _, was_cut in Expiry(*pin.detail).tails if was_cut] if pin.kind == kinds.EXPIRED else []
            if not pin.not_performed and not involved.isdisjoint((pin_id[0], *cut)):
                del self.pinned[pin_id]
        if effect is not None and self.effect_order[-1:] != [call]:
            self._note_setback(self.effect_order.index(call) + 1 if call in self.effect_order else 0)

    def _note_setback(self, effects_before: int | None = None) -> None:
        at = len(self.effect_order) if effects_before is None else effects_before
        self._first_setback = at if self._first_setback is None else min(at, self._first_setback)

    def _apply_to_pins(self, kind: int, record: Record) -> None:
        if kind == kinds.PINNED:
            self._since_effect = self._since_effect and []
            for call in record[1]:
                if (result := self.results.get(call)) is not None:
                    self.results[call] = FINAL, result[1]
                    if result[0] == PROVISIONAL:
                        self._pinned_results.append(call)
                        self._note_setback()
        elif kind == kinds.PIN:
            pin_id, pin = record[1:3], Pin(*record[3:])
            self.pinned[pin_id] = pin
            self._pinned_at[pin_id] = len(self.effect_order)
            self._note_setback()
            if pin.kind == kinds.EXPIRED:
                for call, _, _ in Expiry(*pin.detail).tails:
                    if pin_id not in self.expiries.setdefault(call, []):
                        self.expiries[call].append(pin_id)
        elif kind == kinds.UNPIN:
            self._unpin(record[1], record[2])
        elif kind == kinds.INCOMPLETE:
            self._note_setback()
            if len(record) > 2:
                self._timed_out_at[record[2], 0] = len(self.effect_order)
        elif kind == kinds.ESCAPED:
            self._escaped = record[1]
        elif len(record) == 2:
            self._retry_everything()
        else:
            self._retry_for_engine(*record[2:])

    def _unpin(self, pins: tuple[PinId, ...], within: bytes | None) -> None:
        starts = [self._pinned_at.pop(pin_id) for pin_id in pins if self.pinned.pop(pin_id, None) is not None]
        starts += [self._timed_out_at.pop(pin_id) for pin_id in pins if pin_id in self._timed_out_at]
        if starts and within is not None:
            self._waive(min(starts), within)

    def _waive(self, start: int, within: bytes = b"") -> None:
        for call in self.effect_order[start:]:
            effect = self.effects.get(call)
            if effect is not None and (not within or within in effect.ancestors):
                self.waived.add(call)
                self._unbind(call, effect)

    def _retry_everything(self) -> None:
        self.pinned.clear()
        while self.items:
            self._note_setback(self.items.popitem()[1][0])
        for call in self._pinned_results:
            if call in self.results:
                self.results[call] = PROVISIONAL, self.results[call][1]
        if self._first_setback is not None:
            self._waive(self._first_setback)
        self._pinned_results, self._first_setback = [], None

    def _retry_for_engine(self, attempt: int, refresh: bool, has_new_arguments: bool) -> None:
        self.engine_attempt = attempt
        self._unpin(self._escaped, b"")
        if has_new_arguments:
            self._waive(0)
        if refresh:
            for call in self._since_effect or ():
                if call not in self.effects:
                    self.results.pop(call, None)

    def _apply_other(self, kind: int, record: Record) -> None:
        if kind == kinds.STEP:
            self.steps[record[1]] = SavedStep(*record[1:])
        elif kind == kinds.BRANCH:
            self.branches.setdefault(record[1:3], (self.sessions, Opener(*record[3:])))
        elif kind == kinds.PARTIAL:
            self.partials[record[1]] = record[2]
        elif kind == kinds.LABEL:
            self.labels.setdefault(record[1], set()).add(record[2])
        elif kind == kinds.CONTROL:
            self.control.append(record)
        elif kind in (kinds.SPEND, kinds.CAP):
            self.spending.apply(record)
        elif kind == kinds.ITEMS:
            if not record[2]:
                self.items.pop(record[1], None)
            self.items.setdefault(record[1], (len(self.effect_order), []))[1].append(record[3])
        elif kind == kinds.KEPT:
            self.kept[record[1]] = record[2]
        elif kind == kinds.MATCH:
            call = record[1]
            self.matched_by_position.update(group[call].step for group in self.groups.values() if call in group)
            if call in self.effects:
                self.matched_by_position.add(self.effects[call].function)
        elif kind == kinds.OPEN:
            self.version, self.nonce = record[2:]
        elif kind == kinds.SESSION:
            self.sessions += 1
            self.trace = self.trace or record[2]
            self.finished = False
            self.interrupted = {}
        elif kind == kinds.CLOSE:
            self.finished = record[3]
