"""Answers tool calls and approvals from any process, by public id."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from itemfold.blobs.store import Blobs
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import KafkaError
from itemfold.kafka.client.reading import TopicPartition
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import RawTopic, raw_topic
from itemfold.kafka.tailing import list_partitions, tail
from itemfold.wire.codex import methods
from itemfold.wire.codex.answers import Decision
from itemfold.wire.events import Activity, RejectReason, ResultAccepted, ResultRejected, ResultsEvent
from itemfold.wire.records import Record
from itemfold.wire.tolerant import TolerantDecoder

__all__ = ["Call", "Connection", "Executor", "Outcome", "decision", "text_output"]

Outcome = Literal["accepted"] | RejectReason
"""`accepted`, or the reason why an answer was rejected."""

BLOB_RETRY_SECONDS = 5
OLDEST_NEW_CALL_SECONDS = 3600
"""A call that is older than this, and than the look-back, when it arrives is from a backlog or from reprocessing."""

log = logging.getLogger("itemfold")
_decode = TolerantDecoder[Activity | ResultsEvent](Activity | ResultsEvent).decode


@dataclass(frozen=True)
class Call:
    """A request from the server that waits for an answer. Every id in it is public.

    - `call_id`: The call's id. If an executor dies before it answers, the call comes again, so key side effects by
      this.
    - `request_id`: Tells apart several requests about one call.
    - `method`, `params`: The request, as it is on `activity`.
    """

    session: str
    call_id: str
    request_id: int
    method: str
    params: dict[str, Any]

    @property
    def tool(self) -> str | None:
        """The tool's name, or None for an approval or a question."""
        return self.params.get("tool") if self.method == methods.TOOL_CALL else None

    @property
    def arguments(self) -> Any:
        """The arguments of the tool call."""
        return self.params.get("arguments")


def text_output(text: str, *, success: bool = True) -> dict[str, Any]:
    """Return a tool's result that consists of this text."""
    return {"success": success, "contentItems": [{"type": "inputText", "text": text}]}


def decision(word: Decision) -> dict[str, Any]:
    """Return the result for an approval: `accept`, `acceptForSession`, `decline` or `cancel`."""
    return {"decision": word}


