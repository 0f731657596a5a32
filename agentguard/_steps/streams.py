"""Steps that are async generators.

The generator runs in a task of its own, as the body of an ordinary call, and hands its items over one at a time.
So its budget, its span and any scope that it holds across a ``yield`` never touch the consumer.
"""

import contextvars
import copy
import functools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing
from math import inf
from typing import Any

from agentguard._base.errors import CheckpointError
from agentguard._budgets.api import beat
from agentguard._budgets.scope import Scope, current_scope
from agentguard._budgets.timings import show
from agentguard._isolation.generators import as_async_generator
from agentguard._isolation.tasks import run_in_task
from agentguard._isolation.threads import call_hook
from agentguard._runtime.loop import running_loop
from agentguard._runtime.stand_ins import task_here
from agentguard._runtime.thread_pools import our_variables
from agentguard._steps.attempt import current_attempt
from agentguard._steps.call import call_step
from agentguard._steps.options import Spec

CLOSE_GRACE = 1.0
"""How long a consumer that leaves waits for the generator to clean up."""


class _ConsumerLeft(BaseException):
    pass


def stream_function(spec: Spec, bound: tuple[object, ...]) -> Callable[..., AsyncGenerator[object, None]]:
    async def wrapper(*args: object, **kwargs: object) -> AsyncGenerator[object, None]:
        channel = _Channel(spec)
        channel.loop.spawn(functools.partial(channel.produce, bound + args, kwargs))
        try:
            while True:
                if channel.items:
                    yield channel.items.popleft()
                elif channel.done.is_set():
                    break
                else:
                    await channel.ask()
        finally:
            await channel.close()
            channel.pass_on_trail()
        if channel.error is not None:
            raise channel.error

    return wrapper


class _Channel:
    def __init__(self, spec: Spec) -> None:
        self.loop = loop = running_loop()
        self.items: deque[object] = deque()
        self.error: BaseException | None = None
        self.done = loop.flag()
        self._spec = spec
        self._ready = loop.flag()
        self._wanted = loop.flag()
        self._scope = loop.scope()
        self._closed = False
        self.handed_over: list[object] = []
        """Kept only in a run, where they are the call's result."""
        self._to_repeat: deque[object] = deque()
        self.task = task_here(loop)
        self._before = our_variables(contextvars.copy_context())
        self._after: dict[contextvars.ContextVar[Any], object] = {}

    def pass_on_trail(self) -> None:
        """To a run, the stream is a call that its consumer made, unless the consumer has made others since."""
        for variable, value in self._after.items() if task_here(self.loop) is self.task else ():
            if variable.name == "agentguard.trail" and variable.get() is self._before.get(variable):
                variable.set(value)

    async def take(self, items: list[object]) -> None:
        self.handed_over += copy.deepcopy(items)
        self._to_repeat.extend(self.handed_over)
        for item in items:
            await self._pass(item)

    async def ask(self) -> None:
        self._ready = self.loop.flag()
        self._wanted.set()
        await self._ready.wait()

    async def close(self) -> None:
        if self.done.is_set():
            return
        self._closed = True
        if self._wanted.is_set():
            self._scope.cancel()
        self._wanted.set()  # A generator that is at a yield is closed, so that its clean-up may await.
        try:
            await self.loop.wait(self.done, CLOSE_GRACE, shielded=True)
        finally:
            self._scope.cancel()

    async def produce(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        spec = copy.copy(self._spec)
        spec.invoke, spec.consumer = self._run_generator, self
        spec.fallbacks = tuple(functools.partial(self._run_fallback, fallback) for fallback in spec.fallbacks)
        try:
            with self._scope:
                items = await call_step(spec, args, kwargs)
                if items is not self.handed_over:
                    self.items.extend(items)  # Replayed.
        except BaseException as error:
            self.error = error
        self._spec.identifier = spec.identifier
        self._after = our_variables(contextvars.copy_context())
        self.done.set()
        self._ready.set()

    async def _run_generator(self, /, *args: object, **kwargs: object) -> list[object]:
        generator = self._spec.function(*args, **kwargs)
        if self._spec.options.get("isolate") == "task":
            return await run_in_task(self._pump, (generator, self._spec.first_item), {})  # type: ignore[no-any-return]
        return await self._pump(generator, self._spec.first_item)

    async def _run_fallback(self, fallback: Callable[..., object], /, *args: object, **kwargs: object) -> list[object]:
        return await self._pump(_items_of(await call_hook(fallback, *args, **kwargs)), None)

    async def _pump(self, generator: AsyncGenerator[object, None], first_item: float | None) -> list[object]:
        scope = current_scope()
        assert scope is not None
        async with aclosing(generator):
            try:
                item = await self._first(generator, scope, first_item)
                while True:
                    try:
                        await self._hand_over(item, scope)
                    except self.loop.cancelled as cancellation:
                        # It may come from a scope inside the generator, which must be the one to catch it.
                        item = await generator.athrow(cancellation)
                    else:
                        item = await anext(generator)
            except StopAsyncIteration:
                if self._to_repeat and not current_attempt().is_fallback:
                    raise self._differs() from None
                return self.handed_over

    async def _first(self, generator: AsyncIterator[object], scope: Scope, seconds: float | None) -> object:
        if seconds is None:
            return await anext(generator)

        def give_up() -> None:
            scope.idle, scope.explanation = seconds, f"it gave no first item within {show(seconds)}"
            scope.expire("idle")

        scope.last_beat = inf  # Until then, first_item stands in for idle.
        timer = self.loop.call_at(self.loop.now() + seconds, give_up)
        try:
            return await anext(generator)
        finally:
            timer.cancel()

    async def _hand_over(self, item: object, scope: Scope) -> None:
        attempt = current_attempt()
        attempt.forbid_retry()  # A retry would hand the same items over again.
        if self._to_repeat and not attempt.is_fallback:
            if not _is_same(item, self._to_repeat.popleft()):
                raise self._differs()
            beat(scope)
            return
        if attempt.journaled is not None:
            attempt.journaled.yielded(item)
        beat(scope)
        scope.last_beat = inf  # A slow consumer is not a silent producer.
        try:
            await self._pass(item)
        finally:
            scope.last_beat = scope.now()

    def _differs(self) -> CheckpointError:
        return CheckpointError(
            f"stream {self._spec.name!r} was interrupted after its run had acted on some items, and now yields others. "
            "To read it anew and make other effects, enter the run with retry=True"
        )

    async def _pass(self, item: object) -> None:
        self.items.append(item)
        self._wanted = self.loop.flag()
        self._ready.set()
        if not self._closed:
            await self._wanted.wait()
        if self._closed:
            raise _ConsumerLeft


def _is_same(item: object, saved: object) -> bool:
    from agentguard._steps.identity import loose_digest

    return loose_digest(item) == loose_digest(saved)


async def _items_of(result: object) -> AsyncGenerator[object, None]:
    """A fallback's items if it is a generator, else its value as the one item."""
    if isinstance(result, Generator):  # It may block, and so must stay off the event loop.
        async with aclosing(as_async_generator(lambda: result)()) as items:
            async for item in items:
                yield item
    elif isinstance(result, AsyncIterable):
        async for item in result:
            yield item
    else:
        for item in result if isinstance(result, Iterator) else (result,):
            yield item
