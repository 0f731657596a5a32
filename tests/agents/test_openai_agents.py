import asyncio
import json
import sys
from pathlib import Path

import pytest
from agents import (
    Agent,
    ApplyPatchTool,
    Computer,
    ComputerTool,
    CustomTool,
    OpenAIProvider,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunState,
    ShellTool,
    SQLiteSession,
    ToolOutputImage,
    function_tool,
    handoff,
)
from agents.mcp import MCPServerStdio
from pydantic import BaseModel

import agentguard as ag
from agentguard_openai_agents import guard
from tests.agents.frameworks import agents_model, client
from tests.agents.provider import NEVER, Reply, calling, tools_then_answer
from tests.support import eventually

pytestmark = pytest.mark.anyio
WAY = "openai_agents"
BRIEFLY = {"hang": {"timeout": 0.02}}


@function_tool
async def hang() -> str:
    await asyncio.sleep(600)


class Verdict(BaseModel):
    sure: bool


def agent_with(server, *tools, name="helper", api="chat", **options):
    return Agent(name, model=agents_model(server.url, api), tools=list(tools), **options)


def use_the_first_tool(request):
    """Each agent calls its first tool or hand-off once."""
    if request.tools and f'"name": "{request.tools[0]}"' not in json.dumps(request.items):
        name = request.tools[0]
        return calling(**{name: {"input": "Go."} if name == "ask" else {}})
    return Reply("answer: " + " | ".join(request.results))


async def test_the_agent_given_is_left_as_it_was(server):
    agent = agent_with(server, hang)
    model, invoke = agent.model, hang.on_invoke_tool
    assert isinstance(guard(agent), Agent)
    assert agent.model is model and agent.tools == [hang] and hang.on_invoke_tool is invoke
    with ag.budget(100):
        await Runner.run(agent, "Go.")
    assert not server.requests[0].notes


async def test_a_clone_stays_guarded_and_a_second_guard_replaces_the_first(server, spans):
    server.script = use_the_first_tool
    agent = guard(guard(agent_with(server), reserve=500), tools=BRIEFLY).clone(tools=[hang])
    with ag.budget(100):
        assert "timed out" in (await Runner.run(agent, "Go.")).final_output
    assert [len(request.notes) for request in server.requests] == [0, 1]
    assert sum(span.name == "execute_tool hang" for span in spans()) == 1


@pytest.mark.parametrize("how", ["provider", "model", "dict"])
async def test_a_model_from_the_run_config_is_guarded(server, how):
    server.script = use_the_first_tool
    provider = OpenAIProvider(openai_client=client(server.url))
    config = {
        "provider": RunConfig(model_provider=provider),
        "model": RunConfig(model=agents_model(server.url), model_provider=provider),
        "dict": {"model_provider": provider},
    }[how]
    agent = guard(Agent("helper", model="scripted", tools=[hang]), reserve=60)
    with ag.budget(20):
        await Runner.run(agent, "Go.", run_config=config)
    assert [(request.tools, len(request.notes)) for request in server.requests] == [([], 0)]


@pytest.mark.parametrize("link", [lambda agent: agent, handoff])
async def test_hand_offs_are_guarded_even_in_a_circle(server, link):
    server.script = use_the_first_tool
    first, second = agent_with(server, name="first"), agent_with(server, hang, name="second")
    first.handoffs, second.handoffs = [link(second)], [link(first)]
    for _ in range(2):
        async with ag.resumable("run"):
            with ag.budget(100):
                result = await Runner.run(guard(first, tools=BRIEFLY), "Go.")
        assert result.last_agent.name == "second" and "timed out" in result.final_output
    assert [len(request.notes) for request in server.requests] == [0, 1, 2]
    assert server.rewrites == [["tools"]] * 2  # The hand-off's own doing.
    server.rewrites.clear()


@pytest.mark.parametrize("options", [{}, {"on_stream": lambda event: None}])
async def test_an_agent_tool_answers_within_its_part_of_the_time(server, options):
    server.script = use_the_first_tool
    expert = agent_with(server, hang, name="expert").as_tool("ask", "Asks.", **options)
    with ag.budget(20):
        result = await Runner.run(guard(agent_with(server, expert), reserve=9.5), "Go.")
    assert result.final_output.startswith("answer: answer: Tool 'hang' timed out")


