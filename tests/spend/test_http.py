"""A guarded HTTP client under a cap, against a provider that keeps its own bill."""

import asyncio
import gzip
import json
import random
from contextlib import suppress

import anthropic
import httpx2
import openai
import pytest
import requests

import agentguard as ag
from agentguard._spend import ModelRequest, Usage, hold_request
from agentguard.http import guard
from tests.agents.provider import PRICES, Provider, Reply, Server
from tests.http.clients import NO_CERTIFICATES, Caller, done

HELLO = [{"role": "user", "content": "hello " * 200}]
LONG = "word " * 40_000
TOOL = {"name": "search", "description": "Searches.", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(autouse=True)
def prices():
    ag.configure(prices={"m": PRICES})


@pytest.fixture
def provider():
    with Server() as provider:
        provider.script = lambda request: Reply("an answer of a few words", reasoning=20)
        yield provider


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request):
    return request.param


@pytest.fixture(params=["sync", "asyncio"])
def caller(request):
    return Caller(httpx2, request.param)


def creator(api, http, url, **options):
    """The SDK's function for one of the three APIs, with a conversation as its first argument."""
    kind = "Async" if isinstance(http, httpx2.AsyncClient) else ""
    options |= {"api_key": "x", "base_url": url, "http_client": http, "timeout": 60}
    if api == "messages":
        create = getattr(anthropic, f"{kind}Anthropic")(**options).messages.create
        return lambda messages, **more: create(**{"model": "m", "messages": messages, "max_tokens": 8000} | more)
    client = getattr(openai, f"{kind}OpenAI")(**options)
    if api == "chat":
        return lambda messages, **more: client.chat.completions.create(**{"model": "m", "messages": messages} | more)
    return lambda messages, **more: client.responses.create(**{"model": "m", "input": messages} | more)


def converse(caller, api, provider, script):
    async def main():
        async with caller.client(trust_env=False) as http:
            create = creator(api, http, provider.url)

            async def ask(messages=HELLO, stream=False, **options):
                reply = await done(create(messages, stream=stream, **options))
                return await caller.drain(reply) if stream else reply

            await script(ask)

    caller.run(main)


def assert_billed(scope, provider):
    assert (scope.spent.tokens, scope.spent.dollars) == (provider.tokens, pytest.approx(provider.dollars))
    assert provider.bill and not provider.refusals


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_spent_is_the_providers_bill(caller, api, provider, stream):
    async def script(ask):
        cached = {"cache_control": {"type": "ephemeral"}} if api == "messages" else {}
        with ag.budget(dollars=5) as scope:
            for _ in range(2):
                reply = await ask([{"role": "user", "content": "hello " * 2000}], stream, extra_body=cached)
        assert_billed(scope, provider)
        assert provider.bill[1].cache_read
        if api == "chat" and stream:
            assert all(chunk.choices for chunk in reply)

    converse(caller, api, provider, script)


def test_with_no_cap_a_request_is_counted_but_never_changed(caller, api, provider):
    async def script(ask):
        with ag.budget(60) as scope:
            await ask()
        assert_billed(scope, provider)
        await ask()
        assert provider.requests[0].body == provider.requests[1].body

    converse(caller, api, provider, script)


def test_the_callers_own_usage_chunk_stays(caller, provider):
    async def script(ask):
        with ag.budget(tokens=100_000):
            assert (await ask(stream=True, stream_options={"include_usage": True}))[-1].usage

    converse(caller, "chat", provider, script)


