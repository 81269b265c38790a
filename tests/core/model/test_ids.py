"""Frozen vectors. If one of these changes, every deployment's public ids change with it."""

import hashlib

import pytest

from itemfold import Settings
from tests.cache.stories import call
from tests.core.chat import Chat

FIRST = b'{"method":"thread/started","params":{"thread":{"id":"thread-1"}}}'


def opened(settings=None, value=FIRST, **place):
    chat = Chat(settings)
    chat.fold(value, **{"offset": 7, "timestamp_ms": 1_700_000_000_000} | place)
    return chat


def test_the_epoch_and_each_kind_of_id_are_frozen():
    chat = opened()
    chat.start_turn(call("call_0", id="fc_0"))
    chat.show("plan", "plan-1")
    chat.end_response("resp_0")

    assert set(chat.of("identity.assigned", "epoch")) == {"6129be90708804fe1332619e88bba682"}
    assert [(event["kind"], event["public_id"]) for event in chat.of("identity.assigned")] == [
        ("thread", "43edebcb-3a6d-83b7-b2be-3827537d5b85"),
        ("turn", "fd9c1015-ed68-8076-a94d-07eaf487d850"),
        ("call", "e4f9ee90-fc43-82a6-aaa6-bcffee084f5f"),
        ("item", "ba259086-c9a4-8804-a89f-7a59a8648bac"),
        ("item", "ed7eb683-91f0-84bc-a0bf-c34cad425ec0"),
        ("response", "03a37fdb-105a-8101-afcb-5c89266cc8de"),
    ]


def test_the_epoch_is_a_hash_of_the_namespace_session_place_and_bytes():
    expected = hashlib.sha256(b'["default","chat",7,1700000000000]' + FIRST).hexdigest()[:32]
    assert opened().events[0]["epoch"] == expected


@pytest.mark.parametrize(
    "change",
    [
        {"settings": Settings(namespace="other")},
        {"session": "other"},
        {"offset": 8},
        {"timestamp_ms": None},
        {"value": FIRST + b" "},
    ],
)
def test_each_of_them_changes_the_ids(change):
    assert opened(**change).events[0]["public_id"] != opened().events[0]["public_id"]


def test_two_inputs_that_begin_alike_never_give_one_id_to_different_items():
    one, other = opened(), opened()
    one.play(call("call_0", "A"))
    other.play(call("call_0", "B"))
    assert one.of("item.added", "item_id") != other.of("item.added", "item_id")
