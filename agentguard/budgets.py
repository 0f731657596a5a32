"""Budgets, and the hooks through which adapters carry them across a boundary."""

from agentguard._budgets.api import (
    beat,
    budget,
    check,
    cleanup,
    detached,
    heartbeat,
    idempotency_key,
    last_partial,
    remaining,
)
from agentguard._budgets.context import NOTHING
from agentguard._budgets.environment import child_environment
from agentguard._budgets.protocols import Eta
from agentguard._budgets.scope import Scope as Budget
from agentguard._budgets.scope import current_scope as current_budget
from agentguard._budgets.timings import Timing

__all__ = [
    "NOTHING",
    "Budget",
    "Eta",
    "Timing",
    "beat",
    "budget",
    "check",
    "child_environment",
    "cleanup",
    "current_budget",
    "detached",
    "heartbeat",
    "idempotency_key",
    "last_partial",
    "remaining",
]
