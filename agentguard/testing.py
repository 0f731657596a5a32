"""A virtual clock: test an hour of timeouts in milliseconds."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from math import inf
from typing import TypeVar, TypeVarTuple

import anyio.to_thread

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.scope import internal_scope
from agentguard._runtime.loop import context_for_thread, native_loop
from agentguard._runtime.process import start_thread
from agentguard._runtime.virtual_time import VirtualEventLoop

__all__ = ["run", "run_blocking"]

T = TypeVar("T")
Args = TypeVarTuple("Args")


def run(main: Callable[[*Args], Awaitable[T]], *args: *Args, patience: Seconds = 5) -> T:
    """Run an async function on an asyncio loop whose clock starts at 0 and jumps ahead whenever every task waits.

    Threads, processes and guarded requests are real, and take their real time, counted in whole quarters of a
    second. Saving a step takes no time. It can be called where an event loop is running, as in a notebook.

    Args:
        main: The async function.
        *args: Its arguments.
        patience: The real seconds after which a thread, process or request counts as hung, and the clock jumps again.

    Returns:
        What ``main`` returns.
    """
    if not callable(main):
        raise TypeError("main must be an async function: pass main, not main()")
    seconds = checks.seconds("patience", patience)
    if native_loop() is not None:
        return _in_thread(lambda: run(main, *args, patience=seconds)).result()
    loop = VirtualEventLoop(seconds)

    async def call() -> T:
        loop.watch_threads(anyio.to_thread.current_default_thread_limiter())
        return await main(*args)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(call())


def run_blocking(main: Callable[[*Args], T], *args: *Args, patience: Seconds = 5) -> T:
    """Run a plain function under the virtual clock, which jumps whenever it waits in ``agentguard.sync``.

    ``sync.sleep``, the pauses between attempts and the waits for a pool take no real time. ``time.sleep`` is real.

    Args:
        main: The function. It runs in another thread.
        *args: Its arguments.
        patience: The real seconds after which a step's thread counts as hung, and the clock jumps again.

    Returns:
        What ``main`` returns.
    """
    checks.function("main", main)

    async def call() -> Future[T]:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, VirtualEventLoop)
        ended = asyncio.Event()
        # The scope is how code in the thread finds the clock.
        with loop.real_work(False, patience=inf), internal_scope():
            outcome = _in_thread(lambda: main(*args))
            outcome.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
            await ended.wait()
        return outcome

    return run(call, patience=patience).result()


def _in_thread(function: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    start_thread("test", context_for_thread().run, call)
    return outcome
