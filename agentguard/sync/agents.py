"""The guard for a hand-written agent loop that blocks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, Unpack

from agentguard import agents
from agentguard._blocking.portal import on_loop
from agentguard._blocking.steps import as_async
from agentguard._steps.twins import async_twin
from agentguard.agents import GuardOptions, ModelInfo, NoResult, Turn

__all__ = ["AgentGuard", "GuardOptions", "ModelInfo", "NoResult", "Turn"]

Reply = TypeVar("Reply")


class AgentGuard:
    """``agentguard.agents.AgentGuard`` with calls that block. Threads may share one.

    Args:
        **options: See ``GuardOptions``.
    """

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        self._guard = agents.AgentGuard(**options)

    def turn(self) -> Turn:
        """Return the ``note`` and ``final`` of a request made now, by the time alone."""
        return self._guard.turn()

    def one_agent(self) -> AbstractContextManager[None]:
        """Return a ``with`` block for one agent's loop, at whose end a cap frees what it kept for the last turn."""
        return self._guard.one_agent()

    def call_model(
        self,
        ask: Callable[[Turn], Reply],
        messages: object,
        *,
        model: object = None,
        instructions: object = None,
        tools: Sequence[object] | None = None,
        max_output: int | None = None,
        key: Callable[[], object] | None = None,
        **options: Any,
    ) -> Reply:
        """Get the model's reply from ``ask``, from the run's journal, or from ``on_late``.

        Args:
            ask: Sends one request as its ``Turn`` says. It runs in another thread, and may be called more than once.
            messages: The conversation.
            model: The first model's name, or a ``ModelInfo``. A dollar cap needs it.
            instructions: The system prompt.
            tools: The tool definitions that ``ask`` sends.
            max_output: Your own output limit.
            key: Returns what identifies the call in a run, in place of ``messages``.
            **options: The rest of ``agentguard.agents.AgentGuard.call_model``'s.
        """
        options.update(model=model, instructions=instructions, tools=tools, max_output=max_output, key=key)
        reply: Reply = on_loop(self._guard.call_model, as_async(ask) if callable(ask) else ask, messages, **options)
        return reply

    def call_tool(
        self,
        name: str,
        function: Callable[..., Reply],
        arguments: Mapping[str, object],
        *,
        call_id: str | None = None,
        **options: Any,
    ) -> Reply | NoResult:
        """Call a tool as a step that ends before the reserve.

        Args:
            name: The tool's name, as in the guard's ``tools`` option.
            function: The tool: a plain function or a step.
            arguments: Its keyword arguments.
            call_id: The id that the model gave the call.
            **options: The rest of ``agentguard.agents.AgentGuard.call_tool``'s.

        Returns:
            The tool's result, or a ``NoResult`` to give to the model.
        """
        tool = async_twin(function) or function
        result: Reply | NoResult = on_loop(self._guard.call_tool, name, tool, arguments, call_id=call_id, **options)
        return result
