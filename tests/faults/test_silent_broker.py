"""How long a client waits for a real broker that has frozen."""

import asyncio
import os
import signal

import pytest
from aiokafka import errors
from aiokafka.protocol.metadata import MetadataRequest

from itemfold.kafka.client.admin import open_admin
from itemfold.kafka.client.internals import network
from itemfold.kafka.connection import Connection


async def test_a_slow_broker_is_waited_for_only_while_the_cluster_lists_it(own_broker, monkeypatch):
    monkeypatch.setattr(network, "ANSWER_SECONDS", 3600)
    monkeypatch.setattr(network, "ASK_AROUND_SECONDS", 0.01)
    async with open_admin(Connection(own_broker.address, "silent")) as admin:
        client, asked_around = admin._client._client, asyncio.Event()
        node = client.get_random_node()
        assert await client.ready(node)
        client.timeouts[node] = 1
        monkeypatch.setattr(client, "force_metadata_update", asked_around.set)
        own_broker.process.send_signal(signal.SIGSTOP)
        try:
            # Its threads stop one by one, and the last could still answer.
            os.waitid(os.P_PID, own_broker.process.pid, os.WSTOPPED)
            request = asyncio.create_task(client.send(node, MetadataRequest([])))
            await asyncio.wait_for(asked_around.wait(), 60)
            assert not request.done()
            client.cluster._brokers.clear()  # What another broker would now answer.
            with pytest.raises(errors.RequestTimedOutError):
                await request
            assert client.timeouts[node] == 2, "it was not aiokafka's own timeout"
        finally:
            own_broker.process.send_signal(signal.SIGCONT)
