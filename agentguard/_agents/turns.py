"""One request to the model, and the second one that is sent if the first is still silent when the reserve begins."""

from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

import anyio

from agentguard._agents import messages
from agentguard._budgets.api import beat
from agentguard._budgets.context import NOTHING
from agentguard._budgets.scope import Scope, current_scope
from agentguard._isolation.tasks import run_in_task
from agentguard._runtime.loop import find_loop, running_loop
from agentguard._steps.attempt import Attempt

SLACK = 0.02
"""Timers may fire a little early, and no tool is worth starting with less than this."""


def only_reserve_left(left: float, reserve: float) -> bool:
    return left <= reserve + SLACK


class Turn:
    """What to put in one request to the model.

    ``note`` goes after the last message, in this request only; it is None with no deadline. If ``final``, offer
    no tools.
    """

    def __init__(self, left: float, reserve: float) -> None:
        self.final = only_reserve_left(left, reserve)
        self.note: str | None = None
        if left != inf:
            self.note = messages.final_note(left) if self.final else messages.time_note(left, reserve)
        self._requests: Requests | None = None
        self._text = ""

    def __repr__(self) -> str:
        return f"<Turn final={self.final} note={self.note!r}>"

    def progress(self, text: str = "") -> bool:
        """Say that a piece of the reply has arrived, from any thread. Show it only if this returns true.

        The model is then not asked again, ``idle`` starts over, and the text so far is the partial result.
        """
        requests = self._requests
        if requests is None:
            return True
        if not requests.choose(self):
            return False
        self._text += text
        beat(requests.scope, partial=self._text or NOTHING)
        return True


class Requests:
    """The requests of one attempt. The first is not cut when the second starts: it may be about to answer."""

    def __init__(self, ask: Callable[[Turn], Awaitable[Any]], outer: Scope | None, reserve: float) -> None:
        scope = current_scope()
        assert scope is not None
        self.scope = scope
        self._ask = ask
        self._outer = outer
        self._reserve = reserve
        self._clock = running_loop()
        self._running: dict[Turn, anyio.CancelScope] = {}
        self._chosen: list[Turn] = []
        self._outcome: tuple[Any, Exception | None] | None = None

    def choose(self, turn: Turn) -> bool:
        """The first turn to show something is the one whose reply counts."""
        if not self._chosen:
            self._chosen.append(turn)
            if isinstance(self.scope.call, Attempt):
                self.scope.call.repeatable = False  # A retry would show the same pieces again.
            if find_loop() is self._clock:
                self._drop_others()
            else:
                self._clock.call_soon(self._drop_others)
        return self._chosen[0] is turn and self.scope.ended is None

    def _drop_others(self) -> None:
        for turn, scope in self._running.items():
            if turn is not self._chosen[0]:
                scope.cancel()

    def _left(self) -> float:
        return inf if self._outer is None else self._outer.remaining

    async def reply(self, first: Turn | None, ask_again: bool, wants_tools: Callable[[Any], bool] | None) -> Any:
        first = first or Turn(self._left(), self._reserve)
        if first.final or first.note is None or not self._reserve or not ask_again:
            return await self._send(first)
        async with anyio.create_task_group() as group:
            group.start_soon(self._ask_again, group.cancel_scope)
            await self._compete(first, group.cancel_scope, wants_tools)
        assert self._outcome is not None
        reply, error = self._outcome
        if error is not None:
            raise error
        return reply

    async def _send(self, turn: Turn) -> Any:
        turn._requests = self
        return await run_in_task(self._ask, (turn,), {})

    async def _ask_again(self, everything: anyio.CancelScope) -> None:
        # In a loop, as a learned deadline may move.
        while not only_reserve_left(self._left(), self._reserve):
            await anyio.sleep(self._left() - self._reserve)
        if not self._chosen:
            await self._compete(Turn(self._left(), self._reserve), everything, None)

    async def _compete(
        self, turn: Turn, everything: anyio.CancelScope, wants_tools: Callable[[Any], bool] | None
    ) -> None:
        reply, error = None, None
        with anyio.CancelScope() as self._running[turn]:
            try:
                reply = await self._send(turn)
            except Exception as failure:
                error = failure
        if self._running.pop(turn).cancel_called:
            return
        if self._running and turn not in self._chosen:
            if error is not None or (wants_tools is not None and wants_tools(reply)):
                return  # The other may still give an answer.
        elif self._chosen and self._chosen[0] is not turn:
            return
        if self._outcome is None:
            self._outcome = reply, error
            everything.cancel()
