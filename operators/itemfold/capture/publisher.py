"""Publishing an App Server's traffic, and a harness's own messages, from Python."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.json import encode

from itemfold.blobs.store import Blobs
from itemfold.capture.bindings import checked_binding, checked_session
from itemfold.capture.chains import Role
from itemfold.capture.holding import IsReady, wait_until
from itemfold.capture.owners import Owner
from itemfold.capture.pipeline import Pipeline
from itemfold.capture.recording import FileSink
from itemfold.capture.size_limits import SizeLimiter
from itemfold.capture.spooling.sink import KafkaSink
from itemfold.capture.spooling.spool import MAX_SPOOL_BYTES
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.wire.codex import methods
from itemfold.wire.labels import LabelValue, labels_message
from itemfold.wire.limits import excess
from itemfold.wire.records import MAX_RECORD_BYTES, Direction

__all__ = ["Connection", "Publisher"]

FLUSH_SECONDS = 5.0

Item = Mapping[str, Any]


class Publisher:
    """Publishes to the raw topic of a `Connection`, or records to a file. Use one for each server process.

    It is safe for threads, and a call that has to wait holds up no other.
    """

    def __init__(
        self,
        destination: Connection | Path | str,
        *,
        session: str | int | None = None,
        spool_dir: Path | str | None = None,
        max_spool_bytes: int = MAX_SPOOL_BYTES,
        max_record_bytes: int = MAX_RECORD_BYTES,
        rollouts: bool = True,
        compression: str | None = "lz4",
        labels: Mapping[str, LabelValue] | None = None,
        blobs: str | Path | None = None,
    ) -> None:
        """`session` is that of threads which are not bound to one. Without it, each top-level thread is a session.

        With `rollouts`, what the server does not send is read from its files. Every session gets the `labels`.
        """
        self.connection = str(uuid.uuid4())
        """What `result.accepted` calls the observed server."""
        self._limiter = SizeLimiter(max_record_bytes, Blobs(blobs) if blobs else None)
        defaults = checked_binding(session, labels)
        self._sink = (
            KafkaSink(destination, Path(spool_dir) if spool_dir else None, max_spool_bytes, compression)
            if isinstance(destination, Connection)
            else FileSink(Path(destination))
        )
        self._pipeline = Pipeline(self._sink, self.connection, defaults, self._limiter, rollouts=rollouts)

    def observe(
        self,
        direction: Direction,
        line: bytes,
        *,
        session: str | int | None = None,
        labels: Mapping[str, LabelValue] | None = None,
    ) -> None:
        """Publish what the operator uses of a line that the client or the server sent.

        Call it before passing the line on. It returns once the message is on disk, unless that is a delta, and at the
        end of a turn once Kafka has the turn. What cannot be stored is logged and marked as lost, never raised.
        With a request that starts, resumes or forks a thread, `session` and `labels` bind that thread. If a binding
        cannot be honoured, it raises ItemfoldError, and the request must not be passed on.
        """
        wait_until(self.offer(direction, line, session=session, labels=labels))

    def offer(
        self,
        direction: Direction,
        line: bytes,
        *,
        session: str | int | None = None,
        labels: Mapping[str, LabelValue] | None = None,
    ) -> IsReady | None:
        """Do what `observe` does without waiting, for a caller that serves many threads from one loop.

        Return None if the line may be passed on now. Otherwise poll the returned function until it is true, and
        hold back the line and its thread's later ones until then.
        """
        binding = checked_binding(session, labels) if session is not None or labels else None
        return self._pipeline.offer(direction, line, binding)

    @property
    def needs_model_list(self) -> bool:
        """Whether a thread has a service tier, which only the server's model list can confirm."""
        return self._pipeline.tiers.is_in_play or self._pipeline.traffic.was_asked_for_a_tier

    def claim(self, rpc_id: int | str, thread_id: str, call_id: str) -> bool:
        """Return whether this request of the server's still waits for an answer about this call, but only once."""
        with self._pipeline.transaction():
            return self._pipeline.traffic.claim(rpc_id, thread_id, call_id)

    def is_settled(self, thread_id: str) -> bool:
        """Return whether none of a thread's messages is held back."""
        return self._pipeline.is_settled(thread_id)

    def mark_unobserved(self, thread_id: str) -> None:
        """Say that no more of a thread's messages will be observed until it is resumed."""
        self._pipeline.mark_unobserved(thread_id)

    def labels(self, session: str, labels: Mapping[str, LabelValue], *, thread_id: str | None = None) -> None:
        """Label a session, and its threads for life. A label that is set cannot be changed."""
        checked, pipeline = checked_binding(None, labels).labels, self._pipeline
        with pipeline.transaction():
            owner = self._owner(session, thread_id, may_be_closed=False)
            pipeline.deltas.flush(owner.session)
            owner = pipeline.registry.add_labels(owner, checked, thread_id)
            pipeline.writer.write(owner, labels_message(checked), "aside")

    def item(self, session: str, item: Item, *, thread_id: str | None = None) -> None:
        """State an item, such as a tool's output. The provider's copies never override it."""
        self._state(session, thread_id, _harness(methods.HARNESS_ITEM, thread_id, item=item))

    def snapshot(self, session: str, items: Sequence[Item], *, thread_id: str | None = None) -> None:
        """State provider outputs from an old log, cumulative or not."""
        self._state(session, thread_id, _harness(methods.SNAPSHOT, thread_id, items=items))

    def history_replaced(self, session: str, items: Sequence[Item], *, thread_id: str | None = None) -> None:
        """Replace the whole history, after the harness has compacted or edited its log."""
        self._state(session, thread_id, _harness(methods.HISTORY_REPLACED, thread_id, items=items))

    def tool_result(
        self,
        session: str,
        call_id: str,
        result: Mapping[str, Any],
        request_id: int | None = None,
        *,
        thread_id: str | None = None,
    ) -> None:
        """Answer the waiting call that has this public id. `request_id` tells apart two requests about one call."""
        request = {} if request_id is None else {"requestId": request_id}
        value = _harness(methods.TOOL_RESULT, None, callId=call_id, result=result, **request)
        self._state(session, thread_id, value, "aside")

    def session_closed(self, session: str, *, thread_id: str | None = None) -> None:
        """Have the operator and the cache forget the session."""
        self._pipeline.settle(checked_session(session))
        with self._pipeline.transaction():
            self._pipeline.close_session(self._owner(session, thread_id))

    def flush(self, seconds: float = FLUSH_SECONDS) -> bool:
        """Wait until Kafka has what this publisher stored, and return whether it does."""
        with self._pipeline.transaction():
            self._pipeline.deltas.flush()
        return self._sink.flush(seconds)

    def close(self, seconds: float = FLUSH_SECONDS, *, through_outage: bool = True) -> None:
        """Flush and stop. What is still unsent stays in the spool.

        Without `through_outage`, the wait ends as soon as an attempt to reach Kafka has failed.
        """
        if self._pipeline.close():
            self._sink.flush(seconds, through_outage=through_outage)
            self._sink.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _owner(self, session: str, thread_id: str | None, *, may_be_closed: bool = True) -> Owner:
        if self._pipeline.is_closed:
            raise ItemfoldError("the publisher is closed")
        return self._pipeline.registry.for_harness(checked_session(session), thread_id, may_be_closed=may_be_closed)

    def _state(self, session: str, thread_id: str | None, value: bytes, role: Role = "link") -> None:
        if too_much := excess(value):
            raise ItemfoldError(f"the message is too large: {too_much}")
        if len(value := self._limiter.by_reference(checked_session(session), value)) > self._limiter.limit:
            raise ItemfoldError(f"the message has {len(value)} bytes, past the limit of {self._limiter.limit}")
        pipeline = self._pipeline
        with pipeline.transaction():
            owner = self._owner(session, thread_id)
        if role == "link":
            pipeline.reopen_if_closed(owner, thread_id)
        with pipeline.transaction():
            pipeline.deltas.flush(owner.session)
            pipeline.writer.write(self._owner(session, thread_id), value, role)


def _harness(method: str, thread_id: str | None, **params: object) -> bytes:
    return encode({"method": method, "params": params | ({"threadId": thread_id} if thread_id else {})})
