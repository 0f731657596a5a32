"""Tasks side by side in one run: each gets its own results back, and none is refused for another's slowness."""

import asyncio
import collections
import itertools
import time
from contextlib import nullcontext

import anyio
import pytest

import agentguard as ag
from agentguard import runs
from agentguard.scheduling import Plan
from tests.runs.test_resume import counted
from tests.support import on_virtual_backends, run_virtually, virtual

pause = ag.step(anyio.sleep, idempotent=True)


class Crash(BaseException):
    pass


async def in_tasks(function, users):
    async with anyio.create_task_group() as group:
        for user in users:
            group.start_soon(function, user)


async def in_branches(function, users):
    async def one(user):
        with ag.branch(user):
            await function(user)

    await in_tasks(one, users)


async def in_nodes(function, users):
    plan = Plan("users")
    for user in users:
        plan.add(user, function, args=(user,), idempotent=True)
    await plan.run()


@on_virtual_backends
@pytest.mark.parametrize("together", [in_tasks, in_branches, ag.scan, in_nodes])
@pytest.mark.parametrize("first", [pause, anyio.sleep])
@pytest.mark.parametrize("alice_had_hers", [False, True])
def test_identical_calls_go_back_to_their_own_tasks(backend, together, first, alice_had_hers, tmp_path):
    new_box, _ = counted(itertools.count().__next__, idempotent=False)
    boxes, delays = collections.defaultdict(list), {"alice": 2, "bob": 1}

    async def one(user):
        await (pause({"alice": 2, "bob": 1}[user]) if first is pause else anyio.sleep(delays[user]))
        if user == "bob" or alice_had_hers or not delays["alice"]:
            boxes[user].append(await new_box())

    async def main():
        async with ag.resumable("run", store=f"memory://{tmp_path.name}{backend}"):
            await together(one, sorted(delays, key=delays.get))

    run_virtually(backend, main)
    delays["alice"] = 0
    run_virtually(backend, main)
    if together is not in_nodes:  # A finished node does not run at all.
        assert boxes == {"bob": [0, 0], "alice": [1] * (1 + alice_had_hers)}
    assert set(boxes["bob"]) == {0} and set(boxes["alice"]) <= {1}


@on_virtual_backends
def test_results_come_in_the_order_that_they_came(backend):
    send, sent = counted(lambda order: None, idempotent=False)

    async def main():
        order = []

        async def one(seconds):
            await pause(seconds)
            order.append(seconds)

        async with ag.resumable("run"):
            await in_tasks(one, [3, 1, 4, 2])
            await send(order)

    for _ in range(2):
        run_virtually(backend, main)
    assert sent == [([1, 2, 3, 4],)]


@pytest.mark.parametrize("workers", [1, 2, 5])
@virtual
async def test_another_number_of_workers_repeats_no_job(workers):
    send, sent = counted(lambda job: None, idempotent=False)

    async def session(workers, jobs):
        queue = asyncio.Queue()

        async def work(number):
            while True:
                job = await queue.get()
                await send(job)
                await pause(job % 3)
                queue.task_done()

        async with ag.resumable("run"):
            tasks = [asyncio.create_task(work(number)) for number in range(workers)]
            for job in range(jobs):
                queue.put_nowait(job)
            await queue.join()
            for task in tasks:
                task.cancel()

    await session(3, 8)
    await session(workers, 12)
    assert sorted(sent) == [(job,) for job in range(12)]


@pytest.mark.parametrize("after_a_saved_call", [False, True])
@virtual
async def test_a_new_effect_is_not_refused_while_another_task_is_on_its_way(after_a_saved_call):
    send, sent = counted(lambda to: anyio.current_time(), idempotent=False)
    times = {}

    async def alice(is_first):
        if after_a_saved_call:
            await pause(1)
        if not is_first:
            times["alice"] = await send("alice") - started

    async def bob():
        await anyio.sleep(20)
        await send("bob")

    for is_first in (True, False):
        started = anyio.current_time()
        async with ag.resumable("run"):
            await asyncio.gather(alice(is_first), bob())
    assert sent == [("bob",), ("alice",)]
    assert times["alice"] < 0.5


@virtual
async def test_a_timestamp_is_refused_at_once_alone_and_after_a_wait_among_tasks():
    send, sent = counted(lambda stamp: None, idempotent=False)

    async def late():
        await anyio.sleep(5)
        await send(time.time_ns())

    for run_id, work, seconds in [("alone", late, 5), ("among", lambda: asyncio.gather(late()), 45)]:
        async with ag.resumable(run_id):
            await work()
        for _ in range(2):
            started = anyio.current_time()
            with pytest.raises(ag.CheckpointError, match="diverged"):
                async with ag.resumable(run_id):
                    await work()
            assert anyio.current_time() - started == pytest.approx(seconds, abs=0.5)
    assert len(sent) == 2


@virtual
async def test_another_step_in_an_effects_place_is_refused_unless_it_has_a_branch():
    effects = []

    @ag.step
    async def ship():
        effects.append("ship")

    @ag.step
    async def refund():
        effects.append("refund")

    async with ag.resumable("run"):
        await refund()
    async with ag.resumable("run"):
        with pytest.raises(ag.CheckpointError, match=r"'refund'.*agentguard\.branch"):
            await ship()
        with ag.branch("second thoughts"):
            await ship()
    assert effects == ["refund", "ship"]


