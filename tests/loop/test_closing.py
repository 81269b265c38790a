"""A session that closes and goes on: OpenAI's SDK and the default model, through the whole loop."""

import json

import pytest

from tests.analytics.support import everything, files_with
from tests.capture.oracle import Agent, text_of
from tests.loop.test_sdk import SESSION, User
from tests.support.appserver import DEFAULT_MODEL
from tests.support.waiting import wait_until

pytestmark = pytest.mark.codex


def test_it_stays_one_conversation_until_it_is_erased(deployment, tmp_path):
    deployment.create_topics(2).start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        user, tables = User(deployment, model, tmp_path), tmp_path / "tables"

        def close():
            deployment.produce([(SESSION, {"method": "harness/sessionClosed"})])
            deployment.drain()

        def prompts(turn):
            return [text_of(item) for item in user.history(turn.id) if item.get("role") == "user"]

        def shown():
            turns = json.loads(user.cache.get(f"/v1/sessions/{SESSION}/transcript")[1])["turns"]
            return [(turn["turn_id"], [entry["item"]["id"] for entry in turn["entries"]]) for turn in turns]

        with user.codex() as codex:
            thread = codex.thread_start()
            first = thread.run("run a quince")
            close()
            assert prompts(first) == ["run a quince"]
            before = wait_until(lambda: len(shown()[0][1]) == 5 and shown(), "the turn's activity")
            assert prompts(thread.run("on the same server")) == ["run a quince", "on the same server"]

        with user.codex(("--session", SESSION, "--label", "tenant=a")) as codex:
            assert prompts(codex.thread_resume(thread.id).run("resumed"))[1:] == ["on the same server", "resumed"]
        close()
        with user.codex() as codex:
            user.history(user.check_rebuild(user.history(first.id), codex.thread_resume(thread.id)))
        close()
        assert deployment.itemfold("publish", user.home).returncode == 0
        close()

    assert (shown()[:1], len(shown()), len(user.history(first.id))) == (before, 4, 11)
    (summary,) = json.loads(user.cache.get("/v1/sessions")[1])["sessions"]
    assert deployment.itemfold("export", "--tables", tables, "--text", "--once").returncode == 0
    rows = everything(tables)
    assert [len(rows[name]) for name in ("turns", "responses", "items")] == [4, 5, 11]
    assert {row["turn_id"] for row in rows["turns"]} == {turn_id for turn_id, _ in shown()}
    assert summary["tokens"] == sum(row["total_tokens"] for row in rows["responses"])

    # Only `items` can show that the epochs from before the label are the tenant's too.
    deployment.start("export", "--tables", tables, "--text", "--commit-seconds", 0.1)
    done = deployment.itemfold("erase", "--label", "tenant=a", "--tables", tables, "--yes", "--json")
    assert (done.returncode, json.loads(done.stdout)["threads"]) == (0, [thread.id]), done.stderr
    assert everything(tables)["sessions"] == []
    wait_until(lambda: user.cache.get(f"/v1/sessions/{SESSION}/history")[0] == 404, "the cache to erase it")
    wait_until(lambda: not files_with("quince", tables, tmp_path / "cache"), "the text to leave the disk")
