"""Gives a call its id in a run: that of the saved call which it is, or a new one."""

from collections.abc import Callable, Iterable
from typing import Any

from agentguard._base.logs import log
from agentguard._runs import divergence, records, tasks
from agentguard._runs.context import Caller, CallGroup
from agentguard._runs.known_steps import Identity, KnownStep
from agentguard._runs.records import ASIDE, DETOUR, OTHER_THREAD, Record
from agentguard._runs.trails import Strand, Trail, digest_of
from agentguard._runtime.loop import Loop
from agentguard._runtime.stand_ins import task_here


class PlacedCall(Caller):
    key = b""
    number = 0
    tries = 0
    """How often this call has been made before in this session, without being performed."""
    is_saved = False
    """Whether an earlier session or attempt had made it."""
    stage = ""
    started = 0.0
    graph_ids: list[bytes] | None = None
    """In a graph's task, the ids of that task's calls."""
    _first_place: Record | None = None

    def __init__(
        self,
        group: CallGroup,
        identity: Identity,
        step: KnownStep,
        trail: Trail,
        loop: Loop,
        arguments: dict[str, Any],
        task: object = None,
    ) -> None:
        self.group, self.journal, self.identity, self.step = group, group.journal, identity, step
        self.trail, self.loop, self.arguments = trail, loop, arguments
        self.name = identity.name
        self.branch = branch = trail.branch
        self.after = trail.after
        self.began, self.thread = loop.now(), loop.thread
        task = task or task_here(loop)
        self.flags = 0 if task is branch.task else ASIDE if loop.thread == branch.thread else ASIDE | OTHER_THREAD
        if task is trail.strand.task:
            self.strand, self.hint = trail.strand, b""
        else:
            self.hint = tasks.current_hint() if self.flags else b""
            if self.flags & OTHER_THREAD:
                self.hint += tasks.pooled_work_hint()
            self.strand = Strand(task, self.hint)
        self.strand.calls += 1

    def find(self, arguments: bytes, older: Callable[[], Iterable[tuple[bytes, bytes]]] | None = None) -> None:
        """Give it its id, unless it has ``rivals`` to ``settle``. ``older`` gives other steps and arguments to try."""
        group, saved, journal = self.group, self.group.saved, self.journal
        self.same = digest_of(group.key + self.step.digest + arguments)
        with journal.lock:
            if group.given_back and self._take_back():
                return
            if saved.concurrent:
                saved.started.add(self.strand.task)
            if saved.places and (key := saved.exact(self)) is not None:
                self.key, self.is_saved = key, True
                saved.taken[key] = False
                return
            key = None if older is None else self._under_older_identity(older())
            if key is None and saved.places:
                key = saved.nearest(self)
            if key is not None or not self.rivals:
                self._take(key)

    async def settle(self) -> None:
        key = await self.group.saved.settle_rivals(self, self.loop)
        with self.journal.lock:
            self._take(None if key in self.group.saved.taken else key)

    def _take_back(self) -> bool:
        """An effect that did nothing and is made again is one call, or a resumed run could make both for real."""
        waiting = self.group.given_back.get(self.same, [])
        for position, (earlier, tries) in enumerate(waiting):
            task = earlier.strand.task
            if earlier.branch is self.branch and (task is self.strand.task or tasks.has_ended(task)):
                assert isinstance(earlier, PlacedCall)
                del waiting[position]
                self.key, self.tries, self.is_saved = earlier.key, tries, earlier.is_saved
                self._first_place = earlier.place()
                return True
        return False

    def _under_older_identity(self, identities: Iterable[tuple[bytes, bytes]]) -> bytes | None:
        saved = self.group.saved
        for step, arguments in identities:
            same = digest_of(self.group.key + step + arguments)
            if self.journal.state.unplaced and (key := saved.unplaced(same)) is not None:
                return key
            for key in saved.untaken(same) if same != self.same else ():
                if saved.places[key].labels == self.branch.labels:
                    return key
        return None

    def _take(self, key: bytes | None) -> None:
        saved, state = self.group.saved, self.journal.state
        self.rivals = ()
        if key is None and state.matched_by_position:
            key = self._by_position()
        if key is None:
            self.key, self.number = saved.new_id(self.same)
            if saved.concurrent and divergence.is_detour(self):
                self.flags |= DETOUR
            if self.fields and saved.places and self.journal.is_news(("fields", self.step.digest)):
                self._log_other_fields()
        else:
            self.key, self.is_saved = key, True
            if key in state.unplaced:
                self.journal.met_unplaced.add(key)
            else:
                self.number = saved.places[key].number
            # So that it is not taken for another call next time.
            if key in saved.places or self.graph_ids is not None:
                self.journal.note((records.MOVED, key, self._head(records.MOVED)[2], self.place()))
        saved.taken[self.key] = False

    def _by_position(self) -> bytes | None:
        journal, loose = self.journal, self.journal.state.matched_by_position
        if self.step.digest in loose and (key := self.group.saved.by_position(self)) is not None:
            return key
        earlier = journal.unplaced_effects.get(divergence.old_scope(self) or b"", {}) if self.step.old_digests else {}
        ours = loose.intersection(self.step.old_digests)
        unmet = (key for key, effect in earlier.items() if effect.function in ours and key not in journal.met_unplaced)
        return next(unmet, None)

    def _log_other_fields(self) -> None:
        saved = self.group.saved
        for key, place in saved.places.items():
            is_alike = place.step == self.step.digest and place.labels == self.branch.labels and key not in saved.taken
            if is_alike and (what := divergence.difference_in_fields(self, place)):
                message = "run %r: step %r was saved with %s, so this call does not replay. key= says what counts"
                log.warning(message, self.journal.run_id, self.name, what)
                return

    def place(self) -> Record:
        """The fields of a ``Place``."""
        if self._first_place is not None:
            return self._first_place
        branch, owner = self.branch, self.group.owner
        return (
            b"" if self.key == self.same else self.same,
            self.number,
            b"" if self.group.key == (owner.key if owner else b"") else self.group.key,
            self.step.digest,
            branch.labels,
            self.after,
            self.hint,
            self.flags,
            self.began - self.trail.at,
            self.began - branch.began,
            self.journal.session,
            self.fields,
            branch.item_text,
        )

    def _head(self, kind: int) -> Record:
        owner = self.group.owner
        return kind, self.key, owner.key if owner else b"", self.name, self.stage, self.started
