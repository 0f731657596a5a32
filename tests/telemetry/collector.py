"""A loopback OTLP/HTTP collector that decodes with the official protobufs."""

import contextlib
import http.server
import threading

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.resource_spans, self.metrics = [], {}

    @property
    def spans(self):
        return [span for each in self.resource_spans for scope in each.scope_spans for span in scope.spans]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.server.resource_spans += ExportTraceServiceRequest.FromString(body).resource_spans
        else:
            for each in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.server.metrics.update({m.name: m for scope in each.scope_metrics for m in scope.metrics})
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.shutdown()


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}
