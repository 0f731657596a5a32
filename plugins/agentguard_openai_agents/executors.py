"""Sends the calls of shell tools and custom tools through the guard."""

import copy
from collections.abc import Callable
from typing import Any

from agents import CustomTool, LocalShellTool, ShellResult, ShellTool, Tool

from agentguard import AgentGuardError
from agentguard.agents import AgentGuard, Form, NoResult, abandonable


def _save(result: Any) -> tuple[bool, object]:
    if isinstance(result, Exception):
        return True, str(result) or type(result).__name__
    return False, result if isinstance(result, ShellResult) else str(result)


_RESULT = Form(_save, lambda saved: RuntimeError(saved[1]) if saved[0] else saved[1], types=[ShellResult])


def guard_executor(guard: AgentGuard, tool: Tool) -> Tool:
    """A guarded copy. Any other kind of tool is returned as it is."""

    async def call(function: Callable[..., Any], args: tuple[Any, ...], call_id: str, **arguments: Any) -> Any:
        async def run() -> Any:
            try:
                return await abandonable(function)(*args)
            except Exception as error:
                if isinstance(error, AgentGuardError) or isinstance(tool, LocalShellTool):
                    raise
                return error  # The SDK will show it to the model, so it is journaled like a result.

        result = await guard.call_tool(tool.name, function, arguments, call_id=call_id, run=run, form=_RESULT)
        if isinstance(result, Exception):
            raise result
        return result.text if isinstance(result, NoResult) else result

    guarded: Any = copy.copy(tool)
    if isinstance(tool, CustomTool):
        invoke = tool.on_invoke_tool
        guarded.on_invoke_tool = lambda context, text: call(invoke, (context, text), context.tool_call_id, input=text)
    elif isinstance(tool, ShellTool | LocalShellTool) and (executor := tool.executor) is not None:
        field = "commands" if isinstance(tool, ShellTool) else "command"
        guarded.executor = lambda request: call(
            executor, (request,), request.data.call_id, **{field: getattr(request.data.action, field)}
        )
    else:
        return tool
    return guarded  # type: ignore[no-any-return]
