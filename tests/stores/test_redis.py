import logging
import socket
import subprocess
import traceback

import pytest
import redis

from agentguard.stores import Append, CorruptData, StoreError, open_store
from tests.stores.servers import free_port, running_redis
from tests.support import eventually


@pytest.fixture(autouse=True)
def installed(program):
    program("redis-server")


@pytest.fixture
def port():
    with running_redis() as port:
        yield port


def test_credentials_work_and_reach_no_error_log_or_repr(caplog):
    caplog.set_level(logging.DEBUG)
    with running_redis("--requirepass", "right/hunter2") as port:
        store = open_store(f"redis://:right%2Fhunter2@127.0.0.1:{port}/1?timeout=1")
        assert store.put_blob("key", b"a")
        assert open_store(f"redis://127.0.0.1:{port}/1?password=right%2Fhunter2").get_blob("key") == b"a"
        wrong = open_store(f"redis://default:hunter2@127.0.0.1:{port}")
        with pytest.raises(StoreError, match="Authentication") as refused:
            wrong.runs()
    with pytest.raises(StoreError) as lost:
        store.runs()
    # This server answers that it does not know the command, and quotes its arguments.
    with running_redis("--rename-command", "AUTH", "") as port, pytest.raises(StoreError, match="unknown") as quoted:
        open_store(f"redis://:hunter2@127.0.0.1:{port}").runs()
    errors = [refused.value, lost.value, quoted.value]
    assert [error.__context__ for error in errors] == [None] * 3
    shown = [store.url, repr(store), repr(wrong), caplog.text, *map(traceback.format_exception_only, errors)]
    assert "hunter2" not in str(shown)


def test_tls_checks_the_servers_certificate(program, tmp_path):
    key, certificate, port = str(tmp_path / "key"), str(tmp_path / "certificate"), free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True)
    tls = f"--port 0 --tls-port {port} --tls-auth-clients no".split()
    with running_redis(*tls, "--tls-key-file", key, "--tls-cert-file", certificate, port=port):
        assert open_store(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}").put_blob("key", b"a")
        with pytest.raises(StoreError, match="certificate"):
            open_store(f"rediss://127.0.0.1:{port}").runs()


def test_a_server_that_never_answers_is_a_store_error():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(StoreError, match="Timeout"):
        open_store(f"redis://127.0.0.1:{silent.getsockname()[1]}?timeout=0.2").acquire("run", "owner", 60)


def test_a_run_goes_on_after_a_durable_server_is_killed_and_restarted(tmp_path):
    port, options = free_port(), ("--dir", str(tmp_path), "--appendonly", "yes", "--appendfsync", "always")
    store = open_store(f"redis://127.0.0.1:{port}?timeout=1")
    with running_redis(*options, port=port):
        lease = store.acquire("run", "owner", 600)
        assert store.append([Append(lease, 0, [b"a"])]) == [None]
    with pytest.raises(StoreError):
        store.append([Append(lease, 1, [b"b"])])
    with running_redis(*options, port=port):
        eventually(lambda: not redis.Redis("127.0.0.1", port).info("persistence")["loading"])
        assert store.append([Append(lease, 1, [b"b"])]) == [None]
        assert store.read("run") == [b"a", b"b"]


def test_a_full_server_refuses_writes_and_can_still_be_read_and_pruned(port):
    store = open_store(f"redis://127.0.0.1:{port}")
    lease = store.acquire("run", "owner", 600)
    store.append([Append(lease, 0, [b"a"])])
    store.put_blob("key", b"a")
    redis.Redis("127.0.0.1", port).config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="maxmemory"):
        store.append([Append(lease, 1, [b"b"])])
    with pytest.raises(StoreError, match="maxmemory"):
        store.put_blob("other", b"b")
    assert store.read("run") == [b"a"]
    store.release(lease, finished=True)
    store.delete(store.acquire("run", "pruner", 60))
    store.delete_blobs(["key"])
    assert (store.runs(), store.blob_keys("")) == ([], [])


@pytest.mark.parametrize("evicted", [["run"], ["journal"], ["run", "journal"]])
def test_an_evicted_run_is_corrupt_rather_than_new(port, evicted):
    store = open_store(f"redis://127.0.0.1:{port}")
    lease = store.acquire("audit", "owner", 600)
    store.append([Append(lease, 0, [b"paid"])])
    redis.Redis("127.0.0.1", port).delete(*(f"agentguard:v1:{kind}:audit" for kind in evicted))
    assert store.append([Append(lease, 1, [b"more"])]) != [None]
    lease = store.acquire("audit", "next", 600, replacing="owner")
    with pytest.raises(CorruptData, match="'audit'"):
        store.read("audit")
    store.clear(lease)
    assert store.read("audit") == []
