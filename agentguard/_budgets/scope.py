"""The one primitive: a scope with a deadline that everything inside it inherits."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from math import inf
from types import TracebackType
from typing import Any, Self

import anyio

from agentguard._base.errors import BudgetExceeded, Reason
from agentguard._budgets import alarms, expiry, reports, timings, watchdog
from agentguard._budgets.context import CallContext
from agentguard._budgets.progress import Progress
from agentguard._budgets.protocols import AdaptiveLimit, AttemptLimit, Eta, Work
from agentguard._runtime.loop import Loop, Timer, find_loop
from agentguard._telemetry import spans

current: ContextVar["Scope | None"] = ContextVar("agentguard.budget")
# The budget that started this process, if any: the parent of those that have no other.
inherited: "list[Scope | None]" = [None]

_MISUSE = (
    "was left in another task than the one that entered it, or before a budget inside it. Likely causes: a yield "
    "inside the block (put @step on the async generator instead), or __enter__ and __exit__ called by hand"
)


def current_scope() -> "Scope | None":
    """The innermost budget, if there is one."""
    return current.get(inherited[0])


class Scope:
    """What ``budget()`` returns. Read ``remaining``, ``elapsed``, ``expired``, ``path``, ``eta`` and ``timings``."""

    # Options and rare state have class-level defaults, so that a budget pays only for what it uses.
    share: float | None = None
    reserve = 0.0
    idle: float | None = None
    optional = False
    on_timeout: Callable[[BudgetExceeded], object] | None = None
    on_beat: Callable[[float | None, float | None, Any], object] | None = None
    """Told of each heartbeat inside, with its ``done``, ``total`` and ``partial``."""
    adaptive: AdaptiveLimit | None = None
    attempt_limit: AttemptLimit | None = None
    traced = False
    internal = False
    """Whether its expiry is part of another's mechanism, and so no event."""
    detached = False
    reschedulable = False
    """Whether its deadline, or one it inherits, may change after entry."""
    call: CallContext | None = None
    lane: Any = None
    """Set on the budgets between a scan and the steps that it calls."""
    partial: Any = None
    progress: Progress | None = None

    outcome = "ok"
    reason: Reason | None = None
    """Why it was ended ahead of, or at, its own deadline."""
    cut_by: "Scope | None" = None
    overran = False
    cancelled_during_save = False
    """Whether its cancellation met only our own wait to save finished work."""
    refused = False
    """Whether its body never started."""
    refused_a_step = False
    """Whether a step has been refused because this budget had run out."""
    explanation = ""
    span: spans.Span | None = None
    tally: timings.Tally | None = None
    _prefix = ""
    _path: str | None = None
    _skew = 0.0
    _children: "set[Scope] | None" = None
    idle_timer: Timer | None = None
    slow_timer: Timer | None = None
    hook_result: Any = None
    _identity: object = None
    _token: "Token[Scope | None]"

    def __init__(self, seconds: float = inf, name: str | None = None) -> None:
        self.seconds = seconds
        self.name = name
        self.started: float | None = None
        self.ended: float | None = None
        self.deadline = inf
        self.parent: Scope | None = None
        self.loop: Loop | None = None
        self.now: Callable[[], float] = time.monotonic
        self.cancel_scope: anyio.CancelScope | None = None

    @property
    def path(self) -> str:
        path = self._path
        if path is None:
            above = self._prefix if self.parent is None else self.parent.path
            path = f"{above}/{self.name}" if above and self.name else self.name or above
            if self.started is not None:
                self._path = path
        return path

    @property
    def remaining(self) -> float:
        if self.started is None:
            return self.seconds
        # To the nanosecond: the difference of two large floats can be a hair over the limit.
        return max(0.0, round(self.deadline - self.now(), 9))

    @property
    def elapsed(self) -> float:
        if self.started is None:
            return 0.0
        return (self.now() if self.ended is None else self.ended) - self.started

    @property
    def expired(self) -> bool:
        """Whether its time ran out before the block ended."""
        if self.ended is not None:
            return self.ended >= self.deadline or self.outcome == "timeout" or self.cut_by is not None
        return self.started is not None and self.expired_scope() is not None

    @property
    def limit(self) -> float:
        """The seconds that it has in all, whoever set them."""
        return self.seconds if self.started is None else max(0.0, self.deadline - self.started)

    @property
    def eta(self) -> Eta | None:
        """When the work should end, from its history and the progress it has reported. None without either."""
        if self.ended is not None:
            return Eta(0.0, 0.0, 0.0)
        predicted = self.attempt_limit and self.attempt_limit.eta(self.elapsed)
        return predicted or (self.progress.eta(self.elapsed) if self.progress else None)

    @property
    def timings(self) -> timings.Timing:
        """Where its time went: a tree of the named budgets and steps that have ended inside it."""
        return timings.Timing.of(self.name or "budget", self.elapsed, 1, self.outcome == "timeout", self.tally)

    @property
    def identity(self) -> object:
        if self._identity is None:
            self._identity = object()
        return self._identity

    def __repr__(self) -> str:
        return f"<Budget {self.path!r} remaining={self.remaining:.3f}>"

    def lineage(self) -> "Iterator[Scope]":
        """Itself, then each budget that encloses it."""
        budget: Scope | None = self
        while budget is not None:
            yield budget
            budget = budget.parent

    # Entering

    def __enter__(self) -> Self:
        if self.started is not None:
            raise RuntimeError("a budget can be entered only once: call budget() again")
        parent = current.get(inherited[0])
        loop = find_loop()
        task = None if loop is None else loop.current_task()
        if parent is not None:
            if self.call is None:
                self.call = parent.call
                if parent.lane is not None and self.lane is None:
                    self.lane = parent.lane
            if loop is None:
                self.now = parent.now
            if self.detached:
                self._prefix, parent = parent.path, None
            self.parent = parent
        if self.adaptive is not None:
            self.adopt(self.adaptive.allow(work_inside(parent, self.name or "")))
        if loop is not None:
            self.now = loop.now
        now = self.started = self.last_beat = self.now()

        deadline = now + self.seconds
        if parent is not None:
            if parent.now is not self.now:
                self._skew = 0.0 if parent.now == self.now else now - parent.now()
            if parent.reschedulable:
                self.reschedulable = True
                parent._adopt_child(self)
            deadline = self._earliest(parent)
        elif self.share is not None:
            self._check_share(inf)
        self.deadline = deadline
        if deadline <= now or (self.reschedulable and self.expired_scope() is not None):
            expiry.enter_expired(self)

        if self.traced and spans.recording():
            self.span = spans.Span(self.name or "", {})
        if loop is not None and task is not None:
            self.loop = loop
            if deadline != inf or self.reschedulable or self.detached:
                # Also when the parent's deadline is the earlier: its scope may be another task's, or behind a shield.
                scope = self.cancel_scope = loop.scope(deadline=deadline, shield=self.detached)
                scope.__enter__()
            loop.live[self] = task
            if not loop.watched:
                watchdog.watch(loop)
        if self.reschedulable:
            alarms.watch_idle(self)
            alarms.watch_slow(self)
        self._token = current.set(self)
        return self

    async def __aenter__(self) -> Self:
        if self.adaptive is not None:
            await self.adaptive.prepare(work_inside(current_scope(), self.name or ""))
        self.hook_result = ()  # Says that an async on_timeout can be awaited.
        try:
            return self.__enter__()
        finally:
            await self._await_hook()

    def adopt(self, attempt_limit: AttemptLimit) -> None:
        """Take a learned limit, before entry."""
        self.attempt_limit, self.seconds, self.reschedulable = attempt_limit, attempt_limit.seconds, True

    def _check_share(self, ceiling: float) -> None:
        if ceiling == inf and self.seconds == inf:
            self.unlink()
            raise ValueError("share needs an enclosing budget with a deadline, or seconds of its own")

    def _earliest(self, parent: "Scope") -> float:
        assert self.started is not None
        ceiling = parent.deadline + self._skew
        deadline = ceiling - self.reserve if ceiling != inf else inf
        if self.share is not None:
            self._check_share(ceiling)
            if ceiling != inf and self.share < 1:
                deadline = min(deadline, ceiling, self.started + self.share * (ceiling - self.started))
        own = self.started + self.seconds
        # Sums of floats that should tie can differ in their last bits, and a tie belongs to the outer budget.
        return own if own < deadline - 1e-9 else deadline

    # Whose time ran out

    def limiting_scope(self) -> "Scope":
        """The budget whose own limit sets this one's deadline."""
        budget = self
        while budget.parent is not None and budget.deadline >= budget.parent.deadline + budget._skew:
            budget = budget.parent
        return budget

    def expired_scope(self) -> "Scope | None":
        """The outermost budget, of this one and those around it, whose time is up."""
        blamed = None
        for budget in self.lineage():
            now = budget.now()
            if budget.idle is not None and budget.ended is None:
                alarms.check_idle(budget, now)  # There may be no loop to run its timer, or it may be blocked.
            if budget.reason is not None:
                blamed = budget
            elif now >= budget.deadline:
                blamed = budget.limiting_scope()
        return blamed

    def error(self) -> BudgetExceeded:
        return reports.exceeded(self)

    def until_expiry(self) -> float:
        """How long one blocking wait may last: the time left, or less if an ``idle`` limit would end it sooner."""
        seconds = self.remaining
        if self.reschedulable:
            for budget in self.lineage():
                if budget.idle is not None and budget.ended is None:
                    seconds = min(seconds, max(0.0, budget.last_beat + budget.idle - budget.now()))
        return seconds

    # Moving the deadline

    def reschedule(self, seconds: float) -> None:
        """Change its own limit, counted from entry. For ``movable`` budgets; safe from any thread."""
        if self.ended is None and self.reason is None and self.now() < self.deadline:
            self.seconds = seconds
            self._move()

    def expire(self, reason: Reason = "deadline") -> None:
        """End it now. For ``movable`` budgets; safe from any thread."""
        if self.reason is None and self.started is not None:
            self.reason = reason
            self._move()

    def _move(self) -> None:
        assert self.started is not None
        deadline = self.started + self.seconds if self.parent is None else self._earliest(self.parent)
        self.deadline = deadline if self.reason is None else min(deadline, self.deadline, self.now())
        if self.loop is not None:
            if find_loop() is self.loop:
                self._move_scope()
            else:
                self.loop.call_soon(self._move_scope)
        for child in list(self._children or ()):
            if child.now() < child.deadline:
                child._move()

    def _move_scope(self) -> None:
        if self.cancel_scope is not None and self.ended is None:
            self.cancel_scope.deadline = self.deadline

    def _adopt_child(self, child: "Scope") -> None:
        if self._children is None:
            self._children = set()
        self._children.add(child)

    # Leaving

    def __exit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        try:
            if current.get(None) is not self:
                raise ValueError
            current.reset(self._token)
        except ValueError:
            self._disarm()
            raise RuntimeError(f"budget {self.path!r} {_MISUSE}") from None
        if self.loop is not None:
            del self.loop.live[self]
        if self.reschedulable:
            if self.loop is None:
                alarms.check_idle(self, self.now())
            self.unlink()
        now = self.ended = self.now()
        if exc is not None:
            return expiry.leave_by(self, exc)
        if self.cancel_scope is not None:
            self.cancel_scope.__exit__(None, None, None)
        if now >= self.deadline:
            return expiry.leave_late(self)
        self.close()
        return False

    async def __aexit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        try:
            return self.__exit__(exc_type, exc, traceback)
        finally:
            await self._await_hook()

    async def _await_hook(self) -> None:
        if inspect.isawaitable(self.hook_result):
            await self.hook_result

    def close(self, error: BaseException | None = None) -> None:
        parent = self.parent
        if parent is not None and (self.name is not None or self.tally is not None):
            reports.tell_parent(self, parent)
        if self.traced:
            reports.closed(self, error)

    def unlink(self) -> None:
        for timer in (self.idle_timer, self.slow_timer):
            if timer is not None:
                timer.cancel()
        # A budget stays linked for as long as tasks that were started inside it are under budgets of their own.
        budget = self
        while (parent := budget.parent) is not None and parent._children and not budget._children:
            parent._children.discard(budget)
            if parent.ended is None:
                break
            budget = parent

    def _disarm(self) -> None:
        """After misuse: the task that entered it is still inside its scope, and must not be cancelled for it."""
        self.unlink()
        self.seconds, self.share, self.reserve, self.idle = inf, None, 0.0, None
        self.deadline = inf if self.parent is None else self.parent.deadline + self._skew
        if self.loop is not None:
            self.loop.live.pop(self, None)
        if self.cancel_scope is not None and find_loop() is self.loop:
            self.cancel_scope.deadline = inf


def work_inside(outer: Scope | None, task: str) -> Work:
    if outer is None:
        return Work(task)
    frame = outer.call or CallContext
    return Work(task, outer.path, frame.store, frame.run_id)
