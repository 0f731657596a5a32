"""A run as the code inside it sees it: the group that its calls are counted in, and that group's branches."""

import threading
from collections.abc import Container, Iterator
from functools import cached_property
from types import TracebackType

from agentguard._base import checks
from agentguard._base.errors import BudgetExceeded, CheckpointError
from agentguard._budgets.context import CallContext, RunContext
from agentguard._budgets.scope import Scope, current_scope
from agentguard._codec.encoding import encode
from agentguard._codec.fingerprints import fingerprint
from agentguard._runs import expiries, records
from agentguard._runs.journal import Journal
from agentguard._runs.matching import SavedCalls, Seeker
from agentguard._runs.order import Order, orders_in
from agentguard._runs.records import Labels, Record
from agentguard._runs.tasks import current_hint
from agentguard._runs.trails import (
    NAMED,
    Branch,
    Failure,
    Items,
    Strand,
    Trail,
    current_trail,
    digest_of,
    nth_id,
    opening_of,
)
from agentguard._runtime.loop import Loop, find_loop
from agentguard._runtime.stand_ins import task_here


class Caller(Seeker):
    """A call, as the calls inside it see it."""

    key: bytes
    name: str
    group: "CallGroup"
    trail: Trail
    began: float
    thread: int
    fields: dict[str, bytes] | None = None
    inner: "list[tuple[bytes, bytes]] | None" = None
    """The calls inside it that are kept in memory in case it is retried, each after its group."""
    pool: object = None
    """The pool that its latest attempt asked for a slot."""
    is_queued = False
    """Whether it still waits for that slot."""

    def announce(self) -> None:
        """Put on record that it has started."""
        raise NotImplementedError

    def with_enclosing(self) -> "Iterator[Caller]":
        """This call, and the steps and nodes that cannot end before it does."""
        call: Caller | None = self
        while call is not None:
            yield call
            call = call.group.node or call.group.owner


