"""Erasing is not closing."""

from contextlib import closing

import pytest

from itemfold import Record, Settings, StoredFolder
from itemfold.state.erasures import DAY_MS
from tests.cache.stories import user
from tests.cli.support import lines
from tests.core.chat import USAGE, Chat, merge

EVERY_TOPIC = ["activity", "items", "identities", "results", "dead-letters"]


def told(chat):
    """The topics that have heard of an erasure, in order."""
    reasons = (
        (topic, getattr(event, "params", {}).get("reason") or getattr(event, "reason", None))
        for topic, event in chat.emitted
    )
    return [topic for topic, reason in reasons if reason == "erased"]


@pytest.mark.parametrize("before", ["open", "closed", "only labelled", "never seen"])
def test_every_topic_hears_and_nothing_of_the_session_is_kept_or_taken(chat, before):
    if before != "never seen":
        chat.harness("labels", labels={"user": "ann"})
    if before in ("open", "closed"):
        chat.start_turn(user("hi"))
        chat.inject(user("waits for its echo"))
    if before == "closed":
        chat.harness("sessionClosed")

    chat.harness("sessionErased")
    heard = len(chat.events)
    chat.play(user("hi"))
    chat.harness("labels", labels={"user": "ann"})
    chat.fold(b'{"method": "rawResponseItem/completed", "params": {"cut short')
    chat.fold(b'{"params": {"threadId": "chat", "cut short', session=None)
    chat.fold({"method": "harness/item", "params": {"threadId": "chat", "item": user("hi")}}, session=None)

    assert (told(chat), chat.events[heard:], chat.counts["erased_records",]) == (EVERY_TOPIC, [], 7)
    assert set(chat.gauges.values()) == {0}
    assert not [
        word for word in (b"chat", b"ann", b"echo") if any(word in key + value for key, value in chat.saved.items())
    ]


def test_it_is_announced_again_when_asked_and_when_blobs_have_been_stored(chat):
    for _ in range(2):
        chat.harness("sessionErased")
    chat.fold({"method": "harness/item", "params": {"item": user('"blobs" harness/sessionErased')}})
    chat.fold({"method": "harness/item", "params": {"item": user("a reference")}, "blobs": True})
    assert told(chat) == EVERY_TOPIC * 3


@pytest.mark.parametrize("timestamp_ms", [None, 1000 * DAY_MS])
def test_it_is_remembered_for_its_time_and_then_forgotten(timestamp_ms):
    def verdict_on(day):
        for _ in range(3):
            folder.advance_time(day * DAY_MS)
        return folder.fold(Record("chat", lines({"method": "harness/item", "params": {"item": user("hi")}}))).verdict

    with closing(StoredFolder()) as folder:
        folder.fold(Record("chat", lines({"method": "harness/sessionErased"}), timestamp_ms=timestamp_ms))
        assert [verdict_on(day) for day in (1000, 1400, 1402)] == ["ignored", "ignored", "emitted"]
        assert not [key for key in merge({}, folder.take_changes()) if key.startswith(b"e")]


@pytest.mark.parametrize("asked_for", [True, False])
def test_deleting_threads_erases_only_with_the_last_and_only_where_asked_for(asked_for):
    chat = Chat(Settings(erase_with_last_thread=asked_for))
    chat.play(user("hi"))
    chat.rebuild(user("hi"))
    for thread in ("thread-1", "another session's"):
        chat.notify("thread/deleted", threadId=thread)
    assert told(chat) == []
    chat.notify("thread/deleted")
    assert told(chat) == (EVERY_TOPIC if asked_for else [])


A, B = {"tenant": "a", "user": "ann"}, {"tenant": "b"}


def as_tenant(chat, labels):
    chat.headers = {"labels": labels}
    chat.new_thread()


def erase_by(chat, labels, **params):
    return chat.fold({"method": "harness/sessionErased", "params": {"labels": labels, **params}}, labels=None)


def said(chat):
    return [event["item"]["content"][0]["text"] for event in chat.of("item.added")]


