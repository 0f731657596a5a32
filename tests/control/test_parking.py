"""A run parks when nothing in it can get further, and no sooner."""

import asyncio
import gc

import pytest

import agentguard as ag
from agentguard import runs
from agentguard.scheduling import Plan, Pool


def enter(body):
    async def main():
        async with ag.resumable("r") as run:
            with ag.budget(600):
                return await body()
        assert run.parked
        return "parked"

    return ag.testing.run(main)


async def first_of(**calls):
    tasks = {asyncio.create_task(call): name for name, call in calls.items()}
    done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in others:
        task.cancel()
    return tasks[done.pop()]


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_either_of_two_raced_signals_lets_the_run_go_on(answer, caplog):
    def race():
        return first_of(approve=ag.wait_for("approve", park=True), reject=ag.wait_for("reject", park=True))

    assert enter(race) == "parked"
    gc.collect()
    assert "never retrieved" not in caplog.text
    runs.signal("r", answer, None)
    assert enter(race) == answer


def test_quick_steps_that_race_a_wait_win():
    @ag.step(idempotent=True)
    async def rule(number: int) -> None: ...

    async def rules():
        for number in range(30):
            await rule(number)

    assert enter(lambda: first_of(person=ag.wait_for("approval", park=True), rules=rules())) == "rules"


@ag.step(idempotent=True)
async def approval() -> str:
    return await ag.wait_for("approval", park=True)


@pytest.mark.parametrize("node", [approval, lambda: ag.wait_for("approval", park=True)])
def test_a_wait_in_a_plan_parks(node):
    async def planned():
        plan = Plan("release")
        plan.add("approval", node)
        return (await plan.run()).done

    assert enter(planned) == "parked"
    runs.signal("r", "approval", "yes")
    assert enter(planned) == {"approval": "yes"}


def test_steps_that_queue_for_the_slot_of_a_wait_do_not_prevent_parking():
    @ag.step(idempotent=True, pool=Pool(1))
    async def review(name: str) -> str:
        return await ag.wait_for(name, park=True)

    def both():
        return asyncio.gather(review("a"), review("b"))

    assert enter(both) == "parked"
    runs.signal("r", "a", "first")
    assert enter(both) == "parked"
    runs.signal("r", "b", "second")
    assert enter(both) == ["first", "second"]
