"""One writer at a time, with OpenAI's SDK, the default model, Kafka, and workers that die or only seem to."""

import copy
import json
import shutil

import pytest

from tests.capture.oracle import Agent, as_shown, text_of
from tests.loop.harness import fetch_history
from tests.loop.test_sdk import SESSION, User
from tests.support.appserver import DEFAULT_MODEL, WITH_THE_SDK, AppServer
from tests.support.deployment import ITEMFOLD
from tests.support.waiting import wait_until

pytestmark = pytest.mark.codex


@pytest.fixture
def first(deployment, tmp_path):
    deployment.create_topics(2).start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        yield User(deployment, model, tmp_path)


def elsewhere(worker, name):
    """Another machine, with a copy of the rollouts as they are now."""
    other = copy.copy(worker)
    other.home, other.spool = worker.folder / f"{name}-home", worker.folder / f"{name}-spool"
    shutil.copytree(worker.home / "sessions", other.home / "sessions")
    shutil.copy(worker.home / "config.toml", other.home)
    return other


def rebuilding(worker):
    tap = ITEMFOLD, "tap", "--session", SESSION, "--spool-dir", worker.folder / "another-spool", "--"
    return AppServer(worker.folder / "b", worker.model, WITH_THE_SDK, wrapper=tap, env=worker.deployment.env)


def prompts(worker, turn, **more):
    history = fetch_history(worker.cache, SESSION, turn, **more)
    assert history["verdict"] == "complete"
    return [text_of(item) for item in history["items"] if item.get("role") == "user"]


def transcript(worker):
    turns = json.loads(worker.cache.get(f"/v1/sessions/{SESSION}/transcript")[1])["turns"]
    return [(turn["timeline"] == "main", turn["status"]) for turn in turns if turn["turn_id"]]


def assert_each_response_is_billed_once(worker):
    worker.deployment.drain()
    keys = [event["key"] for event in worker.events("response.completed") if event["usage"]]
    assert len(set(keys)) == len(keys) == len(worker.model.inputs)


def test_main_follows_the_worker_that_resumed_last_and_the_others_turns_are_kept(first):
    with first.codex() as a:
        zombie = a.thread_start()
        zombie.run("one")
        second = elsewhere(first, "b")
        with second.codex() as b:
            resumed = b.thread_resume(zombie.id)
            zombie.run("two, before b has written")
            resumed.run("three")
            late = zombie.run("four").id
            turn = resumed.run("five").id
        seen_by_b = first.model.last_conversation()
    first.deployment.drain()
    (branch,) = (event["timeline"] for event in first.events("timeline.started"))
    assert as_shown({"items": first.history(turn)}) == seen_by_b
    assert prompts(first, late, timeline=branch) == ["one", "two, before b has written", "four"]

    with first.codex() as a_again:
        turn = a_again.thread_resume(zombie.id).run("six").id
    assert as_shown({"items": first.history(turn)}) == first.model.last_conversation()
    assert sorted(transcript(first)) == [(False, "completed")] * 2 + [(True, "completed")] * 4
    assert_each_response_is_billed_once(first)


@pytest.mark.parametrize("fate", ["lost", "slow"])
def test_a_turn_that_was_cut_off_by_a_rebuild_is_interrupted_and_main_is_whole(first, fate):
    with first.codex() as a:
        thread = a.thread_start()
        before = thread.run("one").id
        stalled = first.stall(thread)
        wait_until(lambda: len(fetch_history(first.cache, SESSION, before)["items"]) >= 5, "the call")
        if fate == "lost":
            tap = first.tap_process()
            for process in (tap, *tap.children(recursive=True)):
                process.kill()
            shutil.rmtree(first.home)
        with rebuilding(first) as b:
            rebuilt = b.start_thread()
            b.request(
                "thread/inject_items", threadId=rebuilt, items=fetch_history(first.cache, SESSION, before)["items"]
            )
            turn = b.turn(rebuilt, "go on")
            history = fetch_history(first.cache, SESSION, turn)
            assert (as_shown(history), history["verdict"] != "incomplete") == (first.model.last_conversation(), True)
            # The call's output is on a branch if it came just after the history was read.
            on_main = [status for is_main, status in transcript(first) if is_main]
            assert on_main == ["completed", "interrupted", "completed"]
        if fate == "slow":
            first.model.go_on.set()
            wait_until(lambda: (False, "completed") in transcript(first), "the rest of the turn, on a branch")
            (branch,) = (event["timeline"] for event in first.events("timeline.started"))
            assert prompts(first, stalled, timeline=branch) == ["one", "run and stall"]
            assert fetch_history(first.cache, SESSION, turn) == history
            assert_each_response_is_billed_once(first)
