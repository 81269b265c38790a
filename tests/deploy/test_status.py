import json

import confluent_kafka
from confluent_kafka.admin import AdminClient

from tests.support.waiting import free_port, wait_until

PING = {"method": "ping"}


def status(deployment):
    done = deployment.itemfold("status", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def column(deployment, name):
    return [row[name] for row in status(deployment)["partitions"]]


def test_before_any_operator_everything_is_lag(deployment):
    deployment.create_topics(2).produce([("a", PING, {"partition": 1})] * 3)

    assert deployment.itemfold("status").stdout.splitlines() == [
        f"group {deployment.prefix}.operator: Empty, instances 0, lag 3",
        "PARTITION  OWNER  HOST  COMMITTED  END  LAG",
        "0          -      -     -          0    0",
        "1          -      -     -          3    3",
    ]


def test_two_operators_own_a_partition_each_and_lag_reads_zero_after_transactional_input(deployment):
    deployment.create_topics(2)
    for name in ("one", "two"):
        deployment.start_operator("--instance-id", name, "--session-timeout-ms", 6000, name=name)
    producer = deployment.producer(**{"transactional.id": deployment.prefix})
    producer.init_transactions()
    for end in (producer.commit_transaction, producer.abort_transaction, producer.flush):
        producer.begin_transaction()
        producer.produce(deployment.topic("raw"), json.dumps(PING), "a", partition=0)
        producer.flush()
        end()  # The last transaction stays open.

    def settled():
        found = status(deployment)
        owners = {row["owner"] for row in found["partitions"]}
        return owners == {"itemfold-one", "itemfold-two"} and found["partitions"][0]["committed"] == 4 and found

    found = wait_until(settled, lambda: status(deployment))
    assert (found["state"], found["instances"], found["lag"]) == ("Stable", 2, 0)
    assert {row["host"] for row in found["partitions"]} == {"127.0.0.1"}


def test_input_lost_to_retention_is_named(deployment):
    deployment.create_topics().produce([("a", PING)])
    operator = deployment.start_operator()
    deployment.drain()
    operator.stop()
    deployment.produce([("a", PING)] * 5)
    admin = AdminClient(deployment.client_settings())
    for deleted in admin.delete_records([confluent_kafka.TopicPartition(deployment.topic("raw"), 0, 4)]).values():
        deleted.result(30)

    assert (column(deployment, "lost"), column(deployment, "lag")) == ([3], [2])
    assert "partition 0: retention removed 3 offsets" in deployment.itemfold("status").stdout


def test_a_members_name_cannot_drive_the_terminal(deployment):
    deployment.create_topics()
    settings = {"group.id": f"{deployment.prefix}.operator", "client.id": "\x1b[2Jgone"}
    member = confluent_kafka.Consumer(deployment.client_settings() | settings)
    member.subscribe([deployment.topic("raw")])
    wait_until(lambda: member.poll(0.05) or member.assignment(), "an assignment")

    shown = deployment.itemfold("status").stdout
    member.close()
    assert r"\x1b[2Jgone" in shown


def test_missing_topics_and_a_missing_broker_are_one_line(deployment):
    no_topics = deployment.itemfold("status")
    no_broker = deployment.itemfold("status", "--bootstrap-servers", f"127.0.0.1:{free_port()}")

    for done, cause in ((no_topics, "itemfold topics create"), (no_broker, "cannot reach Kafka")):
        (line,) = done.stderr.splitlines()
        assert (done.returncode, cause in line) == (2, True)
