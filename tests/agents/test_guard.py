"""The framework-neutral guard, under the virtual clock."""

import asyncio
import random
from dataclasses import dataclass
from datetime import timedelta

import anyio
import pytest

import agentguard as ag
from agentguard import sync
from agentguard.agents import AgentGuard, ModelStream, NoResult
from agentguard.sync.agents import AgentGuard as BlockingGuard
from tests.support import on_virtual_backends, run_virtually, virtual


async def hang(**arguments):
    await anyio.sleep_forever()


def model(first, second):
    """Each is (seconds, reply): for a request with tools, and for one without."""
    turns = []

    async def ask(turn):
        turns.append(turn)
        seconds, reply = second if turn.final else first
        await anyio.sleep(seconds)
        if isinstance(reply, Exception):
            raise reply
        return reply

    return ask, turns


@on_virtual_backends
@pytest.mark.parametrize(
    ("first", "second", "reply", "at", "requests"),
    [
        ((10, "tools"), (5, "answer"), "tools", 10, 1),
        ((999, "tools"), (5, "answer"), "answer", 85, 2),
        ((82, "slow answer"), (5, "answer"), "slow answer", 82, 2),
        ((82, "tools"), (5, "answer"), "answer", 85, 2),
        ((82, ValueError()), (5, "answer"), "answer", 85, 2),
        ((95, "slow answer"), (1, ValueError()), "slow answer", 95, 2),
    ],
)
def test_the_first_answer_wins_once_the_reserve_has_begun(backend, first, second, reply, at, requests):
    async def main():
        ask, turns = model(first, second)
        with ag.budget(100) as budget:
            got = await AgentGuard(reserve=20).call_model(ask, [], wants_tools=lambda reply: reply == "tools")
        assert (got, budget.elapsed, len(turns)) == (reply, pytest.approx(at), requests)

    run_virtually(backend, main)


@on_virtual_backends
def test_a_hung_tool_leaves_the_reserve(backend):
    async def main():
        guard = AgentGuard(reserve=timedelta(seconds=20))
        with ag.budget(100):
            assert not guard.turn().final
            result = await guard.call_tool("hang", hang, {})
            assert ag.remaining() == pytest.approx(20, abs=0.02) and guard.turn().final
        assert isinstance(result, NoResult) and result.reason == "timeout"

    run_virtually(backend, main)


@pytest.mark.parametrize(("seconds", "kept"), [(8, 2), (100, 25), (3600, 60)])
@virtual
async def test_the_default_reserve_is_a_quarter_of_the_budget_up_to_a_minute(seconds, kept):
    guard = AgentGuard()
    with ag.budget(seconds):
        await anyio.sleep(1)
        with ag.budget(name="stage"):
            await guard.call_tool("hang", hang, {})
        assert ag.remaining() == pytest.approx(kept, abs=0.02)


@virtual
async def test_a_late_hook_runs_before_the_deadline_and_may_decline():
    ask, _ = model((999, ""), (999, ""))
    with ag.budget(100):
        assert await AgentGuard(on_late=lambda error, messages: messages[-1]).call_model(ask, ["so far"]) == "so far"
        assert ag.remaining() > 1
    with pytest.raises(ag.BudgetExceeded), ag.budget(100):
        await AgentGuard(on_late=lambda error, messages: None).call_model(ask, [])


@virtual
async def test_a_model_call_is_retried_on_request_but_not_once_it_has_shown_something():
    calls = []

    async def ask(turn):
        calls.append(turn)
        if len(calls) == 2:
            turn.progress("half")
        await anyio.sleep_forever()

    with pytest.raises(ag.BudgetExceeded) as caught:
        await AgentGuard(model={"idle": 5, "attempts": 4}).call_model(ask, [])
    assert (len(calls), caught.value.reason, caught.value.partial) == (2, "idle", "half")


