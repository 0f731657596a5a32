"""The functions that users call to make budgets and to talk to the one they are in."""

from collections.abc import Callable
from math import inf
from typing import Any

from agentguard import _options
from agentguard._errors import BudgetExceeded
from agentguard._options import Seconds
from agentguard.budgets import reports
from agentguard.budgets.frames import NOTHING, Cleanup, Frame
from agentguard.budgets.progress import Progress
from agentguard.budgets.protocols import AdaptiveLimit
from agentguard.budgets.scope import Budget, current_budget


def budget(
    seconds: Seconds | AdaptiveLimit | None = None,
    *,
    name: str | None = None,
    share: float | None = None,
    reserve: Seconds = 0,
    idle: Seconds | None = None,
    optional: bool = False,
    on_timeout: Callable[[BudgetExceeded], object] | None = None,
) -> Budget:
    """Limit a block, as ``with`` or ``async with``.

    Its deadline is the earliest of ``seconds``, ``share`` of what the enclosing budget has left, and the enclosing
    deadline less ``reserve``. ``idle`` ends it after that long without a ``heartbeat()``. Expiry calls
    ``on_timeout(error)`` and raises ``BudgetExceeded``; with ``optional`` the code after the block runs instead.
    """
    kind = type(seconds)
    if (kind is float or kind is int) and seconds >= 0:  # type: ignore[operator]
        scope = Budget(seconds + 0.0, name)  # type: ignore[operator]
    elif seconds is None:
        scope = Budget(inf, name)
    elif isinstance(seconds, AdaptiveLimit):
        if name is None:
            raise ValueError("a learned limit needs a name to be learned under: budget(learned(...), name=...)")
        scope = Budget(inf, name)
        scope.adaptive = seconds
    else:
        scope = Budget(_options.seconds("seconds", seconds), name)
    if name is not None:
        if type(name) is not str or not name:
            _options.text("name", name)
        scope.traced = True
    if share is not None:
        scope.share = _options.fraction("share", share)
    if reserve != 0:
        scope.reserve = _options.seconds("reserve", reserve)
    if idle is not None:
        scope.idle = _options.positive_seconds("idle", idle)
        scope.movable = True
    if optional is not False:
        scope.optional = _options.flag("optional", optional)
    if on_timeout is not None:
        _options.function("on_timeout", on_timeout)
        scope.on_timeout = on_timeout
    return scope


def detached(seconds: Seconds | None = None) -> Budget:
    """Leave the enclosing budgets, and be shielded from their cancellation: for clean-up and background work.

    ``seconds`` gives the block a limit of its own.
    """
    scope = Budget(inf if seconds is None else _options.seconds("seconds", seconds))
    scope.detached = True
    return scope


def remaining() -> float:
    """The seconds that the innermost budget has left; ``math.inf`` outside any."""
    scope = current_budget()
    return inf if scope is None else scope.remaining


def check() -> None:
    """Raise ``BudgetExceeded`` if no time is left. For loops that never await."""
    scope = current_budget()
    if scope is not None and (scope.movable or scope.now() >= scope.deadline) and (blamed := scope.blame()):
        raise blamed.error()


def heartbeat(done: float | None = None, total: float | None = None, *, partial: object = NOTHING) -> None:
    """Say that the work is alive, which resets every enclosing ``idle`` timer.

    ``done`` and ``total`` report the progress of the innermost step or named budget. ``partial`` offers a result so
    far, to ``BudgetExceeded.partial`` and to the step's next attempt; do not change it afterwards.
    """
    if done is not None:
        done = _options.number("done", done)
    if total is not None:
        total = _options.number("total", total)
    scope = current_budget()
    if scope is None:
        return
    beat(scope, done, total, partial)
    # A stray thread must not overwrite what its retry has offered since.
    if partial is not NOTHING and scope.frame is not None and not (scope.quiet and scope.reason):
        scope.frame.offer(partial)


def beat(scope: Budget, done: float | None = None, total: float | None = None, partial: object = NOTHING) -> None:
    """A heartbeat in ``scope`` whose ``partial`` reaches errors, but not the step's ``last_partial()``."""
    if scope.quiet and scope.reason:
        return  # Abandoned work keeps nothing alive.
    has_progress = done is not None or total is not None
    budget: Budget | None = scope
    while budget is not None:
        if budget.idle is not None:
            budget.last_beat = max(budget.last_beat, budget.now())
        if partial is not NOTHING:
            budget.partial = partial
        if has_progress:
            if budget.progress is None:
                budget.progress = Progress()
            budget.progress.report(budget.elapsed, done, total)
            reports.progressed(budget, done, total)
            has_progress = budget.name is None
        if budget.on_beat is not None:
            budget.on_beat(done, total, partial)
        budget = budget.parent


def _step_frame() -> Frame | None:
    scope = current_budget()
    frame = None if scope is None else scope.frame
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
    """Have ``callback(*args)``, plain or async, run when this attempt of this step ends, however it ends.

    Callbacks run last first, shielded from cancellation, each for at most ``timeout``. A failure is logged.
    """
    _options.function("callback", callback)
    entry = Cleanup(callback, args, _options.positive_seconds("timeout", timeout))
    frame = _step_frame()
    if frame is None:
        raise RuntimeError("cleanup() must be called inside a step")
    frame.add_cleanup(entry)
