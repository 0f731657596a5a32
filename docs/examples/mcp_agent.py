"""Calls the tools of mcp_server.py, in another process, under a budget."""

import asyncio
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

import agentguard as ag
import agentguard_mcp

SERVER = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])


async def main() -> None:
    async with agentguard_mcp.guard(Client(SERVER)) as client:
        with ag.budget(30, idle=1):  # Takes longer than a second, but is never silent for one.
            print((await client.call_tool("index", {"pages": 8})).content[0].text)
        try:
            with ag.budget(0.5, name="search"):
                await client.call_tool("search", {"query": "tides"})
        except ag.BudgetExceeded as error:
            print("search gave up:", error.reason)
        await asyncio.sleep(0.2)
        print((await client.call_tool("status")).content[0].text)


if __name__ == "__main__":
    asyncio.run(main())
