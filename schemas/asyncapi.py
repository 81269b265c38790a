"""The AsyncAPI document: topics, keys and headers, as the operator sees them."""

from typing import get_args

from itemfold.kafka.connection import Connection
from itemfold.kafka.headers import MAX_TRACE_HEADER_BYTES
from itemfold.kafka.topics import RAW, topic_settings
from itemfold.wire.records import Direction
from schemas.json_schema import EVENTS

KAFKA_BINDING = {"bindingVersion": "0.5.0"}

PURPOSES = {
    RAW: "JSON-RPC messages of Codex App Servers and their harness, exactly as on the wire.",
    "items": "Each session's history, with echoes dropped, under public ids.",
    "identities": "What each public id stands for.",
    "activity": "Lifecycle messages under public ids, for UIs and tool executors.",
    "results": "What became of each tool result, and the reply to send to the server.",
    "dead-letters": "Records that could not be used.",
}


def _text(meaning, **rules):
    return {"type": "string", "description": meaning, **rules}


TRACE_HEADERS = dict.fromkeys(
    ("traceparent", "tracestate"),
    _text(f"W3C Trace Context. Copied from an input record to its outputs, up to {MAX_TRACE_HEADER_BYTES} bytes."),
)
INPUT_HEADERS = {
    "direction": _text("Who sent the message. Without it, a reply's shape decides.", enum=list(get_args(Direction))),
    "connection": _text("A name for one server process."),
    "sequence": _text(
        (
            "Counts up within a connection. A record whose sequence the open session has seen is ignored as a "
            "redelivery. One that comes late is still taken."
        ),
        pattern="^[0-9]+$",
    ),
    "previous": _text(
        "The session's record before this one, as `SEQUENCE`, `SEQUENCE@CONNECTION` or `none`. It lets the "
        "operator notice a lost record. It skips deltas, labels and tool results, whose loss changes no history."
    ),
    "labels": _text(
        "Whose the record is, as a JSON object. The session gains these labels. If they belong to another owner "
        "than the session's, the record goes to a session of its own. A session can have 32 labels, with keys of "
        "up to 64 letters, digits and `_./-`, and values of up to 256 characters."
    ),
}
CLOUDEVENTS_HEADERS = {
    "ce_specversion": _text("With --cloudevents. The version of CloudEvents.", const="1.0"),
    "ce_id": _text("With --cloudevents. Unique within its source."),
    "ce_source": _text("With --cloudevents. `/itemfold/`, then the namespace."),
    "ce_type": _text("With --cloudevents. `itemfold.`, then the event's type."),
    "ce_subject": _text("With --cloudevents. The session, percent-encoded if it is not printable."),
    "ce_time": _text("With --cloudevents. The event's time, where it has one.", format="date-time"),
    "content-type": _text("With --cloudevents. The type of the value.", const="application/json"),
}


def _trait(key, headers):
    return {
        "headers": {"type": "object", "description": "All are optional, and UTF-8 text.", "properties": headers},
        "bindings": {"kafka": {"key": _text(key), **KAFKA_BINDING}},
    }


def _message(name, payload, trait):
    return {"name": name, "payload": {"$ref": payload}, "traits": [{"$ref": f"#/components/messageTraits/{trait}"}]}


def _messages(topic):
    if topic == RAW:
        return {"message": _message("message", "./raw.schema.json", "input")}
    return {
        event.__name__: _message(
            event.__struct_config__.tag, f"./{topic}.schema.json#/definitions/{event.__name__}", "output"
        )
        for event in EVENTS[topic]
    }


def _channel(topic):
    settings = topic_settings(topic)
    configuration = {
        "cleanup.policy": [settings["cleanup.policy"]],
        "max.message.bytes": int(settings["max.message.bytes"]),
    }
    return {
        "address": f"{{prefix}}.{topic}",
        "description": PURPOSES[topic],
        "parameters": {"prefix": {"$ref": "#/components/parameters/prefix"}},
        "messages": _messages(topic),
        "bindings": {"kafka": {"topicConfiguration": configuration, **KAFKA_BINDING}},
    }


def _operations():
    group = _text("The prefix, then `.operator`.", pattern=r"\.operator$")
    receive = {
        "action": "receive",
        "channel": {"$ref": f"#/channels/{RAW}"},
        "bindings": {"kafka": {"groupId": group, **KAFKA_BINDING}},
    }
    sends = {f"send-{topic}": {"action": "send", "channel": {"$ref": f"#/channels/{topic}"}} for topic in EVENTS}
    return {f"receive-{RAW}": receive, **sends}


def document():
    return {
        "asyncapi": "3.1.0",
        "info": {
            "title": "itemfold",
            "version": "1",
            "description": "Outputs are written in transactions: read them with isolation.level=read_committed. "
            "Each goes to the partition number of its input.",
        },
        "defaultContentType": "application/json",
        "servers": {"kafka": {"host": Connection.bootstrap_servers, "protocol": "kafka"}},
        "channels": {topic: _channel(topic) for topic in (RAW, *EVENTS)},
        "operations": _operations(),
        "components": {
            "parameters": {"prefix": {"description": "The value of --prefix.", "default": Connection.prefix}},
            "messageTraits": {
                "input": _trait("The session id. Partition by murmur2.", INPUT_HEADERS | TRACE_HEADERS),
                "output": _trait("The session id. A dead letter may have none.", TRACE_HEADERS | CLOUDEVENTS_HEADERS),
            },
        },
    }
