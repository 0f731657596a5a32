"""A Starlette service behind the middleware, for a process of its own."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute

import agentguard as ag
from agentguard.http import BudgetMiddleware
from tests.http.servers import serve_asgi

notes = []


async def left(request):
    await request.body()
    trace_id = trace.get_current_span().get_span_context().trace_id
    return JSONResponse({"left": ag.remaining(), "trace": f"{trace_id:032x}", "notes": notes})


async def polite(request):
    await asyncio.sleep(60)


async def stubborn(request):
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(60)
    with ag.detached():
        await asyncio.sleep(60)


def blocking(request):
    time.sleep(60)


async def checking(request):
    while True:
        ag.check()


async def broken(request):
    raise TimeoutError("the app's own")


async def begun(request):
    async def chunks():
        yield b"half"
        await asyncio.sleep(60)

    return StreamingResponse(chunks())


async def background(request):
    async def work():
        await asyncio.sleep(0.6)
        notes.append("background")

    return JSONResponse({}, background=BackgroundTask(work))


async def talk(websocket):
    await websocket.accept()
    await websocket.send_text(str(ag.remaining()))
    await websocket.close()


@asynccontextmanager
async def lifespan(app):
    notes.append(f"started with {ag.remaining()}")
    yield


if __name__ == "__main__":
    trace.set_tracer_provider(TracerProvider())
    handlers = (left, polite, stubborn, blocking, checking, broken, begun, background)
    routes = [Route(f"/{handler.__name__}", handler, methods=["GET", "POST"]) for handler in handlers]
    serve_asgi(
        BudgetMiddleware(Starlette(routes=[*routes, WebSocketRoute("/talk", talk)], lifespan=lifespan), max_seconds=30)
    )
