"""The steps from a line to the sink: select it, find its owner, join it with the rollout, fit it and number it."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Raw

from itemfold.capture.bindings import Binding, checked_binding, checked_session
from itemfold.capture.chains import Role, role_of
from itemfold.capture.deltas import JOIN_SECONDS, DeltaJoiner
from itemfold.capture.following.open_turns import OpenTurnMarkers
from itemfold.capture.holding import HeldThreads, IsReady, Steps, in_background, wait_until
from itemfold.capture.markers import CLOSING_MESSAGE, barrier_message, loss_marker
from itemfold.capture.owners import Owner, OwnerError
from itemfold.capture.registry import Registry
from itemfold.capture.rollouts.files import home_around
from itemfold.capture.sent import SentBefore
from itemfold.capture.sessions import Placed, ThreadSessions
from itemfold.capture.size_limits import SizeLimiter
from itemfold.capture.spooling.sink import KafkaSink
from itemfold.capture.tiers import Tiers
from itemfold.capture.traffic import Request, Selected, Traffic, loss_of
from itemfold.capture.writer import Sink, Writer
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods
from itemfold.wire.codex.envelopes import Subject
from itemfold.wire.labels import LabelValue, labels_message
from itemfold.wire.limits import excess
from itemfold.wire.records import Direction

if TYPE_CHECKING:
    from itemfold.capture.following.catch_up import Restored
    from itemfold.capture.following.follower import Follower, Found

log = logging.getLogger("itemfold")

FLUSH_SECONDS = 5.0
_GOING_ON = methods.TRACKED_REQUESTS | {methods.RAW_ITEM, methods.TURN_STARTED, methods.ITEM_STARTED}


class Pipeline:
    """Takes one server's messages to a sink. One lock guards all of its parts, and nothing waits while it is held."""

    def __init__(self, sink: Sink, defaults: Binding, limiter: SizeLimiter, *, rollouts: bool) -> None:
        self.connection = str(uuid.uuid4())
        """The id of this server's connection. A `result.accepted` names it, to say which server waits."""
        self._sink, self._limiter, self._lock = sink, limiter, threading.Lock()
        self._writer, self._tiers, self._held = Writer(sink, self.connection), Tiers(), HeldThreads()
        self._registry = Registry(defaults.session, defaults.labels, sink.owners, limiter.read_limit)
        self._traffic, self._sessions = Traffic(self._registry.bind, self._note_reply), ThreadSessions(self._registry)
        self._deltas = DeltaJoiner(self._sessions.owner_of, self._store_joined, limiter.limit)
        self._has_deltas = threading.Event()
        self._timer: threading.Thread | None = None
        self._pastless: set[str] = set()
        """The threads whose session was closed, and has not been given their past again."""
        self._is_closed, self._reads_rollouts = False, rollouts
        if sink.open_turns and any(sink.open_turns.glob("*.json")):
            self._run_to_end(None, self._store_found(self._follower.recover_open_turns()))

    @cached_property
    def _follower(self) -> "Follower":
        """Load the rollout reader at its first use, so that a server's start does not wait for that."""
        from itemfold.capture.following.follower import Follower

        owner_of, limit = self._sessions.owner_of, self._limiter.read_limit
        open_turns = OpenTurnMarkers(self._sink.open_turns, self._writer.commit)
        return Follower(owner_of, self._sent_before, self._tiers, open_turns, limit, reads_files=self._reads_rollouts)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Take the lock, and write all that is published meanwhile as one group."""
        with self._lock:
            try:
                yield
            finally:
                self._writer.commit()

    def offer(
        self,
        direction: Direction,
        line: bytes,
        *,
        session: str | int | None = None,
        labels: Mapping[str, LabelValue] | None = None,
    ) -> IsReady | None:
        """Do as `observe` does, but without waiting, for a caller that serves many threads from one loop.

        Return None if the line may be passed on now. Otherwise poll the returned function until it is true, and hold
        back the line and its thread's later ones until then.
        """
        binding = checked_binding(session, labels) if session is not None or labels else None
        with self._lock:  # A `_transaction` costs too much for every delta.
            if self._is_closed:
                return None
            try:
                if direction == "server" and self._deltas.take(line):
                    self._start_timer()
                    return None
                message = self._traffic.select(direction, line, binding)
                while self._traffic.archived:
                    self._mark_unobserved(self._traffic.archived.pop())
                return self._start(self._sessions.place(message, self._traffic.open_requests())) if message else None
            except OwnerError:
                raise
            except Exception as error:
                log.error("could not capture a line of %d bytes: %s", len(line), type(error).__name__)
                return self._start(self._sessions.place(lost, [])) if (lost := loss_of(direction, line)) else None
            finally:
                self._writer.commit()

    @property
    def needs_model_list(self) -> bool:
        """Whether a thread has a service tier, which only the server's model list can confirm."""
        return self._tiers.is_in_play or self._traffic.was_asked_for_a_tier

    def claim(self, rpc_id: int | str, thread_id: str, call_id: str) -> bool:
        """Return whether this request of the server's still waits for an answer about this call, but only once."""
        with self._lock:
            return self._traffic.claim(rpc_id, thread_id, call_id)

    def is_settled(self, thread_id: str) -> bool:
        """Return whether none of a thread's messages is held back."""
        return self._advance([(thread_id, None)])

    def mark_unobserved(self, thread_id: str) -> None:
        """Say that no more of a thread's messages will be observed until it is resumed."""
        with self._transaction():
            self._mark_unobserved(thread_id)

    def _mark_unobserved(self, thread_id: str) -> None:
        self._held.run(thread_id, self._store_found(self._follower.mark_unobserved(thread_id)))

    def flush(self, seconds: float = FLUSH_SECONDS) -> bool:
        """Wait until Kafka has what this publisher stored, and return whether it does."""
        with self._transaction():
            self._deltas.flush()
        return self._sink.flush(seconds)

    def close(self, seconds: float = FLUSH_SECONDS, *, through_outage: bool = True) -> None:
        """End any running turn, flush and stop. Call it once the server has gone. What is unsent stays in the spool.

        With `through_outage=False`, the wait ends as soon as an attempt to reach Kafka has failed.
        """
        with self._transaction():
            if self._is_closed:
                return
            self._is_closed = True
            self._has_deltas.set()
            self._start(self._sessions.release_all())
        self._settle()
        if "_follower" in vars(self):
            self._run_to_end(None, self._store_found(self._follower.close()))
        self._writer.end_gaps()
        self._sink.flush(seconds, through_outage=through_outage)
        self._sink.close()

    # Restoring

    @property
    def home(self) -> Path | None:
        """The server's Codex home, once a reply has named it."""
        return self._tiers.home

    def send_barrier(self, session: str) -> tuple[str, bool] | None:
        """Publish a barrier on a session's partition. Return its id and whether Kafka has it, or None for a file."""
        if not isinstance(self._sink, KafkaSink):
            return None
        name, owner = uuid.uuid4().hex, Owner(session)
        with self._transaction():
            self._write(owner, barrier_message(name), "aside")
        wait_until(self._sink.delivery(owner))
        return name, not self._sink.is_away(owner)

    def note_restored(self, thread: str, restored: "Restored") -> None:
        with self._lock:
            self._follower.note_restored(thread, restored)

    def publish_past(self, thread: str) -> None:
        """Publish what the home has of a thread that the server has not loaded."""
        with self._lock:
            self._registry.bind(thread, None)
            owner = self._registry.owner_of(thread)
        if owner:
            self._run_to_end(thread, self._store_found(self._follower.past_of(owner, thread)))
        with self._lock:
            self._follower.release(thread)

    # Waiting

    def _start(self, placed: Placed) -> IsReady | None:
        unfinished: list[tuple[str | None, Steps | None]] = []
        for owner, message in placed:
            self._deltas.flush(owner.session)
            if not self._held.run(message.thread, steps := self._publish(owner, message)):
                unfinished.append((message.thread, steps))
        return partial(self._advance, unfinished) if unfinished else None

    def _advance(self, unfinished: list[tuple[str | None, Steps | None]]) -> bool:
        with self._transaction():
            return all([self._held.advance(*each) for each in unfinished])  # noqa: C419 (Each has to be advanced.)

    def _run_to_end(self, thread: str | None, steps: Steps) -> None:
        with self._transaction():
            self._held.run(thread, steps)
        wait_until(partial(self._advance, [(thread, steps)]))

    def _settle(self, session: str | None = None) -> None:
        """Wait until no message of the session is held back, or none at all."""
        with self._transaction():
            self._deltas.flush(session)
            owners = {thread: self._sessions.owner_of(thread or "") for thread in self._held.threads()}
        threads = [thread for thread, owner in owners.items() if session in (None, owner and owner.session)]
        wait_until(partial(self._advance, [(thread, None) for thread in threads]))

    # One message

    def _publish(self, owner: Owner, message: Selected) -> Steps:
        if message.thread in self._pastless and (message.method in _GOING_ON or message.announced):
            yield from self._reopen(owner, message.thread)
        self._tiers.note(owner, message)
        if message.method is None and not message.announced:  # The reply to a sample has its usage.
            yield from self._store_tiers(owner, message)
        yield from self._store_found(self._follower.before(owner, message))
        yield from self._store(owner, message)
        yield from self._store_tiers(owner, message)
        yield from self._store_found(self._follower.after(message))
        if message.method == methods.TURN_COMPLETED:
            self._writer.commit()
            is_delivered = self._sink.delivery(owner)
            while not is_delivered():
                yield

    def _store_found(self, found: "Found") -> Steps:
        try:
            for each in found:
                yield from self._store(*each) if each else [None]
        except Exception as error:  # The wire's own message is still worth having.
            log.error("could not read a rollout: %s", type(error).__name__)

    def _store_tiers(self, owner: Owner, message: Selected) -> Steps:
        if message.thread and (tiers := self._tiers.news(owner, message.thread)):
            yield from self._store(owner, tiers)

    def _store(self, owner: Owner, message: Selected) -> Steps:
        fit = partial(self._limiter.fit, owner.session, message.method, message.value)
        try:
            upload = in_background(fit) if self._limiter.needs_upload(message.value) else None
            while upload and not upload.done():
                yield
            values = upload.result() if upload else fit()
        except Exception as error:
            log.error("could not capture a message: %s", type(error).__name__)
            values = [loss_marker(message.thread, "could not be stored")]
            message = Selected("server", values[0], methods.RAW_ITEM, message.thread)
        self._writer.add(owner, message.direction, values, role_of(message.method), message.thread, message.mark)

    def _sent_before(self, owner: Owner, threads: list[str]) -> Future[SentBefore]:
        self._writer.commit()
        return self._sink.sent_before(owner, threads)

    def _note_reply(self, request: Request, result: Raw, subject: Subject) -> None:
        """Learn of the server's home from the first reply that names it, or names a rollout in it."""
        home = Path(subject.codex_home) if subject.codex_home else None
        if home is None and subject.thread and (rollout := subject.thread.path):
            home = home_around(Path(rollout)) or Path(rollout).parent
        if home and self._tiers.home is None:
            self._tiers.home = home
            self._registry.note_home(home)
            self._follower.note_home(home)
        self._tiers.note_reply(request, result, subject)

    # Deltas

    def _store_joined(self, owner: Owner, message: Selected) -> None:
        self._held.run(message.thread, self._store(owner, message))

    def _start_timer(self) -> None:
        if not self._has_deltas.is_set():
            self._has_deltas.set()
            if self._timer is None:
                self._timer = threading.Thread(target=self._flush_deltas, name="itemfold-deltas", daemon=True)
                self._timer.start()

    def _flush_deltas(self) -> None:
        while not self._is_closed and self._has_deltas.wait():
            time.sleep(JOIN_SECONDS)
            with self._transaction():
                if not self._is_closed:
                    self._has_deltas.clear()
                    self._deltas.flush()
                    for thread in self._held.threads():  # No caller waits for a delta, so none would poll it.
                        self._held.advance(thread)
                        self._has_deltas.set()

    # The harness's own messages

    def labels(self, session: str, labels: Mapping[str, LabelValue], *, thread_id: str | None = None) -> None:
        """Label a session, and its threads for life. A label that is set cannot be changed."""
        checked = checked_binding(None, labels).labels
        with self._transaction():
            owner = self._registry.add_labels(self._owner(session, thread_id, may_be_closed=False), checked, thread_id)
            self._write(owner, labels_message(checked), "aside")

    def session_closed(self, session: str, *, thread_id: str | None = None) -> None:
        """Close a session, which frees the operator's state. The cache and the tables keep the conversation."""
        self._settle(checked_session(session))
        with self._transaction():
            self._write(owner := self._owner(session, thread_id), CLOSING_MESSAGE, "end")
            threads = self._registry.close(owner) | self._sessions.guessed_for(owner)
            self._follower.forget(threads)
            self._pastless |= threads

    def _state(self, session: str, thread: str | None, value: bytes, role: Role = "link") -> None:
        """Publish a harness's message. Raises ItemfoldError if it cannot be stored."""
        if too_much := excess(value):
            raise ItemfoldError(f"the message is too large: {too_much}")
        if len(value := self._limiter.by_reference(checked_session(session), value)) > self._limiter.limit:
            raise ItemfoldError(f"the message has {len(value)} bytes, past the limit of {self._limiter.limit}")
        with self._transaction():
            owner = self._owner(session, thread)
        if role == "link" and thread in self._pastless:
            self._run_to_end(thread, self._reopen(owner, thread))
        with self._transaction():
            self._write(self._owner(session, thread), value, role)

    def _owner(self, session: str, thread: str | None, *, may_be_closed: bool = True) -> Owner:
        if self._is_closed:
            raise ItemfoldError("the publisher is closed")
        return self._registry.for_harness(checked_session(session), thread, may_be_closed=may_be_closed)

    def _write(self, owner: Owner, value: bytes, role: Role) -> None:
        self._deltas.flush(owner.session)
        self._writer.write(owner, value, role)

    def _reopen(self, owner: Owner, thread: str) -> Steps:
        """Publish the past of a thread that goes on after its session was closed."""
        if thread in self._pastless:
            self._pastless.remove(thread)
            self._registry.note_activity(thread)
            yield from self._store_found(self._follower.reopen(owner, thread))
            if settings := self._tiers.settings_of(thread):
                yield from self._store(owner, settings)
