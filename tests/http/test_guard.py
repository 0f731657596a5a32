import asyncio
import socket
import subprocess
import sys
import threading
import time

import anyio
import httpx
import pytest
import requests

import agentguard as ag
from agentguard import testing
from agentguard._budgets.handle import scope_of
from agentguard.budgets import on_heartbeat
from agentguard.http import guard
from agentguard.telemetry import continue_trace
from tests.http.clients import NO_CERTIFICATES, PATIENCE, Caller, done, expires
from tests.http.servers import Server, mute_listener

HANGS = ["/silent", "/trickle", "/headers", "/stall", "/redirect?hops=1000"]
UPLOAD = bytes(32 << 20)


@pytest.mark.parametrize("path", HANGS)
def test_a_hang_ends_with_the_budget_and_the_connection_is_closed(caller, server, path):
    async def main():
        async with caller.client(follow_redirects=True, max_redirects=2000) as client:
            await done(client.get(server.url + "/ok"))
            with expires():
                await done(client.get(server.url + path))
            assert "redirect" in path or server.requests[-1].hung_up.wait(PATIENCE)
            assert (await done(client.get(server.url + "/ok"))).text == "ok"

    caller.run(main)


@pytest.mark.parametrize("path", ["/deaf", "/sip"])
def test_a_slow_upload_ends_with_the_budget(caller, server, path):
    async def main():
        async with caller.client() as client:
            with expires():
                await done(client.post(server.url + path, content=UPLOAD))

    caller.run(main)


def test_an_upload_that_moves_is_not_idle(caller, server):
    async def main():
        async with caller.client() as client:
            with ag.budget(idle=0.6) as budget:
                response = await done(client.post(server.url + "/sip?every=0.025&size=1048576", content=UPLOAD))
            assert response.text == "ok" and budget.elapsed > 0.6

    caller.run(main)


def test_connecting_ends_with_the_budget(caller):
    async def main():
        async with caller.client() as client:
            with mute_listener(full=True) as listener, expires():
                await done(client.get(f"http://127.0.0.1:{listener.getsockname()[1]}"))

    caller.run(main)


def test_a_name_lookup_ends_with_the_budget(library, monkeypatch):
    release = threading.Event()

    def never_resolves(*args, **options):
        release.wait(60)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", never_resolves)
    with guard(library.Client(verify=NO_CERTIFICATES)) as client, expires():
        client.get("http://localhost")
    release.set()


def test_a_tls_handshake_ends_with_the_budget_and_its_socket_is_closed(caller):
    async def main():
        async with caller.client() as client:
            with mute_listener() as listener:
                with expires(0.3):
                    await done(client.get(f"https://127.0.0.1:{listener.getsockname()[1]}"))
                with listener.accept()[0] as peer:
                    peer.settimeout(PATIENCE)
                    while peer.recv(4096):
                        pass

    caller.run(main)


def test_waiting_for_the_pool_ends_with_the_budget(caller, server):
    async def main():
        async with caller.client(limits=caller.library.Limits(max_connections=1)) as client:
            holder = await caller.open(client, server.url + "/stall")
            with expires():
                await done(client.get(server.url + "/ok"))
            with expires(60, "idle", idle=0.15):
                await done(client.get(server.url + "/ok"))
            with ag.budget(60, idle=30), pytest.raises(caller.library.PoolTimeout):
                await done(client.get(server.url + "/ok", timeout=0.12))
            await caller.close(holder)
            assert len(server.requests) == 1

    caller.run(main)


def test_a_silent_stream_meets_the_idle_limit_and_keep_alives_meet_the_total(caller, server):
    async def main():
        async with caller.client() as client:
            with expires(60, "idle", idle=0.15):
                await done(client.get(server.url + "/stall"))
            with expires(0.9, "deadline", idle=0.6):
                await done(client.get(server.url + "/events?every=0.02"))

    caller.run(main)


def test_a_deadline_that_moves_is_followed_both_ways(caller, server):
    async def main():
        async with caller.client() as client:
            with ag.budget(0.4, idle=60) as budget:
                threading.Timer(0.02, scope_of(budget).reschedule, [60]).start()
                assert (await done(client.get(server.url + "/slow?seconds=0.5"))).text == "ok"
            with expires(60, idle=60) as budget:
                threading.Timer(0.05, scope_of(budget).reschedule, [0.15]).start()
                await done(client.get(server.url + "/silent"))

    caller.run(main)


def test_the_clients_own_shorter_timeout_still_raises_its_own_error(caller, server):
    async def main():
        async with caller.client(timeout=0.12) as client:
            with ag.budget(60, idle=30), pytest.raises(caller.library.ReadTimeout):
                await done(client.get(server.url + "/silent"))
            with ag.budget(60), pytest.raises(caller.library.WriteTimeout):
                await done(client.post(server.url + "/deaf", content=UPLOAD))

    caller.run(main)


def test_nothing_is_sent_once_time_is_up(caller, server):
    async def main():
        async with caller.client() as client:
            with expires(0.01):
                time.sleep(0.02)
                await done(client.get(server.url + "/ok"))

    caller.run(main)
    assert server.requests == []


