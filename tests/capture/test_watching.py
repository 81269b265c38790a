"""`publish --follow`, on a home that grows."""

import json
import os
import random
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from itemfold.capture.lines import zstd
from tests.capture.oracle import Agent
from tests.capture.support import fold, histories, label, of_type
from tests.capture.test_reader import AFTER, BEFORE, exchange, header, turn, write
from tests.support.appserver import DEFAULT_MODEL, codex_binary
from tests.support.deployment import ITEMFOLD
from tests.support.waiting import wait_until

ROLLOUTS = Path(__file__).parent / "rollouts"


@contextmanager
def following(deployment, home, *flags, program=(ITEMFOLD,)):
    """It is killed at the end."""
    command = [*program, "publish", "--follow", home, "--spool-dir", deployment.directory / "spool", *flags]
    with subprocess.Popen(command, env=os.environ | deployment.env) as process:
        try:
            yield process
        finally:
            process.kill()


def outline(events):
    keys = sorted(event["key"] for event in of_type("response.completed", events) if event["usage"])
    return (
        sorted(histories(events)),
        keys,
        len(of_type("turn.completed", events)),
        of_type("timeline.incomplete", events),
    )


def wait_for(deployment, home):
    wanted = outline(fold(home))
    wait_until(
        lambda: outline(deployment.events("items")) == wanted,
        lambda: f"{wanted}, not {outline(deployment.events('items'))}",
        30,
    )


@pytest.mark.codex
def test_codex_exec_is_followed_through_a_kill_an_archive_and_compression(deployment, tmp_path):
    deployment.create_topics().start_operator()
    (home := tmp_path / "home").mkdir()

    def run(*words):
        env = {"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home}
        command = [codex_binary(), "exec", "--skip-git-repo-check", *words]
        subprocess.run(command, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    with Agent(DEFAULT_MODEL) as model:
        (home / "config.toml").write_text(model.config)
        with following(deployment, home, "--label", "via=exec"):
            run("run")
            wait_for(deployment, home)
        run("resume", "--last", "while nobody follows")

    (rollout,) = home.rglob("rollout-*")
    (home / "archived_sessions").mkdir()
    (home / "archived_sessions" / f"{rollout.name}.zst").write_bytes(zstd().compress(rollout.read_bytes()))
    rollout.unlink()
    with following(deployment, home):
        wait_for(deployment, home)

    events = deployment.events("items")
    assert histories(events)[0][-3:] == ["done", "while nobody follows", "ok"]
    assert [event["labels"] for event in of_type("turn.completed", events)] == [{"via": "exec"}] * 2


@pytest.mark.parametrize("version", ["0.147.0", "0.169.0"])
def test_files_that_grow_by_torn_pieces_while_it_is_killed_give_what_a_backfill_would(deployment, tmp_path, version):
    deployment.create_topics().start_operator()
    (home := tmp_path / "sessions").mkdir()
    lines = [
        (path.name, line)
        for path in sorted((ROLLOUTS / version).iterdir())
        for line in path.read_bytes().splitlines(True)
    ]
    lines.sort(key=lambda each: json.loads(each[1])["timestamp"])
    pieces = [(name, piece) for name, line in lines for piece in (line[:40], line[40:])]
    cuts = sorted(random.Random(1).sample(range(50, len(pieces) - 50), 3))

    for start, end in zip([0, *cuts], [*cuts, len(pieces)], strict=True):
        before = deployment.ends("raw")
        with following(deployment, tmp_path):
            for name, piece in pieces[start:end]:
                with (home / name).open("ab") as file:
                    file.write(piece)
            wait_until(lambda before=before: deployment.ends("raw") > before, "more records")
            if end == len(pieces):
                wait_for(deployment, home)
    assert deployment.events("dead-letters") == []


def test_files_that_are_cut_back_or_migrated_under_a_follower_lose_and_double_nothing(deployment, tmp_path):
    deployment.create_topics().start_operator()
    home = shutil.copytree(BEFORE, tmp_path / "sessions", copy_function=shutil.copy)
    start, file = [*header("cut"), *turn("1", 10)], home / "rollout-cut.jsonl"

    def added():
        return sorted(label(event["item"]) for event in of_type("item.added", deployment.events("items")))

    write(file, start, turn("2", 20))
    with following(deployment, tmp_path):
        wait_until(lambda: {"Two", "re: 2"} <= {*added()}, "both files")
        shutil.copytree(AFTER, home, copy_function=shutil.copy, dirs_exist_ok=True)
        write(file, start, turn("3", 20))
        wait_until(lambda: "re: 3" in added(), "the turn that took another's place")
    write(file, start, turn("4", 20))
    with following(deployment, tmp_path):
        wait_until(lambda: "re: 4" in added(), "the same after a restart")

    # With no event to end its turn, the last answer waits until the file goes quiet.
    assert added() == sorted(["One", "Uno", "Two", *exchange("1", "2", "3", "4")])
    assert of_type("timeline.incomplete", deployment.events("items")) == []


def test_a_fork_stays_in_its_session_when_its_parents_file_is_deleted(deployment, tmp_path):
    deployment.create_topics()
    (home := tmp_path / "sessions").mkdir()
    start = [*header("parent"), *turn("1")]
    fork = [*header("fork", forked_from_id="parent"), *start, *turn("2")]
    parent = write(home / "rollout-parent.jsonl", start)

    def has_sent(text):
        return any(text in record.value() for record in deployment.read("raw"))

    with following(deployment, tmp_path):
        write(home / "rollout-fork.jsonl", fork)
        wait_until(lambda: has_sent(b"re: 2"), "the fork")
        parent.unlink()
        write(home / "rollout-fork.jsonl", fork, turn("3"))
        wait_until(lambda: has_sent(b"re: 3"), "its next turn")

    assert {record.key() for record in deployment.read("raw")} == {b"parent"}


def add_old_rollout(home, number):
    meta = {"id": f"thread-{number}", "timestamp": "2026-01-01T00:00:00Z"}
    path = home.parent / f"rollout-{number}.jsonl"
    path.write_text(json.dumps({"timestamp": meta["timestamp"], "type": "session_meta", "payload": meta}) + "\n")
    os.utime(path, (0, 0))
    path.rename(home / path.name)


def test_a_restart_sends_nothing_of_old_rollouts(deployment, tmp_path):
    deployment.create_topics()
    (home := tmp_path / "sessions").mkdir()
    for number in range(1000):
        add_old_rollout(home, number)
    for count in (1001, 1002):
        with following(deployment, tmp_path) as process:
            add_old_rollout(home, count)
            wait_until(lambda count=count: deployment.ends("raw")[0] >= 2 * count, "the new rollout")
            process.terminate()
            assert (process.wait(30), deployment.ends("raw")) == (0, [2 * count]), "a thread's start, and its one line"
