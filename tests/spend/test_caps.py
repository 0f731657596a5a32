"""Caps, charges by hand, and holds."""

import asyncio
import gc
import math
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import anyio
import httpx
import pytest

import agentguard as ag
from agentguard._spend import LastTurn, ModelRequest, Usage, hold_request, spend_left
from agentguard.budgets import Spend, lend_spend, read_caps, spend_report
from tests.support import kinds, on_virtual_backends, run_virtually, virtual


def request(input_tokens=1000, max_output=2000, **options):
    return ModelRequest("gpt-4o", input_tokens, max_output, **options)


def test_charges_count_in_every_budget_around_them_and_never_pass_a_cap():
    with ag.budget(60) as plain, ag.budget(dollars=0.3, name="research") as capped:
        with ag.budget(tokens=100, name="draft") as inner:
            for _ in range(3):
                ag.spend(tokens=10, dollars=Decimal("0.1"))
            with pytest.raises(ag.SpendExceeded, match=r"'research'.*\$0.30 of \$0.30") as caught:
                ag.spend(tokens=1, dollars=0.01)
        ag.spend(tokens=500)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.unit, error.limit, error.spent) == ("research", "dollars", 0.3, 0.3)
    assert not isinstance(error, TimeoutError)
    assert (inner.spent, capped.spent, plain.spent) == (Spend(30, 0.3), Spend(530, 0.3), Spend(530, 0.3))
    assert "draft" in str(plain.timings) and plain.timings.children[0].children[0].spent == Spend(30, 0.3)
    assert "530 tokens, $0.30" in str(plain.timings)


@pytest.mark.parametrize("unit", ["tokens", "dollars"])
@pytest.mark.parametrize("value", [-1, math.nan, "5", True, [1]])
def test_a_bad_amount_is_refused_by_name(unit, value):
    for function in (ag.budget, ag.spend):
        with pytest.raises((TypeError, ValueError), match=unit):
            function(**{unit: value})


def test_amounts_that_make_no_sense_are_refused():
    with pytest.raises(ValueError, match="tokens must be a whole number"):
        ag.budget(tokens=1.5)
    with pytest.raises(ValueError, match="dollars must be finite"):
        ag.spend(dollars=math.inf)
    with pytest.raises(TypeError, match="tokens= or dollars="):
        ag.spend()


def test_share_takes_a_part_of_what_is_left_in_each_unit():
    with ag.budget(tokens=1000, dollars=2):
        ag.spend(tokens=200, dollars=1)
        with ag.budget(share=0.5):
            assert spend_left() == Spend(400, 0.5)
            with ag.budget(share=0.5, tokens=50):
                assert spend_left() == Spend(50, 0.25)


@virtual
async def test_running_out_reaches_a_fallback_but_no_retry_or_breaker(events):
    calls = []
    breaker = ag.Breaker(failures=1)

    @ag.step(idempotent=True, retry_on=Exception, breaker=breaker, fallback=lambda error: error.unit)
    async def search():
        calls.append(1)
        ag.spend(dollars=1)

    with ag.budget(dollars=0.5):
        assert await search() == "dollars"
    assert (calls, breaker.is_open, kinds(events)) == ([1], False, ["degraded"])


@virtual
async def test_an_optional_budget_is_skipped_when_the_money_runs_out(events):
    async def pay():
        ag.spend(dollars=1)

    with ag.budget(dollars=1.5), ag.budget(name="polish", optional=True) as polish:
        async with asyncio.TaskGroup() as group:
            group.create_task(pay())
            group.create_task(pay())
    assert (polish.spent.dollars, polish.expired) == (1, False)
    assert [(event.path, event.how) for event in events] == [("polish", "skipped")]


@virtual
async def test_caps_reach_threads_detached_blocks_and_cleanups():
    @ag.step
    def in_thread():
        ag.spend(tokens=1)
        ag.cleanup(lambda: ag.spend(tokens=10))

    with ag.budget(tokens=1111) as scope, ThreadPoolExecutor(1) as pool:
        await in_thread()
        pool.submit(ag.spend, tokens=100).result()
        with ag.detached():
            ag.spend(tokens=1000)
            with pytest.raises(ag.SpendExceeded):
                ag.spend(tokens=1)
    assert scope.spent.tokens == 1111


