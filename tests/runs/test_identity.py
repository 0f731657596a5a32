"""Which calls are the same call, and what counts as done. None of it depends on the store."""

import asyncio
import dataclasses
import itertools
import random
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import anyio
import pytest

import agentguard as ag
from agentguard import runs
from agentguard._runs import records, retention
from agentguard._runs.writer import Log
from agentguard._steps.identity import scalars_digest
from agentguard._stores.memory import MemoryStore
from agentguard.stores import open_store
from agentguard.stores.codec import fingerprint
from tests.runs.test_resume import counted
from tests.support import virtual


@virtual
async def test_reordered_and_respelled_calls_replay():
    calls = []

    @ag.step(idempotent=True)
    async def add(x, y=10):
        calls.append(x)
        return x + y

    async with ag.resumable("run"):
        await asyncio.gather(add(1), add(2), add(3))
    async with ag.resumable("run"):
        assert await asyncio.gather(add(x=3), add(1, 10), add.with_options(timeout=1)(2)) == [13, 11, 12]
    assert calls == [1, 2, 3]


@virtual
async def test_two_closures_or_receivers_with_one_identity_are_refused():
    class Account:
        def __init__(self, number):
            self.number = number

        @ag.step(idempotent=True)
        async def balance(self):
            return self.number

        @ag.step(idempotent=True)
        async def is_open(self):
            return True

    first, second = counted(lambda: 1)[0], counted(lambda: 2)[0]
    async with ag.resumable("run"):
        assert [await Account(number).balance() for number in (1, 2)] == [1, 2]
        for one, other in [(first, second), (Account(object()).is_open, Account(object()).is_open)]:
            await one()
            with pytest.raises(ag.CheckpointError, match=r"name=.*key="):
                await other()
        keyed = Account.balance.with_options(key=lambda self: self.number)
        assert [await keyed(Account(number)) for number in (3, 4)] == [3, 4]


@virtual
async def test_an_argument_that_cannot_be_fingerprinted_points_to_key():
    async with ag.resumable("run"):
        with pytest.raises(ag.CheckpointError, match="key="):
            await counted(str)[0](object())


@virtual
async def test_an_error_is_not_a_result():
    divisors = iter([0, 1])
    divide, _ = counted(lambda: 1 / next(divisors))
    async with ag.resumable("run") as first:
        with pytest.raises(ZeroDivisionError):
            await divide()
    async with ag.resumable("run") as second:
        assert await divide() == 1
    assert (first.finished, second.finished) == (False, True)


@virtual
async def test_a_step_inside_which_something_degraded_runs_again_and_replays_its_children():
    child, calls = counted(lambda: "core")
    pauses = iter([60, 0])

    @ag.step(idempotent=True)
    async def research():
        parts = [await child()]
        with ag.budget(1, optional=True):
            await anyio.sleep(next(pauses))
            parts.append("extra")
        return parts

    results = []
    for _ in range(3):
        async with ag.resumable("run") as run:
            results.append(await research())
        results.append(run.finished)
    assert results == [["core"], False, ["core", "extra"], True, ["core", "extra"], True]
    assert len(calls) == 1


@virtual
async def test_not_performed_allows_another_try_and_a_resume_adds_none():
    tries = []

    @ag.step
    async def pay():
        tries.append(1)
        if len(tries) == 1:
            raise ag.NotPerformed

    for _ in range(2):
        async with ag.resumable("run"):
            try:
                await pay()
            except ag.NotPerformed:
                await pay()
    assert len(tries) == 2


@virtual
async def test_an_inner_not_performed_says_nothing_of_the_step_around_it():
    @ag.step
    async def notify():
        raise ag.NotPerformed

    @ag.step
    async def pay_and_notify():
        await notify()

    for expected in (ag.NotPerformed, ag.OutcomeUnknown):
        with pytest.raises(expected):
            async with ag.resumable("run"):
                await pay_and_notify()


@virtual
async def test_an_effects_fallback_runs_once_and_leaves_it_unsettled():
    log = []

    @ag.step(timeout=1, fallback=lambda error: log.append("fallback") or "queued")
    async def pay():
        log.append("pay")
        await anyio.sleep(60 if len(log) == 1 else 0)
        return "paid"

    for _ in range(2):
        async with ag.resumable("run") as run:
            assert await pay() == "queued"
        assert not run.finished
    assert log == ["pay", "fallback"]
    runs.settle("run", runs.inspect_run("run").unsettled[0].id, rerun=True)
    async with ag.resumable("run"):
        assert await pay() == "paid"