@pytest.mark.parametrize("stream", [False, True])
def test_replies_are_cut_to_fit_and_then_refused(caller, api, provider, stream):
    provider.script = lambda request: Reply(LONG)

    async def script(ask):
        with pytest.raises(ag.SpendExceeded) as caught, ag.budget(tokens=12_000, name="cap") as scope:
            while True:
                await ask(stream=stream)
        assert (caught.value.path, caught.value.unit, caught.value.spent) == ("cap", "tokens", provider.tokens)
        assert_billed(scope, provider)
        assert 9000 < provider.tokens <= 12_000

    converse(caller, api, provider, script)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_that_the_cap_cut_never_reaches_the_caller(caller, api, provider, stream):
    provider.script = lambda request: Reply(calls=[("search", {"query": LONG})])
    tools = {
        "chat": {"type": "function", "function": TOOL},
        "responses": {"type": "function", **TOOL},
        "messages": {"name": "search", "input_schema": TOOL["parameters"]},
    }

    async def script(ask):
        with pytest.raises(ag.SpendExceeded, match="cut off in a tool call"), ag.budget(tokens=8000) as scope:
            await ask(stream=stream, tools=[tools[api]])
        assert len(provider.bill) == 1 and provider.tokens <= scope.spent.tokens <= 8000

    converse(caller, api, provider, script)


@pytest.mark.parametrize("agent_holds", [False, True])
def test_each_of_an_sdks_retries_is_held_and_a_request_counts_once(api, provider, agent_holds):
    replies = iter([Reply(status=529), Reply("lost", drops=True), Reply("here")])
    provider.script = lambda request: next(replies)

    async def script(ask):
        with ag.budget(tokens=100_000) as scope:
            if agent_holds:
                with await hold_request(ModelRequest("m", 2000, 1500)) as hold:
                    hold.settle(Usage.from_reply(await ask()))
            else:
                await ask()
        lost = scope.spent.tokens - provider.bill[1].tokens
        assert lost == 3500 if agent_holds else provider.bill[0].input <= lost - provider.requests[1].limit < 1400

    converse(Caller(httpx2, "asyncio"), api, provider, script)


def test_a_stream_that_is_left_early_counts_at_its_hold(api, provider):
    with guard(httpx2.Client(trust_env=False, verify=NO_CERTIFICATES)) as http, ag.budget(tokens=100_000) as scope:
        provider.script = lambda request: Reply("one two three", pause=60)
        with creator(api, http, provider.url)(HELLO, stream=True) as stream:
            next(stream)
    assert scope.spent.tokens > provider.requests[0].limit > provider.tokens


def test_a_model_with_no_price_is_refused_before_it_is_called(caller, api, provider):
    async def script(ask):
        with pytest.raises(ValueError, match="'mystery' has no price"), ag.budget(dollars=1):
            await ask(model="mystery")
        assert not provider.requests

    converse(caller, api, provider, script)


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_session_is_metered(provider, stream):
    with guard(requests.Session()) as session, ag.budget(tokens=5000) as scope:
        session.trust_env = False
        body = {"model": "m", "messages": HELLO, "stream": stream}
        lines = list(session.post(provider.url + "/chat/completions", json=body, stream=stream).iter_lines())
        assert any(b"usage" in line for line in lines) is not stream
        with pytest.raises(ag.SpendExceeded):
            session.post(provider.url + "/chat/completions", json=body | {"n": 9})
    assert_billed(scope, provider)


def mocked(sent, *chunks, **headers):
    def answer(request):
        sent.append(request)
        return httpx2.Response(200, headers={"content-type": "application/json", **headers}, content=iter(chunks))

    return guard(httpx2.Client(transport=httpx2.MockTransport(answer), base_url="http://provider.test"))