def test_erasing_by_label_spares_the_tenant_who_has_reused_the_id(chat):
    as_tenant(chat, A)
    chat.play(user("a"))
    closed, thread_of_a = chat.harness("sessionClosed")[0]["epoch"], chat.thread
    as_tenant(chat, B)
    chat.play(user("b"))

    announced = erase_by(chat, {"tenant": "a"}, epochs=[closed])
    chat.play(user("b goes on"))
    chat.headers, chat.thread = {"labels": A}, thread_of_a
    chat.play(user("a goes on"))

    only = {"labels": {"tenant": "a"}, "epochs": [closed]}
    assert [event.get("only") or event["params"]["only"] for event in announced] == [only] * 5
    assert (said(chat), chat.gauges["sessions"]) == (["a", "b", "b goes on"], 1)
    assert len({event["epoch"] for event in chat.of("item.added")[1:]}) == 1


@pytest.mark.parametrize("says_whose", ["on each record", "with harness/labels"])
def test_another_tenant_can_use_the_id_after_an_erasure_by_label(chat, says_whose):
    as_tenant(chat, A)
    chat.play(user("a"))
    assert erase_by(chat, {"tenant": "a"})[1]["only"]["epochs"] == chat.of("item.added", "epoch")
    for unproven in (None, {"user": "ann"}):
        as_tenant(chat, unproven)
        chat.play(user("could be a's"))
    chat.headers = {"labels": B} if says_whose == "on each record" else {}
    chat.harness("labels", labels=B)
    chat.play(user("b"))
    assert said(chat) == ["a", "b"]
    assert not [word for word in (b"ann", b"user") if any(word in key + value for key, value in chat.saved.items())]


def test_a_diverted_session_stays_erased_when_the_id_that_it_asked_for_is_free(chat):
    as_tenant(chat, A)
    chat.play(user("a"))
    as_tenant(chat, B)
    chat.play(user("b"))
    chat.fold({"method": "harness/sessionErased"}, session=chat.of("item.added", "session")[-1], labels=None)
    chat.play(user("b goes on"))
    chat.fold({"method": "harness/sessionClosed"}, labels=A)
    chat.play(user("b goes on again"))
    assert (said(chat), chat.gauges["sessions"]) == (["a", "b"], 0)


@pytest.mark.parametrize("has_raw_events", [True, False])
def test_an_erased_session_that_keeps_running_is_billed_as_if_it_had_not_been(has_raw_events):
    def run(chat, *, erased_at):
        chat.headers = {"labels": A, "timestamp_ms": 7_300_000}
        chat.new_thread(model="large")
        for number in range(6):
            if number % 2 == 0:
                chat.start_turn(user("secret"))
            if number == erased_at:
                erase_by(chat, {"user": "ann"})
            if has_raw_events:
                chat.end_response(usage=USAGE)
            usage = {"last": USAGE, "total": {"totalTokens": 15 * (number + 1)}}
            chat.notify("thread/tokenUsage/updated", turnId=chat.turn, tokenUsage=usage)
            if number % 2:
                shown = [{"type": "agentMessage", "id": "m", "text": "secret"}]
                chat.notify("turn/completed", turn={"id": chat.turn, "status": "completed", "items": shown})
        events = chat.of("response.completed") + chat.of("response.metered")
        return [(event["key"], event["model"], event["usage"], event["labels"]) for event in events]

    chat = Chat()
    assert run(chat, erased_at=1) == run(Chat(), erased_at=None)
    after = chat.events[chat.events.index(chat.of("response.metered")[0]) :]
    assert {(event["type"], event["time_ms"]) for event in after} == {("response.metered", 7_200_000)}
    assert (len(after), set(chat.gauges.values())) == (5, {0})
    assert not [word for word in (b"chat", b"ann", b"secret") if any(word in k + v for k, v in chat.saved.items())]


def test_a_meter_expires_without_a_word():
    with closing(StoredFolder()) as folder:
        for message in (
            {"method": "thread/started", "params": {"thread": {"id": "t"}}},
            {"method": "harness/sessionErased"},
        ):
            folder.fold(Record("chat", lines(message), timestamp_ms=DAY_MS))
        assert [event for _ in range(3) for event in folder.advance_time(40 * DAY_MS)] == []
        assert not [key for key in merge({}, folder.take_changes()) if key.startswith(b"s")]
