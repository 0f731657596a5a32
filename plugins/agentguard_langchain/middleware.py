"""``Guard``."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, Unpack, overload

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, ensure_config
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from agentguard.agents import AgentGuard, GuardOptions, abandonable
from agentguard.runs import mark_waiting
from agentguard_langchain import fallbacks, runnables
from agentguard_langchain.conversation import Handler, LangChainConversation
from agentguard_langchain.tools import abandonable_tool, call_tool

T = TypeVar("T")


class Guard(AgentMiddleware[Any, Any, Any]):
    """Holds a LangChain agent to the current budget and its caps, and saves its calls in the current run.

    List it last. For a graph of your own, use ``tool_node`` and ``call_model``.

    Args:
        **options: See ``agentguard.agents.GuardOptions``. A ``backup`` is a chat model, or a name such as
            ``"openai:gpt-5"``.
    """

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        super().__init__()
        self._guard = AgentGuard(**options)
        self._guard.convert_backups(_as_model)
        fallbacks.install()

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        return await self._reply_to(self._call_for(request, handler))

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return _wait_for(self._reply_to(self._call_for(request, abandonable(handler))))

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
        """Make a LangGraph ``ToolNode`` whose calls are guarded.

        Args:
            tools: The node's tools.
            **options: The node's own options.
        """
        return ToolNode(tools, wrap_tool_call=self.wrap_tool_call, awrap_tool_call=self.awrap_tool_call, **options)

    @overload
    async def call_model(self, model: BaseChatModel, messages: Any, *, tools: Sequence[Any] = ()) -> AIMessage: ...
    @overload
    async def call_model(self, model: Runnable[Any, T], messages: Any, *, tools: Sequence[Any] = ()) -> T: ...
    async def call_model(self, model: Runnable[Any, Any], messages: Any, *, tools: Sequence[Any] = ()) -> Any:
        """Make a guarded model call from a graph's own node, in place of ``model.ainvoke(messages)``.

        Args:
            model: A chat model, also after ``bind_tools``, ``with_structured_output`` or ``with_fallbacks``, or in a
                chain with a prompt or a parser.
            messages: Whatever ``model.ainvoke`` takes.
            tools: Tools to bind.

        Returns:
            What ``model.ainvoke`` would.
        """
        return await runnables.invoke(self._guard, model, messages, tools)

    def _call_for(self, request: ModelRequest[Any], handler: Handler) -> LangChainConversation:
        call = LangChainConversation(request, handler)
        call.next_model = fallbacks.next_after(request.model)
        return call

    async def _reply_to(self, call: LangChainConversation) -> ModelResponse[Any]:
        reply = await self._guard.reply_to(call)
        if call.wants_tools(reply) and ensure_config().get("configurable", {}).get("thread_id") is not None:
            # An approval interrupts the graph in a node that no middleware sees. Running the tool withdraws this.
            for wanted in getattr(reply.result[0], "tool_calls", ()):
                mark_waiting(wanted["id"] or wanted["name"], f"waiting for approval of tool {wanted['name']!r}")
        return reply


def _as_model(backup: object) -> BaseChatModel:
    model = init_chat_model(backup) if isinstance(backup, str) else backup
    if not isinstance(model, BaseChatModel):
        raise TypeError(f"backup must be a chat model with nothing bound to it, or a name, not {type(model).__name__}")
    return model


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
