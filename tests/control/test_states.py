"""Cancellation, states, inputs and progress."""

import asyncio
import contextlib
import sys

import anyio
import psutil
import pytest

import agentguard as ag
from agentguard import runs
from agentguard._stores.memory import MemoryStore
from tests.stores.servers import shared_store_url as shared_store_url
from tests.stores.servers import store_url as store_url
from tests.support import eventually, on_real_backends, run_really, start_script, virtual


class Killed(BaseException):
    pass


@ag.step
async def pay() -> None:
    raise ConnectionResetError


@ag.step(idempotent=True, attempts=1)
async def look_up() -> None:
    raise ValueError("no such order")


async def end_as(state, store):
    with contextlib.suppress(Killed, Exception):
        async with ag.resumable(state, store=store, inputs=(state, 1)):
            if state == "interrupted":
                raise Killed
            if state == "failed":
                await look_up()
            if state == "incomplete":
                with contextlib.suppress(ValueError):
                    await look_up()
            if state in ("unsettled", "cancelled"):
                with contextlib.suppress(ConnectionResetError):
                    await pay()
            if state in ("waiting", "unsettled"):
                await ag.sleep(3600, park=True)


def test_each_state_is_listed_and_explained(store_url):
    async def main():
        for state in runs.STATES[1:]:
            await end_as(state, store_url)
        assert runs.cancel("cancelled", reason="a duplicate", store=store_url)
        assert not runs.cancel("finished", store=store_url)
        async with ag.resumable("running", store=store_url):
            await asyncio.to_thread(check)

    def check():
        for state in runs.STATES:
            [entry] = runs.list_runs(state=state, store=store_url)
            assert (entry.run_id, entry.state, runs.inspect_run(state, store=store_url).state) == (state,) * 3
        assert [entry.state for entry in runs.list_runs(limit=3, store=store_url)] == [
            "running",
            "cancelled",
            "finished",
        ]
        assert len(runs.list_runs(state=["failed", "finished"], store=store_url)) == 2

    asyncio.run(main())
    infos = {state: runs.inspect_run(state, store=store_url) for state in runs.STATES}
    assert [infos[state].reason for state in ("failed", "cancelled", "interrupted", "finished")] == [
        *["ValueError: no such order", "a duplicate", "Killed", None]
    ]
    assert infos["waiting"].reason.startswith("sleeping until ")
    assert (infos["failed"].inputs, infos["running"].inputs) == (("failed", 1), None)


@virtual
async def test_the_first_inputs_stay():
    for inputs in (None, {"order": 1}, {"order": 2}):
        async with ag.resumable("r", inputs=inputs) as run:
            pass
    assert run.inputs == runs.inspect_run("r").inputs == {"order": 1}


@virtual
async def test_a_marked_run_waits_until_the_mark_is_cleared():
    for approved in (False, True):
        async with ag.resumable("r") as run:
            runs.mark_waiting("call-1", "waiting for an approval")
            if approved:
                runs.clear_waiting("call-1")
        info = runs.inspect_run("r")
        expected = ("finished", None) if approved else ("waiting", "waiting for an approval")
        assert (run.finished, run.parked, info.state, info.reason) == (approved, False, *expected)


WORKER = """
    import asyncio, os, sys
    import agentguard as ag

    @ag.step(idempotent=sys.argv[2] == "idempotent")
    async def work() -> None:
        await ag.run_process(["sh", "-c", "sleep 600 & echo $! > pid.tmp; mv pid.tmp pid; wait"])

    async def main():
        async with ag.resumable("r", store=sys.argv[1]):
            await (asyncio.sleep(600) if sys.argv[2] == "asleep" else work())

    try:
        asyncio.run(main())
    except ag.RunCancelled as error:
        print(error.run_id)
"""


