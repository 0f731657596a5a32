"""Sends each model call through the guard."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from typing import Any

from agents import Model, ModelResponse, Usage
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import ResponseOutputMessage, ResponseOutputText
from pydantic_core import to_json

from agentguard.agents import AgentGuard, ModelStream, Turn
from agentguard_openai_agents import events, saving

_Request = dict[str, Any]

_POSITIONAL = list(inspect.signature(Model.get_response).parameters)[1:]
_PREAMBLE = ("response.created", "response.in_progress", "response.queued")
_OURS = ("get_response", "stream_response")


class _Unfinished(Exception):
    """A stream ended without a reply. Its events tell the SDK why, and nothing is journaled."""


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

    async def _call(
        self, request: _Request, send: Callable[[Turn, _Request], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        given = request["input"]
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        held_by_server = request.get("previous_response_id"), request.get("conversation_id")

        name = getattr(self.wrapped, "model", None)

        def setup() -> object:
            tools = sorted(tool.name for tool in request["tools"])
            return request["system_instructions"], tools, saving.as_json(request.get("prompt"))

        return await self._guard.call_model(
            lambda turn: send(turn, _told(request, items, turn, any(held_by_server))),
            items,
            key=lambda: (self._agent, name if isinstance(name, str) else "", saving.as_json(items), held_by_server),
            setup=setup,
            form=saving.REPLY,
            as_reply=lambda answer: _late_reply(answer, request["output_schema"]),
            wants_tools=lambda reply: any(item.type == "function_call" for item in reply.output),
            ask_again=not request.get("conversation_id"),  # Both requests would be added to it.
        )

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        request = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        return await self._call(request, lambda turn, request: _pass_on(self.wrapped.get_response, request, len(args)))

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async def produce(emit: Callable[[Any], None]) -> None:
            streamed = None

            async def send(turn: Turn, request: _Request) -> ModelResponse:
                nonlocal streamed
                streamed = await _relay(_pass_on(self.wrapped.stream_response, request, len(args)), turn, emit)
                return streamed

            with suppress(_Unfinished):
                reply = await self._call(dict(zip(_POSITIONAL, args, strict=False), **kwargs), send)
                for event in () if reply is streamed else events.events_of(reply):
                    emit(event)

        async with ModelStream(produce) as stream:
            async for event in stream:
                yield event


def _pass_on(method: Callable[..., Any], request: _Request, positional: int) -> Any:
    """Pass the arguments as the SDK did: a model may have other names for them."""
    names = _POSITIONAL[:positional]
    return method(*map(request.get, names), **{name: value for name, value in request.items() if name not in names})


def _told(request: _Request, items: list[Any], turn: Turn, held_by_server: bool) -> _Request:
    if turn.note is None:
        return request
    if not held_by_server:
        request = request | {"input": [*items, {"role": "user", "content": turn.note}]}
    elif turn.final:
        # The server would keep an item for good, and instructions that change in each turn would spoil its cache.
        request = request | {"system_instructions": f"{request['system_instructions'] or ''}\n\n{turn.note}".lstrip()}
    if turn.final:
        settings = replace(request["model_settings"], tool_choice=None, parallel_tool_calls=None)
        request = request | {"tools": [], "handoffs": [], "model_settings": settings}
    return request


async def _relay(source: Any, turn: Turn, emit: Callable[[Any], None]) -> ModelResponse:
    held, finished_items, reply = [], [], None
    async with aclosing(source) if hasattr(source, "aclose") else nullcontext():
        async for event in source:
            held.append(event)
            # A model that has only acknowledged the request is still silent, and may be asked again.
            if event.type not in _PREAMBLE:
                if turn.progress(event.delta if event.type == "response.output_text.delta" else ""):
                    for each in held:
                        emit(each)
                held.clear()
            if event.type == "response.output_item.done":
                finished_items.append(event.item)
            elif event.type == "response.completed":
                reply = events.reply_of(event.response, finished_items)
    if reply is None:
        raise _Unfinished
    return reply


def _late_reply(answer: Any, schema: Any) -> ModelResponse:
    if isinstance(answer, ModelResponse):
        return answer
    if schema is not None and not schema.is_plain_text():
        # The SDK wraps a type that is not an object in one.
        wrapped = list(schema.json_schema().get("properties", ())) == ["response"] and not hasattr(answer, "response")
        answer = to_json({"response": answer} if wrapped and not isinstance(answer, dict) else answer).decode()
    text = ResponseOutputText(type="output_text", text=str(answer), annotations=[])
    message = ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=[text]
    )
    return ModelResponse([message], Usage(), None)
