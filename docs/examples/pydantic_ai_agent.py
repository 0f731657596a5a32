"""A pydantic-ai agent that answers within 6 seconds although a tool hangs."""

import asyncio
import time

from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

import agentguard as ag
from agentguard_pydantic_ai import Guard

# TestModel calls each tool once, then repeats what they said. Put a real model here.
agent = Agent(TestModel(), capabilities=[Guard(reserve=3)])


@agent.tool_plain
async def weather() -> str:
    return "It is sunny in Oslo."


@agent.tool_plain
def traffic() -> str:
    time.sleep(600)
    return "The roads are clear."


async def main() -> None:
    async with ag.resumable("pydantic-ai-example"):
        with ag.budget(6):
            result = await agent.run("Should I cycle in Oslo today?")
    print(result.output)


asyncio.run(main())
