"""Durable steps and resuming, on SQLite, beside LangGraph and DBOS."""

import asyncio
import contextlib
import itertools
import os
import time

import agentguard as ag
from benchmarks.timing import interleave

PAYLOAD = "x" * 1024
_ids = map(str, itertools.count())


@ag.step(idempotent=True)
async def our_step(index: int) -> str:
    return PAYLOAD


async def our_run(steps, run_id=None, store=None):
    async with ag.resumable(run_id or next(_ids), store=store):
        for index in range(steps):
            await our_step(index)


@contextlib.asynccontextmanager
async def langgraph_runs():
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.func import entrypoint, task

    @task
    async def work(index):
        return PAYLOAD

    async with AsyncSqliteSaver.from_conn_string("langgraph.db") as saver:

        @entrypoint(checkpointer=saver)
        async def flow(steps):
            for index in range(steps):
                await work(index)

        yield lambda steps: flow.ainvoke(steps, {"configurable": {"thread_id": next(_ids)}})


@contextlib.contextmanager
def dbos_workflow(url=None):
    from dbos import DBOS

    url = url or f"sqlite:///{os.getcwd()}/dbos.db"
    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def work(index):
        return PAYLOAD

    @DBOS.workflow()
    def flow(steps):
        started = time.perf_counter()
        for index in range(steps):
            work(index)
        return time.perf_counter() - started

    DBOS.launch()
    try:
        yield flow
    finally:
        DBOS.destroy()


def together(run, runs, steps):
    async def contender():
        await asyncio.gather(*(run(steps) for _ in range(runs)))
        return runs * steps

    return contender


async def in_sequence():
    with dbos_workflow() as flow:
        async with langgraph_runs() as langgraph_run:
            runs = {"ours": our_run, "LangGraph": langgraph_run, "DBOS": lambda steps: asyncio.to_thread(flow, steps)}
            return await interleave({name: together(run, 1, 500) for name, run in runs.items()}, 7)


async def at_once():
    async with langgraph_runs() as langgraph_run:
        return await interleave({"ours": together(our_run, 100, 50), "LangGraph": together(langgraph_run, 100, 50)}, 3)


def resume(steps=10_000):
    """DBOS's figure is only the time inside its workflow; ours also has taking, reading and releasing the run."""
    from dbos import DBOS, SetWorkflowID

    asyncio.run(our_run(steps, "resumed"))
    ours, theirs = [], []
    with dbos_workflow() as flow:
        with SetWorkflowID("resumed"):
            flow(steps)
        for _ in range(3):
            started = time.perf_counter()
            asyncio.run(our_run(steps, "resumed"))
            ours.append(time.perf_counter() - started)
            theirs.append(DBOS.fork_workflow("resumed", steps + 1).get_result())
    return {"ours": sorted(ours)[1] * 1e6, "DBOS": sorted(theirs)[1] * 1e6}
