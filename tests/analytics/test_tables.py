"""What events make of the tables."""

import random
from contextlib import suppress
from pathlib import Path

import pytest
from deltalake import DeltaTable

from itemfold.analytics import delta
from itemfold.analytics.batch import ExportOptions
from itemfold.analytics.masking import Masker
from itemfold.analytics.warehouse import Warehouse
from itemfold.errors import ItemfoldError
from tests.analytics.support import everything, exported, files_with, recording, rows
from tests.cache.live import labelled_chat
from tests.cache.stories import assistant, call, output, user
from tests.cli.support import run
from tests.core.chat import USAGE, Chat

ROLLOUTS = Path(__file__).parents[1] / "capture/rollouts/0.169.0"
CHOICES = ExportOptions(Masker(), ["tenant"])


class TimedChat(Chat):
    def fold(self, value, **fields):
        return super().fold(value | {"emittedAtMs": 1_700_000_000_000 + 100 * len(self.records)}, **fields)


def eventful(session):
    """A command that fails, a revision, a revert, and a label that comes late."""
    chat = TimedChat(session=session, restoring=False)
    chat.new_thread()
    chat.thread += session
    chat.start_turn(user(f"I am {session}"), call("c", name="exec_command"))
    chat.end_response(usage=USAGE)
    chat.show("commandExecution", "c", command="false", status="failed", exitCode=1, durationMs=42)
    chat.raw(output("c"), assistant("draft", id="m"), assistant("final", id="m"))
    chat.end_turn()
    mistake = chat.play(user("mistake"), call("d"), output("d"))
    chat.reply(chat.request("thread/revert", beforeTurnId=mistake))
    chat.harness("labels", labels={"tenant": "acme", "user": session})
    chat.play(user("instead"))
    return chat


def events_of(*chats):
    return [event for chat in chats for topic, event in chat.emitted if topic in ("items", "activity")]


def test_rows_are_current_and_labelled(tmp_path):
    Warehouse(str(tmp_path), create=True).commit(events_of(eventful("ann")), {}, CHOICES)
    tables = everything(tmp_path)
    assert [row["text"] for row in tables["items"]] == ["I am ann", "{}", "found", "final", "instead"]
    calls = sorted(
        (r["tool"], r["outcome"], r["duration_ms"], r["exit_code"], r["retracted"]) for r in tables["tool_calls"]
    )
    assert calls == [("exec_command", "failed", 42, 1, False), ("lookup", "answered", 100, None, True)]
    assert sorted(row["retracted"] for row in tables["turns"]) == [False, False, True]
    assert all(row["labels"] == {"tenant": "acme", "user": "ann"} for table in tables.values() for row in table)


@pytest.mark.parametrize("seed", range(3))
def test_they_are_the_same_however_batches_fall_and_wherever_a_commit_is_cut_short(tmp_path, seed, monkeypatch):
    chance, erased, write = random.Random(seed), eventful("bob"), delta.Table.write
    erased.harness("sessionErased")
    chats = eventful("ann"), erased
    Warehouse(str(tmp_path / "whole"), create=True).commit(events_of(*chats), {}, CHOICES)
    topics = [
        [event for chat in chats for topic, event in chat.emitted if topic == name] for name in ("items", "activity")
    ]

    def may_fail(table, *arguments):
        if chance.random() < 0.1:
            raise InterruptedError
        write(table, *arguments)

    monkeypatch.setattr(delta.Table, "write", may_fail)
    while True:
        warehouse = Warehouse(str(tmp_path / "pieces"), create=True)
        done = [warehouse.offset(str(number)) or 0 for number in range(2)]
        if done == list(map(len, topics)) and not warehouse.has_erased_files:
            break
        ends = [min(start + chance.randint(0, 12), len(events)) for start, events in zip(done, topics, strict=True)]
        batch = [event for events, *span in zip(topics, done, ends, strict=True) for event in events[slice(*span)]]
        with suppress(InterruptedError):
            warehouse.commit(batch, {str(number): end for number, end in enumerate(ends)}, CHOICES)

    assert everything(tmp_path / "pieces") == everything(tmp_path / "whole")
    assert files_with("I am ann", tmp_path / "pieces") and not files_with("bob", tmp_path / "pieces")
    (kept,) = (row for row in rows(tmp_path / "whole", "responses") if row["total_tokens"] and not row["session"])
    assert (kept["labels"], kept["turn_id"], kept["time"].minute) == ({"tenant": "acme"}, None, 0)


def test_a_response_counts_once_in_two_sessions_in_a_second_export_and_after_an_erasure(tmp_path):
    def tokens():
        return sum(row["total_tokens"] or 0 for row in rows(tmp_path / "tables", "responses"))

    exported(tmp_path, ROLLOUTS, "--session", "one")
    once, items = tokens(), len(rows(tmp_path / "tables", "items"))
    assert run("export", tmp_path / "out", "--tables", tmp_path / "tables").stdout == "exported 0 events\n"
    erasing = Chat(session="one")
    erasing.harness("sessionErased")
    exported(tmp_path, recording(tmp_path / "erase.jsonl", erasing))
    for session in ("two", "three"):
        exported(tmp_path, ROLLOUTS, "--session", session)
    assert (tokens(), len(rows(tmp_path / "tables", "items"))) == (once, 2 * items) and once > 0


def test_there_is_no_text_unless_asked_and_then_it_is_masked(tmp_path):
    chat = labelled_chat("s")
    chat.start_turn(user("order 4711, password: hunter22"))
    chat.notify("turn/completed", turn={"id": chat.turn, "error": {"message": "no order 4711"}})
    source = recording(tmp_path / "in.jsonl", chat)
    assert files_with("order", exported(tmp_path / "plain", source)) == []
    tables = everything(exported(tmp_path / "text", source, flags=["--text", "--mask", r"\d{4}"]))
    assert (tables["items"][0]["text"], tables["turns"][0]["error_message"]) == (
        "order [masked], password: [masked]",
        "no order [masked]",
    )


@pytest.mark.parametrize(
    "text",
    [
        "key sk-proj-" + "SECRET" * 5,
        "ghp_" + "SECRET" * 6,
        "AKIASECRETSECRETSECR",
        "Authorization: Bearer SECRET123",
        "postgres://me:SECRET@db/x",
        '{"cmd": "API_KEY=SECRET run"}',
        '{"json": "{\\"password\\": \\"SECRET words\\"}"}',
        "eyJSECRETSECRET.eyJSECRETSECRET.SECRET",
        "-----BEGIN RSA PRIVATE KEY-----\nSECRET\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_common_secrets_are_masked(text):
    masked = Masker()(f"before {text} after")
    assert "SECRET" not in masked and masked.startswith("before ") and masked.endswith(" after")


def test_small_files_are_compacted_and_a_second_writer_is_refused(tmp_path):
    warehouse, events = Warehouse(str(tmp_path), create=True), events_of(eventful("ann"))
    other = Warehouse(str(tmp_path))
    for number in range(20):
        chat = labelled_chat(str(number))
        chat.harness("item", item=user("hi"))
        warehouse.commit(events_of(chat), {"source": number}, CHOICES)
    assert (len(rows(tmp_path, "items")), len(DeltaTable(tmp_path / "items").file_uris())) == (20, 4)
    with pytest.raises(ItemfoldError, match="another process"):
        other.commit(events, {"source": 0}, CHOICES)
