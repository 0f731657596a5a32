"""A guarded MCP server for a process of its own: ``stdio``, or the descriptor of a socket to serve HTTP on."""

import asyncio
import logging
import os
import sys
import time
from contextlib import suppress

import anyio
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import agentguard as ag
import agentguard_mcp
from tests.http.servers import serve_asgi

MAX_SECONDS = 30


def record_spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


def rows(exporter):
    return [
        {
            "name": s.name,
            "trace": hex(s.context.trace_id),
            "id": hex(s.context.span_id),
            "parent": s.parent and hex(s.parent.span_id),
        }
        for s in exporter.get_finished_spans()
    ]


def build(exporter=None, **limits):
    server = agentguard_mcp.guard(MCPServer("tests", log_level="CRITICAL"), **{"max_seconds": MAX_SECONDS, **limits})
    stopped = []

    @server.tool()
    def buy(dollars: float, then: str = "") -> str:
        ag.spend(dollars=dollars)
        if then:
            raise MCPError(-32000, "refused") if then == "refuse" else RuntimeError(then)
        return "bought"

    @server.tool()
    def report() -> dict[str, object]:
        return {
            "left": ag.remaining(),
            "stopped": stopped,
            "pid": os.getpid(),
            "spans": rows(exporter) if exporter else [],
        }

    @server.tool()
    async def polite(tag: str = "") -> str:
        try:
            await anyio.sleep(60)
        finally:
            stopped.append(tag)
        return "late"

    @server.tool()
    async def stubborn() -> str:
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(60)

    @server.tool()
    def blocking() -> str:
        time.sleep(60)
        return "late"

    @server.tool()
    async def checking() -> str:
        while True:
            ag.check()

    @server.tool()
    def beating(count: int, counted: bool = True) -> str:
        for done in range(1, count + 1):
            time.sleep(0.05)
            ag.heartbeat(*((done, count) if counted else ()))
        return "done"

    @server.tool()
    async def reporting(count: int, ctx: Context) -> str:
        for done in range(count):
            await ctx.report_progress(done, count, "working")
            ag.heartbeat()
            await anyio.sleep(0.06)
        return "done"

    @server.tool()
    async def refusing() -> str:
        raise MCPError(code=-32099, message="refused")

    return server


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    server = build(record_spans())
    if sys.argv[1] == "stdio":
        server.run()
    else:
        serve_asgi(server.streamable_http_app())
