"""A LangChain agent that answers within 6 seconds although a tool hangs."""

import asyncio
import time

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel
from langchain.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import agentguard as ag
from agentguard_langchain import Guard


async def weather() -> str:
    """Today's weather."""
    return "It is sunny in Oslo."


def traffic() -> str:
    """Today's traffic."""
    time.sleep(600)
    return "The roads are clear."


class StandIn(BaseChatModel):
    """Calls each tool once, then repeats what they said. Put a real model in its place."""

    @property
    def _llm_type(self) -> str:
        return "stand-in"

    def bind_tools(self, tools, **options):
        return self.bind(names=[tool.name for tool in tools])

    def _generate(self, messages, stop=None, run_manager=None, names=()) -> ChatResult:
        results = [message.text for message in messages if message.type == "tool"]
        calls = [] if results else [{"id": name, "name": name, "args": {}} for name in names]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("\n".join(results), tool_calls=calls))])


agent = create_agent(StandIn(), [weather, traffic], middleware=[Guard(reserve=3)])


async def main() -> None:
    async with ag.resumable("langchain-example"):
        with ag.budget(6):
            state = await agent.ainvoke({"messages": [("user", "Should I cycle in Oslo today?")]})
    print(state["messages"][-1].text)


asyncio.run(main())
