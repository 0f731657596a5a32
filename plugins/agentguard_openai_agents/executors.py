"""Sends the calls of shell, custom, patch and computer tools through the guard."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from agents import (
    ApplyPatchOperation,
    ApplyPatchResult,
    ApplyPatchTool,
    AsyncComputer,
    Computer,
    ComputerProvider,
    ComputerTool,
    CustomTool,
    LocalShellTool,
    ShellResult,
    ShellTool,
    Tool,
)

from agentguard.agents import AgentGuard, Form, NoResult, abandonable
from agentguard_openai_agents import history


def _save(result: Any) -> tuple[bool, object]:
    if isinstance(result, Exception):
        return True, str(result) or type(result).__name__
    return False, result if isinstance(result, ShellResult | ApplyPatchResult | dict | None) else str(result)


_RESULT = Form(_save, lambda saved: RuntimeError(saved[1]) if saved[0] else saved[1], [ShellResult, ApplyPatchResult])
_ACTIONS = ("click", "double_click", "drag", "keypress", "move", "scroll", "type", "wait")


def can_see(call_id: str) -> bool:
    known = history.current.get()
    return known is not None and known.can_see(call_id)


def guard_executor(guard: AgentGuard, tool: Tool) -> Tool:
    """A guarded copy. A tool that runs at the provider is returned as it is."""

    async def call(function: Callable[..., Any], args: tuple[Any, ...], call_id: str | None, **arguments: Any) -> Any:
        async def run() -> Any:
            try:
                return await abandonable(function)(*args)
            except Exception as error:
                if guard.handles(tool.name, function, error) or isinstance(tool, LocalShellTool):
                    raise
                return error  # The SDK will show it to the model, so it is journaled like a result.

        result = await guard.call_tool(
            tool.name, function, arguments, call_id=call_id, run=run, form=_RESULT, seen=can_see
        )
        if isinstance(result, Exception):
            raise result
        if isinstance(result, NoResult):
            return ApplyPatchResult("failed", result.text) if isinstance(tool, ApplyPatchTool) else result.text
        return result

    if isinstance(tool, ComputerTool):
        return replace(tool, computer=_guard_computer(guard, tool.computer))
    guarded: Any = copy.copy(tool)
    if isinstance(tool, CustomTool):
        invoke = tool.on_invoke_tool
        guarded.on_invoke_tool = lambda context, text: call(invoke, (context, text), context.tool_call_id, input=text)
    elif isinstance(tool, ShellTool | LocalShellTool) and (executor := tool.executor) is not None:
        field = "commands" if isinstance(tool, ShellTool) else "command"
        guarded.executor = lambda request: call(
            executor, (request,), request.data.call_id, **{field: getattr(request.data.action, field)}
        )
    elif isinstance(tool, ApplyPatchTool):
        guarded.editor = _GuardedEditor(tool.editor, call)
    else:
        return tool
    return guarded  # type: ignore[no-any-return]


class _GuardedEditor:
    def __init__(self, editor: object, call: Callable[..., Any]) -> None:
        self._editor = editor
        self._call = call

    def _apply(self, operation: ApplyPatchOperation) -> Any:
        described = {name: getattr(operation, name) for name in ("type", "path", "diff", "move_to")}
        return self._call(getattr(self._editor, operation.type), (operation,), operation.call_id, **described)

    create_file = update_file = delete_file = _apply


def _guard_computer(guard: AgentGuard, given: Any) -> Any:
    """``given`` is a computer, a function that makes one for each run, or a provider."""
    if isinstance(given, Computer | AsyncComputer):
        return _GuardedComputer(guard, given)

    async def create(*, run_context: Any) -> Any:
        return _GuardedComputer(guard, await _resolved(getattr(given, "create", given)(run_context=run_context)))

    def dispose(*, run_context: Any, computer: _GuardedComputer) -> Any:
        return given.dispose(run_context=run_context, computer=computer.wrapped)

    return ComputerProvider(create, dispose if getattr(given, "dispose", None) else None)


async def _resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


@AsyncComputer.register
class _GuardedComputer:
    """Each action is a tool call. A plain driver stays on the loop's thread, as some may be used from only one."""

    def __init__(self, guard: AgentGuard, wrapped: Any) -> None:
        self._guard = guard
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":
            raise AttributeError(name)
        member = getattr(self.wrapped, name)
        if name not in _ACTIONS:
            return member

        @functools.wraps(member)
        async def act(*args: Any, **kwargs: Any) -> None:
            await self._call(name, args, kwargs, can_see)  # The model learns what came of it from the screenshot.

        return act

    async def screenshot(self) -> Any:
        for _ in range(2):  # The first may have been interrupted in an earlier entry of the run.
            if not isinstance(picture := await self._call("screenshot", (), {}, lambda call_id: True), NoResult):
                return picture
        return await _resolved(self.wrapped.screenshot())  # The SDK has no result but a picture.

    async def _call(self, name: str, args: tuple[Any, ...], kwargs: Any, seen: Callable[[str], bool]) -> Any:
        known = history.current.get()

        async def run() -> Any:
            result = await _resolved(getattr(self.wrapped, name)(*args, **kwargs))
            return result if name == "screenshot" else None

        arguments = {"action": name, "args": args, **kwargs}
        call_id = None if known is None else known.computer_call
        return await self._guard.call_tool("computer", None, arguments, call_id=call_id, run=run, seen=seen)
