"""What a folder keeps between records, and how its sessions open and close."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from itemfold.core.codex.reading import (
    Incoming,
)
from itemfold.core.delivery import missing_records, redelivery
from itemfold.core.delivery.tombstones import Tombstones
from itemfold.core.lifecycle import takeovers, threads
from itemfold.core.lifecycle.closing import announce_close
from itemfold.core.lifecycle.labels import announce_labels
from itemfold.core.lifecycle.owners import Owners, stub_of
from itemfold.core.model.ids import derive_epoch
from itemfold.core.model.open_work import Head
from itemfold.core.model.outcome import Outcome, Output
from itemfold.core.model.session import Session, Sessions
from itemfold.core.settings import Settings
from itemfold.core.stream_time import StreamTime
from itemfold.wire.events import CloseReason, ErasureScope
from itemfold.wire.records import Defect, Record
from itemfold.wire.vocabulary import Verdict

REDELIVERY = "redelivery: this sequence has been seen"
PASSED_ON = "passed on"


class FolderState:
    """The sessions, tombstones and time of one folder. A stored folder puts its own in their places."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.output = Output()
        self.sessions: Sessions = {}
        self.time = StreamTime()
        self.tombstones = Tombstones()
        self.is_misplaced: Callable[[str], bool] | None = None

    def new_session(self, session_id: str, first: Record, stub: Session | None = None) -> Session:
        head = replace(stub.head, seq=Head("").seq, threads={}, requests=[]) if stub else Head("")
        head.epoch = derive_epoch(self.settings.namespace, session_id, first)
        head.has_full_digests = False
        if head.first_labels is None:  # A publisher without the header has given its labels in a message.
            head.first_labels = first.labels or (head.labels if (first.connection, {}) in head.members else {})
        head.labels = dict(sorted((head.labels | (first.labels or {})).items()))
        return Session(session_id, head, {}, self.output)

    def open_unless_stray(self, session: Session, is_link: bool = False) -> bool:
        """Open a new session, unless its record is a stray one, such as a result that comes after the close."""
        if not (is_link or session.rows or session.head.seq["items"]):
            return False
        self.open(session)
        return True

    def open(self, session: Session) -> None:
        self.sessions[session.id] = session
        self.output.gauges.sessions += 1
        announce_labels(session)
        if self.is_misplaced and self.is_misplaced(session.id):
            self.output.counts["misplaced_sessions",] += 1

    def close(self, session: Session, reason: CloseReason, only: ErasureScope | None = None) -> None:
        if session.is_open:
            self._end_epoch(session, reason, only)
        self.owners.forget(session, max(self.time.now_ms, session.head.seen_ms))

    def restart(self, session: Session, first: Record) -> Session:
        """End a session's epoch, and return the next, which has the same owner and knows the same sequences."""
        self._end_epoch(session, "restarted", None)
        del self.sessions[session.id]
        stub = Session(session.id, stub_of(session.head), {}, self.output)
        self.sessions[session.id] = stub
        heir = self.new_session(session.id, first, stub)
        redelivery.hand_over(session, heir)
        return heir

    def _end_epoch(self, session: Session, reason: CloseReason, only: ErasureScope | None) -> None:
        self.output.journal.clear()
        self.attempt(session, _release_all, None)
        announce_close(session, reason, only)
        self.output.gauges.sessions -= 1
        self.output.counts["sessions_closed", reason] += 1
        self.output.rules.append(f"session {reason}")

    def seen_ms(self, previous_ms: int, record: Record) -> int:
        return self.time.last_seen(previous_ms, record.timestamp_ms or 0)

    def note_arrival(self, session: Session, record: Record) -> None:
        if record.sequence is not None and record.connection is not None:
            redelivery.note_sequence(session, record.connection, record.sequence)
            if session.head.missing:
                missing_records.note_arrival(session, session.head.missing, record)
        session.head.seen_ms = self.time.last_seen(session.head.seen_ms, record.timestamp_ms or 0)

    def is_redelivery(self, session: Session, record: Record) -> bool:
        if record.sequence is None or record.connection is None:
            return False
        row = session.connections.get(record.connection)
        if row is None or record.sequence > row.highest or redelivery.was_missing(session, row, record.sequence):
            return False
        self.output.counts["redeliveries",] += 1
        return True

    def attempt(self, session: Session, rule: Callable[[Session, Any], None], argument: object) -> Defect | None:
        """Apply a rule whole or not at all. One that fails would fail again for whoever took the session over."""
        output, gauges, emitted = self.output, replace(self.output.gauges), len(self.output.events)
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
            return Defect.of_failure(error)
        return None

    def begin(self, record: Record, incoming: Incoming) -> None:
        time_ms, incoming.timestamp_ms = incoming.message.emitted_at_ms, record.timestamp_ms
        incoming.is_chained = record.previous is not None
        self.output.begin(record.timestamp_ms if time_ms is None else time_ms)

    def ignored(self, session_id: str | None, method: str | None, why: str) -> Outcome:
        self.output.counts["records", "ignored"] += 1
        return Outcome(session_id, method, "ignored", [why], [])

    def outcome(self, session_id: str | None, method: str | None, verdict: Verdict) -> Outcome:
        output = self.output
        output.counts["records", verdict] += 1
        rules = output.rules or [PASSED_ON if output.events else "noted, with nothing to emit"]
        return Outcome(session_id, method, verdict, rules, output.events)

    @property
    def owners(self) -> Owners:
        return Owners(self.sessions, self.output)


def _release_all(session: Session, _: None) -> None:
    for holder in list(session.holders.values()):
        takeovers.end_diverged_rebuild(session, holder)
    for thread in session.active.all():
        threads.release_thread(session, thread)
