"""The reader goes by what files hold, however they were cut, copied, linked or migrated."""

import json
import shutil
from itertools import count

import pytest

from itemfold import Record
from itemfold.capture.files import expand, read_records
from itemfold.capture.lines import FileRewritten
from itemfold.capture.rollouts.files import Home, open_rollout
from itemfold.capture.rollouts.reader import Report, RolloutReader
from tests.capture.oracle import Folded, text_of
from tests.support.deployment import RECORDINGS

THREAD, FORK = "01a00000-0001-7000-8000-000000000000", "01a00000-0005-7000-8000-000000000000"
SERVED = RECORDINGS / "served"
BEFORE, AFTER = (RECORDINGS / "homes" / f"{when}-migration" for when in ("before", "after"))
_seconds = count()


def line(kind, **payload):
    second = next(_seconds)
    time = f"2026-09-10T{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}Z"
    return {
        "timestamp": time,
        "type": kind,
        "payload": ({"timestamp": time} if kind == "session_meta" else {}) | payload,
    }


def header(thread=THREAD, **more):
    return [line("session_meta", id=thread, **more)]


def event(kind, **payload):
    return line("event_msg", type=kind, **payload)


def said(role, text):
    kind = "input_text" if role == "user" else "output_text"
    return line("response_item", type="message", role=role, content=[{"type": kind, "text": text}])


def tokens(total, last):
    usage = [{"input_tokens": number, "total_tokens": number} for number in (total, last)]
    return event("token_count", info={"total_token_usage": usage[0], "last_token_usage": usage[1]})


def turn(name, total=None):
    start = [event("task_started", turn_id=name), said("user", name), said("assistant", f"re: {name}")]
    return [*start, *([tokens(total, 10)] if total else []), event("task_complete", turn_id=name)]


def write(path, *parts, first_ordinal=0):
    lines = (each | {"ordinal": n} for n, each in enumerate((each for part in parts for each in part), first_ordinal))
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))
    return path


def texts(folded, timeline="main"):
    served = folded.served(timeline)
    return [text_of(item) for item in served["items"]], served["verdict"]


def exchange(*prompts):
    return [text for prompt in prompts for text in (prompt, f"re: {prompt}")]


@pytest.fixture
def file(tmp_path):
    return tmp_path / f"rollout-2026-09-10T00-00-00-{THREAD}.jsonl"


def test_a_file_that_is_cut_back_and_goes_on_loses_no_turn(file):
    start = [*header(), *turn("1", 10)]
    folded = Folded(write(file, start, turn("2", 20)), restoring=True)

    folded.add(write(file, start, turn("3", 20), turn("4", 30)))

    assert texts(folded) == (exchange("1", "3", "4"), "complete")
    assert texts(folded, folded.branch(reason="superseded"))[0] == exchange("1", "2")
    assert (folded.tokens, folded.add(file)) == (40, [])


def test_a_file_that_is_cut_back_to_its_header_starts_again(file):
    start = header()
    folded = Folded(write(file, start, turn("1")), restoring=True)

    folded.add(write(file, start, turn("2"), turn("3")))

    assert texts(folded) == (exchange("2", "3"), "complete")
    assert texts(folded, folded.branch(reason="superseded"))[0] == exchange("1")


def test_a_file_that_is_cut_in_the_middle_of_a_turn_goes_on_without_its_answer(file):
    start, second = [*header(), *turn("1")], turn("2")
    folded = Folded(write(file, start, second), restoring=True)

    folded.add(write(file, start, second[:2], turn("3")))

    assert texts(folded) == ([*exchange("1"), "2", *exchange("3")], "complete")
    assert texts(folded, folded.branch(reason="superseded"))[0] == exchange("1", "2")
    assert folded.add(file) == []


