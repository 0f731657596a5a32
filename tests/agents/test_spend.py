"""Caps on tokens and dollars, against a provider that keeps its own bill."""

import asyncio

import pytest

import agentguard as ag
from tests.agents.frameworks import CLAUDE, EACH, EVERY_WAY, PLUGINS, STREAMED, build
from tests.agents.provider import NEVER, PRICES, Provider, Reply, calling, tools_then_answer

pytestmark = pytest.mark.anyio
each = pytest.mark.parametrize("way", EACH)


@pytest.fixture(autouse=True)
def prices():
    ag.configure(prices={"scripted": PRICES, "spare": PRICES})


async def read() -> str:
    return "page " * 300


def spend_all_that_is_free():
    for tokens in (1000, 100, 10):
        with pytest.raises(ag.SpendExceeded):
            while True:
                ag.spend(tokens=tokens)


def never_done(request):
    return calling("read") if request.tools else Reply("what I have")


@pytest.mark.parametrize("way", EVERY_WAY)
async def test_agents_that_would_go_on_for_ever_all_answer_within_the_cap(way, server):
    server.script = never_done
    run = build(way, server.url, [read])
    with ag.budget(600, dollars=0.11) as scope:
        answers = await asyncio.gather(*(run(f"Topic {n}.") for n in range(2)))
    assert [answer.text for answer in answers] == ["what I have"] * 2
    assert (scope.spent.tokens, scope.spent.dollars) == (server.tokens, pytest.approx(server.dollars))
    assert len(server.bill) > 6 and server.dollars <= 0.11
    assert "Left to spend on this task: $0.0" in server.requests[-1].notes[-1]
    assert answers[0].tokens is None or sum(answer.tokens for answer in answers) == server.tokens


@each
async def test_a_result_that_the_last_turn_could_not_afford_is_shortened_and_stays_so(way, server):
    async def dump() -> str:
        return "é" * 1_000_000

    server.bytes_per_token = 1
    server.script = tools_then_answer(calling("dump", "read"))
    with ag.budget(tokens=20_000):
        answer = await build(way, server.url, [dump, read])("Go.")
    cut, whole = server.requests[1].results
    assert cut.startswith("é" * 500) and "Shortened to fit the spending cap" in cut and whole == await read()
    assert answer.text.startswith("answer: é") and server.tokens <= 20_000
    await build(way, server.url, [dump, read])("And now?", answer.history)
    assert server.requests[-1].results[0] == cut


@pytest.mark.parametrize("way", [*EACH, "openai_agents-responses", *STREAMED, *CLAUDE[::2]])
async def test_a_reply_that_the_cap_cut_runs_no_tool_and_a_cut_answer_is_still_given(way, server):
    written = []

    async def write(text: str = "") -> str:
        written.append(text)
        return "written"

    server.script = lambda request: calling(write={"text": "x" * 99_000}) if request.tools else Reply("long " * 9000)
    with ag.budget(tokens=9000) as scope:
        answer = await build(way, server.url, [write])("Go.")
    assert answer.text.startswith("long long") and not written
    assert scope.spent.tokens == server.tokens <= 9000 and len(server.bill) == 2
    assert answer.tokens in (None, server.tokens)


@each
async def test_the_output_limit_is_never_above_the_callers_own(way, server):
    with ag.budget(tokens=1_000_000):
        await build(way, server.url, [read], max_tokens=300)("Go.")
    assert server.requests[0].limit == 300


@each
async def test_an_agent_starts_only_if_its_first_and_last_turns_fit(way, server):
    with pytest.raises(ag.SpendExceeded) as caught, ag.budget(tokens=3000, name="small"):
        await build(way, server.url, [read])("Go.")
    assert (caught.value.path, caught.value.unit) == ("small", "tokens") and not server.requests
    with ag.budget(tokens=3000):
        late = build(way, server.url, [read], on_late=lambda error, messages: error.partial or "no money")
        assert (await late("Go.")).text == "no money"
        assert (await build(way, server.url)("Go.")).text == "answer: "  # With no tools, the first turn is the last.


@each
async def test_a_model_with_no_price_is_refused_by_name(way, server):
    with pytest.raises(Exception, match="home-made"), ag.budget(dollars=5):
        await build(way, server.url, name="home-made")("Go.")
    assert not server.requests


@pytest.mark.parametrize("way", [*EACH, "pydantic_ai-messages"])
async def test_each_retry_is_held_and_an_error_status_costs_nothing(way, server):
    replies = [Reply("at last"), Reply("lost", drops=True, headers={}), Reply(status=529)]
    server.script = lambda request: replies.pop()
    with ag.budget(tokens=50_000) as scope:
        assert (await build(way, server.url, max_tokens=100)("Go.")).text == "at last"
    lost, answered = server.bill
    assert lost.tokens + 100 <= scope.spent.tokens - answered.tokens < 1500


@each
async def test_a_lost_last_request_is_not_sent_again_past_the_cap(way, server):
    server.script = lambda request: Reply("word " * 9000, drops=True)
    with pytest.raises(ag.SpendExceeded), ag.budget(tokens=2000):
        await build(way, server.url)("Go.")
    assert len(server.requests) == 1 and server.tokens <= 2000


@each
async def test_a_tool_that_is_called_in_the_last_turn_does_not_run(way, server):
    calls = []

    async def read() -> str:
        calls.append(1)
        return "page " * 300

    server.script = lambda request: Reply("fine") if "was not run" in request.text else calling("read")
    with ag.budget(tokens=12_000):
        await build(way, server.url, [read], on_late=lambda error, messages: "late")("Go.")
    assert len(calls) == sum(bool(request.tools) for request in server.requests) < len(server.requests)
    assert server.tokens <= 12_000


