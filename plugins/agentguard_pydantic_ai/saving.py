"""pydantic-ai's messages and tool results as plain values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import ModelRetry, ToolFailed, ToolReturn
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    SystemPromptPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from agentguard.agents import Form, if_it_can_be_saved, without_surrogates

# What a model reads of a part. The rest is timestamps, random ids and bookkeeping.
_READ = ("part_kind", "content", "tool_name", "tool_call_id", "args", "outcome")
_OF_THE_SETUP = ("system-prompt", "instruction-delta")


def conversation(messages: Sequence[ModelMessage]) -> bytes:
    with suppress(ValueError):
        return _conversation(messages)
    return _conversation(without_surrogates(list(messages)))


def _conversation(messages: Sequence[ModelMessage]) -> bytes:
    parts = ((message, part) for message in messages for part in message.parts if part.part_kind not in _OF_THE_SETUP)
    return to_json([_as_read(message, part) for message, part in parts])


def _as_read(message: ModelMessage, part: Any) -> list[Any]:
    fields = vars(part)
    if not isinstance(fields.get("content"), str | None):
        # In its stored form, which is the same for a live result and a replayed one.
        unread = {"metadata": None} if fields.get("metadata") is not None else {}
        alone = type(message)([replace(part, **unread) if unread else part])
        fields = ModelMessagesTypeAdapter.dump_python([alone], mode="json")[0]["parts"][0]
    return [fields.get(name) for name in _READ]


def setup(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> object:
    prompts = [part.content for message in messages for part in message.parts if isinstance(part, SystemPromptPart)]
    instructions = [part.content for part in parameters.instruction_parts or ()]
    return prompts, instructions, sorted(parameters.tool_defs)


def _dump(message: ModelMessage) -> bytes | list[bytes]:
    """In a list if it held lone surrogates."""
    with suppress(ValueError):
        return ModelMessagesTypeAdapter.dump_json([message])
    return [ModelMessagesTypeAdapter.dump_json([without_surrogates(message)])]


def _load(saved: bytes | list[bytes]) -> Any:
    if isinstance(saved, list):
        return without_surrogates(_load(saved[0]), undo=True)
    return ModelMessagesTypeAdapter.validate_json(saved)[0]


def save_result(result: Any) -> dict[str, Any]:
    if isinstance(result, ModelRetry | ToolFailed):
        return {"retry" if isinstance(result, ModelRetry) else "failed": result.message}
    if not isinstance(result, ToolReturn):
        return {"parts": _dump(ModelRequest([ToolReturnPart("", result, "")]))}
    content = [] if result.content is None else [UserPromptPart(result.content)]
    return {
        "parts": _dump(ModelRequest([ToolReturnPart("", result.return_value, ""), *content])),
        "tools": result.tools,
        "metadata": if_it_can_be_saved(result.metadata, "a tool's metadata"),
    }


def load_result(saved: dict[str, Any]) -> Any:
    if "parts" not in saved:
        return ModelRetry(saved["retry"]) if "retry" in saved else ToolFailed(saved["failed"])
    returned, *content = _load(saved["parts"]).parts
    if "tools" not in saved:
        return returned.content
    extra = content[0].content if content else None
    metadata = saved.get("metadata", returned.metadata)  # Version 1 kept it in the part.
    return ToolReturn(returned.content, content=extra, metadata=metadata, tools=saved["tools"])


REPLY = Form(_dump, _load)
