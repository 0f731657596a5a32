"""One model request in pydantic-ai's terms."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from pydantic_ai.messages import (
    InstructionPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
    is_multi_modal_content,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_core import to_json, to_jsonable_python

from agentguard.agents import Conversation, Edits, MessageView, ModelInfo, Turn, Usage
from agentguard_pydantic_ai import saving, settings, usage

Request = tuple[list[ModelMessage], ModelSettings | None, ModelRequestParameters]
Send = Callable[[Turn, Request], Awaitable[ModelResponse]]

_EDITS = "agentguard_edits"
_MEDIA = {"type": "file"}


class PydanticConversation(Conversation[ModelMessage, ModelResponse]):
    form = saving.REPLY
    streamed = False

    def __init__(self, model: Model, name: str, request: Request, send: Send) -> None:
        self.model, self._name, self._send = model, name, send
        self._history, given, self._parameters = request
        parameters = self._parameters
        self._settings: dict[str, Any] = dict(given or {})
        self._outputs = {tool.name for tool in parameters.output_tools}
        self.messages = self.restored(self._history, lambda message: (message.metadata or {}).get(_EDITS))
        prompts = [part.content for part in self._system_prompts()]
        parts = [part.content for part in parameters.instruction_parts or ()]
        self.instructions = [prompts, parts] if prompts or parts else None
        self._given_instructions = self.instructions
        self.tools = [*parameters.tool_defs.values(), parameters.output_object, parameters.prompted_output_template]
        self.may_call_tools = bool(parameters.function_tools)
        self.has_hosted_tools = bool(parameters.native_tools or self._settings.get("openai_native_tools"))
        self.held_by_server = settings.is_held_by_server(self._settings)
        self.may_race = not self._settings.get("openai_conversation_id")  # Both requests would be added to it.

    def _system_prompts(self) -> Iterator[SystemPromptPart]:
        first = self._history[0].parts if self._history else ()
        return (part for part in first if isinstance(part, SystemPromptPart))

    def _settings_for(self, model: Model) -> dict[str, Any]:
        """The agent has merged the first model's own settings into those of the request."""
        own: settings.Settings = {} if model is self.model else self.model.settings or {}
        given = {name: value for name, value in self._settings.items() if name not in own or own[name] != value}
        return dict(model.settings or {}) | given

    async def ask(self, turn: Turn) -> ModelResponse:
        model, messages, parameters = turn.model, turn.messages, self._parameters
        chosen = self._settings_for(model)
        if turn.instructions != self._given_instructions:
            messages, parameters = _with_instructions(messages, parameters, *turn.instructions)
        if turn.capped:
            chosen["max_tokens"] = turn.max_output
        if turn.final and (parameters.function_tools or parameters.native_tools):
            chosen["tool_choice"] = settings.final_choice(model, chosen, parameters)
        prepared = model.prepare_messages(messages, parameters)
        reply = await self._send(turn, (prepared, cast(ModelSettings, chosen) or None, parameters))
        turn.report(usage.usage_of(reply), cut=reply.finish_reason == "length")
        return reply

    def describe(self, model: Model) -> ModelInfo:
        return settings.describe(model, self._settings_for(model))

    def key(self, messages: Sequence[ModelMessage]) -> object:
        return self._name, saving.conversation(messages)

    def setup(self) -> object:
        return saving.setup(self._history, self._parameters)

    def agent(self) -> object:
        return sorted(self._parameters.tool_defs)

    def history(self) -> object:
        return self._history

    def view(self, message: ModelMessage) -> MessageView:
        if isinstance(message, ModelResponse):
            return MessageView(True, message.text or "", [call.tool_call_id for call in message.tool_calls])
        results: dict[str, str | None] = {}
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                # The framework reads the results of its own kinds of tool again.
                is_free = part.tool_kind is None and part.tool_name not in self._outputs
                results[part.tool_call_id] = _text_of(part) if is_free else None
            elif not isinstance(part, UserPromptPart) and "retry" in part.part_kind:
                results[getattr(part, "tool_call_id", "")] = None
        return MessageView(results=results)

    def plain(self, piece: object) -> object:
        if not isinstance(piece, ModelRequest | ModelResponse):
            return [getattr(piece, name, None) for name in _OF_A_TOOL] if hasattr(piece, "description") else piece
        return [
            _plain_part(part)
            for part in piece.parts
            if not isinstance(part, SystemPromptPart) or piece is not self.messages[0]
        ]

    def with_results(self, message: ModelMessage, texts: Mapping[str, str]) -> ModelMessage:
        parts = [
            _with_text(part, texts[part.tool_call_id])
            if isinstance(part, ToolReturnPart) and part.tool_call_id in texts
            else part
            for part in message.parts
        ]
        return replace(message, parts=parts)  # type: ignore[arg-type]

    def as_messages(self, reply: ModelResponse) -> Sequence[ModelMessage]:
        return [reply]

    def wants_tools(self, reply: ModelResponse) -> bool:
        return any(call.tool_name not in self._outputs for call in reply.tool_calls)

    def with_usage(self, reply: ModelResponse, others: Sequence[Usage | None]) -> ModelResponse:
        return usage.with_dropped(reply, others, streamed=self.streamed)

    def late_reply(self, answer: Any) -> ModelResponse:
        if isinstance(answer, ModelResponse):
            return answer
        resolved = self.model.prepare_request(None, self._parameters)[1]
        if resolved.output_tools and not (isinstance(answer, str) and resolved.allow_text_output):
            tool = resolved.output_tools[0]
            arguments = {tool.outer_typed_dict_key: answer} if tool.outer_typed_dict_key else answer
            return ModelResponse([ToolCallPart(tool.name, to_jsonable_python(arguments))], model_name=self._name)
        text = answer if isinstance(answer, str) else to_json(answer).decode()
        return ModelResponse([TextPart(text)], model_name=self._name)

    async def keep(self, reply: ModelResponse, edits: Edits) -> None:
        if self.instructions != self._given_instructions:
            for part, saved in zip(self._system_prompts(), self.instructions[0], strict=False):
                part.content = saved
        if not edits:
            return
        # A result that is not text keeps its value for the application, and is reworded anew for each request.
        reply.metadata = {**(reply.metadata or {}), _EDITS: dict(edits)}
        for before, after in zip(self._history, self.edited(self._history, edits), strict=True):
            for old, new in () if after is before else zip(before.parts, after.parts, strict=True):
                if isinstance(old, ToolReturnPart) and isinstance(new, ToolReturnPart) and isinstance(old.content, str):
                    old.content = new.content


