"""What the rules assume of the App Server, held against the real one."""

import threading

import pytest

from tests.cache.stories import user
from tests.capture.support import fold, histories, label, of_type
from tests.core.chat import IDLE, Wire
from tests.support.appserver import OLDEST, AppServer, ScriptedModel, each_server, say


class Repeater:
    """A model that repeats each prompt, and keeps the one called `slow` waiting."""

    def __init__(self):
        self.asked, self.go_on = threading.Event(), threading.Event()

    def __call__(self, shown):
        if label(shown[-1]) == "slow":
            self.asked.set()
            self.go_on.wait(60)
        return [say(f"re: {label(shown[-1])}")]


def plain(server, thread, _):
    server.turn(thread, "second")


def injected(server, thread, _):
    server.request("thread/inject_items", threadId=thread, items=[user("injected")])


def steered(server, thread, model):
    turn = server.start_turn(thread, "slow")
    model.asked.wait(60)
    server.request("turn/steer", threadId=thread, expectedTurnId=turn, input=[{"type": "text", "text": "steer"}])
    model.go_on.set()
    server.finish_turn(turn)


def compacted(server, thread, _):
    start = len(server.received)
    server.request("thread/compact/start", threadId=thread)
    server.wait_for(lambda message: message.get("method") == "turn/completed", start)


@pytest.mark.parametrize("last_step", [plain, injected, steered, compacted])
def test_a_rollback_never_retracts_what_the_model_still_sees(tmp_path, last_step):
    script, wire = Repeater(), Wire(restoring=False)
    with ScriptedModel(script) as model, AppServer(tmp_path, model, OLDEST) as server:
        thread = server.start_thread()
        server.turn(thread, "first")
        last_step(server, thread, script)
        server.request("thread/rollback", threadId=thread, numTurns=1)
        server.turn(thread, "last")
        server.stop()
    for line in server.transcript:
        wire.fold(line)
    backfill = fold(server.home)
    seen = [text for text in map(label, model.inputs[-1]) if not text.startswith("<")]

    assert wire.gauges == IDLE
    # A rollout shows which turn was a compaction, so there that cut is known.
    for events, known in ((wire.events, [plain]), (backfill, [plain, compacted])):
        (history,), reasons = histories(events), [event["reason"] for event in of_type("timeline.incomplete", events)]
        if last_step in known:
            assert (history, reasons) == ([*seen, "re: last"], [])
        else:
            assert (set(seen) - set(history), reasons) == (set(), ["unknown_cut"])


class Stalling(ScriptedModel):
    """A model that stops in the middle of its message."""

    def respond(self, request):
        yield "response.created", {"response": {"id": "resp_1"}}
        yield "response.output_item.added", {"item": say("", id="msg_1")}
        yield "response.output_text.delta", {"item_id": "msg_1", "delta": "half"}
        self.script.go_on.wait(60)


@each_server
def test_a_message_that_is_interrupted_halfway_is_no_item_and_no_gap(tmp_path, version, model_name):
    script, wire = Repeater(), Wire(restoring=False)
    with Stalling(script, model_name) as model, AppServer(tmp_path, model, version) as server:
        thread = server.start_thread()
        turn = server.start_turn(thread, "first")
        server.wait_for(lambda message: message.get("method") == "item/agentMessage/delta")
        server.request("turn/interrupt", threadId=thread, turnId=turn)
        server.finish_turn(turn)
        script.go_on.set()
    for line in server.transcript:
        wire.fold(line)

    assert [text for text in map(label, wire.history) if text != "<turn_aborted>"] == ["first"]
    assert (wire.of("turn.completed", "status"), wire.of("timeline.incomplete"), wire.gauges) == (
        ["interrupted"],
        [],
        IDLE,
    )
