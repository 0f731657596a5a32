"""What an adapter needs to carry a budget across a server, a queue or another boundary."""

from collections.abc import Callable

from agentguard._budgets import api
from agentguard._budgets.handle import Budget, scope_of
from agentguard._budgets.scope import current_scope, internal_scope


def beat(budget: Budget, done: float | None = None, total: float | None = None) -> None:
    """Give a heartbeat to a budget that the caller need not be inside. Safe from any thread.

    Args:
        budget: The budget in which the work that is alive was started.
        done: How much of the work is finished, if that is known.
        total: How much there is in all.
    """
    api.beat(scope_of(budget), done, total)


def on_heartbeat(budget: Budget, listener: Callable[[float | None, float | None, object], object]) -> None:
    """Hear every heartbeat inside a budget. A budget has one listener.

    Args:
        budget: The budget to listen to.
        listener: Called with the heartbeat's ``done``, ``total`` and ``partial`` (``NOTHING`` if it has none), in the
            thread that gave it. It must be quick.
    """
    scope_of(budget).on_beat = listener


def cancellable() -> Budget:
    """A budget with no limit of its own, which ``cancel`` can end."""
    return Budget(internal_scope(reschedulable=True))


def cancel(budget: Budget, error: Exception) -> None:
    """Stop the work inside a budget now, as its deadline would, but not as a timeout. Safe from any thread.

    Args:
        budget: What ``cancellable()`` returned.
        error: What its block raises.
    """
    scope = scope_of(budget)
    if not scope.reschedulable:
        raise ValueError("only a budget from cancellable() can be cancelled")
    scope.cancel(error)


def leave_caller(budget: Budget) -> None:
    """Make the steps inside a budget no part of the step or run around it, as if they ran in another process.

    Args:
        budget: A budget that has just been entered.
    """
    scope_of(budget).call = None


def mark_provisional() -> None:
    """Say that the current step's result is a stand-in, as a fallback's is, so that a resumed run tries it again."""
    scope = current_scope()
    if scope is not None and scope.call is not None:
        scope.call.degrade()
