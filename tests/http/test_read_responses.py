"""Metering where a transport hands over a response that it has read already, as caches and mocks do."""

import json

import httpx

import agentguard as ag
from tests.agents.provider import Provider


def test_the_usage_chunk_that_the_guard_asked_for_is_hidden():
    provider = Provider()

    def answer(request):
        _, headers, pieces = provider.answer(request.url.path, json.loads(request.content))
        return httpx.Response(200, headers=headers, content=b"".join(piece for piece, _ in pieces))

    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    with ag.http.guard(httpx.Client(transport=httpx.MockTransport(answer))) as client, ag.budget(tokens=9000) as scope:
        response = client.post("http://127.0.0.1/v1/chat/completions", json=body)
    *events, last = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert events and all(json.loads(event)["choices"] for event in events)
    assert last == "[DONE]"
    assert int(response.headers["content-length"]) == len(response.content)
    assert scope.spent.tokens == provider.tokens > 0
