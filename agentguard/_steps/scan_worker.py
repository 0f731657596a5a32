"""How a step that a scan calls, directly or through a lambda or a decorator, tells the scan how it ended."""

from agentguard._base.errors import CheckpointError, OutcomeUnknown
from agentguard._budgets import reports
from agentguard._budgets.context import CallContext, InnerContext
from agentguard._budgets.scope import Scope
from agentguard._steps.attempt import Attempt
from agentguard._steps.options import Spec


class Unstated(CheckpointError, ValueError):
    pass


def require_stated(spec: Spec) -> None:
    if spec.options.get("idempotent") is None:
        raise Unstated(
            f"in a resumable run, scan needs step {spec.name!r} to say idempotent=True or idempotent=False: "
            "that decides whether the items it cuts off are run again"
        )


class ScanWorker(InnerContext):
    """The context of one of a scan's concurrent workers."""

    out_of_time = False
    """Whether a step has stopped because of the scan's deadline, not a limit of its own."""
    unknown: OutcomeUnknown | None = None
    """Set if the current item was cut off in the middle of an effect."""

    def __init__(self, parent: CallContext | None, scope: Scope) -> None:
        super().__init__(parent)
        self.scope = scope

    def call_fell_short(self, attempt: Attempt) -> None:
        """A call has failed, been cut off or degraded."""
        scope = attempt.scope
        cut = attempt.time_left <= 0 or (scope and scope.ended is not None and reports.ending(scope).cause == "parent")
        if cut and attempt.outer is not None and attempt.outer.deadline >= self.scope.deadline:
            self.out_of_time = True
        if attempt.journaled is not None:
            if attempt.journaled.unsettled:
                self.unknown = attempt.journaled.outcome_unknown()
        elif attempt.spec.options.get("idempotent") is False and scope and attempt.performed and not scope.refused:
            name = attempt.spec.name
            self.unknown = OutcomeUnknown(
                f"step {name!r} was cut off: its effect may or may not have happened", step=name
            )
