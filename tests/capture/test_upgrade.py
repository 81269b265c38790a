"""Rollouts that an earlier release published, or folded, and this one takes up again."""

import os
import shutil
import subprocess

import pytest

from tests.cache.service import eventually, fetch, start_cache
from tests.capture.support import fold, histories, label, of_type
from tests.capture.test_reader import AFTER, BEFORE, exchange, header, turn, write
from tests.capture.test_rollouts import ROLLOUTS
from tests.capture.test_watching import following
from tests.support.appserver import RECORDED
from tests.support.deployment import RECORDINGS
from tests.support.release import first_release, latest_release
from tests.support.waiting import wait_until

SERVED = RECORDINGS / "served"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return first_release(tmp_path_factory.mktemp("release"))


def histories_with_items(events):
    """A sub-agent's turns wait on a branch while what it began with is added, and leave that branch empty."""
    return sorted(filter(None, histories(events)))


def marks(event_type, events):
    return sorted((event["timeline"], event["reason"]) for event in of_type(event_type, events))


def tokens(events):
    return sum(event["usage"]["total_tokens"] for event in of_type("response.completed", events) if event["usage"])


def test_publishing_again_after_an_upgrade_adds_only_what_was_missing(deployment, release, tmp_path):
    home = shutil.copytree(ROLLOUTS, tmp_path / "home")
    shutil.copy(SERVED / "rollout-no-turn-events.jsonl", home)
    growing = {min((home / version).iterdir()): None for version in RECORDED}
    later = {file: file.read_bytes() for file in home.glob("*/*")}
    for file in later:
        if file in growing:
            file.write_bytes(b"".join(later[file].splitlines(keepends=True)[:33]))
        elif '"hello"' not in file.read_text() and "child task" not in file.read_text():
            file.unlink()
    deployment.create_topics()
    operator = deployment.start_operator(program=release)
    subprocess.run([*release, "publish", home], env=os.environ | deployment.env, check=True, capture_output=True)
    deployment.drain()
    before = deployment.events("items")
    operator.stop()
    for file, whole in later.items():
        file.write_bytes(whole)

    deployment.start_operator()
    for _ in range(2):
        assert deployment.itemfold("publish", home).returncode == 0
    deployment.drain()

    after, fresh = deployment.events("items"), fold(home)
    assert after[: len(before)] == before
    assert histories_with_items(after) == histories_with_items(fresh)
    assert tokens(after) == tokens(fresh) > tokens(before)
    assert len(of_type("turn.completed", after)) == len(of_type("turn.completed", fresh))
    assert marks("timeline.incomplete", after) == marks("timeline.filled", after)
    assert of_type("item.revised", after) == []
    assert len([event for event in of_type("timeline.compacted", after) if event["items"]]) == len(RECORDED)


@pytest.fixture(scope="module")
def latest(tmp_path_factory):
    return latest_release(tmp_path_factory.mktemp("latest"))


@pytest.mark.parametrize("is_old_operator", [True, False], ids=["all upgraded at once", "the publisher last"])
def test_a_folder_that_the_latest_release_published_doubles_nothing(deployment, latest, tmp_path, is_old_operator):
    home = shutil.copytree(ROLLOUTS, tmp_path / "home")
    shutil.copytree(AFTER, home / "migrated")
    shutil.copy(SERVED / "rollout-no-turn-events.jsonl", home)
    deployment.create_topics()
    operator = deployment.start_operator(**({"program": latest} if is_old_operator else {}))
    subprocess.run([*latest, "publish", home], env=os.environ | deployment.env, check=True, capture_output=True)
    deployment.drain()
    before = deployment.events("items")
    operator.stop()

    deployment.start_operator()
    for folder in (home, BEFORE):
        assert deployment.itemfold("publish", folder).returncode == 0
    deployment.drain()

    after, fresh = deployment.events("items"), fold(home)
    assert histories_with_items(after) == histories_with_items(fresh)
    assert tokens(after) == tokens(before) == tokens(fresh)
    assert of_type("turn.completed", after) == of_type("turn.completed", before)
    assert marks("timeline.incomplete", after) == marks("timeline.filled", after)
    # Only what a sub-agent began with is new, and the rollouts' own lines.
    assert "main" not in {event["timeline"] for event in after[len(before) :] if event["type"] != "rollout.recorded"}


def test_a_home_that_the_latest_release_followed_goes_on_though_a_file_was_cut_back(deployment, latest, tmp_path):
    home = shutil.copytree(ROLLOUTS / RECORDED[-1], tmp_path / "home/sessions").parent
    start, file = [*header(), *turn("1", 10)], home / "sessions/rollout-cut.jsonl"
    write(file, start, turn("2", 20))
    deployment.create_topics()
    operator = deployment.start_operator(program=latest)
    with following(deployment, home, program=latest) as process:
        wait_until(lambda: tokens(deployment.events("items")) == tokens(fold(home)), "all of the home")
        process.terminate()
        process.wait(30)
    deployment.drain()
    before = deployment.events("items")
    operator.stop()

    write(file, start, turn("3", 20), turn("4", 30))
    deployment.start_operator()
    with following(deployment, home):
        wait_until(lambda: tokens(deployment.events("items")) == tokens(before) + 20, "both new turns")
        deployment.drain()

    news = deployment.events("items")[len(before) :]
    assert [label(event["item"]) for event in of_type("item.added", news)] == exchange("3", "4")
    assert [event["position"] for event in of_type("items.retracted", news)] == [2]
    assert of_type("timeline.incomplete", news) == []


def test_context_that_the_first_release_stored_as_history_is_served_no_more(deployment, release):
    first, *later = (SERVED / "context-tool-list.jsonl").read_text().split('{"id":1,"method":"initialize"')[1:]
    deployment.create_topics()

    def publish(*parts):
        text = "".join('{"id":1,"method":"initialize"' + part for part in parts)
        assert deployment.itemfold("publish", "--session", "s", "-", input=text).returncode == 0
        deployment.drain()

    old = [deployment.start_operator(program=release), start_cache(deployment, program=release)]
    publish(first)
    old[1].ready()
    assert eventually(old[1], "s", verdict="complete")["items"][0]["type"] == "additional_tools"
    for service in old:
        service.stop()

    cache = start_cache(deployment)
    deployment.start_operator()
    publish(*later)

    last_turn = of_type("turn.completed", deployment.events("items"))[-1]["turn_id"]
    history = fetch(cache.ready(), "s", after_turn=last_turn, wait_ms=30_000)
    assert [item["content"][0]["text"] for item in history["items"]] == ["go", "ok", "again", "ok", "again", "ok"]
    assert history["verdict"] == "complete"
