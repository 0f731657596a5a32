"""The same guarded agent in each framework, on the providers' real clients."""

import asyncio
import functools
import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anthropic
import httpx2
import openai

from agentguard.agents import AgentGuard


@dataclass
class Answer:
    text: Any
    history: Any
    """The conversation as an application would store it. Give it to ``run`` for the next turn of the chat."""
    streamed: str = ""
    tokens: int | None = None
    """By the framework's own count."""


@dataclass
class Setup:
    url: Any
    api: str
    stream: bool
    functions: list
    instructions: str
    model: str = "scripted"
    max_tokens: int | None = None
    guarded: bool = True
    options: dict = field(default_factory=dict)

    def guard_options(self, make_model):
        names = self.options.get("backup")
        if names is None:
            return self.options
        return self.options | {"backup": [make_model(self.url, self.api, name) for name in names]}


async def swallow_cancellation(on_end):
    try:
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(600)
    finally:
        on_end()


@functools.cache
def _tls():
    return httpx2.create_ssl_context()  # Slow to make.


def connection(url):
    """``url`` is a server's, or a ``Provider`` to call with no socket."""
    if isinstance(url, str):
        return url, httpx2.AsyncClient(verify=_tls(), timeout=600)
    return "http://127.0.0.1", httpx2.AsyncClient(transport=url.transport(httpx2))


def client(url, api="chat"):
    url, http = connection(url)
    kind = anthropic.AsyncAnthropic if api == "messages" else openai.AsyncOpenAI
    return kind(base_url=url, api_key="none", http_client=http)


def pydantic_model(url, api="chat", name="scripted"):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        provider = AnthropicProvider(anthropic_client=client(url, api))
        return AnthropicModel(name, provider=provider, settings={"anthropic_cache": True})
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind(name, provider=OpenAIProvider(openai_client=client(url)))


def langchain_model(url, api="chat", name="scripted", **options):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    # The client that either would share between models cannot outlive one test's event loop.
    base, http = connection(url)
    if api == "messages":
        model = ChatAnthropic(model=name, base_url=base, api_key="none", **options)
        vars(model)["_async_client"] = client(url, api)
        return model
    options |= {"use_responses_api": api != "chat", "http_async_client": http}
    return ChatOpenAI(model=name, base_url=base, api_key="none", **options)


def agents_model(url, api="chat", name="scripted"):
    from agents import OpenAIChatCompletionsModel, OpenAIResponsesModel

    return (OpenAIChatCompletionsModel if api == "chat" else OpenAIResponsesModel)(name, client(url))


def pydantic_ai(setup):
    from pydantic_ai import Agent, ModelMessagesTypeAdapter, UsageLimits

    from agentguard_pydantic_ai import Guard

    agent = Agent(
        pydantic_model(setup.url, setup.api, setup.model),
        instructions=setup.instructions,
        tools=setup.functions,
        model_settings=setup.max_tokens and {"max_tokens": setup.max_tokens},
        capabilities=[Guard(**setup.guard_options(pydantic_model))] * setup.guarded,
    )

    async def run(prompt, history="[]"):
        options = {"message_history": ModelMessagesTypeAdapter.validate_json(history)}
        options["usage_limits"] = UsageLimits(request_limit=None)
        pieces = []
        if setup.stream:
            async with agent.run_stream(prompt, **options) as result:
                pieces = [piece async for piece in result.stream_text(delta=True, debounce_by=None)]
                output = await result.get_output()
        else:
            output = (result := await agent.run(prompt, **options)).output
        return Answer(output, result.all_messages_json().decode(), "".join(pieces), result.usage.total_tokens)

    return run


def _graph_runner(graph, stream):
    from langchain_core.messages import messages_from_dict, messages_to_dict

    async def run(prompt, history="[]"):
        question, pieces = {"messages": [*messages_from_dict(json.loads(history)), ("user", prompt)]}, []
        if stream:
            async for mode, item in graph.astream(question, stream_mode=["messages", "values"]):
                if mode == "values":
                    state = item
                elif item[0].type in ("ai", "AIMessageChunk"):
                    pieces.append(item[0].text)
        else:
            state = await graph.ainvoke(question)
        messages = state["messages"]
        tokens = sum((getattr(each, "usage_metadata", None) or {}).get("total_tokens", 0) for each in messages)
        return Answer(messages[-1].text, json.dumps(messages_to_dict(messages)), "".join(pieces), tokens)

    return run


def _described(functions):
    for function in functions:
        function.__doc__ = function.__doc__ or "A tool."
    return functions


def _chat_model(setup):
    return langchain_model(setup.url, setup.api, setup.model, max_tokens=setup.max_tokens)


def langchain(setup):
    from langchain.agents import create_agent
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    from agentguard_langchain import Guard

    middleware = [AnthropicPromptCachingMiddleware()] * (setup.api == "messages")
    middleware += [Guard(**setup.guard_options(langchain_model))] * setup.guarded
    tools = _described(setup.functions)
    agent = create_agent(_chat_model(setup), tools, system_prompt=setup.instructions, middleware=middleware)
    return _graph_runner(agent, setup.stream)