@virtual
async def test_an_effect_that_had_no_time_to_start_is_not_unknown():
    pay, payments = counted(lambda: "paid", idempotent=False, reserve=10)
    with pytest.raises(ag.BudgetExceeded):
        async with ag.resumable("run"), ag.budget(5):
            await pay()
    async with ag.resumable("run"):
        assert await pay() == "paid"
    assert len(payments) == 1


@pytest.mark.parametrize("nested", [False, True])
@virtual
async def test_an_effect_with_a_timestamp_has_diverged(nested):
    pay, payments = counted(lambda stamp: None, idempotent=False)

    @ag.step(idempotent=True)
    async def checkout(stamp):
        await pay(0)

    call = checkout if nested else pay
    async with ag.resumable("run"):
        await call(1)
    with pytest.raises(ag.CheckpointError, match="diverged"):
        async with ag.resumable("run"):
            await call(2)
    async with ag.resumable("run"):
        await call(1)
        await call(2)
    assert len(payments) == 2


@virtual
async def test_a_retry_that_changes_its_effect_has_diverged():
    pay, payments = counted(lambda stamp: None, idempotent=False)
    stamps = itertools.count()

    @ag.step(idempotent=True)
    async def checkout():
        await pay(next(stamps))
        raise ConnectionError

    with pytest.raises(ag.CheckpointError, match="diverged"):
        async with ag.resumable("run"):
            await checkout()
    assert len(payments) == 1


@virtual
async def test_key_and_scan_say_which_effects_are_distinct():
    send, sent = counted(lambda to: None, idempotent=False)
    for recipients in (["a"], ["b", "a"]):
        async with ag.resumable("scan"):
            assert (await ag.scan(send, recipients)).complete
        async with ag.resumable("key"):
            for to in recipients:
                await send.with_options(key=str)(to)
    assert sent == [("a",), ("a",), ("b",), ("b",)]


@virtual
async def test_a_scan_must_say_whether_items_can_be_repeated_and_fails_cut_effects():
    send = ag.step(anyio.sleep)
    async with ag.resumable("run"):
        for function in (send, lambda seconds: send(seconds)):
            with pytest.raises(ag.CheckpointError, match="idempotent="):
                await ag.scan(function, [1])
        with ag.budget(10):
            result = await ag.scan(send.with_options(idempotent=False), [1, 60, 2], concurrency=1)
    assert (result.done, result.pending) == ([(1, None)], [2])
    assert [(item, type(error)) for item, error in result.failed] == [(60, ag.OutcomeUnknown)]


@virtual
async def test_a_step_after_its_run_has_ended_is_refused():
    step, calls = counted(lambda: None)

    async def late():
        await anyio.sleep(1)
        await step()

    async with ag.resumable("run"):
        task = asyncio.create_task(late())
    with pytest.raises(ag.CheckpointError, match="has ended"):
        await task
    assert calls == []


@virtual
async def test_a_step_does_not_start_if_its_run_ends_while_it_confirms_the_lease(monkeypatch):
    step, calls = counted(lambda: None)
    monkeypatch.setattr(Log, "may_have_lapsed", lambda log: True)
    async with ag.resumable("run"):
        task = asyncio.create_task(step())
        await asyncio.sleep(0)
    with pytest.raises(ag.CheckpointError, match="has ended"):
        await task
    assert calls == []


@virtual
async def test_waiting_for_a_person_between_sessions_is_not_charged():
    work = ag.step(anyio.sleep, idempotent=True)
    for approved in (False, True):
        async with ag.resumable("run"), ag.budget(10) as scope:
            await work(6)
            if approved:
                await work(3)
        await anyio.sleep(60)
    assert scope.elapsed == 3


def test_a_result_that_blocked_past_the_deadline_is_kept_and_saved():
    step, calls = counted(lambda: time.sleep(0.6) or "kept")

    async def main():
        async with ag.resumable("run"), ag.budget(0.5):
            return await step()

    assert [asyncio.run(main()) for _ in range(2)] == ["kept", "kept"]
    assert len(calls) == 1


