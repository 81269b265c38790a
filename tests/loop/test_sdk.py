"""Codex as it comes: OpenAI's SDK and the default model, through the tap, Kafka, the operator and the cache."""

import os
from contextlib import suppress

import psutil
import pytest
from openai_codex import Codex, CodexConfig

from tests.capture.oracle import Agent, text_of
from tests.loop.harness import conversation, fetch_history
from tests.support.appserver import DEFAULT_MODEL, WITH_THE_SDK, AppServer, codex_binary
from tests.support.deployment import ITEMFOLD
from tests.support.waiting import wait_until

pytestmark = pytest.mark.codex

SESSION = "sdk"


class User:
    def __init__(self, deployment, model, folder):
        self.deployment, self.model, self.folder = deployment, model, folder
        self.cache = deployment.start("cache", "--state-dir", folder / "cache").ready()
        self.home, self.spool = folder / "home", folder / "spool"
        self.home.mkdir()
        (self.home / "config.toml").write_text(model.config)

    def codex(self, flags=("--session", SESSION)):
        # Nothing of the user's environment, such as a proxy or an API key, may reach the server.
        env = self.deployment.env | {"PATH": os.environ["PATH"], "HOME": self.home, "CODEX_HOME": self.home}
        tap = ITEMFOLD, "tap", *flags, "--spool-dir", self.spool, "--"
        command = "env", "-i", *(f"{k}={v}" for k, v in env.items()), *tap, codex_binary(WITH_THE_SDK), "app-server"
        return Codex(CodexConfig(launch_args_override=tuple(map(str, command)), cwd=str(self.folder)))

    def tap_process(self):
        return next(child for child in psutil.Process().children() if str(self.spool) in child.cmdline())

    def history(self, after_turn, **more):
        history = fetch_history(self.cache, SESSION, after_turn, view="model", repairs="none", **more)
        assert (history["verdict"], history["reasons"]) == ("complete", [])
        return history["items"]

    def check_rebuild(self, items, original):
        """Ask a thread rebuilt from these items, and then the original. Returns the original's turn."""
        with Agent(DEFAULT_MODEL) as other, AppServer(self.folder / "rebuilt", other, WITH_THE_SDK) as server:
            thread = server.start_thread(ephemeral=True)
            server.request("thread/inject_items", threadId=thread, items=items)
            server.turn(thread, "and now?")
        turn = original.run("and now?").id
        assert conversation(other.inputs[-1]) == conversation(self.model.inputs[-1])
        assert [item["type"] for item in other.inputs[-1]].count("additional_tools") == 1
        return turn

    def stall(self, thread):
        self.model.stalled.clear()
        turn = thread.turn("run and stall").id
        assert self.model.stalled.wait(60)
        return turn

    def events(self, kind):
        return [event for event in self.deployment.events("items") if event["type"] == kind]


def test_a_rebuilt_thread_shows_the_model_what_the_original_would(deployment, tmp_path):
    deployment.create_topics().start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        user = User(deployment, model, tmp_path)
        user.cache.ready()
        with user.codex() as codex:
            thread = codex.thread_start()
            thread.run("run")
            turn = thread.run("run, asking first").id

        with user.codex() as codex:
            thread = codex.thread_resume(thread.id)
            turn = user.check_rebuild(user.history(turn), thread)
            turn = user.check_rebuild(user.history(thread.run("run").id), thread)

            fork = codex.thread_fork(thread.id)
            in_the_fork = fork.run("run").id
            branch = wait_until(lambda: [e for e in user.events("timeline.started") if e["reason"] == "fork"], "a fork")
            user.check_rebuild(user.history(in_the_fork, timeline=branch[0]["timeline"]), fork)

            before = user.history(turn)
            thread.compact()
            compacted = wait_until(lambda: [e for e in user.events("timeline.compacted") if e["items"]], "a compaction")
            items = user.history(compacted[0]["turn_id"])
            assert len(items) < len(before)
            user.check_rebuild(items, thread)

            turn = user.stall(thread)
            user.tap_process().children()[0].kill()
            items = user.history(turn)

        with user.codex() as codex:
            thread = codex.thread_resume(thread.id)
            user.check_rebuild(items, thread)

            turn = user.stall(thread)
            tap = user.tap_process()
            for process in (tap, *tap.children()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        assert deployment.itemfold("tap", "--drain", "--spool-dir", user.spool).returncode == 0
        items = user.history(turn)
        with user.codex() as codex:
            user.history(user.check_rebuild(items, codex.thread_resume(thread.id)))

    deployment.drain()
    responses = [event for event in user.events("response.completed") if event["usage"]]
    assert len({event["key"] for event in responses}) == len(responses) == len(model.inputs) - 2  # Two never ended.
    assert user.events("timeline.incomplete") == deployment.events("dead-letters") == []


def test_two_users_on_one_worker_are_two_sessions_and_go_on_at_another(deployment, tmp_path):
    def bound(name):
        return {"config": {"itemfold": {"session": name, "labels": {"user": name}}}}

    def prompts(name, turn):
        history = fetch_history(user.cache, name, turn, repairs="none")
        assert history["verdict"] == "complete"
        return [text_of(item) for item in history["items"] if item.get("role") == "user"], history["items"]

    operator = deployment.create_topics(2).start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        user = User(deployment, model, tmp_path)
        with user.codex(["--label", "pool=eu"]) as codex:
            threads = {name: codex.thread_start(**bound(name)) for name in ("ann", "bob")}
            for number in range(2):
                running = {name: thread.turn(f"run {number} for {name}") for name, thread in threads.items()}
                turns = {name: turn.run().id for name, turn in running.items()}
            codex.thread_fork(threads["ann"].id).run("in a fork")
        with user.codex(["--label", "pool=eu"]) as codex:
            for name, thread in threads.items():
                said, items = prompts(name, turns[name])
                assert said == [f"run 0 for {name}", f"run 1 for {name}"]
                turn = user.check_rebuild(items, codex.thread_resume(thread.id, **bound(name)))
                assert prompts(name, turn)[0] == [*said, "and now?"]

    deployment.drain()
    assert [(e["session"], e["reason"]) for e in user.events("timeline.started")] == [("ann", "fork")]
    assert all(e["labels"] == {"pool": "eu", "user": e["session"]} for e in user.events("response.completed"))
    assert operator.metric("itemfold_unrelated_threads_total") == 0