class CallGroup:
    """The calls that are counted together: those at the top of a run, or in one attempt, fallback or node."""

    loose = False
    """Whether a call made here ended without a result."""
    is_distinct = False
    """Whether its effects say nothing about the calls around it."""
    doubted = False
    """Whether its idempotent calls start from provisional input, so that a later session may do better."""
    effects: "list[Caller] | None" = None
    """Its effects, where someone has asked for them."""
    node: Caller | None = None
    """The node of a plan that makes these calls, which is not always their owner."""
    expectations: object = None

    def __init__(self, journal: Journal, owner: Caller | None, key: bytes, start: Trail | None = None) -> None:
        self.journal = journal
        self.owner = owner
        self.key = key
        places = journal.state.groups.get(key)
        # What a retry's own calls save must not look like something that it has yet to meet.
        places = {} if places is None else places.copy() if key else places
        self.saved = SavedCalls(journal.state, key, places, journal.moved_steps)
        self.given_back: dict[bytes, list[tuple[Caller, int]]] = {}
        self._counts: dict[object, int] = {}
        self.owners: dict[tuple[Labels, bytes], object] = {}
        self.graph_tasks: dict[Labels, tuple[object, Branch, list[bytes]]] = {}
        if start is None:
            loop = find_loop()
            task, began = task_here(loop), loop.now() if loop else 0.0
            outer = current_trail.get()
            thread, failures = threading.get_ident(), None if outer is None else outer.failures
        else:
            task, began, failures = start.strand.task, start.at, start.failures
            thread = owner.thread if owner else start.branch.thread
        self.root = Branch(self, None, (), task, thread, began)
        self._start = Trail(self.root, Strand(task, b""), b"", b"", began, failures)

    @cached_property
    def orders(self) -> dict[Labels, Order]:
        return orders_in(self.saved, self.journal.state.results)

    def trail(self) -> Trail:
        trail = current_trail.get()
        return trail if trail is not None and trail.branch.group is self else self._start

    def return_to(self, trail: Trail) -> None:
        current_trail.set(trail)

    def count(self, subject: object) -> int:
        """How often this has been asked before."""
        earlier = self._counts.get(subject, 0)
        self._counts[subject] = earlier + 1
        return earlier

    def next_is_finished(self, same: bytes, counted: set[bytes]) -> bool:
        """Whether the next such call would replay. It is added to ``counted``, and not taken."""
        number = 0
        while (key := nth_id(same, number)) in self.saved.taken or key in counted:
            number += 1
        counted.add(key)
        return self.is_finished(key)

    def is_finished(self, key: bytes) -> bool:
        result = self.journal.state.results.get(key)
        return result is not None and result[0] == records.FINAL

    def is_inside(self, execution: object) -> bool:
        """Whether this group's step was itself called in that execution of a graph's task."""
        owner = self.owner
        while owner is not None and not any(each[0] is execution for each in owner.group.graph_tasks.values()):
            owner = owner.group.owner
        return owner is not None

    def open(self, label: bytes) -> None:
        """Note that a branch or a scan exists, so that its calls are not taken for ones saved outside it."""
        opening = opening_of(label)
        if opening not in self.saved.opened:
            self.saved.opened.add(opening)
            if (self.key, opening) not in self.journal.state.branches:
                trail, loop = self.trail(), find_loop()
                hint = b"" if task_here(loop) is trail.branch.task else current_hint()
                gap = loop.now() - trail.at if loop else 0.0
                self.journal.record((records.BRANCH, self.key, opening, hint, trail.after, gap))

    def branch_off(self, trail: Trail, label: bytes, loop: Loop | None) -> Trail:
        task, now = task_here(loop), loop.now() if loop else trail.at
        strand = trail.strand if trail.strand.task is task else Strand(task, current_hint())
        branch = Branch(self, trail.branch, (*trail.branch.labels, label), task, threading.get_ident(), now)
        branch.entered_after = trail.after or trail.branch.entered_after
        branch.item_text = trail.branch.item_text
        return Trail(branch, strand, b"", b"", now, trail.failures)

    def enter_item(
        self, start: Trail, label: bytes, item: object, items: Items, text: str | None, loop: Loop
    ) -> Branch:
        """Put the running task in the branch of a scan's item, until it enters another."""
        task, now = task_here(loop), loop.now()
        branch = Branch(self, start.branch, (*start.branch.labels, label), task, loop.thread, now)
        branch.item, branch.items, branch.item_text = item, items, text
        current_trail.set(Trail(branch, Strand(task, b""), b"", b"", now, start.failures))
        return branch

    def in_graph_task(self, trail: Trail, label: bytes, execution: object, loop: Loop) -> tuple[Trail, list[bytes]]:
        """The trail of a call in a graph's task, and the ids that the task has used, to which the call adds its own."""
        outer: Branch | None = trail.branch
        while outer is not None and outer.labels[-1:] != (label,):
            outer = outer.outer
        labels = (*trail.branch.labels, label) if outer is None else outer.labels
        known, branch, used = self.graph_tasks.get(labels) or (None, trail.branch, [])
        if known is execution and outer is not None:
            return trail, used
        if known is execution:
            return Trail(branch, trail.strand, b"", b"", branch.began, trail.failures), used
        if used:  # The graph runs the task again from its start, after an interrupt or an error.
            made = self.journal.state.groups.get(self.key, {})
            self.saved.places = self.saved.places | {key: made[key] for key in used if key in made}
            self.saved.release(used)
            self.expectations = None
            vars(self).pop("orders", None)
        if outer is not None and outer.outer is not None:
            trail = Trail(outer.outer, trail.strand, b"", b"", trail.at, trail.failures)
        self.open(label)
        trail, used = self.branch_off(trail, label, loop), []
        self.graph_tasks[labels] = execution, trail.branch, used
        return trail, used

    def escaped(self, error: BaseException, branch: Branch | None = None) -> None:
        """An error has left this group, or one of its items."""
        self.journal.failures.escaped(error, branch or self.root)

    # RunContext

    @property
    def session(self) -> object:
        return self.journal

    @property
    def scratch(self) -> dict[object, object]:
        return self.journal.scratch

    @property
    def is_broken(self) -> bool:
        return self.journal.log.error is not None

    def check_open(self) -> None:
        self.journal.check_open()

    def note(self, record: Record) -> None:
        self.journal.note(record)

    async def commit(self, record: Record | None) -> None:
        await self.journal.commit(record)

    def remember(self, name: str, value: bytes) -> None:
        if self.recall(name) != value:
            self.journal.record((records.KEPT, name, value))

    def recall(self, name: str) -> bytes | None:
        return self.journal.state.kept.get(name)

    def branch_id(self) -> bytes:
        return digest_of(b"".join((self.key, *self.trail().branch.labels)))

    def acted_on(self) -> None:
        self.journal.failures.acted_on()
        self.follow_failures(self.trail(), task_here(find_loop()))

    def follow_failures(self, trail: Trail, task: object) -> None:
        group: CallGroup | None = self
        while group is not None:
            self.journal.failures.follow(trail.failures, trail.branch, task)
            if (owner := group.owner) is None:
                return
            group, trail, task = owner.group, owner.trail, owner.strand.task

    def repeats(self, likeness: object, label: str, seen: Container[str] = ()) -> bool:
        like = digest_of(self.key + fingerprint(likeness))
        unmet = self.journal.state.labels.get(like, set())
        if label in unmet:
            unmet.remove(label)
            return False
        unmet -= {each for each in unmet if each in seen}
        if not unmet:
            self.journal.note((records.LABEL, like, label))
            return False
        unmet.clear()
        return True

    def left_unfinished(self, scope: Scope) -> None:
        self.journal.failures.incomplete = True
        expiries.never_replay(scope)

    def expired(self, scope: object, error: BudgetExceeded) -> None:
        assert isinstance(scope, Scope)
        if isinstance(scope.calls, expiries.Watch) and (found := scope.calls.pin(scope, error)) is not None:
            trail = self.trail()
            failure = Failure(*found, self.key, task_here(find_loop()))
            failure.pinned = scope.calls.replay is not None
            self.journal.failures.add(failure, trail.branch, error, failure.number)
            chain = failure, trail.failures
            current_trail.set(Trail(trail.branch, trail.strand, trail.after, trail.anchor, trail.at, chain))
            if failure.pinned:
                self.journal.tell_of_replay(
                    f"the expiry of {f'budget {scope.path!r}' if scope.name else 'a budget'}", error
                )


