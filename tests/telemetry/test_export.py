import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

import agentguard as ag
from tests.support import run_script, start_script
from tests.telemetry.collector import attributes, collecting

SCAN = """
    import asyncio, sys
    import agentguard as ag

    ag.export_traces(flush_timeout=float(sys.argv[1]))

    @ag.step(idempotent=True)
    async def lint(seconds):
        print("started", seconds, flush=True)
        await asyncio.sleep(seconds)

    async def main():
        with ag.budget(600, name="audit"):
            await ag.scan(lint, map(int, sys.argv[2:]), concurrency=1)

    asyncio.run(main())
"""


@pytest.fixture
def collector(monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "auditor")
        yield collector


def test_spans_reach_the_collector_as_one_tree_on_exit(collector):
    assert run_script(SCAN, 30, 0, 0)[0] == 0
    *steps, audit = collector.spans
    assert attributes(collector.resource_spans[0].resource)["service.name"] == "auditor"
    assert [(span.name, span.parent_span_id) for span in steps] == [("execute_tool lint", audit.span_id)] * 2
    assert attributes(audit)["agentguard.budget.limit"] == 600
    assert not collector.metrics


def test_sigterm_flushes_what_has_ended_and_what_has_not(collector):
    with start_script(SCAN, 30, 0, 500) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["started 0\n", "started 500\n"]
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert [(span.name, attributes(span)["agentguard.outcome"]) for span in collector.spans] == [
        ("execute_tool lint", "ok"),
        ("execute_tool lint", "cancelled"),
        ("audit", "cancelled"),
    ]


def test_a_collector_that_never_answers_holds_up_nothing(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")  # So that only our own bound lets it exit.
        assert run_script(SCAN, 0.2, 0) == (0, "started 0\n")


def test_grpc_is_chosen_by_the_standard_variable(monkeypatch):
    received = []

    class Traces(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(span.name for span in request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Traces(), server)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    try:
        assert run_script(SCAN, 30, 0)[0] == 0
    finally:
        server.stop(0).wait()
    assert received == ["execute_tool lint", "audit"]


def test_metrics_count_what_happened_under_a_bounded_set_of_labels(collector):
    script = """
        import asyncio
        import agentguard as ag

        ag.export_traces(with_metrics=True, flush_timeout=30)

        async def main():
            await ag.step(asyncio.sleep, timeout=1, idempotent=True, attempts=3, fallback=lambda *_: None)(60)
            for _ in range(30):
                await ag.step(asyncio.sleep, name="learner", timeout=ag.learned(60))(2)
            for number in range(300):
                await ag.step(asyncio.sleep, name=f"tool {number}")(0)

        ag.testing.run(main)
    """
    assert run_script(script)[0] == 0
    metrics = collector.metrics
    counts = [
        metrics[f"agentguard.{name}"].sum.data_points[0].as_int for name in ("timeouts", "retries", "degradations")
    ]
    assert counts == [3, 2, 1]
    assert metrics["agentguard.stray_threads"].gauge.data_points[0].as_int == 0
    assert metrics["agentguard.prediction.error"].histogram.data_points[0].count > 0
    durations = metrics["gen_ai.execute_tool.duration"].histogram.data_points
    assert (len(durations), sum(point.count for point in durations)) == (201, 331)


def test_a_bad_endpoint_is_refused():
    with pytest.raises(ValueError, match="endpoint"):
        ag.export_traces("localhost:4318")


@pytest.mark.parametrize(
    ("variables", "spans", "metrics", "printed"),
    [
        ({"TRACES_EXPORTER": "None", "METRICS_EXPORTER": "console, OTLP"}, False, True, True),
        ({"TRACES_EXPORTER": "console"}, False, False, True),
        ({"TRACES_EXPORTER": "zipkin"}, False, False, False),
        ({"TRACES_EXPORTER": "typo", "EXPORTER_OTLP_PROTOCOL": "http/json"}, True, False, False),
        ({"METRICS_EXPORTER": "none", "EXPORTER_OTLP_METRICS_ENDPOINT": "{url}/v1/metrics"}, True, False, False),
        ({"SDK_DISABLED": "TRUE", "METRICS_EXPORTER": "otlp"}, False, False, False),
        (
            dict.fromkeys(
                [
                    f"EXPORTER_OTLP_{name}"
                    for name in ("PROTOCOL", "TRACES_ENDPOINT", "METRICS_ENDPOINT", "TIMEOUT", "COMPRESSION")
                ]
                + ["TRACES_EXPORTER", "TRACES_SAMPLER", "BSP_MAX_QUEUE_SIZE", "PROPAGATORS"],
                "",
            ),
            True,
            False,
            False,
        ),
    ],
)
def test_the_standard_variables_follow_the_specification(collector, monkeypatch, variables, spans, metrics, printed):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value.format(url=collector.url))
    code, output = run_script(SCAN, 30, 0)
    assert (code, bool(collector.spans), bool(collector.metrics), "{" in output) == (0, spans, metrics, printed)


@pytest.mark.parametrize(("value", "sent"), [("", "True"), ("none", "False"), ("unheard-of", "True")])
def test_a_guarded_client_follows_otel_propagators(monkeypatch, value, sent):
    script = """
        import httpx
        import agentguard as ag

        transport = httpx.MockTransport(lambda request: httpx.Response(200, text=str("traceparent" in request.headers)))
        with ag.telemetry.continue_trace({"traceparent": f"00-{1:032x}-{1:016x}-01"}), ag.budget(30):
            print(ag.http.guard(httpx.Client(transport=transport)).get("http://127.0.0.1").text, end="")
    """
    monkeypatch.setenv("OTEL_PROPAGATORS", value)
    assert run_script(script) == (0, sent)
