"""The pool keeps its slots, and the private names that make it so are still there."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress

import anyio
import pytest

import agentguard as ag
from agentguard._http.httpcore_patches import adopt_pools
from tests.http.clients import PATIENCE, Caller, done, expires
from tests.http.servers import mute_listener

PATHS = ["/ok", "/ok", "/silent", "/stall", "/drop"]


def test_every_kind_of_pool_is_found_and_adopted_once(caller):
    for transport in (caller.transport(), caller.transport(proxy="http://127.0.0.1:1")):
        (pool,) = adopt_pools(transport)
        assert list(adopt_pools(transport)) == [pool]


async def all_slots_work(caller, client, server, slots=4):
    async with AsyncExitStack() as stack:
        with ag.budget(PATIENCE):
            for _ in range(slots):
                stack.push_async_callback(caller.close, await caller.open(client, server.url + "/stall"))


def limits(caller, slots=4):
    return caller.library.Limits(max_connections=slots, max_keepalive_connections=slots)


@pytest.mark.parametrize(("mode", "cancel"), [("asyncio", "anyio"), ("asyncio", "native"), ("trio", "anyio")])
def test_a_pool_of_four_survives_thousands_of_timeouts(library, server, mode, cancel):
    caller, chance = Caller(library, mode), random.Random(1)

    finished = []

    async def fetch(client):
        with suppress(TimeoutError, library.TransportError), ag.budget(chance.uniform(0, 0.008)):
            await client.get(server.url + chance.choice(PATHS))

    async def keep_timing_out(client):
        for _ in range(125):
            if cancel == "native":
                task = asyncio.create_task(fetch(client))
                asyncio.get_running_loop().call_later(chance.uniform(0, 0.008), task.cancel)
                await asyncio.wait([task])
                assert task.cancelled() or task.exception() is None
            else:
                await fetch(client)
        finished.append(True)

    async def main():
        async with caller.client(limits=limits(caller)) as client:
            async with anyio.create_task_group() as group:
                for _ in range(16):
                    group.start_soon(keep_timing_out, client)
            assert len(finished) == 16
            await all_slots_work(caller, client, server)

    caller.run(main)


def test_a_native_cancellation_at_any_await_costs_no_slot_and_strands_no_waiter(library, server):
    caller = Caller(library, "asyncio")
    server.script = [(200, {"connection": "close"}, {})]

    async def main():
        async with caller.client(limits=limits(caller, 1)) as client:
            for turns in range(80):
                first, victim, waiter = (asyncio.create_task(client.get(server.url + "/script")) for _ in range(3))
                for _ in range(turns):
                    await asyncio.sleep(0)
                    time.sleep(0.0002)  # Lets the server answer, so that the loop's turns reach every await.
                victim.cancel()
                await asyncio.wait_for(asyncio.gather(first, waiter), PATIENCE)
                await asyncio.gather(victim, return_exceptions=True)

    caller.run(main)


def test_a_sync_pool_of_four_survives_thousands_of_timeouts(library, server):
    caller, chance = Caller(library, "sync"), random.Random(1)

    def time_out(client):
        with suppress(TimeoutError, library.TransportError), ag.budget(chance.uniform(0, 0.008)):
            client.get(server.url + chance.choice(PATHS))

    async def main():
        async with caller.client(limits=limits(caller)) as client:
            with ThreadPoolExecutor(16) as threads:
                list(threads.map(time_out, [client] * 2000))
            await all_slots_work(caller, client, server)

    caller.run(main)


def test_a_tunnel_whose_handshake_timed_out_gives_back_its_slot(caller, server):
    async def main():
        async with caller.client(limits=limits(caller, 1), proxy=server.url) as client:
            with mute_listener() as listener, expires(0.2):
                await done(client.get(f"https://127.0.0.1:{listener.getsockname()[1]}"))
            await all_slots_work(caller, client, server, 1)

    caller.run(main)


def test_a_missing_private_name_is_an_error_that_names_it(caller):
    transport = caller.transport()
    (pool,) = [part for part in vars(transport).values() if hasattr(part, "connections")]
    del pool._requests
    with pytest.raises(RuntimeError, match=r"cannot work with httpcore2? \d.*has no _requests"):
        list(adopt_pools(transport))
