"""The real core and the history builder together: what is served can be injected, and changes nothing."""

import json
import random
from collections import Counter

import msgspec
import pytest

from itemfold import Folder, Record
from itemfold.capture.files import read_records
from itemfold.replay.database import open_database
from itemfold.replay.history import Reader, Unknown
from itemfold.replay.store import CACHED_TOPICS, Store
from itemfold.wire.events import ItemEvent, ItemRevised, ItemsRetracted, TimelineStarted
from itemfold.wire.repairs import is_aborted_output
from tests.replay.stories import apply, assistant, call, output, reasoning, user
from tests.support.deployment import RECORDINGS, itemfold

ALL_RECORDINGS = pytest.mark.parametrize("recording", sorted(RECORDINGS.glob("*.jsonl")), ids=lambda path: path.stem)


class Loop:
    """A folder whose events go straight into a cache."""

    def __init__(self, database):
        self._folder, self._store, self._reader = Folder(), Store(database), Reader(database)

    def fold(self, record):
        outcome = self._folder.fold(record)
        assert outcome.verdict != "rejected", outcome.rule
        apply(self._store, [(topic, event) for topic, event in outcome.events if topic in CACHED_TOPICS])
        return [event for _, event in outcome.events]

    def send(self, method, request_id=None, **params):
        message = {"method": method, "params": params} | ({"id": request_id} if request_id else {})
        return self.fold(Record("chat", msgspec.json.encode(message)))

    def raw(self, thread, turn, item):
        return self.send("rawResponseItem/completed", threadId=thread, turnId=turn, item=item)

    def history(self, timeline="main"):
        try:
            return self._reader.history("chat", timeline)
        except Unknown:
            return None

    def rebuild(self, thread, *, request=True):
        """Inject the served history into a new thread, hear its echoes, and return the items that this changed."""
        items = self.history().items
        events = self.send("thread/inject_items", 900, threadId=thread, items=items) if request else []
        for item in items:
            events += self.raw(thread, "auto-compact-0", item)
        return [event for event in events if isinstance(event, ItemEvent | ItemsRetracted)]


@pytest.fixture
def loop():
    with open_database() as database:
        yield Loop(database)


def assert_acceptable(items):
    """What the Responses API asks of a replay, checked without the product's code."""
    ids = Counter(item["id"] for item in items if item.get("id"))
    assert max(ids.values(), default=1) == 1
    waiting, called = Counter(), set()
    for item, following in zip(items, [*items[1:], user("next")], strict=False):
        call_id = item.get("call_id")
        assert len(call_id or "") <= 64
        if item["type"] == "reasoning":
            assert following.get("role", "assistant") == "assistant" and not following["type"].endswith("_output")
        elif item["type"].endswith("_output"):
            assert call_id in called
            waiting[call_id] = max(0, waiting[call_id] - 1)
        elif call_id is not None:
            called.add(call_id)
            waiting[call_id] += 1
    assert not +waiting


def unrepaired_part(history):
    """The bytes of each item that no repair has made up."""
    return [msgspec.json.encode(item) for item in history.items if not is_aborted_output(item)]


@ALL_RECORDINGS
def test_a_recording_is_served_as_it_is_labelled(loop, recording):
    for record in read_records([recording]):
        loop.fold(msgspec.structs.replace(record, session="chat"))
    expected = json.loads(recording.with_suffix(".expected.json").read_text())["history"]
    history = loop.history()

    assert history.verdict != "incomplete"
    assert_acceptable(history.items)
    if history.verdict == "complete":
        served = [(item.get("id"), item.get("call_id")) for item in history.items]
        assert len(served) == len(expected)
        assert served == [
            (label.get("id", ids[0]), label.get("call_id")) for label, ids in zip(expected, served, strict=True)
        ]


@ALL_RECORDINGS
@pytest.mark.parametrize("with_request", [True, False], ids=["both directions", "server only"])
def test_injecting_a_recordings_history_changes_nothing(loop, recording, with_request):
    for record in read_records([recording]):
        loop.fold(msgspec.structs.replace(record, session="chat"))
    before = loop.history()

    assert loop.rebuild("rebuilt", request=with_request) == []
    assert loop.history().items == before.items


@ALL_RECORDINGS
def test_what_has_been_served_keeps_its_bytes_as_a_recording_plays(loop, recording):
    served = []
    for record in read_records([recording]):
        events = loop.fold(msgspec.structs.replace(record, session="chat"))
        if history := loop.history():
            if not any(isinstance(event, ItemRevised | ItemsRetracted) for event in events):
                assert unrepaired_part(history)[: len(served)] == served
            served = unrepaired_part(history)


