import asyncio
import os
import threading
from dataclasses import dataclass
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelFallbackMiddleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import BaseTool, InjectedToolCallId, ToolRuntime, tool
from langchain_core.documents import Document
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import agentguard as ag
from agentguard_langchain import Guard
from tests.agents.frameworks import langchain_model, swallow_cancellation
from tests.agents.provider import NEVER, Reply, calling, tools_then_answer

pytestmark = pytest.mark.anyio
WAY = "langchain"
GO = {"messages": [("user", "Go.")]}
THREAD = {"configurable": {"thread_id": "1"}}


def agent_with(server, *tools, guard=None, others=(), **options):
    return create_agent(langchain_model(server.url), tools, middleware=[*others, guard or Guard()], **options)


class Verdict(BaseModel):
    sure: bool


@pytest.mark.parametrize("with_loop", [False, True])
def test_invoke_answers_in_time(server, release, with_loop):
    @tool(description="Blocks.")
    def blocking() -> str:
        release.wait()

    @tool(description="Works.")
    def quick() -> str:
        return "quick result"

    def ask():
        with ag.budget(30):
            return agent.invoke(GO)["messages"][-1].text

    async def ask_on_a_loop():
        return ask()

    server.script = tools_then_answer(calling("blocking", "quick"))
    agent = agent_with(server, blocking, quick, guard=Guard(reserve=29))
    answer = asyncio.run(ask_on_a_loop()) if with_loop else ask()
    assert "timed out" in answer and "quick result" in answer
    assert ag.stray_threads() == 1 and not server.requests[-1].tools


def test_invoke_ends_at_the_deadline_when_the_model_hangs(server, release):
    server.script = lambda request: release.wait() and Reply("too late")
    with pytest.raises(ag.BudgetExceeded), ag.budget(0.3):
        agent_with(server).invoke(GO)


async def test_invoke_is_journaled_too(server):
    calls = []

    @tool(description="Works.")
    def quick() -> str:
        calls.append(1)
        return "done"

    server.script = tools_then_answer(calling("quick"))
    for _ in range(2):
        async with ag.resumable("run"):
            state = await asyncio.to_thread(agent_with(server, quick).invoke, GO)
        assert state["messages"][-1].text == "answer: done"
    assert len(calls) == 1 and len(server.requests) == 2


@pytest.mark.parametrize("kind", ["plain", "async", "step"])
async def test_an_interrupt_passes_through_and_leaves_no_doubt(server, kind):
    paid = []

    def pay() -> str:
        paid.append(interrupt("may I?"))
        return "paid"

    async def apay() -> str:
        return pay()

    server.script = tools_then_answer(calling("pay"))
    function = {"plain": pay, "async": apay, "step": ag.step(apay)}[kind]
    agent = agent_with(server, tool("pay", description="Pays.")(function), checkpointer=InMemorySaver())
    async with ag.resumable("order"):
        assert (await agent.ainvoke(GO, THREAD))["__interrupt__"][0].value == "may I?"
    assert ag.runs.inspect_run("order").state == "waiting"
    async with ag.resumable("order") as run:
        state = await agent.ainvoke(Command(resume="yes"), THREAD)
    assert state["messages"][-1].text == "answer: paid" and paid == ["yes"] and run.finished


async def test_a_stored_thread_that_has_lost_sight_of_an_effect_does_not_repeat_it(server):
    paid = []

    @tool(description="Pays.")
    def pay() -> str:
        paid.append(25)
        return "paid"

    server.script = lambda request: Reply("done") if len(server.requests) % 2 == 0 else calling("pay")
    agent = agent_with(server, pay, checkpointer=InMemorySaver())
    for thread in ("1", "2"):
        async with ag.resumable("order"):
            state = await agent.ainvoke(
                {"messages": [("user", f"Go, {thread}.")]}, {"configurable": {"thread_id": thread}}
            )
    assert paid == [25] and "'pay' was not run" in state["messages"][-2].text


