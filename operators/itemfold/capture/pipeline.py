"""The steps from a line to the sink: select it, find its owner, join it with the rollout, fit it and number it."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from itemfold.capture.background import in_background
from itemfold.capture.bindings import Binding
from itemfold.capture.chains import role_of
from itemfold.capture.deltas import JOIN_SECONDS, DeltaJoiner
from itemfold.capture.following.follower import Follower, Found
from itemfold.capture.following.open_turns import OpenTurnMarkers
from itemfold.capture.holding import HeldThreads, IsReady, Steps, wait_until
from itemfold.capture.homes import home_around
from itemfold.capture.markers import CLOSING_MESSAGE
from itemfold.capture.owners import Owner
from itemfold.capture.registry import Registry
from itemfold.capture.sent import SentBefore
from itemfold.capture.sessions import Placed, ThreadSessions
from itemfold.capture.size_limits import SizeLimiter
from itemfold.capture.tiers import Tiers
from itemfold.capture.traffic import Selected, Traffic
from itemfold.capture.writer import Sink, Writer
from itemfold.wire.codex import methods
from itemfold.wire.records import Direction

log = logging.getLogger("itemfold")

_GOING_ON = methods.TRACKED_REQUESTS | {methods.RAW_ITEM, methods.TURN_STARTED, methods.ITEM_STARTED}


class Pipeline:
    """One server's messages on their way to a sink. Its parts are used within `transaction`, which never waits."""

    def __init__(self, sink: Sink, connection: str, defaults: Binding, limiter: SizeLimiter, *, rollouts: bool) -> None:
        self._sink, self._limiter, self._lock = sink, limiter, threading.Lock()
        self.writer, self.tiers, self._held = Writer(sink, connection), Tiers(), HeldThreads()
        self.registry = Registry(defaults.session, defaults.labels, sink.owners, limiter.read_limit)
        self.traffic, self._sessions = Traffic(self.registry.bind), ThreadSessions(self.registry)
        owner_of, open_turns = self._sessions.owner_of, OpenTurnMarkers(sink.open_turns, self.writer.commit)
        self._follower = Follower(
            owner_of, self._sent_before, self.tiers, open_turns, limiter.read_limit, reads_files=rollouts
        )
        self.deltas = DeltaJoiner(owner_of, self._store_joined, limiter.limit)
        self._has_deltas = threading.Event()
        self._timer: threading.Thread | None = None
        self._pastless: set[str] = set()
        """The threads whose session was closed, and has not been given their past again."""
        self.is_closed = False
        self._run_to_end(None, self._store_found(self._follower.recover_open_turns()))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Take the lock, and write all that is published meanwhile as one group."""
        with self._lock:
            try:
                yield
            finally:
                self.writer.commit()

    def offer(self, direction: Direction, line: bytes, binding: Binding | None) -> IsReady | None:
        """Publish a line as far as that goes without waiting. Return None if it may be passed on now."""
        with self._lock:
            if self.is_closed:
                return None
            try:
                if direction == "server" and self.deltas.take(line):
                    self._start_timer()
                    return None
                message = self.traffic.select(direction, line, binding)
                if message is None or message.method is None:
                    self._note_home(message)
                if message is None:
                    return None
                opening, is_binding = self.traffic.opening_thread, self.traffic.binding_thread
                return self._start(self._sessions.place(message, opening=opening, binding=is_binding))
            finally:
                self.writer.commit()

    def _start(self, placed: Placed) -> IsReady | None:
        unfinished: list[tuple[str | None, Steps | None]] = []
        for owner, message in placed:
            self.deltas.flush(owner.session)
            if not self._held.run(message.thread, steps := self._publish(owner, message)):
                unfinished.append((message.thread, steps))
        return partial(self._advance, unfinished) if unfinished else None

    def _advance(self, unfinished: list[tuple[str | None, Steps | None]]) -> bool:
        with self.transaction():
            return all([self._held.advance(*each) for each in unfinished])  # noqa: C419 (Each has to be advanced.)

    def _run_to_end(self, thread: str | None, steps: Steps) -> None:
        with self.transaction():
            self._held.run(thread, steps)
        wait_until(partial(self._advance, [(thread, steps)]))

    def is_settled(self, thread: str) -> bool:
        """Return whether none of a thread's messages is held back."""
        return self._advance([(thread, None)])

    def settle(self, session: str | None = None) -> None:
        """Wait until no message of the session is held back, or none at all."""
        with self.transaction():
            self.deltas.flush(session)
            owners = {thread: self._sessions.owner_of(thread or "") for thread in self._held.threads()}
        threads = [thread for thread, owner in owners.items() if session in (None, owner and owner.session)]
        wait_until(partial(self._advance, [(thread, None) for thread in threads]))

    # One message

    def _publish(self, owner: Owner, message: Selected) -> Steps:
        if message.thread in self._pastless and (message.method in _GOING_ON or message.announced):
            yield from self._reopen(owner, message.thread)
        self.tiers.note(owner, message)
        if message.method is None and not message.announced:  # The reply to a sample has its usage.
            yield from self._store_tiers(owner, message)
        yield from self._store_found(self._follower.before(owner, message))
        yield from self._store(owner, message)
        yield from self._store_tiers(owner, message)
        yield from self._store_found(self._follower.after(message))
        if message.method == methods.TURN_COMPLETED:
            self.writer.commit()
            is_delivered = self._sink.delivery(owner)
            while not is_delivered():
                yield

    def _store_found(self, found: Found) -> Steps:
        try:
            for each in found:
                yield from self._store(*each) if each else [None]
        except Exception as error:  # The wire's own message is still worth having.
            log.error("could not read a rollout: %s", type(error).__name__)

    def _store_tiers(self, owner: Owner, message: Selected) -> Steps:
        if message.thread and (tiers := self.tiers.news(owner, message.thread)):
            yield from self._store(owner, tiers)

    def _store(self, owner: Owner, message: Selected) -> Steps:
        fit = partial(self._limiter.fit, owner.session, message.method, message.value)
        upload = in_background(fit) if self._limiter.needs_upload(message.value) else None
        while upload and not upload.done():
            yield
        values = upload.result() if upload else fit()
        self.writer.add(owner, message.direction, values, role_of(message.method), message.thread, message.mark)

    def _sent_before(self, owner: Owner, threads: list[str]) -> Future[SentBefore]:
        self.writer.commit()
        return self._sink.sent_before(owner, threads)

    def _note_home(self, message: Selected | None) -> None:
        home = Path(self.traffic.codex_home) if self.traffic.codex_home else None
        if home is None and message and message.opening and message.opening.path:
            rollout = Path(message.opening.path)
            home = home_around(rollout) or rollout.parent
        if home:
            self.tiers.note_server(home, self.traffic.version, self.traffic.catalogue)
            self.registry.note_home(home)
            self._follower.note_home(home)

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
        while not self.is_closed and self._has_deltas.wait():
            time.sleep(JOIN_SECONDS)
            with self.transaction():
                if not self.is_closed:
                    self._has_deltas.clear()
                    self.deltas.flush()
                    for thread in self._held.threads():  # No caller waits for a delta, so none would poll it.
                        self._held.advance(thread)
                        self._has_deltas.set()

    # Sessions that close, and threads that go on

    def close_session(self, owner: Owner) -> None:
        """Publish the close. Call it within `transaction`."""
        self.writer.write(owner, CLOSING_MESSAGE, "end")
        threads = self.registry.close(owner) | self._sessions.guessed_for(owner)
        self._follower.forget(threads)
        self._pastless |= threads

    def reopen_if_closed(self, owner: Owner, thread: str | None) -> None:
        if thread in self._pastless:
            self._run_to_end(thread, self._reopen(owner, thread))

    def _reopen(self, owner: Owner, thread: str) -> Steps:
        if thread in self._pastless:
            self._pastless.remove(thread)
            self.registry.note_activity(thread)
            yield from self._store_found(self._follower.reopen(owner, thread))
            if settings := self.tiers.settings_of(thread):
                yield from self._store(owner, settings)

    def mark_unobserved(self, thread: str) -> None:
        with self.transaction():
            self._held.run(thread, self._store_found(self._follower.mark_unobserved(thread)))

    def close(self) -> bool:
        """Publish all that is left, and return whether this call was the one to close the pipeline."""
        with self.transaction():
            if self.is_closed:
                return False
            self.is_closed = True
            self._has_deltas.set()
            self._start(self._sessions.release_all())
        self.settle()
        self._run_to_end(None, self._store_found(self._follower.close()))
        self.writer.end_gaps()
        return True
