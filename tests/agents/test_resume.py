"""A resumed agent pays for nothing twice, and repeats no effect."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import agentguard as ag
from agentguard._runs.journal import Journal
from tests.agents.frameworks import EACH, EVERY_WAY, PLUGINS, build
from tests.agents.provider import NEVER, Reply, calling, tools_then_answer
from tests.support import ROOT, eventually, start_script

pytestmark = pytest.mark.anyio
each = pytest.mark.parametrize("way", EACH)

AGENT = """
    import asyncio, os, sys, time
    import agentguard as ag
    from tests.agents.frameworks import build

    way, url, session = sys.argv[1:]

    def log(line):
        with open("calls", "a") as file:
            print(line, file=file)

    async def look(city: str) -> str:
        log(f"look {city}")
        return f"{city} is fine"

    def blocked() -> str:
        log("blocked")
        time.sleep(600)

    async def pay() -> str:
        log("pay")
        await asyncio.sleep(600)

    async def read() -> str:
        log("read")
        await asyncio.sleep(600 if session == "1" else 0)
        return "read it"

    def stuck() -> str:
        time.sleep(600)

    async def main():
        options = {"blocked": {"timeout": 0.3}, "stuck": {"timeout": 0.3}, "read": {"idempotent": True}}
        run = build(way, url, [look, blocked, pay, read, stuck], f"It is {time.time()}.", reserve=5, tools=options)
        async with ag.resumable("trip"):
            with ag.budget(100 * int(session)):
                print((await run("Go.")).text, ag.stray_threads())

    asyncio.run(main())
