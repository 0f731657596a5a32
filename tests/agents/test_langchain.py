import asyncio
import threading
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import BaseTool, InjectedToolCallId, ToolRuntime, tool
from langchain_core.documents import Document
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import agentguard as ag
from agentguard_langchain import Guard
from tests.agents.frameworks import langchain_model, swallow_cancellation
from tests.agents.server import NEVER, Reply, calling, tools_then_answer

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
    async with ag.resumable("order") as run:
        state = await agent.ainvoke(Command(resume="yes"), THREAD)
    assert state["messages"][-1].text == "answer: paid" and paid == ["yes"] and run.finished


async def test_a_prompt_sent_again_to_a_stored_thread_does_not_repeat_an_effect(server):
    paid = []

    @tool(description="Pays.")
    def pay() -> str:
        paid.append(25)
        return "paid"

    server.script = lambda request: Reply("done") if len(server.requests) % 2 == 0 else calling("pay")
    agent = agent_with(server, pay, checkpointer=InMemorySaver())
    for _ in range(2):
        async with ag.resumable("order"):
            state = await agent.ainvoke(GO, THREAD)
    assert paid == [25] and "'pay' was not run" in state["messages"][-2].text


async def test_an_approval_middleware_works_beside_it(server):
    @tool(description="Pays.")
    def pay() -> str:
        return "paid"

    server.script = tools_then_answer(calling("pay"))
    agent = agent_with(server, pay, others=[HumanInTheLoopMiddleware({"pay": True})], checkpointer=InMemorySaver())
    async with ag.resumable("order"):
        assert "__interrupt__" in await agent.ainvoke(GO, THREAD)
        state = await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert state["messages"][-1].text == "answer: paid"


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


async def test_a_model_with_bound_tools_is_refused(server):
    with pytest.raises(TypeError, match="tools="):
        await Guard().call_model(langchain_model(server.url).bind_tools([Verdict]), [])


async def test_anthropics_cache_breakpoint_stays_ahead_of_the_note(server):
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    server.script = lambda request: Reply(status=400)
    model = ChatAnthropic(model="scripted", base_url=server.url, api_key="none")
    agent = create_agent(model, middleware=[AnthropicPromptCachingMiddleware(), Guard()])
    with pytest.raises(Exception, match="400"), ag.budget(100):
        await agent.ainvoke(GO)
    (request,) = server.requests
    question, note = request.items[0]["content"]
    assert "cache_control" in question and "cache_control" not in {*note, *request.body}
    assert "Time left" in note["text"]


@pytest.mark.filterwarnings("ignore:.*(beta|experimental|deprecated)")
async def test_an_answer_streaming_as_events_runs_on_into_the_reserve(server):
    server.script = lambda request: Reply("one two three", pause=0.35)
    agent = agent_with(server, guard=Guard(reserve=29.2))
    with ag.budget(30):
        events = [event async for event in await agent.astream_events(GO, version="v3")]
    assert "one two three" in str(events) and len(server.requests) == 1
