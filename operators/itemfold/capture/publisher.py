"""Publishing an App Server's traffic, and a harness's own messages, from Python."""

import itertools
import logging
import sqlite3
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.json import encode

from itemfold.blobs.store import Blobs
from itemfold.capture.bindings import checked_binding, checked_session
from itemfold.capture.chains import Role, role_of
from itemfold.capture.following.follower import Follower
from itemfold.capture.following.open_turns import OpenTurnMarkers
from itemfold.capture.homes import home_around
from itemfold.capture.markers import loss_marker
from itemfold.capture.owners import Owner
from itemfold.capture.registry import Registry
from itemfold.capture.sessions import ThreadSessions
from itemfold.capture.sinks import FileSink, KafkaSink
from itemfold.capture.size_limits import SizeLimiter
from itemfold.capture.spooling.batch_sender import CLOSING_MESSAGE
from itemfold.capture.spooling.spool import MAX_SPOOL_BYTES
from itemfold.capture.tiers import Tiers
from itemfold.capture.traffic import Selected, Traffic
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.wire.codex import methods
from itemfold.wire.labels import LabelValue, labels_message
from itemfold.wire.limits import excess
from itemfold.wire.records import MAX_RECORD_BYTES, Direction, Record

log = logging.getLogger("itemfold")

__all__ = ["Connection", "Publisher"]

FLUSH_SECONDS = 5.0
_GOING_ON = methods.TRACKED_REQUESTS | {methods.RAW_ITEM, methods.TURN_STARTED, methods.ITEM_STARTED}

Item = Mapping[str, Any]


