"""Steps in LangGraph's nodes, with no guard."""

import operator
import uuid
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, StreamWriter, interrupt

import agentguard as ag
from tests.runs.test_resume import counted

pytestmark = pytest.mark.anyio
THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict):
    receipts: Annotated[list, operator.add]


def graph_of(node, repeats=1, **options):
    graph = StateGraph(State).add_node("node", node).add_edge(START, "node")
    graph.add_conditional_edges("node", lambda state: END if len(state["receipts"]) >= repeats else "node")
    return graph.compile(**options)


async def answer(graph, answers, one_entry):
    inputs = [{"receipts": []}, *(Command(resume=each) for each in answers)]
    for entry in [inputs] if one_entry else [[each] for each in inputs]:
        async with ag.resumable("run"):
            for given in entry:
                state = await graph.ainvoke(given, THREAD)
    return state["receipts"]


@pytest.mark.parametrize("one_entry", [False, True])
@pytest.mark.parametrize("in_subgraph", [False, True])
async def test_each_task_makes_its_effects_once(one_entry, in_subgraph):
    charge, charges = counted(lambda cents: len(charges), idempotent=False)

    async def instalment(state):
        held = await charge(25)
        interrupt("Go on?")
        return {"receipts": [(held, await charge(25))]}

    async def through_subgraph(state):
        return await graph_of(instalment).ainvoke({"receipts": []})

    graph = graph_of(through_subgraph if in_subgraph else instalment, 3, checkpointer=InMemorySaver())
    assert [tuple(each) for each in await answer(graph, [True] * 3, one_entry)] == [(1, 2), (3, 4), (5, 6)]
    assert len(charges) == 6


@pytest.mark.parametrize("one_entry", [False, True])
async def test_each_steps_interrupt_gets_its_own_answer(one_entry):
    @ag.step
    async def ask(question):
        return question, interrupt(question)

    async def node(state):
        return {"receipts": [await ask("pay?"), await ask("delete?")]}

    receipts = await answer(graph_of(node, checkpointer=InMemorySaver()), ["yes", "no"], one_entry)
    assert [tuple(each) for each in receipts] == [("pay?", "yes"), ("delete?", "no")]
    assert not ag.runs.inspect_run("run").unsettled


async def test_a_checkpointer_that_was_lost_repeats_nothing():
    charge, charges = counted(lambda: len(charges), idempotent=False)

    async def node(state):
        return {"receipts": [await charge()]}

    receipts = []
    for _ in range(2):
        graph = StateGraph(State).add_node(node).add_conditional_edges(START, lambda state: [Send("node", state)] * 3)
        receipts.append(await answer(graph.compile(checkpointer=InMemorySaver()), [], True))
    assert (receipts[0], len(charges)) == (receipts[1], 3)


async def test_context_arguments_and_random_message_ids_do_not_count():
    calls = []

    @ag.step
    async def reply(state: MessagesState, config: RunnableConfig, runtime: Runtime, writer: StreamWriter) -> dict:
        calls.append(state["messages"][0].id)
        return {"messages": [("ai", "Hello")]}

    graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()
    for _ in range(2):
        async with ag.resumable("run"):
            state = await graph.ainvoke({"messages": [("user", "Hi"), AIMessage("Hm", id=f"lc_run--{uuid.uuid4()}")]})
    assert (state["messages"][-1].content, len(calls)) == ("Hello", 1)
