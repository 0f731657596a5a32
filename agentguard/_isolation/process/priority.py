"""Gives the processes of low-priority steps a smaller share of the CPU."""

import os
import shutil
import sys
from contextlib import suppress

from agentguard._budgets.scope import Scope

NICENESS = 10


def is_low(scope: Scope | None) -> bool:
    return scope is not None and scope.call is not None and scope.call.priority < 0 and sys.platform != "win32"


def niced(command: list[str]) -> list[str]:
    """Through ``nice``, since a command that was lowered after its start could have children by then."""
    nice = shutil.which("nice", path=os.defpath) or shutil.which("nice")
    return command if nice is None else [nice, "-n", str(NICENESS), *command]


def lower_session(pid: int) -> None:
    """With Linux's autogroups, sessions share the CPU evenly whatever the niceness of their processes."""
    with suppress(OSError), open(f"/proc/{pid}/autogroup", "w") as file:
        file.write(str(NICENESS))
