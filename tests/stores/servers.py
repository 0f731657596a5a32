"""Real servers on loopback, and fixtures that give each test an empty store on one.

Import just the fixtures that you use: ``from tests.stores.servers import store_url``. A server starts when it is
first needed and serves the whole test process. Child processes can open the same URLs, except ``memory://``.
"""

import atexit
import functools
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from agentguard.stores import open_store

BUCKET = "agentguard-tests"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _serving(command, port):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 90
            while not _listening(port):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.02)
            yield port
        finally:
            process.kill()
            process.wait()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def running_redis(*options, executable="redis-server", port=None):
    """A context manager that runs a Redis of one's own, and gives its port."""
    port = port or free_port()
    return _serving([executable, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options], port)


@contextmanager
def running_s3():
    """Run moto's S3 server with one bucket, and give its port."""
    import http.client

    port = free_port()
    with _serving([sys.executable, str(Path(__file__).with_name("mock_s3.py")), str(port)], port):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("PUT", f"/{BUCKET}")
        assert connection.getresponse().status == 200
        connection.close()
        yield port


@functools.cache
def shared_port(running):
    servers = ExitStack()
    atexit.register(servers.close)
    return servers.enter_context(running())


def _empty_store(kind, request):
    name = uuid.uuid4().hex
    if kind == "memory":
        url = f"memory://{name}"
    elif kind == "sqlite":
        url = f"sqlite:///{request.getfixturevalue('tmp_path') / 'store.db'}"
    elif kind == "redis":
        request.getfixturevalue("program")("redis-server")
        url = f"redis://127.0.0.1:{shared_port(running_redis)}/0?prefix={name}"
    else:
        for variable, value in AWS_ENVIRONMENT.items():
            request.getfixturevalue("monkeypatch").setenv(variable, value)
        url = f"s3://{BUCKET}/{name}?endpoint_url=http://127.0.0.1:{shared_port(running_s3)}"
    request.addfinalizer(open_store(url).close)
    return url


@pytest.fixture
def redis_url(request):
    return _empty_store("redis", request)


@pytest.fixture
def s3_url(request):
    return _empty_store("s3", request)


@pytest.fixture(params=["memory", "sqlite", "redis", "s3"])
def store_url(request):
    return _empty_store(request.param, request)


@pytest.fixture(params=["sqlite", "redis", "s3"])
def shared_store_url(request):
    """Each store that several processes can share."""
    return _empty_store(request.param, request)