class Conversation:
    """Random turns from an awkward provider, on a server that dies now and then."""

    def __init__(self, loop, seed):
        self.loop, self.rng, self.thread = loop, random.Random(seed), "thread-0"
        self.item_ids = self.rng.choice(["unique", "unique", "none", "reused"])
        self.call_ids = self.rng.choice(["unique", "reused", "long", "empty"])
        self.count = 0

    def number(self):
        self.count += 1
        return self.count

    def say(self, turn, item, prefix=None):
        item.pop("id", None)
        if prefix and self.item_ids != "none":
            item["id"] = f"{prefix}_{self.number() if self.item_ids == 'unique' else 0}"
            if prefix != "fc":
                view = {"type": "reasoning" if prefix == "rs" else "agentMessage", "id": item["id"]}
                self.loop.send("item/started", threadId=self.thread, turnId=turn, item=view)
        self.loop.raw(self.thread, turn, item)

    def call_id(self, index):
        forms = {"unique": f"call_{self.number()}", "reused": f"call_{index}", "long": f"{index:070}", "empty": ""}
        return forms[self.call_ids]

    def turn(self):
        """Play one turn, and say whether the server lived through it."""
        rng, turn = self.rng, f"turn-{self.number()}"
        self.loop.send("turn/started", threadId=self.thread, turn={"id": turn})
        self.say(turn, user(rng.choice(["continue", f"prompt {self.number()}"])))
        while rng.random() < 0.6:
            self.say(turn, reasoning("", f"sealed {self.number()}"), "rs")
            if rng.random() < 0.1:
                return False
            calls = [self.call_id(index) for index in range(rng.randint(1, 3))]
            for call_id in calls:
                self.say(turn, call(call_id, json.dumps({"q": self.number()})), "fc")
            self.loop.send("rawResponse/completed", threadId=self.thread, turnId=turn)
            for call_id in calls:
                if rng.random() < 0.12:
                    return False
                self.say(turn, output(call_id, rng.choice(["ok", f"result {self.number()}"])))
        self.say(turn, assistant(rng.choice(["done", f"answer {self.number()}"])), "msg")
        self.loop.send("turn/completed", threadId=self.thread, turn={"id": turn, "status": "completed"})
        return True


@pytest.mark.parametrize("seed", range(60))
def test_a_random_conversation_survives_rebuilds_from_the_cache(loop, seed):
    conversation, served = Conversation(loop, seed), []
    for number in range(1, 9):
        lived = conversation.turn()
        history = loop.history()
        items = [msgspec.json.encode(item) for item in history.items]

        assert history.verdict != "incomplete"
        assert_acceptable(history.items)
        assert items[: len(served)] == served
        assert len(items) > len(served)
        served = items
        if not lived or conversation.rng.random() < 0.5:
            conversation.thread = f"thread-{number}"
            assert loop.rebuild(conversation.thread, request=conversation.rng.random() < 0.7) == []


def test_the_cache_follows_a_harness_that_compacts_its_log(loop):
    for item in (user("one"), assistant("uno", id="msg_1"), user("two"), call("call_0", id="fc_1")):
        loop.raw("thread-1", "turn-1", item)
    compacted = [user("summary"), *loop.history().items[2:]]

    loop.send("harness/historyReplaced", items=compacted)

    assert (loop.history().items, loop.history().reasons) == (compacted, ["unanswered_call"])
    assert loop.rebuild("thread-2") == []


def test_forks_of_forks_begin_with_all_that_their_parent_had(loop):
    def fork(source, name):
        events = loop.send("thread/started", thread={"id": name, "forkedFromId": source})
        loop.raw(name, "turn-1", user(name))
        return next(event.timeline for event in events if isinstance(event, TimelineStarted))

    loop.raw("root", "turn-1", user("root"))
    fork("root", "child")
    grandchild = fork("child", "grandchild")
    loop.send("harness/historyReplaced", items=[user("summary")])

    assert loop.history(grandchild).items == [user("root"), user("child"), user("grandchild")]


def test_history_reads_what_fold_writes(loop, tmp_path):
    recording = RECORDINGS / "awkward-ids-v169.jsonl"
    for record in read_records([recording], "chat"):
        loop.fold(record)
    assert itemfold("fold", recording, "--session", "chat", "--out", tmp_path).returncode == 0

    printed = itemfold("history", tmp_path, "--session", "chat").stdout

    assert printed == msgspec.json.encode(loop.history()).decode() + "\n"
