"""Exporting a fold that has a stored conversation under other ids, or another conversation under a stored id."""

import json
import shutil
import subprocess
from itertools import count
from pathlib import Path

import pytest

from tests.analytics.support import crashing_at, everything, exported, recording
from tests.cache.stories import assistant, call, output, user
from tests.cli.support import run
from tests.core.chat import USAGE, Chat
from tests.support.deployment import RECORDINGS
from tests.support.release import latest_release

ROLLOUTS = Path(__file__).parents[1] / "capture/rollouts/0.169.0"
IDS = {"epoch", "place", "item_id", "call_id", "turn_id", "response_id", "thread_id", "timeline"}


def without_ids(tables):
    return {
        name: sorted(repr({column: row[column] for column in row if column not in IDS}) for row in rows)
        for name, rows in everything(tables).items()
    }


def counts(tables):
    found = everything(tables)
    epochs, turns = {row["epoch"] for row in found["sessions"]}, {row["turn_id"] for row in found["turns"]}
    for row in (row for rows in found.values() for row in rows):
        assert row["epoch"] in epochs and row.get("turn_id") in {*turns, None}
    return {name: len(rows) for name, rows in found.items()}


def rows_of(sessions, turns):
    return {"sessions": sessions, "responses": turns, "turns": turns, "tool_calls": turns, "items": 4 * turns}


class Story(Chat):
    """Each turn has a number, which decides its id and times. `opening` changes the first record, and so the epoch."""

    def __init__(self, *turns, opening="", has_times=True, **labels):
        self.now = None
        super().__init__(session="s", restoring=False)
        self.harness("labels", labels=labels)
        self.new_thread(preview=opening)
        for number in turns:
            self.now, self._turns = (1_700_000_000_000 + 1000 * number if has_times else None), count(number)
            self.start_turn(user(f"question {number}"), assistant(f"answer {number}"), call(f"c{number}"))
            self.end_response(usage=USAGE)
            self.raw(output(f"c{number}"))
            self.end_turn()

    def fold(self, value, **fields):
        self.now = self.now and self.now + 1
        return super().fold(value | ({"emittedAtMs": self.now} if self.now else {}), **fields)


def export(folder, *chats, flags=()):
    folder.mkdir(exist_ok=True)
    for chat in chats:
        exported(folder, recording(folder / "in.jsonl", chat), flags=flags)
    return folder / "tables"


def test_a_home_whose_oldest_conversation_gains_a_turn(tmp_path):
    home = shutil.copytree(ROLLOUTS, tmp_path / "home")
    oldest = min(home.iterdir())
    whole = oldest.read_bytes()
    oldest.write_bytes(b"".join(whole.splitlines(keepends=True)[:20]))
    exported(tmp_path, home)
    oldest.write_bytes(whole)
    assert without_ids(exported(tmp_path, home)) == without_ids(exported(tmp_path / "fresh", home))


def test_tables_that_the_latest_release_wrote_and_doubled_have_each_row_once(tmp_path):
    release, inputs = latest_release(tmp_path / "release"), [ROLLOUTS, *sorted(RECORDINGS.glob("*-v1*.jsonl"))[::4]]
    for namespace in ("one", "two"):
        for arguments in (
            ("fold", *inputs, "--out", tmp_path / "old", "--namespace", namespace),
            ("export", tmp_path / "old", "--tables", tmp_path / "tables"),
        ):
            subprocess.run([*release, *arguments], check=True, capture_output=True)
    fresh = counts(exported(tmp_path / "fresh", *inputs))
    assert counts(tmp_path / "tables")["sessions"] == 2 * fresh["sessions"]
    assert counts(exported(tmp_path, *inputs)) == fresh
    assert run("export", tmp_path / "old", "--tables", tmp_path / "tables").exit_code == 0
    assert counts(tmp_path / "tables") == fresh