def test_each_hop_carries_the_time_left_and_nothing_is_added_outside_a_budget(caller, server):
    async def main():
        async with caller.client(follow_redirects=True) as client:
            request = client.build_request("GET", server.url + "/redirect?hops=1")
            with ag.budget(30):
                await done(client.send(request))
            assert request.extensions["timeout"] == client.timeout.as_dict()
            await done(client.send(request))
            with ag.budget(idle=30):
                await done(client.get(server.url + "/ok"))

    caller.run(main)
    first, second, *others = (seen.headers.get("agentguard-timeout-ms") for seen in server.requests)
    assert 30_000 >= int(first) > int(second) > 20_000
    assert others == [None] * 3
    assert len({seen.port for seen in server.requests}) == 1


def test_hooks_mounts_and_timings_are_kept_and_guarding_twice_is_harmless(caller, server):
    statuses = []

    def note(response):
        statuses.append(response.status_code)
        return None if caller.is_sync else anyio.sleep(0)

    async def main():
        mounts = {"http://localhost": caller.library.MockTransport(lambda request: caller.library.Response(201))}
        async with caller.client(event_hooks={"response": [note]}, mounts=mounts) as client:
            assert guard(client) is client
            with ag.budget(30) as budget:
                beats = []
                on_heartbeat(budget, lambda *beat: beats.append(beat))
                await done(client.get("http://localhost"))
                assert len(beats) == 1
                assert (await done(client.get(server.url + "/ok"))).elapsed.total_seconds() > 0

    caller.run(main)
    assert statuses == [201, 200]


def test_a_proxy_from_the_environment_is_used_and_bounded(caller, server, monkeypatch):
    async def main():
        async with caller.client() as client:
            with expires():
                await done(client.get(server.url + "/headers"))

    with Server() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        caller.run(main)
    assert [seen.target for seen in proxy.requests] == [server.url + "/headers"]


@pytest.mark.parametrize("route", ["direct", "tunnel", "tls in tls"])
def test_tls_settings_are_kept_and_tls_is_bounded(caller, tls_server, trust, certificate, route):
    async def main():
        via = caller.library.Proxy(proxy.url, ssl_context=trust if route == "tls in tls" else None)
        async with caller.client(verify=trust, proxy=None if route == "direct" else via) as client:
            with ag.budget(30, idle=30):
                response = await done(client.post(tls_server.url + "/slow?seconds=0.12", content=bytes(1 << 20)))
            assert response.text == "ok"
            with expires():
                await done(client.get(tls_server.url + "/headers"))
            with expires():
                await done(client.post(tls_server.url + "/sip", content=UPLOAD))
        async with caller.client() as distrustful:
            with ag.budget(30), pytest.raises(caller.library.ConnectError):
                await done(distrustful.get(tls_server.url + "/ok"))

    with Server(certificate if route == "tls in tls" else None) as proxy:
        caller.run(main)
    assert bool(proxy.requests) == (route != "direct")


def test_a_client_that_was_used_before_it_was_guarded_is_bounded(caller, server):
    async def main():
        async with caller.client(guarded=False) as client:
            await done(client.get(server.url + "/ok"))
            with expires():
                await done(guard(client).get(server.url + "/headers"))

    caller.run(main)


def test_a_transport_that_wraps_or_hides_the_real_one_is_bounded(library, server):
    class Wrapping(library.BaseTransport):
        def __init__(self, inner):
            self.inner = inner

        def handle_request(self, request):
            return self.inner.handle_request(request)

    with library.HTTPTransport(verify=NO_CERTIFICATES) as real:
        hiding = library.MockTransport(lambda request: real.handle_request(request))
        for transport, path in [(hiding, "/silent"), (hiding, "/trickle"), (Wrapping(real), "/headers")]:
            with guard(library.Client(transport=transport, timeout=60)) as client, expires():
                client.get(server.url + path)


def test_a_body_is_held_to_the_budget_that_it_is_read_in(caller, server):
    async def main():
        async with caller.client() as client:
            with ag.budget(0.4):
                response = await caller.open(client, server.url + "/trickle?count=10")
            assert await caller.read(response) == b" " * 10
            response = await caller.open(client, server.url + "/stall")
            with expires():
                await caller.read(response)
            assert server.requests[-1].hung_up.wait(PATIENCE)

    caller.run(main)


def test_a_thread_without_a_budget_reads_under_the_one_that_sent_the_request(library, server):
    errors = []

    def read():
        with pytest.raises(ag.BudgetExceeded) as caught:
            response.read()
        errors.append(caught.value.path)

    with guard(library.Client(timeout=60, verify=NO_CERTIFICATES)) as client, ag.budget(0.4, name="call"):
        response = client.send(client.build_request("GET", server.url + "/stall"), stream=True)
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        reader.join(PATIENCE)
    assert errors == ["call"]


def test_two_clients_close_in_the_order_they_were_opened(caller, server):
    async def main():
        with ag.budget(30):
            async with caller.client() as first, caller.client() as second:
                responses = [await caller.open(client, server.url + "/stall") for client in (first, second)]
                for thing in (*responses, first, second):
                    await caller.close(thing)
        assert all(seen.hung_up.wait(PATIENCE) for seen in server.requests)

    caller.run(main)


