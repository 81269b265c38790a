"""Three real Kafka nodes on loopback, each a broker and a controller, with every topic on all of them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import reduce

import confluent_kafka

from tests.support.broker import Broker
from tests.support.waiting import wait_until

REPLICATED = {
    "default.replication.factor": 3,
    "min.insync.replicas": 2,
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
    "replica.lag.time.max.ms": 6000,
}


class Cluster:
    def __init__(self, directory):
        self.nodes = {number: Broker(directory / str(number), settings=REPLICATED) for number in (1, 2, 3)}
        voters = ",".join(f"{number}@{node.addresses['CONTROLLER']}" for number, node in self.nodes.items())
        for number, node in self.nodes.items():
            node.settings |= {"node.id": number, "controller.quorum.voters": voters}
            node.cluster_id = self.nodes[1].cluster_id
        self.address = ",".join(node.address for node in self.nodes.values())

    def topics(self, without=None):
        """As a node other than `without` sees them. Empty if it does not answer."""
        node = next(node for number, node in self.nodes.items() if number != without)
        settings = {"bootstrap.servers": node.address, "group.id": "looking", "log_level": 0}
        with closing(confluent_kafka.Consumer(settings)) as client:
            try:
                return client.list_topics(timeout=2).topics
            except confluent_kafka.KafkaException:
                return {}

    def partitions(self, without=None):
        return [partition for topic in self.topics(without).values() for partition in topic.partitions.values()]

    def leader(self, topic, partition=0):
        return wait_until(self.topics, "metadata")[topic].partitions[partition].leader

    def coordinator(self, topic, key):
        """The node that leads the partition of this internal topic to which Kafka hashes the key."""
        java_hash = reduce(lambda total, char: (31 * total + ord(char)) & 0xFFFFFFFF, key, 0)
        return self.leader(topic, java_hash % 2)

    def wait_for_failover(self, lost):
        def has_failed_over():
            partitions = self.partitions(without=lost)
            return partitions and all(p.leader not in (lost, -1) and lost not in p.isrs for p in partitions)

        wait_until(has_failed_over, f"Kafka to give up on node {lost}", 120)

    def wait_until_whole(self):
        wait_until(lambda: {len(p.isrs) for p in self.partitions()} == {3}, "every replica to be in sync", 180)

    def __enter__(self):
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(Broker.start, self.nodes.values()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes.values():
            if node.process:
                node.kill()
