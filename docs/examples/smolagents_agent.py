"""A smolagents agent with a deadline. Run it twice: the second run replays, and sends no second mail."""

from smolagents import ChatMessage, Model, ToolCallingAgent, tool

from agentguard import sync as ag


def send_mail() -> str:
    """Tell the team that the report is ready."""
    print("sending the mail")
    return "sent"


@ag.step(timeout=60, idempotent=True, key=lambda messages, **_: [message.content for message in messages])
def generate(messages: list[ChatMessage], **options: object) -> ChatMessage:
    # A stand-in. With a real model: return dataclasses.replace(real.generate(messages, **options), raw=None)
    name, arguments = ("send_mail", {}) if len(messages) == 2 else ("final_answer", {"answer": "The team knows."})
    call = {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
    return ChatMessage.from_dict({"role": "assistant", "tool_calls": [call]})


model = Model()
model.generate = generate
agent = ToolCallingAgent([tool(ag.step(send_mail, timeout=10))], model, verbosity_level=-1)
with ag.resumable("smolagents-example"), ag.budget(120):
    print(agent.run("Tell the team that the report is ready."))
