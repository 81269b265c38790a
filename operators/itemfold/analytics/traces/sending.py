"""Sends an outbox's turns over OTLP/HTTP. A turn leaves the outbox only once the receiver has taken all of it."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from urllib.parse import urlsplit

import requests
from google.protobuf.message import DecodeError
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from itemfold.analytics.traces.outbox import SETTLE_SECONDS, Outbox
from itemfold.analytics.traces.spans import SpanWriter
from itemfold.analytics.traces.turns import Turn
from itemfold.errors import ItemfoldError
from itemfold.observe.logs import log
from itemfold.observe.metrics import ExportMetrics
from itemfold.wire.events import SessionEvent

REQUEST_SPANS, REQUEST_CHARACTERS = 500, 500_000
EVENTS_AT_ONCE = 10_000
RETRY_SECONDS = 5


class NotTaken(ItemfoldError):
    """The receiver is away, or has refused a request."""


class Sender:
    def __init__(self, url: str, outbox: Outbox, writer: SpanWriter, metrics: ExportMetrics) -> None:
        self._outbox, self._writer, self._metrics = outbox, writer, metrics
        session = requests.Session()
        session.hooks["response"].append(self._check_response)
        self._exporter = OTLPSpanExporter(_endpoint(url), session=session)
        self._retry_at = 0.0
        self.spans = self.timeless = self.rejected = 0
        """How many spans were sent, how many turns had no times, and how many spans the receiver dropped."""

    def send_files(self, events: Iterable[SessionEvent]) -> None:
        """Send all the turns that have ended. Raises NotTaken."""
        remaining = iter(events)
        while some := list(islice(remaining, EVENTS_AT_ONCE)):
            self._outbox.commit(some, {})
        self._send_due(time.time() + SETTLE_SECONDS)

    def deliver(self, lag: int, is_last: bool) -> None:
        """Send what is due. If the receiver fails, only the last call raises NotTaken."""
        # While the reader is behind, a turn that seems quiet may have more events on the way.
        by = time.time() + SETTLE_SECONDS if is_last else 0 if lag else time.time()
        try:
            if is_last or time.monotonic() >= self._retry_at:
                self._send_due(by)
        except NotTaken:
            if is_last:
                raise
            self._retry_at = time.monotonic() + RETRY_SECONDS
        self._metrics.unsent_turns.set(self._outbox.count(by))

    def _send_due(self, by: float) -> None:
        spans, size, whole = list[ReadableSpan](), 0, list[Turn]()
        for due in self._outbox.due(by):
            self.timeless += due.turn.last_ms is None
            for span in self._writer.spans(due):
                spans.append(span)
                size += sum(len(value) for value in (span.attributes or {}).values() if type(value) is str)
                if len(spans) >= REQUEST_SPANS or size >= REQUEST_CHARACTERS:
                    self._send(spans, whole)
                    spans, size, whole = [], 0, []
            whole.append(due.turn)
        self._send(spans, whole)

    def _send(self, spans: list[ReadableSpan], whole: list[Turn]) -> None:
        if spans and self._exporter.export(spans) is not SpanExportResult.SUCCESS:
            raise NotTaken("the receiver did not take the traces. Nothing is lost: check --otlp, and run this again")
        self.spans += len(spans)
        self._metrics.spans.inc(len(spans))
        self._outbox.mark_sent(whole)

    def _check_response(self, response: requests.Response, **_: object) -> None:
        """Refuse a redirect or a web page, such as a proxy's login, which the SDK would count as a success."""
        kind = response.headers.get("Content-Type", "")
        if 300 <= response.status_code < 400 or (response.ok and "html" in kind):
            raise requests.HTTPError(f"the answer was {response.status_code}, and not from an OTLP receiver")
        with suppress(DecodeError):
            answer = ExportTraceServiceResponse.FromString(response.content if response.ok else b"")
            if count := max(answer.partial_success.rejected_spans, 0):  # The protocol forbids sending these again.
                log.error("the receiver dropped spans: look in its log", count=count)
                self.rejected += count
                self._metrics.rejected_spans.inc(count)


def _endpoint(url: str) -> str:
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
    raise ItemfoldError("--otlp takes the URL of an OTLP/HTTP receiver, such as http://127.0.0.1:4318")
