import asyncio
import os
import threading
import uuid
from dataclasses import dataclass, replace

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRetry,
    RunContext,
    ToolFailed,
    ToolOutput,
    ToolReturn,
    WebSearchTool,
)
from pydantic_ai.capabilities import Instrumentation, ModelFallback, NativeTool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

import agentguard as ag
from agentguard.agents import NotSaved
from agentguard_pydantic_ai import Guard
from tests.agents.frameworks import pydantic_model
from tests.agents.provider import NEVER, Reply, calling, tools_then_answer
from tests.support import eventually

pytestmark = pytest.mark.anyio
WAY = "pydantic_ai"


def agent_with(server, *tools, guard=None, **options):
    return Agent(pydantic_model(server.url), tools=tools, capabilities=[guard or Guard(reserve=1)], **options)


class Verdict(BaseModel):
    sure: bool


async def hang() -> str:
    await asyncio.sleep(600)


async def test_approvals_and_deferred_calls_pass_through_in_each_session(server):
    paid = []

    def pay(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired(metadata={"sum": 5})
        paid.append(1)
        return "paid"

    async def outside() -> str:
        raise CallDeferred

    server.script = tools_then_answer(calling("pay", "outside"))
    agent = agent_with(server, pay, outside, output_type=[str, DeferredToolRequests])
    for _ in range(2):
        async with ag.resumable("order"):
            paused = await agent.run("Go.")
        assert ag.runs.inspect_run("order").state == "waiting"
        (approval,), (call,) = paused.output.approvals, paused.output.calls
        assert paused.output.metadata[approval.tool_call_id] == {"sum": 5}
        results = DeferredToolResults(approvals={approval.tool_call_id: True}, calls={call.tool_call_id: "done"})
        async with ag.resumable("order") as run:
            result = await agent.run(message_history=paused.all_messages(), deferred_tool_results=results)
        assert result.output == "answer: paid | done" and run.finished
    assert paid == [1] and len(server.requests) == 2 and not ag.runs.inspect_run("order").unsettled


async def test_what_a_tool_tells_the_model_replays(server):
    calls = []

    class Order(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    async def picky(order: Order) -> str:
        calls.append("picky")
        raise ModelRetry(f"try again, {order.id}")

    def broken() -> str:
        calls.append("broken")
        raise ToolFailed("it is broken")

    async def picture() -> ToolReturn:
        calls.append("picture")
        return ToolReturn({"size": (1, 2)}, content=[BinaryContent(b"\x89\xff", media_type="image/png")], metadata=[1])

    async def raw() -> dict:
        calls.append("raw")
        return {"image": BinaryContent(b"\x89\xfe", media_type="image/png"), "verdict": Verdict(sure=True)}

    server.script = tools_then_answer(calling("picky", "broken", "picture", "raw"))
    outputs = []
    for _ in range(2):
        async with ag.resumable("order") as run:
            outputs.append((await agent_with(server, picky, broken, picture, raw).run("Go.")).output)
    assert outputs[0] == outputs[1] and "try again" in outputs[0] and "it is broken" in outputs[0]
    assert len(calls) == 4 and len(server.requests) == 2 and run.finished


async def test_its_own_spans_are_not_repeated(server, spans):
    @ag.step
    async def inner(): ...

    async def look() -> str:
        await inner()
        return "seen"

    @ag.step
    async def stepped() -> str:
        return "seen"

    server.script = tools_then_answer(calling("look"), calling("stepped"))
    agent = Agent(pydantic_model(server.url), tools=[look, stepped], capabilities=[Guard(), Instrumentation()])
    with ag.budget(100, name="task"):
        await agent.run("Go.")
    names = {span.context.span_id: span.name for span in spans()}
    tools = [(span.name, names[span.parent.span_id]) for span in spans() if span.name.startswith("execute_tool")]
    assert tools == [
        ("execute_tool inner", "execute_tool look"),
        ("execute_tool look", "invoke_agent agent"),
        ("execute_tool stepped", "invoke_agent agent"),
    ]
    assert len({span.context.trace_id for span in spans()}) == 1


async def test_a_step_is_recognised_in_a_prefixed_toolset(server, spans):
    @ag.step
    async def look() -> str:
        return "seen"

    server.script = tools_then_answer(calling("web_look"))
    await agent_with(server, toolsets=[FunctionToolset([look]).prefixed("web")]).run("Go.")
    assert [span.name for span in spans()] == ["execute_tool look"]


async def test_the_output_tool_is_not_withdrawn(server):
    server.script = lambda request: calling(final_result={"sure": False})
    with ag.budget(20):
        result = await agent_with(server, hang, guard=Guard(reserve=30), output_type=Verdict).run("Go.")
    assert result.output == Verdict(sure=False) and server.requests[0].tools == ["final_result"]


@pytest.mark.parametrize(("kind", "answer"), [(Verdict, Verdict(sure=False)), (list[int], [1, 2])])
async def test_a_late_answer_may_be_structured(server, kind, answer):
    server.script = lambda request: NEVER
    guard = Guard(model={"timeout": 0.05}, on_late=lambda error, messages: answer)
    assert (await agent_with(server, guard=guard, output_type=kind).run("Go.")).output == answer


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_fallback_model_and_usage_work_as_before(server, streamed):
    server.script = lambda request: Reply(status=400) if len(server.requests) == 1 else Reply("from the second")
    agent = Agent(FallbackModel(pydantic_model(server.url), pydantic_model(server.url)), capabilities=[Guard()])
    with ag.budget(100):
        if streamed:
            async with agent.run_stream("Go.") as result:
                output = await result.get_output()
        else:
            output = (result := await agent.run("Go.")).output
    assert output == "from the second" and result.usage.total_tokens == server.tokens


@pytest.mark.parametrize("cancel", [False, True])
async def test_leaving_a_stream_closes_its_connection(server, cancel):
    server.script = lambda request: Reply("one two", pause=600)
    async with agent_with(server).run_stream("Go.") as result:
        async for text in result.stream_text(debounce_by=None):
            assert text == "one"
            if not cancel:
                break
            await result.cancel()
    await asyncio.to_thread(eventually, lambda: not server.waiting)


def test_run_sync_keeps_to_the_budget(server):
    server.script = tools_then_answer(calling("hang"))
    with ag.budget(30):
        assert "timed out" in agent_with(server, hang, guard=Guard(reserve=29.5)).run_sync("Go.").output


async def test_a_guard_given_to_one_run_works_with_its_events(server):
    script = tools_then_answer(calling("hang"))
    server.script = lambda request: replace(script(request), text="Let me see.") if request.tools else script(request)
    agent = Agent(pydantic_model(server.url), tools=[hang])
    kinds = []
    for _ in range(2):
        async with ag.resumable("run"):
            with ag.budget(30):
                async with agent.run_stream_events("Go.", capabilities=[Guard(reserve=29.5)]) as stream:
                    events = [event async for event in stream]
        assert "timed out" in events[-1].result.output
        kinds.append([event.event_kind for event in events if event.event_kind != "part_delta"])
    assert kinds[0] == kinds[1] and kinds[0].count("part_start") == kinds[0].count("part_end") == 3
    assert len(server.requests) == 2


@pytest.mark.parametrize("name", ["claude-haiku-4-5", "claude-opus-5-6", "gpt-4o"])
@pytest.mark.parametrize("output_type", [Verdict, [Verdict, str], [Verdict, int]])
async def test_the_last_turn_keeps_every_tool_beside_the_output_tools(server, name, output_type):
    def script(request):
        outputs = [tool for tool in request.tools if "final_result" in tool]
        if not request.results:
            return calling("hang")
        return calling(**{outputs[0]: {"sure": True}}) if outputs else Reply('{"sure": true}')

    server.script = script
    model = pydantic_model(server.url, "messages" if "claude" in name else "chat", name)
    outputs = (
        [ToolOutput(kind, name=f"final_result_{n}") if kind is not str else str for n, kind in enumerate(output_type)]
        if isinstance(output_type, list)
        else ToolOutput(output_type)
    )
    agent = Agent(
        model, tools=[hang], output_type=outputs, capabilities=[Guard(reserve=29.7)], model_settings={"max_tokens": 99}
    )
    with ag.budget(30):
        assert (await agent.run("Go.")).output == Verdict(sure=True)
    assert server.requests[-1].declared == server.requests[0].declared


@dataclass
class Table:
    rows: tuple[int, ...]


async def test_metadata_of_the_users_own_classes_replays_and_never_ends_the_agent(server):
    def query() -> ToolReturn:
        return ToolReturn({"rows": 2}, metadata={"table": Table((1, 2))})

    def connect() -> ToolReturn:
        return ToolReturn({"open": True}, metadata=threading.Lock())

    server.script = tools_then_answer(calling("query", "connect"))
    for _ in range(2):
        async with ag.resumable("run"):
            table, lock = (await agent_with(server, query, connect).run("Go.")).all_messages()[2].parts
        assert table.metadata == {"table": Table((1, 2))}
    assert isinstance(lock.metadata, NotSaved) and len(server.requests) == 2


async def test_a_file_name_that_is_not_utf8_replays():
    name, asked = os.fsdecode(b"caf\xe9.py"), []

    def model(messages, info):
        asked.append(1)
        part = TextPart(f"found {name}") if len(messages) > 1 else ToolCallPart("listing", {"after": name})
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))

    def listing(after) -> str:
        return name

    for _ in range(2):
        async with ag.resumable("run"):
            with ag.budget(100):
                result = await Agent(FunctionModel(model), tools=[listing], capabilities=[Guard()]).run(name)
        assert result.output == f"found {name}" and result.all_messages()[2].parts[0].content.startswith(name)
    assert len(asked) == 2


