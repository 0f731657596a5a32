"""Each plugin beside its bare framework, on the real OpenAI client with a model that answers at once."""

import argparse
import itertools
import json
import os

import agentguard as ag
from benchmarks.timing import alone, interleave, micros

RESULT = "x" * 1000


async def look(number: int) -> str:
    """Looks something up."""
    return RESULT


def look_in_a_thread(number: int) -> str:
    """Looks something up."""
    return RESULT


def http_client(turns):
    """Calls the first tool ``turns`` times, one call a turn, and then answers."""
    import httpx2

    def reply(request):
        body = json.loads(request.content)
        done = sum(message["role"] == "tool" for message in body["messages"])
        message = {"role": "assistant", "content": "Done."}
        if done < turns:
            function = {"name": body["tools"][0]["function"]["name"], "arguments": json.dumps({"number": done})}
            calls = [{"id": f"c{done}", "type": "function", "function": function}]
            message = {"role": "assistant", "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if done < turns else "stop"}
        head = {"id": f"r{done}", "object": "chat.completion", "created": 1, "model": "scripted"}
        return httpx2.Response(200, json=head | {"choices": [choice]})

    return httpx2.AsyncClient(transport=httpx2.MockTransport(reply))


CONNECTION = {"base_url": "http://127.0.0.1", "api_key": "none"}


def pydantic_ai(turns, tool, guarded):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from agentguard_pydantic_ai import Guard

    model = OpenAIChatModel("scripted", provider=OpenAIProvider(**CONNECTION, http_client=http_client(turns)))
    agent = Agent(model, tools=[tool], capabilities=[Guard(reserve=10)] if guarded else [])

    async def run():
        return (await agent.run("Go.", usage_limits=UsageLimits(request_limit=None))).output

    return run


def langchain(turns, tool, guarded):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from agentguard_langchain import Guard

    model = ChatOpenAI(model="scripted", **CONNECTION, http_async_client=http_client(turns))
    agent = create_agent(model, [tool], middleware=[Guard(reserve=10)] if guarded else [])

    async def run():
        return (await agent.ainvoke({"messages": [("user", "Go.")]}))["messages"][-1].text

    return run


def openai_agents(turns, tool, guarded):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    from agentguard_openai_agents import guard

    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(**CONNECTION, http_client=http_client(turns)))
    agent = Agent("helper", model=model, tools=[function_tool(tool)])
    agent = guard(agent, reserve=10) if guarded else agent

    async def run():
        return (await Runner.run(agent, "Go.", max_turns=None)).final_output

    return run


async def measure(framework, turns, tool, rounds):
    """Median µs for one turn: a model call and a tool call."""
    bare, guarded = framework(turns, tool, False), framework(turns, tool, True)
    ids = map(str, itertools.count())

    async def unguarded():
        assert await bare() == "Done."
        return turns

    async def in_budget():
        with ag.budget(600):
            assert await guarded() == "Done."
        return turns

    async def in_run(run_id):
        async with ag.resumable(run_id):
            return await in_budget()

    contenders = {
        "bare": unguarded,
        "in a budget": in_budget,
        "in a run": lambda: in_run(next(ids)),
        "replayed": lambda: in_run("0"),
    }
    return await interleave(contenders, rounds)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--shared", help="not used")
    rounds = parser.parse_args(argv).rounds
    os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", OPENAI_AGENTS_DISABLE_TRACING="true")
    print("One turn (a model call and a 1 KB tool result), and its ratio to the bare framework")
    for framework in (pydantic_ai, langchain, openai_agents):
        for turns, tool in ((8, look), (8, look_in_a_thread), (80, look)):
            times = alone(measure, framework, turns, tool, rounds if turns == 8 else max(1, rounds // 3))
            cells = (f"{name} {micros(value):>10} ({value / times['bare']:.2f})" for name, value in times.items())
            kind = "async" if tool is look else "plain"
            print(f"{framework.__name__:14} {turns:2} turns, {kind} tool: " + "  ".join(cells), flush=True)


if __name__ == "__main__":
    main()
