"""A plan's node in a run. It is known by names alone, so neither order nor a changed graph moves it."""

from agentguard._base.errors import CheckpointError, OutcomeUnknown
from agentguard._budgets.context import RunContext
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes
from agentguard._runs.calls import JournaledCall
from agentguard._runs.context import Caller, CallGroup, group_of
from agentguard._runs.known_steps import Identity, KnownStep
from agentguard._runs.records import KEYED
from agentguard._runs.trails import Branch, Strand, Trail, digest_of
from agentguard._runtime.loop import Loop, running_loop
from agentguard._runtime.stand_ins import task_here

_DIGEST = b"a node of a plan"
_STEP = KnownStep(_DIGEST, {}, (), True)


class JournaledNode(JournaledCall):
    """Found before its plan starts, so that the plan knows what is left to do."""

    finished_before = False

    def __init__(self, run: RunContext, plan_name: str | None, plan_key: object, name: str, types: KnownTypes) -> None:
        group = group_of(run)
        identity = Identity("", "", name, True, types, digest=_DIGEST)
        super().__init__(group, identity, _STEP, group.trail(), running_loop(), {})
        self.flags |= KEYED
        self.follows_its_key = plan_key is not None
        self._identifying = fingerprint((plan_name, plan_key, name))
        self._effects: list[Caller] = [self]

    def preview(self) -> None:
        same = digest_of(self.group.key + _DIGEST + self._identifying)
        self.finished_before = self.group.next_is_finished(same, set())

    async def claim(self, plan: object) -> None:
        group = self.group
        group.check_open()
        if group.owners.setdefault((self.branch.labels, self._identifying), plan) is not plan:
            raise CheckpointError(
                f"two plans in run {self.journal.run_id!r} have a node {self.name!r}, so one could be given the "
                "other's result: tell them apart with Plan(name=...) or Plan(key=...)"
            )
        self.find(self._identifying, lambda: [(_DIGEST, self._identifying)])
        if self.rivals:
            await self.settle()
        self.finished_before = group.is_finished(self.key)

    def made_here(self, loop: Loop) -> None:
        """It is starting, in a task and a branch of its own."""
        self._first_place = self.place()
        task, now = task_here(loop), loop.now()
        self.branch = Branch(self.group, None, self.branch.labels, task, loop.thread, now)
        self.strand, self.began, self.loop = Strand(task, b""), now, loop
        self.trail = Trail(self.branch, self.strand, b"", b"", now, self.trail.failures)

    def own_calls(self, *, doubted: bool, retried: bool) -> CallGroup:
        """Where its steps are counted, so that a step which serves many nodes never mixes them up.

        Unless it may be ``retried``, they are beside it and not inside, as they keep its result once it has ended.
        """
        group = CallGroup(self.journal, self if retried else self.group.owner, self.key, self.trail)
        group.is_distinct, group.doubted, group.effects = True, doubted, self._effects
        group.node = self
        return group

    def escaped(self, error: BaseException) -> None:
        self.group.escaped(error, self.branch)

    def first_unknown(self) -> OutcomeUnknown | None:
        unknown = (call for call in self._effects if isinstance(call, JournaledCall) and call.unsettled)
        return next((call.outcome_unknown() for call in unknown), None)