@pytest.mark.parametrize("seed", range(25))
@virtual
async def test_cut_at_random_moments_no_effect_repeats_and_no_result_is_lost(seed):
    rng = random.Random(seed)
    effects, finished = [], []

    @ag.step
    async def pay(order):
        effects.append(order)
        await anyio.sleep(rng.random())

    @ag.step(idempotent=True, backoff=0.1, timeout=2.5)
    async def handle(order):
        await anyio.sleep(rng.random())
        with suppress(ag.OutcomeUnknown):
            await pay(order)
        await anyio.sleep(rng.random())
        if rng.random() < 0.3:
            raise ConnectionError
        finished.append(order)

    result, store = None, MemoryStore()
    while not (result and result.complete):
        with ag.budget(rng.uniform(0.1, 4), optional=True):
            async with ag.resumable("run", store=store):
                result = await ag.scan(handle, rng.sample(range(12), 12), concurrency=3, reserve=0)
    assert sorted(effects) == sorted(finished) == list(range(12))


def test_a_damaged_journal_is_a_typed_error_that_names_the_run(monkeypatch):
    step, _ = counted(lambda: "a result worth keeping")

    async def main():
        async with ag.resumable("precious", store="sqlite:///runs.db"):
            await step()

    asyncio.run(main())
    open_store("sqlite:///runs.db").close()
    with closing(sqlite3.connect("runs.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    intact = Path("runs.db").read_bytes()
    Path("runs.db").write_bytes(intact.replace(b"worth keeping", b"worth keepinG"))
    with pytest.raises(ag.CorruptData, match="precious"):
        asyncio.run(main())

    open_store("sqlite:///runs.db").close()
    Path("runs.db").write_bytes(intact)
    monkeypatch.setattr(records, "FORMAT", 0)
    with pytest.raises(ag.CorruptData, match="format is 2"):
        asyncio.run(main())


def test_finished_runs_go_after_their_time_and_the_others_stay(monkeypatch):
    async def enter(run_id, fail=False):
        with suppress(KeyError):
            async with ag.resumable(run_id):
                if fail:
                    raise KeyError

    asyncio.run(enter("finished"))
    asyncio.run(enter("failed", fail=True))
    ag.configure(keep_finished_runs=1e-6)
    retention.sweep_if_due(open_store(None)).join()
    assert [run.run_id for run in runs.list_runs()] == ["failed"]


@virtual
async def test_settling_does_not_change_a_fallbacks_value_that_was_acted_on():
    pay = ag.step(anyio.sleep, timeout=1, fallback=lambda error, seconds: "queued")
    send, sent = counted(lambda status: None, idempotent=False)
    async with ag.resumable("run"):
        await send(await pay(60))
    (call,) = runs.inspect_run("run").unsettled
    with pytest.raises(ag.CheckpointError, match="acted on"):
        runs.settle("run", call.id, rerun=True)
    runs.settle("run", call.id, result="paid")
    async with ag.resumable("run") as run:
        await send(await pay(60))
    assert (sent, run.finished) == ([("queued",)], True)


def test_the_quick_digest_of_scalars_is_their_fingerprint():
    rng = random.Random(1)
    values = [None, True, 0, -1, 2**63, 2**80, 1.5, float("nan"), "", "é", "\udc80", b"\xff", "x" * 70_000]
    for _ in range(300):
        arguments = {name: rng.choice(values) for name in rng.sample("abcde", rng.randrange(5))}
        assert scalars_digest(arguments) in (None, fingerprint(arguments))
    assert scalars_digest({"b": 1, "a": "x"}) == fingerprint({"a": "x", "b": 1})


@dataclasses.dataclass(repr=False)
class Commit:
    parents: list


@virtual
async def test_an_argument_whose_parts_share_each_other_is_not_written_out_to_be_watched():
    head = Commit([])
    for _ in range(40):
        head = Commit([head, head])

    @ag.step(idempotent=True, key=lambda commit: "head")
    async def count_parents(commit: Commit) -> int:
        return len(commit.parents)

    async with ag.resumable("run"):
        assert await count_parents(head) == 2
