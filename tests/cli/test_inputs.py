"""Files that are not what they should be, and rollouts that belong to sessions of the user's choice."""

import json
import shutil

import pytest

from tests.capture.support import read_lines
from tests.cli.support import run
from tests.support.deployment import RECORDINGS

ROLLOUT = RECORDINGS / "served" / "rollout-no-turn-events.jsonl"
THREAD = read_lines(ROLLOUT)[0]["payload"]["id"]
OTHER_LAYOUTS = {
    "array": lambda data: json.dumps(list(map(json.loads, data.splitlines())), indent=1).encode(),
    "one JSON array": lambda data: json.dumps(list(map(json.loads, data.splitlines()))).encode(),
    "CR alone": lambda data: data.replace(b"\n", b"\r"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "several lines": lambda data: b"\n".join(
        json.dumps(json.loads(line), indent=1).encode() for line in data.splitlines()
    ),
}


def sessions(out):
    return {event["session"] for event in read_lines(out / "items.jsonl")}


@pytest.mark.parametrize("cause", OTHER_LAYOUTS)
def test_a_file_that_is_no_json_lines_gets_one_message_and_stops_no_other(tmp_path, cause):
    (bad := tmp_path / "bad.jsonl").write_bytes(OTHER_LAYOUTS[cause](ROLLOUT.read_bytes()))

    done = run("fold", bad, ROLLOUT, "--out", tmp_path / "out")

    (message,) = done.stderr.splitlines()
    assert (done.exit_code, sessions(tmp_path / "out")) == (1, {THREAD})
    assert "bad.jsonl is not JSON Lines" in message and cause in message


def test_publish_says_the_same(deployment, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_bytes(OTHER_LAYOUTS["CR alone"](ROLLOUT.read_bytes()))

    done = deployment.create_topics().itemfold("publish", bad, ROLLOUT, "--thread", f"{THREAD}=order-1")

    assert (done.returncode, done.stderr.count("is not JSON Lines")) == (1, 1)
    assert {record.key() for record in deployment.read("raw")} == {b"order-1"}


def test_joined_rollouts_stop_no_other_file_and_leave_their_own_history_incomplete(tmp_path):
    other = RECORDINGS / "served" / "rollout-no-turn-events-fork.jsonl"
    (joined := tmp_path / "joined.jsonl").write_bytes(ROLLOUT.read_bytes() + other.read_bytes())

    done = run("fold", joined, RECORDINGS / "warm-v169.jsonl", "--out", tmp_path / "out")

    assert (done.exit_code, sessions(tmp_path / "out")) == (1, {THREAD, "warm-v169"})
    assert "another rollout begins" in done.stderr
    assert json.loads(run("history", tmp_path / "out", "--session", THREAD).stdout)["verdict"] == "incomplete"


def test_lines_of_unknown_types_are_counted_and_named(tmp_path):
    extra = b'{"timestamp":"2026-07-01T10:00:00.200Z","type":"weather","payload":{}}\n'
    (file := tmp_path / "a.jsonl").write_bytes(ROLLOUT.read_bytes() + extra * 2)

    done = run("fold", file, "--out", tmp_path / "out")

    assert (done.exit_code, done.stdout.splitlines()[-1].split()) == (0, ["Unknown", "lines", "2", "2", "weather"])


def test_a_codex_home_is_read_with_its_archived_sessions_into_the_sessions_that_a_file_names(tmp_path):
    (archive := tmp_path / "home" / "archived_sessions").mkdir(parents=True)
    shutil.copy(ROLLOUT, archive)
    (pairs := tmp_path / "threads.txt").write_bytes(f"\ufeff\r\n{THREAD} = order=1\r\n".encode())

    assert run("fold", tmp_path / "home", "--threads-file", pairs, "--out", tmp_path / "out").exit_code == 0
    assert sessions(tmp_path / "out") == {"order=1"}
    assert run("fold", ROLLOUT, "--thread", THREAD, "--out", tmp_path / "out").exit_code == 2


@pytest.mark.parametrize("name", ["rollout-no-turn-events", "rollout-2025-layout"])
@pytest.mark.parametrize("lines_lost", [0, 1])
def test_a_rollout_of_any_age_is_read_past_a_damaged_first_line(tmp_path, name, lines_lost):
    lines = (RECORDINGS / "served" / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
    (file := tmp_path / "a.jsonl").write_bytes(b"".join([b'{"id": \n', *lines[lines_lost:]]))

    assert run("fold", file, "--session", "s", "--out", tmp_path / "out").exit_code == 1
    history = json.loads(run("history", tmp_path / "out", "--session", "s").stdout)
    assert (len(history["items"]), history["verdict"]) == (4, "incomplete")
