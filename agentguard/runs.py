"""Look into resumable runs, and steer them from any process. docs/steering.md shows how."""

from agentguard._runs.admin import cancel, delete_run, list_runs, match, prune_runs, retry, settle, signal
from agentguard._runs.budget_log import BudgetInfo
from agentguard._runs.context import acted_on, in_run, note
from agentguard._runs.inspection import CallInfo, RunInfo, SessionInfo, Unloaded, inspect_run
from agentguard._runs.journal import EngineRetry
from agentguard._runs.progress import RunProgress
from agentguard._runs.run import Run
from agentguard._runs.spending import CapInfo
from agentguard._runs.states import STATES, WaitInfo
from agentguard._runs.waits import clear_waiting, mark_waiting
from agentguard._stores.protocol import RunEntry

__all__ = [
    "STATES",
    "BudgetInfo",
    "CallInfo",
    "CapInfo",
    "EngineRetry",
    "Run",
    "RunEntry",
    "RunInfo",
    "RunProgress",
    "SessionInfo",
    "Unloaded",
    "WaitInfo",
    "acted_on",
    "cancel",
    "clear_waiting",
    "delete_run",
    "in_run",
    "inspect_run",
    "list_runs",
    "mark_waiting",
    "match",
    "note",
    "prune_runs",
    "retry",
    "settle",
    "signal",
]
