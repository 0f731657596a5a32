"""A request to a model, as far as its cost depends on it, and the bounds of its output limit."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from agentguard._base.settings import settings

REASONING_FLOORS = 4
"""Reasoning counts against the output limit, so a model that reasons gets this many times the floor."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    model: str
    input_tokens: int
    """The most that its input can come to."""
    max_output: int | None = None
    """The caller's own limit, or the model's. Zero for a request that has no output."""
    provider: str | None = None
    url: str | None = None
    thinking_budget: int = 0
    reasoning: bool = False
    service_tier: str | None = None
    long_cache: bool = False
    """Whether it may write to the one-hour cache, which is dearer."""
    unbounded: bool = False
    """Whether it has media, context held by the server or hosted tools, which ``input_tokens`` cannot cover."""
    choices: int = 1
    fixed_output: bool = False
    """Whether its output limit cannot be lowered, as in a signed request."""


class _Family(NamedTuple):
    max_output: int
    context: int
    reasons: bool = False


# A provider refuses an output limit above the model's own, and the price data does not have those. First match wins.
_FAMILIES = {
    r"gpt-3\.5": _Family(4096, 16_385),
    r"gpt-4o-2024-05-13|gpt-4-turbo|gpt-4-\d{4}-preview": _Family(4096, 128_000),
    r"gpt-4o|gpt-5[\d.]*-chat": _Family(16_384, 128_000),
    r"gpt-4\.1": _Family(32_768, 1_000_000),
    r"gpt-4": _Family(8192, 8192),
    r"gpt-[5-9]": _Family(128_000, 400_000, reasons=True),
    r"(^|[/:])o[134]\b": _Family(100_000, 200_000, reasons=True),
    r"claude-3-(haiku|opus|sonnet)": _Family(4096, 200_000),
    r"claude-(haiku|sonnet|opus)-[4-9]": _Family(32_000, 200_000),
    r"gemini-(2\.5|[3-9])": _Family(65_535, 1_000_000, reasons=True),
}
_UNKNOWN = _Family(8192, 2**31)


@lru_cache(maxsize=256)
def _family(model: str) -> _Family:
    return next((family for pattern, family in _FAMILIES.items() if re.search(pattern, model.lower())), _UNKNOWN)


def output_ceiling(request: ModelRequest) -> int:
    """The highest output limit that the request may be given."""
    if request.max_output is not None:
        return request.max_output
    family = _family(request.model)
    return min(family.max_output, max(family.context - request.input_tokens, _floor(request)))


def _floor(request: ModelRequest) -> int:
    if request.thinking_budget:
        return request.thinking_budget + settings.min_output_tokens
    reasons = request.reasoning or _family(request.model).reasons
    return settings.min_output_tokens * (REASONING_FLOORS if reasons else 1)


def output_floor(request: ModelRequest) -> int:
    """The lowest output limit that is worth sending the request with."""
    ceiling = output_ceiling(request)
    return ceiling if request.fixed_output else min(_floor(request), ceiling)