async def test_a_step_that_takes_the_context_replays(server):
    @ag.step(idempotent=True)
    async def price(ctx: RunContext[int], item: str) -> int:
        return ctx.deps

    server.script = tools_then_answer(calling(price={"item": "tea"}))
    for deps in (3, 4):
        async with ag.resumable("run"):
            assert (await agent_with(server, price, deps_type=int).run("Go.", deps=deps)).output == "answer: 3"


async def test_sub_agents_tokens_are_in_the_total_after_a_resume(server):
    expert = Agent(pydantic_model(server.url))

    async def ask(ctx: RunContext, about: str) -> str:
        return (await expert.run(about, usage=ctx.usage)).output

    server.script = tools_then_answer(Reply(calls=[("ask", {"about": "tea"}), ("ask", {"about": "strong coffee"})]))
    for _ in range(2):
        async with ag.resumable("run"):
            usage = (await agent_with(server, ask).run("Go.")).usage
        assert (usage.total_tokens, usage.requests, len(server.bill)) == (server.tokens, 4, 4)


@pytest.mark.parametrize("kind", ["model", "capability"])
@pytest.mark.parametrize("trouble", [NEVER, Reply(status=400)])
async def test_its_own_fallback_is_tried_before_on_late_and_replays(server, kind, trouble):
    server.script = lambda request: trouble if request.model == "scripted" else Reply("from the spare")
    first, spare = pydantic_model(server.url), pydantic_model(server.url, name="spare")
    guard = Guard(model={"timeout": 0.5}, on_late=lambda error, messages: "late")
    if kind == "model":
        agent = Agent(FallbackModel(first, spare), capabilities=[guard])
    else:
        agent = Agent(first, capabilities=[ModelFallback(spare), guard])
    for _ in range(2):
        async with ag.resumable("run"):
            with ag.budget(100, tokens=50_000):
                assert (await agent.run("Go.")).output == "from the spare"
    assert [request.model for request in server.requests] == ["scripted", "spare"]


async def test_a_thinking_budget_stays_below_the_output_limit(server):
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 3000}}
    model = pydantic_model(server.url, "messages", "claude-haiku-4-5")
    with ag.budget(tokens=6000):
        await Agent(model, capabilities=[Guard()], model_settings=settings).run("Go.")
    assert 3000 < server.requests[0].limit < 6000


@pytest.mark.parametrize("why", ["server", "hosted"])
async def test_no_backup_races_hosted_tools_or_takes_over_a_history_on_the_server(server, why):
    server.script = lambda request: NEVER
    guard = Guard(backup=pydantic_model(server.url, "responses", "spare"))
    others = [NativeTool(WebSearchTool())] * (why == "hosted")
    settings = {"openai_previous_response_id": "resp_1"} if why == "server" else {}
    agent = Agent(pydantic_model(server.url, "responses"), capabilities=[*others, guard], model_settings=settings)
    with pytest.raises(ag.BudgetExceeded), ag.budget(0.6):
        await agent.run("Go.")
    assert {request.model for request in server.requests} == {"scripted"}