@virtual
async def test_a_timeout_names_its_limit_and_keeps_the_end_of_long_output():
    async def chatty():
        ag.heartbeat(partial=b"x" * 1_000_000 + b"the end")
        await anyio.sleep_forever()

    with ag.budget(100):
        text = str(await AgentGuard(tool_defaults={"idle": 3}).call_tool("chatty", chatty, {}))
    assert "timed out" in text and "no heartbeat for 3 s" in text and text.endswith("the end")
    assert len(text) < 5000


@virtual
async def test_options_are_functions_of_the_tools_arguments():
    sizes = []
    options = {
        "timeout": ag.learned(5),
        "size": lambda text: sizes.append(len(text)),
        "idempotent": True,
        "attempts": 2,
    }
    guard = AgentGuard(tools={"hang": options | {"fallback": [lambda error, text: 1 / 0, lambda error, text: text]}})
    assert await guard.call_tool("hang", hang, {"text": "four"}) == "four"
    assert sizes == [4]


@virtual
async def test_arguments_may_have_any_name():
    async def echo(**arguments):
        return arguments

    arguments = {"self": 1, "function": 2, "call": 3, "error": 4, "name": 5}
    guard = AgentGuard()
    assert await guard.call_tool("echo", echo, arguments) == arguments
    assert await guard.call_tool("echo", lambda **arguments: arguments, arguments) == arguments


@virtual
async def test_an_open_breaker_is_told_to_the_model():
    guard = AgentGuard(tool_defaults={"timeout": 1, "breaker": True})
    reasons = [(await guard.call_tool("hang", hang, {})).reason for _ in range(30)]
    assert reasons[0] == "timeout" and reasons[-1] == "unavailable"


def test_too_many_stray_threads_is_told_to_the_model_and_leaves_no_doubt(release):
    async def main():
        guard = AgentGuard(tool_defaults={"timeout": 0.2})
        async with ag.resumable("run"):
            return [(await guard.call_tool("wait", release.wait, {})).reason for _ in range(2)]

    ag.configure(max_stray_threads=1)
    assert asyncio.run(main()) == ["timeout", "unavailable"]
    assert len(ag.runs.inspect_run("run").unsettled) == 1


class Pause(Exception): ...


@virtual
async def test_control_flow_is_no_failure(spans):
    calls = []

    async def pause():
        calls.append(1)
        raise Pause

    guard = AgentGuard(tool_defaults={"idempotent": True, "retry_on": Exception, "fallback": lambda error: "no"})
    with pytest.raises(Pause):
        await guard.call_tool("pause", pause, {}, control_flow=(Pause,))
    async with ag.resumable("run"):
        with pytest.raises(Pause):
            await guard.call_tool("pause", pause, {}, control_flow=(Pause,))
    assert len(calls) == 2 and all(span.status.is_ok for span in spans())


@virtual
async def test_a_tool_that_fails_after_an_effect_does_not_repeat_the_effect():
    payments = []

    @ag.step
    async def pay():
        payments.append(1)

    async def checkout():
        await pay()
        raise ValueError

    with pytest.raises(ValueError):
        async with ag.resumable("run"):
            await AgentGuard().call_tool("checkout", checkout, {}, call_id="1")
    async with ag.resumable("run"):
        assert (await AgentGuard().call_tool("checkout", checkout, {}, call_id="1")).reason == "unknown"
    assert payments == [1]


@virtual
async def test_an_error_that_the_model_was_told_of_replays():
    class NoSuchOrder(KeyError):
        pass

    calls, guard = [], AgentGuard()

    async def refund():
        calls.append("tool")
        raise NoSuchOrder(len(calls))

    async def ask(turn):
        calls.append("model")

    for _ in range(2):
        async with ag.resumable("run"):
            with pytest.raises(KeyError) as caught:
                await guard.call_tool("refund", refund, {}, call_id="1")
            await guard.call_model(ask, [f"{type(caught.value).__name__}: {caught.value} {caught.value!r}"])
    assert calls == ["tool", "model"]


@dataclass
class Hit:
    rank: tuple[int, int]


