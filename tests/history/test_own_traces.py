import json
from pathlib import Path

from agentguard.prediction.history import import_file, read_rows
from tests.history.helpers import START, finish, python, record, row, stored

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

    assert [each.task for each in stored(shared)] == ["plain", "flaky", "flaky", "hung", "hung"]
    assert facts(row for row in read_rows("trace.jsonl") if row.task != "fallback hung") == facts(stored(shared))
    recorded = stored(shared)
    assert import_file(shared, "trace.jsonl").known == len(recorded)
    assert [each for each in stored(shared) if each.task != "fallback hung"] == recorded


def zipkin(path, *spans):
    """Each span is an id, a start and a duration."""
    fields = [
        {"id": name, "timestamp": int((START + at) * 1e6), "duration": int(took * 1e6)} for name, at, took in spans
    ]
    Path(path).write_text(json.dumps([{"traceId": "t", "name": "execute_tool scan", **each} for each in fields]))
    return path


def test_each_recorded_attempt_accounts_for_one_span_around_it(store):
    record(store, [row(0.01), row(0.02, duration=0.5), row(50, task="other")])
    trace = zipkin("trace.json", ("a", 0, 1.1), ("b", 0, 0.6), ("c", 0, 1.2), ("d", 50, 1.1))
    assert import_file(store, trace).added == 2
    assert import_file(store, trace).added == 0
    assert sorted(each.duration for each in stored(store) if each.task == "scan") == [0.5, 1, 1.1, 1.2]


def test_spans_from_two_machines_are_not_taken_for_each_other(store):
    import_file(store, zipkin("one.json", ("a", 0.1, 1)))
    assert import_file(store, zipkin("two.json", ("b", 0, 1.2))).added == 1


def test_an_export_of_attempts_whose_trace_was_imported_adds_nothing(store):
    import_file(store, zipkin("trace.json", ("a", 0, 1.1)))
    Path("runs.csv").write_text(f"started_at,task,duration_s\n{START + 0.01},scan,1\n")
    assert import_file(store, "runs.csv").added == 0


def test_one_span_in_two_formats_is_one_run(store):
    start = int(START) * 10**9 + 999
    span = {"name": "scan", "startTimeUnixNano": start, "endTimeUnixNano": start + 10**9 + 500}
    Path("otlp.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}))
    assert [import_file(store, path).added for path in ("otlp.json", zipkin("zipkin.json", ("a", 0, 1)))] == [1, 0]


def test_a_frameworks_span_around_ours_is_no_second_run(read):
    outer = {"traceId": "t", "id": "1", "name": "execute_tool scan", "timestamp": START * 1e6, "duration": 2e6}
    ours = outer | {"id": "2", "parentId": "1", "duration": 1e6, "tags": {"agentguard.outcome": "ok"}}
    assert read(json.dumps([outer, ours])) == [row(0)]


def test_an_attempt_that_was_recorded_late_is_known_by_its_length(store):
    record(store, [row(0.2, duration=0.75)])
    assert import_file(store, zipkin("trace.json", ("a", 0, 0.75), ("b", 0.01, 0.76))).added == 1
    assert sorted(each.duration for each in stored(store)) == [0.75, 0.76]
