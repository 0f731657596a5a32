"""The one primitive: a scope with a deadline that everything inside it inherits."""

from __future__ import annotations  # Naming one of anyio's classes would import it.

import asyncio
import inspect
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from math import inf
from types import TracebackType
from typing import Self

import anyio

from agentguard._base.error_facts import out_of_money
from agentguard._base.errors import BudgetExceeded, Reason, leaves
from agentguard._base.origins import find_origins_with
from agentguard._budgets import reports, timings, watchdog
from agentguard._budgets.context import CallContext
from agentguard._budgets.meters import NONE, Meter, Spend, SpendBook, caps_among
from agentguard._budgets.progress import Progress
from agentguard._budgets.protocols import AdaptiveLimit, AttemptLimit, Eta, Work
from agentguard._runtime import thread_pools
from agentguard._runtime.loop import Interrupted, Loop, Timer, find_loop
from agentguard._telemetry import spans
from agentguard._telemetry.events import Degraded, Overrun, Slow, Timeout, emit

current: ContextVar[Scope | None] = ContextVar("agentguard.budget")
# The scope that started this process, if any: the parent of those that have no other.
inherited: list[Scope | None] = [None]

NOTICEABLY_LATE = 0.25
"""Seconds past the deadline at which even work that was interrupted counts as having overrun."""
_MAX_CAUSES = 8
_MISUSE = (
    "was left in another task than the one that entered it, or before a budget inside it. Likely causes: a yield "
    "inside the block (put @step on the async generator instead), or __enter__ and __exit__ called by hand"
)


def current_scope() -> Scope | None:
    """The innermost scope, if there is one."""
    return current.get(inherited[0])


find_origins_with(lambda: None if (scope := current_scope()) is None else scope.call)