@each
async def test_a_resumed_agent_goes_on_with_what_was_left(way, server):
    async def session():
        async with ag.resumable("run"):
            with ag.budget(tokens=30_000, name="task") as scope:
                return (await build(way, server.url, [read], max_tokens=200)("Go.")).text, scope

    def script(request):
        if len(server.requests) == 3:
            loop.call_soon_threadsafe(task.cancel)
            return NEVER
        return never_done(request)

    server.script, loop = script, asyncio.get_running_loop()
    await asyncio.wait([task := asyncio.create_task(session())])
    text, scope = await session()
    assert text == "what I have" and server.tokens <= scope.spent.tokens <= 30_000
    bill, spent = len(server.bill), scope.spent
    text, scope = await session()
    assert (text, len(server.bill), scope.spent) == ("what I have", bill, spent)


def test_an_agent_that_resumes_in_a_tool_is_repaid_before_another_spends():
    async def wait() -> str:
        await asyncio.sleep(100)
        return "waited"

    async def dump() -> str:
        await asyncio.sleep(20)
        return "page " * 100_000

    def script(request):
        prompt, turns = str(request.items[:2]), len(request.results)
        if not request.tools or ("Finish" in prompt and turns == 3):
            return Reply("done")
        return calling("read" if "Finish" in prompt or turns < 2 else "wait" if "Wait" in prompt else "dump")

    async def entry():
        run = build("own_loop", provider, [read, wait, dump], max_tokens=200, tool_defaults={"idempotent": True})
        async with ag.resumable("run"):
            with ag.budget(3600, tokens=200_000):
                prompts = ["Finish. " + "word " * 1000, "Dump.", "Wait. " + "word " * 500]
                agents = asyncio.gather(*map(run, prompts))
                if len(entries) == 1:
                    await asyncio.sleep(10)
                    spend_all_that_is_free()
                return [answer.text for answer in await agents]

    async def main():
        entries.append(asyncio.create_task(entry()))
        await asyncio.sleep(15)
        entries[0].cancel()
        await asyncio.wait(entries)
        entries.append(None)
        return await entry()

    provider, entries = Provider(), []
    provider.script, provider.bytes_per_token = script, 1
    assert ag.testing.run(main) == ["done"] * 3


def test_the_last_turn_grows_to_hold_the_results_of_a_long_reply_with_many_calls():
    async def dump() -> str:
        spend_all_that_is_free()
        return "page " * 1000

    async def main():
        with ag.budget(3600, tokens=30_000):
            return await build("own_loop", provider, [dump], max_tokens=1000)("Go.")

    provider = Provider()
    provider.script = lambda request: Reply(calls=[("dump", {})] * 8, reasoning=800) if request.tools else Reply("done")
    assert ag.testing.run(main).text == "done"


def test_a_last_turn_that_was_refused_for_free_is_still_kept_after_a_crash():
    async def dump() -> str:
        return "page " * 100_000

    def script(request):
        if request.tools:
            return calling("dump")
        return Reply("what I have") if entries[0].done() else Reply(status=529)

    async def spend_beside():
        await asyncio.sleep(0.01)
        spend_all_that_is_free()

    async def entry(*beside):
        run = build("own_loop", provider, [dump], max_tokens=200, model={"attempts": 2, "backoff": 60})
        async with ag.resumable("run"):
            with ag.budget(3600, tokens=40_000):
                return (await asyncio.gather(run("Go."), *beside))[0].text

    async def main():
        entries.append(asyncio.create_task(entry()))
        await asyncio.sleep(30)
        assert not provider.requests[-1].tools and entries[0].cancel()
        await asyncio.wait(entries)
        return await entry(spend_beside())

    provider, entries = Provider(), []
    provider.script = script
    assert ag.testing.run(main) == "what I have"


@pytest.mark.parametrize("way", ["pydantic_ai", "langchain"])
async def test_an_agent_that_fails_gives_back_what_it_kept(way, server):
    async def broken() -> str:
        raise ValueError

    server.script = tools_then_answer(calling("broken"))
    with ag.budget(tokens=8000) as scope:
        with pytest.raises(ValueError):
            await build(way, server.url, [broken])("Go.")
        ag.spend(tokens=8000 - scope.spent.tokens)
    assert scope.spent.tokens == 8000


@pytest.mark.parametrize("way", [*PLUGINS, "langgraph"])
def test_a_frameworks_own_total_counts_the_reply_that_gave_way_also_on_a_replay(way):
    def script(request):
        return Reply(calls=[("read", {})], after=6) if request.tools else Reply("the answer", after=9)

    async def entry():
        async with ag.resumable("run"):
            with ag.budget(30):
                return await build(way, provider, [read], reserve=26)("Go.")

    provider = Provider()
    provider.script = script
    for _ in range(2):
        answer = ag.testing.run(entry)
        assert (answer.text, answer.tokens, len(provider.bill)) == ("the answer", provider.tokens, 2)


@pytest.mark.parametrize("way", [*EACH, *(f"{name}-responses" for name in PLUGINS), *CLAUDE[::2]])
async def test_a_hold_covers_a_provider_that_makes_a_token_of_every_byte(way, server):
    replies = [Reply("done"), Reply(drops=True), calling(*["read"] * 8)]
    server.bytes_per_token = 1
    server.script = lambda request: replies.pop()
    with ag.budget(tokens=1_000_000) as scope:
        await build(way, server.url, [read], max_tokens=200, model={"attempts": 2, "backoff": 0})("Go.")
    first, lost, last = server.bill
    held_for_input = scope.spent.tokens - first.tokens - last.tokens - 200
    assert lost.input <= held_for_input < 1.1 * lost.input