"""


@pytest.mark.parametrize("way", ["pydantic_ai-responses-streamed", "langchain", "openai_agents-responses"])
def test_a_killed_agent_repeats_no_finished_call_and_a_stray_thread_does_not_delay_exit(way, server):
    def finished(name):
        return sum(call.name == name and call.outcome == "ok" for call in ag.runs.inspect_run("trip").calls)

    server.script = tools_then_answer(
        calling("blocked", look={"city": "Oslo"}), calling("pay", "read", look={"city": "Rome"}), calling("stuck")
    )
    calls = Path("calls")
    calls.touch()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with start_script(AGENT, way, server.url, 1, env=environment) as process:
        try:
            eventually(lambda: {"pay", "read"} < set(calls.read_text().split()) and finished("look") == 2, 120)
        finally:
            process.kill()
    assert len(server.requests) == 2

    with start_script(AGENT, way, server.url, 2, env=environment) as process:
        try:
            answer = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert sorted(calls.read_text().splitlines()) == ["blocked", "look Oslo", "look Rome", "pay", "read", "read"]
    assert [len(request.results) for request in server.requests] == [0, 2, 5, 6]
    assert server.requests[2].results[:2] == server.requests[1].results
    assert "'pay' was interrupted and has an unknown outcome" in answer
    assert "Rome is fine" in answer and "read it" in answer and answer.endswith(" 1\n")


async def session(run, seconds=100):
    async with ag.resumable("trip") as entered:
        with ag.budget(seconds):
            answer = await run("Go.")
    return answer, entered


@dataclass
class Forecast:
    city: str
    degrees: tuple[int, int]


@pytest.mark.parametrize("way", EVERY_WAY)
async def test_a_finished_run_replays_with_another_budget_or_none(way, server):
    calls = []

    async def forecast(city: str) -> Forecast:
        calls.append(city)
        return Forecast(city, (len(calls), 9))

    twice = Reply(calls=[("forecast", {"city": "Oslo"})] * 2)
    server.script = tools_then_answer(twice, calling(forecast={"city": "Oslo"}))
    first, run = await session(build(way, server.url, [forecast], reserve=10))
    assert run.finished
    for seconds in (5, None):
        again, run = await session(build(way, server.url, [forecast], reserve=10), seconds)
        assert (again.text, again.streamed) == (first.text, first.streamed) and run.finished
    assert (len(calls), len(server.requests)) == (3, 3)


@each
@pytest.mark.parametrize("is_step", [False, True])
async def test_a_changed_conversation_repeats_an_effect_only_if_the_model_insists(way, is_step, server):
    calls = []

    async def pay(amount: int) -> str:
        calls.append(amount)
        return "paid"

    async def look() -> str:
        calls.append("look")
        return "seen"

    async def ask(prompt, *replies):
        server.script = tools_then_answer(*replies)
        run = build(way, server.url, [ag.step(pay) if is_step else pay, look], tools={"look": {"idempotent": True}})
        async with ag.resumable("order"):
            return (await run(prompt)).text

    pay_25 = calling(pay={"amount": 25})
    await ask("It is 9:00.", pay_25, calling("look"))
    for _ in range(2):  # The second time it replays.
        answer = await ask("It is 9:05.", pay_25, calling("look"), calling(pay={"amount": 7}))
        assert "'pay' was not run" in answer and calls == [25, "look", "look", 7]
    await ask("It is 9:10.", pay_25, pay_25)
    assert calls[4:] == [25]


@each
async def test_a_run_that_ran_out_of_time_goes_on_from_the_model_call(way, server):
    calls = []

    async def slow() -> str:
        calls.append("slow")
        await asyncio.sleep(600)

    @ag.step(timeout=0.02, idempotent=True, attempts=1)
    async def search() -> str:
        calls.append("search")
        await asyncio.sleep(600)

    script = tools_then_answer(calling("slow", "search"), calling("slow"))
    server.script = lambda request: NEVER if len(request.results) == 3 else script(request)
    tools = {"slow": {"timeout": 0.02}}
    task = asyncio.create_task(session(build(way, server.url, [slow, search], tools=tools)))
    await asyncio.to_thread(eventually, lambda: len(server.requests) == 3)
    task.cancel()
    await asyncio.wait([task])

    server.script = script
    answer, _ = await session(build(way, server.url, [slow, search], tools=tools))
    assert sorted(calls) == ["search", "slow", "slow"]
    assert len(server.requests) == 4 and server.requests[3].results == server.requests[2].results
    assert answer.text.count("' timed out: ") == 3


@each
async def test_a_late_answer_is_tried_again(way, server):
    def run(timeout):
        return build(way, server.url, on_late=lambda error, messages: "sorry", model={"timeout": timeout})

    server.script = lambda request: NEVER
    answer, entered = await session(run(0.1))
    assert answer.text == "sorry" and not entered.finished
    server.script = lambda request: Reply("the real one")
    assert (await session(run(60)))[0].text == "the real one"


@pytest.mark.parametrize("way", ["pydantic_ai", "langchain", "own_loop"])
@pytest.mark.parametrize(
    ("error", "told"), [(ValueError("a bug"), "unknown outcome"), (ConnectionResetError(), "unknown outcome")]
)
async def test_a_tool_error_passes_through_and_leaves_its_outcome_unknown(way, error, told, server):
    errors = [error]

    async def pay() -> str:
        if errors:
            raise errors.pop()
        return "paid"

    server.script = tools_then_answer(calling("pay"))
    with pytest.raises(type(error)) as caught:
        await session(build(way, server.url, [pay]))
    assert caught.value is error
    for _ in range(2):
        assert told in (await session(build(way, server.url, [pay])))[0].text
    assert len(server.requests) == 2


@each
async def test_a_call_settled_by_hand_gives_the_model_that_result(way, server):
    started = asyncio.Event()

    async def pay() -> str:
        started.set()
        await asyncio.sleep(600)

    server.script = tools_then_answer(calling("pay"))
    task = asyncio.create_task(session(build(way, server.url, [pay])))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    ag.runs.settle("trip", ag.runs.inspect_run("trip").unsettled[0].id, result="receipt 7")
    answer, run = await session(build(way, server.url, [pay]))
    assert answer.text == "answer: receipt 7" and run.finished


@pytest.mark.parametrize("way", PLUGINS)
async def test_agents_that_differ_only_in_instructions_get_their_own_replies_in_any_order(way, server):
    server.script = lambda request: Reply("for" if "Argue for" in request.text else "against")
    for sides in (["for", "against"], ["against", "for"]):
        async with ag.resumable("debate"):
            assert [(await build(way, server.url, [], f"Argue {side}.")("Go.")).text for side in sides] == sides
    assert len(server.requests) == 2


@each
async def test_another_prompt_is_another_call(way, server):
    server.script = lambda request: Reply("tea" if "tea?" in request.text else "coffee")
    for drink in ("tea", "coffee"):
        async with ag.resumable("order"):
            assert (await build(way, server.url)(f"{drink}?")).text == drink


@pytest.mark.parametrize("way", PLUGINS)
async def test_concurrent_runs_of_one_guard_keep_their_own_journals(way, server):
    numbers = iter(range(100))

    async def draw() -> str:
        return str(next(numbers))

    async def within(run_id):
        async with ag.resumable(run_id):
            return (await run("Go.")).text

    server.script = tools_then_answer(calling("draw"))
    run = build(way, server.url, [draw])
    first = await asyncio.gather(*map(within, "abcd"))
    assert await asyncio.gather(*map(within, "dcba")) == first[::-1]
    assert len(set(first)) == 4 and len(server.requests) == 8


@each
async def test_a_turn_waits_for_the_store_once_for_the_reply_and_once_for_the_tool(way, server, monkeypatch):
    awaited, send = [], Journal.send

    def noting(journal, record, *args):
        awaited.append(record[3])
        return send(journal, record, *args)

    async def look() -> str:
        return "seen"

    monkeypatch.setattr(Journal, "send", noting)
    server.script = tools_then_answer(calling("look"))
    await session(build(way, server.url, [look], tools={"look": {"idempotent": True}}))
    assert awaited == ["model", "look", "model"]