@pytest.mark.anyio
async def test_a_consumer_breaks_off_and_another_task_closes_the_stream(library, server, anyio_backend):
    caller = Caller(library, anyio_backend)
    async with caller.client() as client:
        with ag.budget(0.5):
            response = await caller.open(client, server.url + "/events")
            chunks = response.aiter_bytes()
            await anext(chunks)
        assert ag.remaining() == anyio.current_effective_deadline() == float("inf")
        async with anyio.create_task_group() as group:
            group.start_soon(response.aclose)
        await chunks.aclose()
    assert server.requests[0].hung_up.wait(PATIENCE)


@pytest.mark.anyio
@pytest.mark.parametrize("path", ["/silent", "/stall"])
async def test_a_shield_does_not_lift_the_budget_but_detached_does(library, server, anyio_backend, path):
    async with Caller(library, anyio_backend).client() as client:
        with expires():
            try:
                with anyio.CancelScope(shield=True):
                    await client.get(server.url + path)
            finally:
                with ag.detached(30):
                    assert (await client.get(server.url + "/ok")).text == "ok"


@pytest.mark.anyio
async def test_a_sync_client_that_blocks_the_loop_meets_the_idle_limit(library, server):
    with guard(library.Client(timeout=60, verify=NO_CERTIFICATES)) as client, expires(60, "idle", idle=0.15):
        client.get(server.url + "/silent")


@pytest.mark.parametrize("path", ["/silent", "/stall", "/trickle"])
@pytest.mark.parametrize("limit", [{"seconds": 0.15}, {"seconds": 0.3, "idle": 0.15}])
def test_a_task_that_outlives_the_block_is_held_to_its_deadline(library, server, path, limit):
    async def main():
        async with Caller(library, "asyncio").client() as client:
            with ag.budget(name="call", **limit):
                task = asyncio.create_task(client.get(server.url + path))
            with pytest.raises(ag.BudgetExceeded, match="'call'"):
                await asyncio.wait_for(task, PATIENCE)

    asyncio.run(main())
    assert server.requests[0].hung_up.wait(PATIENCE)


def test_the_virtual_clock_waits_for_a_real_answer_and_jumps_past_a_hang(library, server):
    async def main():
        async with Caller(library, "asyncio").client(timeout=None) as client:
            with ag.budget(30) as budget:
                assert (await client.get(server.url + "/trickle?count=2&every=0.02")).text == "  "
            assert budget.elapsed < 1
            with ag.budget(3600, optional=True) as budget:
                await client.get(server.url + "/silent")
            assert budget.elapsed == pytest.approx(3600)
        with guard(library.Client(timeout=60, verify=NO_CERTIFICATES)) as blocking, expires():
            blocking.get(server.url + "/silent")

    testing.run(main, patience=0.5)


@pytest.mark.anyio
async def test_a_hidden_budget_is_not_sent_but_still_cancels(library, server, anyio_backend):
    async with Caller(library, anyio_backend).client() as client:
        with expires(0.4), ag.http.budget_hidden():
            await client.get(server.url + "/silent")
    assert "agentguard-timeout-ms" not in server.requests[0].headers


def test_what_is_not_a_client_is_refused(library):
    for wrong in (object(), library.Client, library.Request("GET", "http://localhost")):
        with pytest.raises(TypeError, match="client must be an httpx or httpx2"):
            guard(wrong)


def test_importing_loads_no_http_library():
    code = "import sys, agentguard.http; assert not {'httpx', 'httpx2', 'httpcore', 'httpcore2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("trusted", "told"), [((), False), ("*.0.0.1", True), (["127.0.0.1"], True), (["7.0.0.1"], False)]
)
@pytest.mark.parametrize("kind", [httpx.Client, requests.Session])
def test_tracestate_and_baggage_go_only_to_named_hosts(kind, server, trusted, told):
    incoming = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "vendor=alice", "baggage": "user=alice"}
    with guard(kind(), trusted_hosts=trusted) as client, continue_trace(incoming), ag.budget(30):
        client.get(server.url + "/ok")
    sent = {name: value for name, value in server.requests[0].headers.items() if name in incoming}
    assert sent == (incoming if told else {"traceparent": incoming["traceparent"]})


def test_a_redirect_to_another_host_loses_the_tracestate():
    seen = []

    def answer(request):
        seen.append("tracestate" in request.headers)
        return httpx.Response(*([307] if len(seen) == 1 else [200]), headers={"location": "http://other.test/"})

    client = guard(httpx.Client(transport=httpx.MockTransport(answer)), trusted_hosts=["ours.test"])
    with continue_trace({"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b"}), ag.budget(30):
        client.get("http://ours.test/", follow_redirects=True)
    assert seen == [True, False]


@pytest.mark.parametrize("host", ["https://example.com", "example.com:443", "*example.com", 5])
def test_a_trusted_host_that_could_never_match_is_refused(host):
    with pytest.raises((TypeError, ValueError), match="trusted_hosts"):
        guard(requests.Session(), trusted_hosts=[host])