_OF_A_TOOL = ("name", "description", "parameters_json_schema", "json_schema", "return_schema")


def _with_text(part: ToolReturnPart, text: str) -> ToolReturnPart:
    return replace(part, content=[text, *part.files] if part.files else text)


def _text_of(part: ToolReturnPart) -> str | None:
    with suppress(ValueError):  # A result that has no JSON form is the model's to refuse.
        return part.model_response_str(wrap_if_error=False)
    return None


def _plain_part(part: Any) -> object:
    if isinstance(part, ToolReturnPart):
        return part.tool_name, part.tool_call_id, _text_of(part) or str(part.content), [_MEDIA] * len(part.files)
    content = getattr(part, "content", None)
    items = content if isinstance(content, list | tuple) else [content]
    others = [getattr(part, name, None) for name in ("tool_name", "tool_call_id", "args", "signature")]
    return others, [_MEDIA if is_multi_modal_content(item) else item for item in items]


def _with_instructions(
    messages: list[ModelMessage], parameters: ModelRequestParameters, prompts: list[str], instructions: list[str]
) -> tuple[list[ModelMessage], ModelRequestParameters]:
    saved = iter(prompts)
    opening = [
        replace(part, content=next(saved, part.content)) if isinstance(part, SystemPromptPart) else part
        for part in messages[0].parts
    ]
    now = parameters.instruction_parts or []
    if len(now) == len(instructions):
        parts = [replace(part, content=text) for part, text in zip(now, instructions, strict=True)]
    else:
        parts = [InstructionPart(text) for text in instructions]
    first = replace(messages[0], parts=opening)  # type: ignore[arg-type]
    return [first, *messages[1:]], replace(parameters, instruction_parts=parts)
