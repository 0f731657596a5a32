"""Budgets, and the hooks through which adapters carry them across a boundary."""

from agentguard.budgets.api import (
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
from agentguard.budgets.environment import child_environment, inherit
from agentguard.budgets.frames import NOTHING
from agentguard.budgets.protocols import Eta
from agentguard.budgets.scope import Budget, current_budget
from agentguard.budgets.timings import Timing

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

inherit()
