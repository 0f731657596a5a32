"""Where a step's call meets its run: it is found in the journal, and replays or is cleared to start."""

import functools
import sys
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from agentguard._base.errors import CheckpointError
from agentguard._budgets.context import NOTHING, RunContext
from agentguard._budgets.scope import Scope
from agentguard._runs import records
from agentguard._runs.calls import UNREPEATABLE, JournaledCall, load, replay_in_line
from agentguard._runs.context import CallGroup, group_of
from agentguard._runs.nodes import JournaledNode
from agentguard._runs.trails import ITEM, POSITION, Branch, digest_of, item_label, scan_id
from agentguard._runtime.loop import running_loop
from agentguard._steps import changes
from agentguard._steps.attempt import UNDECIDED, Attempt
from agentguard._steps.frameworks import InterruptCount, graph_task
from agentguard._steps.identity import Identifier, identifier_of, loose_digest, scalars_digest
from agentguard._steps.options import Spec, unwrap_partial
from agentguard._steps.quota import mark_exhausted
from agentguard._steps.receivers import Fields, FirstSeen
from agentguard._steps.scan_worker import ScanWorker, require_stated


def look_up(attempt: Attempt) -> Any:
    """The call's saved result, ``NOTHING`` if it is to run, or ``UNDECIDED`` if it must ``wait_for_replay``."""
    outer, parent = attempt.outer, attempt.parent
    assert outer is not None and parent is not None and parent.run is not None
    # A blocking scan's function has a thread, with a scope of the library's own.
    if type(parent) is ScanWorker and parent.scope in (outer, outer.internal and outer.parent):
        require_stated(attempt.spec)
    call = _identify(attempt, group_of(parent.run), outer)
    if isinstance(call, tuple):
        return call[0]
    attempt.journaled = call
    if call.rivals:
        return UNDECIDED
    saved = call.saved = call.begin(outer)
    if saved is not None:
        result = NOTHING if call.changes is not None or call.was_substitute else call.replay_at_once(saved)
        return UNDECIDED if result is NOTHING else result
    if call.replays_failure or call.consumer is not None or (not attempt.spec.idempotent and call.may_diverge):
        return UNDECIDED
    _start(attempt, call)
    return NOTHING


async def wait_for_replay(attempt: Attempt) -> tuple[Any, Exception | None]:
    """The saved result or ``NOTHING``, and the saved error if it is to go to the fallback. Other errors are raised."""
    call, outer = attempt.journaled, attempt.outer
    assert call is not None and outer is not None and attempt.parent is not None
    if call.rivals:
        await call.settle()
        call.saved = call.begin(outer)
    pin = call.pin
    if call.changes is not None and (call.saved is not None or (pin and call.changes != UNREPEATABLE)):
        changes.make_again(call, call.changes, call.arguments)
    if call.saved is not None:
        if call.was_substitute:
            attempt.parent.degrade()
        return await call.replay(call.saved), None
    error = None
    if call.replays_failure:
        if pin is not None and pin.items is not None and call.consumer is not None:
            await call.consumer.take(call.decode(pin.items))
        error = await call.replay_failure()
    if error is not None and (pin is None or pin.kind != records.FELL_BACK or not attempt.spec.fallbacks):
        with suppress(Exception):  # retry_on may read an attribute that could not be saved.
            if attempt.spec.attempts > 1 and pin is not None and attempt.spec.retries_on(error):
                mark_exhausted(error, outer)
        raise error
    if error is None and not attempt.spec.idempotent and not call.unsettled:
        await call.refuse_if_diverged()
    _start(attempt, call)
    if pin is None:
        await call.hand_over_saved_items()
    return NOTHING, error


def _start(attempt: Attempt, call: JournaledCall) -> None:
    attempt.last_partial = call.start(attempt.stage)
    if not call.step.is_ours and not changes.IMMUTABLE.issuperset(map(type, call.arguments.values())):
        attempt.watch = changes.ArgumentWatch(call, call.arguments, attempt.spec.is_stream)


def note_turned_away(attempt: Attempt) -> None:
    """A call that found no time left has been cut too."""
    assert attempt.parent is not None and attempt.parent.run is not None and attempt.outer is not None
    with suppress(Exception):
        call = _identify(attempt, group_of(attempt.parent.run), None)
        if not isinstance(call, tuple) and not call.rivals:
            call.begin(attempt.outer)
            call.pin, attempt.journaled = None, call


