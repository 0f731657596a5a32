"""Typed events: what happened to the work, and what was done about it."""

from agentguard._telemetry.events import (
    Alert,
    BreakerChanged,
    Degraded,
    Drift,
    Event,
    LoopBlocked,
    Overrun,
    Retry,
    SlaRisk,
    Slow,
    Stray,
    Subscription,
    Timeout,
    subscribe,
)

__all__ = [
    "Alert",
    "BreakerChanged",
    "Degraded",
    "Drift",
    "Event",
    "LoopBlocked",
    "Overrun",
    "Retry",
    "SlaRisk",
    "Slow",
    "Stray",
    "Subscription",
    "Timeout",
    "subscribe",
]
