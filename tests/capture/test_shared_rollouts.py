"""Real servers that fork a rollout in mid-turn, or write one together."""

import pytest

from tests.cache.stories import user
from tests.capture.oracle import Agent, Folded, as_shown, text_of
from tests.capture.test_following import Bench, each_server, review
from tests.support.appserver import OLDEST, say
from tests.support.appserver.model import OLD_MODEL
from tests.support.waiting import wait_until


class Hesitant(Agent):
    """A model that can stall after it has said something."""

    def _script(self, shown):
        if text_of(shown[-1]) == "hesitate":
            yield say("looking")
            self.go_on.wait(60)
        yield say("ok")


@pytest.fixture
def bench(tmp_path, version, model_name):
    with Hesitant(model_name) as model:
        yield Bench(tmp_path, model, version)


def hesitate(bench, server):
    thread = server.start_thread()
    server.turn(thread, "one")
    server.start_turn(thread, "hesitate")
    item = b'"response_item","payload":{"type":"message"'

    def is_written():
        lines = (line for file in bench.home.rglob("rollout-*") for line in file.read_bytes().splitlines())
        return any(item in line and b"looking" in line for line in lines)

    wait_until(is_written, "the model's first words")
    return thread


def fork(server, thread):
    server.turn(server.request("thread/fork", threadId=thread)["thread"]["id"], "aside")


@each_server
@pytest.mark.parametrize("is_killed", [False, True], ids=["in mid-turn", "after a kill"])
def test_a_fork_has_its_parents_last_words(bench, is_killed):
    with bench.server() as server:
        thread = hesitate(bench, server)
        if is_killed:
            server.kill_behind_wrapper()
        else:
            fork(server, thread)
            start = len(server.received)
            bench.model.go_on.set()
            server.wait_for(lambda message: message.get("method") == "turn/completed", start)
            server.stop()
    if is_killed:
        with bench.server() as server:
            fork(server, thread)
            server.stop()

    for source in (bench.tapped, bench.home):
        folded = Folded(source)
        history = folded.served(folded.branch(reason="fork"))
        assert (as_shown(history), history["verdict"]) == (bench.model.last_conversation(), "complete")


@each_server
def test_a_fork_of_a_resumed_thread_has_a_note_for_each_turn_that_was_cut_off(bench):
    with bench.server() as server:
        thread = hesitate(bench, server)
        server.kill_behind_wrapper()
    with bench.server() as server:
        server.request("thread/resume", threadId=thread)
        thread = server.request("thread/fork", threadId=thread)["thread"]["id"]
        server.request("thread/inject_items", threadId=thread, items=[user("one")])
        fork(server, thread)
        server.stop()

    for source in (bench.tapped, bench.home):
        folded = Folded(source)
        history = folded.served(folded.of("timeline.started", "timeline")[-1])
        assert (as_shown(history), history["reasons"]) == (bench.model.last_conversation(), [])


@each_server
def test_a_review_stays_with_its_thread_though_a_fork_repeats_it(bench):
    with bench.server() as server:
        server.turn(thread := server.start_thread(), "one")
        review(server, thread)
        fork(server, thread)
        server.request("thread/archive", threadId=thread)  # So that the fork's file is met first.
        server.stop()

    bench.check_both_orders(lambda folded: folded.branch(reason="fork"))
    assert Folded(bench.home).of("timeline.started", "parent") == ["main", "main"]


@each_server
def test_a_fork_straight_after_an_injection_has_the_injected_item_once(bench):
    with bench.server(raw=True) as server:
        server.turn(thread := server.start_thread(), "one")
        server.request("thread/inject_items", threadId=thread, items=[user("a note")])
        fork(server, thread)
        server.stop()

    bench.check_both_orders(lambda folded: folded.branch(reason="fork"))


@each_server
@pytest.mark.parametrize("added", [[], [user("a note")]], ids=["short", "with a note"])
@pytest.mark.parametrize("is_elsewhere", [False, True], ids=["same server", "next server"])
def test_a_fork_of_a_rebuild_that_has_had_no_turn_has_only_what_was_injected(bench, added, is_elsewhere):
    with bench.server() as server:
        server.turn(thread := server.start_thread(), "one")
        first_turn = Folded(bench.home).served()["items"]
        server.turn(thread, "two")
        server.stop()
    with bench.server() as server:
        server.request("thread/inject_items", threadId=(thread := server.start_thread()), items=first_turn + added)
        if not is_elsewhere:
            fork(server, thread)
        server.stop()
    if is_elsewhere:
        with bench.server() as server:
            fork(server, thread)
            server.stop()

    for sources in ([bench.tapped], [bench.home], [bench.tapped, bench.home], [bench.home, bench.tapped]):
        folded = Folded(*sources)
        bench.check(folded, folded.branch(reason="fork"))


@pytest.mark.codex
@pytest.mark.parametrize(("version", "model_name"), [(OLDEST, OLD_MODEL)])
def test_two_servers_that_reach_equal_totals_are_both_billed(bench):
    """Later versions refuse a second writer on one machine."""
    with bench.server() as one, bench.server() as other:
        thread = one.start_thread()
        one.turn(thread, "first")
        other.request("thread/resume", threadId=thread)
        for server in (one, other, one, other):
            server.turn(thread, "again")
        one.stop()
        other.stop()

    for sources in ([bench.tapped], [bench.home], [bench.tapped, bench.home]):
        assert Folded(*sources).tokens == 15 * 5
