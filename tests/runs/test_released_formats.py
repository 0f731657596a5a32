import asyncio
import shutil
from pathlib import Path

import pytest

from agentguard import runs
from agentguard.prediction.history import history_for
from agentguard.stores import open_store
from tests.runs.fixtures import program

STORE = "sqlite:///copy.db"


@pytest.mark.parametrize("fixture", sorted(Path(program.__file__).parent.glob("*.db")), ids=lambda path: path.name)
def test_a_store_written_by_a_released_version_resumes(fixture):
    shutil.copy(fixture, "copy.db")
    info = runs.inspect_run("shop", store=STORE)
    assert (info.version, info.notes, len(info.unsettled)) == ("v1", {"colour": ["green"]}, 1)
    assert {row.task for row in history_for(open_store(STORE)).recent(99)} == {"look_up", "describe", "pay", "crawl"}

    program.ran.clear()
    assert asyncio.run(program.session(STORE)) == [
        {1: (Path("a/b"), {"z": 1.5, "a": None})},
        *["template", "queued", "paid", "queued"],
        ({"page": 7}, info.calls[-1].idempotency_key),
    ]
    assert program.ran == ["pay", "pay"]  # The one that was not performed, and the one allowed to run again.
