import pytest
from confluent_kafka.admin import NewTopic

from itemfold.kafka.topics import ALL_TOPICS
from tests.operator.stage import refusal
from tests.support.proxy import CREATE_TOPICS, lose_answer


def test_topics_are_created_with_their_settings_and_a_rerun_only_fills_gaps(stage):
    first = stage.itemfold("topics", "create", "--partitions", 3)

    assert first.stdout.splitlines() == [f"created {stage.topic(name)}" for name in ALL_TOPICS]
    found = stage.admin.list_topics(timeout=60).topics
    for name in ALL_TOPICS:
        assert len(found[stage.topic(name)].partitions) == 3
        assert stage.settings(name)["cleanup.policy"] == ("compact" if name == "state" else "delete")
        assert stage.settings(name)["max.message.bytes"] == str(33 * 1024 * 1024)

    stage.configure("items", {"retention.ms": 12345678})
    stage.delete_topic("results")
    again = stage.itemfold("topics", "create", "--partitions", 3)

    assert again.returncode == 0
    assert [line for line in again.stdout.splitlines() if "created" in line] == [f"created {stage.topic('results')}"]
    assert stage.settings("items")["retention.ms"] == "12345678"


def test_a_rerun_with_another_partition_count_is_refused(stage):
    done = stage.with_topics(2).itemfold("topics", "create", "--partitions", 3)

    assert done.returncode == 2
    assert f"asked for 3 partitions, but {stage.topic('activity')} has 2" in done.stderr


def test_a_topic_that_the_broker_refuses_is_reported(stage):
    done = stage.itemfold("topics", "create", "--partitions", 1, "--replication-factor", 99)

    assert (done.returncode, done.stdout) == (2, "")
    assert "Lower --replication-factor" in done.stderr


def test_creating_topics_outlasts_a_cut_connection(stage, proxy):
    with proxy.once(CREATE_TOPICS, lose_answer) as struck:
        done = stage.itemfold("topics", "create", "--partitions", 1, env=proxy.env)

    assert struck.is_set()
    assert done.returncode == 0, done.stderr


def test_the_operator_names_the_missing_topics(stage):
    stage.with_topics().delete_topic("identities")

    assert f"missing topics: {stage.topic('identities')}. Check --prefix" in refusal(stage.start_operator())


def test_the_operator_names_partition_counts_that_disagree(stage):
    stage.with_topics(2).delete_topic("activity")
    stage.admin.create_topics([NewTopic(stage.topic("activity"), 3)])[stage.topic("activity")].result(60)

    assert f"{stage.topic('activity')} has 3" in refusal(stage.start_operator())


@pytest.mark.parametrize("policy", ["delete", "compact,delete"])
def test_the_operator_refuses_a_state_topic_that_would_lose_state(stage, policy):
    stage.with_topics().configure("state", {"cleanup.policy": policy})

    assert f"cleanup.policy={policy}, which loses state" in refusal(stage.start_operator())
