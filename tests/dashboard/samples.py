"""Generated history and real runs for the dashboard to show."""

import math
import random

import anyio

import agentguard as ag
from agentguard.prediction.history import HistoryRow
from agentguard.scheduling import Plan
from tests.history.helpers import START, record

DAY = 86_400

# task: stage, median seconds, share of hangs, limit over the predicted p95, pool
TASKS = {
    "crawl_page": ("audit/crawl", 6, 0.03, 1.7, "browsers"),
    "lint": ("audit/scan", 0.8, 0.002, 1.8, None),
    "check_dependencies": ("audit/scan", 4, 0.008, 0.95, None),
    "ask_model": ("audit/review", 9, 0.012, 1.9, "llm"),
    "write_report": ("audit/report", 5, 0.006, 2.0, "llm"),
}


def generate_history(store, calls=6000, days=40):
    """An audit whose crawler hangs often for two days, and whose model has lately become slower."""
    chance = random.Random(7)
    rows = []
    for call in range(calls):
        at, day = START + call * days * DAY / calls, call * days / calls
        task = chance.choice(list(TASKS))
        stage, median, hangs, margin, pool = TASKS[task]
        size = chance.lognormvariate(0, 0.4)
        p50 = median * size * (2 if task == "ask_model" and day > days - 3 else 1)
        limit = p50 * 1.5 * margin
        needs = p50 * chance.lognormvariate(0, 0.25)
        hangs *= 14 if task == "crawl_page" and 26 < day < 28 else 1
        load = min(1, 0.35 + 0.2 * math.sin(day * math.tau / 7) + chance.random() * 0.2)
        known = {"size": size, "stage": stage, "run_id": f"audit-{call // 50}", "load": load, "pool": pool}
        known |= {"p50": p50, "p95": p50 * 1.5, "source": "model", "waited": chance.expovariate(1) * bool(pool)}
        for attempt in (1, 2):
            hung = chance.random() < hangs * attempt**2
            row = HistoryRow(at, task, needs, limit=limit, attempt=attempt, **known)
            if chance.random() < 0.004:
                row = row._replace(duration=needs / 2, outcome="cancelled", cause="parent")
            elif hung or needs > limit:
                cause = chance.choice(["limit", "idle", "stalled"]) if hung and task == "crawl_page" else "limit"
                action = "fallback" if task == "write_report" or attempt == 2 else "retry"
                row = row._replace(duration=limit, outcome="timeout", cause=cause, action=action)
            rows.append(row)
            if row.action != "retry":
                break
            at, limit = at + limit + 1, limit * 2
    record(store, rows)


async def audit(store, run_id="audit-2041", *, report_fails=False, name="lint"):
    @ag.step(idempotent=True, name=name)
    async def lint(number):
        await anyio.sleep(0.02 * (number + 1))

    @ag.step(idempotent=True, timeout=0.05, attempts=1, fallback=lambda error: None)
    async def fetch_advisories():
        await anyio.sleep_forever()

    @ag.step(idempotent=True)
    async def draft():
        await anyio.sleep(0.06)

    @ag.step(idempotent=True, key=lambda: "report")
    async def write_report():
        await draft()
        if report_fails:
            raise ValueError("no report")

    async with ag.resumable(run_id, store=store):
        with ag.budget(600, name="audit"):
            with ag.budget(name="scan"):
                await ag.scan(lint, range(5), concurrency=5)
                if run_id.startswith("degraded"):
                    await fetch_advisories()
            with ag.budget(name="report"):
                await write_report()


async def ingest(store, run_id="ingest-1", *, unit=0.02, seconds=600, gate=None):
    """A plan whose longest chain is fetch, embed, report. With ``gate``, embed waits for that to say so."""

    def work(units):
        return lambda: anyio.sleep(units * unit)

    async def embed():
        await anyio.sleep(9 * unit)
        while gate and not gate():
            await anyio.sleep(0.02)

    async def thumbnails():
        await anyio.sleep(unit)
        raise ValueError("no images")

    plan = Plan("ingest")
    plan.add("fetch", work(3), expected=3 * unit)
    plan.add("thumbnails", thumbnails, after="fetch", expected=2 * unit, optional=True, idempotent=True)
    plan.add("parse", work(2), after="fetch", expected=3 * unit)
    plan.add("embed", embed, after="fetch", expected=7 * unit)
    plan.add("report", work(2), after=["parse", "embed"], expected=2 * unit)
    async with ag.resumable(run_id, store=store):
        with ag.budget(seconds, name="nightly"):
            await plan.run(slots=3)
