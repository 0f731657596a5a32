"""Events and log records say whose work they are about, and metrics cover pools, runs and stores."""

import asyncio
import logging

import anyio

import agentguard as ag
from tests.support import run_script, virtual
from tests.telemetry.collector import attributes, collecting


@virtual
async def test_events_and_records_carry_the_run_and_the_tenant(events, caplog):
    @ag.step(idempotent=True, attempts=2, timeout=1, breaker=ag.Breaker(failures=1), fallback=lambda error: None)
    async def lookup():
        logging.getLogger("app").warning("looking")
        await anyio.sleep(5)

    @ag.step(idempotent=True, attempts=1, timeout=20, tenant=lambda who: who, fallback=lambda error, who: None)
    async def audit(who):
        await lookup()
        await anyio.sleep(60)

    caplog.handler.addFilter(ag.telemetry.add_log_context)
    try:
        with caplog.at_level(logging.INFO, "agentguard"):
            async with ag.resumable("audit-7"):
                await audit("acme")
            ours = [(event.kind, event.run_id, event.tenant) for event in events]
            records = {(record.name, record.run_id, record.tenant) for record in caplog.records}
            await lookup()
    finally:
        caplog.handler.removeFilter(ag.telemetry.add_log_context)
    order = ["timeout", "retry", "timeout", "breaker", "degraded", "timeout", "degraded"]
    assert ours == [(kind, "audit-7", "acme") for kind in order]
    assert records == {(name, "audit-7", "acme") for name in ("app", "agentguard")}
    assert (events[-1].run_id, events[-1].tenant, caplog.records[-1].tenant) == (None, None, None)


def test_an_isolated_steps_events_carry_them_too(events):
    @ag.step(isolate="process", tenant=lambda: "acme")
    async def work():
        with ag.budget(0.01, optional=True):
            await asyncio.sleep(60)

    async def main():
        async with ag.resumable("audit-7"):
            await work()

    asyncio.run(main())
    assert {(event.run_id, event.tenant) for event in events} == {("audit-7", "acme")}


def test_pools_runs_stores_and_spending_have_metrics(monkeypatch):
    script = """
        import asyncio
        import agentguard as ag

        ag.export_traces(with_metrics=True, flush_timeout=30)
        pool = ag.scheduling.Pool(2, name="gpu")

        @ag.step(idempotent=True, pool=pool)
        async def work(item):
            ag.spend(dollars=0.25)
            await asyncio.sleep(1)

        async def main():
            for _ in range(2):
                async with ag.resumable("scan"):
                    await asyncio.gather(*map(work, range(4)))

        ag.testing.run(main)
    """
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        assert run_script(script)[0] == 0
    metrics = {name.removeprefix("agentguard."): metric for name, metric in collector.metrics.items()}
    assert [metrics[f"pool.{name}"].gauge.data_points[0].as_int for name in ("slots", "in_use", "waiting")] == [2, 0, 0]
    (wait,) = metrics["pool.wait"].histogram.data_points
    assert (attributes(wait)["agentguard.pool.name"], wait.sum) == ("gpu", 2)
    entries = [attributes(point) for point in metrics["run.duration"].histogram.data_points]
    assert [(entry["agentguard.run.state"], entry["agentguard.run.resumed"]) for entry in entries] == [
        ("finished", False),
        ("finished", True),
    ]
    assert metrics["runs.active"].sum.data_points[0].as_int == 0
    operations = [attributes(point) for point in metrics["store.duration"].histogram.data_points]
    assert {"agentguard.store.kind": "sqlite", "agentguard.store.operation": "commit"} in operations
    assert metrics["spend.dollars"].sum.data_points[0].as_double == 1
