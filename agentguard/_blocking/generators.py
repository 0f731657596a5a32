"""A plain generator as an async one, so that the rules for streams serve both."""

import functools
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing, suppress
from typing import ParamSpec, TypeVar

from agentguard._budgets.blocking_loop import drive
from agentguard._isolation import threads
from agentguard._runtime.loop import Flag, running_loop

P = ParamSpec("P")
T = TypeVar("T")


def as_async_generator(function: Callable[P, Generator[T, None, object]]) -> Callable[P, AsyncGenerator[T, None]]:
    """The generator runs in one thread from start to end, and makes each item only when it is asked for."""

    @functools.wraps(function)
    async def stream(*args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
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
            try:
                with closing(function(*args, **kwargs)) as items:
                    for item in items:
                        drive(offer(item))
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

    return stream
