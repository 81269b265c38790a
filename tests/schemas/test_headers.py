"""The operator's headers and values on a real broker, as another client reads them."""

import json
from datetime import UTC, datetime

import jsonschema
from cloudevents.core.bindings.kafka import KafkaMessage, from_binary_event

from schemas.generate import FOLDER
from tests.schemas.test_json_schema import validator

SESSION = "chat/会話 1"
TIME = datetime.now(UTC).replace(microsecond=125_000)
TOPICS = ("items", "identities", "activity", "results", "dead-letters")
TRAIT = json.loads((FOLDER / "asyncapi.json").read_text())["components"]["messageTraits"]["output"]

MESSAGES = [
    {"method": "turn/started", "params": {"threadId": "t", "turn": {"id": "u"}}},
    {"method": "harness/item", "params": {"item": {"type": "message", "role": "user", "content": []}}},
    {"method": "harness/toolResult", "params": {"callId": "unheard-of", "result": {}}},
    b"not JSON",
    {"method": "harness/sessionClosed"},
]


def outputs(deployment, records, *flags):
    """Each output record with its topic and headers, once it has been checked against the published schemas."""
    deployment.create_topics().produce(records)
    deployment.start_operator(*flags).ready()
    deployment.drain()
    found = [
        (record.topic().split(".")[-1], record, dict(record.headers() or ())) for record in deployment.read(*TOPICS)
    ]
    for topic, record, headers in found:
        validator(topic).validate(json.loads(record.value()))
        text = {name: value.decode() for name, value in headers.items()}
        jsonschema.validate(text, TRAIT["headers"] | {"additionalProperties": False})
    assert {topic for topic, _, _ in found} == set(TOPICS)
    return found


def test_each_output_carries_the_trace_of_its_own_input(deployment):
    start = int(TIME.timestamp() * 1000)
    traces = [{"traceparent": f"00-{n + 1:032x}-{n + 1:016x}-01".encode(), "tracestate": b"a=%d" % n} for n in range(4)]
    traces.append({})
    records = [
        (SESSION, message, {"timestamp": start + number, "headers": trace | {"authorization": b"not passed on"}})
        for number, (message, trace) in enumerate(zip(MESSAGES, traces, strict=True))
    ]

    causes = set()
    for _, record, headers in outputs(deployment, records):
        cause = json.loads(record.value())["time_ms"] - start
        assert headers == traces[cause]
        causes.add(cause)
    assert causes == set(range(len(MESSAGES)))


def test_the_cloudevents_sdk_accepts_every_output(deployment):
    stamp = {"timestamp": round(TIME.timestamp() * 1000)}
    records = [*((SESSION, message, stamp) for message in MESSAGES), (None, b"no session", stamp)]

    identities = []
    for _, record, headers in outputs(deployment, records, "--cloudevents"):
        # The SDK makes up an id or a version that is missing.
        assert {"ce_specversion", "ce_id", "ce_source", "ce_type"} <= set(headers)
        event, value = (
            from_binary_event(KafkaMessage(headers, record.key(), record.value())),
            json.loads(record.value()),
        )
        assert (event.get_data(), event.get_datacontenttype()) == (value, "application/json")
        assert (event.get_subject(), event.get_time()) == (value["session"], TIME)
        assert event.get_type() == f"itemfold.{value['type']}"
        identities.append((event.get_source(), event.get_id()))
    assert len(set(identities)) == len(identities)
