"""An event loop on a thread of its own, through which blocking callers use an async client."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class _DaemonThreads(ThreadPoolExecutor):
    """For name look-ups. The usual pool refuses work once the interpreter exits, which is when history is flushed."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, name="agentguard-s3-lookup", daemon=True).start()
        return future


class LoopThread:
    def __init__(self, client: object) -> None:
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_default_executor(_DaemonThreads())
        self._calls: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._run, args=(client,), name="agentguard-s3", daemon=True)
        self._thread.start()

    def _run(self, client: object) -> None:
        # The client must stay usable for every exit handler, so none of them can close it. While this frame holds it,
        # it is not collected at exit either, where it would complain that it was left open.
        self._loop.run_forever()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        call = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    def stop(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Let the calls in progress end, then clean up and end the thread."""
        for call in self._calls.copy():
            call.exception()
        try:
            self.submit(clean_up()).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def for_each(work: Callable[[Any], Awaitable[T]], items: list[Any], *, at_once: int) -> list[T]:
    """Return the results in order. The first failure ends the rest, so that a dead server costs one timeout."""
    if len(items) == 1:
        return [await work(items[0])]
    results: dict[int, T] = {}
    waiting = enumerate(items)

    async def worker() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(at_once, len(items))):
                workers.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[index] for index in range(len(items))]
