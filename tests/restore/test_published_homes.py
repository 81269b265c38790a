"""Workers' homes that are published without their recording. A restored fork lies there without its parent."""

from itertools import permutations

import pytest

from tests.cache.stories import user
from tests.capture.oracle import Folded, text_of

pytestmark = pytest.mark.codex


def fork_of(server, thread):
    return server.request("thread/fork", threadId=thread)["thread"]["id"]


def said_in(folded, thread):
    history = folded.served(folded.timeline_of(thread))
    assert history["reasons"] == []
    return [text_of(item) for item in history["items"] if item.get("role") == "user"]


@pytest.mark.parametrize("is_rebuilt", [False, True], ids=["plain", "begun by an injection"])
def test_each_thread_has_its_own_history_and_bill_in_any_order(disks, is_rebuilt):
    with disks.server("a") as server:
        root, opening = server.start_thread(), ["once"] * is_rebuilt
        for text in opening:
            server.request("thread/inject_items", threadId=root, items=[user(text)])
        server.turn(root, "one")
        server.turn(child := fork_of(server, root), "two")
        server.request("thread/inject_items", threadId=(grandchild := fork_of(server, child)), items=[user("a note")])
        server.turn(grandchild, "three")
        server.stop()
    homes = [server.home]
    for name, thread in (("b", child), ("c", grandchild)):
        with disks.server(name) as server:
            server.request("thread/resume", threadId=thread)
            server.turn(thread, f"on {name}")
            server.stop()
        homes.append(server.home)

    wanted = {root: ["one"], child: ["one", "two", "on b"], grandchild: ["one", "two", "a note", "three", "on c"]}
    for order in permutations(homes):
        folded = Folded(*order, restoring=True)
        assert [said_in(folded, thread) for thread in wanted] == [opening + said for said in wanted.values()]
        assert (folded.tokens, folded.add(*order)) == (15 * 5, [])


def test_a_note_is_kept_that_a_fork_was_given_after_taking_back_its_only_turn(disks):
    with disks.server("a") as first:
        first.turn(root := first.start_thread(), "one")
        turn = first.turn(fork := fork_of(first, root), "two")
        first.stop()
    with disks.server("b") as second:
        second.request("thread/resume", threadId=fork)
        second.request("thread/revert", threadId=fork, beforeTurnId=turn)
        second.request("thread/inject_items", threadId=fork, items=[user("a note")])
        second.turn(fork, "three")
        second.stop()

    assert said_in(Folded(first.home, second.home), fork) == ["one", "a note", "three"]
