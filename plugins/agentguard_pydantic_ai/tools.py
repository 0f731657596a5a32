"""Sends each tool call through the guard."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry.trace import NoOpTracer
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolFailed
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import to_jsonable_python

from agentguard.agents import AgentGuard, Form, NoResult, in_thread
from agentguard.steps import options_of
from agentguard_pydantic_ai import saving
from agentguard_pydantic_ai.usage import ToolUsage

_CONTROL_FLOW = (ApprovalRequired, CallDeferred, SkipToolExecution)


@dataclass
class GuardedToolset(WrapperToolset[Any]):
    guard: AgentGuard

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if tool.tool_def.tool_kind in ("tool-search", "capability-load"):
            # The framework's own bookkeeping, which has to happen again in a resumed run.
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        function, has_span = _function_of(tool), not isinstance(ctx.tracer, NoOpTracer)
        if has_span and options_of(function) is not None:
            tool = _without_span(tool)

        usage = ToolUsage(ctx)

        async def run() -> Any:
            try:
                with Agent.using_thread_executor(_THREADS):
                    return await self.wrapped.call_tool(name, tool_args, usage.context(), tool)
            except (ModelRetry, ToolFailed) as message:
                return message  # The model will see it, so it is journaled like a result.

        result = await self.guard.call_tool(
            name,
            function,
            tool_args,
            call_id=ctx.tool_call_id,
            run=run,
            key=lambda: (_arguments_as_sent(ctx, tool_args), ctx.tool_call_approved),
            form=Form(
                lambda result: saving.save_result(result) | usage.save(),
                lambda saved: saving.load_result(usage.restore(saved)),
                any_record=True,
            ),
            seen=lambda call_id: any(call.tool_call_id == call_id for call in _calls_in(ctx.messages)),
            control_flow=_CONTROL_FLOW,
            span=not has_span,
        )
        if isinstance(result, NoResult):
            raise ToolFailed(result.text)  # Unlike ModelRetry, it has no allowance to use up.
        if isinstance(result, ModelRetry | ToolFailed):
            raise result
        return result


def _calls_in(messages: Sequence[ModelMessage]) -> Iterator[ToolCallPart]:
    return (call for message in messages if isinstance(message, ModelResponse) for call in message.tool_calls)


def _function_of(tool: ToolsetTool[Any]) -> Callable[..., Any] | None:
    while (source := getattr(tool, "source_tool", None)) is not None:
        tool = source
    return getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)


def _without_span(tool: Any) -> Any:
    """A tool that is a step, leaving its span to pydantic-ai."""
    if hasattr(tool, "source_tool"):
        return replace(tool, source_tool=_without_span(tool.source_tool))
    schema = tool.call_func.__self__
    if not hasattr(schema.function, "with_options") or options_of(schema.function.__wrapped__) is not None:
        return tool  # The step is behind a partial or a decorator, which its variant would lack.
    return replace(tool, call_func=replace(schema, function=schema.function.with_options(span=False)).call)


def _arguments_as_sent(ctx: RunContext[Any], validated: dict[str, Any]) -> object:
    """Validation may fill in defaults that differ each time, such as a new id."""
    reply = next((message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)), None)
    for call in reply.tool_calls if reply else ():
        if call.tool_call_id == ctx.tool_call_id:
            return call.args
    return to_jsonable_python(validated, serialize_unknown=True)


class _AbandonableThreads(Executor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # Cancelling this future cancels the wait for the thread, which makes the thread a stray.
        return asyncio.run_coroutine_threadsafe(in_thread(function, *args, **kwargs), asyncio.get_running_loop())


_THREADS = _AbandonableThreads()
