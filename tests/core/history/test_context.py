"""Context by principle: what a new thread would add again, whether or not anyone has listed it."""

import pytest

from tests.cache.stories import assistant, user
from tests.core.ledger import METADATA


def marked(text, *kinds, role="developer"):
    return user(text, role=role) | {METADATA: {"content_item_kinds": list(kinds)}}


def texts(chat):
    return [item["content"][0]["text"] for item in chat.history]


@pytest.mark.parametrize("role", ["developer", "user"])
def test_an_unlisted_kind_that_opens_a_thread_is_context_from_then_on(chat, role):
    weather = marked("sunny", "weather.report", role=role)
    chat.play(weather, user("hi"), marked("rain", "weather.report", role=role), marked("note", "other.note", role=role))
    chat.new_thread()
    chat.inject(user("sunny", role=role), user("hi"), user("note", role=role))

    assert texts(chat) == ["hi", "note"]


def test_an_unlisted_type_of_developer_item_that_opens_a_thread_is_context(chat):
    chat.play({"type": "tool_hints", "role": "developer", "hints": 1}, user("hi"))
    chat.play({"type": "tool_hints", "role": "developer", "hints": 2}, {"type": "late", "role": "developer"})

    assert [item["type"] for item in chat.history] == ["message", "late"]


def test_without_kinds_a_developer_message_is_history_only_on_evidence(chat):
    chat.new_thread()
    chat.request("turn/start", additionalContext={"app": None})
    chat.start_turn(user("<permissions>", role="developer"), user("<app>4711</app>", role="developer"), user("hi"))
    chat.activity(
        "hook/completed", run={"id": "h", "eventName": "postToolUse", "entries": [{"kind": "context", "text": "note"}]}
    )
    chat.raw(user("note", role="developer"), user("<turn_aborted>x</turn_aborted>", role="developer"))

    assert texts(chat) == ["<app>4711</app>", "hi", "note", "<turn_aborted>x</turn_aborted>"]


@pytest.mark.parametrize(
    ("parts", "is_context"),
    [
        (["<new_thing>x</new_thing>", "<environment_context>x</environment_context>"], True),
        (["<user_instructions>x</user_instructions>"], True),
        (["<new_thing>x</new_thing>"], False),
        (["<environment_context>x</environment_context>", "and please"], False),
        (["<environment_context>x</environment_context>", "<turn_aborted>x</turn_aborted>"], False),
    ],
)
def test_a_user_message_is_context_only_with_a_known_part_and_nothing_but_tags_beside_it(chat, parts, is_context):
    chat.play(user("") | {"content": [{"type": "input_text", "text": text} for text in parts]})

    assert chat.of("item.added", "class") == ["context" if is_context else "history"]


def test_a_prompt_that_reads_like_context_is_kept_once_its_view_shows_that_it_was_typed(chat):
    text = "# AGENTS.md instructions need a rewrite"
    chat.start_turn(user(text))
    shown = chat.show("userMessage", "view", content=[{"type": "text", "text": text}])
    chat.raw(assistant("ok"))
    chat.end_turn()
    chat.rebuild(user(text), assistant("ok"))

    assert (texts(chat), chat.of("timeline.incomplete")) == ([text, "ok"], [])
    assert chat.ledger.timelines["main"][0]["item_id"] == shown
