"""How a plan's time is divided among its nodes."""

from heapq import heappop, heappush
from math import inf

from agentguard._scheduling.plan_forecast import Job, Outlook
from agentguard._steps.options import margin_before

KEPT_BACK = 1.25
"""The work to come is kept this many times its predicted seconds."""
TIGHT = 1.1
"""With less than this many times its predicted seconds left, the work that waits has no time to spare."""
PATIENCE = 3.0
"""A node is taken for hung after this many times its predicted seconds, and not before its p95."""
LEAST_SHARE = 0.2
"""Seconds. A shorter share could run out before a busy event loop gets round to extending it."""


class Shares:
    def __init__(self, outlook: Outlook) -> None:
        self._slots = outlook.slots
        self._work = sum(job.seconds for job in outlook.jobs if not job.node.optional)
        """The predicted seconds of the required nodes that have yet to start."""
        self._patience = 1.0
        self._expendable: list[tuple[float, int, Job]] = []
        """Running jobs, by the time from which they may be cut."""

    def forget(self, job: Job) -> None:
        """The job has started, or never will."""
        if not job.node.optional:
            self._work = max(0.0, self._work - job.seconds)

    def _room(self, job: Job, left: float) -> float:
        """How long a job can take, and still leave enough for the required nodes to come."""
        after = KEPT_BACK * job.tail
        if job.node.optional and job.holds_up:
            after = max(after, margin_before(left, None))
        return min(left - after, self._slots * left - KEPT_BACK * self._work)

    def fits(self, job: Job, left: float) -> bool:
        return left == inf or not job.node.optional or job.call.finished_before or job.seconds < self._room(job, left)

    def start(self, job: Job, now: float, left: float) -> float:
        """Return the job's share of ``left``: its part by the predictions, or all that the others do not need."""
        self.forget(job)
        if left == inf or job.call.finished_before:
            return inf
        if job.node.optional:
            heappush(self._expendable, (-inf, -job.place, job))
            return self._room(job, left)
        if job.duration is not None:
            hung_after = max(PATIENCE * job.seconds, job.duration.quantile(0.95), LEAST_SHARE)
            heappush(self._expendable, (now + self._patience * hung_after, -job.place, job))
        whole = max(job.seconds + job.tail, (job.seconds + self._work) / self._slots)
        return max(left * job.seconds / whole if whole else left, self._room(job, left), LEAST_SHARE)

    def next_to_cut(self, waiting: Job, now: float, left: float) -> tuple[Job, float] | None:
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

    def cut(self, job: Job) -> None:
        if not job.node.optional:
            self._patience *= 2  # If every node is that slow, cutting each in turn would finish none.