@pytest.mark.parametrize("together", [False, True])
@virtual
async def test_a_branch_put_around_saved_calls_repeats_none(together):
    new_box, made = counted(itertools.count().__next__, idempotent=False)

    async def one(user, branched):
        await pause(user)
        with ag.branch(user) if branched else nullcontext():
            return await new_box(), await new_box()

    boxes = []
    for branched in (False, True, True):
        async with ag.resumable("run"):
            calls = [one(user, branched) for user in (2, 1)]
            boxes.append(await asyncio.gather(*calls) if together else [await call for call in calls])
    assert boxes == [boxes[0]] * 3
    assert len(made) == 4


@virtual
async def test_branches_and_items_never_get_each_others_calls():
    new_box, _ = counted(itertools.count().__next__, idempotent=False)
    boxes = []
    for user in ("alice", "bob", "alice"):
        async with ag.resumable("run"):
            with ag.branch(user):
                boxes.append(await new_box())
            boxes.append((await ag.scan(lambda user: new_box(), [user])).done[0][1])
    assert boxes == [0, 1, 2, 3, 0, 1]


@virtual
async def test_a_row_that_was_read_again_is_the_same_item():
    pay, paid = counted(lambda number: None, idempotent=False)
    for read_at in (1.5, 2.5):
        rows = [{"number": number, "read_at": read_at} for number in ("a", "b", "c")]
        async with ag.resumable("run"):
            assert (await ag.scan(lambda row: pay(row["number"]), rows)).complete
    assert len(paid) == 3


@virtual
async def test_a_later_scans_effects_do_not_hold_up_an_earlier_scan():
    ready, done = {"a"}, []

    @ag.step(idempotent=False)
    async def bill(user):
        if user not in ready:
            raise ag.NotPerformed
        done.append(f"bill {user}")

    @ag.step(idempotent=False)
    async def greet(user):
        done.append(f"greet {user}")

    for _ in range(2):
        async with ag.resumable("run"):
            await ag.scan(bill, ["a", "b"])
            await ag.scan(greet, ["a", "b"])
        ready.add("b")
    assert (done[0], sorted(done[1:3]), done[3:]) == ("bill a", ["greet a", "greet b"], ["bill b"])


@pytest.mark.parametrize("nested", [False, True])
@virtual
async def test_match_lets_calls_with_timestamps_replay(nested):
    send, sent = counted(lambda number, stamp: number, idempotent=False)

    @ag.step(idempotent=True)
    async def notify(number, stamp):
        return await send(number, 0)

    async def session(count):
        async with ag.resumable("run"):
            return [await (notify if nested else send)(number, time.time_ns()) for number in range(count)]

    await session(2)
    with pytest.raises(ag.CheckpointError, match="agentguard runs match run ") as refusal:
        await session(3)
    runs.match("run", str(refusal.value).partition("match run ")[2][:12])
    assert await session(3) == await session(3) == [0, 1, 2]
    assert len(sent) == 3


@on_virtual_backends
def test_a_task_that_holds_a_lock_does_not_take_the_call_of_one_that_waits_for_it(backend):
    order, _ = counted(lambda what: time.time_ns(), idempotent=False)
    boxes = collections.defaultdict(set)

    async def main(is_first):
        lock = anyio.Lock()

        async def one(user):
            if user == "alice":
                await order("desk")
                if is_first:
                    return
            else:
                await anyio.sleep(0 if is_first else 0.01)
            async with lock:
                boxes[user].add(await order("box"))

        async with ag.resumable("run"):
            await in_tasks(one, ["alice", "bob"])

    for is_first in (True, False):
        run_virtually(backend, lambda is_first=is_first: main(is_first))
    assert len(boxes["bob"]) == 1 and boxes["bob"] != boxes["alice"]


@virtual
async def test_scans_that_start_in_another_order_repeat_nothing():
    send, sent = counted(lambda user: None, idempotent=False)

    async def team(seconds, users):
        await anyio.sleep(seconds)
        await ag.scan(send, users)

    for first, second in [(1, 2), (2, 1), (1, 2)]:
        async with ag.resumable("run"):
            await asyncio.gather(team(first, ["a", "b"]), team(second, ["c", "d"]))
    assert len(sent) == 4


@on_virtual_backends
@pytest.mark.parametrize("enclosure", ["scan", "branch"])
@pytest.mark.parametrize("held_up_by", ["a lock", "a pause"])
@pytest.mark.parametrize("alice_is_aside", [True, False])
def test_a_call_saved_in_a_branch_is_left_to_the_task_that_is_late_in_entering_it(
    backend, enclosure, held_up_by, alice_is_aside
):
    tickets, got = itertools.count(), {}

    @ag.step(idempotent=False)
    async def buy(kind: str) -> int:
        return next(tickets)

    async def main(resumed):
        lock = anyio.Lock() if held_up_by == "a lock" else nullcontext()

        async def alice():
            await anyio.sleep(0.01 if held_up_by == "a lock" else 5)
            async with lock:
                if enclosure == "scan":
                    [(_, got["alice"])] = (await ag.scan(lambda _: buy("single"), ["trip"])).done
                else:
                    with ag.branch("alice"):
                        got["alice"] = await buy("single")

        async def bob():
            if resumed:  # The first time, he had not got this far.
                async with lock:
                    got["bob"] = await buy("single")

        async with ag.resumable("r"), anyio.create_task_group() as group:
            group.start_soon(bob)
            group.start_soon(alice) if alice_is_aside else await alice()

    run_virtually(backend, lambda: main(False))
    run_virtually(backend, lambda: main(True))
    assert got == {"alice": 0, "bob": 1}
