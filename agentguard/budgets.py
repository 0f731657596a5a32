"""The hooks through which an adapter carries a budget across a process, a server or a queue."""

from agentguard._budgets.context import NOTHING
from agentguard._budgets.environment import child_environment
from agentguard._budgets.handle import Budget, current_budget
from agentguard._budgets.hooks import beat, cancel, cancellable, leave_caller, mark_provisional, on_heartbeat
from agentguard._budgets.meters import Spend
from agentguard._budgets.protocols import Eta
from agentguard._budgets.timings import Timing
from agentguard._runtime.process import on_fork
from agentguard._spend.charges import Loan, lend_spend, read_caps, spend_report

__all__ = [
    "NOTHING",
    "Budget",
    "Eta",
    "Loan",
    "Spend",
    "Timing",
    "beat",
    "cancel",
    "cancellable",
    "child_environment",
    "current_budget",
    "leave_caller",
    "lend_spend",
    "mark_provisional",
    "on_fork",
    "on_heartbeat",
    "read_caps",
    "spend_report",
]
