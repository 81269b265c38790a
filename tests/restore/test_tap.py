"""A tap that restores for a server which stays up."""

import os
import subprocess

import pytest

from tests.capture.oracle import Folded, text_of
from tests.cli.support import run
from tests.restore.support import Assistant, turns_of, with_sub_agent
from tests.restore.workers import prompts
from tests.support.appserver import DEFAULT_MODEL, OLD_MODEL, OLDEST, AppServer, codex_binary
from tests.support.deployment import ITEMFOLD

pytestmark = pytest.mark.codex


def test_a_server_that_has_an_older_copy_loaded_goes_on_from_the_latest(tmp_path):
    out = tmp_path / "out.jsonl"
    tap = {"wrapper": (ITEMFOLD, "tap", "--out", out, "--restore-from", out, "--session", "s", "--"), "raw": False}
    with (
        Assistant(DEFAULT_MODEL) as model,
        AppServer(tmp_path / "a", model, **tap) as a,
        AppServer(tmp_path / "b", model, **tap) as b,
    ):
        thread = a.start_thread()
        with_sub_agent(a, thread, "delegate")
        a.turn(thread, "say one")
        assert turns_of(b, thread) == turns_of(a, thread) != []
        fork = b.request("thread/fork", threadId=thread)["thread"]["id"]
        b.turn(fork, "say it in a fork")
        b.request("thread/resume", threadId=thread)
        with_sub_agent(b, thread, "follow up")
        b.request("thread/revert", threadId=thread, beforeTurnId=b.turn(thread, "say a mistake"))
        b.turn(thread, "say two")

        a.request("thread/resume", threadId=thread)
        a.turn(thread, "say three")
        assert prompts(model) == ["delegate", "say one", "follow up", "say two", "say three"]
        with_sub_agent(a, thread, "follow up")
        assert max(str(shown).count("second task") for shown in model.inputs if "child task" in str(shown[-9:])) >= 2
        a.request("thread/resume", threadId=fork)
        a.turn(fork, "say more")
        assert prompts(model) == ["delegate", "say one", "say it in a fork", "say more"]
        for server in (a, b):
            server.stop()

    for server in (a, b):
        assert [m for m in server.received if "archived" in m.get("method", "") or type(m.get("id")) is str] == []
    folded = Folded(out)
    said = [text_of(item) for item in folded.served()["items"] if item.get("role") == "user"]
    assert said == ["delegate", "say one", "follow up", "say two", "say three", "follow up"]
    assert sorted(folded.of("timeline.started", "reason")) == ["fork", "sub_agent"]
    assert (folded.tokens, folded.of("timeline.incomplete")) == (15 * len(model.inputs), [])


def test_the_homes_of_two_workers_fold_together_though_one_has_merged_a_revert(tmp_path):
    with Assistant(DEFAULT_MODEL) as model:
        with AppServer(tmp_path / "workers" / "a", model, raw=False) as a:
            thread = a.start_thread()
            a.turn(thread, "say one")
            a.request("thread/revert", threadId=thread, beforeTurnId=a.turn(thread, "say a mistake"))
            a.turn(thread, "say two")
            a.stop()
        run("fold", a.home, "--session", "s", "--out", tmp_path / "folded")
        run("restore", tmp_path / "folded", "--thread", thread, "--codex-home", home := tmp_path / "workers" / "b")
        (home / "config.toml").write_text(model.config)
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)}
        command = codex_binary(), "exec", "--skip-git-repo-check", "resume", thread, "say three"
        subprocess.run(command, env=env, cwd=a.workspace, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    folded = Folded(tmp_path / "workers")
    said = [text_of(item) for item in folded.served()["items"] if item.get("role") == "user"]
    assert prompts(model) == said == ["say one", "say two", "say three"]
    assert (folded.tokens, folded.served()["reasons"]) == (60, [])
    assert sum(text_of(item) == "say a mistake" for item in folded.of("item.added", "item")) == 1


def test_an_old_server_reads_a_restored_thread_and_gains_no_other(tmp_path):
    out = tmp_path / "out.jsonl"
    tap = {"wrapper": (ITEMFOLD, "tap", "--out", out, "--restore-from", out, "--"), "raw": False}
    with (
        Assistant(OLD_MODEL) as model,
        AppServer(tmp_path / "a", model, OLDEST, **tap) as a,
        AppServer(tmp_path / "b", model, OLDEST, **tap) as b,
    ):
        a.turn(thread := a.start_thread(), "say one")

        assert turns_of(b, thread) == turns_of(a, thread) != []
        assert (b.request("thread/loaded/list")["data"], len(list(b.home.rglob("rollout-*")))) == ([], 1)