def group_of(run: RunContext) -> CallGroup:
    assert isinstance(run, CallGroup)
    return run


class TopOfRun(CallContext):
    """The context of the code directly inside ``resumable()``."""

    is_step = False

    def __init__(self, journal: Journal, parent: CallContext | None) -> None:
        self.parent, self.store, self.run_id = parent, journal.store, journal.run_id
        self.run = self._group = CallGroup(journal, None, b"")
        self._outer_trail = current_trail.get()
        # Set now, so that work given to a thread pool carries it, and does not find the trail of the work before.
        current_trail.set(self._group.trail())

    def note_effect(self, session: object = None) -> None:
        if session is not self._group.journal:
            self._group.journal.failures.acted_on()  # The effect belongs to a run inside this one.
        super().note_effect(session)

    def leave(self, error: BaseException | None) -> bool:
        """Returns whether any call is left without a result."""
        group, journal = self._group, self._group.journal
        current_trail.set(self._outer_trail)
        if error is not None:
            group.escaped(error)
        if pins := journal.failures.ended_session(error):
            journal.note((records.ESCAPED, pins))
        return bool(group.loose or journal.running or journal.state.pinned)


def _current_run() -> RunContext | None:
    scope = current_scope()
    return None if scope is None or scope.call is None else scope.call.run


class _NamedBranch:
    def __init__(self, key: object) -> None:
        try:
            self._label = NAMED + fingerprint(key)
        except CheckpointError as error:
            raise TypeError(f"a branch's key must be a plain value: {error}") from None
        self._outer: list[Trail | None] = []

    def __enter__(self) -> None:
        run = _current_run()
        self._outer.append(None if run is None else group_of(run).trail())
        if run is not None:
            group = group_of(run)
            group.open(self._label)
            current_trail.set(group.branch_off(group.trail(), self._label, find_loop()))

    def __exit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> None:
        outer, inner = self._outer.pop(), current_trail.get()
        if outer is not None and inner is not None:
            current_trail.set(Trail(outer.branch, outer.strand, outer.after, outer.anchor, outer.at, inner.failures))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(exc_type, exc, traceback)


def branch(key: object) -> _NamedBranch:
    """Make a ``with`` block a part of its own in a resumable run. Outside a run it does nothing.

    Calls in the block are never given the results of identical calls in another branch, and its effects are never
    refused because of effects outside it. Calls that were saved before the block was put around them still replay.

    Args:
        key: A plain value, such as a user's id, that tells this block from the others in its run or step.

    Raises:
        TypeError: ``key`` cannot be fingerprinted.
    """
    return _NamedBranch(key)


def in_run() -> bool:
    """Whether the caller is inside ``resumable()``."""
    return _current_run() is not None


def acted_on() -> None:
    """Say that the failures and provisional results so far have had consequences, so that they replay from now on.

    The start of an effect and a guarded model call do this by themselves. Call it before a consequence that is not a
    step, such as showing a result to a person.
    """
    if (run := _current_run()) is not None:
        run.acted_on()


def note(name: str, value: object) -> None:
    """Keep a value with the current run, if there is one, for ``inspect_run``.

    Args:
        name: What to keep it under. The latest value of a name counts.
        value: A value of built-in types.
    """
    if (run := _current_run()) is not None:
        run.note((records.NOTE, checks.text("name", name), encode(value)))
