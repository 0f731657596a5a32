"""The server's side: each tool runs under its caller's time, and its timeout is an answer."""

import math
from datetime import timedelta
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import RunVar
from mcp import MCPError
from mcp.server import CallNext, HandlerResult, MCPServer, OutgoingMiddleware, ServerRequestContext
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.types import CallToolResult, Result, TextContent

import agentguard as ag
from agentguard.budgets import leave_caller, read_caps, spend_report
from agentguard_mcp.meta import CAPS_KEY, SPENT_KEY, seconds_in
from agentguard_mcp.progress import Relay

MAX_NAMES = 1000
"""Tool names come from the client and end up in metrics, so only this many are kept apart."""
LONGEST_NAME = 128
MAX_SPARE_THREADS = 1000

_spare_threads: RunVar[int] = RunVar("agentguard_mcp.spare_threads", 0)


async def _run_tool(call_next: CallNext, context: ServerRequestContext[Any, Any]) -> HandlerResult:
    result = await call_next(context)
    if isinstance(result, dict) and result.get("isError"):
        ag.check()  # A tool that saw the expiry first has raised it, and mcp's error for that does not say why.
    return result


def _positive(option: str, value: float | timedelta | None) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else math.inf if value is None else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{option} must be a number of seconds or a timedelta, not {type(value).__name__}")
    if not seconds > 0:
        raise ValueError(f"{option} must be above zero, not {value!r}")
    return seconds


class ServerGuard:
    def __init__(self, max_seconds: float | timedelta | None, idle: float | timedelta | None) -> None:
        self.max_seconds = _positive("max_seconds", max_seconds)
        idle = None if idle is None else _positive("idle", idle)
        # No span: mcp makes one for the call.
        self.step = ag.step(_run_tool, idle=idle, isolate="task", span=False)
        self.names: set[str] = set()

    def _step_name(self, tool: object) -> str:
        if not isinstance(tool, str) or not 0 < len(tool) <= LONGEST_NAME:
            return "tool"
        if len(self.names) < MAX_NAMES:
            self.names.add(tool)
        return tool if tool in self.names else "tool"

    async def __call__(self, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        if ctx.method != "tools/call":
            return await call_next(ctx)
        name = self._step_name((ctx.params or {}).get("name"))
        given = seconds_in(ctx.meta)
        step = self.step.with_options(name=name, timeout=min(given, self.max_seconds))
        received = (ctx.meta or {}).get(CAPS_KEY)
        caps: dict[str, Any] = read_caps(received)
        budget = ag.budget(**caps)
        cut_off = False
        try:
            with budget:
                leave_caller(budget)  # A server in its caller's process is no part of the caller's step or run.
                result = await _with_progress(step, budget, ctx, call_next)
        except ag.BudgetExceeded as error:
            cut_off, result = True, self._timed_out(error, given)
        except ag.SpendExceeded as error:
            result = CallToolResult(content=[TextContent(type="text", text=_spend_text(error))], is_error=True)
        except MCPError as error:
            if received is not None and isinstance(data := error.data or {}, dict):
                error.error.data = {**data, SPENT_KEY: spend_report(budget)}
            raise
        except anyio.get_cancelled_exc_class():
            cut_off = True
            raise
        finally:
            _replace_stray_threads(cut_off)
        # What a tool costs is told only to a client that asks.
        return result if received is None else _with_meta(result, {SPENT_KEY: spend_report(budget)})

    def _timed_out(self, error: ag.BudgetExceeded, given: float) -> CallToolResult:
        whose = {given: "the caller's", self.max_seconds: "the server's"}.get(error.limit, "its own")
        return CallToolResult(content=[TextContent(type="text", text=_timeout_text(error, whose))], is_error=True)


def _timeout_text(error: ag.BudgetExceeded, whose: str) -> str:
    if error.reason == "deadline":
        why = f"{whose} limit of {error.limit:.3g} s ran out"
    else:
        why = f"it showed no sign of life for {error.limit:.3g} s"
    return f"The tool timed out after {error.elapsed:.3g} s: {why}. It may have done part of its work."


def _spend_text(error: ag.SpendExceeded) -> str:
    return f"The tool ran out of {error.unit}: its cap was {error.limit:g}. It may have done part of its work."


def _with_meta(result: HandlerResult, entries: dict[str, Any]) -> HandlerResult:
    if isinstance(result, dict):
        return {**result, "_meta": {**(result.get("_meta") or {}), **entries}}
    if isinstance(result, Result):
        return result.model_copy(update={"meta": {**(result.meta or {}), **entries}})
    return result


def explain_own_timeouts(server: MCPServer[Any]) -> None:
    """``MCPServer`` takes the expiry of a tool's own step or budget for a crash, and hides it from middleware."""
    call_tool = server.call_tool

    async def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return await call_tool(*args, **kwargs)
        except UnexpectedToolError as error:
            if isinstance(error.__cause__, ag.BudgetExceeded):
                raise ToolError(_timeout_text(error.__cause__, "its own")) from error.__cause__
            if isinstance(error.__cause__, ag.SpendExceeded):
                raise ToolError(_spend_text(error.__cause__)) from error.__cause__
            raise

    server.call_tool = explained  # type: ignore[method-assign]


async def _with_progress(
    step: Any, budget: ag.Budget, ctx: ServerRequestContext[Any, Any], call_next: CallNext
) -> HandlerResult:
    relay = Relay(budget, ctx.session.report_progress)
    result: HandlerResult = None
    failure = None
    async with anyio.create_task_group() as group:
        group.start_soon(relay.run)
        try:
            result = await OutgoingMiddleware(relay.outgoing)(ctx, partial(step, call_next))
        except Exception as error:  # The group would wrap it, and mcp would not know its own errors.
            failure = error
            group.cancel_scope.cancel()
        relay.stop()
    if failure is not None:
        raise failure
    await relay.flush()
    return result


def _replace_stray_threads(cut_off: bool) -> None:
    """Widen anyio's thread limiter by the threads that abandoned sync tools may still hold.

    mcp runs those tools, and reads stdin, under that limiter: 40 hung ones would leave the server deaf.
    """
    before = _spare_threads.get()
    if before or cut_off:
        limiter = anyio.to_thread.current_default_thread_limiter()
        spare = min(before + cut_off, limiter.borrowed_tokens, MAX_SPARE_THREADS)
        limiter.total_tokens += spare - before
        _spare_threads.set(spare)