def test_another_item_at_a_known_position_is_kept(file):
    start = [*header(), *turn("1")]
    folded = Folded(write(file, start, [said("user", "one note")]))

    folded.add(write(file, start, [said("user", "another note")]))

    assert texts(folded) == ([*exchange("1"), "one note", "another note"], "incomplete")
    assert folded.add(file) == []


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_of_two_copies_that_have_parted_the_later_is_main_and_both_are_billed(tmp_path, names):
    start = [*header(), *turn("1", 10)]
    write(tmp_path / f"rollout-{names[0]}.jsonl", start, turn("2", 20), turn("3", 30))
    write(tmp_path / f"rollout-{names[1]}.jsonl", start, turn("4", 20))

    folded = Folded(tmp_path)

    assert texts(folded) == (exchange("1", "4"), "complete")
    assert texts(folded, folded.branch(reason="superseded"))[0] == exchange("1", "2", "3")
    assert (folded.tokens, folded.add(tmp_path)) == (40, [])


@pytest.mark.parametrize("parent_first", [False, True], ids=["together", "after the parent's whole turn"])
@pytest.mark.parametrize("by_pointer", [False, True], ids=["a copy", "a pointer"])
def test_a_fork_in_mid_turn_has_what_had_been_said_and_no_more(file, by_pointer, parent_first):
    start = [*header(), *turn("1"), *turn("2")[:3]]
    base = {"history_base": {"end_ordinal_exclusive": len(start)}} if by_pointer else {}
    fork = [*header(FORK, forked_from_id=THREAD, **base), *([] if by_pointer else start), *turn("aside")]
    write(file, start, [said("assistant", "later"), event("task_complete", turn_id="2")])
    folded = Folded(*[file] * parent_first)
    write(file.with_name("rollout-fork.jsonl"), fork, first_ordinal=len(start) * by_pointer)

    folded.add(file.parent)

    assert texts(folded, folded.branch(reason="fork")) == (exchange("1", "2", "aside"), "complete")
    assert texts(folded) == ([*exchange("1", "2"), "later"], "complete")


def test_an_early_fork_is_known_by_the_header_that_it_repeats(file):
    start = [*header(), *turn("1", 10)]
    write(file, start)
    write(file.with_name("rollout-fork.jsonl"), header(FORK), start, turn("aside", 20))

    folded = Folded(file.parent)

    assert (texts(folded, folded.branch(reason="fork"))[0], folded.tokens) == (exchange("1", "aside"), 20)


def test_two_servers_that_reach_the_same_total_are_both_billed(file):
    assert Folded(write(file, header(), turn("1", 10), turn("by one", 20), turn("by the other", 20))).tokens == 30


@pytest.mark.parametrize(
    "end", [[event("turn_aborted")], [tokens(20, 10), event("task_complete")]], ids=["cut", "retry"]
)
def test_a_total_that_is_restated_after_a_broken_stream_is_no_response(file, end):
    folded = Folded(write(file, header(), turn("1", 10), turn("2", 10)[:-1], end))

    assert folded.tokens == 10 * len(end)


def test_a_turn_that_goes_on_after_another_servers_gets_its_usage_and_its_end():
    ends = Folded(SERVED / "two-writers.jsonl", restoring=True).of("turn.completed")

    assert [(end["status"], end["usage"]["total_tokens"]) for end in ends] == [
        ("interrupted", 100),
        ("completed", 40),
        ("completed", 500),
    ]


def test_token_counts_with_no_turn_are_counted_once(file):
    write(file, header(), [line("turn_context", model="m"), tokens(10, 10), tokens(10, 10), tokens(20, 10)])

    folded = Folded(file, file)

    assert (folded.tokens, folded.of("response.completed", "model")) == (20, ["m", "m"])


@pytest.mark.parametrize("folders", [(BEFORE, AFTER), (AFTER, BEFORE)], ids=["migrated later", "a backup later"])
def test_a_migration_changes_nothing(folders):
    folded = Folded(folders[0], restoring=True)

    assert folded.add(folders[1]) == []
    assert (texts(folded), folded.tokens) == ((["One", "Uno", "Two", "Dos"], "complete"), 300)


