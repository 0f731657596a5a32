"""Runs a plan's nodes: the most urgent ready one first, each inside its share of the time."""

from collections import deque
from heapq import heappop, heappush
from math import inf
from typing import Any

import anyio
import anyio.abc

from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.api import beat, check
from agentguard._budgets.scope import Scope, nobody_asked_for
from agentguard._runtime.loop import Timer, running_loop
from agentguard._scheduling.plan_forecast import NodeRun, NodeState, PlanForecast
from agentguard._steps.options import margin_before

TIGHT = 1.1
"""With less than this many times its predicted seconds left, the work that waits has no time to spare."""
PATIENCE = 3.0
"""A node is taken for hung after this many times its predicted seconds, and not before its p95."""
LEAST_SHARE = 0.2
"""Seconds. A shorter share could run out before a busy event loop gets round to extending it."""


class Dispatcher:
    def __init__(self, forecast: PlanForecast, scope: Scope, results: dict[str, Any], replay_only: bool) -> None:
        self._forecast, self._scope, self._results, self._replay_only = forecast, scope, results, replay_only
        self._shares = _TimeShares(forecast)
        self._loop = running_loop()
        self._changed = self._loop.flag()
        self._ready: list[int] = []
        self._put_off: deque[NodeRun] = deque()
        """Optional jobs that did not fit, and get another look once nothing else is ready."""
        self._running = self._ended = self._required_ready = 0
        self._being_cut: NodeRun | None = None
        for job in forecast.jobs:
            if not job.waits:
                self._make_ready(job)

    async def run(self) -> None:
        check()
        try:
            async with anyio.create_task_group() as group:
                while self._fill_slots(group):
                    await self._wait_for_change()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None  # Only what ends a program gets this far.

    async def _wait_for_change(self) -> None:
        self._changed = self._loop.flag()
        timer = self._make_room()
        try:
            await self._changed.wait()
        finally:
            if timer is not None:
                timer.cancel()

    def _make_ready(self, job: NodeRun) -> None:
        if job.call.finished_before or not self._replay_only:
            heappush(self._ready, job.place)
            self._required_ready += not job.node.optional

    def _fill_slots(self, group: anyio.abc.TaskGroup) -> bool:
        """Returns whether anything is running."""
        run = self._scope.call.run if self._scope.call else None
        left = 0.0 if run is not None and run.is_broken else self._scope.remaining
        while left > 0 and self._running < self._forecast.slots and (self._ready or self._put_off):
            first_look = bool(self._ready)
            job = self._forecast.by_place[heappop(self._ready)] if first_look else self._put_off.popleft()
            self._required_ready -= not job.node.optional
            if self._shares.fits(job, left):
                self._running += 1
                job.started = now = self._loop.now()
                group.start_soon(self._run_job, job, self._shares.start(job, now, left), name=job.node.name)
            elif first_look and not job.holds_up:
                self._put_off.append(job)
            else:
                self._end(job, "dropped")
        return self._running > 0

    def _make_room(self) -> Timer | None:
        """Free a slot for required work that can wait no longer, or set a timer for when that will be."""
        if not self._required_ready or (self._being_cut is not None and self._being_cut.took is None):
            return None
        now = self._loop.now()
        found = self._shares.next_to_cut(self._forecast.by_place[self._ready[0]], now, self._scope.remaining)
        if found is None:
            return None
        job, when = found
        if when > now + 0.001 or job.scope is None:
            return self._loop.call_at(max(when, now), self._changed.set)
        self._being_cut = job
        self._shares.cut(job)
        job.scope.explanation = f"node {job.node.name!r} was cut off, as the plan needed its slot to finish in time"
        job.scope.expire()
        return None

    async def _run_job(self, job: NodeRun, share: float) -> None:
        scope = job.scope = Scope(share)
        scope.call, scope.reschedulable = job.call, share != inf
        scope.explanation = f"node {job.node.name!r} used up its share of the plan's time"
        timer = None
        state: NodeState = "pending"
        try:
            with scope:
                if share < self._scope.remaining and not (job.node.optional and job.holds_up):
                    # Scans and fallbacks stop ahead of the share by themselves. Whatever is still running after
                    # them would only be lost, with all that depends on it, so it goes on.
                    due = scope.deadline - margin_before(share, None) / 2
                    timer = self._loop.call_at(due, lambda: scope.reschedule(inf))
                self._results[job.node.name] = await job.call.call()
                state = "done"
        except Exception as error:
            if state != "done" and not (isinstance(error, BudgetExceeded) and self._scope.expired):
                gave_way = job.node.optional and isinstance(error, BudgetExceeded) and scope.expired
                state, job.error = ("dropped", None) if gave_way else ("failed", error)
        except BaseException as error:
            if not nobody_asked_for(error):
                raise
            state, job.error = (
                "failed",
                RuntimeError(f"node {job.node.name!r} awaited something that had been cancelled"),
            )
            job.error.__cause__ = error
        finally:
            if timer is not None:
                timer.cancel()
            if state in ("pending", "dropped") and (unknown := job.call.outcome_unknown()):
                state, job.error = "failed", unknown
            job.took, job.scope = scope.elapsed, None
            self._running -= 1
            if state != "pending":
                self._end(job, state)
            self._changed.set()

    def _end(self, job: NodeRun, state: NodeState) -> None:
        job.state = state
        ended = [job]
        for job in ended:
            for dependent in job.dependents:
                if dependent.state != "pending":
                    continue
                if job.state == "done" or (job.node.optional and not dependent.node.optional):
                    dependent.call.doubted |= job.state != "done" or job.call.provisional
                    dependent.waits -= 1
                    if not dependent.waits:
                        self._make_ready(dependent)
                else:
                    dependent.state = "skipped"
                    self._shares.forget(dependent)
                    ended.append(dependent)
        self._ended += len(ended)
        beat(self._scope, self._ended, len(self._forecast.jobs))


