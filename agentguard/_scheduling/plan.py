"""``Plan``: a graph of steps, run critical path first inside the enclosing budget."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from hashlib import blake2b
from math import inf
from typing import Any, Unpack, cast

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.api import check, remaining
from agentguard._budgets.scope import Scope, current_scope, work_inside
from agentguard._learning import live
from agentguard._predictor.simulation import Promise
from agentguard._runtime.loop import running_loop
from agentguard._scheduling.graph import Node, in_order
from agentguard._scheduling.plan_dispatch import Dispatcher
from agentguard._scheduling.plan_forecast import Outlook, ties_for
from agentguard._scheduling.plan_nodes import NodeCall, claim
from agentguard._scheduling.plan_note import PlanNote
from agentguard._steps.options import Spec, StepOptions, margin_before
from agentguard._steps.scan_forecast import path_in, scratch_copy, time_for, warn_of
from agentguard._telemetry.events import Degraded, emit

DEFAULT_SLOTS = 8
_ONLY_FOR_STEPS = ("key", "isolate", "stall", "first_item")


@dataclass(frozen=True, slots=True)
class PlanResult:
    """Every node is in one of the five, by name and in the order in which it was added."""

    done: dict[str, Any]
    failed: dict[str, Exception]
    skipped: list[str]
    """Something that they depend on is missing."""
    dropped: list[str]
    """Optional, and there was no time for them."""
    pending: list[str]
    """Cut off or not reached when time ran out."""

    @property
    def missing(self) -> list[str]:
        return [*self.failed, *self.skipped, *self.dropped, *self.pending]

    @property
    def complete(self) -> bool:
        return not self.missing


class Plan:
    """Add nodes in any order, then ``await plan.run(slots=n)``. ``results`` fills as they finish.

    Plans of one ``name`` share what is learned about their nodes. One without is known by its nodes, their
    dependencies and their ``expected`` times. ``key``, a plain value, tells apart like plans in one resumable run.
    """

    def __init__(self, name: str | None = None, *, key: object = None) -> None:
        self._key = key
        self.name = None if name is None else checks.text("name", name)
        self.results: dict[str, Any] = {}
        self._nodes: dict[str, Node] = {}
        self._busy = False
        self._under_way: tuple[Outlook, Scope] | None = None

    def add(  # type: ignore[misc]  # The node's name is its step's.
        self,
        name: str,
        fn: Callable[[], Awaitable[Any]],
        *,
        after: str | Iterable[str] = (),
        expected: Seconds | None = None,
        optional: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        """Add a node that awaits ``fn()`` once the nodes named in ``after`` are done.

        ``expected`` is its duration until it has a history. An ``optional`` node is dropped when time is short, and
        the required nodes after it go on without it. The other options are those of ``@step``.
        """
        self._refuse_if_running()
        if checks.text("name", name) in self._nodes:
            raise ValueError(f"the plan already has a node {name!r}")
        checks.function("fn", fn)
        if not isinstance(after, Iterable):
            raise TypeError(f"after must be names of nodes, not {type(after).__name__}")
        names = (after,) if isinstance(after, str) else [checks.text("a name in after", each) for each in after]
        seconds = None if expected is None else checks.seconds("expected", expected)
        if seconds == inf:
            raise ValueError("expected must be finite")
        given = cast(StepOptions, options)
        if given:
            for option in _ONLY_FOR_STEPS:
                if given.get(option) is not None:
                    raise TypeError(f"a node has no option {option!r}: give it to a @step that the node calls")
            Spec(self.run, given)
        self._nodes[name] = Node(
            name, fn, tuple(dict.fromkeys(names)), seconds, checks.flag("optional", optional), given
        )

    async def promise(self, *, slots: int = DEFAULT_SLOTS, reserve: Seconds | None = None) -> Promise | None:
        """When it would end if run here with these options or, while it runs, when the rest will.

        None if a node has neither a history nor an ``expected`` time.
        """
        if self._under_way is not None:
            outlook, scope = self._under_way
            return outlook.promise(scope.now(), scope.remaining)
        _, outlook = await self._look_ahead(slots, reserve, for_real=False)
        return outlook.promise(0.0, time_for(_margin(reserve)))

    async def run(
        self, *, slots: int = DEFAULT_SLOTS, reserve: Seconds | None = None, refuse_hopeless: bool = False
    ) -> PlanResult:
        """Run the nodes, ``slots`` at a time, and stop ahead of the deadline as ``scan`` does.

        A node's error is in the result, not raised. With ``refuse_hopeless``, nothing is started if the required
        nodes have under a 5% chance of finishing in time.
        """
        self._refuse_if_running()
        checks.flag("refuse_hopeless", refuse_hopeless)
        self._busy = True
        try:
            label, outlook = await self._look_ahead(slots, reserve, for_real=True)
            return await self._carry_out(label, outlook, _margin(reserve), refuse_hopeless)
        finally:
            self._busy, self._under_way = False, None

    async def _look_ahead(self, slots: int, reserve: Seconds | None, *, for_real: bool) -> tuple[str, Outlook]:
        checks.count("slots", slots)
        margin, order, label = _margin(reserve), in_order(self._nodes), self.name or self._signature()
        outer = current_scope()
        work = work_inside(outer, label)
        await live.prepare(work)
        frame = outer.call if outer else None
        branch = frame.branch if frame else None
        if branch is not None and not for_real:
            branch = scratch_copy(branch)
        keys = (b"" if branch is None else claim(branch, self, (self.name, self._key), node) for node in order)
        calls = [NodeCall(node, f"{label}.{node.name}", frame, key) for node, key in zip(order, keys, strict=True)]
        return label, Outlook(calls, slots, outer, time_for(margin), ties_for(work.store, self.name))

    async def _carry_out(self, label: str, outlook: Outlook, margin: float | None, refuse_hopeless: bool) -> PlanResult:
        check()
        self.results.clear()
        outer = current_scope()
        frame = outer.call if outer else None
        branch = frame.branch if frame else None
        scope = Scope()
        scope.optional = scope.internal = True
        scope.reserve, left = margin_before(remaining(), margin), time_for(margin)
        path = path_in(outer, label)
        promise = outlook.promise(running_loop().now(), left) if branch or not outlook.is_roomy(left) else None
        refused = warn_of(path, promise) and refuse_hopeless
        note = PlanNote(label, outlook, promise, outer, left) if outer and branch else None
        if note is not None:
            note.write("running")
        try:
            with scope:
                self._under_way = outlook, scope
                await Dispatcher(outlook, scope, self.results, refused).run()
        finally:
            result = self._result(outlook)
            if note is not None:
                note.write("complete" if result.complete else "incomplete")
        outlook.learn()
        if branch:
            branch.journal.check_open()
        if frame is not None and (not result.complete or any(job.call.provisional for job in outlook.jobs)):
            frame.degrade()
        if not result.complete:
            emit(Degraded(path, "incomplete"))
        return result

    def _result(self, outlook: Outlook) -> PlanResult:
        named = {job.node.name: job for job in outlook.jobs}
        jobs = [named[name] for name in self._nodes]
        done = {job.node.name: self.results[job.node.name] for job in jobs if job.state == "done"}
        failed = {job.node.name: job.error for job in jobs if job.error is not None}
        others = ([job.node.name for job in jobs if job.state == state] for state in ("skipped", "dropped", "pending"))
        return PlanResult(done, failed, *others)

    def _signature(self) -> str:
        """Unrelated plans reuse names such as "fetch", and must not be ordered by each other's history."""
        shape = sorted((node.name, sorted(node.after), node.expected) for node in self._nodes.values())
        return f"plan-{blake2b(ascii(shape).encode(), digest_size=4).hexdigest()}"

    def _refuse_if_running(self) -> None:
        if self._busy:
            raise RuntimeError("the plan is running: wait for it to end, or make another")


def _margin(reserve: Seconds | None) -> float | None:
    return None if reserve is None else checks.seconds("reserve", reserve)
