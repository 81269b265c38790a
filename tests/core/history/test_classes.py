"""History, context and trajectory."""

import pytest

from tests.cache.stories import assistant, user
from tests.core.ledger import METADATA
from tests.core.simulation import CONTEXT

DEVELOPER, ENVIRONMENT = CONTEXT
AGENTS = user("# AGENTS.md instructions for /workspace")


def joined(*messages):
    return user("") | {"content": [part for message in messages for part in message["content"]]}


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (DEVELOPER, "context"),
        (user("rules", role="system"), "context"),
        (ENVIRONMENT, "context"),
        (joined(AGENTS, ENVIRONMENT), "context"),
        (joined(ENVIRONMENT, user("and my question")), "history"),
        (user("what is <environment_context>?"), "history"),
        (ENVIRONMENT | {METADATA: {"content_item_kinds": ["user.text"]}}, "history"),
        (ENVIRONMENT | {"role": "assistant"}, "history"),
        (joined(), "history"),
        ({"type": "hologram"}, "history"),
        ({"type": "other"}, "trajectory"),
        ({"type": "compaction", "encrypted_content": "sealed"}, "trajectory"),
    ],
)
def test_the_class_of_a_live_item(chat, item, expected):
    chat.play(item)
    assert chat.of("item.added", "class") == [expected]


def test_each_distinct_context_is_emitted_once_from_whatever_source(chat):
    chat.play(*CONTEXT)
    chat.rebuild(*CONTEXT)
    chat.inject(*CONTEXT)
    chat.harness("snapshot", items=CONTEXT)
    chat.harness("item", item=DEVELOPER)
    chat.play(*CONTEXT, AGENTS)

    assert (chat.of("item.added", "item"), set(chat.echoes)) == ([*CONTEXT, AGENTS], {"context"})


def test_a_developer_message_from_the_harness_is_history_in_every_later_replay(chat):
    chat.inject(DEVELOPER)
    chat.echo(DEVELOPER)
    chat.rebuild(DEVELOPER)
    assert chat.of("item.added", "class") == ["history"]


def test_a_typed_prompt_that_looks_like_context_stays_history_when_it_is_replayed_bare(chat):
    chat.play(AGENTS | {METADATA: {"content_item_kinds": ["user.text"]}})
    chat.rebuild(AGENTS)
    chat.harness("historyReplaced", items=[AGENTS])
    assert (chat.history, set(chat.of("item.added", "class"))) == ([AGENTS], {"history"})


def test_only_the_summary_written_during_a_compaction_is_trajectory(chat):
    chat.start_turn()
    chat.view("started", "contextCompaction", "compaction-1")
    chat.raw(assistant("summary"))
    chat.view("completed", "contextCompaction", "compaction-1")
    chat.raw(assistant("answer"))
    chat.rebuild(assistant("summary"), assistant("answer"))

    assert chat.of("item.added", "class") == ["trajectory", "history"]


def test_a_compaction_that_never_completes_ends_with_its_turn(chat):
    chat.start_turn()
    chat.view("started", "contextCompaction", "compaction-1")
    chat.end_turn("failed")
    chat.play(assistant("answer"))
    assert chat.history == [assistant("answer")]


def test_a_prompt_after_a_replayed_compaction_is_new(chat):
    chat.play(user("continue"))
    chat.rebuild({"type": "compaction", "encrypted_content": "sealed"}, user("continue"))
    assert chat.history == [user("continue")] * 2
