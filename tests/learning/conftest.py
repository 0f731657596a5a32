import pytest

import agentguard as ag
from agentguard._base import logs
from agentguard._learning import load, refresh, retraining
from agentguard.stores import open_store


@pytest.fixture(autouse=True)
def fresh_process(own_folder_and_settings, monkeypatch):
    ag.configure(retrain=False)
    monkeypatch.setattr(logs, "_logged", set())
    monkeypatch.setattr(load, "_queues", {})
    monkeypatch.setattr(load, "_queue", None)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The default store, also under the virtual clock."""
    monkeypatch.setenv("AGENTGUARD_STORE", f"sqlite:///{tmp_path}/history.db")
    return open_store()


@pytest.fixture
def events():
    seen = []
    with ag.subscribe(seen.append):
        yield lambda kind: [event for event in seen if event.kind == kind]


@pytest.fixture
def eager(monkeypatch):
    """The background works as ever, without its pauses."""
    monkeypatch.setattr(refresh, "TICK", 0.02)
    monkeypatch.setattr(refresh, "_REST", 0)
    monkeypatch.setattr(retraining, "WARM_UP", 0)