@virtual
async def test_results_replay_with_their_types_or_fail_clearly():
    calls = []

    async def find() -> list[Hit]:
        calls.append(1)
        return [Hit((1, 2))]

    async def vague():
        return Hit((1, 2))

    for _ in range(2):
        async with ag.resumable("run"):
            assert await AgentGuard().call_tool("find", find, {}) == [Hit((1, 2))]
    assert calls == [1]
    with pytest.raises(ag.CheckpointError, match=r"tool 'vague'.*Hit.*register_type"):
        async with ag.resumable("run"):
            await AgentGuard().call_tool("vague", vague, {})


@virtual
async def test_closing_a_stream_ends_its_call():
    ended = []

    async def produce(send):
        try:
            send("first")
            await anyio.sleep_forever()
        finally:
            ended.append(1)

    async with ModelStream(produce) as stream:
        assert await anext(stream) == "first"
    assert ended


@pytest.mark.parametrize("seed", range(15))
@virtual
async def test_interrupted_at_random_an_agent_repeats_no_effect_and_no_finished_reply(seed):
    chance, effects, replies = random.Random(seed), [], []
    guard = AgentGuard(reserve=1, tool_defaults={"timeout": 4})

    async def act(name):
        effects.append(name)
        await anyio.sleep(chance.uniform(0, 5))
        return name

    async def agent():
        messages = []

        async def ask(turn):
            await anyio.sleep(chance.uniform(0, 2))
            replies.append(len(messages))
            return [f"{len(replies)}.{index}" for index in range(3)]

        for _ in range(5):
            names = await guard.call_model(ask, messages)
            results = await asyncio.gather(*(guard.call_tool("act", act, {"name": name}) for name in names))
            messages.append([names, list(map(str, results))])

    for _ in range(200):
        async with ag.resumable("run", store="memory://", fresh=not _):
            with ag.budget(1000):
                task = asyncio.create_task(agent())
                done, _ = await asyncio.wait([task], timeout=chance.uniform(0, 9))
                task.cancel()
                await asyncio.wait([task])
                await anyio.sleep(1)
        if done:
            break
    task.result()
    assert replies == [0, 1, 2, 3, 4] and len(effects) == len(set(effects)) == 15


@pytest.mark.parametrize(
    ("options", "kind", "named"),
    [
        ({"reserve": -1}, ValueError, "reserve"),
        ({"reserve": float("nan")}, ValueError, "reserve"),
        ({"reserve": float("inf")}, ValueError, "reserve"),
        ({"reserve": "1"}, TypeError, "reserve"),
        ({"reserv": 1}, TypeError, "'reserv'"),
        ({"tools": ["search"]}, TypeError, "tools"),
        ({"tools": {"search": 5}}, TypeError, "search"),
        ({"tools": {"search": {"timeout": -1}}}, ValueError, "search.*timeout"),
        ({"tools": {"search": {"attempts": 3}}}, ValueError, "idempotent"),
        ({"tool_defaults": {"isolate": "process"}}, TypeError, "@step"),
        ({"model": {"hedge": 1}}, TypeError, "hedge"),
        ({"on_late": "sorry"}, TypeError, "on_late"),
        ({"backup": [None]}, TypeError, "backup"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, kind, named):
    with pytest.raises(kind, match=named):
        AgentGuard(**options)


@virtual
async def test_options_for_a_tool_that_is_a_step_are_refused():
    with pytest.raises(ValueError, match="already a step"):
        await AgentGuard(tools={"hang": {"timeout": 1}}).call_tool("hang", ag.step(hang), {})


def test_a_blocking_loop_has_a_plain_backup_and_may_repeat_a_call_that_the_model_can_see():
    def down(turn):
        raise ConnectionError

    def spare(turn):
        return {"role": "assistant", "tool_calls": [{"id": f"call {len(messages)}"}]}

    guard, messages = BlockingGuard(backup=spare), [{"role": "user", "content": "Test it."}]
    for _ in range(2):
        with sync.resumable("chat"):
            reply = guard.call_model(down, messages)
            call_id = reply["tool_calls"][0]["id"]
            result = guard.call_tool("test", lambda: "passed", {}, call_id=call_id)
        messages += [reply, {"role": "tool", "tool_call_id": call_id, "content": result}]
        assert result == "passed"
