"""Carries the deadline and the trace to a child process, in its environment."""

import math
import os
import time

from agentguard._budgets.api import remaining
from agentguard._budgets.scope import Scope, inherited
from agentguard._telemetry.spans import trace_headers

DEADLINE = "AGENTGUARD_DEADLINE"
"""A Unix time, not a duration, so that start-up and any programs in between are charged."""


def child_environment() -> dict[str, str]:
    """The variables that let a child process continue the current budget and trace."""
    variables = {name.upper(): value for name, value in trace_headers().items()}
    if (seconds := remaining()) != math.inf:
        variables[DEADLINE] = repr(time.time() + seconds)
    return variables


def inherit() -> None:
    """Put this whole process under the deadline that its parent gave it, if any."""
    try:
        seconds = float(os.environ[DEADLINE]) - time.time()
    except (KeyError, ValueError):
        return
    if math.isfinite(seconds):
        root = inherited[0] = Scope(max(0.0, seconds))
        root.started = root.now()
        root.deadline = root.started + root.seconds
