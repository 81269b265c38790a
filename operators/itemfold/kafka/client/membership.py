"""This instance's place in the consumer group, which decides who owns which partition and fetches nothing.

The records come through a reader that is in no group, so a partition that this instance keeps goes on working
through a rebalance.
"""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.connecting import client_options, connected
from itemfold.kafka.connection import Connection

POLL_MS = 1000


class Member(NamedTuple):
    group_id: str
    instance_id: str | None
    session_timeout_ms: int
    heartbeat_ms: int


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: AIOKafkaConsumer, on_assigned: Callable[[set[int]], None]) -> None:
        self.settled = asyncio.Event()
        self.alive_at = time.monotonic()
        self._consumer = consumer
        self._on_assigned = on_assigned

    # No heartbeats are sent while these two run, and their exceptions are swallowed, so neither waits for anything.
    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        self.settled.clear()

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._on_assigned({tp.partition for tp in assigned})
        self.settled.set()

    async def poll(self) -> None:
        """Poll for ever, and raise the group's errors. The group expels a member that stops polling."""
        try:
            while True:
                await self._consumer.getmany(timeout_ms=POLL_MS)
                self.alive_at = time.monotonic()
        except errors.FencedInstanceIdError:
            raise ItemfoldError("another instance has joined with this --instance-id. Give each its own") from None


@asynccontextmanager
async def join_group(
    connection: Connection, member: Member, topic: str, on_assigned: Callable[[set[int]], None]
) -> AsyncIterator[Membership]:
    name = member.instance_id or f"{socket.gethostname()}-{os.getpid()}"
    consumer = AIOKafkaConsumer(
        **client_options(connection) | {"client_id": f"itemfold-{name}"},
        group_id=member.group_id,
        group_instance_id=member.instance_id,
        partition_assignment_strategy=[StickyPartitionAssignor],
        enable_auto_commit=False,
        consumer_timeout_ms=10_000,  # How often it looks for something to fetch.
        session_timeout_ms=member.session_timeout_ms,
        heartbeat_interval_ms=member.heartbeat_ms,
        request_timeout_ms=member.session_timeout_ms + 10_000,
    )
    async with connected(consumer, connection):
        membership = Membership(consumer, on_assigned)
        consumer.subscribe([topic], listener=membership)
        yield membership
