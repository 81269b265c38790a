"""Threads without raw events, on real servers: the tap reads their rollouts."""

import shutil

import pytest

from tests.cache.stories import assistant, user
from tests.capture.oracle import Agent, Folded, as_shown, text_of
from tests.capture.support import read_lines
from tests.loop.harness import conversation
from tests.support.appserver import DEFAULT_MODEL, NEWEST, RECORDED, AppServer, on_servers
from tests.support.deployment import ITEMFOLD

each_server = on_servers(*RECORDED[:-1])
raw_or_not = pytest.mark.parametrize("raw", [True, False], ids=["raw", "followed"])


class Bench:
    def __init__(self, folder, model, version):
        self.folder, self.model, self.version = folder, model, version
        self.tapped, self.home = folder / "tapped.jsonl", folder / "codex-home"

    def server(self, *flags, tapped=True, raw=False):
        tap = (ITEMFOLD, "tap", "--session", "s", "--out", self.tapped, *flags, "--") if tapped else ()
        return AppServer(self.folder, self.model, self.version, wrapper=tap, raw=raw)

    def check(self, folded, timeline="main", **options):
        """The history is what the model last saw, and every response is counted once."""
        history = folded.served(timeline, **options)
        assert (history["verdict"], history["reasons"]) == ("complete", [])
        assert as_shown(history) == self.model.last_conversation()
        assert folded.tokens == 15 * len(self.model.inputs)

    def check_both_orders(self, timeline=lambda folded: "main", **options):
        for order in ([self.tapped], [self.home], [self.tapped, self.home], [self.home, self.tapped]):
            folded = Folded(order[0])
            assert folded.add(*order[1:]) == [], "the second telling adds nothing"
            self.check(folded, timeline(folded), **options)


@pytest.fixture
def bench(tmp_path, version, model_name):
    with Agent(model_name) as model:
        yield Bench(tmp_path, model, version)


def compact(server, thread):
    start = len(server.received)
    server.request("thread/compact/start", threadId=thread)
    server.wait_for(lambda message: message.get("method") == "turn/completed", start)


def review(server, thread):
    target = {"type": "custom", "instructions": "review it"}
    server.finish_turn(server.request("review/start", threadId=thread, target=target, delivery="inline")["turn"]["id"])


def take_back(server, thread, turn, version):
    if version == NEWEST:
        server.request("thread/revert", threadId=thread, beforeTurnId=turn)
    else:
        server.request("thread/rollback", threadId=thread, numTurns=1)


def shown_ids(folded):
    views = [params["item"] for params in folded.of("activity", "params") if "item" in params]
    return {view["id"] for view in views if view["type"] in ("userMessage", "agentMessage", "reasoning")}


@each_server
@raw_or_not
def test_a_resumed_thread_goes_on_giving_items_under_the_ids_that_activity_shows(bench, raw):
    with bench.server(raw=raw) as server:
        thread = server.start_thread()
        server.request("thread/inject_items", threadId=thread, items=[user("again"), assistant("ok")])
        server.turn(thread, "run")
        server.stop()
    with bench.server(raw=raw) as server:
        server.request("thread/resume", threadId=thread)
        server.turn(thread, "again")
        server.request("thread/inject_items", threadId=thread, items=[user("again")])
        server.turn(thread, "again")
        take_back(server, thread, server.turn(thread, "mistake"), bench.version)
        server.turn(thread, "run")
        server.stop()

    bench.check_both_orders()
    folded = Folded(bench.tapped, restoring=True)
    assert shown_ids(folded) <= set(folded.of("item.added", "item_id"))
    assert folded.of("timeline.incomplete") == []
    assert len(folded.of("turn.completed")) == 5
    # The model's own context names the home, in its items and in the rollout's lines.
    rest = [text for text in map(str, read_lines(bench.tapped)) if "rawResponseItem" not in text]
    assert not any(str(bench.home) in text for text in rest if "rollout/chunk" not in text)


@each_server
def test_resuming_or_forking_a_thread_that_was_never_tapped_brings_its_past(bench):
    with bench.server(tapped=False) as server:
        thread = server.start_thread()
        server.turn(thread, "run")
        server.stop()
    with bench.server() as server:
        fork = server.request("thread/fork", threadId=thread)["thread"]["id"]
        server.turn(fork, "in the fork")
        server.stop()
    bench.check(folded := Folded(bench.tapped), folded.branch(reason="fork"))
    bench.tapped.unlink()

    with bench.server() as server:
        server.request("thread/resume", threadId=fork)
        server.turn(fork, "run")
        server.stop()

    bench.check_both_orders(lambda folded: folded.branch(reason="fork"))


