"""Runs the callbacks that ``cleanup()`` registered."""

import logging

import anyio

from agentguard.budgets.api import detached
from agentguard.budgets.clock import loop_clock
from agentguard.budgets.frames import Cleanup, Frame
from agentguard.steps.plain import call_hook


async def run_cleanups(name: str, cleanups: list[Cleanup]) -> None:
    """Run them in a task of their own: ``task.cancel()`` passes through a shield, and ``gather`` repeats it."""
    clock = loop_clock()
    done, caller = clock.flag(), clock.current_task()

    async def run_all() -> None:
        while cleanups:
            await _run_one(name, cleanups.pop(), cleanups)
        clock.cleaning_up.discard(caller)
        done.set()

    clock.cleaning_up.add(caller)
    clock.spawn(run_all)
    interruption: BaseException | None = None
    with anyio.CancelScope(shield=True):
        while not done.is_set():
            try:
                await done.wait()
            except clock.cancelled as error:
                interruption = error
    if interruption is not None:
        raise interruption


async def _run_one(name: str, cleanup: Cleanup, others: list[Cleanup]) -> None:
    scope = detached(cleanup.timeout)
    # Outside the run: a step that cleans up must run for each attempt, not be replayed.
    scope.frame = Frame()
    scope.frame.cleanups = others
    try:
        with scope:
            await call_hook(cleanup.callback, *cleanup.args)
    except BaseException:
        logging.getLogger("agentguard").exception("a clean-up of step %r failed", name)
