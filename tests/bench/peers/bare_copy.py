"""A transactional copy that parses nothing, through aiokafka's public API. itemfold has shorter ways in and out.

Arguments: broker, input topic, group (also the output's prefix).
"""

import sys
import time

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, codec

COMMIT_SECONDS = 0.1
BATCH_BYTES = 1024 * 1024


class Transaction:
    def __init__(self, producer, topic):
        self.producer, self.topic = producer, topic
        self.batches, self.deliveries, self.offsets = {}, [], {}

    async def copy(self, source, records):
        partition = source.partition
        batch = self.batches.get(partition) or self.producer.create_batch()
        for record in records:
            while not batch.append(key=record.key, value=record.value, timestamp=record.timestamp):
                await self.send(batch, partition)
                batch = self.producer.create_batch()
        self.batches[partition] = batch
        self.offsets[source] = records[-1].offset + 1

    async def send(self, batch, partition):
        self.deliveries.append(await self.producer.send_batch(batch, self.topic, partition=partition))

    async def commit(self, group):
        for partition, batch in self.batches.items():
            await self.send(batch, partition)
        await self.producer.send_offsets_to_transaction(self.offsets, group)
        for delivery in self.deliveries:
            await delivery
        await self.producer.commit_transaction()


async def main(broker, raw, group):
    consumer = AIOKafkaConsumer(
        raw,
        bootstrap_servers=broker,
        group_id=group,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
    )
    producer = AIOKafkaProducer(
        bootstrap_servers=broker, transactional_id=group, compression_type="lz4", max_batch_size=BATCH_BYTES
    )
    async with consumer, producer:
        await producer.begin_transaction()
        while True:
            transaction, due = Transaction(producer, f"{group}.records"), time.monotonic() + COMMIT_SECONDS
            while (left := due - time.monotonic()) > 0:
                for source, records in (await consumer.getmany(timeout_ms=left * 1000)).items():
                    await transaction.copy(source, records)
            if transaction.offsets:
                await transaction.commit(group)
                await producer.begin_transaction()


if __name__ == "__main__":
    # aiokafka's lz4 is the slow, high-compression kind. The other clients default to the fast one.
    codec.lz4_encode.__defaults__ = (0,)
    uvloop.run(main(*sys.argv[1:]))
