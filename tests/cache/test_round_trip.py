"""The real core and the history builder together: what is served can be injected, and changes nothing."""

import json

import msgspec
import pytest

from itemfold import Record
from itemfold.wire.events import ItemRevised, ItemsRetracted, TimelineStarted
from itemfold.wire.repairs import is_aborted_output
from tests.cache.loop import assert_acceptable
from tests.cache.stories import assistant, call, output, reasoning, user
from tests.support.appserver import AppServer, ScriptedModel, each_server, say
from tests.support.deployment import RECORDINGS, itemfold

REPAIRS = {
    "empty-call-id": ["empty_call_id"],
    "awkward-ids-v169": ["long_call_id"],
    "injected-echo-in-ordinary-turn": ["stranded_reasoning"],
    "null-inside-arguments": ["unanswered_call"],
    "reused-item-id-v147": ["repeated_reasoning_id", "repeated_item_id"],
    "reused-item-id-v169": ["repeated_reasoning_id", "repeated_item_id"],
    "revision-in-place": ["stranded_reasoning"],
    "snapshots-cumulative": ["stranded_reasoning"],
}
ALL_RECORDINGS = pytest.mark.parametrize("recording", sorted(RECORDINGS.glob("*.jsonl")), ids=lambda path: path.stem)


def unrepaired_part(history):
    """The bytes of each item that no repair has made up."""
    return [msgspec.json.encode(item) for item in history.items if not is_aborted_output(item)]


@ALL_RECORDINGS
def test_a_recording_is_served_as_it_is_labelled(loop, recording):
    list(loop.play(recording))
    expected = json.loads(recording.with_suffix(".expected.json").read_text())["history"]
    history = loop.history()

    assert history.reasons == REPAIRS.get(recording.stem, [])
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
    list(loop.play(recording))
    before = loop.history()

    assert loop.rebuild("rebuilt", request=with_request) == []
    assert loop.history().items == before.items


@ALL_RECORDINGS
def test_what_has_been_served_keeps_its_bytes_as_a_recording_plays(loop, recording):
    served = []
    for events in loop.play(recording):
        if history := loop.history():
            if not any(isinstance(event, ItemRevised | ItemsRetracted) for event in events):
                assert unrepaired_part(history)[: len(served)] == served
            served = unrepaired_part(history)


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
    list(loop.play(recording))
    assert itemfold("fold", recording, "--session", "chat", "--out", tmp_path).returncode == 0

    printed = itemfold("history", tmp_path, "--session", "chat").stdout

    assert printed == msgspec.json.encode(loop.history()).decode() + "\n"


@each_server
def test_a_real_app_server_shows_the_model_a_repaired_history_as_it_is(loop, tmp_path, version, model_name):
    damaged = [
        user("go"),
        output("call_gone"),
        reasoning("rs_0"),
        call("c" * 70, id="fc_0"),
        call("call_0", id="fc_1"),
        {"type": "custom_tool_call", "call_id": "call_1", "name": "exec", "input": "wait()"},
        {"type": "tool_search_call", "call_id": "call_2", "execution": "client", "arguments": {"query": "x"}},
        output("c" * 70),
        reasoning("rs_1"),
    ]
    for item in damaged:
        loop.raw("thread-1", "turn-1", item)
    served = loop.history()
    assert served.reasons == ["orphan_output", "stranded_reasoning", "unanswered_call", "long_call_id"]

    with ScriptedModel(lambda _: [say("ok")], model_name) as model, AppServer(tmp_path, model, version) as server:
        thread = server.start_thread()
        server.request("thread/inject_items", threadId=thread, items=served.items)
        server.turn(thread, "again")
    for line in server.transcript:
        loop.fold(Record("chat", line))

    def outline(items):
        items = [item for item in items if item["type"] not in ("message", "additional_tools")]
        return [(item["type"], item.get("call_id"), item.get("output")) for item in items]

    assert outline(model.inputs[0]) == outline(served.items)
    *kept, prompt, answer = loop.history().items
    assert (kept, prompt["role"], answer["role"]) == (served.items, "user", "assistant")
