"""Two owners who use one session id."""

import random
from collections import defaultdict

import pytest
from aiokafka.partitioner import murmur2

from itemfold import StoredFolder
from itemfold.wire.session_ids import diverted_id, requested_id
from tests.cache.stories import assistant, user
from tests.core.chat import USAGE, Chat

A, B = {"tenant": "a"}, {"tenant": "b"}


def converse(chat, text):
    chat.start_turn(user(text), assistant(text))
    chat.notify("item/agentMessage/delta", turnId=chat.turn, itemId="view", delta=text)
    chat.end_response(usage=USAGE)
    chat.end_turn()


def by_owner(chat):
    """What each tenant can read, and what each pays for."""
    owner = {event["epoch"]: event["labels"]["tenant"] for event in chat.of("session.labelled")}
    read = defaultdict(list)
    for event in chat.of("item.added"):
        read[owner.get(event["epoch"])].append(event["item"]["content"][0]["text"])
    paid = [event["labels"]["tenant"] for event in chat.of("response.completed")]
    return {tenant: texts[::2] for tenant, texts in read.items()}, paid


def test_the_second_tenant_gets_a_session_of_its_own_and_is_told(chat):
    threads = {}
    for labels, text in ((A, "a1"), (B, "b1"), (A, "a2"), (B, "b2")):
        chat.headers = {"labels": labels}
        chat.thread = threads[text[0]] = threads.get(text[0]) or chat.new_thread()
        converse(chat, text)

    assert by_owner(chat) == ({"a": ["a1", "a2"], "b": ["b1", "b2"]}, ["a", "b", "a", "b"])
    assert [(each["session"], each["reason"]) for each in chat.of("dead_letter")] == [
        (diverted_id("chat", B), "label_conflict")
    ]
    assert (chat.counts["diverted_sessions",], chat.of("timeline.incomplete")) == (1, [])


def sessions_of(chat):
    """The session that each prompt went to."""
    return {event["item"]["content"][0]["text"]: event["session"] for event in chat.of("item.added")}


def begin(chat, labels, connection, text):
    chat.headers = {"labels": labels, "connection": connection}
    chat.new_thread()
    converse(chat, text)
    return chat.thread


@pytest.mark.parametrize("connection", ["1", "2"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (A, {"org": "b"}),
        (A, None),
        (None, B),
        (A | {"env": "prod"}, {"env": "prod"}),
        (A | {"env": "prod"}, {"env": "prod", "org": "b"}),
    ],
)
def test_a_new_thread_whose_labels_do_not_name_the_owner_is_kept_apart(chat, first, second, connection):
    owners = [(first, "1", begin(chat, first, "1", "a1")), (second, connection, begin(chat, second, connection, "b1"))]
    for (labels, own, chat.thread), text in zip(owners, ("a2", "b2"), strict=True):
        chat.headers = {"labels": labels, "connection": own}
        converse(chat, text)
    begin(chat, second, "3", "b3")

    apart = diverted_id("chat", second or {})
    assert sessions_of(chat) == {"a1": "chat", "b1": apart, "a2": "chat", "b2": apart, "b3": apart}
    labelled = {event["session"]: event["labels"] for event in chat.of("session.labelled")}
    assert (labelled.get("chat"), labelled.get(apart)) == (first, second)


@pytest.mark.parametrize("first", [A, None])
def test_a_label_that_is_added_later_splits_nothing(chat, first):
    later = (first or {}) | {"user": "ann"}
    begin(chat, first, "1", "begun")
    chat.fold(
        {"method": "harness/labels", "params": {"labels": {"plan": "pro"}}}, labels={"plan": "pro"}, connection="b"
    )
    chat.headers = {"labels": later, "connection": "2"}
    converse(chat, "resumed with another label")
    begin(chat, first, "3", "rebuilt as it began")
    begin(chat, later, "4", "rebuilt as it went on")

    assert set(sessions_of(chat).values()) == {"chat"}
    assert chat.of("session.labelled", "labels")[-1] == later | {"plan": "pro"}


def test_a_thread_that_is_resumed_with_no_labels_stays_with_its_owner_and_so_do_its_branches(chat):
    thread = begin(chat, A, "1", "begun")
    chat.headers = {"connection": "2"}
    converse(chat, "resumed")
    chat.new_thread(forkedFromId=thread)
    converse(chat, "forked")
    assert set(sessions_of(chat).values()) == {"chat"}


def test_a_diverted_session_that_gains_a_label_stays_one_session(chat):
    begin(chat, A, "1", "a1")
    chat.headers = {"labels": {"org": "b"}, "connection": "2", "sequence": 0}
    chat.new_thread()
    chat.headers = {"labels": (more := {"org": "b", "user": "bob"}), "connection": "2"}
    chat.harness("labels", labels={"user": "bob"})
    converse(chat, "b1")
    assert sessions_of(chat)["b1"] == diverted_id("chat", {"org": "b"})
    assert chat.of("session.labelled", "labels") == [A, {"org": "b"}, more]


