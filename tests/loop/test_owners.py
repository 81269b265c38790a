"""One owner for life, with OpenAI's SDK, the default model and Kafka."""

import json
from collections import Counter

import pytest
from openai_codex import InvalidParamsError

from tests.capture.oracle import Agent, text_of
from tests.capture.support import fold, of_type
from tests.capture.test_watching import following
from tests.loop.harness import fetch_history
from tests.loop.test_sdk import User
from tests.support.appserver import DEFAULT_MODEL
from tests.support.waiting import wait_until

pytestmark = pytest.mark.codex


def bound(session, **labels):
    return {"config": {"itemfold": {"session": session, "labels": labels}}}


@pytest.fixture
def user(deployment, tmp_path):
    deployment.create_topics(2).start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        yield User(deployment, model, tmp_path)


def prompts(user, session, turn):
    history = fetch_history(user.cache, session, turn)
    assert history["verdict"] == "complete"
    return [text_of(item) for item in history["items"] if item.get("role") == "user"]


def bills(events):
    return Counter((event["session"], *event["labels"].values()) for event in events)


def test_two_tenants_with_one_session_id_share_nothing(deployment, user):
    with user.codex(()) as codex:
        threads = {name: codex.thread_start(**bound("chat-1", tenant=name)) for name in ("ann", "bob")}
        for _ in range(2):
            turns = {name: thread.run(f"from {name}").id for name, thread in threads.items()}
        with pytest.raises(InvalidParamsError, match="another value for the label `tenant`"):
            codex.thread_fork(threads["ann"].id, **bound("chat-1", tenant="bob"))
    deployment.drain()

    billed = bills(user.events("response.completed"))
    sessions = {tenant: session for session, tenant in billed}
    assert (list(billed.values()), sessions["ann"]) == ([2, 2], "chat-1")
    for name, session in sessions.items():
        assert prompts(user, session, turns[name]) == [f"from {name}"] * 2


def test_a_thread_keeps_its_owner_through_resumes_forks_and_backfills(deployment, user):
    with user.codex(()) as codex:
        thread = codex.thread_start(**bound("order-1", user=4711))
        thread.run("one")
    with user.codex(["--session", "default"]) as codex:
        with pytest.raises(InvalidParamsError, match="another session"):
            codex.thread_resume(thread.id, **bound("order-2"))
        turn = codex.thread_resume(thread.id).run("two").id
    for _ in range(2):
        with user.codex(()) as codex:
            thread = codex.thread_fork(thread.id)
            thread.run("in a fork")
    assert deployment.itemfold("publish", user.home, "--spool-dir", user.folder / "another").returncode == 0
    assert deployment.itemfold("publish", user.home, "--spool-dir", user.spool, "--label", "user=1").returncode == 1
    before = len(deployment.read("raw"))
    with following(deployment, user.home):
        wait_until(lambda: len(deployment.read("raw")) > before, "the follower's records")
    deployment.drain()

    raw = deployment.read("raw")
    assert {(r.key(), json.loads(dict(r.headers())["labels"])["user"]) for r in raw} == {(b"order-1", "4711")}
    assert prompts(user, "order-1", turn) == ["one", "two"]
    offline = of_type("response.completed", fold(user.home))
    assert bills(user.events("response.completed")) == bills(offline) == {("order-1", "4711"): 4}
