"""Guarded clients inside steps: retries, Retry-After and streams, over real sockets."""

import time

import anyio
import pytest

import agentguard as ag
from tests.http.clients import PATIENCE, Caller, expires

pytestmark = pytest.mark.anyio


@pytest.fixture
async def client(library, anyio_backend, server):
    async with Caller(library, anyio_backend).client(base_url=server.url) as client:
        yield client


@pytest.fixture
def fetch(client):
    @ag.step(idempotent=True, backoff=0.01)
    async def fetch(path):
        return (await client.get(path)).raise_for_status().text

    return fetch


async def test_attempts_and_waits_on_a_silent_server_end_with_the_budget(fetch, server):
    with expires(1):
        await fetch.with_options(timeout=0.4, attempts=3)("/silent")
    assert 2 <= len(server.requests) <= 3
    assert all(int(seen.headers["agentguard-timeout-ms"]) <= 400 for seen in server.requests)
    assert all(seen.hung_up.wait(PATIENCE) for seen in server.requests)


async def test_passing_failures_are_retried_and_others_are_not(fetch, server, library):
    server.script = ["/drop", (503, {}, {}), (408, {}, {}), "/ok", (404, {}, {})]
    assert await fetch("/script") == "ok"
    with pytest.raises(library.HTTPStatusError, match="404"):
        await fetch("/script")
    assert len(server.requests) == 5


async def test_retry_after_is_waited_if_it_fits_and_fails_at_once_if_not(fetch, server, library):
    server.script = [(429, {"retry-after": "0.3"}, {}), "/ok", (429, {"retry-after": "50"}, {})]
    with ag.budget(20) as budget:
        assert await fetch("/script") == "ok"
        with pytest.raises(library.HTTPStatusError, match="429"):
            await fetch("/script")
        assert await fetch.with_options(fallback=lambda error, path: "cached")("/script") == "cached"
    first, second, _, _ = server.requests
    assert second.at - first.at >= 0.29 and budget.elapsed < PATIENCE


async def test_of_three_parallel_fetches_two_are_kept_and_one_times_out(fetch):
    scanned = await ag.scan(fetch.with_options(timeout=0.6, attempts=1), ["/ok", "/silent", "/ok"])
    ((path, error),) = scanned.failed
    assert (len(scanned.done), path, type(error)) == (2, "/silent", ag.BudgetExceeded)


async def test_the_thread_of_a_plain_step_ends_with_its_request(library, server):
    async with Caller(library, "sync").client() as client:
        fetch = ag.step(lambda: client.get(server.url + "/headers"), name="fetch")
        with anyio.move_on_after(0.3):
            await fetch()
        assert server.requests[0].hung_up.wait(PATIENCE)


@pytest.fixture
def events(client):
    @ag.step
    async def events(path):
        async with client.stream("GET", path) as response:
            async for line in response.aiter_lines():
                if not line.startswith(":") and line:
                    yield line

    return events


@pytest.mark.parametrize(("path", "reason"), [("/stall", "idle"), ("/events?every=0.02", "deadline")])
async def test_a_silent_stream_meets_the_idle_limit_and_keep_alives_the_total(events, server, path, reason):
    with pytest.raises(ag.BudgetExceeded) as caught:
        async for _ in events.with_options(idle=0.4, timeout=0.8)(path):
            pass
    assert caught.value.reason == reason
    assert server.requests[0].hung_up.wait(PATIENCE)


async def test_a_consumer_breaks_out_of_a_stream_and_another_task_closes_it(client, server):
    @ag.step(timeout=30)
    async def chunks():
        async with client.stream("GET", "/events") as response:
            async for chunk in response.aiter_bytes():
                yield chunk

    stream, began = chunks(), time.monotonic()
    async for _ in stream:
        break
    assert ag.remaining() == anyio.current_effective_deadline() == float("inf")
    async with anyio.create_task_group() as group:
        group.start_soon(stream.aclose)
    assert server.requests[0].hung_up.wait(PATIENCE) and time.monotonic() - began < PATIENCE