@each_server
@raw_or_not
def test_the_model_view_is_what_the_model_sees_after_compactions(bench, raw):
    with bench.server(raw=raw) as server:
        thread = server.start_thread()
        for _ in range(2):
            server.turn(thread, "again")
            server.turn(thread, "run")
            compact(server, thread)
        server.turn(thread, "again")
        server.stop()
    bench.check_both_orders(view="model")
    before = Folded(bench.tapped)

    with bench.server(raw=raw) as server:
        thread = server.start_thread()
        server.request("thread/inject_items", threadId=thread, items=before.served(view="model")["items"])
        server.turn(thread, "again")
        server.stop()

    after = Folded(bench.tapped, restoring=True)
    bench.check(after, view="model")
    assert after.served()["items"][:-2] == before.served()["items"]
    assert after.add(bench.home) == []


@on_servers()
def test_a_revert_and_a_fork_can_undo_a_compaction(bench):
    with bench.server() as server:
        thread = server.start_thread()
        first = server.turn(thread, "one")
        second = server.turn(thread, "two")
        compact(server, thread)
        server.turn(server.request("thread/fork", threadId=thread, lastTurnId=second)["thread"]["id"], "in the fork")
        bench.check(folded := Folded(bench.tapped), folded.branch(reason="fork"), view="model")
        take_back(server, thread, server.turn(thread, "three"), NEWEST)
        server.turn(thread, "four")
        bench.check(Folded(bench.tapped), view="model")
        take_back(server, thread, first, NEWEST)
        server.turn(thread, "five")
        server.stop()

    bench.check_both_orders(view="model")


@on_servers()
@pytest.mark.parametrize("is_inherited", [False, True], ids=["its own turn", "an inherited turn"])
def test_a_fork_is_not_billed_for_the_total_that_a_revert_goes_back_to(bench, is_inherited):
    with bench.server() as server:
        server.turn(thread := server.start_thread(), "one")
        inherited = server.turn(thread, "two")
        own = server.turn(fork := server.request("thread/fork", threadId=thread)["thread"]["id"], "three")
        take_back(server, fork, inherited if is_inherited else own, NEWEST)
        compact(server, fork)
        server.stop()

    assert [Folded(path).tokens for path in (bench.tapped, bench.home)] == [15 * 4] * 2


@each_server
@raw_or_not
def test_what_a_killed_server_had_written_is_picked_up(bench, raw):
    with bench.server(raw=raw) as server:
        server.start_turn(server.start_thread(), "run and stall")
        bench.model.stalled.wait(60)
        server.kill_behind_wrapper()

    folded = Folded(bench.tapped)
    assert conversation(folded.served()["items"]) == conversation(bench.model.inputs[-1])
    assert (folded.served()["verdict"], folded.of("turn.completed", "status")) == ("complete", ["interrupted"])
    assert folded.add(bench.home) == []


@each_server
def test_without_rollouts_the_gap_is_marked_at_once_and_a_backfill_fills_it(bench):
    with bench.server("--no-rollouts", raw=True) as server:
        thread = server.start_thread()
        server.turn(thread, "run")
        server.stop()
    with bench.server("--no-rollouts") as server:
        server.request("thread/resume", threadId=thread)
        server.turn(thread, "run")
        take_back(server, thread, server.turn(thread, "mistake"), bench.version)
        server.turn(thread, "again")
        server.stop()
    folded = Folded(bench.tapped, restoring=True)
    kinds = [event.get("method") or event["type"] for event in folded.events]
    assert kinds[kinds.index("timeline.incomplete") - 1] == "turn/started"
    assert folded.served()["reasons"] == ["missing_raw_items"]

    folded.add(bench.home)

    bench.check(folded)
    assert shown_ids(folded) <= set(folded.of("item.added", "item_id"))
    assert len(folded.of("turn.completed")) == 4


@on_servers()
def test_a_gap_that_a_rebuild_has_passed_cannot_be_filled_in_order(bench):
    with bench.server("--no-rollouts") as server:
        server.turn(server.start_thread(), "one")
        server.stop()
    shutil.copytree(bench.home / "sessions", first := bench.folder / "first")
    with bench.server(raw=True) as server:
        server.turn(server.start_thread(), "two")
        server.stop()

    history = Folded(bench.tapped, first).served()

    assert (list(map(text_of, history["items"])), history["reasons"]) == (["two", "ok", "one", "ok"], ["out_of_order"])


