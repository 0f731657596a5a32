"""A plain generator as an async one, so that the rules for streams serve both."""

import contextvars
import functools
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing, suppress
from typing import ParamSpec, TypeVar

from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.context import NOTHING
from agentguard._budgets.scope import internal_scope
from agentguard._isolation import threads
from agentguard._runtime.loop import Flag, running_loop

P = ParamSpec("P")
T = TypeVar("T")


def as_async_generator(function: Callable[P, Generator[T, None, object]]) -> Callable[P, AsyncGenerator[T, None]]:
    """The generator runs in one thread from start to end, and makes each item only when it is asked for."""

    @functools.wraps(function)
    async def stream(*args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        read = _in_place if threads.runs_in_place() else _in_thread
        async with aclosing(read(functools.partial(function, *args, **kwargs))) as items:
            async for item in items:
                yield item

    return stream


async def _in_place(make: Callable[[], Generator[T, None, object]]) -> AsyncGenerator[T, None]:
    context, items = contextvars.copy_context(), make()
    try:
        while (item := await threads.call_in_place(context.run, (next, items, NOTHING), {})) is not NOTHING:
            yield item
    finally:
        with internal_scope(detached=True):
            await threads.call_in_place(context.run, (items.close,), {})


async def _in_thread(make: Callable[[], Generator[T, None, object]]) -> AsyncGenerator[T, None]:
    loop = running_loop()
    offered: list[tuple[T, Flag]] = []
    news, closed = loop.flag(), False

    async def offer(item: T) -> None:
        wanted = running_loop().flag()
        offered.append((item, wanted))
        loop.call_soon(news.set)
        await wanted.wait()
        if closed:
            raise GeneratorExit

    def produce() -> None:
        outside = contextvars.copy_context()  # A budget that spans a yield must end in the generator, not out here.
        try:
            with closing(make()) as items:
                for item in items:
                    outside.run(drive, offer(item))
        finally:
            loop.call_soon(news.set)

    threads.check_room()
    job = threads.start(produce, (), {})
    try:
        while True:
            await news.wait()
            if not offered:
                break
            (item, wanted), news = offered.pop(), loop.flag()
            yield item
            wanted.set()
    except GeneratorExit:
        # It is waiting at a yield, so it leaves at once, and its clean-up is worth waiting for.
        closed = True
        wanted.set()
        with suppress(GeneratorExit):
            await threads.finish(job)
        raise
    except BaseException:
        threads.abandon(job)
        raise
    await threads.finish(job)
