"""What is predicted of a plan's nodes, and where each of them stands."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heapreplace
from math import inf
from statistics import median
from typing import Literal

from agentguard._budgets.scope import Scope, work_inside
from agentguard._learning import live
from agentguard._predictor.simulation import OptionalPart, PartDuration, Promise, promise_graph
from agentguard._scheduling.plan_nodes import NodeCall
from agentguard._steps.admission import describe
from agentguard._steps.decorator import spec_of
from agentguard._steps.options import Spec, margin_before
from agentguard._steps.scan_forecast import ROOMY, Gauged, work_of

NodeState = Literal["pending", "done", "failed", "skipped", "dropped"]

KEPT_BACK = 1.25
"""The work to come is kept this many times its predicted seconds."""


class NodeRun:
    """One node in one run of a plan."""

    duration: PartDuration | None = None
    source: str | None = None
    seconds = 0.0
    """What it is planned with: its predicted mean, or a guess."""
    rank = 0.0
    """The longest path from its start to the end of the plan."""
    tail = 0.0
    """The longest path after it, counting required nodes only."""
    holds_up = False
    """Whether a required node has to wait for it."""
    place = 0
    """Of the jobs that are ready, the lowest starts first."""

    state: NodeState = "pending"
    started: float | None = None
    took: float | None = None
    error: Exception | None = None
    scope: Scope | None = None

    def __init__(self, call: NodeCall) -> None:
        self.call, self.node = call, call.node
        self.waits = len(call.node.after)
        self.dependents: list[NodeRun] = []
        pool = call.node.options.get("pool")
        self.pool = pool if pool is not None and isinstance(pool, Gauged) else None

    @property
    def working_since(self) -> float | None:
        return self.started if self.pool is None else self.call.began

    @property
    def waited(self) -> float:
        since = self.working_since
        return 0.0 if since is None or self.started is None else since - self.started


class PlanForecast:
    def __init__(self, calls: Sequence[NodeCall], slots: int, outer: Scope | None, left: float) -> None:
        """``calls`` has each node after those that it depends on."""
        self.slots = slots
        self.jobs = jobs = [NodeRun(call) for call in calls]
        named = {job.node.name: job for job in jobs}
        uses = Counter(id(job.node.function) for job in jobs)
        for job in jobs:
            for name in job.node.after:
                named[name].dependents.append(job)
            if not job.call.finished_before:
                _predict(job, outer, uses[id(job.node.function)] == 1)

        # A node of which nothing is known counts as an ordinary one, and never as the reason that time is short.
        known = [job.duration.mean for job in jobs if job.duration is not None]
        guess = min(median(known) if known else 1.0, left / (4 * len(jobs) or 1))
        for job in reversed(jobs):
            if not job.call.finished_before:
                job.seconds = guess if job.duration is None else job.duration.mean
            for dependent in job.dependents:
                required = not dependent.node.optional
                job.rank = max(job.rank, dependent.rank)
                job.tail = max(job.tail, dependent.tail + required * dependent.seconds)
                job.holds_up |= required or dependent.holds_up
            job.rank += job.seconds
        self.by_place = sorted(jobs, key=_urgency)
        for place, job in enumerate(self.by_place):
            job.place = place

    def critical_path(self) -> list[str]:
        path, choices = [], [job for job in self.jobs if not job.node.after]
        while choices:
            job = max(choices, key=lambda job: job.rank)
            path.append(job.node.name)
            choices = job.dependents
        return path

    def room(self, job: NodeRun, left: float, to_start: float) -> float:
        """How long a node can take, and still leave enough for required nodes with ``to_start`` seconds of work."""
        after = KEPT_BACK * job.tail
        if job.node.optional and job.holds_up:
            after = max(after, margin_before(left, None))
        return min(left - after, self.slots * left - KEPT_BACK * to_start)

    def fits(self, job: NodeRun, left: float, to_start: float) -> bool:
        """Whether a node may start. Only an optional one can be refused."""
        if left == inf or not job.node.optional or job.call.finished_before or job.started is not None:
            return True
        return job.seconds < self.room(job, left, to_start)

    def is_roomy(self, left: float) -> bool:
        """Whether the deadline is so far off that the chance of making it is not worth working out."""
        longest = max((job.rank for job in self.jobs), default=0.0)
        return left > ROOMY * (longest + sum(job.seconds / self._slots_for(job) for job in self.jobs))

    def _slots_for(self, job: NodeRun) -> int:
        if job.pool is None:
            return self.slots
        return min(self.slots, job.pool.slots_for(job.node.options.get("priority") or 0))

    def _handovers(self) -> Iterator[tuple[NodeRun, NodeRun]]:
        """Pairs of which the second gets its slot in a pool from the first, if all goes as predicted."""
        jobs = [job for job in self.jobs if job.state == "pending" and self._slots_for(job) < self.slots]
        # The sort is stable, so no job comes ahead of one that it depends on.
        jobs.sort(key=lambda job: (job.working_since is None, -job.rank))
        pools: dict[tuple[int, int], list[tuple[float, int]]] = {}
        for place, job in enumerate(jobs):
            slots = self._slots_for(job)
            holders = pools.setdefault((id(job.pool), slots), [(0.0, -1)] * slots)
            free_at, before = holders[0]
            heapreplace(holders, (free_at + job.seconds, place))
            if before >= 0:
                yield jobs[before], job

    def promise(self, now: float, left: float) -> Promise | None:
        """For the nodes that have not ended. None if nothing is known of one of them."""
        jobs = [job for job in self.by_place if job.state == "pending"]
        jobs.sort(key=lambda job: job.started is None)
        parts = []
        for job in jobs:
            duration = PartDuration.about("", 0.0) if job.call.finished_before else job.duration
            if duration is None:
                return None
            since = job.working_since
            parts.append(duration if since is None else duration.after(now - since))
        index = {job: place for place, job in enumerate(jobs)}
        dependents = [[index[each] for each in job.dependents if each in index] for job in jobs]
        for before, job in self._handovers():
            dependents[index[before]].append(index[job])
        places = {job.node.name: place for job, place in index.items()}
        optional = {
            place: OptionalPart([places[name] for name in job.node.after if name in places], partial(self.fits, job))
            for job, place in index.items()
            if job.node.optional
        }
        done = (job for job in self.jobs if job.state == "done")
        seen = [job.duration.score(job.took - job.waited) for job in done if job.duration and job.took is not None]
        return promise_graph(parts, dependents, self.slots, left, optional, seen)


def _urgency(job: NodeRun) -> tuple[bool, int, float]:
    return not job.call.finished_before, -(job.node.options.get("priority") or 0), -job.rank


def _predict(job: NodeRun, outer: Scope | None, has_function_to_itself: bool) -> None:
    node, task = job.node, job.call.task
    own = work_inside(outer, task)
    if node.options:
        own = describe(Spec(job.call.call, {**node.options, "name": task}), (), {}, outer)
    sources = [own]
    if (step := spec_of(node.function)) is not None:
        # A step's history is of all its calls. That beats expected= only if it can tell this call from the others.
        of_step = work_of(node.function, (), {}, outer)
        if step.size or step.tenant or step.features:
            sources.insert(0, of_step)
        elif node.expected is None or (has_function_to_itself and hasattr(node.function, "with_options")):
            sources.append(of_step)
    for work in sources:
        estimate = live.forecast(work)
        if estimate is not None and (work is own or estimate.source != "default" or node.expected is None):
            job.duration, job.source = PartDuration.of(work.task, estimate), "history"
            return
    if node.expected is not None:
        job.duration, job.source = PartDuration.about(task, node.expected), "expected"
