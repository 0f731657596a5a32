"""Finds the saved call that a live one is, among those that are identical to it.

A saved call belongs to the task that made it, which is known by its branch and by the call that came before. Another
task gets it only when that one has gone on without it, or does not come.
"""

from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from agentguard._budgets.context import NOTHING
from agentguard._runs import tasks
from agentguard._runs.known_steps import KnownStep
from agentguard._runs.records import ASIDE, KEYED, Labels, Opener, Place
from agentguard._runs.state import State
from agentguard._runs.trails import ITEM, NAMED, POSITION, Branch, Strand, in_any_order, item_in, nth_id, opening_of
from agentguard._runtime.loop import Loop

GRACE = 0.1
"""Added to twice the time that a task took to get somewhere, before it counts as not coming."""
TURN_SHARE = 0.2
"""Of a budget's time, how long a call waits for its turn. Its task may hold a lock that the others need."""
_LONGEST_GAP = 30.0
_MOST_RIVALS = 64
_LONGEST_CHAIN = 1000
_FIRST_POLL, _LONGEST_POLL = 0.001, 0.2


async def polls(loop: Loop) -> AsyncIterator[float]:
    """The seconds waited so far: after a turn of the loop, and then at growing intervals."""
    started, pause = loop.now(), _FIRST_POLL
    await loop.checkpoint()
    while True:
        yield loop.now() - started
        await loop.sleep(pause)
        pause = min(2 * pause, _LONGEST_POLL)


class Seeker:
    """What matching reads of a live call."""

    same: bytes
    step: KnownStep
    branch: Branch
    strand: Strand
    after: bytes
    hint: bytes
    flags: int
    arguments: dict[str, Any]
    follows_its_key: bool | None = None
    """Whether its key alone says which call it is, whatever item it is for. By default, if it has an effect."""
    rivals: Sequence[bytes] = ()
    """The saved calls that it may be, unless their own tasks come for them."""


class _Twins:
    """The saved calls that are identical to each other."""

    def __init__(self, calls: list[tuple[bytes, Place]]) -> None:
        self.exact: dict[tuple[Labels, bytes, bytes], deque[bytes]] = {}
        self.near: dict[object, OrderedDict[bytes, None]] = {}
        for key, place in sorted(calls, key=lambda call: call[1].number):
            self.exact.setdefault((place.labels, place.after, place.hint), deque()).append(key)
            for nearness in ((place.labels, place.after), place.labels, place.after, None):
                self.near.setdefault(nearness, OrderedDict())[key] = None


