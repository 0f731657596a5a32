"""Sends each function tool's calls through the guard."""

import copy
import functools
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

from agents import Agent, FunctionTool, Tool, Usage, function_tool
from agents.function_schema import function_schema
from agents.tool import ToolOriginType, get_function_tool_origin
from agents.tool_context import ToolContext

from agentguard.agents import AgentGuard, NoResult, abandonable
from agentguard_openai_agents import history, runner, saving
from agentguard_openai_agents.executors import can_see, guard_executor

_ORIGINAL = "agentguard_original"


class _Paused(Exception):
    """An agent tool is waiting for an approval, so what it returned is not its result."""


class _Escaping(BaseException):
    """Carries an error to the guard past the SDK, which would turn it into a message before any retry."""


def unguarded(tool: Tool) -> Tool:
    original: Tool = getattr(tool, _ORIGINAL, tool)
    return original


def guard_tool(guard: AgentGuard, tool: Tool, adopt: Callable[[Agent[Any]], Agent[Any]]) -> Tool:
    if hasattr(tool, _ORIGINAL):
        return tool
    guarded = _guard_function(guard, tool, adopt) if isinstance(tool, FunctionTool) else guard_executor(guard, tool)
    if guarded is not tool:
        setattr(guarded, _ORIGINAL, tool)
    return guarded


def _guard_function(guard: AgentGuard, tool: FunctionTool, adopt: Callable[[Agent[Any]], Agent[Any]]) -> FunctionTool:
    function = getattr(tool, "__wrapped__", None)
    handles = functools.partial(guard.handles, tool.qualified_name, function)
    inner = tool if function is None else _around(tool, _letting_errors_out(function, handles))
    origin = get_function_tool_origin(tool)
    is_agent = origin is not None and origin.type == ToolOriginType.AGENT_AS_TOOL
    result_form = saving.result_form(tool, function)

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        ran, delegation, form = False, None, result_form
        if is_agent:
            around = known.tallies if (known := history.current.get()) else []
            delegation = runner.Delegation(adopt, [Usage(), *around])
            form = saving.with_usage(form, delegation.tallies[0], [context.usage, *around])

        async def run() -> Any:
            nonlocal ran
            ran = True
            runner.delegation.set(delegation)  # The call has a task, and so a context, of its own.
            try:
                result = await inner.on_invoke_tool(context, arguments)
            except _Escaping as escaping:
                error = escaping.args[0]
            else:
                if delegation and delegation.result and delegation.result.interruptions:
                    raise _Paused(result)
                return result
            raise error

        try:
            result = await guard.call_tool(
                tool.qualified_name,
                function,
                _parsed(arguments),
                call_id=context.tool_call_id,
                run=run,
                key=lambda: arguments,
                form=form,
                control_flow=(_Paused,),
                seen=can_see,
                guarded_agent=is_agent,
            )
        except _Paused as paused:
            return paused.args[0]
        is_replayed_error = not ran and isinstance(result, str) and tool.output_json_schema and not _parsed(result)
        if tool.output_json_schema is not None and (isinstance(result, NoResult) or is_replayed_error):
            await _excuse_from_schema(context)
        return result.text if isinstance(result, NoResult) else result

    if function is not None and callable(tool.needs_approval):
        # The SDK shows an approval rule only arguments that validation leaves unchanged, and needs the signature.
        return _around(tool, _with_signature_of(function, invoke))
    guarded = copy.copy(tool)
    guarded.on_invoke_tool = invoke
    return guarded


def _parsed(arguments: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return {}  # The tool will tell the model what is wrong.


def _around(tool: FunctionTool, function: Callable[..., Any]) -> FunctionTool:
    """``tool``, with all its settings, calling another function."""
    made = function_tool(
        function, name_override=tool.name, use_docstring_info=False, strict_mode=tool.strict_json_schema
    )
    changed = copy.copy(tool)
    changed.on_invoke_tool = made.on_invoke_tool
    return copy.copy(changed)  # Copying binds the invoker to the copy, and so to the tool's own error handling.


def _described_as(wrapper: Any, function: Callable[..., Any], parameters: list[inspect.Parameter]) -> Any:
    wrapper.__signature__ = inspect.Signature(parameters)
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    wrapper.__name__ = getattr(function, "__name__", type(function).__name__)
    return wrapper


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    hints = get_type_hints(function if inspect.isroutine(function) else type(function).__call__, include_extras=True)
    parameters = inspect.signature(function).parameters.values()
    return [each.replace(annotation=hints.get(each.name, each.annotation)) for each in parameters]


def _letting_errors_out(function: Callable[..., Any], guard_handles: Callable[[Exception], bool]) -> Any:
    # The SDK would run a plain function in the loop's executor, whose threads block exit.
    call = function if inspect.iscoroutinefunction(function) else abandonable(function)

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return await call(*args, **kwargs)
        except Exception as error:
            if not guard_handles(error):
                raise
            raise _Escaping(error) from None

    return _described_as(wrapper, function, _parameters(function))


def _with_signature_of(function: Callable[..., Any], invoke: Callable[..., Any]) -> Any:
    async def wrapper(context: ToolContext[Any], /, *args: Any, **kwargs: Any) -> Any:
        return await invoke(context, context.tool_arguments)

    parameters = _parameters(function)
    described = _described_as(lambda: None, function, parameters)
    takes_context = function_schema(described, use_docstring_info=False, strict_json_schema=False).takes_context
    context = inspect.Parameter("agentguard_context", inspect.Parameter.POSITIONAL_ONLY, annotation=ToolContext[Any])
    return _described_as(wrapper, function, [context, *parameters[takes_context:]])


async def _excuse_from_schema(context: ToolContext[Any]) -> None:
    """The SDK lets a result differ from the tool's output schema only if its own handler has dealt with an error."""

    async def no_result() -> None:
        raise TimeoutError

    await function_tool(no_result).on_invoke_tool(context, "{}")
