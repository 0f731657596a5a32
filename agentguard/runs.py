"""List, inspect, settle, delete and prune resumable runs. These functions block: they are for scripts and tools."""

from agentguard._runs.admin import (
    CallInfo,
    RunInfo,
    SessionInfo,
    delete_run,
    inspect_run,
    list_runs,
    prune_runs,
    settle,
)
from agentguard._runs.run import Run, acted_on, in_run, note
from agentguard._stores.protocol import RunEntry

__all__ = [
    "CallInfo",
    "Run",
    "RunEntry",
    "RunInfo",
    "SessionInfo",
    "acted_on",
    "delete_run",
    "in_run",
    "inspect_run",
    "list_runs",
    "note",
    "prune_runs",
    "settle",
]