@pytest.mark.parametrize(("opening", "has_times"), [("", True), ("changed", False)], ids=["one epoch", "two epochs"])
@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        pytest.param((1, 2), (1, 2, 3), rows_of(1, 3), id="grown"),
        pytest.param((1, 2, 3), (1, 2), rows_of(1, 3), id="cut"),
        pytest.param((2, 3), (1, 2, 3), rows_of(1, 3), id="its beginning is found"),
        pytest.param((1, 2), (2, 3), rows_of(2, 3), id="its beginning is deleted"),
        pytest.param((1, 2), (1, 3), rows_of(2, 3), id="parted"),
        pytest.param((1, 2), (3, 4), rows_of(2, 4), id="another conversation"),
    ],
)
def test_each_turn_is_there_once(tmp_path, first, second, wanted, opening, has_times):
    one, other = Story(*first, has_times=has_times), Story(*second, opening=opening, has_times=has_times)
    assert counts(export(tmp_path, one, other)) == wanted
    assert counts(export(tmp_path, one, other)) == wanted


@pytest.mark.parametrize("opening", ["", "changed"])
def test_another_tenant_keeps_its_own_rows(tmp_path, opening):
    tables = export(tmp_path, Story(1, tenant="a"), Story(2, opening=opening, tenant="b"))
    for name, rows in everything(tables).items():
        assert sorted(row["labels"]["tenant"] for row in rows) == sorted("ab" * rows_of(1, 1)[name])


def test_a_fold_without_labels_leaves_a_conversation_with_its_tenant_and_gives_it_no_other(tmp_path):
    tables = export(tmp_path, Story(1, tenant="a"), Story(1, opening="changed"), Story(2, opening="changed"))
    assert sorted((row["time"], row["labels"]) for row in everything(tables)["responses"])[0][1] == {"tenant": "a"}
    assert sorted(len(row["labels"]) for row in everything(tables)["items"]) == [0] * 4 + [1] * 4


def test_a_turn_that_was_reverted_since_leaves_no_items(tmp_path):
    later = Story(1, 2, opening="changed")
    later.reply(later.request("thread/revert", beforeTurnId=later.turn))
    assert counts(export(tmp_path, Story(1, 2), later)) == rows_of(1, 2) | {"items": 4}


def test_a_closed_session_that_went_on_keeps_both_epochs(tmp_path):
    chat = Story(1)
    chat.harness("sessionClosed")
    export(tmp_path, chat)
    chat.new_thread()
    chat.play(user("question 1"))
    assert counts(export(tmp_path, chat)) == rows_of(2, 1) | {"turns": 2, "items": 5}


def test_turns_that_a_migration_renamed_are_billed_once(tmp_path):
    export(tmp_path, Story(1, 2))
    path = recording(tmp_path / "in.jsonl", Story(1, 2))
    path.write_text(path.read_text().replace('"turn-', '"rollout-'))
    assert counts(exported(tmp_path, path)) == rows_of(1, 2)


def test_items_with_neither_times_nor_responses_are_known_by_their_text(tmp_path):
    def told(opening, text):
        chat = Story(opening=opening)
        chat.play(user("hi"))
        chat.play(user(text))
        return chat

    tables = export(tmp_path, told("a", "ann"), told("b", "ann"), told("c", "bob"), flags=["--text"])
    assert sorted(row["text"] for row in everything(tables)["items"]) == ["ann", "bob", "hi", "hi"]


@pytest.mark.parametrize(("opening", "second"), [("changed", (1,)), ("", (2, 3))])
def test_an_export_that_is_killed_before_any_commit_ends_the_same(tmp_path, opening, second):
    first = export(tmp_path / "first", Story(1, 2, tenant="a"))
    wanted = without_ids(export(tmp_path / "whole", Story(1, 2, tenant="a"), Story(*second, opening=opening)))
    for number in count():
        tables = shutil.copytree(first, tmp_path / str(number))
        with crashing_at(number) as crashed:
            run("export", tmp_path / "whole/out", "--tables", tables)
        if not crashed:
            break
        assert json.loads(run("usage", tables, "--format", "json").stdout)["total"]["responses"] >= 2
        assert run("export", tmp_path / "whole/out", "--tables", tables).exit_code == 0
        assert without_ids(tables) == wanted, number