async def test_a_resumed_run_goes_back_into_an_agent_tool(server):
    paid = []

    @function_tool
    def pay() -> str:
        paid.append(1)
        return "paid"

    async def session():
        async with ag.resumable("run"):
            return await Runner.run(agent, "Go.")

    agent = guard(agent_with(server, agent_with(server, pay, name="expert").as_tool("ask", "Asks.")))
    server.script = lambda request: NEVER if request.results else use_the_first_tool(request)
    task = asyncio.create_task(session())
    await asyncio.to_thread(eventually, lambda: len(server.requests) == 3)
    task.cancel()
    await asyncio.wait([task])
    server.script = use_the_first_tool
    assert (await session()).final_output == "answer: answer: paid"
    assert paid == [1] and len(server.requests) == 5


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("where", ["here", "agent hand-off", "hand-off", "agent tool"])
async def test_an_approval_pauses_the_run_and_the_guard_holds_afterwards(server, where, stored):
    left = []

    @function_tool(needs_approval=True)
    async def pay() -> str:
        left.append(ag.remaining())
        return "paid"

    server.script = use_the_first_tool
    payer = agent_with(server, pay, name="payer")
    agent = {
        "here": payer,
        "agent hand-off": agent_with(server, handoffs=[payer]),
        "hand-off": agent_with(server, handoffs=[handoff(payer)]),
        "agent tool": agent_with(server, payer.as_tool("ask", "Asks.")),
    }[where]
    agent = guard(agent, reserve=10)
    async with ag.resumable("order"):
        state = (await Runner.run(agent, "Go.")).to_state()
    assert ag.runs.inspect_run("order").state == "waiting"
    if stored:
        state = await RunState.from_string(agent, state.to_string())
    (question,) = state.get_interruptions()
    state.approve(question)
    before = len(server.requests)
    async with ag.resumable("order") as run:
        with ag.budget(100):
            result = await Runner.run(agent, state)
    assert result.final_output.endswith("paid") and run.finished
    assert len(left) == 1 and left[0] < (80 if where == "agent tool" else 90)
    assert all(request.notes for request in server.requests[before:])
    assert all(changed == ["tools"] and "hand-off" in where for changed in server.rewrites)
    server.rewrites.clear()


@pytest.mark.parametrize("amount", [5, "5", 500])
async def test_an_approval_rule_decides_as_it_does_unguarded(server, amount):
    async def is_large(context, arguments, call_id):
        return arguments["amount"] == 500

    @function_tool(needs_approval=is_large)
    def pay(context: RunContextWrapper[str], amount: int) -> str:
        return f"{context.context} paid {amount}"

    server.script = tools_then_answer(calling(pay={"amount": amount}))
    agent = agent_with(server, pay)
    bare, guarded = [await Runner.run(each, "Go.", context="Ada") for each in (agent, guard(agent))]
    assert (guarded.final_output, len(guarded.interruptions)) == (bare.final_output, len(bare.interruptions))
    assert bool(guarded.interruptions) == (amount != 5)


async def test_handled_errors_and_rich_results_replay(server):
    calls = []

    @function_tool(failure_error_function=lambda context, error: f"my handler: {error}")
    def broken() -> str:
        calls.append("broken")
        raise ValueError("a bug")

    @function_tool
    async def picture():
        calls.append("picture")
        return [ToolOutputImage(image_url="data:image/png;base64,AAAA")]

    class Opaque:
        def __call__(self, number: int):
            calls.append("opaque")
            return object()

    server.script = tools_then_answer(calling("broken", "picture", opaque={"number": 1}))
    agent = guard(agent_with(server, broken, picture, function_tool(Opaque(), name_override="opaque"), api="responses"))
    for _ in range(2):
        async with ag.resumable("run") as run:
            assert "my handler: a bug" in (await Runner.run(agent, "Go.")).final_output
    assert len(calls) == 3 and len(server.requests) == 2 and run.finished


async def test_a_tool_result_that_is_the_final_output_replays_with_its_type(server):
    @function_tool
    def judge() -> Verdict:
        return Verdict(sure=True)

    server.script = use_the_first_tool
    agent = agent_with(server, judge, tool_use_behavior="stop_on_first_tool", output_type=Verdict)
    for _ in range(2):
        async with ag.resumable("run"):
            assert (await Runner.run(guard(agent), "Go.")).final_output == Verdict(sure=True)


async def test_a_tool_with_an_output_schema_may_time_out(server):
    @function_tool(output_type=Verdict)
    async def hang():
        await asyncio.sleep(600)

    server.script = use_the_first_tool
    result = await Runner.run(guard(agent_with(server, hang, api="responses"), tools=BRIEFLY), "Go.")
    assert "timed out" in result.final_output


