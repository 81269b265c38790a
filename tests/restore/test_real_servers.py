"""Seeded lives of one thread on real servers, which are killed, replaced and woken, and restore from one recording."""

import random
from contextlib import ExitStack

import pytest

from tests.cache.stories import user
from tests.capture.oracle import Agent, Folded
from tests.capture.test_following import compact, review
from tests.loop.harness import conversation
from tests.support.appserver import DEFAULT_MODEL, NEWEST, AppServer
from tests.support.deployment import ITEMFOLD


class Life:
    def __init__(self, folder, model, servers, seed):
        self.folder, self.model, self.servers, self.rng = folder, model, servers, random.Random(seed)
        self.recording, self.disks, self.zombies = folder / "recording.jsonl", [], []
        self._start(raw=self.rng.random() < 0.5)
        self.thread = self.server.start_thread()
        self.turn()

    def _start(self, *, raw=False):
        """Start a server on a new disk, or on one that a dead worker has left."""
        self.disks.append(self.folder / f"disk-{self.rng.random()}")
        self.disk = self.disks.pop(self.rng.randrange(len(self.disks)))
        tap = ITEMFOLD, "tap", "--session", "s", "--out", self.recording, "--restore-from", self.recording, "--"
        self.server = self.servers.enter_context(AppServer(self.disk, self.model, NEWEST, wrapper=tap, raw=raw))

    def _resume(self):
        self._start()
        self.server.request("thread/resume", threadId=self.thread)
        self.rng.choice([self.turn, self.turn, self.inject, self.compact, self.review])()

    def _stall(self):
        self.model.stalled.clear()
        turn = self.server.start_turn(self.thread, "run and stall")
        assert self.model.stalled.wait(60)
        return turn

    def turn(self):
        return self.server.turn(self.thread, self.rng.choice(["again", "run"]))

    def inject(self):
        self.server.request("thread/inject_items", threadId=self.thread, items=[user("again")])
        self.turn()

    def compact(self):
        compact(self.server, self.thread)

    def revert(self):
        self.server.request("thread/revert", threadId=self.thread, beforeTurnId=self.turn())

    def review(self):
        review(self.server, self.thread)

    def interrupt(self):
        self.server.request("turn/interrupt", threadId=self.thread, turnId=(turn := self._stall()))
        self.server.finish_turn(turn)

    def type_a_command(self):
        start = len(self.server.received)
        self.server.request("thread/shellCommand", threadId=self.thread, command="echo typed")
        self.server.wait_for(lambda message: message.get("method") == "turn/completed", start)

    def stop(self):
        self.server.stop()
        self.disks.append(self.disk)
        self._resume()

    def kill_in_a_turn(self):
        self._stall()
        self.rng.choice([self.server.kill, self.server.kill_behind_wrapper])()
        self.disks.append(self.disk)
        self._resume()

    def give_up_for_dead(self):
        self.zombies.append(self.server)
        self._resume()

    def wake_a_zombie(self):
        if self.zombies:
            self.rng.choice(self.zombies).turn(self.thread, "I am back")


@pytest.mark.codex
@pytest.mark.parametrize("seed", range(4))
def test_main_is_complete_and_is_what_the_last_model_saw(tmp_path, seed):
    with Agent(DEFAULT_MODEL) as model, ExitStack() as servers:
        life = Life(tmp_path, model, servers, seed)
        steps = [life.turn, life.inject, life.compact, life.revert, life.review, life.interrupt, life.type_a_command]
        steps += [life.stop, life.kill_in_a_turn, life.give_up_for_dead, life.wake_a_zombie] * 2
        for step in life.rng.choices(steps, k=10):
            step()
        life.turn()
        folded = Folded(life.recording)

    history = folded.served(view="model")
    assert history["reasons"] == []
    assert conversation(history["items"][:-1]) == conversation(model.inputs[-1])
    assert "misplaced_item" not in folded.of("timeline.incomplete", "reason")