class Scope:
    """A budget, a step's attempt, or any other stretch of work with a deadline. Users see it through ``Budget``."""

    # Threads share a scope, and Python 3.11 can crash when two of them add an attribute to one object at once.
    __slots__ = (
        "__weakref__", "_can_await_hook", "_children", "_detached_from", "_hook_result", "_identity", "_idle_timer",
        "_loans", "_path", "_prefix", "_skew", "_slow_timer", "_token", "adaptive", "attempt_limit", "call", "calls",
        "cancel_scope", "cancellation", "cancelled_during_save", "cut_by", "deadline", "detached", "ended",
        "explanation", "idle", "internal", "last_beat", "loop", "meter", "name", "now", "on_beat", "on_budget_end",
        "on_move", "on_timeout", "optional", "outcome", "overran", "parent", "partial", "progress", "reason", "refused",
        "refused_a_step", "reschedulable", "reserve", "seconds", "share", "span", "spend_book", "started", "tally",
        "traced",
    )  # fmt: skip

    def __init__(self, seconds: float = inf, name: str | None = None) -> None:
        self.seconds = seconds
        self.name = name
        self.share: float | None = None
        self.adaptive: AdaptiveLimit | None = None
        self.meter: Meter | None = None
        self.traced = False
        self.detached = False
        self.reschedulable = False
        """Whether its deadline, or one that it inherits, may change after entry."""
        self.parent: Scope | None = None
        self.started: float | None = None
        self._loans: set[Scope] | None = None
        self.reserve = 0.0
        self.idle: float | None = None
        self.optional = False
        self.on_timeout: Callable[[BudgetExceeded], object] | None = None
        self.on_beat: Callable[[float | None, float | None, object], object] | None = None
        """Told of each heartbeat inside, with its ``done``, ``total`` and ``partial``."""
        self.on_move: Callable[[], object] | None = None
        """Told, in any thread, that the deadline has changed."""
        self.attempt_limit: AttemptLimit | None = None
        self.internal = False
        """True for scopes that the library makes itself. Their expiry emits no ``Timeout`` event."""
        self.call: CallContext | None = None
        self.calls: object = None
        """What the enclosing run keeps of the calls made inside, to replay this scope's expiry."""
        self.partial: object = None
        self.progress: Progress | None = None
        self.spend_book: SpendBook | None = None
        """Set on the scope of a run."""
        self.on_budget_end: Callable[[Scope, str | None], None] | None = None
        """On the scope of a run: told of each named budget inside as it ends, with the type of its error."""

        self.loop: Loop | None = None
        self.cancel_scope: anyio.CancelScope | None = None
        self.ended: float | None = None
        self.deadline = inf
        self.now: Callable[[], float] = time.monotonic
        self.outcome = "ok"
        self.reason: Reason | None = None
        """Why it was ended ahead of, or at, its own deadline."""
        self.cancellation: Exception | None = None
        """What it raises in place of ``BudgetExceeded``, once ``cancel`` has ended it."""
        self.cut_by: Scope | None = None
        self.overran = False
        self.cancelled_during_save = False
        """Whether its cancellation met only our own wait to save finished work."""
        self.refused = False
        """Whether its body never started."""
        self.refused_a_step = False
        """Whether a step has been refused because this scope had run out."""
        self.explanation = ""
        self.span: spans.Span | None = None
        self.tally: timings.Tally | None = None
        self.last_beat = 0.0
        self._prefix = ""
        self._detached_from: Scope | None = None
        self._path: str | None = None
        self._skew = 0.0
        self._children: set[Scope] | None = None
        self._idle_timer: Timer | None = None
        self._slow_timer: Timer | None = None
        self._can_await_hook = False
        self._hook_result: object = None
        self._identity: object = None
        self._token: Token[Scope | None]

    @property
    def path(self) -> str:
        path = self._path
        if path is None:
            path = join_path(self._prefix if self.parent is None else self.parent.path, self.name)
            if self.started is not None:
                self._path = path
        return path

    @property
    def remaining(self) -> float:
        return self.seconds if self.started is None else timings.time_left(self.deadline - self.now())

    @property
    def elapsed(self) -> float:
        if self.started is None:
            return 0.0
        return (self.now() if self.ended is None else self.ended) - self.started

    @property
    def expired(self) -> bool:
        if self.ended is not None:
            return self.ended >= self.deadline or self.outcome == "timeout" or self.cut_by is not None
        return self.started is not None and self.expired_scope() is not None

    @property
    def limit(self) -> float:
        """The seconds that it has in all, whoever set them."""
        return self.seconds if self.started is None else max(0.0, self.deadline - self.started)

    @property
    def eta(self) -> Eta | None:
        if self.ended is not None:
            return Eta(0.0, 0.0, 0.0)
        predicted = self.attempt_limit and self.attempt_limit.eta(self.elapsed)
        return predicted or (self.progress.eta(self.elapsed) if self.progress else None)

    @property
    def timings(self) -> timings.Timing:
        return timings.Timing.of(
            self.name or "budget", self.elapsed, 1, self.outcome == "timeout", self.tally, self.spent
        )

    @property
    def spent(self) -> Spend:
        return NONE if self.meter is None else self.meter.spent

    @property
    def identity(self) -> object:
        """What its errors know it by, since paths are not unique."""
        if self._identity is None:
            self._identity = object()
        return self._identity

    def lineage(self) -> Iterator[Scope]:
        """Itself, then each scope that encloses it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def payers(self) -> Iterator[Scope]:
        """Itself, then each scope that its spending counts in. ``detached()`` leaves deadlines, but not caps."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent or scope._detached_from

    # Entering

    def __enter__(self) -> Self:
        if self.started is not None:
            raise RuntimeError("a budget can be entered only once: call budget() again")
        parent = current.get(inherited[0])
        loop = find_loop()
        if parent is not None:
            if self.call is None:
                self.call = parent.call
            if loop is None:
                self.now = parent.now
            if self.detached:
                self._prefix, self._detached_from, parent = parent.path, parent, None
            self.parent = parent
        elif not thread_pools.hooked:
            thread_pools.hook(_lend_current)
        if self.adaptive is not None:
            self.adopt(self.adaptive.allow(work_inside(parent, self.name or "")))
        if loop is not None:
            self.now = loop.now
        now = self.started = self.now()

        deadline = now + self.seconds
        can_be_ended = self.reschedulable or self.detached
        if parent is not None:
            if parent.now is not self.now:
                self._skew = 0.0 if parent.now == self.now else now - parent.now()
            if parent.reschedulable:
                self.reschedulable = True
                parent._adopt_child(self)
            if parent.deadline != inf:
                deadline = self._earliest(parent)
        if self.share is not None or self.meter is not None:
            self._open_caps()
        self.deadline = deadline
        if reschedulable := self.reschedulable:
            self.last_beat = now
            if self.expired_scope(now) is not None:
                self._enter_expired()
        elif deadline <= now:
            self._enter_expired()

        if self.traced and spans.recording():
            self.span = spans.Span(self.name or "", {})
        if loop is not None and (task := loop.current_task()) is not None:
            self.loop = loop
            # What only an enclosing scope can end needs no cancel scope if its parent, in the same task, has that job.
            if deadline != inf or can_be_ended or (reschedulable and parent and loop.live.get(parent) is not task):
                # Also when the parent's deadline is the earlier: its scope may be another task's, or behind a shield.
                self.cancel_scope = loop.enter_scope(deadline, self.detached, now)
            loop.live[self] = task
            if not loop.watched:
                watchdog.watch(loop)
        if reschedulable:
            # The limits around it have no timer in blocking code, and one on another loop may be blocked.
            if self.idle is not None or (parent is not None and parent.loop is not self.loop):
                self._watch_idle()
            if self.attempt_limit is not None and loop is not None:
                self._watch_slow(loop, self.attempt_limit)
        self._token = current.set(self)
        return self

    async def __aenter__(self) -> Self:
        if self.adaptive is not None:
            await self.adaptive.prepare(work_inside(current_scope(), self.name or ""))
        self._can_await_hook = True
        try:
            return self.__enter__()
        finally:
            await self._await_hook()

    def twins(self) -> Callable[[], Scope]:
        """A maker of others with the same options, from one that has not been entered."""
        blank = Scope()
        given = [name for name in Scope.__slots__ if getattr(self, name, None) != getattr(blank, name, None)]

        def make() -> Scope:
            twin = Scope()
            for name in given:
                setattr(twin, name, getattr(self, name))
            if self.meter is not None:
                twin.meter = Meter()
                twin.meter.limit = self.meter.limit
            return twin

        return make

    def adopt(self, limit: AttemptLimit) -> None:
        """Take a learned limit, before entry."""
        self.attempt_limit, self.seconds, self.reschedulable = limit, limit.seconds, True

    def _open_caps(self) -> None:
        around = list(self.payers())[1:]
        caps = [] if self.share is None else caps_among(scope.meter for scope in around)
        if caps or self.meter is not None:
            self.meter = self.meter or Meter()
            book = next((scope.spend_book for scope in around if scope.spend_book is not None), None)
            self.meter.open(self.path, self.share, caps, book)
        elif self.seconds == inf and (self.parent is None or self.parent.deadline == inf):
            self._unlink()
            raise ValueError("share needs an enclosing budget with a deadline or a cap, or seconds of its own")

    def _earliest(self, parent: Scope) -> float:
        assert self.started is not None
        ceiling = parent.deadline + self._skew
        deadline = ceiling - self.reserve if ceiling != inf else inf
        if self.share is not None and self.share < 1 and ceiling != inf:
            deadline = min(deadline, ceiling, self.started + self.share * (ceiling - self.started))
        own = self.started + self.seconds
        # Sums of floats that should tie can differ in their last bits, and a tie belongs to the outer scope.
        return own if own < deadline - 1e-9 else deadline

    def _enter_expired(self) -> None:
        """Refuse to start, unless it is optional and the lack of time is its own."""
        blamed = self.expired_scope() or self.limiting_scope()
        if blamed is self and self.optional:
            self.reason = "deadline"
            return
        self.ended = self.started
        self.refused = True
        self._unlink()
        if blamed is not self or self.cancellation is not None:
            self.outcome, self.cut_by = "cancelled", blamed
            raise blamed.error()
        if self.traced and spans.recording():
            self.span = spans.Span(self.name or "", {})
        raise self._time_out()

    # Timers beside the deadline

    def _check_idle(self, now: float) -> None:
        if self.idle is not None and self.last_beat + self.idle <= now < self.deadline:
            self.expire("idle")

    def _watch_idle(self) -> None:
        # A beat only notes the time, so it is cheap and safe from any thread; the timer then sets itself again.
        if self.loop is not None:
            due = min(self._idle_at(), self.now() + (self.idle or inf))  # The last beat may be set ahead, as a pause.
            if due != inf and self.expired_scope() is None:
                self._idle_timer = self.loop.call_at(due, self._watch_idle)

    def _idle_at(self) -> float:
        """When its own ``idle`` limit, or one around it, ends it if no heartbeat comes."""
        when = inf
        for scope in self.lineage():
            if scope.idle is not None and scope.ended is None:
                skew = 0.0 if scope.now == self.now else self.now() - scope.now()
                when = min(when, scope.last_beat + scope.idle + skew)
        return when

    def _watch_slow(self, loop: Loop, limit: AttemptLimit) -> None:
        assert self.started is not None
        due = self.started + limit.slow_at
        if self.now() >= due:
            emit(Slow(self.path, self.elapsed, limit.p95, self.limit), self.call)
        elif due != inf:
            self._slow_timer = loop.call_at(due, lambda: self._watch_slow(loop, limit))

    # Whose time ran out

    def limiting_scope(self) -> Scope:
        """The scope whose own limit sets this one's deadline."""
        scope = self
        while scope.parent is not None and scope.deadline >= scope.parent.deadline + scope._skew:
            scope = scope.parent
        return scope

    def expired_scope(self, now: float | None = None) -> Scope | None:
        """The outermost scope, of this one and those around it, whose time is up. ``now`` is on this one's clock."""
        blamed, clock = None, self.now
        scope: Scope | None = self
        while scope is not None:
            if now is None or scope.now is not clock:
                clock = scope.now
                now = clock()
            if scope.idle is not None and scope.ended is None:
                scope._check_idle(now)  # There may be no loop to run its timer, or it may be blocked.
            if scope.reason is not None:
                blamed = scope
            elif now >= scope.deadline:
                blamed = scope.limiting_scope()
            scope = scope.parent
        return blamed

    def error(self) -> Exception:
        """What to raise once its time is up."""
        return self.cancellation or self._exceeded()

    def _exceeded(self) -> BudgetExceeded:
        assert self.started is not None
        return reports.exceeded(self, self.now() - self.started)

    def expires_at(self) -> float:
        """Its deadline, or the earlier time at which an ``idle`` limit would end it."""
        return min(self.deadline, self._idle_at()) if self.reschedulable else self.deadline

    def until_expiry(self) -> float:
        """How long one blocking wait may last."""
        return self.remaining if self.started is None else timings.time_left(self.expires_at() - self.now())

    # Moving the deadline. These are for reschedulable scopes, and are safe from any thread.

    def reschedule(self, seconds: float) -> None:
        """Change its own limit, counted from entry."""
        if seconds != self.seconds and self.ended is None and self.reason is None and self.now() < self.deadline:
            self.seconds = seconds
            self._move()

    def expire(self, reason: Reason = "deadline") -> None:
        """End it now, as a timeout."""
        if self.reason is None and self.started is not None:
            self.reason = reason
            self._move()

    def cancel(self, error: Exception) -> None:
        """End it now with ``error``, which is no timeout. Scopes inside it, and ``check()``, raise that too."""
        if self.reason is None and self.ended is None:
            self.cancellation, self.reason = error, "deadline"
            if self.started is not None:
                self._move()

    def _move(self) -> None:
        assert self.started is not None
        deadline = self.started + self.seconds if self.parent is None else self._earliest(self.parent)
        self.deadline = deadline if self.reason is None else min(deadline, self.deadline, self.now())
        if self.loop is not None:
            if find_loop() is self.loop:
                self._move_cancel_scope()
            else:
                self.loop.call_soon(self._move_cancel_scope)
        if self.on_move is not None:
            self.on_move()
        for child in list(self._children or ()):
            if child.now() < child.deadline:
                child._move()

    def _move_cancel_scope(self) -> None:
        if self.cancel_scope is not None and self.ended is None:
            self.cancel_scope.deadline = self.deadline

    def _adopt_child(self, child: Scope) -> None:
        if self._children is None:
            self._children = set()
        self._children.add(child)

    # Lending it to a thread pool

    def lend(self) -> Scope:
        """A stand-in for work that may outlive this block. If the block ends in time, the next one out takes over."""
        loan = internal_scope(reschedulable=True)
        loan.now, loan.started = self.now, self.now()
        loan._borrow_from(self)
        return loan

    def _borrow_from(self, lender: Scope | None) -> None:
        while lender is not None and lender.ended is not None and not lender.expired:
            lender = lender.parent
        self.give_back()
        self.parent, self._path = lender, None
        self.call = lender.call if lender else None
        if lender is not None:
            self._skew = 0.0 if lender.now == self.now else self.now() - lender.now()
            if lender._loans is None:
                lender._loans = set()
            lender._loans.add(self)
            lender._adopt_child(self)
        self._move()

    def give_back(self) -> None:
        """End a loan."""
        if self.parent is not None and self.parent._loans is not None:
            self.parent._loans.discard(self)
            self._unlink()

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
        loop, cancel_scope = self.loop, self.cancel_scope
        if loop is not None:
            del loop.live[self]
            if cancel_scope is not None:
                loop.forget_scope(cancel_scope)
        if self.reschedulable:
            if loop is None:
                self._check_idle(self.now())
            self._unlink()
        now = self.ended = self.now()
        if exc is not None:
            return self._leave_by(exc)
        if cancel_scope is not None:
            cancel_scope.__exit__(None, None, None)
        if now >= self.deadline:
            return self._leave_late()
        if self.parent is not None or self.traced or self._loans:
            self._close()
        return False

    async def __aexit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        try:
            return self.__exit__(exc_type, exc, traceback)
        finally:
            await self._await_hook()

    async def _await_hook(self) -> None:
        if inspect.isawaitable(self._hook_result):
            await self._hook_result

    def _leave_late(self) -> bool:
        """The body returned after the deadline: it swallowed the cancellation, or nothing could interrupt it."""
        if self.cancel_scope is None:
            interrupted = self.reason is not None and self.optional
        else:
            interrupted = self.cancel_scope.cancel_called and not self.cancelled_during_save
        if interrupted or self.cancellation is not None:
            return self._end_expired(self.expired_scope() or self.limiting_scope(), None)
        self._report_overrun()
        self._close()
        return False

    def _leave_by(self, error: BaseException) -> bool:
        """The body raised. Returns whether the block absorbs it."""
        cancel_scope = self.cancel_scope
        cancelled = (self.loop.cancelled, Interrupted) if self.loop else Interrupted
        blamed = None
        if all(isinstance(leaf, cancelled) or self._is_expiry_around(leaf) for leaf in leaves(error)):
            was_cancelled = cancel_scope is not None and cancel_scope.cancel_called
            blamed = self.expired_scope() or (self.limiting_scope() if was_cancelled else None)
        if blamed and blamed.cancel_scope is not None and blamed.loop is self.loop and blamed.ended is None:
            # Its timer may be a moment behind ours, and our cancel scope must not catch what is its to catch.
            blamed.cancel_scope.cancel()

        left: BaseException | None = error
        if cancel_scope is not None:
            try:
                if cancel_scope.__exit__(type(error), error, error.__traceback__):
                    left = None
            except BaseExceptionGroup as rest:
                left = rest
            if blamed is not None and cancel_scope.cancel_called and nobody_asked_for(left):
                left = None
        if blamed is self and isinstance(left, Interrupted):
            left = None
        if left is None or (blamed is not None and all(self._is_expiry_around(leaf) for leaf in leaves(left))):
            return self._end_expired(blamed or self.limiting_scope(), error)

        if isinstance(left, Exception):
            self.outcome = "error"
        else:
            self.outcome, self.cut_by = "cancelled", blamed
        self._close(left)
        if self.optional and not self.internal and out_of_money(left):
            self._report_skipped(left)
            return True
        if left is not error:
            raise left
        return False

    def _is_expiry_around(self, error: BaseException | None) -> bool:
        """Whether it is the expiry of this scope or an enclosing one, even if a library has wrapped it."""
        for _ in range(_MAX_CAUSES):
            if not isinstance(error, Exception):
                break
            if any(outer.raised(error) for outer in self.lineage()):
                return True
            if isinstance(error, BudgetExceeded):
                break
            error = error.__cause__
        return False

    def raised(self, error: BaseException | None) -> bool:
        if self.cancellation is not None:
            return error is self.cancellation
        return isinstance(error, BudgetExceeded) and error.token is self.identity

    def _end_expired(self, blamed: Scope, cause: BaseException | None) -> bool:
        if blamed is not self or self.cancellation is not None:
            self.outcome, self.cut_by = "cancelled", blamed
            self._close(blamed.cancellation)
            if blamed.raised(cause):
                return False
            raise blamed.error() from (None if blamed.cancellation else cause)
        error = self._time_out()
        if self.optional:
            return True
        raise error from cause

    def _time_out(self) -> BudgetExceeded:
        assert self.started is not None and self.ended is not None
        self.outcome = "timeout"
        error = self._exceeded()
        if self.ended - max(self.deadline, self.started) > NOTICEABLY_LATE:
            self._report_overrun()
        if not self.internal:
            emit(Timeout(error.path, error.reason, error.limit, error.elapsed), self.call)
            if self.calls is not None and self.call is not None and self.call.run is not None:
                self.call.run.expired(self, error)
            if self.optional:
                self._report_skipped(error)
        self._close(error)
        if self.on_timeout is not None:
            self._hook_result = self.on_timeout(error)
            if inspect.iscoroutine(self._hook_result) and not self._can_await_hook:
                self._hook_result.close()
                raise TypeError("an async on_timeout needs `async with budget(...)`") from error
        return error

    def _report_skipped(self, error: BaseException) -> None:
        if self.call is not None:
            self.call.degrade()
        emit(Degraded(self.path, "skipped", error), self.call)

    def _report_overrun(self) -> None:
        """Report the innermost scope that is late, which names the culprit, and not again for those around it."""
        assert self.ended is not None
        if self.overran or self.internal:
            return
        for outer in self.lineage():
            if outer.loop is self.loop and outer.now() >= outer.deadline:
                outer.overran = True
        emit(Overrun(self.path, self.ended - self.deadline), self.call)

    def _close(self, error: BaseException | None = None) -> None:
        parent = self.parent
        if parent is not None and (self.name is not None or self.tally is not None):
            self._tell(parent)
        if self._loans and not self.expired:
            for loan in list(self._loans):
                loan._borrow_from(parent)
        if self.traced:  # A named budget. A step does this for its attempts.
            if self.attempt_limit is not None and not self.refused:
                failed = self.outcome in ("timeout", "error")
                action = "skipped" if self.optional and self.outcome == "timeout" else "raised" if failed else ""
                self.attempt_limit.close(reports.ending(self, action))
            if self.span is not None:
                self.span.end(self.outcome, reports.error_type(self, error), reports.attributes(self))
            if self.call is not None and (log := next(filter(None, (s.on_budget_end for s in self.payers())), None)):
                log(self, reports.error_type(self, error))

    def _tell(self, parent: Scope) -> None:
        """Add to the parent's timings, and to the pace of a stage that has a learned limit."""
        if parent.tally is None:
            parent.tally = {}
        if self.name is None:
            timings.merge(parent.tally, self.tally or {})
            return
        assert self.started is not None and self.ended is not None
        took = self.ended - self.started
        cut = self.outcome in ("timeout", "cancelled")
        timings.add(parent.tally, self.name, took, 1, cut, self.tally, NONE if self.meter is None else self.meter.spent)
        if parent.reschedulable and self.outcome == "ok":
            stage = parent
            while stage.name is None and stage.parent is not None:
                stage = stage.parent
            if stage.attempt_limit is not None and stage.ended is None:
                limit = self.attempt_limit
                expected = limit.p50 if limit and limit.source != "default" else None
                stage.reschedule(stage.attempt_limit.pace(stage.elapsed, took, expected))

    def _unlink(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if self._slow_timer is not None:
            self._slow_timer.cancel()
        # A scope stays linked for as long as tasks that were started inside it are under scopes of their own.
        scope = self
        while (parent := scope.parent) is not None and parent._children and not scope._children:
            parent._children.discard(scope)
            if parent.ended is None:
                break
            scope = parent

    def _disarm(self) -> None:
        """After misuse: the task that entered it is still inside its cancel scope, and must not be cancelled for it."""
        self._unlink()
        self.seconds, self.share, self.reserve, self.idle = inf, None, 0.0, None
        self.deadline = inf if self.parent is None else self.parent.deadline + self._skew
        if self.loop is not None:
            self.loop.live.pop(self, None)
        if self.cancel_scope is not None and find_loop() is self.loop:
            self.cancel_scope.deadline = inf


def internal_scope(
    name: str | None = None,
    *,
    optional: bool = False,
    reserve: float = 0.0,
    reschedulable: bool = False,
    detached: bool = False,
) -> Scope:
    """A scope that is part of the library's own mechanism, with no limit of its own."""
    scope = Scope(inf, name)
    scope.internal, scope.optional, scope.reserve = True, optional, reserve
    scope.reschedulable, scope.detached = reschedulable, detached
    return scope


def join_path(above: str, name: str | None) -> str:
    return f"{above}/{name}" if above and name else name or above


def work_inside(outer: Scope | None, task: str) -> Work:
    if outer is None:
        return Work(task)
    call = outer.call or CallContext
    return Work(task, outer.path, call.store, call.run_id)


def nobody_asked_for(error: BaseException | None) -> bool:
    """An ``asyncio.timeout`` that fires together with our scope leaves a cancellation that neither of them catches."""
    if not isinstance(error, asyncio.CancelledError) or (task := asyncio.current_task()) is None:
        return False
    return task.cancelling() == 0 and anyio.current_effective_deadline() != -inf


def _lend_current() -> Callable[[], object] | None:
    scope = current.get(None)
    if scope is None:
        return None
    loan = scope.lend()
    current.set(loan)
    spans.lend()
    return loan.give_back
