"""Carries the budget across MCP: ``guard(client)`` sends the time left, and ``guard(server)`` keeps to it."""

from datetime import timedelta
from typing import TypeVar

from agentguard import needs_extra

with needs_extra("mcp"):
    from mcp.client import Client
    from mcp.server import MCPServer, Server

    from agentguard_mcp.client import client_middleware, guard_client
    from agentguard_mcp.meta import TIMEOUT_KEY
    from agentguard_mcp.server import ServerGuard, explain_own_timeouts

__all__ = ["TIMEOUT_KEY", "client_middleware", "guard"]

Peer = TypeVar("Peer")


def guard(peer: Peer, *, max_seconds: float | timedelta | None = None, idle: float | timedelta | None = None) -> Peer:
    """Guard an MCP ``Client``, before it is entered, or an ``MCPServer`` or ``Server``, and return it.

    A client holds each request to the current budget, sends the time left, and takes progress as heartbeats.
    A server runs each tool under its caller's time and caps. Guarding again is harmless; a server takes the new limits.

    Args:
        peer: The client or the server.
        max_seconds: On a server, the longest that a tool may take, whatever its caller allows.
        idle: On a server, the longest that a tool may go without a heartbeat.

    Returns:
        ``peer`` itself.
    """
    if isinstance(peer, MCPServer | Server):
        added = ServerGuard(max_seconds, idle)
        if isinstance(peer, MCPServer) and not any(isinstance(each, ServerGuard) for each in peer.middleware):
            explain_own_timeouts(peer)
        peer.middleware[:] = [*(each for each in peer.middleware if not isinstance(each, ServerGuard)), added]
    elif not isinstance(peer, Client):
        raise TypeError(f"guard takes an mcp Client, MCPServer or Server, not {type(peer).__name__}")
    elif max_seconds is not None or idle is not None:
        raise TypeError("max_seconds and idle are a server's options: put a client's calls in a budget or a step")
    else:
        guard_client(peer)
    return peer
