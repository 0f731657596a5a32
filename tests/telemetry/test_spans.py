import anyio
import pytest
from opentelemetry import trace

import agentguard as ag
from tests.support import run_script, virtual


def outline(spans):
    names = {span.context.span_id: span.name for span in spans}
    return [
        (span.name, span.parent and names.get(span.parent.span_id), span.attributes.get("agentguard.outcome"))
        for span in spans
    ]


@virtual
async def test_attempts_waits_and_the_fallback_are_visible(spans):
    step = ag.step(anyio.sleep, idempotent=True, timeout=1, attempts=2, fallback=lambda error, seconds: "secret")
    with ag.budget(60, name="audit"), ag.budget():
        await step(123456)
    assert outline(spans()) == [
        ("attempt 1", "execute_tool sleep", "timeout"),
        ("wait", "execute_tool sleep", "ok"),
        ("attempt 2", "execute_tool sleep", "timeout"),
        ("fallback sleep", "execute_tool sleep", "ok"),
        ("execute_tool sleep", "audit", "degraded"),
        ("audit", None, "ok"),
    ]
    assert spans()[-1].attributes["agentguard.budget.limit"] == 60
    assert 56 < spans()[-1].attributes["agentguard.budget.remaining"] < 58
    assert not any("secret" in span.to_json() or '"123456' in span.to_json() for span in spans())


@virtual
async def test_what_ran_out_of_time_is_an_error_and_says_whose_limit_it_was(spans):
    with pytest.raises(ag.BudgetExceeded), ag.budget(1, name="audit"):
        await ag.step(anyio.sleep)(5)
    assert outline(spans()) == [("execute_tool sleep", "audit", "cancelled"), ("audit", None, "timeout")]
    for span in spans():
        assert span.status.status_code is trace.StatusCode.ERROR
        assert (span.attributes["error.type"], span.attributes["agentguard.timeout.budget"]) == (
            "BudgetExceeded",
            "audit",
        )


@virtual
async def test_values_are_traced_when_asked_for(spans):
    ag.configure(trace_values=True)
    await ag.step(str.upper)("hello")
    assert "hello" in spans()[0].attributes["gen_ai.tool.call.arguments"]
    assert spans()[0].attributes["gen_ai.tool.call.result"] == "'HELLO'"


@virtual
async def test_a_resumed_run_continues_its_trace_or_links_to_it(spans):
    async def session():
        async with ag.resumable("job"):
            await ag.step(anyio.sleep, idempotent=True)(1)

    await session()
    await session()
    assert outline(spans()) == [
        ("execute_tool sleep", "run job", "ok"),
        ("run job", None, "ok"),
        ("execute_tool sleep", "resume job", "replayed"),
        ("resume job", "run job", "ok"),
    ]
    (first_trace,) = {span.context.trace_id for span in spans()}
    with ag.budget(name="request"):
        await session()
    resumed = spans()[-2]
    assert resumed.context.trace_id != first_trace == resumed.links[0].context.trace_id


def test_after_a_kill_the_resumed_run_shows_the_interrupted_step():
    script = """
        import asyncio, os, signal, sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
        import agentguard as ag

        def line(span):
            return f"{span.name} {span.attributes.get('agentguard.interrupted')}\\n"

        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(formatter=line)))
        trace.set_tracer_provider(provider)

        @ag.step(idempotent=True)
        async def crawl():
            if sys.argv[1] == "die":
                while not ag.runs.inspect_run("job").calls:
                    await asyncio.sleep(0.05)
                os.kill(os.getpid(), signal.SIGKILL)

        async def main():
            async with ag.resumable("job"):
                await crawl()

        asyncio.run(main())
    """
    assert run_script(script, "die") == (-9, "")
    assert run_script(script, "live") == (0, "execute_tool crawl True\nexecute_tool crawl None\nresume job None\n")