class SavedCalls:
    """What earlier sessions and attempts saved in one group, and which of it has been met again."""

    def __init__(self, state: State, group: bytes, places: dict[bytes, Place], moved: set[bytes]) -> None:
        self._state = state
        self._group = group
        self._moved = moved
        self.places = places
        self.taken: dict[bytes, tuple[Strand, int] | bool] = {}
        """False while the call runs. With several tasks, then the one that made it, and how many calls it had made."""
        self.opened: set[bytes] = set()
        self.started: set[object] = set()
        """The tasks that have made a call."""
        self.concurrent: set[Labels] = set()
        self._shares_work = False
        """Whether tasks have been seen to take over each other's calls, as workers on a queue do."""
        self._numbers: dict[bytes, int] = {}
        self.twins: dict[bytes, _Twins] = {}
        self._arguments: dict[bytes, set[bytes]] | None = None
        self._census: tuple[float, set[bytes]] = (-1.0, set())
        if group in state.irregular:
            self._index()

    def _index(self) -> None:
        identical: dict[bytes, list[tuple[bytes, Place]]] = {}
        for key, place in self.places.items():
            if place.same:
                identical.setdefault(place.same, []).append((key, place))
            if place.flags & ASIDE:
                self.concurrent.add(place.labels)
        for same, calls in identical.items():
            first = self.places.get(same)
            self.twins[same] = _Twins(calls if first is None or first.same else [(same, first), *calls])

    @cached_property
    def unkeyed_steps(self) -> set[bytes]:
        return {place.step for place in self.places.values() if not place.flags & KEYED}

    def release(self, keys: Iterable[bytes]) -> None:
        """These calls are to be met again."""
        for key in keys:
            self.taken.pop(key, None)
        self._numbers.clear()
        self._index()

    def new_id(self, same: bytes) -> tuple[bytes, int]:
        number = self._numbers.get(same, 0)
        while (key := nth_id(same, number)) in self.taken or key in self.places:
            number += 1
        if number:
            self._numbers[same] = number
        return key, number

    def unplaced(self, same: bytes) -> bytes | None:
        """The next of the identical calls that format 1 saved, which knew them only by their order."""
        number = self._numbers.get(same, 0)
        while (key := nth_id(same, number)) in self.taken or key in self.places:
            number += 1
        self._numbers[same] = number
        return key if key in self._state.unplaced else None

    def untaken(self, same: bytes) -> Iterable[bytes]:
        twins = self.twins.get(same)
        if twins is None:
            return (same,) if same in self.places and same not in self.taken else ()
        return self._front(twins.near[None])

    def _front(self, calls: OrderedDict[bytes, None] | None) -> list[bytes]:
        if not calls:
            return []
        while met := [key for key in islice(calls, _MOST_RIVALS) if key in self.taken]:
            for key in met:
                del calls[key]
        return list(islice(calls, _MOST_RIVALS))

    def exact(self, call: Seeker) -> bytes | None:
        """The saved call that was made in this very place."""
        same, labels = call.same, call.branch.labels
        if self.twins and (twins := self.twins.get(same)) is not None:
            waiting = twins.exact.get((labels, call.after, call.hint))
            while waiting and waiting[0] in self.taken:
                waiting.popleft()
            return waiting[0] if waiting else None
        place = self.places.get(same)
        if place is None or same in self.taken:
            return None
        return same if place.after == call.after and place.labels == labels and place.hint == call.hint else None

    def nearest(self, call: Seeker) -> bytes | None:
        """An identical saved call from elsewhere that is certainly this one. Those that may be go in ``rivals``."""
        labels, came_after = call.branch.labels, call.after or call.branch.entered_after
        found = self.untaken(call.same)
        if found and (twins := self.twins.get(call.same)) is not None:
            nearer = ((labels, call.after), labels, came_after)
            found = dict.fromkeys(key for each in (*nearer, None) for key in self._front(twins.near.get(each)))
        rivals = []
        for key in found:
            place = self.places[key]
            here = place.labels == labels
            if not here and not self._may_have_moved(call, key, place):
                continue
            if here and not (place.flags | call.flags) & ASIDE:
                return key
            if not here and not place.labels and not place.flags & ASIDE and _is_sequential(call):
                return key
            if here and call.step.is_ours:
                return key  # The guards key their calls with the model's ids.
            if call.step.digest in self._moved and (not here or place.after == call.after):
                return key
            if not here and place.after and place.after == came_after and not place.hint:
                return key
            rivals.append(key)
        call.rivals = rivals
        return None

    def by_position(self, call: Seeker) -> bytes | None:
        """The saved call of this step that is next here, whatever its arguments were."""
        waiting = self._by_step.get((call.step.digest, call.branch.labels))
        for key in self._front(waiting):
            place = self.places[key]
            if not (place.flags | call.flags) & ASIDE or (place.after, place.hint) == (call.after, call.hint):
                return key
        return next((key for key in self._front(waiting) if self.places[key].after == call.after), None)

    @cached_property
    def _by_step(self) -> dict[tuple[bytes, Labels], OrderedDict[bytes, None]]:
        calls: dict[tuple[bytes, Labels], OrderedDict[bytes, None]] = {}
        for key, place in self.places.items():
            calls.setdefault((place.step, place.labels), OrderedDict())[key] = None
        return calls

    def _may_have_moved(self, call: Seeker, key: bytes, place: Place) -> bool:
        """Whether the code has changed its branches since, so that a call saved in another one may be this call."""
        labels = call.branch.labels
        if in_any_order(labels) == in_any_order(place.labels):
            return True
        added = [label for label in labels if label not in place.labels]
        dropped = [label for label in place.labels if label not in labels]
        if any(label[:1] == NAMED for label in added) and any(label[:1] == NAMED for label in dropped):
            return False
        shared = {opening_of(label) for label in added} & {opening_of(label) for label in dropped}
        for opening in {opening_of(label) for label in added} - shared:
            if (entered := self._state.branches.get((self._group, opening))) and entered[0] <= place.session:
                return False
        if not self.opened.isdisjoint({opening_of(label) for label in dropped} - shared):
            return False
        mine, theirs = ([label for label in each if label[:1] != NAMED] for each in (added, dropped))
        if not theirs:
            return bool(added) or self._has_arguments(call)
        if not mine or POSITION in (mine[-1][:1], theirs[-1][:1]):
            return self._has_arguments(call)
        if item_in(mine[-1]) == item_in(theirs[-1]):
            return opening_of(mine[-1]) != opening_of(theirs[-1])
        if call.follows_its_key is not None:
            return call.follows_its_key
        if call.flags & KEYED and (key in self._state.effects or self._state.beneath.get(key)):
            return True
        return _item_has_changed(call, theirs[-1])

    @staticmethod
    def _has_arguments(call: Seeker) -> bool:
        return bool(call.flags & KEYED) or bool(call.arguments)

    def chain_to(self, key: bytes) -> tuple[Place, float]:
        """The first call on the way to ``key`` that is not met yet, and the time between the calls on that way."""
        place, gaps = self.places[key], 0.0
        for _ in range(_LONGEST_CHAIN):
            gaps += place.gap
            if place.after in self.taken or place.after not in self.places:
                break
            place = self.places[place.after]
        return place, min(gaps, _LONGEST_GAP)

    def was_left_behind(self, first: Place) -> bool:
        """Whether the task that reached the call before this one has gone on without it."""
        reached = self.taken.get(first.after)
        if first.hint or not isinstance(reached, tuple):
            return False
        strand, calls = reached
        return strand.calls > calls or tasks.has_ended(strand.task)

    async def settle_rivals(self, call: Seeker, loop: Loop) -> bytes | None:
        """Wait until it is clear whether the call is one of its rivals."""
        progress, since = None, 0.0
        async for waited in polls(loop):
            if (key := self.nearest(call)) is not None or not call.rivals:
                return key
            chains = {key: self.chain_to(key) for key in call.rivals}
            for key, (first, _) in chains.items():
                if first.labels == call.branch.labels and self.was_left_behind(first):
                    self._shares_work = True
                    return key
            firsts = [first for first, _ in chains.values()]
            if firsts != progress or any(self.taken.get(first.after) is False for first in firsts):
                progress, since = firsts, waited
            if waited - since > 2 * max(gaps + self._time_to_enter(first) for first, gaps in chains.values()) + GRACE:
                return next((key for key in chains if not self._is_spoken_for(call, key, chains[key][0], loop)), None)
        raise AssertionError("polls never ends")

    def _is_spoken_for(self, call: Seeker, key: bytes, first: Place, loop: Loop) -> bool:
        """Whether an overdue call is left to a task that is held up, by a lock that this one has, say."""
        place, reached = self.places[key], self.taken.get(first.after)
        if place.labels != call.branch.labels:
            if self._opener_waits_for_lock(place, call, loop):
                return True
            held_up = None
        elif first.hint:
            unstarted = (task for task in tasks.live_tasks(loop) if task not in self.started)
            held_up = next((task for task in unstarted if tasks.hint_of(task) == first.hint), None)
        else:
            held_up = reached[0].task if isinstance(reached, tuple) else None if first.after else call.branch.task
        is_anothers = place.after != call.after or (held_up is not None and bool(first.hint))
        if place.labels == call.branch.labels and is_anothers and not self._shares_work:
            # Its task, or the one that will start it, may be waiting for a lock that this one holds.
            others = tasks.live_tasks(loop) if held_up is None else [held_up]
            if any(tasks.waits_for_lock(task) and tasks.hint_of(task) != call.strand.hint for task in others):
                return True
        if held_up is None:
            if place.labels != call.branch.labels or place.after == call.after:
                self._moved.add(call.step.digest)
            return False
        # Workers on a queue make each call once, but not always the same worker.
        return held_up is not call.strand.task and not tasks.waits_for_work(held_up) and not self._is_unique(call)

    # A saved call's branch may be missing because the code has changed, or only because its task is late.

    def _awaited_opener(self, place: Place) -> Opener | None:
        """Of the outermost branch around a saved call that has not been entered again."""
        missing = next((opening for opening in map(opening_of, place.labels) if opening not in self.opened), None)
        entered = None if missing is None else self._state.branches.get((self._group, missing))
        return entered and entered[1]

    def _time_to_enter(self, place: Place) -> float:
        if (opener := self._awaited_opener(place)) is None:
            return 0.0
        is_unmet = opener.after in self.places and opener.after not in self.taken
        return min(opener.gap + (self.chain_to(opener.after)[1] if is_unmet else 0.0), _LONGEST_GAP)

    def _opener_waits_for_lock(self, place: Place, call: Seeker, loop: Loop) -> bool:
        if (opener := self._awaited_opener(place)) is None or (opener.hint and opener.hint == call.strand.hint):
            return False
        if not opener.hint:
            return tasks.waits_for_lock(call.branch.task)
        return any(tasks.waits_for_lock(task) and tasks.hint_of(task) == opener.hint for task in tasks.live_tasks(loop))

    def _is_unique(self, call: Seeker) -> bool:
        if self._arguments is None:
            self._arguments = {}
            for key, place in self.places.items():
                self._arguments.setdefault(place.step, set()).add(place.same or key)
        others = self._arguments.get(call.step.digest, set())
        return len(others) > 1 and others.isdisjoint(self.twins)

    def live_hints(self, loop: Loop) -> set[bytes]:
        if not 0 <= loop.now() - self._census[0] < GRACE:
            self._census = loop.now(), {tasks.hint_of(task) for task in tasks.live_tasks(loop)}
        return self._census[1]


def _is_sequential(call: Seeker) -> bool:
    branch: Branch | None = call.branch
    while branch is not None and branch.task is call.strand.task and branch.item is NOTHING:
        branch = branch.outer
    return branch is None


def _item_has_changed(call: Seeker, saved_label: bytes) -> bool:
    """Whether a scan's item is a saved one with a field changed, such as the time at which a row was read."""
    branch = call.branch
    while branch.labels[-1][:1] != ITEM and branch.outer is not None:
        branch = branch.outer
    item = branch.item
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else None
    if parts is None:
        names = [*getattr(item, "__dict__", ()), *getattr(type(item), "__slots__", ())]
        parts = [getattr(item, name, None) for name in names]
    parts = [part for part in parts if not isinstance(part, bool | None)]
    values = *call.arguments.values(), *call.arguments.get("*", ())
    if not (call.flags & KEYED or any(value is part for value in values for part in parts)):
        return False
    return branch.items is None or not branch.items.include(item_in(saved_label))
