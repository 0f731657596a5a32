"""Runs the callbacks that ``cleanup()`` registered."""

import logging

import anyio

from agentguard._budgets.api import detached
from agentguard._budgets.context import CallContext, Cleanup
from agentguard._budgets.handle import scope_of
from agentguard._runtime.loop import running_loop
from agentguard._steps.plain import call_hook


async def run_cleanups(name: str, cleanups: list[Cleanup]) -> None:
    """Run them in a task of their own: ``task.cancel()`` passes through a shield, and ``gather`` repeats it."""
    clock = running_loop()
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
    scope = scope_of(detached(cleanup.timeout))
    # Outside the run: a step that cleans up must run for each attempt, not be replayed.
    scope.call = CallContext()
    scope.call.cleanups = others
    try:
        with scope:
            await call_hook(cleanup.callback, *cleanup.args)
    except BaseException:
        logging.getLogger("agentguard").exception("a clean-up of step %r failed", name)
