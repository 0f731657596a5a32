"""Sends each model call through the guard."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext
from typing import Any

from agents import Model, ModelResponse

from agentguard.agents import AgentGuard, ModelStream, Turn
from agentguard_openai_agents import events, history
from agentguard_openai_agents.conversation import Request, SdkConversation

_POSITIONAL = list(inspect.signature(Model.get_response).parameters)[1:]
_PREAMBLE = ("response.created", "response.in_progress", "response.queued")
_FAILURES = ("response.failed", "response.incomplete", "response.error", "error")
_OURS = ("get_response", "stream_response")


class _Unfinished(Exception):
    """A stream ended without a reply. Its last events tell the SDK why, and nothing is journaled."""

    def __init__(self, last_events: list[Any]) -> None:
        self.last_events = last_events
        last = last_events[-1] if last_events else None
        error = getattr(getattr(last, "response", None), "error", None) or last
        self.body = {"code": getattr(error, "code", None)}
        """Where the guard looks for an overload."""


class GuardedModel(Model):
    def __init__(self, wrapped: Model, guard: AgentGuard, agent: str) -> None:
        self.wrapped: Model = wrapped.wrapped if isinstance(wrapped, GuardedModel) else wrapped
        self._guard = guard
        self._agent = agent
        # Defaults, retry advice and clean-up stay the model's own. When a request is sent is no longer up to it.
        for name, member in vars(Model).items():
            if inspect.isfunction(member) and name not in _OURS and not name.endswith("dispatch"):
                setattr(self, name, getattr(self.wrapped, name))

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        call = SdkConversation(
            self.wrapped,
            self._agent,
            dict(zip(_POSITIONAL, args, strict=False), **kwargs),
            lambda turn, model, request: _pass_on(model.get_response, request, len(args)),
        )
        return await self._guard.reply_to(call)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async def produce(emit: Callable[[Any], None]) -> None:
            endings: list[tuple[ModelResponse, Any]] = []

            async def send(turn: Turn, model: Model, request: Request) -> ModelResponse:
                endings.append(await _relay(_pass_on(model.stream_response, request, len(args)), call, turn, emit))
                return endings[-1][0]

            call = SdkConversation(
                self.wrapped, self._agent, dict(zip(_POSITIONAL, args, strict=False), **kwargs), send
            )
            try:
                reply = await self._guard.reply_to(call)
            except _Unfinished as unfinished:
                last_events = unfinished.last_events
            else:
                ending = next((event for streamed, event in endings if streamed is reply), None)
                if ending is None:  # Replayed, or late.
                    last_events = list(events.events_of(reply, call.not_yet_shown))
                else:
                    is_plain = ending.type == "response.completed" and reply.usage.requests == 1
                    last_events = [
                        ending if is_plain else events.completed(ending.response, reply, ending.sequence_number)
                    ]
                if (known := history.current.get()) is not None and known.context is not None:
                    known.context.usage.requests += max(0, reply.usage.requests - 1)  # An event counts as one.
            for event in last_events:
                emit(event)

        async with ModelStream(produce) as stream:
            async for event in stream:
                yield event


def _pass_on(method: Callable[..., Any], request: Request, positional: int) -> Any:
    """Pass the arguments as the SDK did: a model may have other names for them."""
    names = _POSITIONAL[:positional]
    return method(*map(request.get, names), **{name: value for name, value in request.items() if name not in names})


async def _relay(
    source: Any, call: SdkConversation, turn: Turn, emit: Callable[[Any], None]
) -> tuple[ModelResponse, Any]:
    """Returns the reply and its last event, which is held back: the SDK would act on it, and it may not count."""
    held, finished_items, ending = [], [], None
    async with aclosing(source) if hasattr(source, "aclose") else nullcontext():
        async for event in source:
            if event.type == "response.incomplete":
                turn.report(event.response)
            if event.type == "response.completed" or (
                event.type == "response.incomplete" and call.was_cut_by_cap(turn, event.response)
            ):
                ending = event
                if ending.type == "response.incomplete":
                    break  # The SDK would go on to raise.
                continue
            held.append(event)
            if event.type in _FAILURES:
                break
            # A model that has only acknowledged the request is still silent, and may be asked again.
            if event.type not in _PREAMBLE:
                if turn.progress(event.delta if event.type == "response.output_text.delta" else ""):
                    for each in held:
                        emit(each)
                held.clear()
            if event.type == "response.output_item.done":
                finished_items.append(event.item)
    if ending is None:
        raise _Unfinished(held)
    return events.reply_of(ending.response, finished_items), ending
