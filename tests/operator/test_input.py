"""What can arrive on the raw topic."""

import base64

from tests.core.test_recordings import EXPECTED, gist
from tests.operator.stage import ON_PARTITION, RECORDS, noise, said
from tests.support.deployment import RECORDINGS
from tests.support.waiting import wait_until

MIB = 1024 * 1024


def main_history(events):
    history = []
    for event in events:
        if event.get("timeline") == "main" and event["type"] == "items.retracted":
            del history[event["position"] :]
        elif event.get("timeline") == "main" and event.get("class") == "history":
            history[event["position"] : event["position"] + 1] = [gist(event["item"])]
    return history


def test_the_recordings_give_their_expected_histories(stage):
    assert stage.with_topics(3).itemfold("publish", *RECORDINGS.glob("*.jsonl")).returncode == 0
    stage.fold()

    events = stage.events("items")
    assert {event["session"] for event in events} == EXPECTED.keys()
    for name, expected in EXPECTED.items():
        history = main_history(event for event in events if event["session"] == name)
        assert history == [item["gist"] for item in expected["history"]], name
    assert stage.events("dead-letters") == []


def test_bad_input_becomes_dead_letters_and_the_partition_moves_on(stage):
    item = b'{"method": "harness/item", "params": {"item": {"type": "message", "role": "user", "content": %s}}}'
    bad = [
        ("invalid_json", "chat", b'{"method": '),
        ("invalid_json", "chat", item % b"NaN"),
        ("invalid_utf8", "chat", item % b'"\xff"'),
        ("invalid_utf8", b"\xff", item % b"[]"),
        ("lone_surrogate", "chat", item % b'"\\ud800"'),
        ("wrong_shape", "chat", b"[]"),
        ("null_value", "chat", None),
        ("no_session", None, item % b"[]"),
        ("too_deep", "chat", item % (b"[" * 100_000 + b"]" * 100_000)),
    ]
    stage.with_topics().produce([said("before"), *((key, value) for _, key, value in bad)])
    stage.fold("after")

    letters = stage.events("dead-letters")
    assert [letter["reason"] for letter in letters] == [reason for reason, *_ in bad]
    places = [(letter["source"]["topic"], letter["source"]["offset"]) for letter in letters]
    assert places == [(stage.topic("raw"), offset) for offset in range(1, len(bad) + 1)]
    assert base64.b64decode(letters[0]["original"]) == b'{"method": '
    assert stage.history() == ["before", "after"]


def test_every_compression_is_read(stage):
    texts = {codec: f"{codec} " * 1000 for codec in ("gzip", "snappy", "lz4", "zstd")}
    stage.with_topics()
    for codec, text in texts.items():
        stage.produce([said(text)], **{"compression.type": codec})
    stage.fold()

    assert stage.history() == list(texts.values())


def test_only_committed_input_is_folded_and_markers_are_not_lag(stage):
    operator = stage.with_topics().start_operator().ready()
    producer = stage.transactional_producer()
    for text, end in [("kept", "commit"), ("aborted", "abort"), ("also kept", "commit"), ("last", "abort")]:
        producer.begin_transaction()
        stage.produce([said(text)], producer)
        getattr(producer, f"{end}_transaction")(60)
    wait_until(lambda: stage.ends("raw") == [8], "the last marker")
    stage.drain()

    assert stage.history() == ["kept", "also kept"]
    wait_until(lambda: [s.value for s in operator.samples("itemfold_lag_records")] == [0], "the lag to read 0")


def test_an_item_of_20_mib_goes_through(stage):
    large = noise(20 * MIB)
    stage.with_topics().fold("before", large, "after")

    assert stage.history() == ["before", large, "after"]


def test_an_item_too_large_for_an_output_topic_becomes_a_dead_letter_that_points_at_it(stage):
    stage.with_topics().configure("items", {"max.message.bytes": 100_000})
    fitting = [noise(40_000, seed) for seed in range(10)]
    stage.fold("before", noise(300_000, "large"), *fitting)

    (letter,) = stage.events("dead-letters")
    assert (letter["reason"], letter["truncated"]) == ("output_too_large", True)
    assert letter["source"].items() >= {"topic": stage.topic("raw"), "partition": 0, "offset": 1}.items()
    assert stage.history() == ["before", *fitting]


def test_a_session_on_a_partition_that_its_key_does_not_hash_to_is_counted(stage):
    operator = stage.with_topics(2).start_operator()
    first, second = ON_PARTITION
    stage.produce([said("at home", first, partition=0), said("astray", second, partition=0)])

    wait_until(lambda: operator.metric(RECORDS) == 2, "both records")
    assert operator.metric("itemfold_misplaced_sessions_total") == 1
    assert stage.history(second) == ["astray"]
