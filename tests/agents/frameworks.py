"""The same guarded agent in each framework, on its real OpenAI client."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import openai

from agentguard.agents import AgentGuard


@dataclass
class Answer:
    text: Any
    history: str
    """The conversation as the framework would store it."""
    streamed: str = ""


async def swallow_cancellation(on_end):
    try:
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(600)
    finally:
        on_end()


def client(url):
    return openai.AsyncOpenAI(base_url=url, api_key="none")


def pydantic_model(url, api="chat"):
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind("scripted", provider=OpenAIProvider(openai_client=client(url)))


def langchain_model(url, api="chat"):
    import httpx2
    from langchain_openai import ChatOpenAI

    # The client that it would share between models cannot outlive one test's event loop.
    own = httpx2.AsyncClient()
    return ChatOpenAI(
        model="scripted", base_url=url, api_key="none", use_responses_api=api != "chat", http_async_client=own
    )


def agents_model(url, api="chat"):
    from agents import OpenAIChatCompletionsModel, OpenAIResponsesModel

    return (OpenAIChatCompletionsModel if api == "chat" else OpenAIResponsesModel)("scripted", client(url))


def pydantic_ai(url, api, stream, functions, instructions, options):
    from pydantic_ai import Agent

    from agentguard_pydantic_ai import Guard

    agent = Agent(pydantic_model(url, api), instructions=instructions, tools=functions, capabilities=[Guard(**options)])

    async def run(prompt):
        if not stream:
            result = await agent.run(prompt)
            return Answer(result.output, result.all_messages_json().decode())
        async with agent.run_stream(prompt) as result:
            pieces = [piece async for piece in result.stream_text(delta=True, debounce_by=None)]
            return Answer(await result.get_output(), result.all_messages_json().decode(), "".join(pieces))

    return run


def _graph_runner(graph, stream):
    async def run(prompt):
        question, pieces = {"messages": [("user", prompt)]}, []
        if stream:
            async for mode, item in graph.astream(question, stream_mode=["messages", "values"]):
                if mode == "values":
                    state = item
                elif item[0].type in ("ai", "AIMessageChunk"):
                    pieces.append(item[0].text)
        else:
            state = await graph.ainvoke(question)
        return Answer(state["messages"][-1].text, repr(state["messages"]), "".join(pieces))

    return run


def _described(functions):
    for function in functions:
        function.__doc__ = function.__doc__ or "A tool."
    return functions


def langchain(url, api, stream, functions, instructions, options):
    from langchain.agents import create_agent

    from agentguard_langchain import Guard

    model = langchain_model(url, api)
    agent = create_agent(model, _described(functions), system_prompt=instructions, middleware=[Guard(**options)])
    return _graph_runner(agent, stream)


def langgraph(url, api, stream, functions, instructions, options):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import tools_condition

    from agentguard_langchain import Guard

    guard, model = Guard(**options), langchain_model(url, api)

    async def think(state):
        messages = [("system", instructions), *state["messages"]]
        return {"messages": [await guard.call_model(model, messages, tools=functions)]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", guard.tool_node(_described(functions)))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return _graph_runner(graph.compile(), stream)


def openai_agents(url, api, stream, functions, instructions, options):
    from agents import Agent, Runner, function_tool

    from agentguard_openai_agents import guard

    tools = list(map(function_tool, functions))
    agent = guard(Agent("helper", instructions=instructions, model=agents_model(url, api), tools=tools), **options)

    async def run(prompt):
        pieces = []
        if stream:
            result = Runner.run_streamed(agent, prompt)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    pieces.append(event.data.delta)
        else:
            result = await Runner.run(agent, prompt)
        return Answer(result.final_output, json.dumps(result.to_input_list()), "".join(pieces))

    return run


def own_loop(url, api, stream, functions, instructions, options):
    guard, llm = AgentGuard(**options), client(url)
    by_name = {function.__name__: function for function in functions}
    offered = [{"type": "function", "function": {"name": name}} for name in by_name]

    async def use(call):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        result = await guard.call_tool(name, by_name[name], arguments, call_id=call["id"])
        return {"role": "tool", "tool_call_id": call["id"], "content": str(result)}

    async def run(prompt):
        messages = [{"role": "user", "content": prompt}]

        async def ask(turn):
            note = [{"role": "user", "content": turn.note}] if turn.note else []
            sent = [{"role": "system", "content": instructions}, *messages, *note]
            reply = await llm.chat.completions.create(
                model="scripted", messages=sent, tools=[] if turn.final else offered
            )
            return reply.choices[0].message.to_dict()

        while True:
            reply = await guard.call_model(
                ask,
                messages,
                setup=lambda: instructions,
                as_reply=lambda text: {"role": "assistant", "content": text},
                wants_tools=lambda reply: "tool_calls" in reply,
            )
            messages.append(reply)
            if "tool_calls" not in reply:
                return Answer(reply["content"], json.dumps(messages))
            messages += await asyncio.gather(*map(use, reply["tool_calls"]))

    return run


PLUGINS = ["pydantic_ai", "langchain", "openai_agents"]
EACH = [*PLUGINS, "langgraph", "own_loop"]
STREAMED = [f"{name}-{api}-streamed" for name in PLUGINS for api in ("chat", "responses")]
EVERY_WAY = [*EACH, *(f"{name}-responses" for name in PLUGINS), *STREAMED]


def build(way, url, functions=(), instructions="Be brief.", **options):
    """Return ``run(prompt)``. ``way`` is such as ``langchain`` or ``langchain-responses-streamed``."""
    api = "responses" if "responses" in way else "chat"
    return globals()[way.split("-")[0]](url, api, "streamed" in way, list(functions), instructions, options)
