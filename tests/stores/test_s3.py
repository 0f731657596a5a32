"""The S3 store against moto, through a proxy that counts requests and can lose or delay them."""

import asyncio
import http.client
import http.server
import socket
import threading
import time
import types

import pytest

import agentguard as ag
from agentguard.stores import Append, CorruptData, RunLocked, StoreError, open_store
from agentguard_s3 import bucket
from tests.stores.servers import BUCKET, free_port, running_s3, shared_port
from tests.stores.servers import minio_url as minio_url
from tests.stores.servers import s3_url as s3_url

LARGE = bytes(100_000)


def send(method, path, body=b"", headers=()):
    connection = http.client.HTTPConnection("127.0.0.1", shared_port(running_s3))
    try:
        connection.request(method, path, body, dict(headers))
        answer = connection.getresponse()
        return answer.status, answer.getheaders(), answer.read()
    finally:
        connection.close()


class Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(types.SimpleNamespace(method=self.command, path=self.path, headers=self.headers))
        if proxy.overloaded:
            proxy.overloaded -= 1
            self.send_error(503)
            return
        hooks = proxy.hooks.pop(self.command, {})
        hooks.get("before", lambda: None)()
        status, headers, content = send(self.command, self.path, body, self.headers)
        if not hooks.get("lose_answer"):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay


@pytest.fixture
def proxy(s3_url):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay, bind_and_activate=False) as server:
        server.request_queue_size = 100
        server.server_bind()
        server.server_activate()
        server.requests, server.hooks, server.overloaded = [], {}, 0
        server.store = open_store(f"{s3_url.rpartition(':')[0]}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.store.close()
        server.shutdown()


def test_an_append_is_one_request_and_ten_thousand_records_are_read_with_few(proxy):
    lease = proxy.store.acquire("run", "owner", 600)
    proxy.requests.clear()
    for position in range(10):
        assert proxy.store.append([Append(lease, position, [bytes(1000)])]) == [None]
    assert [(request.method, request.headers["Expect"]) for request in proxy.requests] == [("PUT", None)] * 10
    for position in range(10, 10_000, 30):
        assert proxy.store.append([Append(lease, position, [bytes(1000)] * 30)]) == [None]
    proxy.requests.clear()
    assert proxy.store.read("run") == [bytes(1000)] * 10_000
    assert len(proxy.requests) < 160


@pytest.mark.parametrize("record", [b"stale", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("then", ["append", "clear", "delete"])
def test_a_write_that_is_on_its_way_during_a_takeover_is_refused(proxy, s3_url, record, then):
    other = open_store(s3_url)
    stale = proxy.store.acquire("run", "first", 600)

    def take_over():
        lease = other.acquire("run", "second", 600, replacing="first")
        other.append([Append(lease, 0, [LARGE + b"second"])])
        if then != "append":
            getattr(other, then)(lease)

    proxy.hooks["PUT"] = {"before": take_over}
    assert isinstance(proxy.store.append([Append(stale, 0, [record])])[0], RunLocked)
    assert other.read("run") == ([LARGE + b"second"] if then == "append" else [])


@pytest.mark.parametrize(("operation", "held_up"), [("clear", "POST"), ("delete", "POST"), ("delete", "DELETE")])
def test_a_slow_clean_up_spares_the_next_owners_records(proxy, s3_url, operation, held_up):
    other = open_store(s3_url)
    first = proxy.store.acquire("run", "first", 600)
    proxy.store.append([Append(first, 0, [LARGE])])

    def take_over():
        other.append([Append(other.acquire("run", "second", 600, replacing="first"), 0, [LARGE + b"second"])])

    proxy.hooks[held_up] = {"before": take_over}
    getattr(proxy.store, operation)(first)
    assert other.read("run") == [LARGE + b"second"]


def test_a_write_whose_answer_is_lost_lands_once_and_succeeds(proxy):
    def losing(method, *arguments, **options):
        proxy.hooks["PUT"] = {"lose_answer": True}
        return method(*arguments, **options)

    store = proxy.store
    lease = losing(store.acquire, "run", "owner", 600)
    assert losing(store.append, [Append(lease, 0, [b"a"])]) == [None]
    assert losing(store.append, [Append(lease, 1, [LARGE])]) == [None]
    assert losing(store.put_blob, "key", b"a", if_absent=True) is True
    assert store.read("run") == [b"a", LARGE]


@pytest.mark.parametrize(("method", "index"), [("DELETE", -2), ("PUT", -2), ("PUT", -1)])
def test_a_missing_or_damaged_object_is_corrupt_data(proxy, method, index):
    proxy.store.append([Append(proxy.store.acquire("audit", "owner", 600), 0, [LARGE])])
    request = proxy.requests[index]
    send(method, request.path, b"\1damaged", {"Authorization": request.headers["Authorization"]})
    with pytest.raises(CorruptData, match="audit"):
        proxy.store.read("audit")


def test_a_deleted_run_leaves_no_object(s3_url):
    store = open_store(s3_url)
    lease = store.acquire("run", "owner", 600)
    store.append([Append(lease, 0, [LARGE])])
    listing = f"/{BUCKET}?list-type=2&prefix={s3_url.split('/')[3].partition('?')[0]}"
    assert send("GET", listing)[2].count(b"<Key>") == 2
    store.delete(lease)
    assert send("GET", listing)[2].count(b"<Key>") == 0


def test_a_machine_whose_clock_is_ahead_does_not_take_a_live_run(s3_url, monkeypatch):
    open_store(s3_url).acquire("run", "first", 120)
    monkeypatch.setattr(bucket, "time", types.SimpleNamespace(time=lambda: time.time() + 600))
    with pytest.raises(RunLocked):
        open_store(s3_url).acquire("run", "second", 120)


def test_the_endpoint_can_come_from_the_environment(s3_url, monkeypatch):
    place, _, endpoint = s3_url.partition("?endpoint_url=")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    open_store(place).put_blob("key", b"a")
    open_store(place).close()
    assert open_store(s3_url).get_blob("key") == b"a"


def test_a_missing_bucket_and_a_dead_or_silent_server_are_store_errors(s3_url):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        open_store(s3_url.replace(BUCKET, "missing")).read("run")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (free_port(), silent.getsockname()[1]):
            store = open_store(f"s3://{BUCKET}?endpoint_url=http://127.0.0.1:{port}&timeout=0.5")
            with pytest.raises(StoreError, match=f"cannot use the store s3://{BUCKET}"):
                store.acquire("run", "owner", 60)
            store.close()


def test_a_run_with_the_longest_id_is_steered_on_minio(minio_url):
    run_id = "../é" * 128

    async def main():
        async with ag.resumable(run_id, store=minio_url):
            return await ag.step(asyncio.sleep)(0, await ag.wait_for("approval", park=True))

    assert asyncio.run(main()) is None
    ag.runs.signal(run_id, "approval", LARGE, store=minio_url)
    assert [entry.run_id for entry in ag.runs.list_runs(state="interrupted", store=minio_url)] == [run_id]
    assert asyncio.run(main()) == asyncio.run(main()) == LARGE
    ag.runs.delete_run(run_id, store=minio_url)
    with pytest.raises(ag.CheckpointError, match="was deleted"):
        asyncio.run(main())


def test_a_server_that_is_overloaded_for_a_while_is_waited_for(proxy):
    proxy.overloaded = 5
    assert proxy.store.put_blob("key", b"a")
    assert (proxy.overloaded, proxy.store.get_blob("key")) == (0, b"a")
