"""Folding one session again from the raw topic, as the operator did, and writing nothing."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from itemfold.core.model.outcome import Decision, Outcome
from itemfold.core.settings import Settings
from itemfold.kafka.client.admin import open_admin, retry_transient
from itemfold.kafka.connection import Connection
from itemfold.kafka.headers import read_message
from itemfold.kafka.scanning import scan
from itemfold.kafka.topics import RAW, message_limit, require_topics
from itemfold.operator.fold_loop import MOST_AHEAD_MS
from itemfold.operator.restore import wall_clock_ms
from itemfold.state.stored_folder import StoredFolder
from itemfold.wire.records import Record
from itemfold.wire.session_ids import requested_id


class ExplainedRecord(NamedTuple):
    record: Record
    outcome: Outcome
    decisions: list[Decision]
    partition_start: int


async def explain_session(
    connection: Connection, session: str, settings: Settings, idle_ms: int
) -> AsyncIterator[ExplainedRecord]:
    """Yield what became of each of a session's records.

    Other partitions are read only if its own has nothing, since a publisher may have misplaced it.
    """
    async with open_admin(connection) as admin:
        await retry_transient(lambda: require_topics(admin, [connection.topic(RAW)]))
        limit, _ = await retry_transient(lambda: message_limit(admin, connection))
    settings = replace(settings, max_event_bytes=limit)
    for elsewhere in (False, True):
        is_found = False
        async for step in _fold(connection, session, settings, idle_ms, elsewhere):
            is_found = True
            yield step
        if is_found:
            return


async def _fold(
    connection: Connection, session: str, settings: Settings, idle_ms: int, elsewhere: bool
) -> AsyncIterator[ExplainedRecord]:
    # A diverted session's records come under the id that it asked for, among those of that id's owner.
    key, latest_ms = requested_id(session).encode(), wall_clock_ms() + MOST_AHEAD_MS
    with ExitStack() as stack:
        partition = None
        async for (topic, number), message in scan(connection, RAW, [session], elsewhere=elsewhere):
            if number != partition:
                stack.close()
                folder = stack.enter_context(
                    closing(StoredFolder(settings, idle_retention_ms=idle_ms, log_changes=False))
                )
                partition, start, decisions = number, message.offset, folder.trace()
            if message.key in (key, session.encode()) or (not message.key and key in (message.value or b"")):
                record = read_message(message, topic, number)[0]
                if (outcome := folder.fold(record)).session == session:
                    yield ExplainedRecord(record, outcome, decisions.copy(), start)
                decisions.clear()
            # Every record of the partition moves the time by which the session expires.
            if message.timestamp is not None and 0 <= message.timestamp <= latest_ms:
                expired = folder.advance_time(message.timestamp)
                if own := [(topic, event) for topic, event in expired if event.session == session]:
                    cause = Record(None, None, message.offset, source=topic, partition=number)
                    yield ExplainedRecord(cause, Outcome(session, None, "emitted", ["session expired"], own), [], start)
