import pytest

import agentguard as ag
from agentguard._learning.intervals import Intervals
from agentguard._learning.load import process_load
from agentguard._learning.service import LearningService, register
from agentguard.stores import open_store

EAGER = Intervals(tick=0.02, rest=0, warm_up=0)


@pytest.fixture(autouse=True)
def fresh_process(own_folder_and_settings):
    ag.configure(retrain=False)
    yield
    process_load.set_queue_depth("pool", None)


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
def eager(store):
    """The background works as ever, without its pauses."""
    register(LearningService(store, EAGER))
