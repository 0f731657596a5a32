"""What the guard needs of a run."""

from agentguard._budgets.context import CallContext, RunContext
from agentguard._budgets.scope import Scope
from agentguard._steps.call import unjournaled

__all__ = ["RunContext", "forbid_retry", "not_performed", "run_of", "settle_if_acted_on", "unjournaled"]


def run_of(scope: Scope | None) -> RunContext | None:
    return None if scope is None or scope.call is None else scope.call.run


def forbid_retry(call: CallContext | None) -> None:
    if call is not None:
        call.forbid_retry()


def not_performed(call: CallContext | None) -> None:
    if call is not None:
        call.not_performed()


def settle_if_acted_on(call: object, error: Exception, saved: object) -> None: ...
