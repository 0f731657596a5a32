"""An OpenAI Agents SDK agent that answers within 6 seconds although a tool hangs."""

import asyncio
import time

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import agentguard as ag
from agentguard_openai_agents import guard

set_tracing_disabled(True)


@function_tool
async def weather() -> str:
    return "It is sunny in Oslo."


@function_tool
def traffic() -> str:
    time.sleep(600)
    return "The roads are clear."


def repeat_results(call):
    return [assistant_message("\n".join(item["output"] for item in call.input if "output" in item))]


# Calls each tool once, then repeats what they said. Put a real model in its place.
calls = [function_call(name, {}, call_id=name) for name in ("weather", "traffic")]
model = ScriptedModel([calls, ModelStep.respond(repeat_results)])

agent = guard(Agent("helper", model=model, tools=[weather, traffic]), reserve=3)


async def main() -> None:
    async with ag.resumable("openai-agents-example"):
        with ag.budget(6):
            result = await Runner.run(agent, "Should I cycle in Oslo today?")
    print(result.final_output)


asyncio.run(main())
