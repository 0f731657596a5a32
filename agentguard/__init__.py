"""Make an AI agent finish on time, with the best answer it has, and never lose or repeat finished work.

A **budget** says how long. A **step** says what may be retried, replaced or remembered. A **resumable run** says
under which id. Each is useful alone.
"""

import importlib
from typing import TYPE_CHECKING, Any

from agentguard._errors import (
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
    RunLocked,
    StoreError,
    TooManyStrays,
    WorkerDied,
)
from agentguard._extras import needs_extra
from agentguard._settings import configure
from agentguard.budgets import (
    Budget,
    budget,
    check,
    cleanup,
    detached,
    heartbeat,
    idempotency_key,
    last_partial,
    remaining,
)
from agentguard.prediction.learned import learned
from agentguard.telemetry import events
from agentguard.telemetry.events import subscribe

if TYPE_CHECKING:
    from agentguard import agents as agents
    from agentguard import http as http
    from agentguard import runs as runs
    from agentguard import scheduling as scheduling
    from agentguard import stores as stores
    from agentguard import testing as testing
    from agentguard.checkpoints.resumable import resumable
    from agentguard.isolation.commands import run_process
    from agentguard.isolation.threads import stray_threads
    from agentguard.prediction.predictor import Predictor
    from agentguard.steps.breaker import Breaker
    from agentguard.steps.decorator import Step, step
    from agentguard.steps.scan import ScanResult, scan
    from agentguard.stores.codec import register_type
    from agentguard.telemetry.otlp import export_traces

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
    "RunLocked",
    "ScanResult",
    "Step",
    "StoreError",
    "TooManyStrays",
    "WorkerDied",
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
    "needs_extra",
    "register_type",
    "remaining",
    "resumable",
    "run_process",
    "scan",
    "step",
    "stray_threads",
    "subscribe",
]

# Imported on first use, so that a program pays only for the parts it has.
_LAZY = {
    "Breaker": "steps.breaker",
    "Predictor": "prediction.predictor",
    "ScanResult": "steps.scan",
    "Step": "steps.decorator",
    "export_traces": "telemetry.otlp",
    "register_type": "stores.codec",
    "resumable": "checkpoints.resumable",
    "run_process": "isolation.commands",
    "scan": "steps.scan",
    "step": "steps.decorator",
    "stray_threads": "isolation.threads",
}
_PARTS = ("agents", "http", "runs", "scheduling", "stores", "testing")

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
