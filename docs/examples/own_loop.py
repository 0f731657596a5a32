"""A hand-written agent loop that answers within 3 seconds although a tool hangs."""

import asyncio
import json

import agentguard as ag
from agentguard.agents import AgentGuard, Turn

guard = AgentGuard(reserve=2, tool_defaults={"idempotent": True})


async def weather(city: str) -> str:
    return f"It is sunny in {city}."


async def traffic(city: str) -> str:
    await asyncio.sleep(600)
    return "The roads are clear."


FUNCTIONS = {"weather": weather, "traffic": traffic}
TOOLS = [{"type": "function", "function": {"name": name}} for name in FUNCTIONS]


async def complete(messages: list[dict], tools: list[dict], tool_choice: str) -> dict:
    """Stands in for OpenAI's chat API: it calls each tool once, then repeats what they said."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if results or tool_choice == "none":
        return {"role": "assistant", "content": "\n".join(results)}
    functions = [tool["function"] | {"arguments": '{"city": "Oslo"}'} for tool in tools]
    return {"role": "assistant", "tool_calls": [{"id": each["name"], "function": each} for each in functions]}


async def ask(turn: Turn) -> dict:
    # The last turn has the same tools as the others, and forbids calling them.
    messages = [{"role": "system", "content": turn.instructions}, *turn.messages]
    return await complete(messages, TOOLS, "none" if turn.final else "auto")


async def use(call: dict) -> dict:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    result = await guard.call_tool(name, FUNCTIONS[name], arguments, call_id=call["id"])
    return {"role": "tool", "tool_call_id": call["id"], "content": str(result)}


async def agent(question: str) -> str:
    messages = [{"role": "user", "content": question}]
    while True:
        reply = await guard.call_model(ask, messages, instructions="Be brief.", tools=TOOLS)
        if "tool_calls" not in reply:
            return reply["content"]
        messages += [reply, *await asyncio.gather(*map(use, reply["tool_calls"]))]


async def main() -> None:
    async with ag.resumable("own-loop-example"):
        with ag.budget(3):
            print(await agent("Should I cycle in Oslo today?"))


asyncio.run(main())
