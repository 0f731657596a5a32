"""``Plan``: a graph of steps, run critical path first inside the enclosing budget."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from hashlib import blake2b
from math import inf
from typing import Any, Unpack, cast

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.api import check, remaining
from agentguard._budgets.scope import Scope, current_scope, internal_scope, join_path, work_inside
from agentguard._learning import live
from agentguard._predictor.simulation import Promise
from agentguard._runs.context import group_of
from agentguard._runs.nodes import JournaledNode
from agentguard._runtime.loop import running_loop
from agentguard._scheduling.plan_dispatch import Dispatcher
from agentguard._scheduling.plan_forecast import PlanForecast
from agentguard._scheduling.plan_nodes import Node, NodeCall
from agentguard._scheduling.plan_note import PlanNote
from agentguard._steps.options import Spec, StepOptions, margin_before
from agentguard._steps.scan_forecast import time_for, warn_of
from agentguard._steps.twins import async_twin
from agentguard._telemetry.events import Degraded, emit

DEFAULT_SLOTS = 8
_MOST_NAMED = 20
_ONLY_FOR_STEPS = ("key", "isolate", "stall", "first_item")


@dataclass(frozen=True, slots=True)
class PlanResult:
    """What became of a plan's nodes. Each is in one of the five fields, in the order in which it was added.

    Attributes:
        done: The nodes that returned, with their values.
        failed: The nodes that raised or were cut off as hung, with their errors.
        skipped: The nodes that depend on a missing one.
        dropped: The optional nodes that there was no time for.
        pending: The nodes that were cut off or not reached when time ran out.
    """

    done: dict[str, Any]
    failed: dict[str, Exception]
    skipped: list[str]
    dropped: list[str]
    pending: list[str]

    @property
    def missing(self) -> list[str]:
        """The names of the nodes that are not done."""
        return [*self.failed, *self.skipped, *self.dropped, *self.pending]

    @property
    def complete(self) -> bool:
        """Whether every node is done."""
        return not self.missing


class Plan:
    """A graph of steps. Add nodes in any order, then ``await plan.run()``. ``results`` fills as they finish.

    Args:
        name: Plans of one name share what is learned about their nodes. A plan without a name is known by its nodes,
            their dependencies and their ``expected`` times.
        key: A plain value that tells apart like plans in one branch of a resumable run.
    """

    def __init__(self, name: str | None = None, *, key: object = None) -> None:
        self._key = key
        self.name = None if name is None else checks.text("name", name)
        self.results: dict[str, Any] = {}
        self._nodes: dict[str, Node] = {}
        self._busy = False
        self._under_way: tuple[PlanForecast, Scope] | None = None

    def add(  # type: ignore[misc]  # The node's name is its step's.
        self,
        name: str,
        fn: Callable[..., Awaitable[Any]],
        *,
        args: Sequence[object] = (),
        after: str | Iterable[str] = (),
        expected: Seconds | None = None,
        optional: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        """Add a node, which awaits ``fn(*args)`` once the nodes named in ``after`` are done.

        Args:
            name: Unique in the plan.
            fn: A step, an async function, or a lambda that returns an awaitable. Earlier results are in ``results``.
            args: The arguments for ``fn``.
            after: The names of the nodes that it depends on.
            expected: Its duration, until it has a history.
            optional: Drop it when time is short. The required nodes after it then go on without it.
            **options: Those of ``step``, other than ``key``, ``isolate``, ``stall`` and ``first_item``.
        """
        self._refuse_if_running()
        if checks.text("name", name) in self._nodes:
            raise ValueError(f"the plan already has a node {name!r}")
        checks.function("fn", fn)
        fn = async_twin(fn) or fn
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple of arguments, such as (value,), not {type(args).__name__}")
        if args:
            fn = functools.partial(fn, *args)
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
        """When the plan would end if it were run here or, while it runs, when the rest of it will.

        Args:
            slots: As for ``run``.
            reserve: As for ``run``.

        Returns:
            None if a node has neither a history nor an ``expected`` time.
        """
        if self._under_way is not None:
            forecast, scope = self._under_way
            return forecast.promise(scope.now(), scope.remaining)
        _, forecast = await self._look_ahead(slots, reserve, for_real=False)
        return forecast.promise(0.0, time_for(_margin(reserve)))

    async def run(
        self, *, slots: int = DEFAULT_SLOTS, reserve: Seconds | None = None, refuse_hopeless: bool = False
    ) -> PlanResult:
        """Run the nodes, the critical path first, and stop ahead of the deadline. A node's error is not raised.

        Args:
            slots: How many nodes run at once.
            reserve: How long before the deadline to stop. By default a tenth of the time left, and at most 2 seconds.
            refuse_hopeless: Start nothing if the required nodes have under a 5% chance of finishing in time.

        Raises:
            ValueError: The plan has a cycle, or names a node that it does not have.
        """
        self._refuse_if_running()
        checks.flag("refuse_hopeless", refuse_hopeless)
        self._busy = True
        try:
            label, forecast = await self._look_ahead(slots, reserve, for_real=True)
            return await self._carry_out(label, forecast, _margin(reserve), refuse_hopeless)
        finally:
            self._busy, self._under_way = False, None

    async def _look_ahead(self, slots: int, reserve: Seconds | None, *, for_real: bool) -> tuple[str, PlanForecast]:
        checks.count("slots", slots)
        margin, order, label = _margin(reserve), _in_order(self._nodes), self.name or self._signature()
        outer = current_scope()
        work = work_inside(outer, label)
        await live.prepare(work)
        context = outer.call if outer else None
        calls = []
        for node in order:
            journaled = None
            if context is not None and context.run is not None:
                journaled = JournaledNode(context.run, self.name, self._key, node.name, node.types)
                if for_real:
                    await journaled.claim(self)
                else:
                    journaled.preview()
            calls.append(NodeCall(node, f"{label}.{node.name}", context, journaled, Plan.run.__code__))
        return label, PlanForecast(calls, slots, outer, time_for(margin))

    async def _carry_out(
        self, label: str, forecast: PlanForecast, margin: float | None, refuse_hopeless: bool
    ) -> PlanResult:
        check()
        self.results.clear()
        outer = current_scope()
        context = outer.call if outer else None
        run = context.run if context else None
        scope, left = internal_scope(optional=True, reserve=margin_before(remaining(), margin)), time_for(margin)
        path = join_path(outer.path if outer else "", label)
        promise = forecast.promise(running_loop().now(), left) if run or not forecast.is_roomy(left) else None
        refused = warn_of(path, promise) and refuse_hopeless
        note = PlanNote(label, forecast, promise, run, outer, left) if outer and run else None
        if note is not None:
            note.write("running")
        try:
            with scope:
                self._under_way = forecast, scope
                await Dispatcher(forecast, scope, self.results, refused).run()
        finally:
            result = self._result(forecast)
            if note is not None:
                note.write("complete" if result.complete else "incomplete")
            if run is not None and outer is not None and not result.complete:
                group_of(run).left_unfinished(outer)
        if run is not None:
            run.check_open()
        if context is not None and (not result.complete or any(job.call.provisional for job in forecast.jobs)):
            context.degrade()
        if not result.complete:
            emit(Degraded(path, "incomplete"))
        return result

    def _result(self, forecast: PlanForecast) -> PlanResult:
        named = {job.node.name: job for job in forecast.jobs}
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


def _in_order(nodes: Mapping[str, Node]) -> list[Node]:
    """Each node after those that it depends on, and otherwise as they were added."""
    unknown = [
        f"{node.name!r} is after {name!r}" for node in nodes.values() for name in node.after if name not in nodes
    ]
    if unknown:
        raise ValueError(f"the plan names nodes that it does not have: {_listed(unknown, ', ')}")
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(nodes, ()))
    for node in nodes.values():
        sorter.add(node.name, *node.after)
    try:
        return [nodes[name] for name in sorter.static_order()]
    except CycleError as error:
        cycle = [repr(name) for name in reversed(error.args[1])]
        raise ValueError(f"the plan has a cycle: {_listed(cycle, ' is after ')}") from None


def _listed(texts: list[str], separator: str) -> str:
    more = len(texts) - _MOST_NAMED
    return separator.join(texts[:_MOST_NAMED]) + (f" (and {more:,} more)" if more > 0 else "")
