import os
import ssl

import httpx
import httpx2
import pytest
import trustme

from tests.http.clients import Caller
from tests.http.servers import Server


@pytest.fixture(autouse=True)
def no_outside_proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def trust(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


@pytest.fixture
def certificate(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.fixture
def tls_server(certificate):
    with Server(certificate) as server:
        yield server


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


@pytest.fixture(params=["httpx sync", "httpx2 sync", "httpx asyncio", "httpx2 trio"])
def caller(request):
    """The other two pairs run in the tests of the pool, of steps and of the SDKs."""
    name, mode = request.param.split()
    return Caller({"httpx": httpx, "httpx2": httpx2}[name], mode)
