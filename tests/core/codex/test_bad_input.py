"""Bad input becomes a dead letter, and changes nothing else."""

import base64
import json

import pytest

from itemfold import Settings
from tests.cache.stories import call, user
from tests.capture.support import notification, raw_item
from tests.core.chat import Chat

GOOD = user("good")


def raw(item):
    return notification("rawResponseItem/completed", turnId="turn", item=item)


def nested(levels):
    """A message that is this many levels deep."""
    return b'{"method":"harness/item","params":{"item":{"type":"t","x":%s}}}' % (
        b"[" * (levels - 3) + b"]" * (levels - 3)
    )


BAD = {
    "cut short": (b'{"method":', "invalid_json"),
    "empty": (b"", "invalid_json"),
    "NaN": (b'{"method":"x","params":NaN}', "invalid_json"),
    "two messages": (b"{}{}", "invalid_json"),
    "Latin-1": (b'{"method":"caf\xe9"}', "invalid_utf8"),
    "an encoded surrogate": (b'{"method":"\xed\xa0\x80"}', "invalid_utf8"),
    "a high surrogate": (rb'{"method":"\ud800"}', "lone_surrogate"),
    "a low surrogate": (rb'{"method":"a\udc00b"}', "lone_surrogate"),
    "no value": (None, "null_value"),
    "null": (b"null", "null_value"),
    "a list": (b"[]", "wrong_shape"),
    "neither request nor reply": ({}, "wrong_shape"),
    "a method that is a number": ({"method": 1}, "wrong_shape"),
    "a turn that is text": (notification("turn/started", turn="t"), "wrong_shape"),
    "an answer with no call": ({"method": "harness/toolResult", "params": {"result": 1}}, "wrong_shape"),
    "a long thread id": (notification("thread/closed", "t" * 1025), "wrong_shape"),
    "very deep": (b"[" * 100_000, "wrong_shape"),
    "very deep inside": (b'{"params":' + b"[" * 100_000, "too_deep"),
}


@pytest.mark.parametrize(("value", "reason"), BAD.values(), ids=BAD)
def test_a_bad_record_is_one_dead_letter_with_its_cause_place_and_bytes(chat, value, reason):
    chat.start_turn(GOOD)
    before = chat.saved

    (letter,) = chat.fold(value, source="raw", partition=3, offset=41)

    sent = chat.records[-1].value
    assert (letter["reason"], letter["session"], chat.saved) == (reason, "chat", before)
    assert letter["source"] == {"topic": "raw", "partition": 3, "offset": 41, "file": None, "line": None}
    assert base64.b64decode(letter["original"] or "") == (sent or b"")[:65536]
    assert (letter["size"], letter["truncated"]) == (len(sent or b""), len(sent or b"") > 65536)


@pytest.mark.parametrize("method", ["thread/inject_items", "harness/snapshot", "harness/historyReplaced"])
@pytest.mark.parametrize("bad", [None, {}, {"type": 1}, user("x", id=7), call(["c"]), user("x", id="i" * 1025)])
def test_one_bad_item_in_a_list_lets_none_of_it_in_and_marks_the_timeline(chat, method, bad):
    chat.play(GOOD)
    events = chat.fold(notification(method, chat.thread, items=[user("first"), bad]))

    assert [(event["type"], event["reason"]) for event in events] == [
        ("dead_letter", "wrong_shape"),
        ("timeline.incomplete", "dead_letter"),
    ]
    assert chat.history == [GOOD]


def test_a_broken_item_marks_the_timeline_of_its_own_thread(chat):
    chat.play(GOOD)
    fork = chat.new_thread(forkedFromId="thread-1")
    chat.fold(json.dumps(raw_item("cut", fork)).encode()[:-9])
    assert chat.of("timeline.incomplete", "timeline") == chat.of("timeline.started", "timeline")


def test_a_broken_item_marks_the_timeline_wherever_its_method_stands(chat):
    chat.fold({"params": {"item": {"method": "GET"}}, "method": "harness/item"})
    assert chat.of("timeline.incomplete", "reason") == ["dead_letter"]


def test_a_dead_letters_detail_never_quotes_the_conversation(chat):
    for value in (
        raw("secret"),
        raw(user("x", id=["secret"])),
        b'{"secret',
        notification("turn/started", turn="secret"),
    ):
        chat.fold(value)
    assert ["secret" in detail for detail in chat.of("dead_letter", "detail")] == [False] * 4


def test_the_limit_on_depth(chat):
    chat.fold(nested(200))
    chat.fold(nested(201))
    assert (len(chat.history), chat.of("dead_letter", "reason")) == (1, ["too_deep"])


def test_deep_json_inside_arguments_is_only_text(chat):
    chat.play(call("c", "[" * 5000 + "]" * 5000), call("d", '"\\ud800"'))
    assert len(chat.history) == 2


def test_the_limit_on_ids(chat):
    chat.fold(raw(user("x", id="i" * 1024)), session="s" * 1024)
    chat.fold(raw(GOOD), session="s" * 1025)
    chat.fold(raw(GOOD), connection="c" * 1025, sequence=0)
    chat.fold(raw(GOOD), connection="c", sequence=2**64)
    assert chat.verdicts == ["emitted", "rejected", "rejected", "rejected"]


def test_the_limit_on_a_records_size():
    value = json.dumps(raw(GOOD)).encode()
    chat = Chat(Settings(max_record_bytes=len(value)))
    chat.fold(value)
    chat.fold(value + b" ")
    assert (chat.history, chat.of("dead_letter", "reason")) == ([GOOD], ["too_large"])


def test_an_item_too_large_for_the_output_is_a_dead_letter_that_fits():
    chat = Chat(Settings(max_event_bytes=50_000))
    chat.inject(*[user("x" * 20_000)] * 5)
    letter, _ = chat.fold(raw(user("x" * 60_000)))
    assert (len(chat.history), letter["reason"], len(json.dumps(letter)) < 50_000) == (5, "output_too_large", True)


def test_activity_that_public_ids_would_make_too_large_is_a_dead_letter():
    chat = Chat(Settings(max_event_bytes=50_000))
    for count in (10, 2000):
        chat.notify("item/started", item={"type": "collabAgentToolCall", "receiverThreadIds": ["t"] * count})
    assert (chat.verdicts, chat.of("dead_letter", "reason")) == (["emitted", "rejected"], ["output_too_large"])
