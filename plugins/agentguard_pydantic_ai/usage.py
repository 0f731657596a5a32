"""Keeps a run's usage totals right: requests whose replies were dropped, and sub-agents inside a replayed tool."""

import copy
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai.messages import ModelRequestAttempt, ModelResponse
from pydantic_ai.usage import RequestUsage, RunUsage

from agentguard.agents import Usage

_RUN_USAGE = TypeAdapter(RunUsage)
_DROPPED = "agentguard used the reply to another request"


def usage_of(reply: ModelResponse) -> Usage | None:
    usage, details = reply.usage, reply.usage.details
    if not usage.total_tokens:
        return None
    tier = (reply.provider_details or {}).get("service_tier")
    return Usage(
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        getattr(usage, "cache_write_1h_tokens", 0) or details.get("ephemeral_1h_input_tokens", 0),
        usage.output_reasoning_tokens or details.get("reasoning_tokens", 0),
        getattr(usage, "web_searches", 0) or details.get("web_search_requests", 0),
        tier if isinstance(tier, str) else None,
        usage.input_audio_tokens,
        usage.output_audio_tokens,
    )


def with_dropped(reply: ModelResponse, others: Sequence[Usage | None], *, streamed: bool) -> ModelResponse:
    """pydantic-ai adds the usage of a response's failed attempts to the run's, but not to that of a streamed result."""
    attempts = [
        ModelRequestAttempt(
            model_name=reply.model_name or "",
            outcome="rejected" if usage else "error",
            error=_DROPPED,
            timestamp=reply.timestamp,
            duration=timedelta(0),
            usage=_request_usage(usage) if usage and not streamed else None,
            kind="retry",
        )
        for usage in others
    ]
    for usage in filter(None, others if streamed else ()):
        reply.usage = reply.usage + _request_usage(usage)
    reply.failed_attempts = [*attempts, *(reply.failed_attempts or ())]
    return reply


def dropped_requests(reply: ModelResponse) -> int:
    return sum(attempt.error == _DROPPED for attempt in reply.failed_attempts or ())


def _request_usage(usage: Usage) -> RequestUsage:
    return RequestUsage(
        input_tokens=usage.input,
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        output_reasoning_tokens=usage.reasoning,
    )


class _Watched(RunUsage):
    """The run's own totals, which also notes what is added through it. Tools run side by side, so each has one."""

    __slots__ = ("_added", "_totals")
    _added: RunUsage
    _totals: RunUsage

    def __init__(self, totals: RunUsage, added: RunUsage) -> None:
        for name, value in (("__dict__", vars(totals)), ("_totals", totals), ("_added", added)):
            object.__setattr__(self, name, value)

    def incr(self, incr_usage: RunUsage | RequestUsage) -> None:
        self._totals.incr(incr_usage)
        self._added.incr(incr_usage)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, int):
            setattr(self._added, name, getattr(self._added, name, 0) + value - getattr(self, name, 0))
        setattr(self._totals, name, value)

    def __copy__(self) -> RunUsage:
        return copy.copy(self._totals)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._totals,)


class ToolUsage:
    """What one tool call adds to the run's usage, by running a sub-agent with ``usage=ctx.usage``."""

    def __init__(self, ctx: RunContext[Any]) -> None:
        self._ctx = ctx
        self._added = RunUsage()

    def context(self) -> RunContext[Any]:
        watched = copy.copy(self._ctx)
        watched.usage = _Watched(self._ctx.usage, self._added)
        return watched

    def save(self) -> dict[str, bytes]:
        return {"usage": _RUN_USAGE.dump_json(self._added)} if self._added.has_values() else {}

    def restore(self, saved: dict[str, Any]) -> dict[str, Any]:
        if "usage" in saved:
            self._ctx.usage.incr(_RUN_USAGE.validate_json(saved["usage"]))
        return saved
