"""Giving up on one silent or broken connection soon, and without holding up requests to other brokers."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

from aiokafka import AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import CloseReason

from itemfold.kafka.client.internals.subclassing import checked_overrides

ANSWER_SECONDS = 5.0
"""How long a broker has to answer. This doubles after each timeout, as the broker may be sending a large record."""
AVOID_SECONDS = 3.0
ASK_AROUND_SECONDS = 1.0

_FETCH = 1
_MAY_TAKE_LONG = (11, 14, 19)
"""Joining a group, waiting for its assignment, and creating topics."""


@checked_overrides
class _Client(AIOKafkaClient):  # type: ignore[misc]
    turns: defaultdict[object, asyncio.Lock]
    timeouts: Counter[int]
    avoided_until: defaultdict[int, float]

    @property
    def _get_conn_lock(self) -> nullcontext[None]:
        return nullcontext()

    async def _get_conn(self, node: int, *, group: Any = ConnectionGroup.DEFAULT, no_hint: bool = False) -> Any:
        """Connect to one broker without holding up the others.

        aiokafka connects under one lock for all brokers, and waits 40 s for one that accepts and says nothing.
        """
        if (known := self._conns.get((node, group))) and known.connected():
            return known
        async with self.turns[node, group]:
            if time.monotonic() < self.avoided_until[node]:
                return None
            try:
                async with _deadline(self, node):
                    with resets_as_kafka_errors():
                        return await super()._get_conn(node, group=group, no_hint=no_hint)
            except TimeoutError:
                _note_silence(self, node)
            except errors.KafkaConnectionError:
                self.force_metadata_update()
            return None

    async def send(self, node: int, request: Any, *, group: Any = ConnectionGroup.DEFAULT) -> Any:
        try:
            async with nullcontext() if request.API_KEY in _MAY_TAKE_LONG else _deadline(self, node):
                with resets_as_kafka_errors():
                    response = await super().send(node, request, group=group)
        except TimeoutError:
            if link := self._conns.get((node, group)):
                link.close(reason=CloseReason.CONNECTION_TIMEOUT)
            _note_silence(self, node)
            raise errors.RequestTimedOutError from None
        if request.API_KEY in (0, _FETCH):
            self.timeouts.pop(node, None)
        return response

    async def _metadata_update(self, metadata: Any, topics: Any) -> bool:
        """Fetch metadata within a deadline.

        aiokafka asks the brokers in a random order, and not through `send`. A new try soon finds one that answers.
        """
        for _ in range(8):
            with suppress(TimeoutError, errors.KafkaConnectionError), resets_as_kafka_errors():
                async with asyncio.timeout(ANSWER_SECONDS + 1):
                    return bool(await super()._metadata_update(metadata, topics))
        return False

    def get_random_node(self) -> int | None:
        nodes = [broker.nodeId for broker in self.cluster.brokers()]
        return min(nodes, key=lambda node: (self.timeouts[node], random.random()), default=None)


@contextmanager
def resets_as_kafka_errors() -> Iterator[None]:
    """Turn a reset into a Kafka error.

    uvloop refuses a write to a socket that was just reset with a RuntimeError, which would end aiokafka's tasks.
    """
    try:
        yield
    except RuntimeError as error:
        if "the handler is closed" not in str(error):
            raise
        raise errors.KafkaConnectionError("the connection was reset") from error


@asynccontextmanager
async def _deadline(client: _Client, node: int) -> AsyncIterator[None]:
    """Limit the time that a request may take.

    A broker that has timed out before gets longer, but only while the cluster's metadata still lists it.
    """
    loop, timer = asyncio.get_running_loop(), None

    def ask_around() -> None:
        nonlocal timer
        if client.cluster.broker_metadata(node):
            client.force_metadata_update()
            timer = loop.call_later(ASK_AROUND_SECONDS, ask_around)
        elif not deadline.expired():
            deadline.reschedule(loop.time())

    async with asyncio.timeout(ANSWER_SECONDS * 2.0 ** min(client.timeouts[node], 3)) as deadline:
        if client.timeouts[node]:
            timer = loop.call_later(ASK_AROUND_SECONDS, ask_around)
        try:
            yield
        finally:
            if timer:
                timer.cancel()


def _note_silence(client: _Client, node: int) -> None:
    client.timeouts[node] += 1
    client.avoided_until[node] = time.monotonic() + AVOID_SECONDS
    client.force_metadata_update()


def patch_network(owner: Any, bootstrap: str | None) -> None:
    """Patch a consumer, producer or admin client before it starts. It then tries its bootstrap servers one by one."""
    client = owner.client if isinstance(owner, AIOKafkaProducer) else owner._client
    client.__class__ = _Client
    client.turns, client.timeouts, client.avoided_until = defaultdict(asyncio.Lock), Counter(), defaultdict(float)
    if bootstrap:
        client._bootstrap_servers = [bootstrap]


async def send_request(admin: AIOKafkaAdminClient, request: object, node: int | None = None) -> Any:
    """Send a request that the admin client has no call for, or answers wrongly."""
    return await admin._send_request(request, node)
