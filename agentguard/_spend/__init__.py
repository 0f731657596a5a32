"""Tokens and dollars: what a request may cost, and holding that against the caps until it is known."""

from agentguard._spend.holds import Hold, LastTurn, cost_nothing, hold_request
from agentguard._spend.models import ModelRequest, output_floor
from agentguard._spend.tab import is_capped, spend_left
from agentguard._spend.usage import Usage

__all__ = [
    "Hold",
    "LastTurn",
    "ModelRequest",
    "Usage",
    "cost_nothing",
    "hold_request",
    "is_capped",
    "output_floor",
    "spend_left",
]