class _TimeShares:
    """Divides the plan's time among its nodes."""

    def __init__(self, forecast: PlanForecast) -> None:
        self._forecast, self._slots = forecast, forecast.slots
        self._work = sum(job.seconds for job in forecast.jobs if not job.node.optional)
        """The predicted seconds of the required nodes that have yet to start."""
        self._patience = 1.0
        self._expendable: list[tuple[float, int, NodeRun]] = []
        """Running jobs, by the time from which they may be cut."""

    def forget(self, job: NodeRun) -> None:
        """The job has started, or never will."""
        if not job.node.optional:
            self._work = max(0.0, self._work - job.seconds)

    def fits(self, job: NodeRun, left: float) -> bool:
        return self._forecast.fits(job, left, self._work)

    def start(self, job: NodeRun, now: float, left: float) -> float:
        """Return the job's share of ``left``: its part by the predictions, or all that the others do not need."""
        self.forget(job)
        if left == inf or job.call.finished_before:
            return inf
        if job.node.optional:
            heappush(self._expendable, (-inf, -job.place, job))
            return self._forecast.room(job, left, self._work)
        if job.duration is not None:
            hung_after = max(PATIENCE * job.seconds, job.duration.quantile(0.95), LEAST_SHARE)
            heappush(self._expendable, (now + self._patience * hung_after, -job.place, job))
        whole = max(job.seconds + job.tail, (job.seconds + self._work) / self._slots)
        return max(
            left * job.seconds / whole if whole else left, self._forecast.room(job, left, self._work), LEAST_SHARE
        )

    def next_to_cut(self, waiting: NodeRun, now: float, left: float) -> tuple[NodeRun, float] | None:
        """The running job that should give up its slot to required work, and when."""
        jobs = self._expendable
        while jobs and jobs[0][2].took is not None:
            heappop(jobs)
        if not jobs:
            return None
        needed = TIGHT * max(waiting.seconds + waiting.tail, self._work / self._slots)
        when = max(jobs[0][0], now + left - max(needed, LEAST_SHARE))
        too_late = max(when, now) + waiting.seconds > now + left
        return None if too_late and not jobs[0][2].node.optional else (jobs[0][2], when)

    def cut(self, job: NodeRun) -> None:
        if not job.node.optional:
            self._patience *= 2  # If every node is that slow, cutting each in turn would finish none.
