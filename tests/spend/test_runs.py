"""Money does not start afresh on resume."""

import asyncio
from contextlib import suppress

import pytest

import agentguard as ag
from agentguard._cli import main as command
from agentguard._spend import ModelRequest, Usage, hold_request
from agentguard.budgets import Spend
from tests.support import run_script, virtual


@ag.step(idempotent=True)
async def ask(topic, tokens=100):
    with await hold_request(ModelRequest("m", tokens, 50)) as hold:
        hold.settle(Usage(tokens - 10, 10))


class Crash(Exception):
    pass


@virtual
async def test_a_cap_is_restored_by_its_path_and_a_replay_costs_nothing():
    async def enter(outer, topics):
        with ag.budget(name=outer, tokens=10_000) as around:
            async with ag.resumable("report"):
                with ag.budget(tokens=400, name="research") as research:
                    for topic in topics:
                        await ask(topic)
                with ag.budget(tokens=400, name="write") as write:
                    pass
        return around.spent.tokens, research.spent.tokens, write.spent.tokens

    assert await enter("request", "ab") == (200, 200, 0)
    assert await enter("recovery", "abc") == (100, 300, 0)
    with pytest.raises(ag.SpendExceeded) as caught:
        await enter("recovery", "abcd")
    assert (caught.value.path, caught.value.spent) == ("recovery/research", 300)


@virtual
async def test_caps_of_one_path_each_get_their_own_spending_back():
    @ag.step(idempotent=True)
    async def study(tokens):
        with ag.budget(tokens=1000, name="topic") as scope:
            await ask("topic", tokens)
        seen.append(scope.spent.tokens)
        raise Crash

    for order in ([100, 200], [200, 100]):
        seen = []
        async with ag.resumable("report"):
            for tokens in order:
                with suppress(Crash):
                    await study(tokens)
            for tokens in (300, 400):
                with ag.budget(tokens=1000) as scope:
                    await ask("loop", tokens)
                seen.append(scope.spent.tokens)
        assert seen == [*order, 300, 400]


@virtual
async def test_a_share_does_not_grow_with_each_resume():
    charged = 0
    for _ in range(9):
        with suppress(ag.SpendExceeded, Crash):
            async with ag.resumable("report"):
                with ag.budget(tokens=1000), ag.budget(share=0.5):
                    ag.spend(tokens=100)
                    charged += 100
                    raise Crash
    assert charged == 500


@pytest.mark.parametrize("how", ["hold", "spend"])
def test_a_crash_loop_stays_under_the_cap(how):
    script = """
        import asyncio, os, sys
        import agentguard as ag
        from agentguard._spend import ModelRequest, hold_request

        @ag.step(idempotent=True)
        async def ask():
            held = await hold_request(ModelRequest("m", 300, 100)) if sys.argv[1] == "hold" else ag.spend(tokens=400)
            print("sent", flush=True)
            os._exit(1)

        async def main():
            async with ag.resumable("report"):
                with ag.budget(tokens=1000, optional=True) as scope:
                    await ask()
            print(scope.spent.tokens)

        asyncio.run(main())
    """
    assert [run_script(script, how)[1] for _ in range(3)] == ["sent\n", "sent\n", "800\n"]


def test_a_run_shows_what_it_has_spent_and_fresh_starts_over(capsys):
    async def enter(**options):
        async with ag.resumable("report", **options):
            await ask("uncapped")
            with ag.budget(dollars=2, name="research"):
                ag.spend(dollars=0.25)

    asyncio.run(enter())
    asyncio.run(enter())
    run = ag.runs.inspect_run("report")
    assert run.spent == Spend(100, 0.5)
    assert [(cap.path, cap.limit.dollars, cap.spent.dollars) for cap in run.caps] == [("research", 2, 0.5)]
    with pytest.raises(SystemExit):
        command(["runs", "show", "report"])
    assert "100 tokens, $0.50" in capsys.readouterr().out
    asyncio.run(enter(fresh=True))
    assert ag.runs.inspect_run("report").spent == Spend(100, 0.25)


@virtual
async def test_running_out_teaches_no_learned_limit():
    @ag.step(timeout=ag.learned(60), fallback=lambda error, paid: None)
    async def search(paid):
        ag.spend(tokens=1)
        await asyncio.sleep(10)
        return ag.remaining()

    with ag.budget(tokens=0):
        for _ in range(200):
            await search(False)
    assert await search(True) == 50


@virtual
async def test_the_log_says_that_a_cap_around_a_run_starts_afresh(caplog):
    for resumed in (False, True):
        with ag.budget(tokens=1000):
            async with ag.resumable("report"):
                await ask("topic")
        assert ("put the budget inside the run" in caplog.text) is resumed


@virtual
async def test_caps_of_one_path_keep_their_own_totals_when_their_tasks_come_in_another_order():
    delays, costs = {}, {"big": 90, "small": 10}

    async def job(name):
        await asyncio.sleep(delays[name])
        with ag.budget(tokens=100, name="job") as cap:
            before = cap.spent.tokens
            if not before:
                ag.spend(tokens=costs[name])
        return before

    async def enter(**order):
        delays.update(order)
        async with ag.resumable("jobs"):
            return await asyncio.gather(job("big"), job("small"))

    assert await enter(big=1, small=2) == [0, 0]
    assert await enter(big=2, small=1) == [90, 10]


def test_spending_in_a_forked_child_is_not_silent():
    script = """
        import logging, os, sys
        import agentguard as ag

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        with ag.budget(dollars=1):
            ag.spend(dollars=0.1)
            if os.fork() == 0:
                ag.spend(dollars=0.1)
            else:
                os.wait()
    """
    assert run_script(script)[1].count("a forked process spends") == 1
