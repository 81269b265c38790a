"""`History`, the SQLite example and the cache make the same histories of the same events."""

import json
import re
import runpy
import sqlite3
from collections import defaultdict
from contextlib import chdir, closing
from pathlib import Path

import pytest

from itemfold import ItemfoldError
from itemfold.cli.outputs import EventFiles
from itemfold.consumer import History, Unreadable, decode, encode, events
from itemfold.wire.decoding import CACHED_TOPICS
from tests.cache.stories import Story, history_of, user
from tests.cli.support import run
from tests.core.chat import Wire
from tests.core.workers import Fleet
from tests.support.deployment import RECORDINGS

ROOT = Path(__file__).parents[2]
EXAMPLE, PAGE = ROOT / "examples/sqlite_consumer.py", ROOT / "docs/consumers.md"
example = runpy.run_path(str(EXAMPLE))


def history_from(emitted):
    history = History()
    for event in emitted:
        history.apply(decode("items", encode(event)))
    return history


def without_ids(items):
    return [item | {"id": None, "call_id": None} for item in items]


def check_agreement(records):
    epochs = defaultdict(list)
    for topic, event in records:
        epochs[event.session, event.epoch].append((topic, event))
    for (session, _), own in epochs.items():
        history = history_from(on_items := [event for topic, event in own if topic == "items"])
        with closing(sqlite3.connect(":memory:")) as database:
            database.executescript(example["SCHEMA"])
            for event in on_items:
                example["apply"](database, event)
            for timeline in history.timelines:
                items = [json.loads(encode(event.item)) for event in history.items(timeline)]
                served = history_of(own, session, timeline, repairs="none")
                assert without_ids(items) == without_ids(served["items"])
                assert history.gaps(timeline) == set(served["reasons"])
                rows = database.execute("SELECT item FROM items WHERE timeline = ? ORDER BY position", [timeline])
                assert [json.loads(item) for (item,) in rows] == items
    assert epochs


@pytest.mark.parametrize(
    "path",
    [
        ROOT / "tests/capture/rollouts/0.169.0",
        *(RECORDINGS / f"{name}.jsonl" for name in ("revert-v169", "revision-in-place", "sub-agent-v169")),
        *(RECORDINGS / f"served/{name}.jsonl" for name in ("two-writers", "gap-muted-notifications")),
    ],
    ids=lambda path: path.name,
)
def test_on_real_traffic(path):
    check_agreement(EventFiles.at([path], CACHED_TOPICS).events())


@pytest.mark.parametrize("seed", range(8))
def test_with_workers_that_take_over_from_each_other(tmp_path, seed):
    fleet = Fleet(tmp_path, seed, Wire(restoring=False))
    for _ in range(14):
        fleet.act()
    check_agreement(pair for pair in fleet.finish().wire.emitted if pair[0] in CACHED_TOPICS)


def test_a_fork_keeps_what_it_inherited_whatever_becomes_of_its_parent():
    story = Story()
    a, *_ = story.says("a", "b", "c")
    story.incomplete()
    for name in ("fork", "replaced"):
        story.branch(name, "main", 2)
        story.says("d", timeline=name)
    story.branch("grandchild", "fork", 1)
    story.branch("lost", "main", 1, "superseded")
    story.move("main", 1, "lost")
    story.revise(a, content=user("A")["content"])
    story.emit("items", events.TimelineFilled(timeline="main", reason="dead_letter"))
    story.retract(0, "replaced", "replaced")
    story.says("e", timeline="replaced")
    story.branch("unplaced", "main", None)
    check_agreement(story.records())

    history = history_from(story.items + story.items)
    said = {name: "".join(e.item["content"][0]["text"] for e in history.items(name)) for name in history.timelines}
    assert said == {"main": "A", "fork": "abd", "replaced": "e", "grandchild": "abd", "lost": "abc", "unplaced": ""}
    assert [history.gaps(name) for name in ("main", "fork", "replaced")] == [set(), {"dead_letter"}, set()]


def test_a_missed_event_is_a_gap_and_another_epochs_event_is_refused():
    story = Story()
    assert history_from(story.says("a", "b")[1:]).gaps() == {"sequence_gap"}
    with pytest.raises(ItemfoldError, match="one epoch"):
        history_from([*story.items, *Story(epoch="another").says("c")])


@pytest.mark.parametrize("topic", events.OUTPUT_TOPICS)
def test_a_later_releases_event_is_unknown_and_other_bytes_are_unreadable(topic):
    event = decode(topic, b'{"v": 1, "type": "item.sung", "session": "s", "epoch": "e", "seq": 3, "tune": 1}')
    assert event == events.UnknownEvent(session="s", epoch="e", seq=3)
    for value in (b"", b"[]", b"{}", b"\xff"):
        with pytest.raises(Unreadable):
            decode(topic, value)


def test_the_manuals_example_on_the_output_of_fold(tmp_path, capsys):
    run("fold", RECORDINGS / "revert-v169.jsonl", "--out", tmp_path / "folded")
    with chdir(tmp_path):
        exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], {})
    wanted = json.loads((RECORDINGS / "revert-v169.expected.json").read_text())["history"]
    assert capsys.readouterr().out == f"revert-v169 {len(wanted)} []\n"
