"""Sends each model call through the guard."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.runnables.config import ensure_config, merge_configs, var_child_runnable_config
from pydantic_core import to_json

from agentguard.agents import AgentGuard, Form, Turn
from agentguard_langchain import saving

Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]


async def call_model(guard: AgentGuard, request: ModelRequest[Any], handler: Handler) -> ModelResponse[Any]:
    async def ask(turn: Turn) -> ModelResponse[Any]:
        # Each request has a task, and so a context, of its own.
        var_child_runnable_config.set(merge_configs(ensure_config(), {"callbacks": [_Progress(turn)]}))
        if turn.note is None:
            return await handler(request)
        told = _with_note(request, turn.note)
        return await handler(told.override(tools=[], tool_choice=None) if turn.final else told)

    schema = getattr(request.response_format, "schema", request.response_format)
    return await guard.call_model(
        ask,
        request.messages,
        key=lambda: (_model_name(request.model), saving.conversation(request.messages)),
        setup=lambda: _setup(request),
        form=Form(_save, _load, types=[object if schema is None or isinstance(schema, dict) else schema]),
        as_reply=_late_reply,
        wants_tools=_wants_tools,
    )


def _with_note(request: ModelRequest[Any], note: str) -> ModelRequest[Any]:
    messages, settings = list(request.messages), dict(request.model_settings)
    if (
        "cache_control" in settings
        and "Anthropic" in type(request.model).__name__
        and messages
        and messages[-1].content
    ):
        # It would put the breakpoint after the note, where no later request could find it.
        content = messages[-1].content
        blocks = [content] if isinstance(content, str) else content
        *earlier, last = ({"type": "text", "text": block} if isinstance(block, str) else block for block in blocks)
        marked = [*earlier, last | {"cache_control": settings.pop("cache_control")}]
        messages[-1] = messages[-1].model_copy(update={"content": marked})
    # Not a system message: several providers take those only at the start, where it would spoil the cache.
    return request.override(messages=[*messages, HumanMessage(note)], model_settings=settings)


class _Progress(BaseCallbackHandler):
    run_inline = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        message = getattr(chunk, "message", None)
        if token or getattr(message, "content", None) or getattr(message, "tool_call_chunks", None):
            self._turn.progress(getattr(chunk, "text", None) or (token if isinstance(token, str) else ""))

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        if event.get("event") == "content-block-delta":
            self._turn.progress(event.get("delta", {}).get("text", ""))


def _model_name(model: object) -> str:
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    return name if isinstance(name, str) else type(model).__name__


def _setup(request: ModelRequest[Any]) -> object:
    prompts = [each.text for each in (request.system_message, *request.messages) if isinstance(each, SystemMessage)]
    return list(map(str, prompts)), sorted(str(getattr(tool, "name", "")) for tool in request.tools)


def _save(reply: ModelResponse[Any]) -> object:
    return saving.lower(reply.result), reply.structured_response


def _load(saved: Any) -> ModelResponse[Any]:
    return ModelResponse(saving.rebuild(saved[0]), saved[1])


def _late_reply(answer: Any) -> ModelResponse[Any]:
    if isinstance(answer, str | AIMessage):
        return ModelResponse([AIMessage(answer) if isinstance(answer, str) else answer])
    return ModelResponse([AIMessage(to_json(answer).decode())], answer)


def _wants_tools(reply: ModelResponse[Any]) -> bool:
    return reply.structured_response is None and any(getattr(each, "tool_calls", None) for each in reply.result)
