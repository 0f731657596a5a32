import asyncio
import shutil
from pathlib import Path

import pytest

from agentguard import runs
from agentguard.prediction.history import history_for
from agentguard.stores import open_store
from tests.runs.fixtures import program, workshop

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


def resumed_twice(program):
    """What a run of the workshop returns, and the steps that its first resume ran. A second must run none."""
    shutil.copy(Path(workshop.__file__).with_name("workshop-0.1.0.sqlite"), "copy.db")
    result, ran = asyncio.run(workshop.session(program, STORE)), workshop.ran.copy()
    assert (asyncio.run(workshop.session(program, STORE)), workshop.ran) == (result, [])
    return result, ran


def test_a_released_plan_runs_only_its_unfinished_node():
    done, ran = resumed_twice(workshop.planned)
    assert ran == ["measure table mm"]
    assert done == {
        "sweep": "sweep",
        "size": "measure top mm",
        "legs": [("leg 1", "order leg 1"), ("leg 2", "order leg 2")],
        "glue": "order glue",
        "check": "measure table mm",
    }


def test_released_scans_and_their_results_replay():
    (surveyed, count, prepared, stocked), ran = resumed_twice(workshop.scanned)
    assert ran == ["measure ash cm", "order ash", "ticket"]  # 0.1.0 did not save which item a ticket was for.
    assert (surveyed, count) == ([("nut", "measure nut mm"), ("bolt", "measure bolt mm")], 2)
    assert prepared == {"clamp": "measure clamp mm"}
    assert [(part, order) for part, (_, order) in stocked] == [
        (part, f"order {part}") for part in ("oak", "ash", "elm")
    ]


def test_released_methods_closures_defaults_and_fallbacks_replay():
    results, ran = resumed_twice(workshop.mixed)
    assert ran == ["measure lid mm"]
    assert results == [
        *["measure rail mm", "measure rail in", "measure rail mm"],
        *["book 1 for 1", "book 2 for 3", "clean 1", "clean 2"],
        *["paint door red", "order spare hinge", "order screws", "order nails", 1, 2, "measure lid mm"],
    ]
