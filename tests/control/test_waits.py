"""Signals, durable sleep and parking."""

import asyncio
import contextlib
import dataclasses
import math
import random
import threading
import time

import anyio
import pytest

import agentguard as ag
from agentguard import runs
from agentguard._stores.memory import MemoryStore
from agentguard.stores import open_store
from tests.stores.servers import shared_store_url as shared_store_url
from tests.stores.servers import store_url as store_url
from tests.support import eventually, on_real_backends, run_really, start_script, virtual


def state(run_id="r", store=None):
    found = runs.inspect_run(run_id, store=store).state
    assert run_id in [entry.run_id for entry in runs.list_runs(state=found, store=store)]
    return found


async def until_waiting():
    while not runs.list_runs(state="waiting"):
        await anyio.sleep(0.005)


def test_an_order_parks_until_it_is_approved_and_pays_once(store_url):
    made = []

    @ag.step
    async def pay(amount: int) -> None:
        made.append(amount)

    async def order():
        async with ag.resumable("r", store=store_url, inputs={"order": 41}) as run:
            await pay(1)
            await pay(await ag.wait_for("approval", park=True))
        return run.parked, run.finished

    assert [asyncio.run(order()), asyncio.run(order())] == [(True, False)] * 2
    info = runs.inspect_run("r", store=store_url)
    assert (info.inputs, info.reason) == ({"order": 41}, "waiting for the signal 'approval'")
    runs.signal("r", "something else", store=store_url)
    assert state(store=store_url) == "waiting"
    runs.signal("r", "approval", 25, store=store_url)
    assert state(store=store_url) == "interrupted"
    assert runs.list_runs(state="waiting", store=store_url) == []
    assert [asyncio.run(order()), asyncio.run(order())] == [(False, True)] * 2
    assert (made, state(store=store_url)) == ([1, 25], "finished")
    assert len(open_store(store_url).blob_keys("signals/")) == 1


@pytest.mark.parametrize("run_id", ["a", "a/b", "日本" * 256], ids=["short", "slash", "long"])
def test_signals_queue_by_name_and_may_come_before_the_run(store_url, run_id):
    async def main():
        async with ag.resumable(run_id, store=store_url):
            return [await ag.wait_for(name, park=True) for name in ("é\t/", "b", "é\t/", "é\t/")]

    runs.signal(run_id[:-1] + "x", "b", "another run's", store=store_url)
    for name, value in [("é\t/", 1), ("é\t/", (2,)), ("b", None)]:
        runs.signal(run_id, name, value, store=store_url)
    assert asyncio.run(main()) is None
    runs.signal(run_id, "é\t/", 3, store=store_url)
    assert state(run_id, store_url) == "interrupted"
    assert asyncio.run(main()) == asyncio.run(main()) == [1, None, (2,), 3]


def test_a_live_wait_hears_another_process(shared_store_url):
    source = """
        import asyncio, sys
        import agentguard as ag

        async def main():
            async with ag.resumable("r", store=sys.argv[1]):
                print(await ag.wait_for("go"))

        asyncio.run(main())
    """
    with start_script(source, shared_store_url) as process:
        try:
            [entry] = eventually(lambda: runs.list_runs(state="waiting", store=shared_store_url))
            assert entry.owner is not None
            assert runs.inspect_run("r", store=shared_store_url).waits[0].name == "go"
            runs.signal("r", "go", "heard", store=shared_store_url)
            assert process.communicate(timeout=60)[0] == "heard\n"
        finally:
            process.kill()
    assert open_store(shared_store_url).blob_keys("signals/") == []


@on_real_backends
def test_waits_of_one_name_each_take_one_signal(backend):
    got = []

    async def take():
        got.append(await ag.wait_for("job"))

    async def main():
        async with ag.resumable("r") as run, anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(take)
            if not run.resumed:
                await until_waiting()
                for number in range(20):
                    runs.signal("r", "job", number)

    run_really(backend, main)
    run_really(backend, main)
    assert sorted(got[:20]) == sorted(got[20:]) == list(range(20))


@virtual
async def test_a_wait_that_is_cut_off_takes_no_signal():
    async with ag.resumable("r"):
        waiting = asyncio.create_task(ag.wait_for("job"))
        await asyncio.sleep(1)
        runs.signal("r", "job", "kept")
        waiting.cancel()
        assert await ag.wait_for("job", timeout=60) == "kept"
    assert state() == "finished"


