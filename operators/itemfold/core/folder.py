"""The way into the core: one record in, its events and a verdict out."""

from typing import Protocol

from msgspec.structs import replace

from itemfold.core import dead_letters, redelivery
from itemfold.core.codex.deltas import Delta, Streak, may_be_delta, start_streak
from itemfold.core.codex.dispatch import route
from itemfold.core.codex.reading import REPLY, Incoming, Unused, checked_value, has_usable_headers, read
from itemfold.core.lifecycle import threads
from itemfold.core.model.ids import derive_epoch
from itemfold.core.model.open_work import Head
from itemfold.core.model.outcome import Counts, Gauges, Outcome, Output
from itemfold.core.model.session import Session
from itemfold.core.settings import Settings
from itemfold.core.stream_time import StreamTime
from itemfold.wire.codex import methods
from itemfold.wire.codex.messages import ThreadOpened
from itemfold.wire.codex.methods import is_fragment
from itemfold.wire.events import MAIN, Activity, CloseReason, IncompleteReason, SessionClosed
from itemfold.wire.jsontext import BadRecord
from itemfold.wire.records import Defect, Record
from itemfold.wire.shapes import MAX_ID_LENGTH
from itemfold.wire.vocabulary import Verdict

_REDELIVERY = "redelivery: this sequence has been seen"
_PASSED_ON = "passed on"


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

    @property
    def gauges(self) -> Gauges:
        """How many sessions, turns, responses and calls are open now."""
        return self._output.gauges

    def take_counts(self) -> Counts:
        """What has been counted since the last call."""
        counts = self._output.counts.copy()
        self._output.counts.clear()
        return counts

    def fold(self, record: Record) -> Outcome:
        """Fold one record. Bad input never raises: it comes back as a dead letter."""
        counts = self._output.counts
        counts["input_bytes",] += len(record.value or b"")
        session_id = record.session
        if not session_id:
            counts["keyless_records",] += 1
        try:
            value = checked_value(record, self.settings)
            if session_id and self.settings.deltas and may_be_delta(value):
                session = self._sessions.get(session_id)
                if session and type(session.memo) is Streak and (delta := session.memo.next_delta(value)):
                    return self._go_on_with_streak(session, record, delta)
            incoming = read(record, value, self.settings)
            if isinstance(incoming, Unused):
                return self._ignored(session_id, incoming.method, incoming.why)
            session_id = session_id or _thread_named_by(incoming)
        except BadRecord as error:
            return self._reject(record, error.defect)
        session = self._sessions.get(session_id) if session_id else None
        if session and self._is_redelivery(session, record):
            return self._ignored(session_id, incoming.method, _REDELIVERY)
        if session_id is None or (session is None and incoming.method == REPLY and not incoming.params):
            return self._ignored(session_id, incoming.method, "a reply to nothing that is waiting")

        time_ms = incoming.message.emitted_at_ms
        self._output.begin(record.timestamp_ms if time_ms is None else time_ms)
        if incoming.method == methods.SESSION_CLOSED:
            if session:
                self._close(session, "closed")
        else:
            current = session or self._new_session(session_id, record)
            route(current, incoming)
            current.memo = start_streak(value, incoming.message) if is_fragment(incoming.method) else None
            if session or self._open_unless_stray(current):
                self._note_arrival(current, record)
        return self._outcome(session_id, incoming.method, self._output.verdict())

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

    def _new_session(self, session_id: str, first: Record) -> Session:
        return Session(session_id, Head(derive_epoch(self.settings.namespace, session_id, first)), {}, self._output)

    def _open_unless_stray(self, session: Session) -> bool:
        """A stray record, such as a result that comes after the close, must not bring a session back."""
        if not session.rows and not session.head.seq["items"]:
            return False
        self._opened(session)
        return True

    def _note_arrival(self, session: Session, record: Record) -> None:
        if record.sequence is not None and record.connection is not None:
            redelivery.note_sequence(session, record.connection, record.sequence)
        if record.timestamp_ms is not None:
            session.head.seen_ms = self._time.last_seen(session.head.seen_ms, record.timestamp_ms)

    def _opened(self, session: Session) -> None:
        self._sessions[session.id] = session
        self._output.gauges.sessions += 1

    def _is_redelivery(self, session: Session, record: Record) -> bool:
        if record.sequence is None or record.connection is None:
            return False
        row = session.connections.get(record.connection)
        if row is None or record.sequence > row.highest or redelivery.was_missing(session, row, record.sequence):
            return False
        self._output.counts["redeliveries",] += 1
        return True

    def _close(self, session: Session, reason: CloseReason) -> None:
        for thread in list(session.active.values()):
            threads.release_thread(session, thread)
        session.emit("items", SessionClosed(reason=reason))
        session.emit("identities", SessionClosed(reason=reason))
        del self._sessions[session.id]
        self._output.gauges.sessions -= 1
        self._output.counts["sessions_closed", reason] += 1
        self._output.rules.append(f"session {reason}")

    def _mark_all_incomplete(self, session: Session, reason: IncompleteReason) -> None:
        for timeline in dict.fromkeys([MAIN, *(row.timeline or MAIN for row in session.thread_rows.values())]):
            session.mark_incomplete(timeline, reason)

    def _reject(self, record: Record, defect: Defect) -> Outcome:
        output, damage = self._output, dead_letters.damage(record)
        thread = dead_letters.thread_named_in(record) if damage else None
        session_id = record.session or thread
        if session_id and len(session_id) > MAX_ID_LENGTH:
            session_id = None
        session = self._sessions.get(session_id) if session_id else None
        if not has_usable_headers(record):
            record = replace(record, connection=None, sequence=None)
        if session and self._is_redelivery(session, record):
            return self._ignored(session_id, None, _REDELIVERY)
        output.begin(record.timestamp_ms)
        output.counts["dead_letters", defect.reason] += 1
        output.rules.append(f"{defect.reason}: {defect.detail}")
        letter = dead_letters.dead_letter(record, session_id, defect, self.settings.max_event_bytes)
        output.events.append(("dead-letters", letter))
        if session_id and (session or damage):
            current = session or self._new_session(session_id, record)
            if damage:
                current.mark_incomplete(threads.timeline_of(current, thread), damage)
            if session or self._open_unless_stray(current):
                self._note_arrival(current, record)
        return self._outcome(session_id, None, "rejected")

    def _ignored(self, session_id: str | None, method: str | None, why: str) -> Outcome:
        self._output.counts["records", "ignored"] += 1
        return Outcome(session_id, method, "ignored", [why], [])

    def _outcome(self, session_id: str | None, method: str | None, verdict: Verdict) -> Outcome:
        output = self._output
        output.counts["records", verdict] += 1
        rules = output.rules or [_PASSED_ON if output.events else "noted, with nothing to emit"]
        return Outcome(session_id, method, verdict, rules, output.events)


def _thread_named_by(incoming: Incoming) -> str | None:
    """The session of a record that has no key."""
    params = incoming.params
    thread_id = params.thread.id if isinstance(params, ThreadOpened) else getattr(params, "thread_id", None)
    if not thread_id and incoming.method != REPLY:
        raise BadRecord("no_session", "the record has no key and names no thread")
    return thread_id or None
