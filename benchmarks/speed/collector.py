"""An OTLP receiver on loopback. It only keeps what it is sent, so that it takes little from the measured."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from common import Result

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


class Collector:
    """Turns on export for this process and its children. Never closed, as the process exports on exit."""

    def __init__(self) -> None:
        bodies = self._bodies = list[bytes]()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    bodies.append(body)
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ[ENDPOINT] = f"http://127.0.0.1:{server.server_port}"

    def delivered(self, steps: int) -> Result:
        """The share of steps whose spans came. An exporter that drops spans would look faster."""
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        kinds = [
            span.name.partition(" ")[0]
            for body in self._bodies
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        if not (least := min(kinds.count("step"), kinds.count("execute_tool"))):
            raise RuntimeError(f"Tracing was not on in both router and executor: spans were {set(kinds)}.")
        return {"spans_per_step": round(len(kinds) / steps, 2), "traced_share": round(least / steps, 3)}
