"""Backfill from rollouts that real servers wrote. record_rollouts.py has the conversation."""

import json
import shutil
from pathlib import Path

import pytest

from itemfold.capture.files import expand, read_records
from itemfold.capture.lines import zstd
from itemfold.core.folder import Folder
from itemfold.errors import ItemfoldError
from tests.capture.support import fold, histories, label, of_type
from tests.support.appserver import OLDEST, RECORDED

NEWEST = RECORDED[-1]
ROLLOUTS = Path(__file__).parent / "rollouts"

OWL = ["look up owl", "reasoning", "function_call", "function_call_output", "done"]
START = ["earlier question", "earlier answer", *OWL]
DELEGATION = [*["function_call", "function_call_output"] * 2, "<subagent_notification>", "done"]

each_version = pytest.mark.parametrize("version", RECORDED)


def exchange(*prompts):
    return [text for prompt in prompts for text in (prompt, f"re: {prompt}")]


def file_with(version, text):
    """The earliest rollout that holds this text."""
    return next(file for file in sorted((ROLLOUTS / version).iterdir()) if f'"{text}"' in file.read_text())


def rewritten(tmp_path, version, change):
    for file in (ROLLOUTS / version).iterdir():
        (tmp_path / file.name).write_bytes(change(file.read_bytes()))
    return tmp_path


@each_version
def test_a_folder_gives_the_history_of_every_thread(version):
    events = fold(ROLLOUTS / version)

    common = [*START, *OWL, *exchange("instead")]
    assert histories(events) == [
        [*common, *exchange("after the fork", "resumed", "compacted")],
        [*START, *OWL, *exchange("mistake", "in the fork that keeps the mistake")],
        [*common, *exchange("in the fork")],
        [*common, *exchange("in the fork", "in the fork's fork")],
        *([] if version == OLDEST else [[*START, *exchange("in the early fork")]]),
        [*exchange("hello"), "delegate", *DELEGATION, "delegate with context", *DELEGATION],
        exchange("child task"),
        ["hello", "delegate", "<subagent_notification>", "delegate with context", *exchange("child task")],
    ]
    assert len({event["session"] for event in events}) == 2
    assert of_type("timeline.incomplete", events) == of_type("dead_letter", events) == []


@each_version
def test_what_a_fork_repeats_counts_once(version):
    events = fold(ROLLOUTS / version)

    added = [label(event["item"]) for event in of_type("item.added", events)]
    assert (added.count("look up owl"), added.count("mistake"), added.count("in the fork")) == (2, 1, 1)
    responses = of_type("response.completed", events)
    assert len(responses) == (22 if version == OLDEST else 23)
    assert {(response["model"], response["usage"]["total_tokens"]) for response in responses} == {("gpt-5.1", 15)}
    assert sum(turn["usage"]["total_tokens"] for turn in of_type("turn.completed", events)) == 15 * len(responses)


@pytest.mark.parametrize("version", RECORDED[1:])
def test_a_compactions_summary_is_trajectory(version):
    added = of_type("item.added", fold(ROLLOUTS / version))

    assert [label(event["item"]) for event in added if event["class"] == "trajectory"] == ["a summary"]


@each_version
def test_the_order_of_the_files_and_a_second_copy_change_nothing(version):
    files = sorted((ROLLOUTS / version).iterdir(), reverse=True)

    assert fold(*files, *files) == fold(ROLLOUTS / version)


@each_version
def test_a_second_backfill_adds_only_what_is_new(tmp_path, version):
    first = min((ROLLOUTS / version).iterdir())
    (tmp_path / first.name).write_bytes(b"".join(first.read_bytes().splitlines(keepends=True)[:30]))
    folder = Folder()

    events = fold(tmp_path, folder=folder) + fold(ROLLOUTS / version, folder=folder)

    no_echoes = {"session_echoes": 0, "session_saved_bytes": 0}
    assert [event | no_echoes for event in events] == [event | no_echoes for event in fold(ROLLOUTS / version)]
    assert fold(ROLLOUTS / version, folder=folder) == []


def test_a_codex_home_is_read_with_its_compressed_rollouts_and_without_its_other_files(tmp_path):
    day = shutil.copytree(ROLLOUTS / NEWEST, tmp_path / "sessions/2026/12/25")
    (tmp_path / "history.jsonl").write_text('{"text": "not a rollout"}\n')
    for file in sorted(day.iterdir())[::2]:
        file.with_suffix(".jsonl.zst").write_bytes(zstd().compress(file.read_bytes()))
        file.unlink()

    assert fold(tmp_path) == fold(ROLLOUTS / NEWEST)


