"""The SDK's replies and tool results as plain values."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agents import FunctionTool, ModelResponse, ToolOutputFileContent, ToolOutputImage, ToolOutputText, Usage
from openai.types.responses import Response
from pydantic import TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from agentguard import CheckpointError
from agentguard.agents import Form, without_surrogates
from agentguard.stores.codec import KnownTypes, decode, encode

_USAGE = TypeAdapter(Usage)
_CONTENT = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)
_PLAIN_FIELDS = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")


def as_json(value: object) -> bytes:
    with suppress(ValueError):
        return to_json(value, bytes_mode="base64", serialize_unknown=True)
    return to_json(without_surrogates(value), bytes_mode="base64", serialize_unknown=True)


def _save_reply(reply: ModelResponse) -> dict[str, Any]:
    output = [item.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False) for item in reply.output]
    usage = _USAGE.dump_python(reply.usage, mode="json", warnings=False)
    return {"output": output, "usage": usage, **{name: getattr(reply, name) for name in _PLAIN_FIELDS}}


def _load_reply(saved: dict[str, Any]) -> ModelResponse:
    # Built as the client builds them, without validation: compatible servers leave fields out.
    output = Response.model_construct(output=saved["output"]).output
    return ModelResponse(
        output, _USAGE.validate_python(saved["usage"]), **{name: saved[name] for name in _PLAIN_FIELDS}
    )


REPLY = Form(_save_reply, _load_reply)


def with_usage(form: Form, used: Usage, totals: list[Usage]) -> Form:
    """For an agent tool, whose agent adds what it has ``used`` to the ``totals`` only when it runs."""

    def load(saved: dict[str, Any]) -> Any:
        for total in totals if "usage" in saved else ():
            total.add(_USAGE.validate_python(saved["usage"]))
        return form.load(saved)

    return Form(
        lambda result: form.save(result) | {"usage": _USAGE.dump_python(used, mode="json", warnings=False)}, load
    )


def result_form(tool: FunctionTool, function: Callable[..., Any] | None) -> Form:
    """A result comes back as the same value if that reads the same to the model, and else as what the model read."""
    types = None if function is None else KnownTypes.of(function)

    def save(result: Any) -> dict[str, Any]:
        if type(result) is str:
            return {"text": result}
        items = result if isinstance(result, list | tuple) else [result]
        if any(isinstance(item, _CONTENT) for item in items):
            return {"content": to_jsonable_python(result, exclude_none=True)}  # The SDK takes these as dicts too.
        saved = {"text": str(result) if tool.output_json_schema is None else to_json(result, by_alias=True).decode()}
        with suppress(CheckpointError):
            return saved | {"value": encode(result, types)}
        return saved

    def load(saved: dict[str, Any]) -> Any:
        if "value" in saved:
            value = decode(saved["value"], types)
            if tool.output_json_schema is not None or str(value) == saved["text"]:
                return value
        return saved["content"] if "content" in saved else saved["text"]

    return Form(save, load)
