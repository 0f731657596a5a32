"""One model call in the Agents SDK's terms."""

import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import agents
from agents import Model, ModelResponse, ModelSettings
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import Response, ResponseOutputMessage, ResponseOutputText
from pydantic_core import to_json

from agentguard.agents import Conversation, Edits, MessageView, ModelInfo, Turn, Usage, text_of
from agentguard_openai_agents import events, history, results, saving

Request = dict[str, Any]
Send = Callable[[Turn, Model, Request], Awaitable[ModelResponse]]

_HOSTED = (
    agents.WebSearchTool,
    agents.FileSearchTool,
    agents.HostedMCPTool,
    agents.CodeInterpreterTool,
    agents.ImageGenerationTool,
)
_LOCAL_CALLS = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
)
_OF_A_TOOL = ("name", "description", "params_json_schema", "tool_name", "tool_description", "input_json_schema")


def _field(item: object, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def _name_of(model: Model) -> str:
    return name if isinstance(name := getattr(model, "model", None), str) else ""


class SdkConversation(Conversation[Any, ModelResponse]):
    form = saving.REPLY

    def __init__(self, model: Model, agent: str, request: Request, send: Send) -> None:
        self.model, self._agent, self._request, self._send = model, agent, request, send
        self._history = history.current.get()
        given = request["input"]
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self.messages = items if self._history is None else self._history.as_sent(items)
        self.instructions = request["system_instructions"]
        self.tools = [*request["tools"], *request["handoffs"], request["output_schema"]]
        self.may_call_tools = bool(request["tools"] or request["handoffs"])
        self.has_hosted_tools = any(isinstance(tool, _HOSTED) for tool in request["tools"])
        self._on_server = request.get("previous_response_id"), request.get("conversation_id")
        self.held_by_server = any(self._on_server)
        self.may_race = not request.get("conversation_id")  # Both requests would be added to it.
        typed = {tool.name for tool in request["tools"] if getattr(tool, "output_json_schema", None)}
        self._typed_calls = (
            {_field(item, "call_id") for item in items if _field(item, "name") in typed} if typed else ()
        )

    def _resolve(self, model: Model | str) -> Model:
        if isinstance(model, Model):
            return model
        provider = agents.MultiProvider() if self._history is None else self._history.provider
        return provider.get_model(model)

    def _settings_for(self, model: Model) -> ModelSettings:
        """The SDK has put the first model's defaults among the settings, and another model may refuse them."""
        settings: ModelSettings = self._request["model_settings"]
        if model is self.model or (first := self.model.get_default_model_settings()) is None:
            return settings
        own = model.get_default_model_settings() or ModelSettings()
        defaults = [name for name in ("reasoning", "verbosity") if getattr(settings, name) == getattr(first, name)]
        return replace(settings, **{name: getattr(own, name) for name in defaults})

    async def ask(self, turn: Turn) -> ModelResponse:
        model, request = self._resolve(turn.model), self._request
        settings = self._settings_for(model)
        if turn.capped:
            settings = replace(settings, max_tokens=turn.max_output, include_usage=True)
        if turn.final and self.may_call_tools:
            settings = replace(settings, tool_choice="none")
        items = request["input"] if isinstance(request["input"], str) else turn.messages
        changes = {"input": items, "model_settings": settings, "system_instructions": turn.instructions}
        try:
            reply = await self._send(turn, model, request | changes)
        except agents.ModelBehaviorError as error:
            if (response := _response_behind(error)) is None:
                raise
            turn.report(response)
            if not (isinstance(response, Response) and self.was_cut_by_cap(turn, response)):
                raise
            reply = events.reply_of(response, [])
        if turn.usage is None:
            turn.report(reply, cut=turn.cut)
        return reply

    def was_cut_by_cap(self, turn: Turn, response: Response) -> bool:
        """The SDK takes such a response for a failure, though its text may be the only answer there will be."""
        is_cut = _field(response.incomplete_details, "reason") == "max_output_tokens"
        turn.cut = is_cut
        return is_cut and turn.capped and turn.max_output != self._request["model_settings"].max_tokens

    def describe(self, model: Model | str) -> ModelInfo:
        resolved = self._resolve(model)
        settings = self._settings_for(resolved)
        extra: Any = {**(settings.extra_args or {}), **(settings.extra_body or {})}  # type: ignore[dict-item]
        url = getattr(vars(resolved).get("_client"), "base_url", None) or getattr(resolved, "base_url", None)
        return ModelInfo(
            _name_of(resolved) or type(resolved).__name__,
            url and str(url),
            max_output=settings.max_tokens,
            thinking_budget=(extra.get("thinking") or {}).get("budget_tokens", 0),
            reasoning=_field(settings.reasoning, "effort") not in (None, "none"),
            service_tier=extra.get("service_tier"),
        )

    def key(self, messages: Sequence[Any]) -> object:
        return self._agent, _name_of(self.model), saving.as_json(messages), self._on_server

    def setup(self) -> object:
        request = self._request
        return request["system_instructions"], self._tool_names(), saving.as_json(request.get("prompt"))

    def _tool_names(self) -> list[str]:
        return sorted(tool.name for tool in self._request["tools"])

    def agent(self) -> object:
        return self._agent, self._tool_names()

    def view(self, message: Any) -> MessageView:
        kind, call_id = _field(message, "type") or "", _field(message, "call_id")
        if kind.endswith("_call_output"):
            # A program reads a result that has a schema or a caller.
            is_read = call_id in self._typed_calls or _field(_field(message, "caller"), "type") == "program"
            is_free = self._history is not None and not is_read
            return MessageView(results={call_id: results.text_in(message) if is_free else None})
        if _field(message, "role") == "assistant":
            return MessageView(True, text_of(_field(message, "content")))
        return MessageView(kind == "reasoning" or kind.endswith("_call"), "", [call_id] if call_id else ())

    def plain(self, piece: Any) -> object:
        if piece is None or isinstance(piece, dict | str):
            return piece
        if isinstance(piece, agents.AgentOutputSchemaBase):
            return None if piece.is_plain_text() else piece.json_schema()
        return [getattr(piece, name, None) for name in _OF_A_TOOL]

    def with_results(self, message: Any, texts: Mapping[str, str]) -> Any:
        (text,) = texts.values()
        return results.with_output(message, text)

    def as_messages(self, reply: ModelResponse) -> Sequence[Any]:
        return reply.output

    def wants_tools(self, reply: ModelResponse) -> bool:
        return any(_field(item, "type") in _LOCAL_CALLS for item in reply.output)

    def with_usage(self, reply: ModelResponse, others: Sequence[Usage | None]) -> ModelResponse:
        total = agents.Usage()
        for usage in (reply.usage, *map(events.sdk_usage, others)):
            total.add(usage)
        reply.usage = total
        return reply

    def late_reply(self, answer: Any) -> ModelResponse:
        if isinstance(answer, ModelResponse):
            return answer
        if (schema := self._request["output_schema"]) is not None and not schema.is_plain_text():
            # The SDK wraps a type that is not an object in one.
            wrapped = list(schema.json_schema().get("properties", ())) == ["response"]
            wrapped = wrapped and not hasattr(answer, "response") and not isinstance(answer, dict)
            answer = to_json({"response": answer} if wrapped else answer).decode()
        text = ResponseOutputText(type="output_text", text=str(answer), annotations=[])
        message = ResponseOutputMessage(
            id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=[text]
        )
        return ModelResponse([message], agents.Usage(), None)

    async def keep(self, reply: ModelResponse, edits: Edits) -> None:
        if (known := self._history) is None:
            return
        known.seen = None if self.held_by_server else list(self.messages)
        known.computer_call = next(
            (_field(each, "call_id") for each in reply.output if _field(each, "type") == "computer_call"), None
        )
        for tally in known.tallies:
            tally.add(reply.usage)
        pairs = list(zip(self.messages, self.edited(self.messages, edits), strict=True))
        changed = [position for position, (before, after) in enumerate(pairs) if after is not before]
        if changed and not self.held_by_server:
            await known.keep([pairs[position] for position in changed], len(pairs) - changed[0])


def _response_behind(error: Exception) -> object:
    """The SDK's error for a reply that was cut holds neither the reply nor, in public, its usage."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    responses = (
        frame.f_locals.get("response") for frame in frames if frame.f_globals["__name__"].startswith("agents.")
    )
    return next((response for response in responses if Usage.from_reply(response) is not None), None)
