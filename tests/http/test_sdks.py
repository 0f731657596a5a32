"""The real OpenAI and Anthropic SDKs, with their own retries and their ten-minute timeout left as they are."""

import asyncio
import pickle
import time
from contextlib import asynccontextmanager
from email.utils import formatdate

import anthropic
import httpx2
import openai
import pytest

import agentguard as ag
from agentguard._http.headers import retry_after
from tests.http.clients import PATIENCE, Caller, done, expires

ASK = {"model": "any", "max_tokens": 5, "messages": [{"role": "user", "content": "hello"}]}
ANSWER = (200, {}, {"id": "answer"})


@pytest.fixture(params=[openai, anthropic], ids=["openai", "anthropic"])
def sdk(request):
    return request.param


@pytest.fixture(params=["sync", "asyncio", "trio"])
def caller(request):
    return Caller(httpx2, request.param)


@asynccontextmanager
async def asker(sdk, caller, server):
    kind = ("" if caller.is_sync else "Async") + ("OpenAI" if sdk is openai else "Anthropic")
    async with caller.client(timeout=600) as http:
        client = getattr(sdk, kind)(api_key="none", base_url=server.url + "/script", http_client=http)
        create = client.chat.completions.create if sdk is openai else client.messages.create

        async def ask(stream=False):
            reply = await done(create(**ASK, stream=stream))
            return await caller.drain(reply) if stream else reply

        script, server.script = server.script, [ANSWER]
        await ask()  # The first call imports half the SDK.
        server.script, server.requests = script, []
        yield ask


async def is_cut_off(ask, stream):
    with pytest.raises(ag.BudgetExceeded, match="'call'") as caught:
        await ask(stream)
    return caught.value


@pytest.fixture
def no_sleeping(sdk, monkeypatch):
    def refuse(*args, **options):
        pytest.fail("the SDK planned a retry")

    monkeypatch.setattr(sdk._base_client.BaseClient, "_calculate_retry_timeout", refuse)


HANGS = [("/silent", False), ("/trickle", False), ("/headers", True), ("/events", True)]


@pytest.mark.parametrize(("path", "stream"), HANGS)
def test_the_budget_wins_with_no_retry(sdk, caller, server, path, stream, no_sleeping):
    async def main():
        async with asker(sdk, caller, server) as ask:
            with expires(0.25):
                raise await is_cut_off(ask, stream)

    server.script = [path]
    caller.run(main)
    (seen,) = server.requests
    assert seen.hung_up.wait(PATIENCE)


@pytest.mark.parametrize(("path", "stream"), HANGS)
def test_a_task_outside_the_scope_gets_the_expiry_itself(sdk, server, path, stream, no_sleeping):
    async def main():
        async with asker(sdk, Caller(httpx2, "asyncio"), server) as ask:
            with ag.budget(0.25, name="call"):
                task = asyncio.create_task(is_cut_off(ask, stream))
            return await asyncio.wait_for(task, PATIENCE)

    server.script = [path]
    copy = pickle.loads(pickle.dumps(asyncio.run(main())))
    assert (type(copy), copy.path, copy.limit) == (ag.BudgetExceeded, "call", 0.25)
    assert len(server.requests) == 1


def test_a_wait_that_fits_is_waited(sdk, caller, server):
    async def main():
        async with asker(sdk, caller, server) as ask:
            with ag.budget(30):
                assert (await ask()).id == "answer"

    server.script = [(429, {"retry-after": "0.2"}, {}), ANSWER]
    caller.run(main)
    first, second = server.requests
    assert second.at - first.at >= 0.19


@pytest.mark.parametrize(
    ("turn", "seconds", "error", "stream"),
    [
        ((429, {"retry-after": "50"}, {}), 20, "RateLimitError", False),
        ((503, {"retry-after-ms": "50000", "x-should-retry": "true"}, {}), 20, "InternalServerError", True),
        ((500, {}, {}), 0.5, "InternalServerError", False),
        ("/drop", 0.5, "APIConnectionError", False),
        ("/drop", 0.5, "APIConnectionError", True),
    ],
)
def test_a_wait_that_cannot_fit_raises_the_real_error_at_once(
    sdk, caller, server, turn, seconds, error, stream, no_sleeping
):
    async def main():
        async with asker(sdk, caller, server) as ask:
            with ag.budget(seconds), pytest.raises(getattr(sdk, error)):
                await ask(stream)

    server.script = [turn]
    caller.run(main)
    assert len(server.requests) == 1


def test_a_dropped_connection_is_retried_while_there_is_time(sdk, server):
    caller = Caller(httpx2, "sync")

    async def main():
        async with asker(sdk, caller, server) as ask:
            with ag.budget(30):
                assert (await ask()).id == "answer"

    server.script = ["/drop", ANSWER]
    caller.run(main)


def test_retry_after_is_read_in_each_of_its_forms():
    assert retry_after({"retry-after": "5"}) == retry_after({"retry-after-ms": "5000", "retry-after": "9"}) == 5
    assert 50 < retry_after({"retry-after": formatdate(time.time() + 60, usegmt=True)}) <= 60
    for malformed in ("", "soon", "-1", "nan", "Mon, 01 Jan 99999 00:00:00 GMT"):
        assert retry_after({"retry-after": malformed}) is None
