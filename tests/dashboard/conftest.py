import threading

import pytest

from agentguard_dashboard.board import Board
from agentguard_dashboard.server import Server
from tests.history.conftest import shared, store

__all__ = ["shared", "store"]


@pytest.fixture
def serve():
    servers = []

    def start(store, url=None):
        servers.append(Server(Board(store, url), 0))
        threading.Thread(target=servers[-1].serve_forever, args=[0.02], daemon=True).start()
        return servers[-1].url

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
