"""A guarded ``requests.Session``."""

import pickle
import signal
import socket
import subprocess
import threading
import time

import pytest
import requests
from requests.adapters import HTTPAdapter, Retry

import agentguard as ag
from agentguard.http import guard
from tests.http.clients import PATIENCE, expires
from tests.http.servers import mute_listener
from tests.support import eventually, start_script


@pytest.fixture
def session():
    with guard(requests.Session()) as session:
        yield session


@pytest.mark.parametrize("path", ["/silent", "/trickle", "/headers", "/stall", "/redirect?hops=25"])
def test_a_hang_ends_with_the_budget(session, server, path):
    with expires():
        session.get(server.url + path)
    assert server.requests[-1].hung_up.wait(PATIENCE) or "redirect" in path
    assert session.get(server.url + "/ok").text == "ok"


def test_connecting_tls_and_uploading_end_with_the_budget(session, server):
    for scheme, full in (("http", True), ("https", False)):
        with mute_listener(full) as listener, expires():
            session.get(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}")
    with expires():
        session.post(server.url + "/deaf", data=bytes(1 << 26))


def test_tls_and_a_proxys_tunnel_work_and_are_bounded(session, server, tls_server, authority):
    with authority.cert_pem.tempfile() as path:
        for proxies in ({}, {"https": server.url}):
            with ag.budget(30, idle=30):
                assert session.get(tls_server.url + "/slow?seconds=0.12", verify=path, proxies=proxies).text == "ok"
            with expires():
                session.get(tls_server.url + "/trickle", verify=path, proxies=proxies)


def test_a_connection_from_before_the_guard_is_bounded_too(server):
    with requests.Session() as session:
        session.get(server.url + "/ok")
        assert guard(guard(session)) is session
        with expires():
            session.get(server.url + "/trickle")


def test_it_behaves_as_before_and_carries_the_time_left(session, server):
    session.get(server.url + "/ok")
    with ag.budget(30):
        response = session.get(server.url + "/bytes?size=300000&chunks=3")
        assert list(session.get(server.url + "/ok", stream=True).iter_lines(decode_unicode=True)) == [b"ok"]
        with pytest.raises(requests.ReadTimeout):
            session.get(server.url + "/silent", timeout=0.05)
    before, during = server.requests[:2]
    assert "agentguard-timeout-ms" not in before.headers and before.port == during.port
    assert 20_000 < int(during.headers["agentguard-timeout-ms"]) <= 30_000
    assert pickle.loads(pickle.dumps(response)).content == bytes(300_000)


def test_bytes_that_arrive_are_heartbeats(session, server):
    with expires(60, "idle", idle=0.15):
        session.get(server.url + "/stall")
    with expires(0.9, idle=0.6):
        session.get(server.url + "/trickle?every=0.02")


def test_a_streamed_body_is_held_to_the_budget_it_is_read_in(session, server):
    response = session.get(server.url + "/trickle", stream=True)
    with expires():
        response.json()
    response = session.get(server.url + "/trickle", stream=True)
    with expires():
        response.raw.read()


def test_an_adapters_own_retries_and_its_full_pool_end_with_the_budget(session, server):
    retries = Retry(total=9, backoff_factor=0, status_forcelist=[503])
    session.mount("http://", HTTPAdapter(max_retries=retries, pool_maxsize=1, pool_block=True))
    server.script[:] = [(503, {}, {}), (200, {}, {})]
    with ag.budget(30):
        assert session.get(server.url + "/script").ok
    server.script[:] = [(503, {"retry-after": "60"}, {})]
    for path in ("/script", "/silent"):
        with expires():
            session.get(server.url + path)
    assert len(server.requests) == 4
    with session.get(server.url + "/stall", stream=True), expires():
        session.get(server.url + "/ok")


def test_a_name_lookup_that_hangs_ends_with_the_budget(session, server, monkeypatch):
    released, look_up = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: released.wait(60) and look_up(*args))
    with expires():
        session.get(server.url + "/ok")
    released.set()


def test_ctrl_c_ends_a_blocked_request_at_once(server):
    script = """
        import sys, requests
        import agentguard as ag

        try:
            with ag.budget(600):
                ag.http.guard(requests.Session()).get(sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted")
    """
    with start_script(script, server.url + "/silent") as process:
        eventually(lambda: server.requests)
        began = time.monotonic()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == "interrupted\n"
    assert time.monotonic() - began < PATIENCE


def test_ctrl_c_that_another_thread_is_handed_ends_a_blocked_request_too(server):
    script = """
        import signal, sys, threading, requests
        import agentguard as ag

        def receive():
            input()
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        threading.Thread(target=receive, daemon=True).start()
        try:
            with ag.budget(600):
                ag.http.guard(requests.Session()).get(sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted")
    """
    with start_script(script, server.url + "/silent", stdin=subprocess.PIPE) as process:
        try:
            eventually(lambda: server.requests)
            assert process.communicate("\n", timeout=PATIENCE)[0] == "interrupted\n"
        finally:
            process.kill()