@pytest.mark.parametrize(("kind", "answer"), [(Verdict, Verdict(sure=False)), (list[int], [1, 2])])
async def test_a_late_answer_may_be_structured(server, kind, answer):
    server.script = lambda request: NEVER
    agent = guard(agent_with(server, output_type=kind), model={"timeout": 0.05}, on_late=lambda error, messages: answer)
    assert (await Runner.run(agent, "Go.")).final_output == answer


async def test_shell_tools_and_custom_tools_are_guarded_and_replay(server, release):
    calls = []

    def shell(request):
        calls.append(request.data.action.commands)
        release.wait()

    async def custom(context, text):
        calls.append(text)
        raise ValueError("a bug")

    items = [
        {"type": "shell_call", "id": "1", "call_id": "1", "status": "completed", "action": {"commands": ["make"]}},
        {"type": "custom_tool_call", "id": "2", "call_id": "2", "name": "custom", "input": "text"},
    ]
    server.script = lambda request: Reply("done") if "call_output" in request.text else Reply(items=items)
    agent = agent_with(server, ShellTool(shell), CustomTool("custom", "Fails.", custom), api="responses")
    for _ in range(2):
        async with ag.resumable("run"):
            assert (await Runner.run(guard(agent, tools={"shell": {"timeout": 0.2}}), "Go.")).final_output == "done"
    assert len(calls) == len(server.requests) == 2 and ag.stray_threads() == 1
    assert "'shell' timed out" in server.requests[1].text and "a bug" in server.requests[1].text


MCP_SERVER = """
import anyio
from mcp.server import MCPServer

server = MCPServer("slow")

@server.tool()
async def hang() -> str:
    await anyio.sleep(600)

server.run()
"""


async def test_the_tools_of_an_mcp_server_are_guarded(server):
    Path("slow.py").write_text(MCP_SERVER)
    server.script = use_the_first_tool
    async with MCPServerStdio(
        {"command": sys.executable, "args": ["slow.py"]}, client_session_timeout_seconds=100
    ) as mcp:
        result = await Runner.run(guard(agent_with(server, mcp_servers=[mcp]), tools=BRIEFLY), "Go.")
    assert "its limit of 0.02 s ran out" in result.final_output


def test_run_sync_keeps_to_the_budget(server):
    server.script = use_the_first_tool
    config = RunConfig(model_provider=OpenAIProvider(openai_client=client(server.url)))
    agent = guard(Agent("helper", model="scripted", tools=[hang]), reserve=29)
    with ag.budget(30):
        assert "timed out" in Runner.run_sync(agent, "Go.", run_config=config).final_output
    assert server.requests[1].notes


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_default_provider_and_model_are_guarded(server, monkeypatch, streamed):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setattr("agents.models.openai_provider._http_client", None)  # It would outlive its event loop.
    server.script = use_the_first_tool
    bare = Agent("helper", tools=[hang])
    with ag.budget(100):
        if streamed:
            result = Runner.run_streamed(guard(bare, tools=BRIEFLY), "Go.")
            assert [event async for event in result.stream_events()]
        else:
            result = await Runner.run(guard(bare, tools=BRIEFLY), "Go.")
    await Runner.run(bare.clone(tools=[]), "Go.")
    assert "timed out" in result.final_output and server.requests[1].notes
    for setting in ("model", "reasoning", "text"):
        assert server.requests[0].body.get(setting) == server.requests[-1].body.get(setting)


@function_tool
async def look() -> str:
    return "seen"


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_session_holds_the_notes_that_were_sent(server, streamed):
    server.script = tools_then_answer(calling("look"), calling("look"))
    agent, session = guard(agent_with(server, look, api="responses")), SQLiteSession("chat")
    for prompt in ("Go.", "And now?"):
        with ag.budget(100):
            if streamed:
                result = Runner.run_streamed(agent, prompt, session=session)
                assert [event async for event in result.stream_events()]
            else:
                await Runner.run(agent, prompt, session=session)
    stored = await session.get_items()
    session.close()
    assert len(stored) == 8 and [len(request.notes) for request in server.requests] == [0, 1, 2, 2]


