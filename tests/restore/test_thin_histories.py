"""Threads that move between real workers while they have no turn of their own, or none with an item."""

from contextlib import ExitStack

import pytest

from tests.cache.stories import user
from tests.capture.oracle import Folded, as_shown
from tests.capture.test_following import compact

pytestmark = pytest.mark.codex


class Story:
    def __init__(self, disks, servers):
        self.disks, self.servers, self.homes, self.seen, self.count = disks, servers, [], {}, 0
        self._start()
        self.thread = self.first = self.server.start_thread()
        self.turn()

    def _start(self, disk=None):
        self.server = self.servers.enter_context(self.disks.server(disk or str(len(self.homes))))
        self.homes.append(self.server.home)

    def _text(self):
        self.count += 1
        return f"text {self.count}"

    def turn(self):
        self.last_turn = self.server.turn(self.thread, self._text())
        self.seen[self.thread] = self.disks.model.last_conversation()

    def revert(self):
        self.server.request("thread/revert", threadId=self.thread, beforeTurnId=self.last_turn)

    def inject(self):
        self.server.request("thread/inject_items", threadId=self.thread, items=[user(self._text())])

    def compact(self):
        compact(self.server, self.thread)

    def fork(self):
        self.seen.pop(self.thread, None)
        self.thread = self.server.request("thread/fork", threadId=self.thread)["thread"]["id"]

    def rebuild(self):
        self.server.stop()
        self._start()
        self.seen.pop(self.first, None)
        items, self.thread = Folded(self.disks.out).served()["items"], self.server.start_thread()
        self.server.request("thread/inject_items", threadId=self.thread, items=items)

    def stall(self, disk=None):
        self.stalled = self.server
        self._start(disk)
        self.server.request("thread/resume", threadId=self.thread)

    def wake(self):
        self.stalled.turn(self.thread, self._text())

    def move(self, disk=None):
        self.server.stop()
        self.stall(disk)

    def go_back(self):
        self.move("0")

    def close(self):
        self.server.stop()
        self.disks.close_session()
        self.stall(self.server.home.parent.name)


@pytest.mark.parametrize(
    "steps",
    [
        "rebuild turn revert compact close fork",
        "rebuild turn revert inject move",
        "inject compact close inject",
        "move inject fork go_back",
        "fork stall turn revert wake turn revert move",
        "turn revert compact turn revert turn move close",
        "rebuild fork turn rebuild inject turn close",
    ],
)
def test_each_history_is_what_its_model_saw_also_with_the_homes_published(disks, steps):
    with ExitStack() as servers:
        story = Story(disks, servers)
        for step in [*steps.split(), "turn"]:
            getattr(story, step)()
        story.server.stop()

    for folded in (Folded(disks.out), Folded(disks.out, *dict.fromkeys(story.homes))):
        for thread, seen in story.seen.items():
            history = folded.served(folded.timeline_of(thread), view="model")
            assert (as_shown(history), history["reasons"]) == (seen, [])
