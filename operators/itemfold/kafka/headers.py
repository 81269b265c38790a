"""Record headers: the ones that input may carry, and the ones that outputs get."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from aiokafka import ConsumerRecord

from itemfold.wire.events import DeadLetter, Event, Topic
from itemfold.wire.records import Defect, Record

Headers = list[tuple[str, bytes]]

MAX_TRACE_HEADER_BYTES = 1024
_TRACE_HEADERS = ("traceparent", "tracestate")
_UNIX_EPOCH = datetime.fromtimestamp(0, UTC)


def as_record(message: ConsumerRecord) -> Record:
    timestamp = message.timestamp if message.timestamp >= 0 else None
    record = Record(None, message.value, message.offset, timestamp, message.topic, message.partition)
    try:
        record.session = message.key.decode() if message.key else None
        if message.headers:
            _read_headers(record, message.headers)
    except UnicodeDecodeError:
        record.defect = Defect("invalid_utf8", "the key or a header is not UTF-8")
    return record


def _read_headers(record: Record, headers: Sequence[tuple[str, bytes | None]]) -> None:
    for name, value in headers:
        if not value:
            continue
        if name == "connection":
            record.connection = value.decode()
        elif name == "direction" and value in (b"client", b"server"):
            record.direction = value.decode()
        elif name == "sequence" and value.isdigit() and len(value) < 20:
            record.sequence = int(value)
        elif name in ("direction", "sequence"):
            record.defect = Defect("wrong_shape", "`direction` is client or server, and `sequence` a decimal number")


def trace_headers(message: ConsumerRecord) -> Headers:
    found = {name: value for name, value in message.headers if name in _TRACE_HEADERS}
    return [(name, value) for name, value in found.items() if value and len(value) <= MAX_TRACE_HEADER_BYTES]


def cloudevent_headers(source: str, topic: Topic, event: Event) -> Headers:
    """Binary mode: the value stays the event's own JSON."""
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
