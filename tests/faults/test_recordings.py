"""Nothing but the real commands, the real recordings and SIGKILL."""

import random
from collections import deque

from tests.faults.outputs import assert_same, read_outputs, size
from tests.faults.trial import SEED
from tests.support.deployment import RECORDINGS, Deployment
from tests.support.waiting import wait_until

KILLS = 5


def test_an_operator_killed_again_and_again_emits_what_an_undisturbed_one_does(deployment, own_broker, tmp_path):
    deployment.create_topics(3)
    assert deployment.itemfold("publish", *sorted(RECORDINGS.glob("*.jsonl"))).returncode == 0
    deployment.start_operator()
    published = deque(sorted(deployment.read("raw"), key=lambda record: record.offset()))
    share, chance = len(published) // (KILLS + 1), random.Random(SEED)

    (tmp_path / "killed").mkdir()
    with Deployment(own_broker.address, tmp_path / "killed", deployment.prefix).create_topics(3) as killed:
        for _ in range(KILLS):
            operator = killed.start_operator("--instance-id", "only", "--commit-interval-ms", 1).ready()
            before = sum(killed.ends("items"))
            killed.produce(as_published(published.popleft()) for _ in range(chance.randint(share // 2, share)))
            wait_until(lambda: sum(killed.ends("items")) > before, "a write")  # noqa: B023
            operator.kill()
        killed.produce(map(as_published, published))
        killed.start_operator("--instance-id", "only")
        killed.drain()
        deployment.drain()

        expected = read_outputs(deployment)
        assert size(expected) > 1000
        assert_same(read_outputs(killed), expected, "a reader")


def as_published(record):
    return record.key(), record.value(), {"timestamp": record.timestamp()[1], "headers": record.headers() or []}
