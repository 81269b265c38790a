"""The one reader that an instance's partitions share, on a real broker."""

import asyncio

import pytest

from itemfold.kafka.client.reading import OffsetsGone, open_reader
from itemfold.kafka.connection import Connection
from tests.operator.stage import noise, said
from tests.support.proxy import FETCH, lose_answer

PARTITIONS = 6
"""Enough for a fetch session."""


@pytest.fixture
def tps(stage):
    topic = stage.with_topics(PARTITIONS).topic("raw")
    return [(topic, number) for number in range(PARTITIONS)]


async def send(stage, partition, *texts):
    await asyncio.to_thread(stage.produce, [said(text, partition=partition) for text in texts])


async def offsets(reader, count):
    found = []
    async with asyncio.timeout(60):
        while len(found) < count:
            found += [(tp[1], each.offset) for tp, records in (await reader.fetch(60)).items() for each in records]
    return sorted(found)


async def test_a_partition_whose_records_wait_holds_up_no_other_and_is_fetched_no_further(stage, tps, proxy):
    await send(stage, 0, *(noise(400_000, seed) for seed in range(20)))
    async with open_reader(Connection(proxy.address)) as stuck:
        stuck.read_from({tps[0]: 0})
        (others := stuck.share()).read_from(dict.fromkeys(tps[1:], 0))
        for number in range(3):
            await send(stage, 1, "one")
            assert await offsets(others, 1) == [(1, number)]

        assert proxy.fetched_bytes < 2_000_000
        assert await offsets(stuck, 20) == [(0, number) for number in range(20)]


async def test_a_partition_that_starts_again_reads_from_its_own_offset_and_learns_its_end(stage, tps):
    await send(stage, 0, "one", "two")
    async with open_reader(stage.connection, wait_ms=20) as others:
        others.read_from(dict.fromkeys(tps[1:], 0))
        for start in (0, 2, 2, 1):
            (own := others.share()).read_from({tps[0]: start})
            assert await offsets(own, 2 - start) == [(0, number) for number in range(start, 2)]
            async with asyncio.timeout(60):
                while own.known_end(tps[0]) != 2:
                    assert await own.fetch(60) == {}
            own.close()


async def test_a_lost_answer_loses_and_repeats_no_record(stage, tps, proxy):
    async with open_reader(Connection(proxy.address), wait_ms=20) as reader:
        reader.read_from(dict.fromkeys(tps, 0))
        for number in range(3):
            with proxy.once(FETCH, lose_answer) as struck:
                await send(stage, 2, "one")
                assert await asyncio.to_thread(struck.wait, 60)
            await send(stage, 3, "two")
            assert await offsets(reader, 2) == [(2, number), (3, number)]


async def test_an_offset_out_of_range_is_its_own_partitions_error(stage, tps):
    async with open_reader(stage.connection) as sound:
        sound.read_from(dict.fromkeys(tps[1:], 0))
        (lost := sound.share()).read_from({tps[0]: 5})
        await send(stage, 1, "one")

        with pytest.raises(OffsetsGone):
            await offsets(lost, 1)
        assert await offsets(sound, 1) == [(1, 0)]


async def test_records_larger_than_a_fetch_arrive_on_every_partition(stage, tps):
    for number in range(PARTITIONS):
        await send(stage, number, noise(3_000_000, number))
    async with open_reader(stage.connection) as reader:
        reader.read_from(dict.fromkeys(tps, 0))

        assert await offsets(reader, PARTITIONS) == [(number, 0) for number in range(PARTITIONS)]
