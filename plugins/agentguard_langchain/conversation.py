"""One model call in LangChain's terms."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import RunnableConfig, ensure_config, var_child_runnable_config
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic_core import to_json

from agentguard.agents import Conversation, Edits, Form, MessageView, ModelInfo, Turn, Usage, text_of, with_text
from agentguard_langchain import chat_models, saving

Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]

_EDITS = "agentguard_edits"
_FOR_ANY_MODEL = ("temperature", "max_tokens", "stop")


class LangChainConversation(Conversation[AnyMessage, ModelResponse[Any]]):
    def __init__(self, request: ModelRequest[Any], handler: Handler) -> None:
        self._request, self._handler = request, handler
        self.streamed_id: str | None = None
        self._late: AIMessage | None = None
        self.model = request.model
        self.messages = self.restored(request.messages, lambda message: message.response_metadata.get(_EDITS))
        self.instructions = [message.content for message in self._system_messages()] or None
        self._given_instructions = self.instructions
        schema = getattr(request.response_format, "schema", request.response_format)
        self.tools = [*request.tools, schema, request.model_settings.get("response_format")]
        self.may_call_tools = bool(request.tools)
        self.has_hosted_tools = any(map(chat_models.is_hosted, request.tools))
        self.held_by_server = chat_models.is_held_by_server(request.model, request.model_settings)
        self.may_race = "conversation" not in request.model_settings  # Both requests would be added to it.
        self.form = Form(_save, _load, [] if schema is None or isinstance(schema, dict) else [schema], any_record=True)

    def _system_messages(self) -> list[SystemMessage]:
        messages = self._request.system_message, *self._request.messages
        return [message for message in messages if isinstance(message, SystemMessage)]

    def _settings_for(self, model: BaseChatModel) -> dict[str, Any]:
        settings = self._request.model_settings
        if isinstance(model, type(self.model)):
            return settings
        return {name: value for name, value in settings.items() if name in _FOR_ANY_MODEL}

    async def ask(self, turn: Turn) -> ModelResponse[Any]:
        # Each request has a task, and so a context, of its own.
        var_child_runnable_config.set(_config_with_first(_TurnCallbacks(self, turn)))
        request, model, settings = self._request, turn.model, self._settings_for(turn.model)
        system, *messages = [request.system_message, *turn.messages]
        if turn.instructions != self._given_instructions:
            saved = iter(turn.instructions)
            system, *messages = (
                each.model_copy(update={"content": next(saved, each.content)})
                if isinstance(each, SystemMessage)
                else each
                for each in (system, *messages)
            )
        if turn.capped:
            model, settings = chat_models.with_limit(model, settings, turn.max_output)
        changes: Any = {"model": model, "model_settings": settings, "messages": messages, "system_message": system}
        if turn.final and request.tools:
            changes |= {"model": chat_models.forbidding(model, request.tools), "tool_choice": None}
        try:
            return await self._handler(request.override(**changes))
        except Exception as error:
            # OpenAI's SDK raises this for structured output that was cut.
            if turn.usage is None and (completion := getattr(error, "completion", None)) is not None:
                turn.report(completion, cut=True)
            raise

    def describe(self, model: BaseChatModel) -> ModelInfo:
        return chat_models.describe(model, self._settings_for(model))

    def key(self, messages: Sequence[AnyMessage]) -> object:
        return chat_models.name_of(self.model), saving.conversation(messages)

    def setup(self) -> object:
        return [str(message.text) for message in self._system_messages()], self.agent()

    def agent(self) -> object:
        return sorted(str(getattr(tool, "name", "")) for tool in self._request.tools)

    def history(self) -> object:
        return self._request.messages

    def view(self, message: AnyMessage) -> MessageView:
        if isinstance(message, AIMessage):
            calls = [call["id"] or "" for call in message.tool_calls]
            calls += [call["id"] or "" for call in message.invalid_tool_calls]
            return MessageView(True, text_of(message.content), calls)
        if isinstance(message, ToolMessage):
            return MessageView(results={message.tool_call_id: text_of(message.content)})
        return MessageView()

    def plain(self, piece: Any) -> object:
        if isinstance(piece, SystemMessage):
            return None  # It is among the instructions.
        if isinstance(piece, BaseMessage):
            return piece.content, piece.name, getattr(piece, "tool_calls", None), getattr(piece, "tool_call_id", None)
        if piece is None or isinstance(piece, dict | list):
            return piece
        return [convert_to_openai_tool(each) for each in getattr(piece, "__args__", [piece])]

    def with_results(self, message: AnyMessage, texts: Mapping[str, str]) -> AnyMessage:
        (text,) = texts.values()
        return message.model_copy(update={"content": with_text(message.content, text, {"type": "text"})})

    def as_messages(self, reply: ModelResponse[Any]) -> Sequence[Any]:
        return reply.result

    def wants_tools(self, reply: ModelResponse[Any]) -> bool:
        return reply.structured_response is None and any(getattr(each, "tool_calls", None) for each in reply.result)

    def with_usage(self, reply: ModelResponse[Any], others: Sequence[Usage | None]) -> ModelResponse[Any]:
        message = reply.result[0]
        assert isinstance(message, AIMessage)
        for usage in filter(None, others):
            message.usage_metadata = add_usage(message.usage_metadata, _as_metadata(usage))
        return reply

    def late_reply(self, answer: Any) -> ModelResponse[Any]:
        is_structured = not isinstance(answer, str | AIMessage)
        text = to_json(answer).decode() if is_structured else answer
        self._late = AIMessage(text) if isinstance(text, str) else text
        return ModelResponse([self._late], answer if is_structured else None)

    async def keep(self, reply: ModelResponse[Any], edits: Edits) -> None:
        if self._late is not None and self.shown and self.streamed_id is not None:
            # LangGraph streams a node's message whole unless it has seen its id.
            self._late.id = self.streamed_id
            if rest := self.not_yet_shown(self._late.text):
                await GenericFakeChatModel(messages=iter([AIMessage(rest, id=self.streamed_id)])).ainvoke("")
        if not edits:
            return
        # A result that is not prose keeps its value for the application, and is reworded anew for each request.
        reply.result[0].response_metadata[_EDITS] = dict(edits)
        history = self._request.messages
        for before, after in zip(history, self.edited(history, edits), strict=True):
            if after is not before and _is_prose(before.content):
                before.content = after.content


def _is_prose(content: object) -> bool:
    if not isinstance(content, str):
        return False
    with suppress(ValueError, RecursionError):
        json.loads(content)
        return False
    return True


def _as_metadata(usage: Usage) -> UsageMetadata:
    return {
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "input_token_details": {"cache_read": usage.cache_read, "cache_creation": usage.cache_write},
        "output_token_details": {"reasoning": usage.reasoning},
    }


class _TurnCallbacks(BaseCallbackHandler):
    run_inline = True

    def __init__(self, call: LangChainConversation, turn: Turn) -> None:
        self._call = call
        self._turn = turn

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        message = getattr(chunk, "message", None)
        if token or getattr(message, "content", None) or getattr(message, "tool_call_chunks", None):
            text = getattr(chunk, "text", None) or (token if isinstance(token, str) else "")
            self._show(text)
            self._call.streamed_id = getattr(message, "id", None) or self._call.streamed_id

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        if event.get("event") == "content-block-delta":
            self._show(event.get("delta", {}).get("text", ""))

    def _show(self, text: str) -> None:
        if not self._turn.progress(text):
            # Another request has won, and this one is about to be cancelled. No later handler may stream its piece.
            raise asyncio.CancelledError

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        generation = next((each for generations in response.generations for each in generations), None)
        if isinstance(message := getattr(generation, "message", None), AIMessage):
            self._turn.report(chat_models.usage_of(message), cut=chat_models.was_cut(message))


def _config_with_first(handler: BaseCallbackHandler) -> RunnableConfig:
    config = ensure_config()
    callbacks = config.get("callbacks") or []
    if isinstance(callbacks, list):
        config["callbacks"] = [handler, *callbacks]
    else:
        config["callbacks"] = manager = callbacks.copy()
        manager.handlers = [handler, *manager.handlers]
        manager.inheritable_handlers = [handler, *manager.inheritable_handlers]
    return config


def _save(reply: ModelResponse[Any]) -> object:
    return saving.lower(reply.result), reply.structured_response


def _load(saved: Any) -> ModelResponse[Any]:
    return ModelResponse(saving.rebuild(saved[0]), saved[1])
