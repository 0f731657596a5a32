"""Between a model's stream of events and its whole reply."""

import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from agents import ModelResponse, Usage
from openai.types import responses
from openai.types.responses.response_usage import InputTokensDetails, OutputTokensDetails

from agentguard import agents as guard


def reply_of(response: responses.Response, finished_items: list[Any]) -> ModelResponse:
    counts = {} if response.usage is None else {name: getattr(response.usage, name) for name in _COUNTS}
    usage = Usage(requests=1, **{name: value for name, value in counts.items() if value is not None})
    return ModelResponse(response.output or finished_items, usage, response.id)


_COUNTS = ("input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details", "total_tokens")


def sdk_usage(usage: guard.Usage | None) -> Usage:
    if usage is None:
        return Usage(requests=1)
    inputs = InputTokensDetails.model_construct(cached_tokens=usage.cache_read, cache_write_tokens=usage.cache_write)
    outputs = OutputTokensDetails(reasoning_tokens=usage.reasoning)
    return Usage(1, usage.input, inputs, usage.output, outputs, usage.input + usage.output)


def completed(response: responses.Response, reply: ModelResponse, number: int) -> Any:
    usage = responses.ResponseUsage.model_construct(**{name: getattr(reply.usage, name) for name in _COUNTS})
    whole = response.model_copy(update={"status": "completed", "output": reply.output, "usage": usage})
    return responses.ResponseCompletedEvent.model_construct(
        type="response.completed", sequence_number=number, response=whole
    )


def events_of(reply: ModelResponse, not_yet_shown: Callable[[str], str]) -> Iterator[Any]:
    """The events of a reply that was not streamed now: a replayed or a late one."""
    numbers = count()

    def event(kind: Any, name: str, **fields: Any) -> Any:
        return kind.model_construct(type=f"response.{name}", sequence_number=next(numbers), **fields)

    response = responses.Response.model_construct(
        id=reply.response_id, object="response", created_at=time.time(), status="in_progress", output=[]
    )
    yield event(responses.ResponseCreatedEvent, "created", response=response)
    for index, item in enumerate(reply.output):
        yield event(responses.ResponseOutputItemAddedEvent, "output_item.added", output_index=index, item=item)
        for position, part in enumerate(item.content if isinstance(item, responses.ResponseOutputMessage) else ()):
            if isinstance(part, responses.ResponseOutputText):
                place: dict[str, Any] = {
                    "item_id": item.id,
                    "output_index": index,
                    "content_index": position,
                    "logprobs": [],
                }
                yield event(
                    responses.ResponseTextDeltaEvent, "output_text.delta", delta=not_yet_shown(part.text), **place
                )
        yield event(responses.ResponseOutputItemDoneEvent, "output_item.done", output_index=index, item=item)
    yield completed(response, reply, next(numbers))
