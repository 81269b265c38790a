"""Commits that fail, hang or arrive late."""

import sys
import threading

import pytest

from tests.operator.stage import ON_PARTITION, RECORDS, noise, refusal, said
from tests.support.proxy import END_TXN, FETCH, PRODUCE
from tests.support.waiting import wait_until

MIB = 1024 * 1024
COORDINATOR_BUSY = (51).to_bytes(2)  # CONCURRENT_TRANSACTIONS


def itemfold_after(statements):
    return sys.executable, "-c", f"{statements}; from itemfold.cli.main import main; main()"


def texts_for_several_batches():
    return [noise(300_000, seed) for seed in range(3)]


@pytest.mark.parametrize("step", [PRODUCE, END_TXN], ids=["while writing", "while committing"])
def test_a_fenced_owner_starts_again_and_counts_each_record_once(stage, proxy, step):
    stage.with_topics().say(*(texts := texts_for_several_batches()))
    with proxy.holding(step) as held:
        operator = stage.start_operator(env=proxy.env)
        wait_until(lambda: held, "the commit")
        assert operator.metric(RECORDS) == 0
        stage.transactional_producer("operator.0")
    stage.drain()

    assert stage.history() == texts
    wait_until(lambda: operator.metric(RECORDS) >= 3, "the counts")
    assert operator.metric(RECORDS) == 3
    assert operator.metric("itemfold_fencings_total") == 1


def test_an_owner_fenced_between_commits_finds_out_before_anything_is_written(stage):
    operator = stage.with_topics().start_operator("--commit-interval-ms", 1000).ready()
    stage.transactional_producer("operator.0")
    stage.say(*(texts := texts_for_several_batches()))
    stage.drain()

    assert stage.history() == texts
    assert len(stage.read("items", isolation="read_uncommitted")) == 3
    assert operator.metric("itemfold_fencings_total") == 1


def test_a_transaction_with_a_refused_write_is_not_committed(stage):
    operator = stage.with_topics().start_operator().ready()
    stage.configure("items", {"max.message.bytes": 100_000})
    stage.say(noise(500_000))

    assert "Kafka refused" in refusal(operator)
    assert stage.events("identities") == []

    stage.fold("after")
    assert [letter["reason"] for letter in stage.events("dead-letters")] == ["output_too_large"]
    assert stage.history() == ["after"]


def test_a_commit_request_that_arrives_late_cannot_commit_half_of_the_next_transaction(stage, proxy):
    delayed, writes, arrived = [], [], threading.Event()

    def delay_the_first(_, request):
        if not delayed:
            delayed.append(request)
            raise ConnectionResetError

    def deliver_it_between_two_writes(_, request):
        writes.append(request)
        if len(writes) == 2:
            wait_until(lambda: not proxy.deliver(delayed[0]).endswith(COORDINATOR_BUSY), "the coordinator")
            arrived.set()
            raise ConnectionResetError

    stage.with_topics().start_operator("--commit-interval-ms", 1000, env=proxy.env).ready()
    with proxy.intercepting(END_TXN, delay_the_first):
        stage.say("one")
        stage.drain()
    with proxy.intercepting(PRODUCE, deliver_it_between_two_writes):
        with proxy.holding(FETCH) as held:  # So that they are fetched, and committed, together.
            wait_until(lambda: held, "a fetch")
            stage.say(*(texts := texts_for_several_batches()))
        wait_until(arrived.is_set, "the late request")
    stage.say("last")
    stage.drain()

    assert stage.history() == ["one", *texts, "last"]


def test_a_broker_that_takes_no_writes_stops_the_fetching_and_fails_the_health_check(stage, proxy):
    texts = [f"{number} {'x' * 100_000}" for number in range(640)]
    stage.with_topics().say(*texts)
    with proxy.holding(PRODUCE) as held:
        operator = stage.start_operator("--stuck-seconds", 2, env=proxy.env)
        wait_until(lambda: held and operator.get("/healthz")[:2] == (503, b"stuck: partition 0\n"), "/healthz to fail")

        assert 0 < proxy.fetched_bytes < 32 * MIB
        assert operator.metric("itemfold_lag_records") == len(texts)

    wait_until(lambda: operator.metric(RECORDS) == len(texts), "the backlog")
    wait_until(lambda: operator.get("/healthz")[0] == 200, "/healthz to pass")


def test_a_turns_end_does_not_wait_for_the_commit_interval(stage):
    def turn(method):
        return "chat", {"method": method, "params": {"threadId": "t", "turn": {"id": "1", "status": "completed"}}}

    # No beat comes within the test, and only a commit counts records.
    longest = "import itemfold.operator.partition as p; P = p.CommitPolicy; p.CommitPolicy = lambda _: P(1e9)"
    operator = stage.with_topics().start_operator(program=itemfold_after(longest)).ready()
    stage.say("first")
    stage.drain()
    stage.produce([turn("turn/started")])
    wait_until(lambda: operator.metric("itemfold_lag_records") == 1, "the record to be folded")
    assert operator.metric(RECORDS) == 1

    stage.produce([turn("turn/completed")])
    wait_until(lambda: operator.metric(RECORDS) == 3, "the commit")


def test_a_large_record_whose_commit_hangs_holds_up_no_other_partition(stage, proxy):
    patient = "from itemfold.kafka.client.internals import network; network.ANSWER_SECONDS = 3600"
    stage.with_topics(2).start_operator(env=proxy.env, program=itemfold_after(patient)).ready()
    with proxy.holding(END_TXN) as held:
        stage.produce(said(noise(2 * MIB), session) for session in ON_PARTITION)
        wait_until(lambda: len(held) >= 2, "both commits", seconds=25)
    stage.drain()

    assert [len(stage.history(session)) for session in ON_PARTITION] == [1, 1]
