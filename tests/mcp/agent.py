"""Calls a tool that hangs, in a process whose tracer provider is its own, and prints both sides' spans."""

import json
import sys
from contextlib import suppress

import anyio
from mcp import Client, StdioServerParameters

import agentguard as ag
from agentguard_mcp import guard
from tests.http.servers import ROOT
from tests.mcp.service import record_spans, rows

STDIO = StdioServerParameters(command=sys.executable, args=["-m", "tests.mcp.service", "stdio"], cwd=ROOT)


async def report(client):
    return (await client.call_tool("report")).structured_content


async def until_stopped(client, tag):
    with ag.budget(5):
        while tag not in (await report(client))["stopped"]:
            await anyio.sleep(0.02)


async def main(target):
    exporter = record_spans()
    async with guard(Client(STDIO if target == "stdio" else target)) as client:
        with suppress(ag.BudgetExceeded), ag.budget(0.5, name="agent"):
            await client.call_tool("polite", {"tag": "traced"})
        await until_stopped(client, "traced")
        await anyio.sleep(0.1)
        print(json.dumps(rows(exporter) + (await report(client))["spans"]))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
