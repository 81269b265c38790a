"""The procedures of the manual, followed step by step."""

import json

from confluent_kafka.admin import AdminClient

from itemfold.kafka.topics import ALL_TOPICS, RAW
from itemfold.wire.events import OUTPUT_TOPICS
from tests.deploy.traffic import PRIVATE, SESSION, traffic
from tests.support.disk import files_with
from tests.support.waiting import wait_until


def fold_everything(deployment):
    operator = deployment.start_operator()
    deployment.drain()
    assert operator.stop() == 0
    return {name: [record.value() for record in deployment.read(name)] for name in OUTPUT_TOPICS}


def test_reprocessing_gives_the_same_events(deployment):
    deployment.create_topics().produce(traffic())
    before = fold_everything(deployment)

    admin = AdminClient(deployment.client_settings())
    derived = [deployment.topic(name) for name in ALL_TOPICS if name != RAW]
    deletions = admin.delete_consumer_groups([f"{deployment.prefix}.operator"]) | admin.delete_topics(derived)
    for deletion in deletions.values():
        deletion.result(30)
    wait_until(lambda: admin.list_topics(timeout=30).topics.keys().isdisjoint(derived), "the topics to go")
    deployment.create_topics()

    assert all(before.values())
    assert fold_everything(deployment) == before


def test_closing_frees_the_state_and_erasing_empties_the_cache(deployment):
    def keys_in_state():
        latest = {record.key(): record.value() for record in deployment.read("state")}
        return [key for key, value in latest.items() if value is not None and SESSION.encode() in key]

    def text_in_cache():
        return files_with(PRIVATE, deployment.state_dir("cache"))

    deployment.create_topics().produce(traffic())
    deployment.start_operator()
    cache = deployment.start("cache", "--state-dir", deployment.state_dir("cache"))
    wait_until(text_in_cache, "the cache to store the session")
    assert keys_in_state()

    close = json.dumps({"method": "harness/sessionClosed", "params": {}})
    assert deployment.itemfold("publish", "--session", SESSION, "-", input=close).returncode == 0
    deployment.drain()

    assert keys_in_state() == []
    assert cache.get(f"/v1/sessions/{SESSION}/history")[0] == 200

    assert deployment.itemfold("erase", "--session", SESSION, "--yes").returncode == 0
    wait_until(lambda: not text_in_cache(), "the cache to erase the text")
    assert cache.get(f"/v1/sessions/{SESSION}/history")[0] == 404