class Publisher:
    """Publishes to the raw topic of a `Connection`, or records to a file. Use one for each server process.

    It is safe for threads. Each call returns once its message is on disk; only `flush` and `close` wait for Kafka.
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
        self._sequence = itertools.count()
        self._pastless: set[str] = set()
        """The threads whose session was closed, and has not been given their past again."""
        self._tiers = Tiers()
        self._lock = threading.Lock()
        self._closed = False
        self._dropped = 0
        self._gaps: dict[tuple[Owner, str | None], bool] = {}
        """The owners and threads that are losing messages, and whether the operator has been told."""
        self._sink = (
            KafkaSink(destination, Path(spool_dir) if spool_dir else None, max_spool_bytes, compression)
            if isinstance(destination, Connection)
            else FileSink(Path(destination))
        )
        notes, limit = OpenTurnMarkers(self._sink.notes), self._limiter.read_limit
        self._registry = Registry(defaults.session, defaults.labels, self._sink.owners, limit)
        self._traffic, self._sessions = Traffic(self._registry.bind), ThreadSessions(self._registry)
        self._follower = Follower(
            self._store_or_mark, self._sessions.owner_of, self._tiers, notes, limit, reads_files=rollouts
        )
        self._follower.recover_open_turns()

    def observe(
        self,
        direction: Direction,
        line: bytes,
        *,
        session: str | int | None = None,
        labels: Mapping[str, LabelValue] | None = None,
    ) -> None:
        """Publish what the operator uses of a line that the client or the server sent.

        Call it before passing the line on. What cannot be stored is logged and marked as lost, never raised.
        With a request that starts, resumes or forks a thread, `session` and `labels` bind that thread. If a binding
        cannot be honoured, it raises ItemfoldError, and the request must not be passed on.
        """
        binding = checked_binding(session, labels) if session is not None or labels else None
        with self._lock:
            if self._closed:
                return
            message = self._traffic.select(direction, line, binding)
            if message is None or message.method is None:
                self._note_home(message)
            if message is None:
                return
            opening, is_binding = self._traffic.opening_thread, self._traffic.binding_thread
            for placed in self._sessions.place(message, opening=opening, binding=is_binding):
                self._publish(*placed)

    def _note_home(self, message: Selected | None) -> None:
        home = Path(self._traffic.codex_home) if self._traffic.codex_home else None
        if home is None and message and message.opening and message.opening.path:
            rollout = Path(message.opening.path)
            home = home_around(rollout) or rollout.parent
        if home:
            self._tiers.note_server(home, self._traffic.version, self._traffic.catalogue)
            self._registry.note_home(home)
            self._follower.note_home(home)

    @property
    def needs_model_list(self) -> bool:
        """Whether a thread has a service tier, which only the server's model list can confirm."""
        return self._tiers.is_in_play or self._traffic.was_asked_for_a_tier

    def claim(self, rpc_id: int | str, thread_id: str, call_id: str) -> bool:
        """Whether this request of the server's still waits for an answer about this call. It is true only once."""
        with self._lock:
            return self._traffic.claim(rpc_id, thread_id, call_id)

    def mark_unobserved(self, thread_id: str) -> None:
        """Say that no more of a thread's messages will be observed until it is resumed."""
        with self._lock:
            self._follower.mark_unobserved(thread_id)

    def labels(self, session: str, labels: Mapping[str, LabelValue], *, thread_id: str | None = None) -> None:
        """Label a session, and its threads for life. A label that is set cannot be changed."""
        checked = checked_binding(None, labels).labels
        with self._lock:
            owner = self._registry.add_labels(self._owner(session, thread_id, may_be_closed=False), checked, thread_id)
            self._store(owner, "client", [labels_message(checked)], "aside")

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
        with self._lock:
            owner = self._owner(session, thread_id)
            self._store(owner, "client", [CLOSING_MESSAGE], "end")
            threads = self._registry.close(owner) | self._sessions.guessed_for(owner)
            self._follower.forget(threads)
            self._pastless |= threads

    def flush(self, seconds: float = FLUSH_SECONDS) -> bool:
        """Wait until Kafka has what this publisher stored, and return whether it does."""
        return self._sink.flush(seconds)

    def close(self, seconds: float = FLUSH_SECONDS) -> None:
        """Flush and stop. What is still unsent stays in the spool."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for placed in self._sessions.release_all():
                self._publish(*placed)
            self._follower.close()
            self._end_gaps()
        self.flush(seconds)
        self._sink.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _owner(self, session: str, thread_id: str | None, *, may_be_closed: bool = True) -> Owner:
        if self._closed:
            raise ItemfoldError("the publisher is closed")
        return self._registry.for_harness(checked_session(session), thread_id, may_be_closed=may_be_closed)

    def _state(self, session: str, thread_id: str | None, value: bytes, role: Role = "link") -> None:
        if too_much := excess(value):
            raise ItemfoldError(f"the message is too large: {too_much}")
        if len(value := self._limiter.by_reference(checked_session(session), value)) > self._limiter.limit:
            raise ItemfoldError(f"the message has {len(value)} bytes, past the limit of {self._limiter.limit}")
        with self._lock:
            owner = self._owner(session, thread_id)
            if role == "link" and thread_id in self._pastless:
                self._reopen(owner, thread_id)
            self._store(owner, "client", [value], role)

    def _reopen(self, owner: Owner, thread: str) -> None:
        self._pastless.remove(thread)
        self._registry.note_activity(thread)
        self._follower.reopen(owner, thread)
        if settings := self._tiers.settings_of(thread):
            self._store_or_mark(owner, settings)

    def _publish(self, owner: Owner, message: Selected) -> None:
        if message.thread in self._pastless and (message.method in _GOING_ON or message.announced):
            self._reopen(owner, message.thread)
        self._tiers.note(owner, message)
        if message.method is None and not message.announced:  # The reply to a sample has its usage.
            self._tell_tiers(owner, message)
        try:
            self._follower.before(owner, message)
        finally:
            self._store_or_mark(owner, message)
        self._tell_tiers(owner, message)
        self._follower.after(message)

    def _tell_tiers(self, owner: Owner, message: Selected) -> None:
        if message.thread and (tiers := self._tiers.news(owner, message.thread)):
            self._store_or_mark(owner, tiers)

    def _store_or_mark(self, owner: Owner, message: Selected) -> None:
        try:
            self._store(
                owner,
                message.direction,
                self._limiter.fit(owner.session, message.method, message.value),
                role_of(message.method),
            )
        except ItemfoldError as error:
            self._dropped += 1
            if (owner, message.thread) not in self._gaps:
                log.error("DROPPING EVENTS of session %r, whose history will be incomplete: %s", owner.session, error)
                self._gaps[owner, message.thread] = False
                self._mark_gaps()

    def _store(self, owner: Owner, direction: Direction, values: list[bytes], role: Role) -> None:
        try:
            if self._sink.is_full():
                raise ItemfoldError("the spool is full")
            self._append(owner, direction, values, role)
            self._end_gaps()
        except (OSError, sqlite3.Error) as error:
            raise ItemfoldError(f"cannot store the message: {error}") from None

    def _append(self, owner: Owner, direction: Direction, values: list[bytes], role: Role = "link") -> None:
        now = time.time_ns() // 1_000_000
        shared: dict[str, Any] = {"timestamp_ms": now, "direction": direction, "connection": self.connection}
        shared["labels"] = owner.labels or None
        self._sink.append(
            [Record(owner.session or None, value, sequence=next(self._sequence), **shared) for value in values], role
        )

    def _mark_gaps(self) -> None:
        """Markers may pass the spool's bound. On a full disk they fail too, and the sink finds another way."""
        for (owner, thread), marked in self._gaps.items():
            try:
                if not marked:
                    self._append(owner, "server", [loss_marker(thread, "could not be stored")])
            except (OSError, sqlite3.Error):
                if owner.session:
                    self._sink.note_loss(owner)
            self._gaps[owner, thread] = True

    def _end_gaps(self) -> None:
        if self._gaps:
            log.error("dropped %d events that could not be stored", self._dropped)
            self._gaps, self._dropped = {}, 0


def _harness(method: str, thread_id: str | None, **params: object) -> bytes:
    return encode({"method": method, "params": params | ({"threadId": thread_id} if thread_id else {})})
