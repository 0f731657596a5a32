"""A backup model, in each framework and under the virtual clock."""

import random

import anyio
import pytest

import agentguard as ag
from agentguard.agents import AgentGuard
from tests.agents.frameworks import CLAUDE, EACH, STREAMED, build
from tests.agents.provider import NEVER, Reply, calling, tools_then_answer
from tests.support import on_virtual_backends, run_virtually, virtual


@pytest.mark.anyio
@pytest.mark.parametrize("way", [*EACH[:3], "own_loop", *STREAMED[::2], CLAUDE[1]])
@pytest.mark.parametrize("trouble", ["overloaded", "dropped", "silent"])
async def test_the_backup_answers_and_no_tool_runs_twice(way, trouble, server):
    paid = []

    async def pay() -> str:
        paid.append(1)
        return "paid"

    overload = Reply(overloads_in_stream=True) if "streamed" in way else Reply(status=529)
    failure = {"overloaded": overload, "dropped": Reply(drops=True), "silent": NEVER}[trouble]
    script = tools_then_answer(calling("pay"))
    server.script = lambda request: failure if request.model == "scripted" and request.results else script(request)
    for _ in range(2):
        async with ag.resumable("run") as run:
            with ag.budget(100):
                answer = await build(way, server.url, [pay], backup=["spare"])("Go.")
        assert answer.text == "answer: paid" and run.finished
        assert answer.streamed == (answer.text if "streamed" in way else "")
    assert paid == [1] and [request.model for request in server.requests] == ["scripted", "scripted", "spare"]


@pytest.mark.anyio
@pytest.mark.parametrize("way", STREAMED[::2])
async def test_nothing_switches_once_text_has_been_shown(way, server):
    server.script = lambda request: Reply("begun and never ended", pause=600)
    with pytest.raises(ag.BudgetExceeded):
        await build(way, server.url, backup=["spare"], model={"idle": 0.5})("Go.")
    assert [request.model for request in server.requests] == ["scripted"]


def models(**behaviours):
    """Each model takes some seconds, or raises. Also returns who was asked, and whether for the final answer."""
    asked = []

    async def ask(turn):
        asked.append((turn.model, turn.final))
        behaviour = behaviours[turn.model]
        if isinstance(behaviour, Exception):
            raise behaviour
        await anyio.sleep(behaviour() if callable(behaviour) else behaviour)
        return turn.model

    return ask, asked, behaviours


@on_virtual_backends
@pytest.mark.parametrize(
    ("first", "second", "third", "winner", "at"),
    [
        (5, 1, 1, "first", 5),
        (ConnectionError(), 1, 1, "second", 1),
        (ConnectionError(), ConnectionError(), 2, "third", 2),
        (999, 3, 1, "second", 43),
        (41, 3, 1, "first", 41),
        (45, ValueError(), 1, "first", 45),
        (999, 999, 1, "third", 61),
    ],
)
def test_each_backup_is_asked_in_turn(backend, first, second, third, winner, at):
    async def main():
        ask, _, _ = models(first=first, second=second, third=third)
        with ag.budget(100) as budget:
            reply = await AgentGuard(reserve=20, backup=["second", "third"]).call_model(ask, [], model="first")
        assert (reply, budget.elapsed) == (winner, pytest.approx(at))

    run_virtually(backend, main)


@virtual
async def test_an_error_that_another_model_would_not_cure_is_raised():
    ask, asked, _ = models(first=ValueError("a bad request"), second=1)
    with pytest.raises(ValueError, match="a bad request"):
        await AgentGuard(backup="second").call_model(ask, [], model="first")
    assert len(asked) == 1


@virtual
async def test_the_backup_is_asked_for_the_answer_when_the_reserve_begins():
    guard, (ask, asked, behaviours) = AgentGuard(reserve=20, backup="second"), models(first=50, second=2)
    await guard.call_model(ask, [], model="first")
    behaviours["first"] = 999
    with ag.budget(100) as budget:
        assert await guard.call_model(ask, [], model="first") == "second"
    assert budget.elapsed == pytest.approx(82) and asked[-1] == ("second", True)


@virtual
async def test_a_last_turn_is_raced_with_half_of_its_time_left():
    ask, _, _ = models(first=999, second=2)
    with ag.budget(10) as budget:
        assert await AgentGuard(reserve=20, backup="second").call_model(ask, [], model="first") == "second"
    assert budget.elapsed == pytest.approx(7)


@pytest.mark.parametrize("spread", [0.1, 0.6, 1.2])
@virtual
async def test_a_healthy_model_costs_at_most_five_percent_more_and_an_outage_is_met_quickly(spread):
    chance, guard = random.Random(1), AgentGuard(backup="second")
    ask, asked, behaviours = models(first=lambda: chance.lognormvariate(0, spread), second=1)
    for _ in range(300):
        with ag.budget(600):
            await guard.call_model(ask, [], model="first")
    assert len(asked) <= 315

    behaviours["first"] = 9999
    with ag.budget(6000) as budget:
        assert {await guard.call_model(ask, [], model="first") for _ in range(6)} == {"second"}
    assert budget.elapsed < 150


@virtual
async def test_each_model_has_its_own_breaker_and_a_lost_race_counts_against_it():
    guard = AgentGuard(backup="second", model={"breaker": ag.Breaker(failures=2, recovery=9999)})
    ask, asked, _ = models(first=9999, second=1)
    for _ in range(4):
        assert await guard.call_model(ask, [], model="first") == "second"
    assert [name for name, _ in asked] == ["first", "second"] * 2 + ["second"] * 2


@virtual
async def test_attempts_are_for_the_last_model():
    ask, asked, _ = models(first=ConnectionError(), second=ConnectionError())
    with pytest.raises(ConnectionError):
        await AgentGuard(backup="second", model={"attempts": 2}).call_model(ask, [], model="first")
    assert [name for name, _ in asked] == ["first", "second", "second"]


@virtual
async def test_a_backup_may_be_a_function_that_asks():
    async def spare(turn):
        return "from the spare"

    ask, _, _ = models(first=ConnectionError())
    assert await AgentGuard(backup=spare).call_model(ask, [], model="first") == "from the spare"
