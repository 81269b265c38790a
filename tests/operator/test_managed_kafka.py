"""Apache Kafka with a policy stands in for a managed service."""

import re
import subprocess

import pytest

from tests.operator.stage import Stage
from tests.support.broker import BROKER_POM, Broker, class_path


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("managed")
    subprocess.run(["javac", "-cp", class_path(), "-d", folder, BROKER_POM.with_name("ManagedPolicy.java")], check=True)
    with Broker(folder, settings={"create.topic.policy.class.name": "ManagedPolicy"}, plugins=[folder]) as broker:
        yield broker.address


def test_tuning_that_the_cluster_refuses_is_left_out(managed, tmp_path):
    with Stage(managed, tmp_path, "untuned") as stage:
        stage.create_topics().fold("hi")

        assert stage.history() == ["hi"]
        assert stage.settings("state")["cleanup.policy"] == "compact"


@pytest.mark.parametrize("prefix", ["cap8", "cap8-untuned", "cap1-untuned"])
def test_a_cap_on_records_is_answered_with_the_flags_that_work(managed, tmp_path, prefix):
    with Stage(managed, tmp_path, prefix) as stage:
        refused = stage.itemfold("topics", "create", "--partitions", 1)
        assert refused.returncode == 2
        here, elsewhere = re.search(r"Pass (.*), and give run, tap and publish (.*) too", refused.stderr).groups()

        stage.create_topics(1, *here.split()).fold("hi", options=elsewhere.split())

        assert stage.history() == ["hi"]


def test_settings_are_chosen_for_all_streams_or_for_one_topic(stage):
    stage.create_topics(1, "--topic-config", "retention.ms=1000000", "--topic-config", "raw:retention.ms=2000000")

    retention = [stage.settings(name)["retention.ms"] for name in ("raw", "items", "state")]
    assert retention == ["2000000", "1000000", "604800000"]
    compacting = stage.itemfold("topics", "create", "--partitions", 1, "--topic-config", "cleanup.policy=compact")
    assert "would lose events" in compacting.stderr
