"""When two copies of an item are the same, and what becomes of one that is not."""

import json

import pytest

from itemfold import encode
from tests.cache.stories import assistant, call, output, reasoning, user
from tests.core.ledger import METADATA


def text_with(**fields):
    return assistant("hi", id="msg_1") | {"content": [{"type": "output_text", "text": "hi", **fields}]}


def tools(**parameters):
    return {"type": "tool_search_output", "call_id": "c", "tools": [{"name": "t", "parameters": parameters}]}


HI, THOUGHT = text_with(), reasoning("rs_1")
SAME = {
    "key order": (HI, dict(reversed(HI.items())), "identical"),
    "arguments' spelling": (call("c", '{"a":"é","b":[1]}'), call("c", '{"b": [ 1 ], "a": "\\u00e9"}'), "identical"),
    "a number's spelling": (call("c", '{"a":100,"b":0.10}'), call("c", '{"a":1e2,"b":0.1}'), "identical"),
    "absent becomes null": (THOUGHT, THOUGHT | {"content": None}, "null_or_absent"),
    "empty becomes absent": (THOUGHT | {"content": []}, THOUGHT, "null_or_absent"),
    "null inside a part": (HI, text_with(logprobs=None), "null_or_absent"),
    "a new stamp": (HI | {METADATA: {"turn_id": "a"}}, HI | {METADATA: {"turn_id": "b"}}, "restamped"),
    "the id stripped": (HI, assistant("hi"), "restamped"),
    "status stripped": (HI | {"status": "completed"}, HI, "stripped_fields"),
    "phase stripped": (HI | {"phase": "final_answer"}, HI, "stripped_fields"),
    "annotations stripped": (text_with(annotations=[{"url": "u"}]), HI, "stripped_fields"),
    "logprobs stripped": (text_with(logprobs=[{"logprob": -0.5}]), HI, "stripped_fields"),
}
DIFFERENT = {
    "text": (HI, assistant("hi ", id="msg_1")),
    "another status": (HI | {"status": "incomplete"}, HI | {"status": "completed"}),
    "a phase gained": (HI, HI | {"phase": "commentary"}),
    "annotations gained": (HI, text_with(annotations=[{"url": "u"}])),
    "an unknown field": (HI, HI | {"mood": "fine"}),
    "empty text is not absent": (HI, HI | {"note": ""}),
    "false is not absent": (HI, HI | {"end_turn": False}),
    "a null in arguments": (call("c", '{"a":null}'), call("c", "{}")),
    "an empty list in arguments": (call("c", {"a": []}), call("c", {})),
    "a status in arguments": (call("c", '{"status":"open"}'), call("c", "{}")),
    "an id in arguments": (call("c", '{"id":1}'), call("c", '{"id":2}')),
    "true is not 1": (call("c", '{"a":true}'), call("c", '{"a":1}')),
    "digits past a float's": (call("c", '{"a":0.10000000000000000001}'), call("c", '{"a":0.1}')),
    "a huge integer": (call("c", f'{{"a":{2**80}}}'), call("c", f'{{"a":{2**80 + 1}}}')),
    "arguments that are not JSON": (call("c", "{a"), call("c", "{ a")),
    "JSON in an output's text": (output("c", '{"a":1}', id="fco_1"), output("c", '{"a": 1}', id="fco_1")),
    "a null in a tool's schema": (tools(default=None) | {"id": "t"}, tools() | {"id": "t"}),
}


@pytest.mark.parametrize(("first", "later", "reason"), SAME.values(), ids=SAME)
def test_a_copy_that_differs_only_in_encoding_is_an_echo(chat, first, later, reason):
    chat.play(first)
    chat.rebuild(later)

    assert (chat.verdicts[-1], chat.echoes) == ("echo", [reason])
    assert chat.history == [{key: value for key, value in first.items() if key != METADATA}]


@pytest.mark.parametrize(("first", "later"), DIFFERENT.values(), ids=DIFFERENT)
def test_any_other_difference_is_a_revision_in_the_same_place(chat, first, later):
    chat.play(first, user("next"))
    chat.rebuild(later, user("next"))

    assert chat.history == [later, user("next")]
    assert chat.of("item.revised", "item_id") == chat.of("item.added", "item_id")[:1]


def test_a_revised_item_is_compared_by_its_new_content(chat):
    chat.play(assistant("draft", id="msg_1"), assistant("final", id="msg_1"))
    chat.rebuild(assistant("final"))

    assert (chat.history, chat.of("item.revised", "revision")) == ([assistant("final", id="msg_1")], [1])


def test_unknown_types_and_values_pass_through_as_they_were_spelled(chat):
    item = (
        b'{"type":"hologram","depth":1.10,"big":123456789012345678901234567890,"far":1e999,"none":null,"in":{"id":"x"}}'
    )
    chat.fold(b'{"method":"harness/item","params":{"item":%s}}' % item)

    ((_, event),) = [pair for pair in type(chat.folder)().fold(chat.records[0]).events if pair[0] == "items"]
    assert encode(event.item) == item
    assert chat.history == [json.loads(item)]
