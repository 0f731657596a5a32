"""Runs the callbacks that ``cleanup()`` registered."""

import logging

from agentguard.budgets.api import detached
from agentguard.budgets.frames import Cleanup, Frame
from agentguard.steps.plain import call_hook


async def run_cleanups(name: str, cleanups: list[Cleanup]) -> None:
    interruption: BaseException | None = None
    while cleanups:
        callback, args, timeout = cleanups.pop()
        scope = detached(timeout)
        # Outside the run: a step that cleans up must run for each attempt, not be replayed.
        scope.frame = Frame()
        scope.frame.cleanups = cleanups
        try:
            with scope:
                await call_hook(callback, *args)
        except Exception:
            logging.getLogger("agentguard").exception("a clean-up of step %r failed", name)
        except BaseException as error:
            interruption = error  # task.cancel() passes through a shield. The other callbacks still run.
    if interruption is not None:
        raise interruption
