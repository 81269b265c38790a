"""A thread is resumed in the home that wrote it, and in an empty one that `restore` has filled."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.capture.oracle import Folded, text_of
from tests.capture.record_rollouts import INJECTED
from tests.cli.support import run
from tests.restore.support import Assistant, compact, comparable, ids_in, turns_of, wipe, with_sub_agent
from tests.support.appserver import DEFAULT_MODEL, NEWEST, OLD_MODEL, OLDEST, AppServer
from tests.support.deployment import ITEMFOLD

pytestmark = pytest.mark.codex

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
MCP = f"""[mcp_servers.words]
command = "{sys.executable}"
args = ["{Path(__file__).with_name("mcp_server.py")}"]
required = true
"""
HOOKS = "".join(
    f'[[hooks.{event}]]\nhooks = [{{ type = "command", command = "echo said by the hook for {event}" }}]\n'
    for event in ("SessionStart", "UserPromptSubmit")
)


def tools(server, thread):
    server.request("thread/inject_items", threadId=thread, items=INJECTED)
    server.turn(thread, "run")
    server.turn(thread, "use lookup", model="gpt-5.5" if server.is_old else "gpt-6-astra", effort="high")
    shown = [{"type": "text", "text": "say what this is"}, {"type": "image", "url": f"data:image/png;base64,{PIXEL}"}]
    server.finish_turn(server.request("turn/start", threadId=thread, input=shown)["turn"]["id"])
    assert "found a word" in json.dumps(server.model.inputs[-1]) and "input_image" in json.dumps(
        server.model.inputs[-1]
    )


def mcp_and_hooks(server, thread):
    server.turn(thread, "use mcp__words__define")
    assert all(text in json.dumps(server.model.inputs[-1]) for text in ("a definition", "hook for UserPromptSubmit"))


def compactions(server, thread):
    server.turn(thread, "say one")
    compact(server, thread)
    server.turn(thread, "run")
    server.turn(thread, "say two", model="gpt-5.5")  # A change to this model compacts.


def remote_compaction(server, thread):
    server.turn(thread, "say one")
    compact(server, thread)
    server.turn(thread, "say two")
    assert "compaction" in [item["type"] for item in server.model.inputs[-1]]


def reverts(server, thread):
    for number in range(2):
        server.turn(thread, f"say {number}")
        server.take_back(thread, server.turn(thread, "say a mistake"))
    server.turn(thread, "run")


def fork_of_what_was_then_reverted(server, thread):
    server.turn(thread, "run")
    second = server.turn(thread, "say two")
    fork = server.request("thread/fork", threadId=thread)["thread"]["id"]
    server.turn(fork, "say it in the fork")
    server.take_back(thread, second)
    server.turn(thread, "say three")
    return fork


def sub_agent(server, thread):
    server.turn(thread, "say one")
    with_sub_agent(server, thread, "delegate")
    server.turn(thread, "say two")


SCENARIOS = [
    *(
        pytest.param(scenario, NEWEST, DEFAULT_MODEL, raw, id=f"{scenario.__name__}-{'raw' if raw else 'followed'}")
        for scenario, raw in [
            (tools, True),
            (mcp_and_hooks, False),
            (compactions, True),
            (remote_compaction, False),
            (reverts, False),
            (fork_of_what_was_then_reverted, True),
            (sub_agent, False),
            (sub_agent, True),
        ]
    ),
    pytest.param(sub_agent, NEWEST, OLD_MODEL, False, id="sub_agent-version-1"),
    pytest.param(reverts, OLDEST, OLD_MODEL, False, id="rollbacks"),
]


class Server(AppServer):
    def __init__(self, directory, model, version, **options):
        super().__init__(directory, model, version, **options)
        self.model, self.is_old = model, version == OLDEST

    def take_back(self, thread, turn):
        if self.is_old:
            self.request("thread/rollback", threadId=thread, numTurns=1)
        else:
            self.request("thread/revert", threadId=thread, beforeTurnId=turn)


def go_on(server, thread, scenario):
    """Resume, and return the turns that are listed and the requests that further work makes."""
    start = len(server.model.requests)
    server.request("thread/resume", threadId=thread, config={"bypass_hook_trust": True})
    turns = turns_of(server, thread)
    server.turn(thread, "go on")
    requests = server.model.requests[start:]
    if scenario is sub_agent:
        if server.model.config.startswith("model = "):
            server.turn(thread, "wake it")
        with_sub_agent(server, thread, "follow up")
        requests += [each for each in server.model.requests[start:] if "second task" in json.dumps(each["input"][-1])]
        assert "child task" in json.dumps(requests[-1]["input"]) and len(requests) == 2
    return turns, requests


@pytest.mark.parametrize(("scenario", "version", "model_name", "raw"), SCENARIOS)
def test_a_restored_thread_asks_the_model_what_a_native_resume_does(tmp_path, scenario, version, model_name, raw):
    out, worker, original = tmp_path / "out.jsonl", tmp_path / "worker", tmp_path / "original"
    tap = ITEMFOLD, "tap", "--out", out, "--session", "s", "--"
    with Assistant(model_name) as model:
        model.config += MCP + HOOKS if scenario is mcp_and_hooks else ""
        if scenario is remote_compaction:  # Codex compacts remotely for a provider of this name.
            model.config = model.config.replace('name = "local"', 'name = "OpenAI"').replace(
                "apps = false", "apps = false, enable_request_compression = false"
            )
        with Server(worker, model, version, wrapper=tap, raw=raw) as server:
            thread = server.start_thread(config={"bypass_hook_trust": True})
            thread = scenario(server, thread) or thread
            server.stop()
        shutil.copytree(server.home, original, symlinks=True)
        known_ids, before, paid = ids_in(original), Folded(out), len(model.requests)
        with Server(worker, model, version, raw=raw) as server:
            native_turns, native = go_on(server, thread, scenario)
            server.stop()

        wipe(server.home)
        with Server(worker, model, version) as server:  # The worker has run other conversations.
            server.stop()
        restored = run("restore", out, "--thread", thread, "--codex-home", server.home)
        assert (restored.exit_code, restored.stderr) == (0, "")
        unpaid = len(model.requests) - paid
        with Server(worker, model, version, wrapper=tap, raw=raw) as server:
            turns, requests = go_on(server, thread, scenario)
            for request, wanted in zip(requests, native, strict=True):
                assert comparable(request, known_ids) == comparable(wanted, known_ids)
            assert turns == native_turns != []
            server.take_back(thread, server.turn(thread, "say a mistake"))
            server.turn(server.request("thread/fork", threadId=thread)["thread"]["id"], "say it in a fork")
            if version != OLDEST:
                server.request("thread/revert", threadId=thread, beforeTurnId=turns[-1][0])
            server.stop()

    after = Folded(out)
    assert after.events[: len(before.events)] == before.events
    said = [
        (e["timeline"], e["item"].get("role"), text_of(e["item"]))
        for e in after.of("item.added")
        if e["class"] == "history"
    ]
    once = [each for each in said if each[2].startswith(("say ", "go on", "earlier")) and "mistake" not in each[2]]
    assert len(once) == len(set(once))
    assert len({text for *_, text in once}) == len({(role, text) for _, role, text in once})
    assert after.tokens == 15 * (len(model.requests) - unpaid)
    assert after.of("timeline.incomplete") == after.of("dead_letter") == []
    assert [e["reason"] for e in after.of("timeline.started")] == [*before.of("timeline.started", "reason"), "fork"]
    assert [e for e in after.add(server.home) if e["type"].startswith(("item", "response"))] == []