def _identify(attempt: Attempt, group: CallGroup, replay_in: Scope | None) -> JournaledCall | tuple[object]:
    """The call in its run. Given a scope to ``replay_in``, just its result if that is all that is needed."""
    spec, journal, loop = attempt.spec, group.journal, running_loop()
    journal.check_open()
    identifier = spec.identifier
    if type(identifier) is not Identifier:
        if isinstance(identifier, JournaledNode):
            identifier.made_here(loop)
            return identifier
        identifier = identifier_of(spec)
    identity, is_keyed = identifier.identity, identifier.key is not None
    step = journal.steps.meet(identity)
    arguments, receiver = identifier.arguments(attempt.args, attempt.kwargs)
    identifying: object = arguments
    defaults_matter = identifier.defaults and (
        step.earlier_defaults or not identifier.defaults.keys().isdisjoint(arguments)
    )
    if is_keyed or defaults_matter or (digest := scalars_digest(arguments)) is None:
        identifying = identifier.identifying(attempt.args, attempt.kwargs, arguments, step, _cause(attempt))
        digest = identifier.digest(identifying)

    graph = graph_task() if "langgraph.pregel" in sys.modules else None
    trail, graph_ids = group.trail(), None
    if graph is not None and not group.is_inside(graph[1]):
        trail, graph_ids = group.in_graph_task(trail, *graph, loop)
    fields = None
    if identifier.has_fields and not step.is_ours:
        seen = journal.scratch.get(FirstSeen) or journal.scratch.setdefault(FirstSeen, FirstSeen())
        assert isinstance(seen, FirstSeen)
        fields = identifier.fields(receiver, seen)
        digest += b"" if is_keyed else fields.digest
        first = group.owners.setdefault((trail.branch.labels, step.digest + digest), fields)
        if first is not fields:
            _check_owner(first, fields, is_keyed, f"step {identity.name!r} in run {journal.run_id!r}")
    is_plain = replay_in is not None and graph is None and spec.consumer is None
    if (
        is_plain
        and replay_in
        and group.saved.places
        and (saved := replay_in_line(group, trail, step, digest, replay_in, loop))
    ):
        return (load(saved, identity, journal.run_id),)

    call = JournaledCall(group, identity, step, trail, loop, arguments, spec.consumer and spec.consumer.task)
    if not is_plain:
        call.graph_ids, call.consumer = graph_ids, spec.consumer
    unkeyed = None
    if is_keyed:
        call.flags |= records.KEYED
        if group.saved.places and step.digest in group.saved.unkeyed_steps:
            with suppress(CheckpointError):
                unkeyed = identifier.digest(identifier.counted(arguments, step, _cause(attempt)))
                unkeyed += b"" if fields is None else fields.digest
    elif fields is not None and fields.digest:
        call.fields = fields.digests
    has_older = step.old_digests or unkeyed is not None
    call.find(digest, functools.partial(identifier.older, step, identifying, unkeyed) if has_older else None)
    if graph is not None and (interrupts := InterruptCount.of(graph[1])) is not None:
        interrupts.skip(group, call.key)
    return call


def _cause(attempt: Attempt) -> Exception | None:
    return None if attempt.parent is None else attempt.parent.cause


def _check_owner(first: object, fields: Fields, is_keyed: bool, where: str) -> None:
    """Refuse two objects or closures whose calls have one identity, as a resume could swap their results."""
    assert isinstance(first, Fields)
    if is_keyed:
        names = sorted(first.digests.keys() | fields.digests.keys())
        if differing := [name for name in names if first.digests.get(name) != fields.digests.get(name)]:
            raise CheckpointError(
                f"{where} was called under one key with two values of {', '.join(differing)}, so one call could be "
                "given the other's result: add that to what key= returns"
            )
    elif len(first.others) != len(fields.others) or not all(map(_is_same, first.others, fields.others)):
        raise CheckpointError(
            f"{where} was called with the same arguments on two objects, or from two closures, that differ only in "
            "values that cannot be fingerprinted. One could be given the other's result: tell them apart with name=, "
            "key= or agentguard.branch()"
        )


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is int and one == other)


class Preview:
    """Says which calls a run has saved, without counting them as made."""

    def __init__(self, run: RunContext) -> None:
        self._group = group_of(run)
        self._counted: set[bytes] = set()

    @property
    def has_results(self) -> bool:
        return bool(self._group.journal.state.results)

    def is_saved(self, spec: Spec, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        identifier, group = identifier_of(spec), self._group
        step = group.journal.steps.meet(identifier.identity)
        try:
            arguments, receiver = identifier.arguments(args, kwargs)
            value = identifier.identifying(args, kwargs, arguments, step, None)
            digest = identifier.digest(value)
        except (CheckpointError, TypeError):
            return False  # The call itself will say so.
        if identifier.key is None and identifier.has_fields and not step.is_ours:
            digest += identifier.fields(receiver, FirstSeen()).digest
        identities = [(step.digest, digest), *identifier.older(step, value, None)]
        return any(group.next_is_finished(digest_of(group.key + b"".join(each)), self._counted) for each in identities)


class ScanBranches:
    """Gives each item of one scan a branch of its own."""

    def __init__(self, run: RunContext, function: object, items: object, scope: Scope) -> None:
        self._group, self._scope = group_of(run), scope
        self._start = self._group.trail()
        self._items = items if isinstance(items, Sequence | Set | Mapping) else ()
        self._counts: dict[bytes, int] = {}
        self._drawn = 0
        inner = unwrap_partial(function)
        name = getattr(inner, "__name__", type(inner).__name__)
        if name == "<lambda>":
            name += " ".join((*inner.__code__.co_names, *inner.__code__.co_freevars))
        earlier = self._group.count((self._start.branch.labels, name))
        self._id = scan_id(name, earlier)
        self._group.open(ITEM + self._id)

    def enter(self, item: object, text: str | None) -> Branch:
        kind, digest = ITEM, loose_digest(item)
        if digest is None:
            kind, digest = POSITION, self._drawn.to_bytes(16)
        self._drawn += 1
        earlier = self._counts.get(digest, 0)
        self._counts[digest] = earlier + 1
        label = item_label(kind, self._id, digest, earlier)
        return self._group.enter_item(self._start, label, item, self, text, running_loop())

    def include(self, item: bytes) -> bool:
        return item in self._all

    @functools.cached_property
    def _all(self) -> Collection[bytes | None]:
        return set(map(loose_digest, self._items))

    def item_failed(self, branch: Branch, error: BaseException) -> None:
        self._group.escaped(error, branch)

    def leave(self, is_complete: bool) -> None:
        self._group.return_to(self._start)
        if not is_complete:
            self._group.left_unfinished(self._scope)
