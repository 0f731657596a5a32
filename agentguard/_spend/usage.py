"""What a provider says that a request used."""

from dataclasses import dataclass

from agentguard._base.error_facts import attribute


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens of one model request.

    Attributes:
        input: All input tokens, including those read from the cache or written to it.
        output: All output tokens, including reasoning.
        cache_read: The part of ``input`` that was read from the cache.
        cache_write: The part of ``input`` that was written to the cache.
        cache_write_1h: The part of ``cache_write`` that is cached for an hour.
        reasoning: The part of ``output`` that was reasoning.
        web_searches: Searches made by the provider's own tool.
        service_tier: The tier that served the request, such as ``"priority"``, if that changes its price.
        audio_input: The part of ``input`` that was audio.
        audio_output: The part of ``output`` that was audio.
    """

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    reasoning: int = 0
    web_searches: int = 0
    service_tier: str | None = None
    audio_input: int = 0
    audio_output: int = 0

    @classmethod
    def from_reply(cls, reply: object) -> "Usage | None":
        """Read a reply of OpenAI's chat, responses or embeddings API, or of Anthropic's messages API.

        Args:
            reply: The decoded JSON, or the SDK's object.

        Returns:
            None if the reply reports no usage.
        """
        usage = attribute(reply, "usage")
        if usage is None:
            return None
        is_chat = attribute(usage, "prompt_tokens") is not None
        inputs, outputs = ("prompt_tokens", "completion_tokens") if is_chat else ("input_tokens", "output_tokens")
        input_details, output_details = attribute(usage, f"{inputs}_details"), attribute(usage, f"{outputs}_details")
        # Anthropic leaves cached tokens out of its input, and OpenAI counts them in.
        read, written = _count(usage, "cache_read_input_tokens"), _count(usage, "cache_creation_input_tokens")
        total_input = _count(usage, inputs) + (0 if is_chat else read + written)
        # Some OpenAI-compatible servers count reasoning only in the total.
        total_output = max(_count(usage, outputs), _count(usage, "total_tokens") - total_input)
        if not total_input and not total_output:
            return None
        tier = attribute(reply, "service_tier") or attribute(usage, "speed")
        items = attribute(reply, "output")
        searches = sum(attribute(item, "type") == "web_search_call" for item in items) if type(items) is list else 0
        return cls(
            total_input,
            total_output,
            read or _count(input_details, "cached_tokens"),
            written or _count(input_details, "cache_write_tokens"),
            _count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
            _count(output_details, "reasoning_tokens") or _count(output_details, "thinking_tokens"),
            searches or _count(usage, "server_tool_use", "web_search_requests"),
            tier if isinstance(tier, str) else None,
            _count(input_details, "audio_tokens"),
            _count(output_details, "audio_tokens"),
        )


def _count(thing: object, *path: str) -> int:
    value = None if thing is None else attribute(thing, *path)
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0