async def test_a_session_that_was_cut_off_in_a_tool_replays_the_reply_that_called_it(server):
    started = asyncio.Event()

    @function_tool
    async def pay() -> str:
        started.set()
        await asyncio.sleep(600)

    async def enter(prompt):
        async with ag.resumable("order"):
            with ag.budget(100):
                return await Runner.run(guard(agent_with(server, look, pay)), prompt, session=session)

    server.script, session = tools_then_answer(calling("look"), calling("pay")), SQLiteSession("chat")
    task = asyncio.create_task(enter("Go."))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert "unknown outcome" in (await enter([])).final_output and len(server.requests) == 3
    session.close()


async def test_a_conversation_on_the_server_is_told_in_its_results_and_has_no_backup(server):
    server.script = lambda request: Reply("done") if request.results else calling("look")
    agent = guard(agent_with(server, look, api="responses"), backup=agents_model(server.url, "responses", "spare"))
    with ag.budget(100):
        await Runner.run(agent, "Go.", previous_response_id="resp_1")
    assert len(server.requests[1].items) == len(server.requests[1].notes) == 1
    server.script = lambda request: Reply(status=529)
    with pytest.raises(Exception, match="529"):
        await Runner.run(agent, "Go.", previous_response_id="resp_1")
    assert {request.model for request in server.requests} == {"scripted"}


async def test_a_result_that_is_the_final_output_has_no_note(server):
    server.script = use_the_first_tool
    with ag.budget(100):
        result = await Runner.run(guard(agent_with(server, look, tool_use_behavior="stop_on_first_tool")), "Go.")
    assert result.final_output == "seen"


async def test_an_agent_tools_tokens_are_in_the_total_after_a_resume(server):
    server.script = use_the_first_tool
    agent = guard(agent_with(server, agent_with(server, look, name="expert").as_tool("ask", "Asks.")))
    for _ in range(2):
        async with ag.resumable("run"):
            usage = (await Runner.run(agent, "Go.")).context_wrapper.usage
        assert (usage.total_tokens, usage.requests, len(server.bill)) == (server.tokens, 4, 4)


@pytest.mark.parametrize("provided", [False, True])
async def test_computer_and_patch_tools_do_not_run_again(server, provided):
    done = []

    @Computer.register
    class Screen:
        environment, dimensions = "browser", (8, 6)

        def click(self, x, y, button):
            done.append("click")

        def screenshot(self):
            done.append("screenshot")
            return f"AAA{len(done)}"

    class Editor:
        def create_file(self, operation):
            done.append(operation.path)
            return "created"

    click = {"type": "computer_call", "action": {"type": "click", "x": 1, "y": 2, "button": "left"}}
    patch = {"type": "apply_patch_call", "operation": {"type": "create_file", "path": "a.py", "diff": "+1"}}
    items = [
        item | {"id": f"item_{n}", "call_id": f"call_{n}", "status": "completed", "pending_safety_checks": []}
        for n, item in enumerate([click, patch, click])
    ]
    server.script = lambda request: Reply(
        items=items[len(request.results) :][:1], text="done" * (len(request.results) == 3)
    )
    computer = ComputerTool((lambda run_context: Screen()) if provided else Screen())
    agent = guard(agent_with(server, computer, ApplyPatchTool(Editor()), api="responses"))
    for _ in range(2):
        async with ag.resumable("run"):
            assert (await Runner.run(agent, "Go.")).final_output == "done"
    assert done == ["click", "screenshot", "a.py", "click", "screenshot"] and len(server.requests) == 4


async def test_one_of_our_errors_that_says_the_tool_failed_goes_to_the_sdks_handler(server):
    @function_tool(failure_error_function=lambda context, error: f"my handler: {type(error).__name__}")
    async def convert() -> str:
        raise ag.WorkerDied("it crashed")

    server.script = use_the_first_tool
    assert "my handler: WorkerDied" in (await Runner.run(guard(agent_with(server, convert)), "Go.")).final_output


async def test_a_shells_long_output_is_shortened_and_holds_the_note(server):
    action = {"commands": ["make"]}
    call = {"type": "shell_call", "id": "1", "call_id": "1", "status": "completed", "action": action}
    server.script = lambda request: Reply("done") if request.results else Reply(items=[call])
    agent = guard(agent_with(server, ShellTool(lambda request: "line\n" * 100_000), api="responses"))
    for _ in range(2):
        async with ag.resumable("run"):
            with ag.budget(100, tokens=20_000):
                result = await Runner.run(agent, "Go.")
    (command,) = server.requests[1].items[-1]["output"]
    assert "Shortened" in command["stdout"] and "Left to spend" in command["stdout"] and command["outcome"]
    assert result.to_input_list()[2]["output"] == [command] and len(server.requests) == 2
