"""A connection that is reset just before a write. uvloop has closed the socket, and aiokafka has yet to hear of it."""

import asyncio

import pytest
import uvloop
from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.metadata import MetadataRequest

from itemfold.kafka.client.admin import open_admin
from itemfold.kafka.connection import Connection, Unreachable


async def reset(link):
    reader = link._reader
    reader.feed_eof = lambda: reader.set_exception(ConnectionResetError())
    link._writer.transport.abort()
    await asyncio.sleep(0)  # One turn of the loop closes the socket. The next would tell aiokafka.


def reset_handshakes(patch):
    handshake = AIOKafkaConnection._do_version_lookup

    async def after_a_reset(link):
        await reset(link)
        await handshake(link)

    patch.setattr(AIOKafkaConnection, "_do_version_lookup", after_a_reset)


async def a_request(client, node):
    await reset(await client._get_conn(node))
    with pytest.raises(errors.KafkaConnectionError):
        await client.send(node, MetadataRequest([]))


async def a_metadata_update(client, node):
    await reset(await client._get_conn(node))
    await client._metadata_update(client.cluster, [])


async def a_handshake(client, node):
    (await client._get_conn(node)).close()
    with pytest.MonkeyPatch.context() as patch:
        reset_handshakes(patch)
        assert not await client.ready(node)


@pytest.mark.parametrize("meet_a_reset", [a_request, a_metadata_update, a_handshake])
def test_the_client_connects_again(meet_a_reset, broker_address):
    async def scenario():
        async with open_admin(Connection(broker_address, "reset")) as admin:
            client = admin._client._client
            node = client.get_random_node()
            await meet_a_reset(client, node)
            async with asyncio.timeout(60):
                while not await client.force_metadata_update():
                    pass
            assert (await client.send(node, MetadataRequest([]))).brokers

    uvloop.run(scenario())


def test_at_the_start_the_broker_counts_as_unreachable(broker_address, monkeypatch):
    async def start():
        async with open_admin(Connection(broker_address, "reset")):
            pass

    reset_handshakes(monkeypatch)
    with pytest.raises(Unreachable, match="cannot reach"):
        uvloop.run(start())
