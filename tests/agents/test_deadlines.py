"""Every framework answers in time, whatever its tools and its model do."""

import asyncio
import re
import sys

import httpx2
import psutil
import pytest

import agentguard as ag
from tests.agents.frameworks import EACH, PLUGINS, STREAMED, build, swallow_cancellation
from tests.agents.provider import NEVER, Provider, Reply, calling, tools_then_answer
from tests.support import eventually

pytestmark = pytest.mark.anyio
each = pytest.mark.parametrize("way", EACH)

PRINTS_AND_HANGS = "import os, time; print('line one', os.getpid(), flush=True); time.sleep(600)"


async def weather(city: str) -> str:
    return f"sunny in {city}"


async def hang() -> str:
    await asyncio.sleep(600)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


@pytest.mark.parametrize("way", [*EACH, *(f"{name}-responses-streamed" for name in PLUGINS)])
async def test_the_answer_arrives_in_time_however_tools_hang(way, server, release):
    ended = []

    async def on_http() -> str:
        async with httpx2.AsyncClient(timeout=None, verify=False) as client:
            return (await client.get(server.url)).text

    async def in_process() -> str:
        return (await ag.run_process([sys.executable, "-S", "-c", PRINTS_AND_HANGS])).stdout.decode()

    def blocking() -> str:
        release.wait()

    async def stubborn() -> str:
        await swallow_cancellation(lambda: ended.append("stubborn"))

    hanging = [on_http, in_process, blocking, stubborn]
    server.script = tools_then_answer(calling(*(tool.__name__ for tool in hanging), weather={"city": "Oslo"}))
    run = build(way, server.url, [*hanging, weather], reserve=1.5)
    tasks = asyncio.all_tasks()
    with ag.budget(3) as budget:
        answer = await run("Go.")

    assert not budget.expired
    assert "sunny in Oslo" in answer.text
    first, last = server.requests
    assert len(first.tools) == 5 and not last.tools
    assert "final answer now" in last.notes[0]
    for tool, result in zip(hanging, last.results, strict=False):
        assert f"'{tool.__name__}' timed out" in result and "1.5 s kept in reserve" in result
    command = int(re.search(r"line one (\d+)", last.results[1])[1])
    await until(lambda: ended and not server.waiting and not psutil.pid_exists(command))
    assert {task for task in asyncio.all_tasks() - tasks if "aclose" not in repr(task)} == set()
    assert ag.stray_threads() == 1


@each
async def test_with_no_budget_nothing_is_added(way, server):
    server.script = tools_then_answer(calling(weather={"city": "Oslo"}))
    assert (await build(way, server.url, [weather], reserve=5)("Go.")).text == "answer: sunny in Oslo"
    assert all(request.tools == ["weather"] and not request.notes for request in server.requests)


@each
async def test_a_reserve_larger_than_the_time_left_asks_for_the_answer_at_once(way, server):
    server.script = tools_then_answer(calling("hang"))
    with ag.budget(20):
        assert (await build(way, server.url, [hang], reserve=60)("Go.")).text == "answer: "
    assert [request.tools for request in server.requests] == [[]]


@each
async def test_a_tool_called_after_it_was_withdrawn_is_not_started(way, server):
    started = []

    async def pay() -> str:
        started.append(1)

    server.script = lambda request: Reply(request.results[0]) if request.results else calling("pay")
    with ag.budget(20):
        answer = await build(way, server.url, [pay], reserve=60)("Go.")
    assert "timed out before it could start" in answer.text and not started


@each
async def test_the_loop_goes_on_when_a_tool_keeps_timing_out(way, server):
    server.script = tools_then_answer(*[calling("hang")] * 3, calling(weather={"city": "Oslo"}))
    with ag.budget(100):
        answer = await build(way, server.url, [hang, weather], tools={"hang": {"timeout": 0.02}})("Go.")
    assert answer.text.count("its limit of 0.02 s ran out") == 3 and "sunny" in answer.text


@each
async def test_a_fallback_stands_in_for_the_result(way, server):
    async def price(item: str) -> dict:
        await hang()

    server.script = tools_then_answer(calling(price={"item": "tea"}))
    options = {"timeout": 0.02, "fallback": lambda error, item: f"about 3 for {item}"}
    assert (await build(way, server.url, [price], tools={"price": options})("Go.")).text == "answer: about 3 for tea"


