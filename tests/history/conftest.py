import uuid

import pytest

from agentguard.stores import open_store


@pytest.fixture
def store():
    return open_store(f"memory://{uuid.uuid4().hex}")


@pytest.fixture
def shared(tmp_path):
    """A store that other processes can open."""
    store = open_store(f"sqlite:///{tmp_path}/history.db")
    yield store
    store.close()
