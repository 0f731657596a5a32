"""An MCP server whose tools keep to their caller's time. mcp_agent.py starts it."""

import time

import anyio
from mcp.server import MCPServer

import agentguard as ag
import agentguard_mcp

server = agentguard_mcp.guard(MCPServer("library"), max_seconds=60)
stopped: list[str] = []


@server.tool()
def index(pages: int) -> str:
    """Slow, but alive: each heartbeat reaches the client as progress."""
    for page in range(1, pages + 1):
        time.sleep(0.2)
        ag.heartbeat(page, pages)
    return f"indexed {pages} pages"


@server.tool()
async def search(query: str) -> str:
    """Hangs."""
    try:
        await anyio.sleep(3600)
    finally:
        stopped.append(query)
    return "nothing found"


@server.tool()
def status() -> str:
    return f"the server stopped {len(stopped)} search"


if __name__ == "__main__":
    server.run()
