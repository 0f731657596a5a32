"""Real servers on loopback, and fixtures that give each test an empty store on one.

Import just the fixtures that you use: ``from tests.stores.servers import store_url``. A server starts when it is
first needed and serves the whole test process. Child processes can open the same URLs, except ``memory://``.
"""

import atexit
import functools
import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from agentguard.stores import open_store
from tests.support import eventually

BUCKET = "agentguard-tests"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-only",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _serving(command, port, **options):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options)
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


def running_durable_redis():
    """One that takes effects."""
    return running_redis("--appendonly", "yes", "--appendfsync", "always")


def postgres_program(name):
    """Debian keeps PostgreSQL's server programs off the PATH."""
    return shutil.which(name) or max(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"), default=name)


class Postgres:
    """A PostgreSQL cluster of one's own, which can be stopped and started again."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--auth=trust", "--username=postgres", "--no-sync", "--encoding=UTF8", "--no-locale")

    def _run(self, name, *arguments):
        command = [postgres_program(name), "-D", self.folder, *arguments]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -k {self.folder}"
        self._run("pg_ctl", "-o", options, "-l", f"{self.folder}/log", "--wait", "start")

    def crash(self):
        self._run("pg_ctl", "--mode=immediate", "--wait", "stop")


@contextmanager
def running_postgres():
    with ExitStack() as stack:
        folder = tempfile.mkdtemp()  # At exit, a TemporaryDirectory would go before its server.
        stack.callback(shutil.rmtree, folder)
        server = Postgres(folder)
        server.start()
        stack.callback(server.crash)
        yield server


@contextmanager
def running_minio():
    """Run MinIO with one bucket, and give its port."""
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    port = free_port()
    key, secret = AWS_ENVIRONMENT["AWS_ACCESS_KEY_ID"], AWS_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]
    quiet = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
    environment = {**os.environ, **quiet, "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
    with _serving(["minio", "server", "--address", f"127.0.0.1:{port}", "data"], port, env=environment):
        client = botocore.session.get_session().create_client("s3", endpoint_url=f"http://127.0.0.1:{port}")

        def made():
            with suppress(ClientError, BotoCoreError):  # It listens before it is ready.
                with suppress(client.exceptions.BucketAlreadyOwnedByYou):  # An earlier try's answer was lost.
                    client.create_bucket(Bucket=BUCKET)
                return True

        eventually(made)
        yield port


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


@functools.cache
def _warm_bucket(running):
    """The first request imports so much that, on a busy machine, a virtual clock would take the store for hung."""
    url = f"s3://{BUCKET}/{{}}?endpoint_url=http://127.0.0.1:{shared_port(running)}"
    with closing(open_store(url.format("warm-up"))) as store:
        store.entry("none")
    return url


def _empty_store(kind, request):
    name = uuid.uuid4().hex
    if kind == "memory":
        url = f"memory://{name}"
    elif kind == "sqlite":
        url = f"sqlite:///{request.getfixturevalue('tmp_path') / 'store.db'}"
    elif kind == "redis":
        request.getfixturevalue("program")("redis-server")
        url = f"redis://127.0.0.1:{shared_port(running_durable_redis)}/0?prefix={name}"
    elif kind == "postgres":
        request.getfixturevalue("program")(postgres_program("initdb"))
        url = f"{shared_port(running_postgres).url}?schema={name}"
    else:
        if kind == "minio":
            request.getfixturevalue("program")("minio")
        running = running_minio if kind == "minio" else running_s3
        for variable, value in AWS_ENVIRONMENT.items():
            request.getfixturevalue("monkeypatch").setenv(variable, value)
        url = _warm_bucket(running).format(name)
    request.addfinalizer(open_store(url).close)
    return url


@pytest.fixture
def redis_url(request):
    return _empty_store("redis", request)


@pytest.fixture
def s3_url(request):
    return _empty_store("s3", request)


@pytest.fixture
def postgres_url(request):
    return _empty_store("postgres", request)


@pytest.fixture
def minio_url(request):
    return _empty_store("minio", request)


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres", "s3"])
def store_url(request):
    return _empty_store(request.param, request)


@pytest.fixture(params=["sqlite", "redis", "postgres", "s3"])
def shared_store_url(request):
    """Each store that several processes can share."""
    return _empty_store(request.param, request)
