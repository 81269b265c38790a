"""A worker that was given up for dead does something that is no ordinary turn, after another has resumed its thread."""

import pytest

from tests.cache.stories import user
from tests.capture.oracle import Folded, as_shown
from tests.capture.test_following import compact

pytestmark = pytest.mark.codex

STEPS = {
    "turn": lambda server, thread, _: server.turn(thread, "again"),
    "compact": lambda server, thread, _: compact(server, thread),
    "inject": lambda server, thread, _: server.request("thread/inject_items", threadId=thread, items=[user("a note")]),
    "revert": lambda server, thread, first: server.request("thread/revert", threadId=thread, beforeTurnId=first),
}


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "followed"])
@pytest.mark.parametrize(
    ("before", "after"),
    [("compact", "turn"), ("turn", "compact"), ("revert", "turn"), ("inject", "inject turn")],
)
def test_main_is_what_the_later_worker_saw(disks, before, after, raw):
    with disks.server("a", raw=raw) as stalled, disks.server("b") as server:
        first = stalled.turn(thread := stalled.start_thread(), "one")
        STEPS[before](stalled, thread, first)
        server.request("thread/resume", threadId=thread)
        for step in after.split():
            STEPS[step](stalled, thread, first)
        stalled.stop()
        server.turn(thread, "last")
        server.stop()

    history = Folded(disks.out).served(view="model")
    assert (as_shown(history), history["reasons"]) == (disks.model.last_conversation(), [])


@pytest.mark.parametrize("step", ["compact", "inject"])
def test_the_same_holds_for_a_fork_that_has_had_no_turn(disks, step):
    with disks.server("a") as stalled, disks.server("b") as server:
        stalled.turn(thread := stalled.start_thread(), "one")
        fork = stalled.request("thread/fork", threadId=thread)["thread"]["id"]
        server.request("thread/resume", threadId=fork)
        STEPS[step](stalled, fork, None)
        stalled.stop()
        server.turn(fork, "last")
        server.stop()

    for folded in (Folded(disks.out), Folded(disks.out, stalled.home)):
        history = folded.served(folded.branch(reason="fork"), view="model")
        assert (as_shown(history), history["reasons"]) == (disks.model.last_conversation(), [])
