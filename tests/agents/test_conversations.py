"""A conversation only grows. The ``server`` fixture fails any test in which a request changes an answered one."""

import asyncio
import json
import re

import pytest

import agentguard as ag
from tests.agents.frameworks import CLAUDE, EACH, EVERY_WAY, PLUGINS, build
from tests.agents.provider import NEVER, Reply, calling, tools_then_answer
from tests.support import eventually

pytestmark = pytest.mark.anyio
BOUND = [*EACH, *CLAUDE[::2]]


async def weather(city: str) -> str:
    return f"sunny in {city}"


async def forecast() -> dict:
    return {"degrees": [3, 9]}


async def hang() -> str:
    await asyncio.sleep(600)


@pytest.mark.parametrize("way", EVERY_WAY)
async def test_the_note_is_in_the_newest_result_and_stays_into_the_next_turn_of_a_chat(way, server):
    server.script = tools_then_answer(calling("forecast", weather={"city": "Oslo"}), calling("forecast"))
    with ag.budget(100):
        answer = await build(way, server.url, [weather, forecast], reserve=10)("Go.")
    assert "sunny in Oslo" in answer.text and answer.streamed == (answer.text if "streamed" in way else "")
    assert [len(request.notes) for request in server.requests] == [0, 1, 2]
    for request in server.requests[1:]:
        assert re.search(r"\[Time left for this task: (9\d|100) seconds. .*\]$", request.whole_results[-1])
        assert request.text.count("Time left") == len(request.notes)

    await build(way, server.url, [weather, forecast])("And now?", answer.history)  # With no budget at all.
    assert server.requests[-1].whole_results == server.requests[-2].whole_results


@pytest.mark.parametrize("way", [*PLUGINS, "langchain-messages"])
async def test_an_unguarded_agent_can_go_on_from_a_history_of_text_results(way, server):
    server.script = tools_then_answer(calling(weather={"city": "Oslo"}))
    with ag.budget(100):
        answer = await build(way, server.url, [weather])("Go.")
    await build(way, server.url, [weather], guarded=False)("And now?", answer.history)
    assert len(server.requests[-1].notes) == 1


@pytest.mark.parametrize("way", ["pydantic_ai", "langchain"])
async def test_a_structured_result_keeps_its_value_for_the_application(way, server):
    server.script = tools_then_answer(calling("forecast"))
    with ag.budget(100):
        history = json.loads((await build(way, server.url, [forecast])("Go.")).history)
    result = history[2]["parts"][0]["content"] if way == "pydantic_ai" else json.loads(history[2]["data"]["content"])
    assert result == {"degrees": [3, 9]} and server.requests[-1].notes


@pytest.mark.parametrize(
    "way", [*(f"{name}-responses" for name in PLUGINS), "pydantic_ai-messages", "langchain-messages"]
)
async def test_cache_reads_are_within_five_points_of_an_unguarded_agents(way, server):
    async def read() -> str:
        return "page " * 400

    server.script = tools_then_answer(*[calling("read")] * 9)
    shares = []
    for guarded in (False, True):
        server.bill.clear()
        with ag.budget(600):
            await build(way, server.url, [read], guarded=guarded)(f"{guarded} " * 1000)
        shares.append(sum(each.cache_read for each in server.bill) / sum(each.input for each in server.bill))
    assert len(server.bill) == 10 and shares[0] > 0.8 and abs(shares[1] - shares[0]) < 0.05


@pytest.mark.parametrize("way", [*BOUND, "openai_agents-responses-streamed"])
async def test_the_last_turn_keeps_the_tools_and_forbids_them(way, server):
    server.script = lambda request: NEVER if request.tools and request.results else tools(request)
    tools = tools_then_answer(calling(weather={"city": "Oslo"}))
    with ag.budget(30):
        answer = await build(way, server.url, [weather], reserve=29.4)("Go.")
    last = server.requests[-1]
    assert answer.text.startswith("answer:") and (last.declared, last.tools) == (["weather"], [])
    assert all("final answer now" in note for note in last.notes) and len(last.notes) == len(last.results)
    server.script = lambda request: Reply("the same")
    await build(way, server.url, [weather])("And now?", answer.history)
    assert server.requests[-1].whole_results == last.whole_results


@pytest.mark.parametrize("way", BOUND)
async def test_a_resumed_conversation_keeps_its_notes_and_instructions(way, server):
    async def session(day, prompt="Go."):
        async with ag.resumable("trip"):
            with ag.budget(100 * day):
                return await build(way, server.url, [weather, forecast], f"It is day {day}.")(prompt)

    script = tools_then_answer(calling("forecast"), calling(weather={"city": "Oslo"}), calling("forecast"))
    for day, results in ((1, 2), (2, 3)):
        server.script = lambda request, results=results: NEVER if len(request.results) == results else script(request)
        task = asyncio.create_task(session(day))
        await asyncio.to_thread(eventually, lambda: server.waiting or task.done())  # noqa: B023
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(eventually, lambda: not server.waiting)
    server.script = script
    assert "sunny" in (await session(3)).text
    assert [len(request.results) for request in server.requests] == [0, 1, 2, 2, 3, 3]
    assert all("It is day 1." in request.text for request in server.requests)

    await session(4, "Another conversation.")
    assert "It is day 4." in server.requests[-1].text


@pytest.mark.parametrize("way", EACH)
async def test_an_idempotent_tool_whose_retries_run_out_is_reported_to_the_model(way, server):
    attempts = []

    async def search() -> str:
        attempts.append(1)
        raise ConnectionResetError("no route")

    server.script = tools_then_answer(calling("search"))
    options = {"search": {"idempotent": True, "attempts": 2, "backoff": 0}}
    answer = await build(way, server.url, [search], tools=options)("Go.")
    assert len(attempts) == 2 and "'search' gave no result: ConnectionResetError: no route" in answer.text


@pytest.mark.parametrize("way", EACH)
async def test_a_cancellation_that_arises_inside_a_tool_does_not_cancel_the_agent(way, server):
    async def lookup() -> str:
        shared = asyncio.create_task(asyncio.sleep(600))
        shared.cancel()
        await shared

    server.script = tools_then_answer(calling("lookup"))
    async with ag.resumable("run"):
        assert "was waiting for was cancelled" in (await build(way, server.url, [lookup])("Go.")).text


@pytest.mark.parametrize("way", EACH)
async def test_a_call_that_the_model_can_see_may_be_made_again_in_a_later_entry(way, server):
    runs = []

    async def test_suite() -> str:
        runs.append(1)
        return "passed"

    server.script = lambda request: Reply("done") if "tool" in str(request.items[-1]) else calling("test_suite")
    run = build(way, server.url, [test_suite])
    async with ag.resumable("chat"):
        first = await run("Test it.")
    async with ag.resumable("chat"):
        await run("Once more.", first.history)
    assert len(runs) == 2


@pytest.mark.parametrize("way", EACH)
async def test_on_late_answers_for_an_open_breaker(way, server):
    server.script = lambda request: NEVER
    limits = {"timeout": 0.05, "breaker": ag.Breaker(failures=1)}
    run = build(way, server.url, model=limits, on_late=lambda error, messages: error.partial or type(error).__name__)
    assert [(await run("Go.")).text for _ in range(2)] == ["BudgetExceeded", "BreakerOpen"]
