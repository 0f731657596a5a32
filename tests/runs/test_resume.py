"""Replay and identity, on every store."""

import asyncio
import dataclasses
import time
import uuid

import anyio
import pytest

import agentguard as ag
from agentguard import runs
from agentguard.stores import open_store
from tests.stores.servers import store_url  # noqa: F401
from tests.support import on_real_backends, run_really, virtual


@pytest.fixture
def run(store_url):  # noqa: F811
    run_id = uuid.uuid4().hex

    def enter(**options):
        return ag.resumable(run_id, store=store_url, **options)

    enter.id, enter.store = run_id, store_url
    return enter


def counted(function, **options):
    """A step, and the arguments of each time it really ran."""
    calls = []

    async def step(*args):
        calls.append(args)
        return function(*args)

    return ag.step(step, **{"idempotent": True, **options}), calls


@on_real_backends
def test_a_finished_run_replays_and_fresh_starts_over(backend, run):
    key, calls = counted(ag.idempotency_key)

    async def main(**options):
        async with run(**options) as entered:
            keys = [await key(), await key()]
        return keys, entered.resumed, entered.finished

    keys, *flags = run_really(backend, main)
    assert (len(set(keys)), flags) == (2, [False, True])
    assert run_really(backend, main) == (keys, True, True)
    assert len(calls) == 2
    assert not set(keys) & set(run_really(backend, lambda: main(fresh=True))[0])


@virtual
async def test_values_come_back_of_the_same_types(run):
    value = {1: {(1, 2), (3, 4)}, "big": 2**200}
    step, calls = counted(lambda: value)
    for _ in range(2):
        async with run():
            assert await step() == value
    assert len(calls) == 1


@dataclasses.dataclass
class Receipt:
    amount: int


@virtual
async def test_a_class_that_nobody_names_is_a_typed_error(run):
    async def make():
        return Receipt(1)

    async with run():
        with pytest.raises(ag.CheckpointError, match="Receipt"):
            await ag.step(make, idempotent=True)()
    make.__annotations__ = {"return": Receipt}
    async with run():
        assert await ag.step(make, idempotent=True)() == Receipt(1)
    make.__annotations__ = {}
    async with run():
        with pytest.raises(ag.CheckpointError, match=f"{run.id}.*Receipt"):
            await ag.step(make, idempotent=True)()


@virtual
async def test_another_version_is_refused_with_the_data_intact(run):
    step, calls = counted(lambda: 1)
    async with run(version=1):
        await step()
    with pytest.raises(ag.CheckpointError, match="version=1"):
        async with run(version=2):
            pytest.fail("entered")
    assert runs.inspect_run(run.id, store=run.store).finished
    async with run(version=1):
        await step()
    assert len(calls) == 1


@virtual
async def test_the_store_grows_with_results_not_with_arguments(run):
    reply, _ = counted(lambda conversation: "r" * 100)
    conversation = []
    async with run():
        for _ in range(200):
            conversation.append(await reply(conversation))
    assert sum(map(len, open_store(run.store).read(run.id))) < 200 * 400


@virtual
async def test_a_scan_that_expires_at_600_does_the_other_400_next_time(run):
    started = []

    @ag.step(idempotent=True)
    async def lint(item):
        started.append(item)
        await anyio.sleep(1)
        return item

    async def session():
        started.clear()
        async with run() as entered:
            with ag.budget(7):
                result = await ag.scan(lint, range(1000), concurrency=100, reserve=0.5)
        return len(result.done), entered.finished

    assert await session() == (600, False)
    assert await session() == (1000, True)
    assert sorted(started) == list(range(600, 1000))


@virtual
async def test_a_second_owner_is_refused(run):
    async with run():
        with pytest.raises(ag.RunLocked, match=run.id):
            async with run():
                pytest.fail("entered")
    async with run():
        pass


@virtual
async def test_a_payment_that_timed_out_is_never_made_again_until_settled(run):
    payments = []

    @ag.step
    async def pay(amount) -> Receipt:
        payments.append(amount)
        raise ConnectionResetError

    @ag.step(idempotent=True)
    async def checkout():
        return (await pay(5)).amount

    for _ in range(2):
        with pytest.raises(ag.OutcomeUnknown) as caught:
            async with run():
                await checkout()
    (call,) = runs.inspect_run(run.id, store=run.store).unsettled
    assert (call.id, call.name) == (caught.value.call_id, "pay")
    runs.settle(run.id, call.id[:8], result=Receipt(5), store=run.store)
    async with run() as entered:
        assert await checkout() == 5
    assert (payments, entered.finished) == ([5], True)


@virtual
async def test_a_retry_replays_the_effect_inside_it(run):
    pay, payments = counted(lambda: "paid", idempotent=False)
    failures = [ConnectionError()]

    @ag.step(idempotent=True)
    async def checkout():
        receipt = await pay()
        if failures:
            raise failures.pop()
        return receipt

    async with run():
        assert await checkout() == "paid"
    assert len(payments) == 1


@pytest.mark.parametrize(("sends", "second"), [(True, "template"), (False, "real")])
@virtual
async def test_a_fallbacks_value_is_tried_again_unless_it_was_acted_on(run, sends, second):
    pauses = iter([60, 0])
    send, sent = counted(lambda report: None, idempotent=False)

    @ag.step(idempotent=True, attempts=1, timeout=5, fallback=lambda error: "template")
    async def write():
        await anyio.sleep(next(pauses))
        return "real"

    reports = []
    for _ in range(2):
        async with run():
            reports.append(await write())
            if sends:
                await send(reports[-1])
    assert reports == ["template", second]
    assert sent == [("template",)] * sends


@virtual
async def test_an_interrupted_step_goes_on_from_its_last_partial_result(run):
    @ag.step(idempotent=True)
    async def count():
        first = ag.last_partial() or 0
        for number in range(first, 10):
            await anyio.sleep(1)
            ag.heartbeat(partial=number + 1)
        return first

    with pytest.raises(ag.BudgetExceeded), ag.budget(6.5):
        async with run():
            await count()
    async with run():
        assert await count() == 6
    assert len(open_store(run.store).read(run.id)) < 14


@virtual
async def test_runs_are_listed_pruned_and_deleted(run):
    async with run():
        with pytest.raises(ag.RunLocked):
            runs.delete_run(run.id, store=run.store)
    with pytest.raises(KeyError):
        async with ag.resumable(run.id + "-failed", store=run.store):
            raise KeyError

    def ours():
        return {each.run_id: each.finished for each in runs.list_runs(store=run.store) if run.id in each.run_id}

    assert ours() == {run.id: True, run.id + "-failed": False}
    assert run.id not in runs.prune_runs(store=run.store)
    await asyncio.to_thread(time.sleep, 0.01)
    runs.prune_runs(older_than=0, store=run.store)
    assert ours() == {run.id + "-failed": False}
    runs.delete_run(run.id + "-failed", store=run.store)
    assert ours() == {}


@virtual
async def test_an_unknown_outcome_is_listed_as_the_attempt_that_left_it():
    @ag.step
    async def pay():
        raise ConnectionResetError

    for error in (ConnectionResetError, ag.OutcomeUnknown):
        with pytest.raises(error):
            async with ag.resumable("order"):
                await pay()
    (call,) = ag.runs.inspect_run("order").unsettled
    assert (call.session, call.error_type) == (0, "ConnectionResetError")
