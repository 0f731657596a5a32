"""``Guard``."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, Unpack

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from agentguard.agents import AgentGuard, GuardOptions, abandonable
from agentguard_langchain.models import call_model
from agentguard_langchain.tools import abandonable_tool, call_tool

T = TypeVar("T")


class Guard(AgentMiddleware[Any, Any, Any]):
    """Holds the agent to the current budget, keeping ``reserve`` for its answer, and journals it in the current run.

    For a graph of your own, use ``tool_node`` and ``call_model``.
    """

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        super().__init__()
        self._guard = AgentGuard(**options)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        return await call_model(self._guard, request, handler)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return _wait_for(call_model(self._guard, request, abandonable(handler)))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if (tool := request.tool) is None:
            return await handler(request)
        return await call_tool(self._guard, request, lambda: handler(request.override(tool=abandonable_tool(tool))))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        if request.tool is None:
            return handler(request)
        return _wait_for(call_tool(self._guard, request, lambda: abandonable(handler)(request)))

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """A LangGraph ``ToolNode`` whose calls are guarded. ``options`` are the node's own."""
        return ToolNode(tools, wrap_tool_call=self.wrap_tool_call, awrap_tool_call=self.awrap_tool_call, **options)

    async def call_model(
        self, model: BaseChatModel, messages: Sequence[Any], *, tools: Sequence[Any] = ()
    ) -> AIMessage:
        """A guarded model call, for a graph's own node. Pass ``tools`` here, unbound, so that they can be withdrawn."""
        if not isinstance(model, BaseChatModel):
            raise TypeError("model must be a chat model with no tools bound to it: pass them as tools=")

        async def handler(request: ModelRequest[Any]) -> ModelResponse[Any]:
            bound = model.bind_tools(request.tools) if request.tools else model
            return ModelResponse([await bound.ainvoke(request.messages)])

        conversation: Any = convert_to_messages(messages)
        request: ModelRequest[Any] = ModelRequest(model=model, messages=conversation, tools=list(tools))
        reply = (await call_model(self._guard, request, handler)).result[0]
        assert isinstance(reply, AIMessage)
        return reply


def _wait_for(call: Coroutine[Any, Any, T]) -> T:
    """For ``invoke``: the real call runs in a thread that can be abandoned, while a loop here keeps the time."""

    def run() -> T:
        # With a factory, the thread's current event loop is left as it was.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(call)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A notebook, say.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, run).result()
    return run()
