import asyncio
import gc
import threading

import pytest

import agentguard as ag
from tests.agents import frameworks
from tests.agents.provider import Server, calling, tools_then_answer
from tests.support import eventually

_warm = set()


@pytest.fixture
def server(request):
    """The stand-in provider. The framework under test has made its first, slow call already.

    The test fails if a request broke a provider's rule, or changed anything that an answered request held.
    """
    with Server() as server:
        way = getattr(request.node, "callspec", None) and request.node.callspec.params.get("way")
        way = way or getattr(request.module, "WAY", None)
        if way and way not in _warm:
            _warm.add(way)
            server.script = tools_then_answer(calling("warm_up"))
            asyncio.run(_warm_up(way, server.url))
            server.requests.clear()
            server.script = tools_then_answer()
            gc.freeze()  # A full collection of these packages' objects can outlast a short budget.
            server.bill.clear()
        yield server
    assert not server.refusals
    assert not server.rewrites


async def _warm_up(way, url):
    def warm_up() -> str:
        return "warm"

    async with ag.resumable("warm-up", store="memory://", fresh=True):
        with ag.budget(100):
            await frameworks.build(way, url, [warm_up])("Go.")


@pytest.fixture
def release():
    """What a blocked tool waits for. No stray thread is left after the test."""
    event = threading.Event()
    yield event
    event.set()
    eventually(lambda: ag.stray_threads() == 0)
