"""The committed schemas against the structs, real inputs and real outputs."""

import json
from functools import cache

import msgspec
import pytest
from jsonschema import Draft7Validator
from referencing import Registry, Resource

from itemfold import Folder, Record, Settings
from itemfold.capture.files import read_records
from itemfold.wire.codex.messages import PARAMS
from schemas.generate import FOLDER, files
from schemas.json_schema import EVENTS, may_be_absent
from tests.core.chat import FOUND
from tests.support.deployment import RECORDINGS

ERASING = Settings(erase_with_last_thread=True)


@cache
def validator(name):
    def load(file):
        return json.loads((FOLDER / file).read_text())

    registry = Registry().with_resource("raw.schema.json", Resource.from_contents(load("raw.schema.json")))
    Draft7Validator.check_schema(load(f"{name}.schema.json"))
    return Draft7Validator(load(f"{name}.schema.json"), registry=registry)


def what_recordings_lack():
    """A session with the messages and events that no recording has. Each answer needs an earlier event."""
    folder, item = Folder(ERASING), {"type": "message", "role": "user", "content": []}

    def send(method, request_id=None, place=None, **params):
        message = {"method": method, "params": params} | ({} if request_id is None else {"id": request_id})
        message |= {"rollout": place} if place else {}
        exchanges.append((message, folder.fold(Record("chat", json.dumps(message).encode())).events))
        return exchanges[-1][1]

    exchanges = []
    send("turn/started", threadId="t", turn={"id": "u"})
    asked = send("item/tool/call", 0, threadId="t", turnId="u", callId="call_0", tool="lookup", arguments={})
    for _ in ("accepted", "rejected"):
        send("harness/toolResult", callId=dict(asked)["activity"].params["callId"], result=FOUND)
    send("harness/labels", labels={"tenant": "acme"})
    send("tap/serviceTiers", threadId="t", models={"other": ["priority"]})
    send("thread/sample", 3, threadId="t", model="other")
    send("model/rerouted", threadId="t", toModel="other")
    send("thread/name/updated", threadId="t", threadName="Mine")
    send("serverRequest/resolved", threadId="t", requestId=0)
    send("thread/settings/updated", threadId="t", threadSettings={"model": "other"})
    send("rollout/following", threadId="t", found=False)
    send("item/completed", threadId="t", turnId="u", item={"type": "userMessage", "id": "v"})
    place = {"by": "backfill", "turn": "u"}
    send("rawResponseItem/completed", place=place, threadId="t", turnId="u", item=item)
    send("rollout/compacted", place=place | {"index": 1}, threadId="t", items=[item])
    send("rollout/caughtUp", place=place | {"index": 1}, threadId="t")
    send("rollout/chunk", threadId="t", turnId="u", after="", digest="0" * 32, lines=[["{}"]])
    send("tap/barrier", id="b")
    send("harness/item", item=item)
    send("harness/historyReplaced", items=[item])
    send("thread/fork", 1, threadId="t")
    send("thread/rollback", 2, threadId="t", numTurns=1)
    send("thread/reverted", threadId="t")
    send("thread/closed", threadId="t")
    send("thread/deleted", threadId="another")
    send("harness/sessionClosed")
    send("harness/sessionErased", labels={"tenant": "acme"}, epochs=["earlier"])
    send("rawResponse/completed", threadId="t", turnId="u", usage={"totalTokens": 1})
    return exchanges


@pytest.fixture(scope="module")
def exchanges():
    """Each input message, and the events that the core made of it."""
    folder = Folder()
    records = read_records(sorted(RECORDINGS.glob("*.jsonl")))
    return [(json.loads(record.value), folder.fold(record).events) for record in records] + what_recordings_lack()


@pytest.fixture(scope="module")
def outputs(exchanges):
    dead = [Folder().fold(Record(session, value)).events for session, value in [("chat", b"{\xff"), (None, None)]]
    batches = [*(events for _, events in exchanges), *dead]
    return [(topic, json.loads(msgspec.json.encode(event))) for events in batches for topic, event in events]


def outline(value):
    """A value's keys and types. Validation is slow, so one value of each outline stands for the rest."""
    if isinstance(value, dict):
        return tuple((key, outline(inner)) for key, inner in value.items())
    return tuple(map(outline, value[:1])) if isinstance(value, list) else type(value)


def test_the_committed_files_are_what_the_structs_give():
    committed = {file.name: file.read_text(encoding="utf-8") for file in FOLDER.glob("*.json")}

    assert committed == files(), "run `python -m schemas.generate`"


def test_every_type_of_event_is_emitted_and_valid(outputs):
    words = ("type", "reason", "class", "origin", "kind", "status")
    unlike = {(topic, *map(event.get, words), outline(event)): (topic, event) for topic, event in outputs}
    for topic, event in unlike.values():
        validator(topic).validate(event)

    published = {(topic, event.__struct_config__.tag) for topic, events in EVENTS.items() for event in events}
    assert {(topic, event["type"]) for topic, event in outputs} == published


def test_an_event_may_gain_a_field_but_not_lose_one(outputs):
    for topic, event in {event["type"]: (topic, event) for topic, event in outputs}.values():
        assert validator(topic).is_valid(event | {"added_later": 1})
        assert not validator(topic).is_valid(event | {"v": 2})
        for field in event.keys() - may_be_absent(topic, event["type"].title().replace(".", "")):
            assert not validator(topic).is_valid({key: event[key] for key in event if key != field}), field


def test_every_method_is_sent_and_valid_bare_or_in_a_line(exchanges):
    for message in {(message.get("method"), outline(message)): message for message, _ in exchanges}.values():
        validator("line").validate(message)
        validator("line").validate({"session": "chat", "message": message, "direction": "server", "sequence": 1})

    assert {message.get("method") for message, _ in exchanges} >= set(PARAMS)
    assert not validator("line").is_valid({"session": "chat", "message": {"method": "harness/item"}})
    assert not validator("line").is_valid({"message": {"method": "initialized"}, "direction": "sideways"})


def damaged(value, depth):
    """Copies of a value with one field removed, or of a wrong type."""
    if isinstance(value, list) and value:
        yield from ([first, *value[1:]] for first in damaged(value[0], depth))
    if isinstance(value, dict) and depth:
        for key, inner in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: wrong} for wrong in (True, *damaged(inner, depth - 1)))


def test_the_schema_refuses_exactly_the_messages_that_the_core_rejects(exchanges):
    samples = {message.get("method"): message for message, _ in exchanges}
    verdicts = set()
    for method in (*PARAMS, "item/tool/call", None):
        for message in damaged(samples[method], 3):
            verdict = Folder(ERASING).fold(Record("chat", json.dumps(message).encode())).verdict
            verdicts.add(verdict)
            assert validator("raw").is_valid(message) == (verdict != "rejected"), message

    assert verdicts >= {"rejected", "emitted"}
