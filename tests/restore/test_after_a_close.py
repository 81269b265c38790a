"""Forks, rebuilds and sub-agents that go on after their session was closed, so that the operator has forgotten them."""

import json

import pytest

from tests.cache.stories import user
from tests.capture.oracle import Folded

pytestmark = pytest.mark.codex


def resume(server, thread, prompt):
    server.request("thread/resume", threadId=thread)
    server.turn(thread, prompt)


def wait_for_sub_agent(server, parent):
    server.wait_for(lambda m: m.get("method") == "turn/completed" and m["params"]["threadId"] != parent)


@pytest.mark.parametrize("is_alone", [False, True], ids=["restored", "with only its own file"])
def test_a_fork_and_its_parent_each_keep_their_own_history(disks, is_alone):
    with disks.server("a") as server:
        server.turn(parent := server.start_thread(), "one")
        fork = server.request("thread/fork", threadId=parent)["thread"]["id"]
        server.turn(fork, "aside")
        server.stop()
    with disks.server("b") as server:
        resume(server, fork, "more")
        server.stop()
    disks.close_session()
    with disks.server("b" if is_alone else "c", restores=not is_alone) as server:
        server.request("thread/resume", threadId=fork)
        server.request("thread/inject_items", threadId=fork, items=[user("a note")])
        server.turn(fork, "last")
        server.stop()

    assert (disks.said(), disks.said(reason="fork")) == (["one"], ["one", "aside", "more", "a note", "last"])
    assert len(Folded(disks.out).of("timeline.started")) == 2 - is_alone
    with disks.server("d") as server:
        resume(server, parent, "two")
        server.stop()
    for homes in ([], [disks.folder / "b" / "codex-home"]):
        assert disks.said(*homes) == ["one", "two"]
        assert disks.said(*homes, reason="fork") == ["one", "aside", "more", "a note", "last"]


def test_a_rebuild_that_left_the_history_and_had_no_turn_does_not_get_back_what_it_left_out(disks):
    with disks.server("a") as server:
        server.turn(thread := server.start_thread(), "one")
        server.turn(thread, "two")
        items = [*Folded(disks.out).served()["items"][:2], user("a note")]
        server.request("thread/inject_items", threadId=(thread := server.start_thread()), items=items)
        server.stop()
    disks.close_session()
    with disks.server("b") as server:
        resume(server, thread, "last")
        server.stop()

    assert disks.said() == ["one", "a note", "last"]


def test_a_note_that_a_rebuild_left_out_does_not_come_back_when_an_old_home_is_published(disks):
    with disks.server("a") as first:
        first.turn(first.start_thread(), "one")
        first.stop()
    items = Folded(disks.out).served()["items"]
    with disks.server("b") as server:
        thread = server.start_thread()
        server.request("thread/inject_items", threadId=thread, items=[*items, user("a note")])
        server.stop()
    disks.close_session()
    with disks.server("c") as server:
        server.request("thread/resume", threadId=thread)
        server.stop()
    with disks.server("d") as server:
        server.request("thread/inject_items", threadId=(thread := server.start_thread()), items=items)
        server.turn(thread, "last")
        server.stop()

    assert disks.said(first.home) == ["one", "last"]


def test_a_sub_agent_that_is_woken_has_its_earlier_turn_first(disks):
    with disks.server("a") as server:
        server.turn(thread := server.start_thread(), "delegate")
        wait_for_sub_agent(server, thread)
        server.turn(thread, "and then")
        server.stop()
    disks.close_session()
    with disks.server("b") as server:
        resume(server, thread, "follow up")
        wait_for_sub_agent(server, thread)
        server.stop()

    folded = Folded(disks.out)
    history = folded.served(folded.branch(reason="sub_agent"))
    tasks = [json.dumps(item) for item in history["items"] if item["type"] == "agent_message"]
    assert ["child task" in tasks[0], "second task" in tasks[1], len(tasks)] == [True, True, 2]
    assert (folded.of("timeline.started", "reason"), folded.of("timeline.incomplete")) == (["sub_agent"] * 2, [])
