"""Sends each model request through the guard."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import ModelAPIError, RunContext
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage, RunUsage

from agentguard import BreakerOpen, BudgetExceeded, SpendExceeded, check
from agentguard.agents import AgentGuard, ModelStream, Turn
from agentguard_pydantic_ai import usage
from agentguard_pydantic_ai.conversation import PydanticConversation, Request


class GuardedModel(WrapperModel):
    """``name`` identifies its calls in a run. ``next_model`` is the one that pydantic-ai falls back on."""

    def __init__(
        self, wrapped: Model, guard: AgentGuard, totals: RunUsage | None, name: str, next_model: Model | None
    ) -> None:
        super().__init__(wrapped)
        self._guard = guard
        self._totals = totals
        self._name = name
        self._next_model = next_model

    def prepare_messages(
        self, messages: list[ModelMessage], model_request_parameters: ModelRequestParameters | None = None
    ) -> list[ModelMessage]:
        return messages  # As in FallbackModel, that is left to the model that gets the request.

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        prepared = self.wrapped.prepare_messages(messages, model_request_parameters)
        return await self.wrapped.count_tokens(prepared, model_settings, model_request_parameters)

    async def _reply_to(self, call: PydanticConversation) -> ModelResponse:
        call.next_model = self._next_model
        try:
            reply = await self._guard.reply_to(call)
        except (BudgetExceeded, BreakerOpen, SpendExceeded) as error:
            if self._next_model is None or call.shown:
                raise
            check()
            raise ModelAPIError(self.model_name, str(error)) from error  # What pydantic-ai falls back on by default.
        if self._totals is not None:
            self._totals.requests += usage.dropped_requests(reply)
        return reply

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = messages, model_settings, model_request_parameters
        return await self._reply_to(PydanticConversation(self.wrapped, self._name, request, _send_whole))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        async def produce(emit: Callable[[ModelResponseStreamEvent], None]) -> ModelResponse:
            streamed = None
            begun: list[ModelResponsePart] = []

            async def send(turn: Turn, request: Request) -> ModelResponse:
                nonlocal streamed
                offset = len(begun)  # The parts of a reply that a cap cut off.
                async with turn.model.request_stream(*request, run_context) as source:
                    async for event in source:
                        # The other events are derived from these, and the relay derives them again.
                        if isinstance(event, PartStartEvent | PartDeltaEvent) and turn.progress(_text_of(event)):
                            relay.source = source
                            if isinstance(event, PartStartEvent) and event.index + offset >= len(begun):
                                begun.append(event.part)
                            emit(replace(event, index=event.index + offset) if offset else event)
                streamed = source.get()
                return streamed  # type: ignore[no-any-return]

            call = PydanticConversation(
                self.wrapped, self._name, (messages, model_settings, model_request_parameters), send
            )
            call.streamed = True
            reply = await self._reply_to(call)
            for part in () if reply is streamed else reply.parts:  # Replayed, or late.
                if isinstance(part, TextPart) and call.shown:
                    part = replace(part, content=call.not_yet_shown(part.content))
                    if isinstance(begun[-1], TextPart):
                        emit(PartDeltaEvent(index=len(begun) - 1, delta=TextPartDelta(part.content)))
                        continue
                emit(PartStartEvent(index=len(begun), part=part))
                begun.append(part)
            return reply

        async with ModelStream(produce) as stream:
            relay = _Relay(stream, self.wrapped, self.wrapped.prepare_request(None, model_request_parameters)[1])
            await stream.ready()  # A request that fails does so on opening, where fallback models expect it.
            yield relay


async def _send_whole(turn: Turn, request: Request) -> ModelResponse:
    model: Model = turn.model
    return await model.request(*request)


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
