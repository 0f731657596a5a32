"""Make an AI agent finish on time, with the best answer it has, and never lose or repeat finished work.

A **budget** says how long. A **step** says what may be retried, replaced or remembered. A **resumable run** says
under which id. Each is useful alone.
"""

import importlib
from typing import TYPE_CHECKING, Any

from agentguard import events
from agentguard._base.errors import (
    AgentGuardError,
    BreakerOpen,
    BudgetExceeded,
    CheckpointError,
    CorruptData,
    MissingExtra,
    ModelError,
    NotPerformed,
    OutcomeUnknown,
    OutputTooLarge,
    RunCancelled,
    RunLocked,
    SpendExceeded,
    StoreError,
    TooManyStrays,
    WorkerDied,
)
from agentguard._base.extras import needs_extra as needs_extra
from agentguard._base.settings import configure
from agentguard._budgets.api import (
    budget,
    check,
    cleanup,
    detached,
    heartbeat,
    idempotency_key,
    last_partial,
    remaining,
)
from agentguard._budgets.environment import inherit
from agentguard._budgets.handle import Budget
from agentguard._learning.limit import learned
from agentguard._telemetry.events import subscribe

if TYPE_CHECKING:
    from agentguard import agents as agents
    from agentguard import budgets as budgets
    from agentguard import http as http
    from agentguard import runs as runs
    from agentguard import scheduling as scheduling
    from agentguard import stores as stores
    from agentguard import sync as sync
    from agentguard import testing as testing
    from agentguard._codec.register import register_type
    from agentguard._isolation.command import run_process
    from agentguard._isolation.process.sandbox import Sandbox
    from agentguard._isolation.threads import stray_threads
    from agentguard._predictor.predictor import Predictor
    from agentguard._runs.context import branch
    from agentguard._runs.run import resumable
    from agentguard._runs.waits import sleep, wait_for
    from agentguard._spend.charges import spend
    from agentguard._steps.breaker import Breaker
    from agentguard._steps.decorator import Step, step
    from agentguard._steps.scan import ScanResult, scan
    from agentguard._telemetry.otlp import export_traces

__all__ = [
    "AgentGuardError",
    "Breaker",
    "BreakerOpen",
    "Budget",
    "BudgetExceeded",
    "CheckpointError",
    "CorruptData",
    "MissingExtra",
    "ModelError",
    "NotPerformed",
    "OutcomeUnknown",
    "OutputTooLarge",
    "Predictor",
    "RunCancelled",
    "RunLocked",
    "Sandbox",
    "ScanResult",
    "SpendExceeded",
    "Step",
    "StoreError",
    "TooManyStrays",
    "WorkerDied",
    "branch",
    "budget",
    "check",
    "cleanup",
    "configure",
    "detached",
    "events",
    "export_traces",
    "heartbeat",
    "idempotency_key",
    "last_partial",
    "learned",
    "register_type",
    "remaining",
    "resumable",
    "run_process",
    "scan",
    "sleep",
    "spend",
    "step",
    "stray_threads",
    "subscribe",
    "wait_for",
]

inherit()

# Imported on first use, so that a program pays only for the parts it has.
_LAZY = {
    "Breaker": "_steps.breaker",
    "Predictor": "_predictor.predictor",
    "Sandbox": "_isolation.process.sandbox",
    "ScanResult": "_steps.scan",
    "Step": "_steps.decorator",
    "branch": "_runs.context",
    "export_traces": "_telemetry.otlp",
    "register_type": "_codec.register",
    "resumable": "_runs.run",
    "sleep": "_runs.waits",
    "wait_for": "_runs.waits",
    "run_process": "_isolation.command",
    "scan": "_steps.scan",
    "spend": "_spend.charges",
    "step": "_steps.decorator",
    "stray_threads": "_isolation.threads",
}
_PARTS = (
    "agents",
    "budgets",
    "http",
    "prediction",
    "runs",
    "scheduling",
    "steps",
    "stores",
    "sync",
    "telemetry",
    "testing",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PARTS:
            return importlib.import_module(f"agentguard.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'agentguard' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"agentguard.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, *_PARTS]
