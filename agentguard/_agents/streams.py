"""A model call's pieces as an async iterator."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

from agentguard._runtime.loop import running_loop

Item = TypeVar("Item")
Reply = TypeVar("Reply")

CLOSE_GRACE = 1.0


class ModelStream(Generic[Item, Reply]):
    """A model call's pieces as an async iterator, and as an async context manager that closes it.

    No budget of the call is open in the consumer, and a slow consumer does not hold the model up.

    Args:
        produce: Runs in a task of its own. It is given a function to call with each item.

    Attributes:
        reply: What ``produce`` returned, once the items have ended.
    """

    reply: Reply

    def __init__(self, produce: Callable[[Callable[[Item], None]], Awaitable[Reply]]) -> None:
        self._loop = loop = running_loop()
        self._produce = produce
        self._items: deque[Item] = deque()
        self._error: BaseException | None = None
        self._scope = loop.scope()
        self._changed = loop.flag()
        self._done = loop.flag()
        loop.spawn(self._run)

    async def _run(self) -> None:
        try:
            with self._scope:
                self.reply = await self._produce(self._send)
        except BaseException as error:
            self._error = error
        self._done.set()
        self._changed.set()

    def _send(self, item: Item) -> None:
        self._items.append(item)
        self._changed.set()

    async def ready(self) -> None:
        """Wait for the next item or the end. Raises the call's error once the items before it have been taken."""
        while not self._items and not self._done.is_set():
            self._changed = self._loop.flag()
            await self._changed.wait()
        if not self._items and self._error is not None:
            error, self._error = self._error, None
            raise error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        await self.ready()
        if not self._items:
            raise StopAsyncIteration
        return self._items.popleft()

    async def aclose(self) -> None:
        """Cancel the call if it is still running, and drop the items that have not been taken."""
        self._items.clear()
        if not self._done.is_set():
            self._scope.cancel()
            await self._loop.wait(self._done, CLOSE_GRACE, shielded=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