@each
async def test_a_tool_that_is_a_step_keeps_its_own_limit_retries_and_span(way, server, spans):
    attempts = []

    @ag.step(timeout=0.02, idempotent=True, attempts=2, backoff=0)
    async def search(query: str) -> str:
        attempts.append(query)
        ag.heartbeat(partial="two hits so far")
        await hang()

    server.script = tools_then_answer(calling(search={"query": "tea"}))
    with ag.budget(100):
        answer = await build(way, server.url, [search], tool_defaults={"idempotent": True})("Go.")
    assert attempts == ["tea", "tea"]
    assert "timed out" in answer.text and "0.02 s" in answer.text and "two hits so far" in answer.text
    assert [span.name for span in spans() if span.name.startswith("execute_tool")] == ["execute_tool search"]


@each
async def test_spans_nest_and_sub_agents_inherit_the_budget(way, server, spans):
    left = []

    async def measure() -> str:
        left.append(ag.remaining())
        return "measured"

    inner = build(way, server.url, [measure], reserve=10)

    async def delegate() -> str:
        return (await inner("Go.")).text

    server.script = lambda request: tools_then_answer(calling(*request.tools))(request)
    with ag.budget(100, name="task"):
        assert (await build(way, server.url, [delegate], reserve=20)("Go.")).text == "answer: answer: measured"
    assert 50 < left[0] < 70
    names = {span.context.span_id: span.name for span in spans()}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in spans()] == [
        ("execute_tool measure", "execute_tool delegate"),
        ("execute_tool delegate", "task"),
        ("task", None),
    ]


@each
async def test_concurrent_runs_of_one_guard_keep_their_own_time(way, server):
    server.script = tools_then_answer(calling(weather={"city": "Oslo"}))
    run = build(way, server.url, [weather], reserve=30)

    async def within(seconds):
        with ag.budget(seconds):
            return (await run("Go.")).text

    assert await asyncio.gather(*map(within, [20, 100] * 3)) == ["answer: ", "answer: sunny in Oslo"] * 3


@pytest.mark.parametrize("way", [*EACH, *STREAMED])
async def test_a_model_that_is_silent_when_the_reserve_begins_is_asked_for_the_answer(way, server):
    server.script = lambda request: NEVER if request.tools else Reply("what I have")
    with ag.budget(30):
        answer = await build(way, server.url, [weather], reserve=29.7)("Go.")
    assert answer.text == "what I have"
    assert not server.requests[-1].tools
    await until(lambda: not server.waiting)


@pytest.mark.parametrize("way", STREAMED)
@pytest.mark.parametrize("silence", [0, 6], ids=["alone", "as the request for the answer begins to stream"])
def test_an_answer_that_is_streaming_runs_on_into_the_reserve(way, silence):
    async def main():
        with ag.budget(30):
            return await build(way, provider, [weather], reserve=26)("Go.")

    provider = Provider()
    provider.script = lambda request: Reply("one two three", after=silence if request.tools else 2, pause=3)
    answer = ag.testing.run(main)
    assert answer.streamed == answer.text == "one two three"
    assert len(provider.requests) == (2 if silence else 1)


@pytest.mark.parametrize("way", [*EACH, *STREAMED[::2]])
async def test_a_late_model_ends_at_the_deadline(way, server):
    server.script = lambda request: NEVER
    run = build(way, server.url, [weather])
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(0.3, name="task"):
        await run("Go.")
    assert caught.value.path == "task"
    await until(lambda: not server.waiting)


@pytest.mark.parametrize("way", [*EACH, *STREAMED])
async def test_a_hook_degrades_a_late_answer(way, server):
    def on_late(error, messages):
        return f"sorry: {error.partial}, {'sunny' in str(messages)}"

    stalls = Reply("begun and never ended", pause=600) if "streamed" in way else NEVER
    server.script = lambda request: stalls if request.results else calling(weather={"city": "Oslo"})
    answer = await build(way, server.url, [weather], on_late=on_late, model={"timeout": 0.7})("Go.")
    assert answer.text == f"sorry: {'begun' if 'streamed' in way else None}, True"
    assert answer.streamed == ("begunsorry: , True" if "streamed" in way else "")
    await until(lambda: not server.waiting)


@pytest.mark.parametrize("way", [*EACH, *STREAMED[::2]])
async def test_a_failing_model_is_retried_by_its_sdk_alone(way, server):
    server.script = lambda request: Reply(status=500)
    with pytest.raises(Exception, match="500"), ag.budget(100):
        await build(way, server.url, [weather], on_late=lambda error, messages: "late")("Go.")
    assert len(server.requests) == 3