@pytest.mark.parametrize("order", [1, -1], ids=["migrated later", "a backup later"])
def test_the_snapshots_that_a_migration_removes_move_no_other_item(file, order):
    start = [*header(), said("user", "go"), event("user_message", message="go")]
    snapshot, answer = [line("response_item", type="ghost_snapshot")], [said("assistant", "ok"), tokens(10, 10)]
    first, second = [(start, snapshot, answer), (start, answer)][::order]
    folded = Folded(write(file, *first))

    folded.add(write(file, *second), write(file.with_name("again.jsonl"), *first))

    assert (texts(folded), len(folded.of("item.added"))) == ((["go", "ok"], "complete"), 3)


def test_a_fork_that_is_read_again_without_its_parents_turn_adds_nothing(file):
    start = [*header(), *turn(THREAD.replace("0001", "0002"), 10)]
    write(file, start)
    fork = write(file.with_name("rollout-fork.jsonl"), header(FORK, forked_from_id=THREAD), start, turn("aside", 20))

    assert Folded(file.parent).add(fork) == []


def test_a_client_reverts_a_migrated_turn_by_the_id_that_codex_gave_it():
    folded = Folded(AFTER, restoring=True)
    revert = {"id": 1, "method": "thread/revert", "params": {"threadId": THREAD, "beforeTurnId": "rollout-8"}}
    resumed = {"id": 0, "result": {"thread": {"id": THREAD}, "model": "m"}}

    for message in (resumed, revert, {"id": 1, "result": {}}):
        folded.take(Record("s", json.dumps(message).encode(), connection="server"))

    assert texts(folded) == (["One", "Uno"], "complete")


def test_linked_folders_are_read_once_and_keep_their_home(tmp_path):
    home, disk = tmp_path / "home", shutil.copytree(BEFORE, tmp_path / "disk/2026/01/20")
    home.mkdir()
    for link, target in {home / "sessions": "disk", home / "again": "disk", disk / "circle": "home"}.items():
        link.symlink_to(tmp_path / target)

    [path] = expand([home])

    assert open_rollout(path, 10_000).home == home
    assert [rollout.path for rollout in Home(home, 10_000).rollouts_of(THREAD)] == [path]


def test_a_damaged_line_is_one_dead_letter_however_often_it_is_read(file):
    write(file, header(), turn("1"))
    file.write_text(file.read_text().replace('"re: 1"', '"re: 1'))

    assert len(Folded(file, file).of("dead_letter")) == 1
    assert sum(record.sequence is not None for record in read_records([file])) == 1


def items(messages):
    return [text_of(json.loads(bytes(m.body["params"]["item"]))) for m in messages if "item" in m.body["params"]]


def reader(file, position):
    return RolloutReader([open_rollout(file, 10_000)], position=json.loads(json.dumps(position)))


def test_a_saved_position_leaves_out_only_what_the_file_still_has(file):
    start, second = [*header(), *turn("1")], turn("2")
    list((first := reader(write(file, start, second[:3]), {})).read(finish=True))

    assert items(reader(write(file, start, second, turn("3")), first.position).read()) == exchange("3")
    assert items(reader(write(file, start, turn("4"), turn("5")), first.position).read()) == exchange("1", "4", "5")
    assert items(reader(write(file, start), first.position).read()) == exchange("1")


def test_nothing_is_read_of_another_thread_that_is_appended_to_a_growing_file(file):
    joined = [*header(), *turn("1"), *header(FORK), *turn("theirs")]
    growing = RolloutReader([open_rollout(write(file, joined), 10_000)], position={}, report=Report())
    assert list(growing.read())[-1].loses_item

    write(file, joined, turn("theirs too"))

    assert list(growing.read()) == []


def test_a_growing_file_is_read_by_whole_lines_until_it_is_rewritten(file):
    start = [*header(), *turn("1")]
    whole = write(file, start, turn("2")).read_bytes()
    file.write_bytes(whole[: whole.index(b"re: 2")])
    growing = reader(file, {})

    assert items(growing.read()) == [*exchange("1"), "2"]
    file.write_bytes(whole)
    assert items(growing.read()) == ["re: 2"]
    write(file, start, turn("3"), turn("4"))
    with pytest.raises(FileRewritten):
        list(growing.read())
