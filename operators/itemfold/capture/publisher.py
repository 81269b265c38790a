"""Publishing an App Server's traffic, and a harness's own messages, from Python."""

import itertools
import logging
import sqlite3
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from msgspec.json import encode

from itemfold.blobs.store import Blobs
from itemfold.capture.bindings import Binding
from itemfold.capture.chains import Role, role_of
from itemfold.capture.fitting import Fitter
from itemfold.capture.following.follower import Follower
from itemfold.capture.following.notes import Notes
from itemfold.capture.markers import loss_marker
from itemfold.capture.sessions import ThreadSessions
from itemfold.capture.sinks import FileSink, KafkaSink
from itemfold.capture.spooling.rounds import CLOSING_MESSAGE
from itemfold.capture.spooling.spool import MAX_SPOOL_BYTES
from itemfold.capture.traffic import Selected, Traffic
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.wire.codex import methods
from itemfold.wire.labels import checked_labels, labels_message
from itemfold.wire.limits import excess
from itemfold.wire.records import MAX_RECORD_BYTES, Direction, Record

log = logging.getLogger("itemfold")

__all__ = ["Connection", "Publisher"]

FLUSH_SECONDS = 5.0

Item = Mapping[str, Any]


class Publisher:
    """Publishes to the raw topic of a `Connection`, or records to a file. Use one for each server process.

    It is safe for threads. Each call returns once its message is on disk; only `flush` and `close` wait for Kafka.
    """

    def __init__(
        self,
        destination: Connection | Path,
        *,
        session: str | None = None,
        spool_dir: Path | None = None,
        max_spool_bytes: int = MAX_SPOOL_BYTES,
        max_record_bytes: int = MAX_RECORD_BYTES,
        rollouts: bool = True,
        compression: str | None = "lz4",
        labels: Mapping[str, str] | None = None,
        blobs: str | Path | None = None,
    ) -> None:
        """`session` is that of threads which are not bound to one. Without it, each top-level thread is a session.

        With `rollouts`, what the server does not send is read from its files. Every session gets the `labels`.
        """
        self.connection = str(uuid.uuid4())
        """What `result.accepted` calls the observed server."""
        self._fitter = Fitter(max_record_bytes, Blobs(blobs) if blobs else None)
        self._labels, self._labelled = _checked_labels(labels or {}), set[str]()
        self._sequence = itertools.count()
        self._traffic, self._sessions = Traffic(), ThreadSessions(session if session is None else _checked(session))
        self._lock = threading.Lock()
        self._closed = False
        self._dropped = 0
        self._gaps: dict[tuple[str | None, str | None], bool] = {}
        """The sessions and threads that are losing messages, and whether the operator has been told."""
        self._sink = (
            KafkaSink(destination, spool_dir, max_spool_bytes, compression)
            if isinstance(destination, Connection)
            else FileSink(destination)
        )
        notes = Notes(self._sink.notes)
        self._follower = Follower(self._store_or_mark, notes, self._fitter.read_limit, reads_files=rollouts)
        self._follower.pick_up()

    def observe(
        self, direction: Direction, line: bytes, *, session: str | None = None, labels: Mapping[str, str] | None = None
    ) -> None:
        """Publish what the operator uses of a line that the client or the server sent.

        Call it before passing the line on. What cannot be stored is logged and marked as lost, never raised.
        With a request that starts, resumes or forks a thread, `session` and `labels` bind that thread.
        """
        binding = None
        if session is not None or labels:
            binding = Binding(session if session is None else _checked(session), _checked_labels(labels or {}))
        with self._lock:
            if self._closed or not (message := self._traffic.select(direction, line, binding)):
                return
            if self._traffic.codex_home:
                self._follower.note_home(self._traffic.codex_home)
            opening, is_binding = self._traffic.opening_thread, self._traffic.binding_thread
            for placed in self._sessions.place(message, opening=opening, binding=is_binding):
                self._publish(*placed)

    def claim(self, rpc_id: int | str, thread_id: str, call_id: str) -> bool:
        """Whether this request of the server's still waits for an answer about this call. It is true only once."""
        with self._lock:
            return self._traffic.claim(rpc_id, thread_id, call_id)

    def lose_sight_of(self, thread_id: str) -> None:
        """Say that no more of a thread's messages will be observed until it is resumed."""
        with self._lock:
            self._follower.lose_sight_of(thread_id)

    def labels(self, session: str, labels: Mapping[str, str]) -> None:
        """Label a session. A label that is set cannot be changed."""
        self._state(session, labels_message(_checked_labels(labels)), "aside")

    def item(self, session: str, item: Item, *, thread_id: str | None = None) -> None:
        """State an item, such as a tool's output. The provider's copies never override it."""
        self._state(session, _harness(methods.HARNESS_ITEM, thread_id, item=item))

    def snapshot(self, session: str, items: Sequence[Item], *, thread_id: str | None = None) -> None:
        """State provider outputs from an old log, cumulative or not."""
        self._state(session, _harness(methods.SNAPSHOT, thread_id, items=items))

    def history_replaced(self, session: str, items: Sequence[Item], *, thread_id: str | None = None) -> None:
        """Replace the whole history, after the harness has compacted or edited its log."""
        self._state(session, _harness(methods.HISTORY_REPLACED, thread_id, items=items))

    def tool_result(self, session: str, call_id: str, result: Mapping[str, Any], request_id: int | None = None) -> None:
        """Answer the waiting call that has this public id. `request_id` tells apart two requests about one call."""
        request = {} if request_id is None else {"requestId": request_id}
        self._state(session, _harness(methods.TOOL_RESULT, None, callId=call_id, result=result, **request), "aside")

    def session_closed(self, session: str) -> None:
        """Have the operator and the cache forget the session."""
        with self._lock:
            self._follower.forget(session)
            self._labelled.discard(session)
        self._state(session, CLOSING_MESSAGE, "end")

    def flush(self, seconds: float = FLUSH_SECONDS) -> bool:
        """Wait until Kafka has what this publisher stored, and return whether it does."""
        return self._sink.flush(seconds)

    def close(self, seconds: float = FLUSH_SECONDS) -> None:
        """Flush and stop. What is still unsent stays in the spool."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for session, message in self._sessions.release_all():
                self._publish(session, message)
            self._follower.close()
            self._end_gaps()
        self.flush(seconds)
        self._sink.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _state(self, session: str, value: bytes, role: Role = "link") -> None:
        if too_much := excess(value):
            raise ItemfoldError(f"the message is too large: {too_much}")
        if len(value := self._fitter.by_reference(_checked(session), value)) > self._fitter.limit:
            raise ItemfoldError(f"the message has {len(value)} bytes, past the limit of {self._fitter.limit}")
        with self._lock:
            if self._closed:
                raise ItemfoldError("the publisher is closed")
            if role == "link":
                self._label(session, None)
            self._store(session, "client", [value], role)

    def _label(self, session: str | None, binding: Binding | None) -> None:
        """With each binding, as the session may have expired since the last."""
        labels = self._labels | (binding.labels if binding else {})
        if session and labels and (binding or session not in self._labelled):
            self._labelled.add(session)
            self._store_or_mark(session, Selected("client", labels_message(labels), methods.LABELS, None))

    def _publish(self, session: str | None, message: Selected) -> None:
        self._label(session, message.binding if message.announced else None)
        try:
            self._follower.before(session, message)
        finally:
            self._store_or_mark(session, message)
        self._follower.after(message)

    def _store_or_mark(self, session: str | None, message: Selected) -> None:
        try:
            self._store(
                session,
                message.direction,
                self._fitter.fit(session, message.method, message.value),
                role_of(message.method),
            )
        except ItemfoldError as error:
            self._dropped += 1
            if (session, message.thread) not in self._gaps:
                log.error("DROPPING EVENTS of session %r, whose history will be incomplete: %s", session, error)
                self._gaps[session, message.thread] = False
                self._mark_gaps()

    def _store(self, session: str | None, direction: Direction, values: list[bytes], role: Role) -> None:
        try:
            if self._sink.is_full():
                raise ItemfoldError("the spool is full")
            self._append(session, direction, values, role)
            self._end_gaps()
        except (OSError, sqlite3.Error) as error:
            raise ItemfoldError(f"cannot store the message: {error}") from None

    def _append(self, session: str | None, direction: Direction, values: list[bytes], role: Role = "link") -> None:
        now = time.time_ns() // 1_000_000
        shared: dict[str, Any] = {"timestamp_ms": now, "direction": direction, "connection": self.connection}
        self._sink.append([Record(session, value, sequence=next(self._sequence), **shared) for value in values], role)

    def _mark_gaps(self) -> None:
        """Markers may pass the spool's bound. On a full disk they fail too, and the sink finds another way."""
        for (session, thread), marked in self._gaps.items():
            try:
                if not marked:
                    self._append(session, "server", [loss_marker(thread, "could not be stored")])
            except (OSError, sqlite3.Error):
                if session:
                    self._sink.note_loss(session)
            self._gaps[session, thread] = True

    def _end_gaps(self) -> None:
        if self._gaps:
            log.error("dropped %d events that could not be stored", self._dropped)
            self._gaps, self._dropped = {}, 0


def _harness(method: str, thread_id: str | None, **params: object) -> bytes:
    return encode({"method": method, "params": params | ({"threadId": thread_id} if thread_id else {})})


def _checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    try:
        return checked_labels(labels)
    except ValueError as error:
        raise ItemfoldError(str(error)) from None


def _checked(session: str) -> str:
    with suppress(UnicodeEncodeError):
        if session.encode():
            return session
    raise ItemfoldError("a session id must be Unicode text, and not empty")