USAGE = {"model": "m", "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def test_a_signed_request_is_never_altered():
    sent, body = [], json.dumps({"model": "m", "messages": HELLO, "max_tokens": 9000, "stream": True}).encode()
    client = mocked(sent, json.dumps(USAGE).encode())
    signature = {"authorization": "AWS4-HMAC-SHA256 Credential=x"}
    with ag.budget(tokens=11_000):
        client.post("/chat/completions", content=body, headers=signature)
    with pytest.raises(ag.SpendExceeded), ag.budget(tokens=9000):
        client.post("/chat/completions", content=body, headers=signature)
    assert [request.content for request in sent] == [body]


def test_a_compressed_reply_is_read():
    packed = gzip.compress(json.dumps(USAGE).encode())
    with ag.budget(tokens=50_000) as scope:
        client = mocked([], packed[:9], packed[9:], **{"content-encoding": "gzip"})
        assert client.post("/embeddings", json={"model": "m", "input": "hello"}).json() == USAGE
    assert scope.spent.tokens == 10


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_usage_chunk_is_hidden_wherever_the_stream_is_split(newline):
    word, usage, end = (
        f"data: {event}{newline * 2}".encode()
        for event in (json.dumps({"choices": [{"delta": {}}]}), json.dumps({"choices": [], **USAGE}), "[DONE]")
    )
    whole = word + usage + end
    for split in range(len(whole)):
        client = mocked([], whole[:split], whole[split:], **{"content-type": "text/event-stream"})
        with ag.budget(tokens=50_000) as scope:
            reply = client.post("/chat/completions", json={"model": "m", "messages": HELLO, "stream": True})
        assert (reply.content, scope.spent.tokens) == (word + end, 10)


def test_media_is_charged_afterwards_and_the_log_says_so(caplog):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
    body = {"model": "sees", "messages": [{"role": "user", "content": [image]}]}
    with ag.budget(tokens=10_000) as scope:
        mocked([], json.dumps(USAGE).encode()).post("/chat/completions", json=body)
    assert scope.spent.tokens == 10 and "'sees' has media" in caplog.text


def test_other_services_requests_pass_untouched():
    sent = []
    with ag.budget(tokens=0) as scope:
        for content in (b'{"text": "hello"}', b"[", b"\xff"):
            mocked(sent, b"{}").post("/messages", content=content)
    assert (len(sent), scope.spent.tokens) == (3, 0)


async def trial(seed):
    """Conversations through one client, until each is refused. Returns the share of the cap that was spent."""
    chance, provider = random.Random(seed), Provider()
    provider.bytes_per_token = chance.choice([1, 4])
    unit, is_lossy = chance.choice(["tokens", "dollars"]), chance.random() < 0.5
    cap = chance.randint(20_000, 200_000) * {"tokens": 1, "dollars": 5e-6}[unit]

    def script(request):
        fate = chance.random() if is_lossy else 1
        text = "word " * int(chance.expovariate(1 / 600) + 1)
        return Reply(
            text,
            after=5 if fate < 0.03 else 0,
            drops=0.03 < fate < 0.06,
            status=529 if fate > 0.95 and is_lossy else 200,
        )

    provider.script = script
    http = guard(httpx2.AsyncClient(transport=provider.transport(httpx2), base_url=f"http://{seed}.test"))

    async def agent(number):
        path, key = chance.choice([("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")])
        messages = [{"role": "user", "content": f"topic {number}"}]
        limit = {"max_tokens": 60_000} if path == "messages" else {}
        with suppress(ag.SpendExceeded), ag.budget(share=chance.choice([0.3, 1, 1])):
            while True:
                body = {"model": "m", key: messages, "stream": chance.random() < 0.5, **limit}
                with suppress(httpx2.ReadError, TimeoutError):
                    request = asyncio.ensure_future(http.post("/v1/" + path, json=body))
                    await asyncio.wait_for(request, 0.05 if is_lossy else None)
                result = "é" * int(chance.expovariate(1 / 1500) + 1)
                messages += {"role": "assistant", "content": "go on"}, {"role": "user", "content": result}

    with ag.budget(**{unit: cap}) as scope:
        await asyncio.gather(*map(agent, range(chance.randint(1, 32))))
    spent, billed = getattr(scope.spent, unit), getattr(provider, unit)
    assert billed <= spent + 1e-9 and spent <= cap + 1e-9 and not provider.refusals
    assert is_lossy or spent == pytest.approx(billed)
    return spent / cap


def test_the_bill_never_passes_a_cap_in_random_trials():
    used = [asyncio.run(trial(seed)) for seed in range(30)]
    assert sum(used) / len(used) > 0.75
