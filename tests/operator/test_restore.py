"""The local store is a cache of the state topic: used when it is sound, and rebuilt when it is not."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from itemfold.state.format import FORMAT
from tests.operator.stage import ON_PARTITION, REBUILDS, Stage, assignments, logged, refusal, wait_for_share
from tests.support.waiting import wait_until


def store(stage):
    return stage.state_dir() / "partition-0.sqlite"


def test_a_warm_restart_reads_only_the_tail(stage):
    stage.with_topics()
    for number in range(20):
        stage.say("hello", session=f"session {number}")
    stage.fold("one")
    known = len(stage.read("state"))
    stage.fold("two", name="elsewhere")
    tail = len(stage.read("state")) - known

    operator = stage.fold("one", "two", "three")

    assert logged(operator, "rebuilding the local store") == []
    assert [line["records"] for line in logged(operator, "restored")] == [tail]
    assert 0 < tail < known
    assert stage.history() == ["one", "two", "three"]


def deleted(stage):
    shutil.rmtree(stage.state_dir())


def overwritten(stage):
    store(stage).write_bytes(random.Random(1).randbytes(50_000))


def cut_short(stage):
    store(stage).write_bytes(store(stage).read_bytes()[:10_000])


def with_a_session_damaged(stage):
    """Nothing shows until the session is next needed."""
    with closing(sqlite3.connect(store(stage))) as database, database:
        database.execute("UPDATE records SET value = CAST(value || '!' AS BLOB) WHERE seen_ms IS NOT NULL")


def from_another_deployment(stage):
    with Stage(stage.address, stage.directory) as other:
        other.with_topics().fold("not ours")
    shutil.copy(store(other), store(stage))


def older_than_the_tombstones(stage):
    stage.fold("one", name="elsewhere")
    stage.configure("state", {"delete.retention.ms": 1})


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        (deleted, "missing"),
        (overwritten, "corrupt"),
        (cut_short, "corrupt"),
        (with_a_session_damaged, "corrupt"),
        (from_another_deployment, "foreign"),
        (older_than_the_tombstones, "stale"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_rebuilt(stage, mishap, reason):
    stage.with_topics().fold("one")
    mishap(stage)

    stage.say("one", "two")
    operator = stage.start_operator()
    stage.drain()

    assert {s.labels["reason"]: s.value for s in operator.samples(REBUILDS) if s.value} == {reason: 1}
    assert stage.history() == ["one", "two"]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (bytes([FORMAT + 1]) + b"from the future", f"the state has format {FORMAT + 1}"),
        (bytes([FORMAT]) + b"not a checksum", "holds a record that itemfold did not write"),
    ],
    ids=["newer format", "foreign record"],
)
def test_state_that_cannot_be_read_is_refused(stage, value, words):
    stage.with_topics().write("state", b"checkpoint", value)

    assert words in refusal(stage.start_operator())


def test_state_made_under_another_namespace_is_refused(stage):
    stage.with_topics().fold("one")
    (deletion,) = stage.admin.delete_consumer_groups([f"{stage.prefix}.operator"]).values()
    deletion.result(60)

    assert "made under the namespace 'default'" in refusal(stage.start_operator("--namespace", "other"))


def test_another_namespace_is_refused_before_a_partition_with_no_state_takes_it_up(stage):
    stage.with_topics(2).fold("one")
    stage.say("two", session="talk")

    assert "made under the namespace 'default'" in refusal(wrong := stage.start_operator("--namespace", "other"))
    assert logged(wrong, "assigned") == []
    stage.fold()
    assert stage.history("talk") == ["two"]


def test_a_restore_waits_behind_an_open_transaction_and_holds_up_nothing_else(stage):
    restoring, other = ON_PARTITION
    first = stage.with_topics(2).start_operator(name="first").ready()
    with stage.open_transaction_on_state():
        stage.say("behind the open transaction", session=restoring)
        wait_until(lambda: first.metric("itemfold_items_total"), "the commit")
        assert first.stop() == 0

        operator = stage.start_operator()
        stage.say("after the restore", session=restoring)
        stage.say("meanwhile", session=other)
        wait_until(lambda: stage.history(other) == ["meanwhile"], "the other partition")
        wait_until(lambda: logged(operator, "restoring"), "word of the restore")

        assert operator.get("/readyz")[:2] == (503, b"restoring partitions 0\n")
        assert operator.get("/healthz")[0] == 200
        assert operator.metric("itemfold_restore_remaining_records", partition="0") > 0

        joining = stage.start_operator(name="joining")
        wait_for_share(operator, 1)
        assert assignments(operator)[0] == [0, 1]

    stage.drain()
    assert operator.ready().metric("itemfold_restoring") == joining.ready().metric("itemfold_restoring") == 0
    assert stage.history(restoring) == ["behind the open transaction", "after the restore"]
