"""Lets one test, written with ``await``, drive a sync client with no event loop and an async one on either loop."""

import inspect
import ssl
import time
from contextlib import asynccontextmanager, contextmanager

import anyio
import pytest

import agentguard as ag
from agentguard.http import guard

PATIENCE = 5
"""Far below the minute that a hang lasts, and far above the delays of a loaded machine."""
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""Loading the system's takes longer than most tests."""


async def done(result):
    return await result if inspect.isawaitable(result) else result


class Caller:
    def __init__(self, library, mode):
        self.library, self.mode = library, mode
        self.is_sync = mode == "sync"

    def run(self, main):
        if not self.is_sync:
            return anyio.run(main, backend=self.mode)
        with pytest.raises(StopIteration) as end:
            main().send(None)
        return end.value.value

    def transport(self, **options):
        kind = self.library.HTTPTransport if self.is_sync else self.library.AsyncHTTPTransport
        return kind(**{"verify": NO_CERTIFICATES, **options})

    @asynccontextmanager
    async def client(self, guarded=True, **options):
        kind = self.library.Client if self.is_sync else self.library.AsyncClient
        client = kind(**{"timeout": 60, "verify": NO_CERTIFICATES, **options})
        try:
            yield guard(client) if guarded else client
        finally:
            await self.close(client)

    async def close(self, thing):
        await done(thing.close() if self.is_sync else thing.aclose())

    async def open(self, client, url):
        return await done(client.send(client.build_request("GET", url), stream=True))

    async def read(self, response):
        return await done(response.read() if self.is_sync else response.aread())

    async def drain(self, stream):
        return list(stream) if self.is_sync else [item async for item in stream]


@contextmanager
def expires(seconds=0.15, reason="deadline", **options):
    """The block must be ended by a budget with these options, and with that budget's own error."""
    began = time.monotonic()
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(seconds, name="call", **options) as budget:
        yield budget
    assert (caught.value.path, caught.value.reason) == ("call", reason)
    assert budget.timings.cut == 1
    assert caught.value.limit - 0.01 <= time.monotonic() - began < PATIENCE
