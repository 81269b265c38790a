"""The tap as a stand-in for the server's command."""

import json
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from itemfold import cli
from itemfold.capture.transports.interceptor import with_raw_events
from tests.capture.support import line, look_up_then_answer, raw_item, read_lines, request
from tests.support.appserver import NEWEST, AppServer, ScriptedModel, each_server
from tests.support.deployment import ITEMFOLD, itemfold


@pytest.fixture
def tap(tmp_path):
    return "tap", "--out", tmp_path / "out.jsonl"


@pytest.mark.parametrize("options", [(), ("--raw-events",)])
def test_any_bytes_pass_through_unchanged(tap, options):
    data = b"\xef\xbb\xbf\r\n\n" + line(raw_item("é" * 300_000)) + random.Random(1).randbytes(5000) + b"no newline"

    done = itemfold(*tap, *options, "--", "cat", input=data, text=False)

    assert (done.returncode, done.stdout) == (0, data)


def test_the_exit_status_and_standard_error_pass_through(tap):
    done = itemfold(*tap, "sh", "-c", "echo {}; echo err >&2; exit 7", input="")

    assert (done.returncode, done.stdout, done.stderr) == (7, "{}\n", "err\n")


@pytest.mark.parametrize(("script", "status"), [("trap 'exit 9' TERM", 9), ("true", -signal.SIGTERM)])
def test_a_signal_reaches_the_server_and_the_tap_ends_as_it_does(tap, script, status):
    # The background `cat` outlives the server, and keeps its output open.
    command = [ITEMFOLD, *tap, "sh", "-c", f"{script}; exec 3<&0; cat <&3 & echo ready; wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"

        process.terminate()

        assert process.wait(60) == status


def test_the_server_gets_the_environment_without_any_secret_that_itemfold_reads(tap):
    commands = "".join(path.read_text() for path in Path(cli.__file__).parent.rglob("*.py"))
    secrets = set(re.findall(r"ITEMFOLD_\w*(?:PASSWORD|KEY|TOKEN)\b", commands))

    done = itemfold(*tap, "env", input="", env=dict.fromkeys(secrets, "sesame") | {"KEPT": "kept"})

    assert {"ITEMFOLD_SASL_PASSWORD", "ITEMFOLD_PREVIOUS_SIGNING_KEY"} <= secrets
    assert ("KEPT=kept" in done.stdout, "sesame" in done.stdout) == (True, False)


def test_a_missing_command_is_one_clear_line(tap):
    done = itemfold(*tap, "--", "no-such-server")

    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "no-such-server" in done.stderr


def test_a_line_past_the_limit_passes_through_and_is_marked_as_lost(tap):
    program = "from itemfold.capture.transports import interceptor; interceptor.MAX_LINE_BYTES = 2000\n"
    program += "from itemfold.cli.main import main; main()"
    data = b"".join(line(raw_item(text)) for text in ("before", "x" * 3000, "after"))

    done = subprocess.run([sys.executable, "-c", program, *tap, "cat"], input=data, capture_output=True, check=True)

    recorded = tap[-1].read_text()
    assert done.stdout == data
    assert [text in recorded for text in ("before", "xxx", "lostByPublisher", "after")] == [True, False, True, True]


def test_raw_events_are_turned_on_even_for_a_client_that_muted_them():
    muted = {"optOutNotificationMethods": ["rawResponseItem/completed", "warning"]}

    edited = json.loads(with_raw_events(line(request(1, "initialize", capabilities=muted))))

    assert edited["params"]["capabilities"] == {"optOutNotificationMethods": ["warning"], "experimentalApi": True}


def converse(tmp_path, version, model_name, *wrapper):
    with (
        ScriptedModel(look_up_then_answer, model_name) as model,
        AppServer(tmp_path, model, version, wrapper=(ITEMFOLD, *wrapper, "--"), raw=False) as server,
    ):
        threads = [server.start_thread(), server.start_thread()]
        for thread in threads:
            server.turn(thread, "owl")
        assert server.stop() == 0
    lines = read_lines(tmp_path / "out.jsonl")
    raw = [entry for entry in lines if entry["message"].get("method") == "rawResponseItem/completed"]
    return threads, raw, server.log.read_text().count("pass --raw-events")


@each_server
def test_raw_events_are_turned_on_for_a_client_that_does_not_ask(tmp_path, tap, version, model_name):
    threads, raw, warnings = converse(tmp_path, version, model_name, *tap, "--raw-events")

    assert [entry["session"] for entry in raw if entry["message"]["params"]["item"].get("name")] == threads
    assert warnings == 0


def test_with_neither_raw_events_nor_rollouts_the_tap_warns_once(tmp_path, tap):
    _, raw, warnings = converse(tmp_path, NEWEST, None, *tap, "--no-rollouts")

    assert (raw, warnings) == ([], 1)


def test_a_tap_with_nothing_to_send_loads_nothing_that_is_slow_to_load(tmp_path):
    done = itemfold("tap", "--spool-dir", tmp_path, "true", input="", env={"PYTHONPROFILEIMPORTTIME": "1"})

    loaded = {entry.rpartition("|")[2].strip() for entry in done.stderr.splitlines()}
    assert "sqlite3" in loaded
    assert loaded.isdisjoint({"aiohttp", "aiokafka", "asyncio", "itemfold.core", "ssl", "structlog"})
    assert loaded.isdisjoint({"itemfold.capture.rollouts.reader", "tempfile"})