def test_cancelling_ends_another_processs_work_and_its_children(shared_store_url, tmp_path):
    with start_script(WORKER, shared_store_url, "effect") as process:
        try:
            eventually((tmp_path / "pid").exists)
            grandchild = psutil.Process(int((tmp_path / "pid").read_text()))
            assert runs.inspect_run("r", store=shared_store_url).state == "running"
            runs.cancel("r", store=shared_store_url)
            assert process.communicate(timeout=60)[0] == "r\n"
        finally:
            process.kill()
    eventually(lambda: not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE)
    assert [entry.state for entry in runs.list_runs(state="cancelled", store=shared_store_url)] == ["cancelled"]


@pytest.mark.parametrize(("kind", "state"), [("effect", "unsettled"), ("idempotent", "interrupted")])
def test_a_killed_run_is_interrupted_unless_an_effect_was_under_way(kind, state, tmp_path):
    with start_script(WORKER, "sqlite:///.agentguard/store.db", kind) as process:
        eventually((tmp_path / "pid").exists)
        process.kill()
    assert [(entry.state, entry.owner) for entry in runs.list_runs(state=state)] == [(state, None)]


@on_real_backends
@pytest.mark.parametrize("where", ["block", "step", "wait", "scan", "swallowed"])
def test_a_cancelled_run_raises_and_stays_cancelled_until_a_fresh_start(backend, where):
    after = []

    @ag.step(idempotent=True, attempts=3, fallback=lambda error, item: after.append("fell back"))
    async def hang(item: int) -> None:
        runs.cancel("r", reason="not needed")
        await anyio.sleep_forever()

    async def main(**options):
        async with ag.resumable("r", **options):
            if options:
                return "started over"
            with ag.budget(600, optional=True):
                if where == "step":
                    await hang(1)
                if where == "scan":
                    await ag.scan(hang, range(100))
                runs.cancel("r", reason="not needed")
                with contextlib.suppress(BaseException if where == "swallowed" else ()):
                    await (ag.wait_for("never") if where == "wait" else anyio.sleep_forever())
            after.append("went on")
            return None

    for _ in range(2):
        with pytest.raises(ag.RunCancelled, match=r"not needed.*fresh=True"):
            run_really(backend, main)
        assert (after, runs.inspect_run("r").state) == ([], "cancelled")
    assert run_really(backend, lambda: main(fresh=True)) == "started over"
    assert runs.inspect_run("r").state == "finished"


def test_a_run_can_be_cancelled_before_it_is_entered(store_url):
    runs.cancel("r", store=store_url)
    assert runs.inspect_run("r", store=store_url).state == "cancelled"
    with pytest.raises(ag.RunCancelled), ag.resumable("r", store=store_url, version=2):
        sys.exit("it was entered")


def test_a_live_run_with_an_unknown_outcome_is_unsettled():
    async def main():
        async with ag.resumable("r"):
            with contextlib.suppress(ConnectionResetError):
                await pay()
            await asyncio.to_thread(eventually, lambda: runs.list_runs(state="unsettled"))
            assert runs.inspect_run("r").state == "unsettled"

    asyncio.run(main())


def test_progress_is_the_scans_and_not_its_items():
    seen = []

    @ag.step(idempotent=True)
    async def item(number: int) -> None:
        ag.heartbeat(1, 1000)
        if number == 6:
            await asyncio.to_thread(eventually, lambda: (found := runs.inspect_run("r").progress) and found.done == 6)
            seen.append(runs.inspect_run("r").progress)

    async def main():
        async with ag.resumable("r"):
            with ag.budget(600, name="stage"):
                await ag.scan(item, range(10), concurrency=1)

    asyncio.run(main())
    assert (seen[0].total, seen[0].eta is not None) == (10, True)
    assert runs.inspect_run("r").progress == runs.RunProgress(10, 10, None)


@virtual
async def test_a_run_that_has_parked_is_waiting_while_it_gives_up_its_lease():
    seen = []

    class Watched(MemoryStore):
        def release(self, lease, *, finished):
            listed = [entry.state for entry in runs.list_runs(state="waiting", store=self)]
            seen.append((runs.inspect_run("r", store=self).state, listed))
            super().release(lease, finished=finished)

    async with ag.resumable("r", store=Watched()):
        await ag.wait_for("approval", park=True)
    assert seen == [("waiting", ["waiting"])]