@pytest.mark.parametrize(("labels", "is_apart"), [({"org": "b"}, True), (None, True), (A, False)])
def test_a_tap_that_labels_only_with_a_message_joins_by_the_same_rule(chat, labels, is_apart):
    for own, connection in ((A, "1"), (labels, "2")):
        chat.headers = {"connection": connection}
        if own:
            chat.harness("labels", labels=own)
        chat.new_thread()
        converse(chat, connection)
    assert (sessions_of(chat)["2"] != "chat") == is_apart
    assert [event["labels"] for event in chat.of("session.labelled") if event["session"] == "chat"] == [A]


def test_a_diverted_session_outlives_the_first_and_then_nothing_is_left(chat):
    for labels, text in ((A, "a1"), (B, "b1")):
        chat.headers = {"labels": labels}
        converse(chat, text)
    chat.fold({"method": "harness/sessionClosed"}, labels=A)
    converse(chat, "b2")
    assert len({event["epoch"] for event in chat.of("item.added")[2:]}) == 1
    chat.harness("sessionClosed")
    assert list(chat.saved) == [b"checkpoint"]


def test_a_session_that_is_closed_and_goes_on_has_its_labels_again(chat):
    chat.headers = {"labels": A}
    converse(chat, "a1")
    chat.fold({"method": "harness/sessionClosed"}, labels=None)
    converse(chat, "a2")
    assert by_owner(chat) == ({"a": ["a1", "a2"]}, ["a", "a"])


@pytest.mark.parametrize("connections", [("1", "2"), ("1", "1"), (None, None)])
def test_a_publisher_that_labels_only_with_a_message_is_kept_apart_too(chat, connections):
    threads = {}
    for labels, connection, text in zip((A, B) * 2, connections * 2, ("a1", "b1", "a2", "b2"), strict=True):
        chat.headers = {"connection": connection}
        if text[0] not in threads:
            chat.harness("labels", labels=labels)
        chat.thread = threads[text[0]] = threads.get(text[0]) or chat.new_thread()
        converse(chat, text)
    assert by_owner(chat) == ({"a": ["a1", "a2"], "b": ["b1", "b2"]}, ["a", "b", "a", "b"])


def test_a_rollout_does_not_tell_one_tenant_the_turns_of_another(chat):
    chat.headers = {"labels": A}
    converse(chat, "secret")
    chat.headers = {"labels": B}
    params = {"threadId": chat.thread, "turnId": chat.turn, "item": user("secret")}
    events = chat.fold(
        {"method": "rawResponseItem/completed", "params": params, "rollout": {"by": "catch_up", "turn": chat.turn}}
    )
    converse(chat, "b1")
    assert by_owner(chat)[0] == {"a": ["secret"], "b": ["b1"]}
    assert [event["session"] for event in chat.of("timeline.incomplete")] == [diverted_id("chat", B)]
    assert "secret" not in str(events) + str(
        [event.original for _, event in chat.emitted if hasattr(event, "original")]
    )


def test_numbers_are_labels_and_what_is_none_is_refused(chat):
    chat.harness("labels", labels={"user": 4711, "share": 0.5, "trial": True})
    chat.fold({"method": "harness/item", "params": {"item": user("hi")}}, labels={"a b": "c"})
    assert chat.of("session.labelled", "labels") == [{"share": "0.5", "trial": "true", "user": "4711"}]
    assert (chat.of("dead_letter", "reason"), chat.history) == (["wrong_shape"], [])


@pytest.mark.parametrize("session", ["a", "ab", "abc", "chat", "émile-1", "x" * 1024])
def test_a_diverted_id_is_on_the_partition_of_the_id_that_was_asked_for(session):
    diverted = diverted_id(session, B)
    assert (murmur2(diverted.encode()), requested_id(diverted)) == (murmur2(session.encode()), session)
    assert diverted != diverted_id(session, A)


@pytest.mark.parametrize("seed", range(20))
def test_tenants_who_reuse_close_and_erase_ids_never_see_each_other(seed):
    rng = random.Random(seed)
    folder = StoredFolder(cache_rows=rng.choice([1, 10_000]))
    chat, said, erased = Chat(folder=folder, restoring=seed < 4), defaultdict(list), set()
    for step in range(30):
        tenant, chat.session = rng.choice("abc"), rng.choice(["x", "y"])
        chat.headers, chat.thread = {"labels": {"tenant": tenant}}, f"{tenant} {chat.session}"
        if (roll := rng.random()) < 0.2:
            chat.harness("sessionClosed")
        elif roll < 0.25:
            erased.add(chat.thread)
            for session in (chat.session, diverted_id(chat.session, chat.headers["labels"])):
                erasure = {"method": "harness/sessionErased", "params": chat.headers}
                chat.fold(erasure, session=session, labels=None)
        else:
            converse(chat, f"{tenant}{step}")
            said[tenant] += [] if chat.thread in erased else [f"{tenant}{step}"]
    read, paid = by_owner(chat)
    assert read == {tenant: texts for tenant, texts in said.items() if texts}
    assert sorted(paid) == sorted(text[0] for texts in said.values() for text in texts)
    folder.close()