def test_a_damaged_compressed_file_is_a_dead_letter(tmp_path):
    (tmp_path / "rollout-a.jsonl.zst").write_bytes(b"not zstd")

    assert [event["detail"] for event in fold(tmp_path)] == ["the compressed file is damaged from here on"]


def test_crlf_a_bom_and_blank_lines_change_nothing(tmp_path):
    saved = rewritten(tmp_path, OLDEST, lambda data: b"\xef\xbb\xbf\r\n" + data.replace(b"\n", b"\r\n\r\n").rstrip())

    assert fold(saved) == fold(ROLLOUTS / OLDEST)


def test_messages_that_share_an_id_stay_distinct(tmp_path):
    def one_id(data):
        for number in range(30):
            data = data.replace(b'"msg_%d_0"' % number, b'"msg_0"').replace(b'"rs_%d_0"' % number, b'"rs_0"')
        return data

    events = fold(rewritten(tmp_path, NEWEST, one_id))

    assert histories(events) == histories(fold(ROLLOUTS / NEWEST))
    assert of_type("timeline.incomplete", events) == []


def test_a_fork_that_at_once_rolls_back_starts_earlier(tmp_path):
    fork = file_with(OLDEST, "in the fork that keeps the mistake")
    lines = fork.read_text().splitlines()
    own = max(number for number, line in enumerate(lines) if "task_started" in line)
    rollback = json.loads(lines[own]) | {"payload": {"type": "thread_rolled_back", "num_turns": 2}}
    (tmp_path / fork.name).write_text("\n".join([*lines[:own], json.dumps(rollback), *lines[own:]]))

    events = fold(file_with(OLDEST, "resumed"), tmp_path / fork.name)

    assert histories(events)[1] == [*START, *exchange("in the fork that keeps the mistake")]


def test_a_fork_without_its_parent_keeps_its_copy_but_not_the_parents_usage():
    events = fold(file_with(OLDEST, "in the fork"))

    assert histories(events) == [[*START, *OWL, *exchange("instead", "in the fork")]]
    assert sum(turn["usage"]["total_tokens"] for turn in of_type("turn.completed", events) if turn["usage"]) == 15


def test_a_fork_that_only_points_at_its_missing_parent_is_incomplete():
    events = fold(file_with(NEWEST, "in the fork"))

    assert histories(events) == [exchange("in the fork")]
    assert "not among the inputs" in of_type("dead_letter", events)[0]["detail"]
    assert len(of_type("timeline.incomplete", events)) == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [(b'"re: resumed', "invalid_json"), (b'"%s"' % (b"x" * 40_000), "too_large")],
    ids=["cut", "long"],
)
def test_an_item_that_cannot_be_read_is_a_dead_letter_at_its_line(tmp_path, text, reason):
    damaged = rewritten(tmp_path, OLDEST, lambda data: data.replace(b'"text":"re: resumed"', b'"text":' + text))

    events = fold(damaged, max_record_bytes=10_000)

    [letter] = of_type("dead_letter", events)
    assert letter["reason"] == reason
    assert text in Path(letter["source"]["file"]).read_bytes().splitlines()[letter["source"]["line"] - 1]
    assert [event["timeline"] for event in of_type("timeline.incomplete", events)] == ["main"]


def test_a_compaction_line_past_the_limit_loses_nothing(tmp_path):
    padding = b'"replacement_history":["%s",' % (b"x" * 40_000)
    padded = rewritten(tmp_path, NEWEST, lambda data: data.replace(b'"replacement_history":[', padding))

    events = fold(padded, max_record_bytes=10_000)

    assert histories(events) == histories(fold(ROLLOUTS / NEWEST))
    assert of_type("dead_letter", events) == []


def test_rollouts_that_were_joined_into_one_file_are_refused(tmp_path):
    joined = tmp_path / "all.jsonl"
    joined.write_bytes(file_with(OLDEST, "resumed").read_bytes() + file_with(OLDEST, "hello").read_bytes())

    with pytest.raises(ItemfoldError, match="another rollout begins"):
        fold(joined)


def test_publish_takes_a_folder_or_a_rollout_on_standard_input(deployment):
    piped = file_with(OLDEST, "hello")

    deployment.create_topics().itemfold("publish", ROLLOUTS / NEWEST, "-", input=piped.read_text())

    expected = [*read_records(expand([ROLLOUTS / NEWEST]), chunks=True), *read_records([piped])]
    assert [(r.key().decode(), r.value()) for r in deployment.read("raw")] == [(r.session, r.value) for r in expected]
