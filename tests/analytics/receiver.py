"""An OTLP/HTTP receiver on loopback, which keeps every span that it takes."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TAKEN = 200, "application/x-protobuf", b""


class Receiver(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.answer, self.spans, self.sizes = f"http://127.0.0.1:{self.server_port}", TAKEN, [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def take(self):
        spans, self.spans = self.spans, []
        return spans

    def named(self, start):
        return [span for span in self.spans if span.name.startswith(start)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), self.server.answer
        assert self.path == "/v1/traces"
        if answer is TAKEN:
            self.server.sizes.append(len(body))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [_plain(span) for scope in resource.scope_spans for span in scope.spans]
        self.send_response(answer[0])
        self.send_header("Content-Type", answer[1])
        self.end_headers()
        self.wfile.write(answer[2])

    def log_message(self, *_):
        pass


def _plain(span):
    return SimpleNamespace(
        name=span.name,
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        ms=(span.start_time_unix_nano // 10**6, span.end_time_unix_nano // 10**6),
        has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
        attributes={each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes},
    )
