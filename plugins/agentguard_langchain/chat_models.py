"""Reads a chat model's settings and usage, and changes its settings for one turn."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from agentguard.agents import ModelInfo, Usage

Settings = Mapping[str, Any]

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "num_predict")
_URLS = ("openai_api_base", "azure_endpoint", "anthropic_api_url", "base_url", "endpoint_url")
_TAKE_NONE = {"BaseChatOpenAI", "ChatGoogleGenerativeAI", "ChatVertexAI", "ChatGroq", "ChatMistralAI", "ChatFireworks"}
_HOSTED = re.compile("web_search|web_fetch|file_search|code_exec|code_interp|mcp|image_gen|google_search|url_context")
_CUT = ("length", "max_tokens", "max_output_tokens")


def name_of(model: object) -> str:
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    return name if isinstance(name, str) else type(model).__name__


def _setting(model: BaseChatModel, settings: Settings, *names: str) -> Any:
    sources = settings, vars(model), vars(model).get("model_kwargs") or {}
    return next((source[name] for source in sources for name in names if source.get(name) is not None), None)


def describe(model: BaseChatModel, settings: Settings) -> ModelInfo:
    url, thinking = _setting(model, {}, *_URLS), _setting(model, settings, "thinking") or {}
    effort = _setting(model, settings, "reasoning_effort", "reasoning")
    limit = _setting(model, settings, *_LIMITS) or (model.profile or {}).get("max_output_tokens")
    return ModelInfo(
        _setting(model, settings, "model_id") or name_of(model),
        url if isinstance(url, str) else None,
        None,
        limit if isinstance(limit, int) and limit > 0 else None,
        thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0,
        effort not in (None, False, "none") or (bool(thinking) and thinking != {"type": "disabled"}),
        _setting(model, settings, "service_tier"),
        "1h" in str(settings.get("cache_control")),
    )


def with_limit(model: BaseChatModel, settings: Settings, limit: int | None) -> tuple[BaseChatModel, dict[str, Any]]:
    """A copy that keeps to ``limit``, and reports the usage of a stream."""
    fields = type(model).model_fields
    changes: dict[str, Any] = dict.fromkeys([name for name in _LIMITS if name in fields][:1], limit)
    if "stream_usage" in fields:
        changes["stream_usage"] = True
    if extra := vars(model).get("model_kwargs"):
        changes["model_kwargs"] = {name: limit if name in _LIMITS else value for name, value in extra.items()}
    return model.model_copy(update=changes), {
        name: limit if name in _LIMITS else value for name, value in settings.items()
    }


def final_choice(model: BaseChatModel, outputs: Sequence[str]) -> object:
    """The ``tool_choice`` that allows only the tools named in ``outputs``, or None if the model has none."""
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if not kinds & {"ChatAnthropic", *_TAKE_NONE}:
        return None
    if len(outputs) == 1:
        return outputs[0]
    if outputs:
        return None
    return {"type": "none"} if "ChatAnthropic" in kinds else "none"


def forbidding(model: BaseChatModel, tools: Sequence[object]) -> BaseChatModel:
    """A copy that forbids calling ``tools``. ``create_agent`` ignores a request's choice if output is structured."""

    def bind_tools(bound: Sequence[Any], **options: Any) -> Any:
        outputs = [tool.name for tool in bound if not any(tool is each for each in tools)]
        if (choice := final_choice(model, outputs)) is not None:
            options.pop("parallel_tool_calls", None)
            options["tool_choice"] = choice
        return model.bind_tools(bound, **options)

    changed = model.model_copy()
    vars(changed)["bind_tools"] = bind_tools
    return changed


def is_hosted(tool: object) -> bool:
    return isinstance(tool, dict) and bool(_HOSTED.match(str(tool.get("type") or next(iter(tool), ""))))


def is_held_by_server(model: BaseChatModel, settings: Settings) -> bool:
    return bool(
        _setting(model, settings, "previous_response_id", "conversation") or vars(model).get("use_previous_response_id")
    )


def usage_of(message: AIMessage) -> Usage | None:
    counts: Any = message.usage_metadata
    if not counts:
        return None
    if counts.get("total_cost") == 0:  # From LangChain's own cache.
        return Usage(0, 0)
    inputs, outputs = counts.get("input_token_details", {}), counts.get("output_token_details", {})

    def total(details: Settings, *endings: str) -> int:
        """A service tier's name may come first."""
        return sum(count or 0 for name, count in details.items() if name.endswith(endings))

    return Usage(
        counts["input_tokens"],
        counts["output_tokens"],
        total(inputs, "cache_read"),
        total(inputs, "cache_creation", "_input_tokens"),
        total(inputs, "1h_input_tokens"),
        total(outputs, "reasoning"),
        sum(isinstance(block, dict) and str(block.get("type")).startswith("web_search") for block in message.content),
        message.response_metadata.get("service_tier"),
        total(inputs, "audio"),
        total(outputs, "audio"),
    )


def was_cut(message: AIMessage) -> bool:
    facts = message.response_metadata
    reasons = (
        facts.get("finish_reason"),
        facts.get("stop_reason"),
        (facts.get("incomplete_details") or {}).get("reason"),
    )
    return any(str(reason).lower() in _CUT for reason in reasons)
