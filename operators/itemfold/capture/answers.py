"""Bringing the replies that the operator has accepted to the server that waits for them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from itemfold.blobs.store import Blobs
from itemfold.capture.publisher import Publisher
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import KafkaError
from itemfold.kafka.client.retrying import Retries
from itemfold.kafka.connection import Connection
from itemfold.kafka.tailing import list_partitions, tail
from itemfold.wire.events import ResultAccepted, ResultsEvent
from itemfold.wire.jsontext import encode
from itemfold.wire.tolerant import TolerantDecoder

log = logging.getLogger("itemfold")

CLOCK_SKEW_MS = 300_000
"""How far back to start reading, since a result is stamped by its executor's clock. Reading too much does no harm."""
RETRY_SECONDS = 5

InjectReply = Callable[[str, bytes, Callable[[], bool]], Awaitable[None]]
"""Takes a thread, a line and a check. It writes the line to the server if the check passes just before."""

_decode = TolerantDecoder[ResultsEvent](ResultsEvent).decode


async def deliver_answers(
    connection: Connection, publisher: Publisher, blobs: Blobs | None, write: InjectReply
) -> None:
    """Pass each accepted answer to the server, until cancelled. It retries through any outage of Kafka."""
    since_ms, said = int(time.time() * 1000) - CLOCK_SKEW_MS, None

    def should_retry(error: Exception) -> bool:
        nonlocal said
        if (is_expected := isinstance(error, ItemfoldError | KafkaError | OSError)) and str(error) != said:
            log.error("NOT ANSWERING for now: %s", said := str(error))
        return is_expected

    async for attempt in Retries(should_retry, RETRY_SECONDS):
        with attempt:
            async for batch, *_ in tail(connection, await list_partitions(connection, "results"), since_ms):
                for value in (record.value or b"" for records in batch.values() for record in records):
                    if event := _own_result(value, publisher.connection):
                        reply = await _reply(event, blobs)
                        about = event.reply["id"], event.provider_thread_id, event.provider_call_id
                        await write(event.provider_thread_id, reply, partial(publisher.claim, *about))


def _own_result(value: bytes, connection: str) -> ResultAccepted | None:
    with suppress(ValueError, RecursionError):
        if connection.encode() in value and isinstance(event := _decode(value), ResultAccepted):
            return event if event.connection == connection else None
    return None


async def _reply(event: ResultAccepted, blobs: Blobs | None) -> bytes:
    """Make the reply for the server. With a blob missing it is an error, as the operator takes no second answer."""
    if not event.blobs:
        return encode(event.reply)
    missing: list[None] = []
    if blobs:
        reply = await asyncio.to_thread(blobs.resolve, event.session, event.reply, partial(missing.append, None))
        if not missing:
            return encode(reply)
    log.error("a result of the session %r needs a blob that is not to be had: check --blobs", event.session)
    return encode({"id": event.reply["id"], "error": {"code": -32603, "message": "the result could not be fetched"}})
