"""The stand-in provider enforces the rules that the other tests rely on it for."""

import anthropic
import openai
import pytest

from tests.agents.provider import Reply, Server, calling

GO = {"role": "user", "content": "Go."}


@pytest.fixture
def provider():
    with Server() as server:
        yield server


def test_anthropic_refuses_a_change_to_what_a_thinking_block_is_bound_to(provider):
    provider.script = lambda request: calling("look")
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    first = {"model": "m", "max_tokens": 99, "system": "Be brief.", "tools": tools, "messages": [GO]}
    with anthropic.Anthropic(base_url=provider.url, api_key="none") as client:
        with client.messages.stream(**first) as stream:
            content = stream.get_final_message().content
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": content[1].id, "content": "ok"}]}
        turns = [{"role": "assistant", "content": content}, result]
        second = first | {"messages": [GO, *turns]}
        client.messages.create(**second, tool_choice={"type": "none"})
        for change, reason in [
            ({"system": "Be long."}, "instructions"),
            ({"tools": []}, "tools"),
            ({"messages": [GO | {"content": "Go!"}, *turns]}, "messages"),
            ({"messages": [GO, turns[0], GO]}, "no result"),
            ({"tool_choice": {"type": "tool", "name": "none"}}, "not in tools"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=reason):
                client.messages.create(**second | change)
    assert len(provider.bill) == 2


def test_openai_reads_only_what_it_wrote_to_the_cache_and_cuts_a_reply_at_its_limit(provider):
    provider.script = lambda request: Reply("word " * 100)
    note, said = {"role": "user", "content": "A note."}, {"role": "assistant", "content": "Yes."}
    with openai.OpenAI(base_url=provider.url, api_key="none") as client:
        for items in ([GO, note], [GO, said, note], [GO, said, note, said, GO]):
            reply = client.responses.create(model="m", input=items, max_output_tokens=20)
    assert [charge.cache_read > 0 for charge in provider.bill] == [False, False, True]
    assert (reply.status, reply.usage.output_tokens, len(reply.output_text)) == ("incomplete", 20, 80)
    assert reply.usage.total_tokens == provider.bill[-1].tokens
