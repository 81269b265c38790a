"""When going on would skip or repeat input, the operator stops and says what to do."""

from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from itemfold.kafka.topics import ALL_TOPICS
from tests.operator.stage import refusal
from tests.support.proxy import FETCH
from tests.support.waiting import wait_until


def trim_input(stage, offset):
    (deletion,) = stage.admin.delete_records([TopicPartition(stage.topic("raw"), 0, offset)]).values()
    deletion.result(60)


def reasons_for_incomplete(stage):
    return [event["reason"] for event in stage.events("items") if event["type"] == "timeline.incomplete"]


def test_input_that_fell_out_of_retention_stops_the_operator_until_the_gap_is_accepted(stage):
    stage.with_topics().fold("one")
    stage.say("lost", "also lost", "two")
    trim_input(stage, 3)

    line = refusal(stage.start_operator())
    assert "input offsets 1 to 2 fell out of retention" in line
    assert "--accept-input-gap" in line
    assert stage.history() == ["one"]

    stage.fold(options=["--accept-input-gap"])
    stage.fold("three")
    assert stage.history() == ["one", "two", "three"]
    assert reasons_for_incomplete(stage) == ["input_gap"]


def test_input_that_is_lost_under_a_running_operator_stops_it_too(stage, proxy):
    stage.with_topics().say("one")
    operator = stage.start_operator(env=proxy.env)
    stage.drain()
    with proxy.holding(FETCH) as held:
        wait_until(lambda: held, "a fetch")
        stage.say("lost", "two")
        trim_input(stage, 2)

    assert "input offsets 1 to 1 fell out of retention" in refusal(operator)


def test_a_recreated_raw_topic_is_not_read_from_the_old_offset(stage):
    stage.with_topics().fold("one")
    stage.delete_topic("raw")
    stage.with_topics().say("two", "three")

    assert "the raw topic has been recreated" in refusal(stage.start_operator())
    stage.fold(options=["--accept-input-gap"])
    assert stage.history() == ["one", "two", "three"]


def test_a_lost_state_topic_does_not_emit_everything_again(stage):
    stage.with_topics().fold("one")
    stage.delete_topic("state")

    assert "the state topic has nothing for it" in refusal(stage.with_topics().start_operator())


def test_losing_the_groups_offsets_changes_nothing(stage):
    stage.with_topics().fold("one")
    (deletion,) = stage.admin.delete_consumer_groups([f"{stage.prefix}.operator"]).values()
    deletion.result(60)
    operator = stage.fold("two")

    assert '"offset": 1, "event": "folding"' in operator.output()
    assert stage.history() == ["one", "two"]


def test_a_changed_partition_count_stops_the_operator_with_or_without_the_groups_offsets(stage):
    stage.with_topics().fold("one")
    for growth in stage.admin.create_partitions([NewPartitions(stage.topic(n), 2) for n in ALL_TOPICS]).values():
        growth.result(60)
    advice = "the topics have 2 partitions, but the state was made with 1"

    assert advice in refusal(stage.start_operator())
    (deletion,) = stage.admin.delete_consumer_groups([f"{stage.prefix}.operator"]).values()
    deletion.result(60)
    assert advice in refusal(stage.start_operator("--accept-input-gap"))
