import asyncio
import json
import math
import os
import subprocess
import sys
import uuid

import anyio
import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.session import ServerSession

import agentguard as ag
from agentguard.budgets import on_heartbeat
from agentguard_mcp import TIMEOUT_KEY, guard
from tests.http.clients import PATIENCE, expires
from tests.http.servers import ROOT, in_another_process
from tests.mcp.agent import STDIO, report, until_stopped
from tests.mcp.service import MAX_SECONDS, build

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def url():
    with in_another_process("tests.mcp.service") as url:
        yield url + "/mcp"


@pytest.fixture(scope="module", params=["stdio", "http", "http with a session"])
async def client(request, url):
    mode = "legacy" if "session" in request.param else "auto"
    async with guard(Client(STDIO if request.param == "stdio" else url, mode=mode)) as client:
        assert (await report(client))["pid"] != os.getpid()
        yield client


def says_timed_out(result):
    return result.is_error and "timed out" in result.content[0].text


async def test_a_tool_has_the_callers_time_up_to_the_servers_maximum(client):
    with ag.budget(10):
        assert 5 < (await report(client))["left"] <= 10
    with ag.budget(3600):
        assert 20 < (await report(client))["left"] <= MAX_SECONDS


async def test_malformed_times_are_ignored(client):
    for value in ("soon", "500", -1, True, [1], {}, 10**400):
        result = await client.call_tool("report", meta={TIMEOUT_KEY: value})
        assert 20 < result.structured_content["left"] <= MAX_SECONDS


async def test_the_callers_deadline_stops_the_tool(client):
    tag = uuid.uuid4().hex
    with expires(0.4):
        await client.call_tool("polite", {"tag": tag})
    await until_stopped(client, tag)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_session_over_a_guarded_http_client_survives_a_deadline(url, mode):
    async with (
        ag.http.guard(httpx2.AsyncClient(timeout=60, trust_env=False)) as http,
        guard(Client(streamable_http_client(url, http_client=http), mode=mode)) as client,
    ):
        with expires(0.4):
            await client.call_tool("polite", {"tag": mode})
        await until_stopped(client, mode)


async def test_a_task_that_outlives_the_block_is_held_to_its_deadline(client):
    with ag.budget(0.2, name="call"):
        task = asyncio.create_task(client.call_tool("polite"))
    with pytest.raises(ag.BudgetExceeded, match="'call'"):
        await asyncio.wait_for(task, PATIENCE)


@pytest.mark.parametrize("tool", ["polite", "stubborn", "blocking", "checking"])
@pytest.mark.parametrize("milliseconds", [0, 150])
async def test_no_tool_holds_the_answer_that_it_timed_out(client, tool, milliseconds):
    with anyio.fail_after(PATIENCE):
        assert says_timed_out(await client.call_tool(tool, meta={TIMEOUT_KEY: milliseconds}))


async def test_a_hundred_hung_sync_tools_starve_nothing(client):
    with anyio.fail_after(4 * PATIENCE):
        for _ in range(4):
            calls = (client.call_tool("blocking", meta={TIMEOUT_KEY: 200}) for _ in range(25))
            assert all(map(says_timed_out, await asyncio.gather(*calls)))
        assert (await report(client))["left"] > 20


async def test_heartbeats_in_a_tool_keep_the_caller_alive_and_silence_does_not(client):
    heard = []
    with ag.budget(idle=0.6) as budget:
        on_heartbeat(budget, lambda done, total, partial: heard.append((done, total)))
        await client.call_tool("beating", {"count": 15, "counted": False})
        await client.session.call_tool("beating", {"count": 15})
        assert heard[-1] == (15, 15)
    with expires(60, "idle", idle=0.2):
        await client.call_tool("polite")


async def test_the_last_heartbeat_arrives_if_the_tool_returns_while_it_is_being_sent(monkeypatch):
    server, sending, heard = MCPServer("counter"), anyio.Event(), []
    send = ServerSession.report_progress

    async def send_slowly(*args):
        sending.set()
        await anyio.sleep(0.1)
        await send(*args)

    @server.tool()
    async def count() -> str:
        ag.heartbeat(3, 3)
        await sending.wait()
        return "done"

    monkeypatch.setattr(ServerSession, "report_progress", send_slowly)
    async with guard(Client(guard(server))) as client:
        with ag.budget(60) as budget:
            on_heartbeat(budget, lambda done, total, partial: heard.append((done, total)))
            await client.call_tool("count", {})
    assert heard == [(3, 3)]


async def test_a_callers_callback_and_a_tools_own_reports_still_work(client):
    seen = []

    async def note(*progress):
        seen.append(progress)

    with ag.budget(idle=0.6):
        await client.call_tool("reporting", {"count": 12}, progress_callback=note)
    values = [done for done, _, _ in seen]
    assert values == sorted(set(values))
    assert [(done, total) for done, total, message in seen if message] == [(done, 12) for done in range(12)]


