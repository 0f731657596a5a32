"""The fixtures that installing agentguard adds to pytest."""

import pytest

from agentguard._stores.protocol import Store
from agentguard._stores.urls import open_store


@pytest.fixture
def agentguard_store(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Store:
    """A new, empty default store for one test and the processes that it starts, so that nothing replays."""
    monkeypatch.setenv("AGENTGUARD_STORE", f"sqlite:///{tmp_path_factory.mktemp('agentguard')}/store.db")
    return open_store()
