"""Runs the callbacks that ``cleanup()`` registered."""

from math import inf

from agentguard._base.logs import describe, log
from agentguard._budgets.api import detached
from agentguard._budgets.context import CallContext, Cleanup
from agentguard._budgets.handle import scope_of
from agentguard._isolation.threads import call_hook
from agentguard._runtime.loop import running_loop


async def run_cleanups(name: str, cleanups: list[Cleanup], patience: float = inf, *, inline: bool = False) -> None:
    """Run them in a task of their own: ``task.cancel()`` passes through a shield, and ``gather`` repeats it.

    The caller waits at most ``patience`` seconds. After that they go on behind it, and the loop's end waits for them.
    Those of an ``inline`` step stay in a blocking caller's thread, as the step did.
    """
    loop = running_loop()
    done, caller = loop.flag(), loop.current_task()

    async def run_all() -> None:
        while cleanups:
            await _run_one(name, cleanups.pop(), cleanups, inline)
        done.set()

    if inline and loop.blocking:
        await run_all()
        return
    loop.cleaning_up.add(caller)
    loop.spawn(run_all, outlive=True)
    give_up = loop.now() + patience
    interruption: BaseException | None = None
    try:
        while True:
            try:
                await loop.wait(done, give_up - loop.now(), shielded=True)
                break
            except loop.cancelled as error:
                interruption = error
    finally:
        loop.cleaning_up.discard(caller)
    if interruption is not None:
        raise interruption


async def _run_one(name: str, cleanup: Cleanup, others: list[Cleanup], inline: bool) -> None:
    scope = scope_of(detached(cleanup.timeout))
    # Outside the run: a step that cleans up must run for each attempt, not be replayed.
    scope.call = CallContext()
    scope.call.cleanups, scope.call.inline = others, inline
    try:
        with scope:
            await call_hook(cleanup.callback, *cleanup.args)
    except BaseException as error:
        log.error("a clean-up of step %r failed: %s", name, describe(error))
