"""Sends each model request through the guard."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    SystemPromptPart,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_core import to_json, to_jsonable_python

from agentguard.agents import AgentGuard, ModelStream, Turn
from agentguard_pydantic_ai import saving

_Request = tuple[list[ModelMessage], ModelSettings | None, ModelRequestParameters]


class GuardedModel(WrapperModel):
    """pydantic-ai makes one for each request."""

    def __init__(self, wrapped: Model, guard: AgentGuard) -> None:
        super().__init__(wrapped)
        self._guard = guard
        self._history: list[ModelMessage] | None = None
        self._prepared: Turn | None = None

    def prepare_messages(
        self, messages: list[ModelMessage], model_request_parameters: ModelRequestParameters | None = None
    ) -> list[ModelMessage]:
        # Added before the model prepares them, which keeps a request-scoped prompt clear of cache breakpoints.
        self._history, self._prepared = messages, self._guard.turn()
        if self._prepared.note is not None:
            messages = _followed_by(messages, SystemPromptPart(self._prepared.note, scope="request"))
        return self.wrapped.prepare_messages(messages, model_request_parameters)

    async def _call(
        self, request: _Request, send: Callable[[Turn, _Request], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        messages, settings, parameters = request
        # A paused response goes on in further requests, which are not prepared again.
        history, prepared = self._history or messages, self._prepared
        self._history = self._prepared = None

        async def ask(turn: Turn) -> ModelResponse:
            if not turn.final or turn.note is None:
                return await send(turn, request)
            told = messages if turn is prepared else _followed_by(messages, UserPromptPart(turn.note))
            unforced: Any = settings and {name: value for name, value in settings.items() if name != "tool_choice"}
            return await send(turn, (told, unforced, replace(parameters, function_tools=[], native_tools=[])))

        return await self._guard.call_model(
            ask,
            history,
            key=lambda: (self.model_name, saving.conversation(history)),
            setup=lambda: saving.setup(history, parameters),
            form=saving.REPLY,
            as_reply=lambda answer: self._late_reply(answer, parameters),
            wants_tools=lambda reply: saving.wants_tools(reply, parameters),
            first=prepared,
        )

    def _late_reply(self, answer: Any, parameters: ModelRequestParameters) -> ModelResponse:
        if isinstance(answer, ModelResponse):
            return answer
        resolved = self.wrapped.prepare_request(None, parameters)[1]
        if resolved.output_tools and not (isinstance(answer, str) and resolved.allow_text_output):
            tool = resolved.output_tools[0]
            arguments = {tool.outer_typed_dict_key: answer} if tool.outer_typed_dict_key else answer
            return ModelResponse([ToolCallPart(tool.name, to_jsonable_python(arguments))], model_name=self.model_name)
        text = answer if isinstance(answer, str) else to_json(answer).decode()
        return ModelResponse([TextPart(text)], model_name=self.model_name)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = messages, model_settings, model_request_parameters
        return await self._call(request, lambda turn, request: self.wrapped.request(*request))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        async def produce(emit: Callable[[ModelResponseStreamEvent], None]) -> ModelResponse:
            streamed, shown = None, 0

            async def send(turn: Turn, request: _Request) -> ModelResponse:
                nonlocal streamed, shown
                async with self.wrapped.request_stream(*request, run_context) as source:
                    async for event in source:
                        # The other events are derived from these, and the relay derives them again.
                        if isinstance(event, PartStartEvent | PartDeltaEvent) and turn.progress(_text_of(event)):
                            relay.source, shown = source, max(shown, event.index + 1)
                            emit(event)
                streamed = source.get()
                return streamed

            reply = await self._call((messages, model_settings, model_request_parameters), send)
            if reply is not streamed:  # Replayed, or late.
                for index, part in enumerate(reply.parts, shown):
                    emit(PartStartEvent(index=index, part=part))
            return reply

        async with ModelStream(produce) as stream:
            relay = _Relay(stream, self.wrapped, self.wrapped.prepare_request(None, model_request_parameters)[1])
            await stream.ready()  # A request that fails does so on opening, where fallback models expect it.
            yield relay


def _followed_by(messages: list[ModelMessage], part: ModelRequestPart) -> list[ModelMessage]:
    if not messages or not isinstance(last := messages[-1], ModelRequest):
        return messages
    return [*messages[:-1], replace(last, parts=[*last.parts, part])]


def _text_of(event: PartStartEvent | PartDeltaEvent) -> str:
    if isinstance(event, PartStartEvent):
        return event.part.content if isinstance(event.part, TextPart) else ""
    return event.delta.content_delta if isinstance(event.delta, TextPartDelta) else ""


class _Relay(StreamedResponse):
    source: StreamedResponse | None = None
    _closed = False

    def __init__(
        self,
        stream: ModelStream[ModelResponseStreamEvent, ModelResponse],
        model: Model,
        parameters: ModelRequestParameters,
    ) -> None:
        super().__init__(parameters)
        self._stream = stream
        self._model = model
        self._reply: ModelResponse | None = None
        self._opened_at = datetime.now(UTC)

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for event in self._stream:
            self._parts_manager.apply_event(event)
            yield event
        if not self._closed:
            self._reply = self._stream.reply
            self.state = self._reply.state

    async def close_stream(self) -> None:
        self._closed = True
        await self._stream.aclose()

    def get(self) -> ModelResponse:
        return self._reply or super().get()

    @property
    def usage(self) -> Any:
        known = self._reply or self.source
        return known.usage if known else super().usage

    @property
    def model_name(self) -> str:
        return (self.source or self._model).model_name

    @property
    def provider_name(self) -> str | None:
        return self.source.provider_name if self.source else self._model.system

    @property
    def provider_url(self) -> str | None:
        return self.source.provider_url if self.source else self._model.base_url

    @property
    def timestamp(self) -> datetime:
        return self.source.timestamp if self.source else self._opened_at
