"""The functions that users call to make budgets and to talk to the one they are in."""

from collections.abc import Callable
from math import inf
from typing import Any

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.context import NOTHING, CallContext, Cleanup
from agentguard._budgets.handle import Budget
from agentguard._budgets.meters import UNLIMITED, Meter, checked
from agentguard._budgets.progress import Progress
from agentguard._budgets.protocols import AdaptiveLimit
from agentguard._budgets.scope import Scope, current_scope


def budget(
    seconds: Seconds | AdaptiveLimit | None = None,
    *,
    name: str | None = None,
    tokens: int | None = None,
    dollars: float | None = None,
    share: float | None = None,
    reserve: Seconds = 0,
    idle: Seconds | None = None,
    optional: bool = False,
    on_timeout: Callable[[BudgetExceeded], object] | None = None,
) -> Budget:
    """Limit a block, as ``with`` or ``async with``, or each call of a function, as a decorator.

    The deadline is the earliest that ``seconds``, ``share`` and ``reserve`` give, and never later than the enclosing
    one. Times are seconds or a ``timedelta``.

    Args:
        seconds: The budget's own limit. With a ``name`` it may be ``learned(...)``.
        tokens: A cap on the tokens that model calls inside may use.
        dollars: A cap on what they, and ``spend()``, may cost.
        name: Its part of ``path``, and the name of its span.
        share: The fraction that it may use of the time and the caps that the enclosing budget has left.
        reserve: How long before the enclosing deadline it ends.
        idle: End it after this long without a ``heartbeat()``.
        optional: When its own limit runs out, go on after the block instead of raising.
        on_timeout: Called with the error when its own time runs out. It may be async under ``async with``.

    Raises:
        BudgetExceeded: From the block, when its time or that of an enclosing budget runs out.
        SpendExceeded: From the block, when a cap has no room for more work.
    """
    kind = type(seconds)
    if (kind is float or kind is int) and seconds >= 0:  # type: ignore[operator]
        scope = Scope(seconds + 0.0, name)  # type: ignore[operator]
    elif seconds is None:
        scope = Scope(inf, name)
    elif isinstance(seconds, AdaptiveLimit):
        if name is None:
            raise ValueError("a learned limit needs a name to be learned under: budget(learned(...), name=...)")
        scope = Scope(inf, name)
        scope.adaptive = seconds
    else:
        scope = Scope(checks.seconds("seconds", seconds), name)
    if name is not None:
        if type(name) is not str or not name:
            checks.text("name", name)
        scope.traced = True
    if tokens is not None or dollars is not None:
        scope.meter = Meter()
        scope.meter.limit = checked(tokens, dollars, UNLIMITED)
    if share is not None:
        scope.share = checks.fraction("share", share)
    if reserve != 0:
        scope.reserve = checks.seconds("reserve", reserve)
    if idle is not None:
        scope.idle = checks.positive_seconds("idle", idle)
        scope.reschedulable = True
    if optional is not False:
        scope.optional = checks.flag("optional", optional)
    if on_timeout is not None:
        checks.function("on_timeout", on_timeout)
        scope.on_timeout = on_timeout
    return Budget(scope)


def detached(seconds: Seconds | None = None) -> Budget:
    """Leave the enclosing budgets, and be shielded from their cancellation: for clean-up and background work.

    Args:
        seconds: A limit for the block itself.
    """
    scope = Scope(inf if seconds is None else checks.seconds("seconds", seconds))
    scope.detached = True
    return Budget(scope)


def remaining() -> float:
    """The seconds that the innermost budget has left; ``math.inf`` outside any."""
    scope = current_scope()
    return inf if scope is None else scope.remaining


def check() -> None:
    """Raise ``BudgetExceeded`` if no time is left. For loops that never await."""
    scope = current_scope()
    if (
        scope is not None
        and (scope.reschedulable or scope.now() >= scope.deadline)
        and (blamed := scope.expired_scope())
    ):
        raise blamed.error()


def heartbeat(done: float | None = None, total: float | None = None, *, partial: object = NOTHING) -> None:
    """Say that the work is alive, which resets every enclosing ``idle`` timer.

    Args:
        done: How much of the innermost step or named budget is finished, in any unit.
        total: How much there is in all, in the same unit.
        partial: A result so far, for ``BudgetExceeded.partial`` and the step's next attempt. Do not change it later.
    """
    if done is not None:
        done = checks.number("done", done)
    if total is not None:
        total = checks.number("total", total)
    scope = current_scope()
    if scope is None:
        return
    beat(scope, done, total, partial)
    # A stray thread must not overwrite what its retry has offered since.
    if partial is not NOTHING and scope.call is not None and not (scope.internal and scope.reason):
        scope.call.offer(partial)


def beat(scope: Scope, done: float | None = None, total: float | None = None, partial: object = NOTHING) -> None:
    """A heartbeat in ``scope`` whose ``partial`` reaches errors, but not the step's ``last_partial()``."""
    if scope.internal and scope.reason:
        return  # Abandoned work keeps nothing alive.
    has_progress = done is not None or total is not None
    budget: Scope | None = scope
    while budget is not None:
        if budget.idle is not None:
            budget.last_beat = max(budget.last_beat, budget.now())
        if partial is not NOTHING:
            budget.partial = partial
        if has_progress:
            if budget.progress is None:
                budget.progress = Progress()
            budget.progress.report(budget.elapsed, done, total)
            if budget.attempt_limit is not None and budget.ended is None:
                budget.reschedule(budget.attempt_limit.revise(budget.elapsed, done, total))
            has_progress = budget.name is None
        if budget.on_beat is not None:
            budget.on_beat(done, total, partial)
        budget = budget.parent


def _step_frame() -> CallContext | None:
    scope = current_scope()
    frame = None if scope is None else scope.call
    while frame is not None and not frame.is_step:
        frame = frame.parent
    return frame


def last_partial() -> Any:
    """What this step's previous attempt, or its interrupted earlier run, last offered; else ``None``."""
    frame = _step_frame()
    return None if frame is None else frame.last_partial


def idempotency_key() -> str:
    """A key for this call of this step that stays the same across its attempts and resumes."""
    frame = _step_frame()
    if frame is None:
        raise RuntimeError("idempotency_key() must be called inside a step")
    return frame.idempotency_key()


def cleanup(callback: Callable[..., object], *args: object, timeout: Seconds = 5) -> None:
    """Have a function called when this attempt of this step ends, however it ends.

    Callbacks run last first, shielded from cancellation. A callback that fails is logged.

    Args:
        callback: A plain or async function.
        *args: Its arguments.
        timeout: How long it may take.
    """
    checks.function("callback", callback)
    entry = Cleanup(callback, args, checks.positive_seconds("timeout", timeout))
    frame = _step_frame()
    if frame is None:
        raise RuntimeError("cleanup() must be called inside a step")
    frame.add_cleanup(entry)
