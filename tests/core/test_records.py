"""A record's key, headers and time."""

import random

import pytest

from tests.capture.support import notification, raw_item, thread_started

CLOSE = {"method": "harness/sessionClosed"}


def test_a_sequence_that_has_been_seen_on_its_connection_is_a_redelivery(chat):
    for connection, sequence in [("a", 0), ("a", 1), ("a", 0), ("b", 0), ("a", 1)]:
        chat.fold(raw_item("again"), connection=connection, sequence=sequence)
    assert chat.verdicts == ["emitted", "emitted", "ignored", "emitted", "ignored"]
    assert chat.counts["redeliveries",] == 2


def test_a_record_that_comes_late_is_not_a_redelivery(chat):
    for sequence in (0, 5, 3, 3, 2, 4):
        chat.fold(raw_item(str(sequence)), connection="a", sequence=sequence)
    assert [item["content"][0]["text"] for item in chat.history] == list("05324")


def test_a_sequence_means_nothing_without_its_connection(chat):
    for _ in range(2):
        chat.fold(raw_item("again"), sequence=0)
    assert len(chat.history) == 2


def test_a_redelivered_bad_record_is_one_dead_letter(chat):
    chat.fold(raw_item("hi"))
    for _ in range(2):
        chat.fold(b"{", connection="a", sequence=0)
    assert chat.verdicts[1:] == ["rejected", "ignored"]


def test_a_resend_after_the_close_opens_a_new_epoch(chat):
    for sequence, message in [(0, raw_item("hi")), (1, CLOSE), (0, raw_item("hi"))]:
        chat.fold(message, connection="a", sequence=sequence)
    assert (len(set(chat.of("item.added", "epoch"))), chat.of("item.added", "seq")) == (2, [0, 0])


def test_a_record_without_a_key_belongs_to_a_session_named_after_its_thread(chat):
    for message in (thread_started("t1"), raw_item("one", "t1"), raw_item("two", "t2")):
        chat.fold(message, session=None)
    assert (chat.of("item.added", "session"), chat.counts["keyless_records",]) == (["t1", "t2"], 3)


def test_a_record_with_neither_key_nor_thread_is_a_dead_letter(chat):
    (letter,) = chat.fold(CLOSE, session=None)
    assert (letter["reason"], letter["session"]) == ("no_session", None)


@pytest.mark.parametrize(
    "message",
    [notification("account/updated"), {"id": 1, "method": "turn/interrupt"}, {"id": 1, "result": None}, CLOSE],
)
def test_a_message_that_no_rule_uses_is_ignored_and_opens_no_session(chat, message):
    chat.fold(message)
    assert (chat.verdicts, chat.gauges["sessions"]) == (["ignored"], 0)


def test_the_time_is_the_servers_or_else_the_records(chat):
    chat.fold(raw_item("a") | {"emittedAtMs": 5}, timestamp_ms=7)
    chat.fold(raw_item("b"), timestamp_ms=7)
    chat.fold(raw_item("c"))
    assert chat.of("item.added", "time_ms") == [5, 7, None]


def test_a_redelivered_delta_is_ignored_in_a_run_of_deltas(chat):
    for sequence in (0, 1, 1, 2):
        delta = notification("item/agentMessage/delta", turnId="turn", itemId="msg_1", delta=str(sequence))
        chat.fold(delta, connection="a", sequence=sequence)
    assert [params["delta"] for params in chat.of("activity", "params")] == ["0", "1", "2"]


@pytest.mark.parametrize("seed", range(3))
def test_each_sequence_is_taken_once_in_any_order(chat, seed):
    rng = random.Random(seed)
    sequences = [*range(0, 400, 3), *rng.choices(range(400), k=150), 2**62, 5]

    for sequence in sequences:
        chat.fold(
            {"method": "harness/item", "params": {"item": {"type": str(sequence)}}}, connection="c", sequence=sequence
        )

    assert [item["type"] for item in chat.history] == list(dict.fromkeys(map(str, sequences)))