@pytest.mark.parametrize("limit", [lambda: ag.budget(0.002), lambda: asyncio.timeout(0.002)], ids=["budget", "asyncio"])
def test_polling_with_short_waits_loses_no_signal(limit):
    def send():
        for number in range(100):
            runs.signal("r", "job", number)
            time.sleep(0.002)

    async def main():
        got = []
        async with ag.resumable("r"):
            sending = asyncio.create_task(asyncio.to_thread(send))
            while not sending.done():
                with contextlib.suppress(TimeoutError):
                    async with limit():
                        got.append(await ag.wait_for("job"))
            with contextlib.suppress(TimeoutError):
                while True:
                    got.append(await ag.wait_for("job", timeout=0))
        return got

    assert asyncio.run(main()) == list(range(100))


@virtual
async def test_a_timeout_replays_until_the_run_is_retried():
    async def main():
        async with ag.resumable("r"):
            return await ag.wait_for("approval", timeout=3600)

    with pytest.raises(ag.BudgetExceeded, match="signal 'approval'") as timed_out:
        await main()
    assert (timed_out.value.limit, state()) == (3600, "failed")
    runs.signal("r", "approval", "late")
    with pytest.raises(ag.BudgetExceeded, match="runs retry"):
        await main()
    runs.retry("r")
    assert state() == "interrupted"
    assert await main() == "late"


@virtual
async def test_a_step_that_is_retried_because_of_a_timeout_waits_anew():
    mails, attempts = [], []

    @ag.step
    async def mail() -> None:
        mails.append("please approve")

    @ag.step(idempotent=True, backoff=0)
    async def ask() -> str:
        attempts.append(anyio.current_time())
        await mail()
        with contextlib.suppress(ag.BudgetExceeded):
            await ag.wait_for("objection", timeout=10)
        if len(attempts) == 3:
            runs.signal("r", "approval", "yes")
        return await ag.wait_for("approval", timeout=100)

    async with ag.resumable("r"):
        assert await ask() == "yes"
    assert attempts == pytest.approx([0, 110, 210], abs=1)  # The timeout that was caught is not waited for again.
    assert mails == ["please approve"]


@virtual
async def test_an_engine_that_retries_because_of_a_timeout_waits_anew_once_for_each_attempt():
    async def waited(attempt):
        began = anyio.current_time()
        with pytest.raises(ag.BudgetExceeded, match="approval"):
            async with ag.resumable("r", retry=runs.EngineRetry(attempt)):
                with contextlib.suppress(ag.BudgetExceeded):
                    await ag.wait_for("objection", timeout=10)
                await ag.wait_for("approval", timeout=100)
        return anyio.current_time() - began

    assert [await waited(attempt) for attempt in (0, 0, 1, 1, 2)] == pytest.approx([110, 0, 100, 0, 100], abs=1)


def reminding(made):
    @ag.step
    async def do(what: str) -> None:
        made.append(what)

    async def ask():
        try:
            await ag.wait_for("approval", timeout=100)
        except TimeoutError:
            await do("remind")
            runs.signal("r", "approval", "yes")
            raise
        await do("ship")

    return ask


@virtual
async def test_a_step_that_acted_on_a_timeout_may_act_otherwise_when_it_is_retried():
    made = []
    ask = ag.step(reminding(made), idempotent=True, backoff=0)
    for _ in range(2):
        async with ag.resumable("r") as run:
            await ask()
        assert (made, run.finished) == (["remind", "ship"], True)


@virtual
async def test_a_run_that_acted_on_a_timeout_may_act_otherwise_when_an_engine_retries_it():
    made = []
    ask = reminding(made)
    with pytest.raises(ag.BudgetExceeded, match="approval"):
        async with ag.resumable("r", retry=runs.EngineRetry(0)):
            await ask()
    for _ in range(2):
        async with ag.resumable("r", retry=runs.EngineRetry(1)) as run:
            await ask()
        assert (made, run.finished) == (["remind", "ship"], True)


