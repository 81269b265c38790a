"""The way into the core: one record in, its events and a verdict out."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from itemfold.core import dead_letters
from itemfold.core.codex.deltas import DELTA_MARK, MAX_DELTA_BYTES, Delta, Streak, start_streak
from itemfold.core.codex.dispatch import drop_if_due_echo, route
from itemfold.core.codex.reading import (
    METHOD_WITHIN,
    REPLY,
    Incoming,
    Unused,
    bearing_of,
    checked_value,
    has_usable_headers,
    read,
)
from itemfold.core.delivery import holes, redelivery
from itemfold.core.delivery.erasures import Erasures, calls_for_another_announcement
from itemfold.core.lifecycle import threads
from itemfold.core.lifecycle.closing import announce_close, delete_thread
from itemfold.core.lifecycle.labels import add_labels, announce_labels
from itemfold.core.model.ids import derive_epoch
from itemfold.core.model.open_work import Head
from itemfold.core.model.outcome import Counts, Decision, Gauges, Outcome, Output
from itemfold.core.model.session import Session
from itemfold.core.settings import Settings
from itemfold.core.stream_time import StreamTime
from itemfold.wire.codex import methods
from itemfold.wire.codex.messages import ThreadOpened
from itemfold.wire.events import Activity, CloseReason
from itemfold.wire.jsontext import BadRecord
from itemfold.wire.records import Bearing, Defect, Record
from itemfold.wire.shapes import MAX_ID_LENGTH
from itemfold.wire.vocabulary import Verdict

_REDELIVERY = "redelivery: this sequence has been seen"
_PASSED_ON = "passed on"
_OUTSIDE_THE_SEQUENCE = frozenset({methods.LABELS, methods.SESSION_ERASED, methods.THREAD_DELETED})


class Sessions(Protocol):
    """Where a folder keeps its sessions. Any session that it gets may be changed."""

    def get(self, session_id: str, /) -> Session | None: ...
    def __setitem__(self, session_id: str, session: Session, /) -> None: ...
    def __delitem__(self, session_id: str, /) -> None: ...


class Folder:
    """Folds the records of any number of sessions, which it keeps in memory. Not for use from two threads."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self._output = Output()
        self._sessions: Sessions = {}
        self._time = StreamTime()
        self._erasures = Erasures()

    @property
    def gauges(self) -> Gauges:
        """How many sessions, turns, responses and calls are open now."""
        return self._output.gauges

    def take_counts(self) -> Counts:
        """What has been counted since the last call."""
        counts = self._output.counts.copy()
        self._output.counts.clear()
        return counts

    def take_mixed_sessions(self) -> list[str]:
        """The latest few, since the last call, in which a thread began that seems unrelated to the history."""
        found = list(dict.fromkeys(self._output.mixed_sessions))
        self._output.mixed_sessions.clear()
        return found

    def trace(self) -> list[Decision]:
        """From now on, what becomes of each item is added to this list. The caller empties it."""
        self._output.decisions = []
        return self._output.decisions

    def fold(self, record: Record) -> Outcome:
        """Fold one record. Bad input never raises: it comes back as a dead letter."""
        counts = self._output.counts
        counts["input_bytes",] += len(record.value or b"")
        session_id = record.session
        if not session_id:
            counts["keyless_records",] += 1
        if self._erasures.any and (refused := self._refuse_if_erased(session_id, record)):
            return refused
        try:
            value = checked_value(record, self.settings)
            is_delta = len(value) <= MAX_DELTA_BYTES and value.find(DELTA_MARK, 0, METHOD_WITHIN) >= 0
            if is_delta and session_id and self.settings.deltas:
                session = self._sessions.get(session_id)
                if session and type(streak := session.memo) is Streak and (delta := streak.next_delta(record, value)):
                    return self._go_on_with_streak(session, record, delta)
            incoming = _read_or_refuse(record, value, self.settings)
            if isinstance(incoming, Unused):
                return self._ignored(session_id, incoming.method, incoming.why)
            session_id = session_id or _thread_named_by(incoming)
        except BadRecord as error:
            return self._reject(record, error.defect)
        if self._erasures.any and not record.session and (refused := self._refuse_if_erased(session_id, record)):
            return refused
        if session_id and incoming.method in _OUTSIDE_THE_SEQUENCE:
            return self._fold_aside(session_id, record, incoming)
        session = self._sessions.get(session_id) if session_id else None
        if session and not session.head.epoch and incoming.method != methods.SESSION_CLOSED:
            session = None
        if session and self._is_redelivery(session, record):
            return self._ignored(session_id, incoming.method, _REDELIVERY)
        is_stray_reply = incoming.method == REPLY and not incoming.params and record.previous is None
        if session_id is None or (session is None and is_stray_reply):
            return self._ignored(session_id, incoming.method, "a reply to nothing that is waiting")

        time_ms = incoming.message.emitted_at_ms
        self._output.begin(record.timestamp_ms if time_ms is None else time_ms)
        if incoming.method == methods.SESSION_CLOSED:
            if session:
                self._close(session, "closed")
            return self._outcome(session_id, incoming.method, self._output.verdict())
        current = session or self._new_session(session_id, record)
        is_chained = record.previous is not None and (session is not None or methods.is_link(incoming.method))
        if is_chained:
            self._check_previous(current, record, partial(bearing_of, incoming))
        is_dropped = incoming.method == methods.RAW_ITEM and drop_if_due_echo(current, incoming)
        if not is_dropped and (failure := self._attempt(current, route, incoming)):
            return self._give_up(current, record, failure, is_new=session is None)
        current.memo = start_streak(record, value, incoming.message) if is_delta else None
        if session or self._open_unless_stray(current, is_chained):
            self._note_arrival(current, record)
        return self._outcome(session_id, incoming.method, self._output.verdict())

    def _attempt(self, session: Session, rule: Callable[[Session, Any], None], argument: object) -> Defect | None:
        """Apply a rule whole or not at all. One that fails would fail again for whoever took the session over."""
        output, gauges, emitted = self._output, replace(self._output.gauges), len(self._output.events)
        before = session.begin_record()
        try:
            rule(session, argument)
        except MemoryError:
            raise
        except Exception as error:
            session.undo(before)
            del output.events[emitted:]
            for name in gauges.__struct_fields__:
                setattr(output.gauges, name, getattr(gauges, name))
            return dead_letters.failure(error)
        return None

    @staticmethod
    def _check_previous(session: Session, record: Record, bearing: Callable[[], Bearing]) -> None:
        if record.connection is not None and record.sequence is not None:
            holes.check_previous(session, record, bearing)

    def _go_on_with_streak(self, session: Session, record: Record, delta: Delta) -> Outcome:
        if self._is_redelivery(session, record):
            return self._ignored(session.id, delta.method, _REDELIVERY)
        self._note_arrival(session, record)
        self._output.counts["records", "emitted"] += 1
        seq = session.head.seq
        event = Activity(
            session=session.id,
            epoch=session.head.epoch,
            seq=seq["activity"],
            time_ms=record.timestamp_ms if delta.emitted_at_ms is None else delta.emitted_at_ms,
            method=delta.method,
            params=delta.params,
        )
        seq["activity"] += 1
        return Outcome(session.id, delta.method, "emitted", [_PASSED_ON], [("activity", event)])

    def _fold_aside(self, session_id: str, record: Record, incoming: Incoming) -> Outcome:
        if incoming.method == methods.LABELS:
            return self._label(session_id, record, incoming.params.labels)
        self._output.begin(record.timestamp_ms)
        session = self._sessions.get(session_id)
        if incoming.method == methods.SESSION_ERASED or (session and delete_thread(session, incoming.params.thread_id)):
            if session:
                self._close(session, "erased")
            if not (session and session.head.epoch):
                announce_close(self._new_session(session_id, record), "erased")
                self._output.counts["sessions_closed", "erased"] += 1
            self._erasures.add(session_id, max(record.timestamp_ms or 0, self._time.now_ms))
        return self._outcome(session_id, incoming.method, self._output.verdict())

    def _refuse_if_erased(self, session_id: str | None, record: Record) -> Outcome | None:
        if not session_id or self._sessions.get(session_id) or not self._erasures.has(session_id):
            return None
        self._output.begin(record.timestamp_ms)
        self._output.counts["erased_records",] += 1
        self._output.rules.append("its session is erased")
        if calls_for_another_announcement(record.value):
            announce_close(self._new_session(session_id, record), "erased")
        return self._outcome(session_id, None, self._output.verdict())

    def _label(self, session_id: str, record: Record, labels: dict[str, str]) -> Outcome:
        """Labels take no sequence and begin no epoch, so a session has the same public ids with them or without."""
        self._output.begin(record.timestamp_ms)
        session = self._sessions.get(session_id)
        if session is None:
            session = self._sessions[session_id] = Session(session_id, Head(""), {}, self._output)
        session.head.seen_ms = self._time.last_seen(session.head.seen_ms, record.timestamp_ms or 0)
        if defect := add_labels(session, labels):
            self._dead_letter(record, session_id, defect)
        return self._outcome(session_id, methods.LABELS, "rejected" if defect else self._output.verdict())

    def _new_session(self, session_id: str, first: Record) -> Session:
        head = Head(derive_epoch(self.settings.namespace, session_id, first))
        if labelled := self._sessions.get(session_id):
            head.labels = labelled.head.labels
        return Session(session_id, head, {}, self._output)

    def _open_unless_stray(self, session: Session, is_link: bool = False) -> bool:
        """A stray record, such as a result that comes after the close, must not bring a session back."""
        if not (is_link or session.rows or session.head.seq["items"]):
            return False
        self._opened(session)
        return True

    def _note_arrival(self, session: Session, record: Record) -> None:
        if record.sequence is not None and record.connection is not None:
            redelivery.note_sequence(session, record.connection, record.sequence)
            if session.head.holes:
                holes.note_arrival(session, session.head.holes, record)
        session.head.seen_ms = self._time.last_seen(session.head.seen_ms, record.timestamp_ms or 0)

    def _opened(self, session: Session) -> None:
        self._sessions[session.id] = session
        self._output.gauges.sessions += 1
        announce_labels(session)

    def _is_redelivery(self, session: Session, record: Record) -> bool:
        if record.sequence is None or record.connection is None:
            return False
        row = session.connections.get(record.connection)
        if row is None or record.sequence > row.highest or redelivery.was_missing(session, row, record.sequence):
            return False
        self._output.counts["redeliveries",] += 1
        return True

    def _close(self, session: Session, reason: CloseReason) -> None:
        if not session.head.epoch:
            del self._sessions[session.id]
            return
        self._output.journal.clear()
        self._attempt(session, _release_all, None)
        announce_close(session, reason)
        del self._sessions[session.id]
        self._output.gauges.sessions -= 1
        self._output.counts["sessions_closed", reason] += 1
        self._output.rules.append(f"session {reason}")

    def _reject(self, record: Record, defect: Defect) -> Outcome:
        if not record.session and (refused := self._refuse_if_erased(dead_letters.thread_named_in(record), record)):
            return refused
        damage, defect = dead_letters.damage(record), dead_letters.as_publisher_says(record) or defect
        thread = dead_letters.thread_named_in(record) if damage else None
        session_id = record.session or thread
        if session_id and len(session_id) > MAX_ID_LENGTH:
            session_id = None
        session = self._sessions.get(session_id) if session_id else None
        session = session if session and session.head.epoch else None
        if not has_usable_headers(record):
            record = replace(record, connection=None, sequence=None)
        if session and self._is_redelivery(session, record):
            return self._ignored(session_id, None, _REDELIVERY)
        self._output.begin(record.timestamp_ms)
        if session:
            session.memo = None
        self._dead_letter(record, session_id, defect)
        if session_id and (session or damage or record.previous):
            current = session or self._new_session(session_id, record)
            if record.previous is not None:
                self._check_previous(current, record, lambda: Bearing.ANYWHERE)
            if damage and thread is None and dead_letters.is_loss_marker(record):
                current.mark_all_incomplete(damage)
            elif damage:
                current.mark_incomplete(threads.timeline_of(current, thread), damage)
            if session or self._open_unless_stray(current, record.previous is not None):
                self._note_arrival(current, record)
        return self._outcome(session_id, None, "rejected")

    def _give_up(self, session: Session, record: Record, failure: Defect, *, is_new: bool) -> Outcome:
        self._output.rules.clear()
        self._dead_letter(record, session.id, failure)
        session.mark_all_incomplete("dead_letter")
        if is_new:
            self._opened(session)
        self._note_arrival(session, record)
        return self._outcome(session.id, None, "rejected")

    def _dead_letter(self, record: Record, session_id: str | None, defect: Defect) -> None:
        self._output.counts["dead_letters", defect.reason] += 1
        self._output.rules.append(f"{defect.reason}: {defect.detail}")
        letter = dead_letters.dead_letter(record, session_id, defect, self.settings.max_event_bytes)
        self._output.events.append(("dead-letters", letter))

    def _ignored(self, session_id: str | None, method: str | None, why: str) -> Outcome:
        self._output.counts["records", "ignored"] += 1
        return Outcome(session_id, method, "ignored", [why], [])

    def _outcome(self, session_id: str | None, method: str | None, verdict: Verdict) -> Outcome:
        output = self._output
        output.counts["records", verdict] += 1
        rules = output.rules or [_PASSED_ON if output.events else "noted, with nothing to emit"]
        return Outcome(session_id, method, verdict, rules, output.events)


def _read_or_refuse(record: Record, value: bytes, settings: Settings) -> Incoming | Unused:
    try:
        return read(record, value, settings)
    except (BadRecord, MemoryError):
        raise
    except Exception as error:
        failure = dead_letters.failure(error)
        raise BadRecord(failure.reason, failure.detail) from None


def _release_all(session: Session, _: None) -> None:
    for thread in session.active.all():
        threads.release_thread(session, thread)


def _thread_named_by(incoming: Incoming) -> str | None:
    """The session of a record that has no key."""
    params = incoming.params
    thread_id = params.thread.id if isinstance(params, ThreadOpened) else getattr(params, "thread_id", None)
    if not thread_id and incoming.method != REPLY:
        raise BadRecord("no_session", "the record has no key and names no thread")
    return thread_id or None
