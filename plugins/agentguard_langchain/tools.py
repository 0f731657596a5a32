"""Sends each tool call through the guard."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest, msg_content_output
from langgraph.types import Command

from agentguard.agents import AgentGuard, Form, NoResult, abandonable, in_thread
from agentguard.runs import clear_waiting
from agentguard_langchain import saving

_RESULT = Form(saving.lower, saving.rebuild, any_record=True)


async def call_tool(guard: AgentGuard, request: ToolCallRequest, run: Callable[[], Awaitable[Any]]) -> Any:
    call = request.tool_call
    function = getattr(request.tool, "coroutine", None) or getattr(request.tool, "func", None)
    try:
        result = await guard.call_tool(
            call["name"],
            function,
            call["args"],
            call_id=call["id"],
            run=run,
            form=_RESULT,
            control_flow=(GraphBubbleUp,),
            seen=functools.partial(_is_in, request.state),
        )
    except BaseException as error:
        guard.stopped_at(call["id"] or "")
        if isinstance(error, ParentCommand) and call["id"]:  # A hand-off, which waits for nothing.
            clear_waiting(call["id"])
        raise
    if getattr(request.tool, "return_direct", False):
        guard.stopped_at(call["id"] or "")
    items = result if isinstance(result, list) and result else [result]
    if all(isinstance(item, ToolMessage | Command) for item in items):
        return result
    if isinstance(result, NoResult):
        return ToolMessage(result.text, name=call["name"], tool_call_id=call["id"], status="error")
    content: Any = msg_content_output(result)  # From a fallback, or from whoever settled the call.
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"])


def _is_in(state: Any, call_id: str) -> bool:
    messages = state.get("messages", ()) if isinstance(state, dict) else getattr(state, "messages", state)
    return isinstance(messages, list) and any(getattr(each, "tool_call_id", None) == call_id for each in messages)


def abandonable_tool(tool: BaseTool) -> BaseTool:
    """A copy that can be left behind. LangChain would run it in the loop's executor, or in a task that it awaits."""
    stand_in = tool.model_copy()
    if isinstance(tool, StructuredTool | Tool):
        if tool.coroutine is not None:
            vars(stand_in)["coroutine"] = abandonable(tool.coroutine)
            return stand_in
    elif type(tool)._arun is not BaseTool._arun:  # The method that LangChain's docs have subclasses override.  # noqa: SLF001
        vars(stand_in)["_arun"] = abandonable(tool._arun)  # noqa: SLF001
        return stand_in
    elif type(tool).ainvoke is not BaseTool.ainvoke:
        return tool
    vars(stand_in)["ainvoke"] = functools.partial(in_thread, tool.invoke)
    return stand_in
