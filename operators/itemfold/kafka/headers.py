"""Record headers: the ones that input may carry, and the ones that outputs get."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from urllib.parse import quote

import msgspec

from itemfold.kafka.client.reading import FetchedRecord
from itemfold.kafka.client.writing import Headers
from itemfold.wire.events import DeadLetter, Event, Topic
from itemfold.wire.labels import LabelValue, checked_labels
from itemfold.wire.records import Defect, Record

MAX_TRACE_HEADER_BYTES = 1024
_TRACE_HEADERS = ("traceparent", "tracestate")
_DIRECTIONS = {b"client": "client", b"server": "server"}
_BAD_HEADER = Defect(
    "wrong_shape", "`direction` is client or server, `sequence` a decimal number, and `labels` a JSON object of labels"
)
_UNIX_EPOCH = datetime.fromtimestamp(0, UTC)


def read_message(message: FetchedRecord, topic: str, partition: int) -> tuple[Record, Headers]:
    """Return the record, and the trace headers that its outputs carry."""
    timestamp, trace = message.timestamp, {}
    if timestamp is not None and timestamp < 0:
        timestamp = None
    record = Record(None, message.value, message.offset, timestamp, topic, partition)
    try:
        if key := message.key:
            record.session = key.decode()
        for name, value in message.headers:
            if not value:
                name.encode()
            elif name == "direction" and value in _DIRECTIONS:
                record.direction = _DIRECTIONS[value]
            elif name == "connection":
                record.connection = value.decode()
            elif name == "sequence" and value.isdigit() and len(value) < 20:
                record.sequence = int(value)
            elif name == "previous":
                record.previous = value.decode()
            elif name == "labels" and (labels := _labels(value)) is not None:
                record.labels = labels
            elif name in ("direction", "sequence", "labels"):
                record.defect = _BAD_HEADER
            elif name in _TRACE_HEADERS and len(value) <= MAX_TRACE_HEADER_BYTES:
                trace[name] = value
            else:
                name.encode()  # A name that was not UTF-8 cannot be encoded again.
    except UnicodeError:
        record.defect = Defect("invalid_utf8", "the key or a header is not UTF-8")
    return record, list(trace.items()) if trace else []


@lru_cache(maxsize=4096)
def _labels(header: bytes) -> dict[str, str] | None:
    try:
        return checked_labels(msgspec.json.decode(header, type=dict[str, LabelValue]))
    except ValueError:
        return None


def cloudevent_headers(source: str, topic: Topic, event: Event) -> Headers:
    """Return an event's CloudEvents headers. Binary mode: the value stays the event's own JSON."""
    if isinstance(event, DeadLetter):
        event_id = f"{topic}-{event.source.partition}-{event.source.offset}-{event.time_ms}"
    else:
        event_id = f"{topic}-{event.epoch}-{event.seq}"
    attributes = {
        "ce_specversion": "1.0",
        "ce_id": event_id,
        "ce_source": source,
        "ce_type": f"itemfold.{event.__struct_config__.tag}",
        "content-type": "application/json",
    }
    if event.session:
        # CloudEvents strings may not hold control characters.
        attributes["ce_subject"] = event.session if event.session.isprintable() else quote(event.session)
    if event.time_ms is not None:
        with suppress(OverflowError):
            time = _UNIX_EPOCH + timedelta(milliseconds=event.time_ms)
            attributes["ce_time"] = time.isoformat(timespec="milliseconds")
    return [(name, value.encode()) for name, value in attributes.items()]
