"""Refuses a new effect where an earlier session made another one, which this session has not met.

The new effect is then the old one under a new identity (a timestamp in its arguments, say), or the program has taken
another path. Either way the run would end up with both.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from agentguard._base.errors import CheckpointError
from agentguard._base.logs import log
from agentguard._budgets.context import NOTHING
from agentguard._codec.fingerprints import fingerprint
from agentguard._runs import tasks
from agentguard._runs.context import Caller, CallGroup
from agentguard._runs.matching import GRACE, polls
from agentguard._runs.records import ASIDE, KEYED, OTHER_THREAD, Labels, Place
from agentguard._runs.state import State
from agentguard._runs.trails import ITEM, NAMED, POSITION, digest_of, item_in
from agentguard._runtime.loop import Loop

_MOST_LOOKED_AT = 32
PATIENCE = 30.0
"""Added to twice the time that the earlier session took to reach the old effect, while other tasks may yet meet it."""


class Conflict(NamedTuple):
    new: Caller
    old: bytes
    place: Place | None
    is_certain: bool
    is_gone: bool = False


class _Expectations:
    """The saved calls of one group that are effects or hold effects, and the calls that led to them."""

    def __init__(self, group: CallGroup) -> None:
        state, places = group.journal.state, group.saved.places
        self._taken = group.saved.taken
        self._unmet: dict[Labels, OrderedDict[bytes, None]] = {}
        self._leading: dict[tuple[Labels, bytes], dict[bytes, OrderedDict[bytes, bytes]]] = {}
        self.with_effects = [key for key in places if key in state.effects or state.beneath.get(key)]
        seen = set()
        for effect in self.with_effects:
            if not places[effect].flags & KEYED and _binds(state, effect):
                self._unmet.setdefault(places[effect].labels, OrderedDict())[effect] = None
                key = effect
                while key in places and key not in seen:
                    seen.add(key)
                    place = places[key]
                    by_hint = self._leading.setdefault((place.labels, place.after), {})
                    by_hint.setdefault(place.hint, OrderedDict())[key] = effect
                    key = place.after

    def first_unmet(self, labels: Labels) -> bytes | None:
        unmet = self._unmet.get(labels)
        while unmet:
            if (key := next(iter(unmet))) not in self._taken:
                return key
            del unmet[key]
        return None

    def next_unmet(self, labels: Labels) -> list[bytes]:
        return [key for key in islice(self._unmet.get(labels, ()), _MOST_LOOKED_AT) if key not in self._taken]

    def bypassed(self, call: Caller, *, own_only: bool) -> Iterator[tuple[bytes, bytes]]:
        """The unmet effects that followed the last call which this task has met, each with the hint of its task."""
        by_hint = self._leading.get((call.branch.labels, call.trail.anchor), {})
        for hint in ({b"", call.strand.hint} & by_hint.keys()) if own_only else list(by_hint):
            followers = by_hint[hint]
            while followers:
                key, effect = next(iter(followers.items()))
                if key not in self._taken and effect not in self._taken:
                    yield effect, hint
                    break
                del followers[key]
            else:
                del by_hint[hint]


def _binds(state: State, key: bytes) -> bool:
    return bool(state.binding.get(key)) or (key in state.effects and key not in state.waived)


def _expectations(group: CallGroup) -> _Expectations:
    if not isinstance(group.expectations, _Expectations):
        group.expectations = _Expectations(group)
    return group.expectations


def is_detour(call: Caller) -> bool:
    """Whether a new call stands where its task once went another way, to an effect."""
    return any(_expectations(call.group).bypassed(call, own_only=True))


def _stands_alone(call: Caller) -> bool:
    """Whether an effect here is its own, whatever the calls around it are."""
    named = any(label[:1] == NAMED for label in call.branch.labels)
    return named or call.group.is_distinct or bool(call.flags & KEYED)


def bound_ancestors(effect: Caller) -> int:
    """How many of the calls around an effect it binds."""
    count, call = 0, effect
    while not _stands_alone(call) and call.group.owner is not None:
        count, call = count + 1, call.group.owner
    return count


def find_conflict(effect: Caller, loop: Loop, *, look_at_tasks: bool = False) -> Conflict | None:
    journal = effect.group.journal
    gone, is_bound = journal.steps.gone(), True
    call: Caller | None = effect
    while call is not None and (call is effect or not journal.state.binding.get(call.key)):
        if call.group.saved.places:
            if gone and (conflict := _with_gone_step(call, gone)):
                return conflict
            if is_bound and not call.flags & KEYED and (conflict := _in_branch(call, loop, look_at_tasks)):
                return conflict
        is_bound = is_bound and not _stands_alone(call)
        if any(label[:1] == NAMED for label in call.branch.labels):
            break
        call = call.group.owner
    return _with_format_1(effect) if journal.state.unplaced and not effect.flags & KEYED else None


def _in_branch(call: Caller, loop: Loop, look_at_tasks: bool) -> Conflict | None:
    saved, labels, expected = call.group.saved, call.branch.labels, _expectations(call.group)
    if (old := expected.first_unmet(labels)) is None or any(label[:1] == POSITION for label in labels):
        return None
    if labels not in saved.concurrent and not call.flags & ASIDE:
        return Conflict(call, old, saved.places[old], True)
    for old, _ in expected.bypassed(call, own_only=True):
        return Conflict(call, old, saved.places[old], False)
    for old, hint in expected.bypassed(call, own_only=False):
        if not look_at_tasks or hint not in saved.live_hints(loop):
            return Conflict(call, old, saved.places[old], False)
    # Workers take over each other's jobs, so an effect that its own task has left behind may be this task's now.
    for old in expected.next_unmet(labels):
        if saved.places[old].step == call.step.digest and saved.was_left_behind(saved.chain_to(old)[0]):
            return Conflict(call, old, saved.places[old], False)
    return None


def _with_gone_step(call: Caller, gone: set[bytes]) -> Conflict | None:
    def whatever_the_scan(labels: Labels) -> list[bytes]:
        return [item_in(label) if label[:1] != NAMED else label for label in labels]

    saved, here = call.group.saved, whatever_the_scan(call.branch.labels)
    for old in _expectations(call.group).with_effects:
        place = saved.places[old]
        if place.step in gone and old not in saved.taken and whatever_the_scan(place.labels) == here:
            return Conflict(call, old, place, place.labels not in saved.concurrent, is_gone=True)
    return None


def _with_format_1(effect: Caller) -> Conflict | None:
    """Format 1 saved no places: its effects are known by a digest of the keyed calls and items around them."""
    journal, scope = effect.group.journal, old_scope(effect)
    state, met = journal.state, journal.met_unplaced
    around = {call.key for call in ancestors_of(effect)}
    unmet = journal.unplaced_effects.get(scope, {}) if scope is not None else {}
    for old, saved in list(unmet.items()):
        if old in met or old in state.waived or not met.isdisjoint(set(saved.ancestors) - around):
            del unmet[old]
        elif effect.branch.item is NOTHING or saved.function in effect.step.old_digests:
            return Conflict(effect, old, None, False)
    return None


def old_scope(call: Caller) -> bytes | None:
    group, owner = call.group, call.group.owner
    if any(label[:1] != ITEM for label in call.branch.labels):
        return None
    if group.is_distinct or owner is None:
        scope: bytes | None = group.key
    else:
        scope = owner.key if owner.flags & KEYED else old_scope(owner)
        if scope is not None and group.key != owner.key:
            scope = digest_of(scope + b"fallback")
    if scope is None or call.branch.item is NOTHING:
        return scope
    with suppress(CheckpointError):
        return digest_of(scope + fingerprint(call.branch.item))
    return None


def ancestors_of(call: Caller) -> Iterator[Caller]:
    while (owner := call.group.owner) is not None:
        yield (call := owner)


async def wait_or_refuse(effect: Caller, conflict: Conflict, loop: Loop) -> None:
    """Give the other tasks time to meet the old effects."""
    if not conflict.is_certain:
        warned = False
        async for waited in polls(loop):
            found = find_conflict(effect, loop, look_at_tasks=waited > GRACE)
            if found is None:
                return
            conflict, place = found, found.place
            in_thread = loop.blocking or bool(place and (place.flags | effect.flags) & OTHER_THREAD)
            if conflict.is_certain or waited > 2 * (place.reached if place else 0) + PATIENCE:
                break
            if not in_thread and not 0 < waited < GRACE and len(tasks.live_tasks(loop)) <= 1:
                break
            if waited > 1 and not warned:
                warned = True
                message = "run %r: step %r is waiting for another task to reach saved call %s, as it may have diverged"
                log.warning(message, effect.group.journal.run_id, effect.name, conflict.old.hex())
    raise _refusal(effect, conflict)


def _refusal(effect: Caller, conflict: Conflict) -> CheckpointError:
    journal, new, place = effect.group.journal, conflict.new, conflict.place
    state, run_id = journal.state, journal.run_id
    old_name = journal.steps.name_of(place.step) if place else state.unplaced.get(conflict.old, "?")
    start = f"run {run_id!r} has diverged: step {effect.name!r}, which is not idempotent, was not started, because "
    separate = "If this is a separate effect, put `with agentguard.branch(key):` around it."
    if conflict.is_gone:
        return CheckpointError(
            f"{start}the run has saved an effect of step {old_name!r}, which no longer exists. If that step was "
            f"renamed, give it name={old_name!r}. {separate}"
        )
    if old_name == new.name:
        what = difference_in_fields(new, place) or "other arguments"
        why = f"the run has saved a call of {old_name!r} here with {what}, which has not been made again."
        way_on = (
            "If this is the same call, and they change by themselves as a timestamp does, run "
            f"`{journal.command('match', conflict.old.hex()[:12])}` or agentguard.runs.match()."
        )
    else:
        why = f"the run went on to step {old_name!r} here, and that call has not been made again."
        way_on = f"If that step was renamed, give it name={old_name!r}."
    if state.follows_setback(conflict.old):
        way_on = (
            "That call came after a failure or an incomplete scan or plan, which may now have another outcome. "
            f"To make this effect as well, enter with retry=True, or run "
            f"`{journal.command('retry')}`. {way_on}"
        )
    return CheckpointError(f"{start}{why} {way_on} {separate}")


def difference_in_fields(call: Caller, place: Place | None) -> str | None:
    ours, theirs = call.fields or {}, (place and place.fields) or {}
    differing = sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
    return f"another value of {', '.join(differing)}" if differing and place is not None else None
