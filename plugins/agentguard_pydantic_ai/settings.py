"""Reads a model's settings, and changes them for one turn."""

from collections.abc import Mapping
from typing import Any

from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP

from agentguard.agents import ModelInfo

Settings = Mapping[str, Any]

_RESTRICT_WITHOUT_REMOVING = {"OpenAIResponsesModel", "GoogleModel"}
_OFF = (None, False, "none", {"type": "disabled"})


def _profile(model: Model) -> Settings:
    return {} if isinstance(_innermost(model), FallbackModel) else model.profile


def _innermost(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def _thinks(profile: Settings, settings: Settings) -> bool:
    asked = [value for name, value in settings.items() if name.endswith(("thinking", "reasoning_effort"))]
    by_default = profile.get("thinking_enabled_by_default") and not asked
    return bool(by_default or profile.get("thinking_always_enabled") or any(value not in _OFF for value in asked))


def describe(model: Model, settings: Settings) -> ModelInfo:
    profile = _profile(model)
    budget = (settings.get("anthropic_thinking") or {}).get("budget_tokens")
    if (
        not budget
        and "anthropic_max_output_tokens" in profile
        and not profile.get("anthropic_supports_adaptive_thinking")
    ):
        budget = ANTHROPIC_THINKING_BUDGET_MAP.get(settings.get("thinking", False))
    # These refuse a limit that the context window has no room for.
    own_limit = None
    if not profile.get("anthropic_rejects_max_tokens_beyond_context_window"):
        own_limit = profile.get("anthropic_max_output_tokens")
    return ModelInfo(
        model.model_name,
        model.base_url,
        model.system,
        settings.get("max_tokens") or own_limit,
        budget or 0,
        _thinks(profile, settings),
        settings.get("openai_service_tier") or settings.get("anthropic_speed") or settings.get("service_tier"),
        any("cache" in name and "1h" in str(value) for name, value in settings.items()),
    )


def final_choice(model: Model, settings: Settings, parameters: ModelRequestParameters) -> object:
    """The ``tool_choice`` that forbids the function tools, as far as one can without their being left out."""
    resolved, profile = model.prepare_request(None, parameters)[1], _profile(model)
    kinds = {kind.__name__ for kind in type(_innermost(model)).__mro__}
    if (
        not resolved.output_tools
        or kinds & _RESTRICT_WITHOUT_REMOVING
        or profile.get("openai_chat_supports_allowed_tools")
    ):
        return "none"
    can_force = profile.get("supports_forced_tool_choice", True) and not (
        _thinks(profile, settings)
        and (
            profile.get("forced_tool_choice_disables_thinking")
            or not profile.get("supports_forced_tool_choice_with_thinking", True)
        )
    )
    return "none" if can_force and len(resolved.output_tools) == 1 and not resolved.allow_text_output else "auto"


def is_held_by_server(settings: Settings) -> bool:
    return any(
        value
        and name.endswith(("previous_response_id", "previous_message_id", "previous_interaction_id", "conversation_id"))
        for name, value in settings.items()
    )