@virtual
async def test_retrying_a_run_that_finished_without_its_signal_opens_it_again():
    async def main():
        async with ag.resumable("r"):
            with contextlib.suppress(ag.BudgetExceeded):
                return await ag.wait_for("approval", timeout=10)

    assert (await main(), state()) == (None, "finished")
    runs.retry("r")
    assert state() == "interrupted"
    runs.signal("r", "approval", "yes")
    assert (await main(), state()) == ("yes", "finished")


@pytest.mark.parametrize("in_time", [True, False])
def test_a_timeout_runs_on_through_downtime(in_time):
    async def main():
        async with ag.resumable("r"):
            return await ag.wait_for("approval", timeout=1, park=True)

    asyncio.run(main())
    if in_time:
        runs.signal("r", "approval", "yes")
    time.sleep(1)
    assert state() == "interrupted"
    runs.signal("r", "approval", "late")
    if in_time:
        assert asyncio.run(main()) == "yes"
    else:
        with pytest.raises(ag.BudgetExceeded):
            asyncio.run(main())


@pytest.mark.parametrize("cut_by", ["budget", "race", "timeout"])
@virtual
async def test_a_late_signal_does_not_undo_giving_up_once_that_was_acted_on(cut_by):
    made = []

    @ag.step
    async def reply(answer: str) -> None:
        made.append(answer)

    @ag.step(idempotent=True)
    async def give_up() -> str:
        await asyncio.sleep(10)
        return "no"

    async def answer():
        if cut_by == "race":
            racers = [asyncio.create_task(ag.wait_for("answer")), asyncio.create_task(give_up())]
            [winner], [loser] = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            loser.cancel()
            await asyncio.wait([loser])
            return winner.result()
        with contextlib.suppress(ag.BudgetExceeded), ag.budget(10 if cut_by == "budget" else None):
            return await ag.wait_for("answer", timeout=10 if cut_by == "timeout" else None)
        return "no"

    async def main(**options):
        async with ag.resumable("r", **options):
            await reply(await answer())

    await main()
    runs.signal("r", "answer", "yes")
    await main()
    assert made == ["no"]
    if cut_by != "race":
        await main(retry=True)
        assert made == ["no", "yes"]


def test_a_parked_sleep_keeps_its_wake_time():
    async def main(seconds):
        async with ag.resumable("r") as run:
            await ag.sleep(seconds, park=True)
        return run.parked

    assert asyncio.run(main(0.7))
    eventually(lambda: runs.list_runs(state="interrupted"))
    assert not asyncio.run(main(3600))


@virtual
async def test_a_resumed_run_sleeps_only_what_it_has_not_slept():
    async def main():
        started = anyio.current_time()
        with ag.budget(150, optional=True):
            async with ag.resumable("r"):
                await ag.sleep(100)
                await ag.sleep(100)
        return anyio.current_time() - started

    assert [await main(), state()] == [pytest.approx(150), "interrupted"]
    assert await main() == pytest.approx(100, abs=30)  # The wall clock, which is what is saved, has hardly moved.
    assert await main() == 0


async def with_gather(*functions):
    await asyncio.gather(*(function() for function in functions), return_exceptions=True)


async def with_task_group(*functions):
    async with asyncio.TaskGroup() as tasks:
        for function in functions:
            tasks.create_task(function())


async def with_anyio(*functions):
    async with anyio.create_task_group() as tasks:
        for function in functions:
            tasks.start_soon(function)


@pytest.mark.parametrize(
    ("backend", "together"),
    [("asyncio", with_gather), ("asyncio", with_task_group), ("asyncio", with_anyio), ("trio", with_anyio)],
)
def test_parking_lets_running_steps_finish_and_runs_nothing_after_the_wait(backend, together):
    seen = []

    @ag.step
    async def effect(number: int) -> None:
        await anyio.sleep(0.03)
        seen.append(number)

    @ag.step(idempotent=True, fallback=lambda error: seen.append("fell back"))
    async def ask() -> None:
        try:
            seen.append(await ag.wait_for("approval", park=True))
        except Exception:
            seen.append("taken for a failure")

    async def work():
        await effect(1)
        await effect(2)

    async def main():
        async with ag.resumable("r") as run:
            with ag.budget(60, optional=True):
                await together(ask, work)
            seen.append("after")
        return run.parked

    assert (run_really(backend, main), seen, state()) == (True, [1, 2], "waiting")
    runs.signal("r", "approval", "yes")
    assert (run_really(backend, main), seen, state()) == (False, [1, 2, "yes", "after"], "finished")