class Executor:
    """Yields tool calls and approvals, beginning with those that are waiting already.

    Use `async with`, and then `async for`.

    - `look_back_seconds`: How far back to look for waiting calls. A call that is older than both this and an hour when
      it arrives, as after reprocessing, is not yielded.
    - `share`: With `(i, n)`, n executors divide the sessions between them, and this is number i, from 0.
    - `blobs`: The taps' blob store. A call whose blob cannot be read is logged, and tried again every 5 seconds.
    """

    def __init__(
        self,
        connection: Connection,
        *,
        look_back_seconds: float = 3600,
        share: tuple[int, int] = (0, 1),
        blobs: str | Path | None = None,
    ) -> None:
        if not 0 <= share[0] < share[1]:
            raise ItemfoldError("share is (i, n), with i from 0 to n - 1")
        self._connection, self._look_back_seconds, self._share = connection, look_back_seconds, share
        self._blobs = Blobs(blobs) if blobs else None
        self._waiting: dict[tuple[str, int], Activity] = {}
        """The calls that have not been yielded, by epoch and request id, oldest first."""
        self._retry_at: dict[tuple[str, int], float] = {}
        """When to try again each waiting call whose blob could not be read."""
        self._answered: set[tuple[str, int | None]] = set()
        self._outcomes: dict[str, asyncio.Future[Outcome]] = {}
        self._news = asyncio.Event()
        self._sending = asyncio.Lock()
        self._writer = AsyncExitStack()
        self._topic: RawTopic | None = None

    async def __aenter__(self) -> Self:
        number, count = self._share
        tps = await list_partitions(self._connection, "activity", "results")
        self._reading = asyncio.create_task(self._read([tp for tp in tps if tp[1] % count == number]))
        self._reading.add_done_callback(lambda _: self._news.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reading.cancel()
        await asyncio.wait([self._reading])
        await self._writer.aclose()

    async def __aiter__(self) -> AsyncIterator[Call]:
        while True:
            await self._news.wait()
            if self._reading.done():
                self._reading.result()
            now = time.monotonic()
            if not (key := next((key for key in self._waiting if self._retry_at.get(key, now) <= now), None)):
                self._news.clear()
            elif (params := await self._params(event := self._waiting[key])) is None:
                if key not in self._retry_at:
                    log.error("the call %s waits for a blob that cannot be read: check `blobs`", _call_id(event))
                self._retry_at[key] = time.monotonic() + BLOB_RETRY_SECONDS
            elif self._waiting.pop(key, None):  # It may have ended while its blobs were read.
                yield Call(event.session, _call_id(event), key[1], event.method, params)

    async def answer(self, call: Call, result: Mapping[str, Any], seconds: float = 60) -> Outcome:
        """Send a call's result, and return `accepted` or the reason why it was rejected.

        Raises TimeoutError after `seconds`. The outcome is then unknown, and it is safe to answer again.
        """
        answer_id = str(uuid.uuid4())
        params = {"callId": call.call_id, "requestId": call.request_id, "answerId": answer_id, "result": dict(result)}
        value = msgspec.json.encode({"method": methods.TOOL_RESULT, "params": params})
        outcome = self._outcomes[answer_id] = asyncio.Future[Outcome]()
        try:
            async with asyncio.timeout(seconds):
                if self._blobs:
                    value = await asyncio.to_thread(self._blobs.offload, call.session, value)
                await self._send(Record(call.session, value, direction="client"))
                return await outcome
        finally:
            del self._outcomes[answer_id]

    async def _send(self, record: Record) -> None:
        async with self._sending:
            topic, self._topic = self._topic, None  # After a failure it cannot be used again.
            try:
                if topic is None:
                    await self._writer.aclose()
                    topic = await self._writer.enter_async_context(raw_topic(self._connection))
                await topic.send([record])
            except KafkaError as error:
                raise ItemfoldError(f"Kafka: {error}") from None
            self._topic = topic

    async def _params(self, event: Activity) -> dict[str, Any] | None:
        """Return the call's params with their long strings, or None if one cannot be read."""
        params, missing = event.params, threading.Event()
        if event.blobs and self._blobs:
            params = await asyncio.to_thread(self._blobs.resolve, event.session, params, missing.set)
        if missing.is_set() or (event.blobs and not self._blobs):
            return None
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(params))  # Fractions become floats.
        return plain

    async def _read(self, tps: list[TopicPartition]) -> None:
        since_ms = int((time.time() - self._look_back_seconds) * 1000)
        async with aclosing(tail(self._connection, tps, since_ms)) as batches:
            async for batch, *_, is_current in batches:
                oldest_ms = (time.time() - max(self._look_back_seconds, OLDEST_NEW_CALL_SECONDS)) * 1000
                for records in map(batch.__getitem__, sorted(batch)):
                    for record in records:
                        with suppress(ValueError, RecursionError):
                            self._take(_decode(record.value or b""), max(oldest_ms, since_ms))
                if is_current:
                    # The two topics are read independently, so an answer can be read before its request.
                    self._waiting = {key: event for key, event in self._waiting.items() if key not in self._answered}
                    self._retry_at = {key: at for key, at in self._retry_at.items() if key in self._waiting}
                    self._answered.clear()
                    self._news.set()

    def _take(self, event: object, oldest_ms: float) -> None:
        match event:
            case Activity(request_id=int(number)):
                # The record's timestamp says when it was folded, and this when the call was made.
                if event.time_ms is None or event.time_ms >= oldest_ms:
                    self._waiting[event.epoch, number] = event
            case Activity(method=methods.ITEM_COMPLETED, params={"item": {"id": call}}):
                self._drop(lambda request: _call_id(request) == call)
            case Activity(method=methods.TURN_COMPLETED, params={"turn": {"id": turn}}):
                self._drop(lambda request: request.params.get("turnId") == turn)
            case Activity(method=methods.SESSION_CLOSED, epoch=epoch):
                self._drop(lambda request: request.epoch == epoch)
            case ResultAccepted() | ResultRejected():
                if (outcome := self._outcomes.get(event.answer_id or "")) and not outcome.done():
                    outcome.set_result(event.reason if isinstance(event, ResultRejected) else "accepted")
                if isinstance(event, ResultAccepted):
                    self._answered.add((event.epoch, event.request_id))

    def _drop(self, is_over: Callable[[Activity], bool]) -> None:
        for key in [key for key, request in self._waiting.items() if is_over(request)]:
            del self._waiting[key]


def _call_id(request: Activity) -> str:
    return str(request.params.get("callId") or request.params.get("itemId"))
