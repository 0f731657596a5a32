"""Deleting, pruning and expiry never let an effect happen again unasked."""

import asyncio
import contextlib
import dataclasses
import math

import pytest

import agentguard as ag
from agentguard import runs
from agentguard.stores import open_store
from tests.stores.servers import store_url as store_url
from tests.support import eventually

made = []


@dataclasses.dataclass
class Receipt:
    id: str


@ag.step
async def pay(lost: bool) -> dict[str, list[Receipt]]:
    made.append("pay")
    if lost:
        raise ConnectionResetError
    return {}


@ag.step(idempotent=True)
async def price() -> None:
    made.append("price")


@pytest.fixture(autouse=True)
def nothing_made():
    made.clear()


def enter(run_id, **options):
    async def main():
        async with ag.resumable(run_id, **options):
            return await (price() if run_id == "quote" else pay(run_id == "lost"))

    return asyncio.run(main())


def test_a_deleted_run_that_made_effects_needs_a_fresh_start(store_url):
    for run_id in ("order", "quote"):
        enter(run_id, store=store_url)
        runs.signal(run_id, "unheard", store=store_url)
        runs.delete_run(run_id, store=store_url)
    for _ in range(2):
        with pytest.raises(ag.CheckpointError, match=r"made effects, and was deleted.*fresh=True"):
            enter("order", store=store_url)
    assert (runs.list_runs(store=store_url), open_store(store_url).blob_keys("signals/")) == ([], [])
    enter("quote", store=store_url)
    enter("order", store=store_url, fresh=True)
    enter("order", store=store_url)
    assert made == ["pay", "price", "price", "pay"]


def test_pruning_skips_unsettled_runs_and_says_so(caplog):
    enter("order")
    with contextlib.suppress(ConnectionResetError):
        enter("lost")
    before = runs.list_runs(state="unsettled")
    assert runs.prune_runs(older_than=0, unfinished=True) == ["order"]
    assert "Skipped 1 unsettled run, to be settled first: 'lost'" in caplog.text
    assert runs.list_runs() == before


def test_finished_runs_expire_after_the_setting():
    ag.configure(keep_finished_runs=math.inf)
    enter("order")
    enter("quote")
    assert (runs.prune_runs(), len(runs.list_runs())) == ([], 2)
    ag.configure(keep_finished_runs=1e-6)
    with ag.resumable("another"):
        eventually(lambda: len(runs.list_runs()) == 1)
    with pytest.raises(ag.CheckpointError, match="was deleted"):
        enter("order")


def test_settling_takes_whatever_the_step_could_return():
    with contextlib.suppress(ConnectionResetError):
        enter("lost")
    value = {"paid": [Receipt("a")]}
    runs.settle("lost", runs.inspect_run("lost").unsettled[0].id, result=value)
    assert runs.inspect_run("lost").state == "interrupted"
    assert (enter("lost"), made) == (value, ["pay"])
