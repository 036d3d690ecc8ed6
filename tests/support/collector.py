"""An OTLP/HTTP receiver on loopback."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    trace_id: str
    id: str
    parent: str
    name: str
    service: str
    attributes: dict
    error: str


def plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    """Under /stuck it takes requests, keeps nothing and never replies."""

    def __init__(self):
        self.spans, self.metrics, self.bodies = [], {}, []
        self.stuck, self._closed = threading.Event(), threading.Event()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path.startswith("/stuck"):
                    collector.stuck.set()
                    collector._closed.wait()
                    return
                collector.bodies.append(body)
                (collector._spans if self.path == "/v1/traces" else collector._metrics)(body)
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _spans(self, body):
        for each in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = plain(each.resource.attributes)["service.name"]
            for span in (span for scope in each.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                self.spans.append(Span(*ids, span.name, service, plain(span.attributes), span.status.message))

    def _metrics(self, body):
        for each in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            for metric in (metric for scope in each.scope_metrics for metric in scope.metrics):
                kind = metric.WhichOneof("data")
                for point in getattr(metric, kind).data_points:
                    value = point.count if kind == "histogram" else getattr(point, point.WhichOneof("value"))
                    labels = (value for _, value in sorted(plain(point.attributes).items()))
                    self.metrics[metric.name, *labels] = value


def lineages(spans):
    """Each span as the names from its root down to it. Raises KeyError if a parent is missing."""
    by_id = {span.id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent])} > {span.name}" if span.parent else span.name

    return [(path(span), span) for span in spans]