@on_servers()
def test_an_ephemeral_thread_without_raw_events_is_incomplete(bench):
    with bench.server() as server:
        server.turn(server.start_thread(ephemeral=True), "one")
        server.stop()

    folded = Folded(bench.tapped)
    assert (folded.served()["reasons"], folded.tokens) == (["missing_raw_items"], 15)


@each_server
@raw_or_not
def test_a_sub_agent_has_its_items_and_a_name(bench, raw):
    with bench.server(raw=raw) as server:
        thread = server.start_thread()
        server.turn(thread, "delegate")
        server.wait_for(lambda m: m.get("method") == "turn/completed" and m["params"]["threadId"] != thread)
        server.turn(thread, "and then")  # The parent's notice of its sub-agent's end comes when it will.
        server.stop()

    folded = Folded(bench.tapped)

    (child,) = folded.of("timeline.started")
    history = folded.served(child["timeline"])
    assert (history["verdict"], text_of(history["items"][-1])) == ("complete", "ok")
    assert folded.served()["verdict"] == "complete"
    assert folded.tokens == 15 * len(bench.model.inputs)
    assert [event for event in folded.add(bench.home) if event.get("class") != "context"] == []
    assert Folded(bench.home).of("timeline.started", "name") != [None]


@pytest.mark.codex
@pytest.mark.parametrize(("version", "model_name"), [(NEWEST, DEFAULT_MODEL)])
@pytest.mark.parametrize("past", ["fork", "review"])
def test_a_sub_agent_begins_with_a_past_that_its_parents_file_has_in_another_form(bench, past):
    with bench.server() as server:
        server.turn(thread := server.start_thread(), "one")
        if past == "fork":
            thread = server.request("thread/fork", threadId=thread)["thread"]["id"]
        else:
            review(server, thread)
        start = len(server.received)
        server.turn(thread, "delegate")
        server.wait_for(lambda m: m.get("method") == "turn/completed" and m["params"]["threadId"] != thread, start)
        server.stop()

    (seen,) = (shown for shown in bench.model.inputs if text_of(shown[-1]).startswith("Message Type: NEW_TASK"))
    for source in (bench.tapped, bench.home):
        folded = Folded(source)
        history = folded.served(folded.of("timeline.started", "timeline")[-1], repairs="openai")
        assert list(map(text_of, conversation(history["items"][:-1]))) == list(map(text_of, conversation(seen)))
        assert (folded.of("timeline.incomplete"), folded.tokens) == ([], 15 * len(bench.model.inputs))


@each_server
def test_a_raw_thread_is_followed_once_archiving_has_unloaded_it(bench):
    with bench.server(raw=True) as server:
        server.turn(thread := server.start_thread(), "one")
        for method in ("thread/archive", "thread/unarchive", "thread/resume"):
            server.request(method, threadId=thread)
        server.turn(thread, "run")
        server.stop()

    bench.check_both_orders()


@each_server
def test_the_note_that_ends_an_interrupted_turn_is_kept_once(bench):
    with bench.server(raw=True) as server:
        turn = server.start_turn(thread := server.start_thread(), "run and stall")
        assert bench.model.stalled.wait(60)
        server.request("turn/interrupt", threadId=thread, turnId=turn)
        server.finish_turn(turn)
        server.turn(thread, "again")
        server.stop()

    for sources in ([bench.tapped], [bench.tapped, bench.home], [bench.home, bench.tapped]):
        history = Folded(*sources).served()
        assert (as_shown(history), history["reasons"]) == (bench.model.last_conversation(), [])


@pytest.mark.codex
@pytest.mark.parametrize(("version", "model_name"), [(NEWEST, DEFAULT_MODEL)])
@raw_or_not
def test_the_automatic_reviewers_tokens_are_counted(bench, raw):
    with bench.server(raw=raw) as server:
        thread = server.start_thread(approvalPolicy="on-request", approvalsReviewer="auto_review")
        server.turn(thread, "run, asking first")
        server.turn(thread, "run, asking again")
        server.stop()

    assert len(bench.model.inputs) == 6
    bench.check_both_orders()
    assert Folded(bench.tapped).of("timeline.started", "role") == ["guardian"]


@each_server
@raw_or_not
def test_an_inline_review_has_a_timeline_of_its_own(bench, raw):
    with bench.server(raw=raw) as server:
        thread = server.start_thread()
        server.turn(thread, "one")
        review(server, thread)
        server.turn(thread, "two")
        server.stop()

    bench.check_both_orders()
    folded = Folded(bench.tapped, restoring=True)
    branch = folded.served(folded.branch(role="review"))
    assert (branch["verdict"], text_of(branch["items"][0]), len(branch["items"])) == ("complete", "review it", 2)