def test_threads_never_pass_a_cap_together():
    def charge_until_refused(_):
        count = 0
        with suppress(ag.SpendExceeded):
            while True:
                ag.spend(dollars=0.001)
                count += 1
        return count

    with ag.budget(dollars=1) as scope, ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(charge_until_refused, range(8))) == 1000
    assert scope.spent.dollars == 1


def test_isolated_steps_share_the_callers_cap():
    @ag.step(isolate="process")
    def charge_until_refused():
        with pytest.raises(ag.SpendExceeded) as caught, ag.budget(share=1, name="own"):
            while True:
                ag.spend(tokens=10)
        return caught.value.unit

    async def main():
        with ag.budget(tokens=205) as scope:
            assert await asyncio.gather(charge_until_refused(), charge_until_refused()) == ["tokens"] * 2
        return scope.spent.tokens

    assert asyncio.run(main()) == 200


def test_a_killed_workers_request_counts_at_its_hold():
    @ag.step(isolate="process", idle=1)
    async def ask():
        (await hold_request(ModelRequest("m", 100, 50))).settle(Usage(10, 5))
        hold = await hold_request(ModelRequest("m", 100, 50), LastTurn())
        time.sleep(60)
        hold.release()

    async def main():
        with ag.budget(tokens=10_000) as scope:
            with pytest.raises(ag.BudgetExceeded):
                await ask()
            assert scope.spent.tokens == 15 + 150
            ag.spend(tokens=10_000 - 165)

    asyncio.run(main())


def refused(status):
    sent = httpx.Request("POST", "http://127.0.0.1/")
    return httpx.HTTPStatusError("", request=sent, response=httpx.Response(status))


@pytest.mark.parametrize(
    ("error", "charged"),
    [(refused(529), 0), (httpx.ConnectError(""), 0), (httpx.ReadError(""), 3000), (refused(200), 3000)],
)
@virtual
async def test_a_failed_request_counts_at_its_hold_unless_it_cost_nothing(error, charged):
    with ag.budget(tokens=100_000) as scope, pytest.raises(RuntimeError), await hold_request(request()):
        raise RuntimeError from error
    assert scope.spent.tokens == charged


@on_virtual_backends
def test_a_request_waits_for_others_holds_before_it_is_refused(backend):
    outcomes = []

    async def ask():
        try:
            with await hold_request(request()) as hold:
                await anyio.sleep(10)
                hold.settle(Usage(900, 100))
            outcomes.append(round(anyio.current_time() - began))
        except ag.SpendExceeded:
            outcomes.append("refused")

    async def main():
        nonlocal began
        began = anyio.current_time()
        with ag.budget(tokens=4040):
            async with anyio.create_task_group() as group:
                for _ in range(4):
                    group.start_soon(ask)

    began = 0
    run_virtually(backend, main)
    assert outcomes == [10, 20, 30, "refused"]


@virtual
async def test_a_task_does_not_wait_for_its_own_hold_or_past_its_patience():
    with ag.budget(tokens=4040):
        hold = await hold_request(request())
        with pytest.raises(ag.SpendExceeded, match="held for other"):
            await hold_request(request())
        assert anyio.current_time() == 0
        with pytest.raises(ag.SpendExceeded):
            await asyncio.create_task(hold_request(request(), patience=7))
        assert anyio.current_time() == 7
        hold.release()


@virtual
async def test_the_output_limit_is_a_fair_share_between_the_floor_and_the_models_own():
    async def limits(cap, *requests):
        with ag.budget(tokens=cap):
            holds = await asyncio.gather(*map(hold_request, requests))
        return [hold.max_output for hold in holds]

    assert await limits(10**9, request(), request(max_output=None)) == [2000, 16_384]
    assert await limits(2030, request()) == [1027]
    assert await limits(1100, request(max_output=100)) == [100]
    shares = await limits(50_000, *[request(max_output=100_000)] * 4)
    assert all(4000 < share < 11_000 for share in shares)
    assert await limits(7024, request(max_output=9000, thinking_budget=5000)) == [6024]
    assert await limits(5096, ModelRequest("gpt-5", 1000)) == [4096]
    ag.configure(min_output_tokens=10)
    assert await limits(1010, request()) == [10]


