"""Starting, stopping, settings and logs."""

import json
import socket

import psutil
import pytest

from tests.operator.stage import RECORDS, logged, refusal, said
from tests.support.proxy import END_TXN, OFFSET_FETCH, PRODUCE, lose_answer
from tests.support.waiting import wait_until


@pytest.mark.parametrize("command", ["run --state-dir state", "topics create --partitions 1", "publish -"])
def test_an_unreachable_broker_is_one_line(stage, tmp_path, command):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{nobody.getsockname()[1]}"
        done = stage.itemfold(*command.split(), "--bootstrap-servers", address, cwd=tmp_path, input="")

    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert f"cannot reach Kafka at {address}" in line


def test_start_up_outlasts_a_cut_connection(stage, proxy):
    with proxy.once(OFFSET_FETCH, lose_answer) as struck:
        stage.with_topics().start_operator(env=proxy.env).ready()

    assert struck.is_set()


def test_sigterm_finishes_the_commit_and_exits_0(stage, proxy):
    operator = stage.with_topics().start_operator(env=proxy.env).ready()
    with proxy.holding(PRODUCE) as held:
        stage.say("last words")
        wait_until(lambda: held, "the commit to begin")
        operator.process.terminate()
        wait_until(lambda: operator.get("/readyz")[1] == b"stopping\n", "the operator to be stopping")

    assert operator.process.wait(60) == 0
    stage.drain()
    assert stage.history() == ["last words"]


def test_sigterm_commits_what_was_waiting_for_the_commit_interval(stage):
    operator = stage.with_topics().start_operator("--commit-interval-ms", 10_000).ready()
    stage.say("one")
    stage.drain()
    stage.say("two")
    wait_until(lambda: operator.metric("itemfold_lag_records") or operator.metric(RECORDS) == 2, "the next record")

    assert operator.stop() == 0
    stage.drain()
    assert stage.history() == ["one", "two"]


def test_sigterm_ends_a_start_up_that_kafka_keeps_waiting(stage, proxy):
    with proxy.holding(OFFSET_FETCH) as held:
        operator = stage.with_topics().start_operator(env=proxy.env)
        wait_until(lambda: held, "the first questions")

        assert operator.stop() == 0


def test_settings_come_from_the_environment_and_a_flag_wins(stage, tmp_path):
    env = {
        "ITEMFOLD_STATE_DIR": str(tmp_path / "from-env"),
        "ITEMFOLD_MAX_RECORD_BYTES": "2000",
        "ITEMFOLD_CLOUDEVENTS": "true",
        "ITEMFOLD_LOG_FORMAT": "logfmt",
    }
    stage.with_topics().say("short", "long" * 1000)
    operator = stage.start("run", "--log-format", "json", env=env)
    stage.drain()

    assert (tmp_path / "from-env/partition-0.sqlite").exists()
    assert [letter["reason"] for letter in stage.events("dead-letters")] == ["too_large"]
    assert "ce_id" in dict(stage.read("items")[0].headers())
    assert logged(operator, "folding")


def test_the_port_is_on_loopback_and_the_state_directory_is_private_and_not_shared(stage):
    operator = stage.with_topics().start_operator().ready()

    sockets = psutil.Process(operator.process.pid).net_connections()
    assert [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN] == [("127.0.0.1", operator.port)]
    assert stage.state_dir().stat().st_mode & 0o777 == 0o700
    assert "another operator is using" in refusal(stage.start_operator())


def test_logs_are_structured_and_hold_no_conversation_text_or_token_even_when_things_fail(stage, proxy):
    private = "confidential"
    operator = stage.with_topics().start_operator("--log-level", "debug", env=proxy.env).ready()
    with proxy.once(END_TXN, lose_answer):
        stage.produce([said(private, f"{private}-session"), ("chat", f'{{"{private}'.encode())])
        wait_until(lambda: logged(operator, "starting again"), "the commit to fail")
    stage.drain()
    assert operator.get(f"/{private}", {"Authorization": f"Bearer {private}\x01"})[0] == 400
    assert private.encode() not in operator.get("/metrics")[1]
    assert operator.stop() == 0

    assert private not in operator.output()
    assert {json.loads(line)["level"] for line in operator.output().splitlines()} <= {"debug", "info", "warning"}