async def test_an_approval_middleware_works_beside_it(server):
    @tool(description="Pays.")
    def pay() -> str:
        return "paid"

    server.script = tools_then_answer(calling("pay"))
    agent = agent_with(server, pay, others=[HumanInTheLoopMiddleware({"pay": True})], checkpointer=InMemorySaver())
    async with ag.resumable("order"):
        assert "__interrupt__" in await agent.ainvoke(GO, THREAD)
    assert ag.runs.inspect_run("order").state == "waiting"
    async with ag.resumable("order") as run:
        state = await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert state["messages"][-1].text == "answer: paid" and run.finished


async def test_commands_artifacts_and_handled_errors_replay(server):
    class State(AgentState):
        basket: set

    calls = []

    @tool(description="Adds.")
    async def add(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        calls.append("add")
        return Command(update={"basket": {"tea"}, "messages": [ToolMessage("added", tool_call_id=call_id)]})

    @tool(description="Finds.", response_format="content_and_artifact")
    def find(runtime: ToolRuntime, config: RunnableConfig):
        calls.append("find")
        return f"found {runtime.tool_call_id[:4]} {config['tags']}", [Document("text", metadata={"page": (1, 2)})]

    @tool(description="Counts.")
    async def count(number: int, config: RunnableConfig) -> str:
        return f"{number} {config['tags']}"

    server.script = tools_then_answer(calling("add", "find", "count", "missing"), calling(count={"number": 1}))
    for _ in range(2):
        async with ag.resumable("order"):
            state = await agent_with(server, add, find, count, state_schema=State).ainvoke(GO, {"tags": ["mine"]})
        assert state["basket"] == {"tea"}
        (found,) = (message for message in state["messages"] if message.name == "find")
        assert found.artifact == [Document("text", metadata={"page": (1, 2)})]
        assert "found call" in found.text and "mine" in found.text and "mine" in state["messages"][-2].text
    assert sorted(calls) == ["add", "find"] and len(server.requests) == 3


async def test_tool_classes_do_not_hold_the_agent(server, release):
    ended = asyncio.Event()

    class Blocking(BaseTool):
        def _run(self) -> str:
            assert threading.current_thread().daemon
            release.wait()

    class Stubborn(Blocking):
        async def _arun(self) -> str:
            await swallow_cancellation(ended.set)

    tools = Blocking(name="blocking", description="Blocks."), Stubborn(name="stubborn", description="Stays.")
    server.script = tools_then_answer(calling("blocking", "stubborn"))
    state = await agent_with(server, *tools, guard=Guard(tool_defaults={"timeout": 0.3})).ainvoke(GO)
    assert [message.status for message in state["messages"] if message.type == "tool"] == ["error", "error"]
    await ended.wait()
    assert ag.stray_threads() == 1


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
async def test_structured_output_is_given_in_the_reserve_and_replays(server, strategy):
    @tool(description="Unused.")
    def unused() -> str: ...

    server.script = lambda request: calling(Verdict={"sure": True}) if request.tools else Reply('{"sure": true}')
    agent = agent_with(server, unused, guard=Guard(reserve=60), response_format=strategy(Verdict))
    for _ in range(2):
        async with ag.resumable("run"):
            with ag.budget(20):
                assert (await agent.ainvoke(GO))["structured_response"] == Verdict(sure=True)
    assert len(server.requests) == 1 and "unused" not in server.requests[0].tools


async def test_a_late_answer_may_be_structured(server):
    server.script = lambda request: NEVER
    guard = Guard(model={"timeout": 0.05}, on_late=lambda error, messages: Verdict(sure=False))
    state = await agent_with(server, guard=guard, response_format=Verdict).ainvoke(GO)
    assert state["structured_response"] == Verdict(sure=False)


@pytest.mark.filterwarnings("ignore:.*(beta|experimental|deprecated)")
async def test_an_answer_streaming_as_events_runs_on_into_the_reserve(server):
    server.script = lambda request: Reply("one two three", pause=0.35)
    agent = agent_with(server, guard=Guard(reserve=29.2))
    with ag.budget(30):
        events = [event async for event in await agent.astream_events(GO, version="v3")]
    assert "one two three" in str(events) and len(server.requests) == 1


@pytest.mark.parametrize(
    ("api", "method"),
    [
        ("chat", "json_schema"),
        ("chat", "function_calling"),
        ("responses", "json_schema"),
        ("messages", "function_calling"),
    ],
)
@pytest.mark.parametrize("include_raw", [False, True])
async def test_with_structured_output_works_in_the_reserve_under_a_cap_and_replays(server, api, method, include_raw):
    server.script = lambda request: calling(Verdict={"sure": True}) if request.tools else Reply('{"sure": true}')
    model = langchain_model(server.url, api).with_structured_output(Verdict, method=method, include_raw=include_raw)
    for _ in range(2):
        async with ag.resumable("run"):
            with ag.budget(20, tokens=3000) as scope:
                result = await Guard(reserve=60).call_model(model, "Is it?")
        assert (result["parsed"] if include_raw else result) == Verdict(sure=True)
    (request,) = server.requests
    assert request.limit < 3000 and scope.spent.tokens == server.tokens and "Is it?" in str(request.items[0])


async def test_call_model_takes_a_chain_with_bound_tools_and_fallbacks(server):
    server.script = lambda request: Reply(status=400) if request.model == "scripted" else Reply(str(request.tools))
    first, spare = (langchain_model(server.url, name=name).bind_tools([Verdict]) for name in ("scripted", "spare"))
    chain = ChatPromptTemplate([("user", "{word}?")]) | first.with_fallbacks([spare]) | StrOutputParser()
    assert await Guard().call_model(chain, {"word": "Tea"}) == "['Verdict']"
    with ag.budget(20):
        assert await Guard(reserve=60).call_model(chain, {"word": "Tea"}) == "[]"
    with pytest.raises(TypeError, match="chat model"):
        await Guard().call_model(StrOutputParser(), "Go.")


async def test_its_own_fallback_is_tried_before_on_late_and_has_its_own_breaker(server):
    server.script = lambda request: NEVER if request.model == "scripted" else Reply("from the spare")
    guard = Guard(model={"timeout": 0.5, "breaker": ag.Breaker(failures=1)}, on_late=lambda error, messages: "late")
    agent = agent_with(server, guard=guard, others=[ModelFallbackMiddleware(langchain_model(server.url, name="spare"))])
    assert [(await agent.ainvoke(GO))["messages"][-1].text for _ in range(2)] == ["from the spare"] * 2
    assert [request.model for request in server.requests] == ["scripted", "spare", "spare"]


async def test_a_thread_that_a_checkpointer_restores_keeps_its_notes_and_instructions(server):
    @tool(description="Looks.")
    def look() -> str:
        return "seen"

    @tool(description="Pays.")
    def pay() -> str:
        return interrupt("may I?")

    server.script, saver = tools_then_answer(calling("look"), calling("pay")), InMemorySaver()
    for day, given in ((1, GO), (2, Command(resume="paid"))):
        agent = agent_with(server, look, pay, checkpointer=saver, system_prompt=f"It is day {day}.")
        async with ag.resumable("order"):
            with ag.budget(100):
                await agent.ainvoke(given, THREAD)
    assert len(server.requests[-1].notes) == 2 and "It is day 1." in server.requests[-1].text


async def test_a_result_that_ends_the_agent_has_no_note(server):
    @tool(description="Looks.", return_direct=True)
    def look() -> str:
        return "seen"

    server.script = tools_then_answer(calling("look"))
    with ag.budget(100):
        first = await agent_with(server, look).ainvoke(GO)
        await agent_with(server, look).ainvoke({"messages": [*first["messages"], ("user", "Thanks.")]})
    assert first["messages"][-1].content == "seen"


@dataclass
class Table:
    rows: tuple[int, ...]


async def test_artifacts_of_the_users_own_classes_and_odd_file_names_replay():
    name = os.fsdecode(b"caf\xe9.py")

    @tool(description="Lists.", response_format="content_and_artifact")
    def listing():
        return name, Table((1, 2))

    class StandIn(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    model = StandIn(messages=iter([AIMessage("", tool_calls=[{"id": "1", "name": "listing", "args": {}}]), name]))
    for _ in range(2):
        async with ag.resumable("run"):
            *_, result, answer = (await create_agent(model, [listing], middleware=[Guard()]).ainvoke(GO))["messages"]
        assert (result.content, result.artifact, answer.content) == (name, Table((1, 2)), name)