@virtual
async def test_a_wait_inside_an_effect_stays_live():
    @ag.step
    async def pay() -> str:
        return await ag.wait_for("approval", park=True)

    asyncio.get_running_loop().call_later(10, runs.signal, "r", "approval", "yes")
    async with ag.resumable("r") as run:
        assert await pay() == "yes"
    assert run.finished


def test_blocking_code_waits_and_parks():
    from agentguard._budgets.blocking_loop import drive

    with ag.resumable("r") as run:
        drive(ag.wait_for("first", park=True))
    assert run.parked
    runs.signal("r", "first", 1)
    sender = threading.Thread(
        target=lambda: eventually(lambda: runs.list_runs(state="waiting")) and runs.signal("r", "second", 2)
    )
    with ag.resumable("r") as run:
        first = drive(ag.wait_for("first", park=True))
        sender.start()
        assert (first, drive(ag.wait_for("second"))) == (1, 2)
    sender.join()


class Failing(MemoryStore):
    """Loses every write after the next few, as if the process had died."""

    writes_left = math.inf

    def append(self, writes):
        self.writes_left -= 1
        if self.writes_left < 0:
            raise ag.StoreError("gone")
        return super().append(writes)


@pytest.mark.parametrize("seed", range(15))
def test_each_signal_is_acted_on_once_and_in_order_through_crashes_and_parking(seed):
    rng, store = random.Random(seed), Failing()
    unsent = [(name, number) for number in range(4) for name in "abc"]

    @ag.step(idempotent=True)
    async def handle(name: str, value: int) -> tuple[str, int]:
        return name, value

    async def consume(name):
        return [await handle(name, await ag.wait_for(name, park=True)) for _ in range(4)]

    async def main():
        async with ag.resumable("r", store=store):
            return await asyncio.gather(*map(consume, "abc"))

    result = None
    for _ in range(200):
        for _ in range(min(rng.randrange(3), len(unsent))):
            runs.signal("r", *unsent.pop(0), store=store)
        store.writes_left = rng.choice([math.inf, rng.randrange(8)])
        with contextlib.suppress(ag.StoreError):
            if result := asyncio.run(main()):
                break
    assert result == [[(name, number) for number in range(4)] for name in "abc"]


def test_many_live_waits_poll_as_one():
    class Counting(MemoryStore):
        def blob_keys(self, prefix):
            listings.append(prefix)
            return super().blob_keys(prefix)

    listings, store = [], Counting()

    async def one(number):
        async with ag.resumable(f"r{number}", store=store):
            return await ag.wait_for("go")

    async def main():
        tasks = [asyncio.create_task(one(number)) for number in range(200)]
        while len(runs.list_runs(state="waiting", store=store)) < 200:
            await asyncio.sleep(0.05)
        listings.clear()
        while listings.count("bells/") < 3:
            await asyncio.sleep(0.05)
        assert len(listings) <= 5
        for number in range(200):
            runs.signal(f"r{number}", "go", number, store=store)
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == list(range(200))


def test_a_fresh_start_drops_the_old_runs_signals_but_not_one_sent_ahead():
    async def main():
        async with ag.resumable("r", fresh=True):
            return await ag.wait_for("approval", park=True)

    runs.signal("r", "approval", 1)
    runs.signal("r", "approval", 2)
    assert [asyncio.run(main()), asyncio.run(main())] == [1, None]


def test_misuse_is_explained():
    @dataclasses.dataclass
    class Local: ...

    with pytest.raises(RuntimeError, match="inside resumable"):
        asyncio.run(ag.wait_for("approval"))
    with pytest.raises(ag.CheckpointError, match=r"signal 'a' cannot be sent.*register_type"):
        runs.signal("r", "a", [Local()])
    with pytest.raises(ag.CheckpointError, match=r"inputs of run 'r'.*\['client'\]"):
        ag.resumable("r", inputs={"client": object()})
    with pytest.raises(ValueError, match=r"state must be one of .* not 'unfinished'"):
        runs.list_runs(state="unfinished")
    assert asyncio.run(ag.sleep(0)) is None
