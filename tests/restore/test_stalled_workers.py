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
    ("before", "after"), [("compact", "turn"), ("turn", "compact"), ("revert", "turn"), ("inject", "inject turn")]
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