@virtual
async def test_a_last_turn_is_kept_from_others_and_survives_a_free_failure():
    with ag.budget(tokens=6000) as scope:
        last = LastTurn()
        first = await hold_request(request(), last)
        first.settle(Usage(1000, 100))
        with suppress(ag.SpendExceeded):
            while True:
                ag.spend(tokens=1)
        assert scope.spent.tokens == 6000 - (1100 + last.margin + 1024)
        assert await last.fit(request(50_000)) == 1100 + last.margin
        for _ in range(2):
            final = await hold_request(request(1700), last)
            assert (first.final, final.final, final.max_output) == (False, True, 1024)
            final.release()
            with pytest.raises(ag.SpendExceeded):
                ag.spend(tokens=1)
        del last, first, final
        gc.collect()
        ag.spend(tokens=2000)


@virtual
async def test_a_conversation_starts_only_if_its_last_turn_fits_too():
    with ag.budget(tokens=5000), pytest.raises(ag.SpendExceeded, match="last turn"):
        await hold_request(request(), LastTurn())


@pytest.mark.parametrize("seed", range(25))
@virtual
async def test_random_conversations_all_answer_under_nested_caps(seed):
    chance, bill, answered, started = random.Random(seed), [], [], []

    async def converse():
        last, size = LastTurn(), chance.randint(50, 2000)
        with suppress(ag.SpendExceeded), ag.budget(share=chance.choice([0.3, 1, 1])):
            while True:
                size = await last.fit(request(size, 50_000)) if last.started else size
                with await hold_request(request(size, 50_000), last) as hold:
                    started.append(last)
                    await anyio.sleep(chance.random())
                    usage = Usage(size, min(hold.max_output, chance.randint(1, 1500)))
                    bill.append(usage.input + usage.output)
                    hold.settle(usage)
                if hold.final:
                    answered.append(last)
                    return
                size += usage.output + int(chance.expovariate(1 / 3000))

    cap = chance.randint(30_000, 400_000)
    with ag.budget(tokens=cap) as scope:
        await asyncio.gather(*(converse() for _ in range(chance.randint(2, 32))))
    assert scope.spent.tokens == sum(bill) <= cap
    assert set(answered) == set(started) != set()


@virtual
async def test_a_loan_holds_a_share_and_settles_with_the_report(caplog):
    with ag.budget(tokens=1000) as scope:
        async with lend_spend("task 'paid'") as loan:
            assert loan.caps == {"tokens": 500}
            with pytest.raises(ag.SpendExceeded):
                ag.spend(tokens=501)
            with ag.http.budget_hidden(), ag.budget(**read_caps({**loan.caps, "dollars": "junk"})) as remote:
                ag.spend(tokens=200, dollars=0.5)
            loan.settle(spend_report(remote))
        assert scope.spent == Spend(200, 0.5)
        with lend_spend("task 'paid'"), lend_spend("task 'unheard of'"):
            pass
        assert scope.spent.tokens == 600
        with lend_spend("tool 'unguarded'") as loan:
            loan.settle(None)
    assert scope.spent.tokens == 600
    assert "'unheard of' did not answer" in caplog.text and "'unguarded' reports no spending" in caplog.text


@virtual
async def test_usage_is_on_spans(spans):
    @ag.step
    async def ask():
        (await hold_request(request())).settle(Usage(1000, 100))

    with ag.budget(name="research"):
        await ask()
    for span in spans():
        facts = span.attributes
        assert (facts["gen_ai.usage.input_tokens"], facts["gen_ai.usage.output_tokens"]) == (1000, 100)
        assert facts["agentguard.spend.dollars"] == pytest.approx(0.0035)
    assert len(spans()) == 2
