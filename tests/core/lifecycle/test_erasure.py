"""Erasing is not closing."""

from contextlib import closing

import pytest

from itemfold import Record, Settings, StoredFolder
from itemfold.state.erasures import DAY_MS
from tests.cache.stories import user
from tests.cli.support import lines
from tests.core.chat import Chat, merge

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
    chat.fold({"method": "turn/started", "params": {"threadId": "chat", "turn": {"id": "t"}}}, session=None)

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