def langgraph(setup):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import tools_condition

    from agentguard_langchain import Guard

    guard, model = Guard(**setup.guard_options(langchain_model)), _chat_model(setup)

    async def think(state):
        messages = [("system", setup.instructions), *state["messages"]]
        return {"messages": [await guard.call_model(model, messages, tools=setup.functions)]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", guard.tool_node(_described(setup.functions)))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return _graph_runner(graph.compile(), setup.stream)


def openai_agents(setup):
    from agents import Agent, ModelSettings, Runner, function_tool

    from agentguard_openai_agents import guard

    agent = Agent(
        "helper",
        instructions=setup.instructions,
        model=agents_model(setup.url, setup.api, setup.model),
        model_settings=ModelSettings(max_tokens=setup.max_tokens),
        tools=list(map(function_tool, setup.functions)),
    )
    if setup.guarded:
        agent = guard(agent, **setup.guard_options(agents_model))

    async def run(prompt, history="[]"):
        items, pieces = [*json.loads(history), {"role": "user", "content": prompt}], []
        if setup.stream:
            result = Runner.run_streamed(agent, items, max_turns=1000)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    pieces.append(event.data.delta)
        else:
            result = await Runner.run(agent, items, max_turns=1000)
        tokens = result.context_wrapper.usage.total_tokens
        return Answer(result.final_output, json.dumps(result.to_input_list()), "".join(pieces), tokens)

    return run


def own_loop(setup):
    guard, llm = AgentGuard(**setup.options), client(setup.url, setup.api)
    by_name = {function.__name__: function for function in setup.functions}
    dialect = (_Messages if setup.api == "messages" else _Chat)(llm, list(by_name))

    async def use(call_id, name, arguments):
        return call_id, str(await guard.call_tool(name, by_name[name], arguments, call_id=call_id))

    async def run(prompt, history="[]"):
        messages = [*json.loads(history), {"role": "user", "content": prompt}]
        while True:
            reply = await guard.call_model(
                dialect.ask,
                messages,
                model=setup.model,
                instructions=setup.instructions,
                tools=dialect.tools,
                max_output=setup.max_tokens,
                as_reply=lambda text: {"role": "assistant", "content": text},
            )
            messages.append(reply)
            if not (calls := dialect.calls(reply)):
                return Answer(dialect.text(reply), json.dumps(messages))
            messages += dialect.results(await asyncio.gather(*(use(*call) for call in calls)))

    return run


class _Chat:
    def __init__(self, llm, names):
        self.llm = llm
        self.tools = [{"type": "function", "function": {"name": name}} for name in names]

    async def ask(self, turn) -> dict:
        offered = {"tools": self.tools, "tool_choice": "none" if turn.final else "auto"} if self.tools else {}
        messages = [{"role": "system", "content": turn.instructions}, *turn.messages]
        response = await self.llm.chat.completions.create(
            model=turn.model, messages=messages, max_completion_tokens=turn.max_output, **offered
        )
        turn.report(response)
        return response.choices[0].message.to_dict()

    def calls(self, reply):
        calls = reply.get("tool_calls", ())
        return [(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]

    def text(self, reply):
        return reply["content"]

    def results(self, results):
        return [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in results]


class _Messages:
    def __init__(self, llm, names):
        self.llm = llm
        self.tools = [{"name": name, "input_schema": {"type": "object"}} for name in names]

    async def ask(self, turn) -> dict:
        response = await self.llm.messages.create(
            model=turn.model,
            system=turn.instructions,
            messages=turn.messages,
            tools=self.tools,
            tool_choice={"type": "none" if turn.final else "auto"},
            max_tokens=turn.max_output or 4096,
        )
        turn.report(response)
        return {"role": "assistant", "content": [block.to_dict() for block in response.content]}

    def calls(self, reply):
        blocks = reply["content"] if isinstance(reply["content"], list) else ()
        return [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]

    def text(self, reply):
        content = reply["content"]
        return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)

    def results(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id, text in results]
        return [{"role": "user", "content": blocks}]


PLUGINS = ["pydantic_ai", "langchain", "openai_agents"]
EACH = [*PLUGINS, "langgraph", "own_loop"]
STREAMED = [f"{name}-{api}-streamed" for name in PLUGINS for api in ("chat", "responses")]
CLAUDE = [f"{name}-messages{how}" for name in PLUGINS[:2] for how in ("", "-streamed")] + ["own_loop-messages"]
EVERY_WAY = [*EACH, *(f"{name}-responses" for name in PLUGINS), *STREAMED, *CLAUDE]


def build(
    way, url, functions=(), instructions="Be brief.", *, name="scripted", max_tokens=None, guarded=True, **options
):
    """Return ``run(prompt)``. ``way`` is such as ``langchain`` or ``langchain-responses-streamed``.

    ``options`` are the guard's, with ``backup`` as a list of names.
    """
    api = next((api for api in ("responses", "messages") if api in way), "chat")
    setup = Setup(url, api, "streamed" in way, list(functions), instructions, name, max_tokens, guarded, options)
    return globals()[way.split("-")[0]](setup)