async def test_errors_pass_through_as_they_were(client):
    with ag.budget(10):
        with pytest.raises(MCPError, match="refused"):
            await client.call_tool("refusing")
        assert "Unknown tool" in (await client.call_tool("no/such tool")).content[0].text


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_both_processes_make_one_trace_with_one_span_for_the_tool(url, transport):
    command = [sys.executable, "-m", "tests.mcp.agent", url if transport == "http" else "stdio"]
    spans = json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    (root,) = (span for span in spans if span["name"] == "agent")
    names = {span["id"]: span["name"] for span in spans}
    in_trace = [span for span in spans if span["trace"] == root["trace"] and "cancelled" not in span["name"]]
    assert sorted((span["name"], names.get(span["parent"])) for span in in_trace) == [
        ("MCP send tools/call polite", "agent"),
        ("agent", None),
        ("tools/call polite", "MCP send tools/call polite"),
    ]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(("limit", "why"), [("max_seconds", "the server's limit of 0.1 s"), ("idle", "sign of life")])
def test_the_servers_own_limits_come_back_as_tool_errors(backend, limit, why):
    async def main():
        async with guard(guard(Client(build(**{limit: 0.1})))) as client:
            with ag.budget(30):
                return await client.call_tool("polite")

    with anyio.from_thread.start_blocking_portal(backend) as portal:
        result = portal.call(main)
    assert says_timed_out(result) and why in result.content[0].text


def test_the_timeout_of_a_tool_that_is_a_step_is_explained():
    server = guard(guard(MCPServer("own")), max_seconds=60)

    @server.tool()
    @ag.step(timeout=5)
    async def hang() -> None:
        await anyio.sleep_forever()

    async def main():
        async with Client(server) as client:
            return await client.call_tool("hang")

    result = ag.testing.run(main)
    assert says_timed_out(result) and "its own limit of 5 s" in result.content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_tools_own_reports_satisfy_the_servers_idle_limit(mode):
    server = guard(MCPServer("reports"), idle=5)

    @server.tool()
    async def work(ctx: Context) -> None:
        for done in range(4):
            await anyio.sleep(3)
            await ctx.report_progress(done, 4)

    async def main():
        async with guard(Client(server, mode=mode)) as client, ag.budget(60):
            return await client.call_tool("work")

    assert not ag.testing.run(main).is_error


async def test_a_server_in_the_same_process_stays_out_of_the_callers_run():
    async with Client(build()) as client, ag.resumable("run", store="memory://"):
        assert (await report(client))["left"] > 20


async def test_misuse_is_refused_by_name():
    for value in (0, math.nan, "5"):
        with pytest.raises((TypeError, ValueError), match="max_seconds"):
            guard(MCPServer("tests"), max_seconds=value)
    with pytest.raises(TypeError, match="mcp Client"):
        guard(object())
    with pytest.raises(TypeError, match="a server's options"):
        guard(Client(build()), max_seconds=1)
    async with Client(build()) as client:
        with pytest.raises(ValueError, match="before entering"):
            guard(client)


def test_the_example_runs():
    example = ROOT / "docs" / "examples" / "mcp_agent.py"
    output = subprocess.run([sys.executable, example], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output.splitlines() == ["indexed 8 pages", "search gave up: deadline", "the server stopped 1 search"]


async def test_a_tools_spending_is_charged_to_the_caller_and_held_to_a_share_of_its_cap(client):
    with ag.budget(dollars=10) as scope:
        assert not (await client.call_tool("buy", {"dollars": 2})).is_error
        assert (await client.call_tool("buy", {"dollars": 1, "then": "crash"})).is_error
        with pytest.raises(MCPError):
            await client.call_tool("buy", {"dollars": 1, "then": "refuse"})
        refused = await client.call_tool("buy", {"dollars": 5})
    assert "ran out of dollars: its cap was 3" in refused.content[0].text
    assert scope.spent.dollars == 4


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_server_in_the_callers_process_charges_it_once(mode):
    with ag.budget(dollars=10) as outer:
        async with guard(Client(build(), mode=mode)) as client:
            with ag.budget() as inner:
                await client.call_tool("buy", {"dollars": 2})
    assert (inner.spent.dollars, outer.spent.dollars) == (2, 2)


async def test_an_unguarded_server_under_a_cap_is_warned_of(caplog):
    server = MCPServer("plain")
    server.tool(name="uncounted")(lambda: "done")
    async with guard(Client(server)) as client:
        with ag.budget(dollars=1):
            await client.call_tool("uncounted")
    assert "MCP tool 'uncounted' reports no spending" in caplog.text
