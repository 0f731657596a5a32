"""A hand-written agent loop that answers within 3 seconds although a tool hangs."""

import asyncio

import agentguard as ag
from agentguard.agents import AgentGuard, Turn

guard = AgentGuard(reserve=2, tool_defaults={"idempotent": True})


async def weather(city: str) -> str:
    return f"It is sunny in {city}."


async def traffic(city: str) -> str:
    await asyncio.sleep(600)
    return "The roads are clear."


TOOLS = {"weather": weather, "traffic": traffic}


async def complete(messages: list[dict], tools: list[str]) -> dict:
    """Stands in for a model: it calls each tool once, then repeats what they said."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if results or not tools:
        return {"role": "assistant", "content": "\n".join(results)}
    return {"role": "assistant", "calls": [{"id": name, "name": name, "arguments": {"city": "Oslo"}} for name in tools]}


async def use(call: dict) -> dict:
    result = await guard.call_tool(call["name"], TOOLS[call["name"]], call["arguments"], call_id=call["id"])
    return {"role": "tool", "id": call["id"], "content": str(result)}


async def agent(question: str) -> str:
    messages = [{"role": "user", "content": question}]

    async def ask(turn: Turn) -> dict:
        note = [{"role": "user", "content": turn.note}] if turn.note else []
        return await complete(messages + note, [] if turn.final else list(TOOLS))

    while True:
        reply = await guard.call_model(ask, messages, wants_tools=lambda reply: "calls" in reply)
        if "calls" not in reply:
            return reply["content"]
        messages += [reply, *await asyncio.gather(*map(use, reply["calls"]))]


async def main() -> None:
    async with ag.resumable("own-loop-example"):
        with ag.budget(3):
            print(await agent("Should I cycle in Oslo today?"))


asyncio.run(main())
