"""Whose a session is."""

import pytest

from tests.cache.stories import assistant, user
from tests.core.chat import USAGE, Chat


def converse(chat):
    chat.start_turn(user("hi"), assistant("hello"))
    chat.end_response(usage=USAGE)
    chat.end_turn()


def test_labels_are_announced_and_go_with_usage(chat):
    chat.harness("labels", labels={"tenant": "acme"})
    chat.harness("labels", labels={"tenant": "acme", "user": "7"})
    converse(chat)
    chat.harness("labels", labels={"user": "7"})
    for kind in ("session.labelled", "response.completed", "turn.completed"):
        assert chat.of(kind, "labels") == [{"tenant": "acme", "user": "7"}]


def test_labels_move_no_public_id(chat):
    plain = Chat()
    chat.harness("labels", labels={"tenant": "acme"})
    chat.records.clear()  # As in a file, where they take no offset.
    converse(chat)
    converse(plain)
    assert chat.of("identity.assigned") == plain.of("identity.assigned")


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        ({"tenant": "other", "new": "1"}, "label_conflict"),
        ({f"k{number}": "" for number in range(32)}, "wrong_shape"),
        ({"a b": ""}, "wrong_shape"),
        ({"long": "x" * 257}, "wrong_shape"),
        ({"nothing": None}, "wrong_shape"),
    ],
)
def test_a_label_never_changes_and_they_are_bounded(chat, labels, reason):
    chat.harness("labels", labels={"tenant": "acme"})
    chat.harness("labels", labels=labels)
    converse(chat)
    assert (chat.of("dead_letter", "reason"), chat.of("turn.completed", "labels")) == ([reason], [{"tenant": "acme"}])
    assert chat.of("timeline.incomplete") == []


def test_a_thread_that_begins_with_none_of_the_history_is_counted(chat):
    converse(chat)
    chat.rebuild(user("hi"), assistant("hello"))
    converse(chat)
    assert chat.folder.take_mixed_sessions() == []
    chat.new_thread()
    converse(chat)
    assert (chat.counts["unrelated_threads",], chat.folder.take_mixed_sessions()) == (1, ["chat"])
