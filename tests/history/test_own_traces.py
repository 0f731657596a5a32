import json

from agentguard.prediction.history import read_rows
from tests.history.helpers import finish, python, stored

TRACED = """
    import anyio
    from google.protobuf.json_format import MessageToDict
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    import agentguard as ag, json

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    hangs = [True, False]

    @ag.step(idempotent=True)
    async def plain(): ...

    @ag.step(idempotent=True, timeout=0.5, backoff=0.01)
    async def flaky():
        if hangs.pop(0):
            await anyio.sleep_forever()

    @ag.step(idempotent=True, timeout=0.05, attempts=1, fallback=lambda error: None)
    async def hung():
        await anyio.sleep_forever()

    async def main():
        for _ in range(2):
            async with ag.resumable("run", store=store):
                await plain(), await flaky(), await hung()

    anyio.run(main)
    print(json.dumps([MessageToDict(encode_spans([span])) for span in exporter.get_finished_spans()]))
"""


def test_our_own_trace_gives_the_rows_that_were_recorded(shared, tmp_path):
    documents = json.loads(finish(python(TRACED, shared.url)))
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, documents)))

    def facts(rows):
        return [(row.task, row.attempt, row.outcome, row.cause, row.action, row.limit) for row in rows]

    assert [row.task for row in stored(shared)] == ["plain", "flaky", "flaky", "hung", "hung"]
    assert facts(row for row in read_rows("trace.jsonl") if row.task != "fallback hung") == facts(stored(shared))
