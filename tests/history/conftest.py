import uuid

import pytest

from agentguard.prediction.history import HistoryFile, read_rows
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


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a file, and keeps the notes."""

    def read(content, **options):
        file = HistoryFile(tmp_path / "file", **options)
        file.path.write_bytes(content.encode() if isinstance(content, str) else content)
        read.notes = file.notes
        return list(read_rows(file))

    return read
