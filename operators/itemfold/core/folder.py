"""The way into the core: one record in, its events and a verdict out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from itemfold.core import dead_letters
from itemfold.core.codex import meter
from itemfold.core.codex.deltas import DeltaCache, cache_delta, is_short_delta
from itemfold.core.codex.dispatch import apply_rule, drop_if_due_echo, route
from itemfold.core.codex.reading import (
    REPLY,
    SESSION_ID_RULE,
    Incoming,
    Read,
    Unused,
    has_usable_headers,
    is_acceptable,
    is_session_id,
    labels_of,
    order_sensitivity,
    read_or_refuse,
)
from itemfold.core.delivery import missing_records, redelivery
from itemfold.core.delivery.tombstones import Tombstone, Tombstones, has_stored_blobs, meter_id
from itemfold.core.lifecycle import threads
from itemfold.core.lifecycle.closing import announce_close, delete_thread
from itemfold.core.lifecycle.labels import add_labels, announce_labels, why_not_its_labels
from itemfold.core.lifecycle.owners import Owners, note_claim
from itemfold.core.model.ids import derive_epoch
from itemfold.core.model.open_work import Head
from itemfold.core.model.outcome import Counts, Decision, Gauges, Outcome, Output
from itemfold.core.model.session import Session, Sessions
from itemfold.core.settings import Settings
from itemfold.core.stream_time import StreamTime
from itemfold.wire.codex import methods
from itemfold.wire.codex.messages import ThreadOpened
from itemfold.wire.events import Activity, CloseReason, ErasureScope
from itemfold.wire.jsontext import BadRecord
from itemfold.wire.labels import labels_message
from itemfold.wire.records import Defect, OrderSensitivity, Record
from itemfold.wire.references import LONG
from itemfold.wire.vocabulary import Verdict

_REDELIVERY = "redelivery: this sequence has been seen"
_PASSED_ON = "passed on"
_OUTSIDE_THE_SEQUENCE = frozenset({methods.LABELS, methods.SESSION_ERASED, methods.THREAD_DELETED})
_DIVERTED = Defect("label_conflict", "another owner has the session id, so this conversation has a session of its own")


class Folder:
    """Folds the records of any number of sessions, which it keeps in memory. Not for use from two threads."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self._output = Output()
        self._sessions: Sessions = {}
        self._time = StreamTime()
        self._tombstones = Tombstones()

    @property
    def gauges(self) -> Gauges:
        """How many sessions, turns, responses and calls are open now."""
        return self._output.gauges

    def take_counts(self) -> Counts:
        """Return what has been counted since the last call."""
        counts = self._output.counts.copy()
        self._output.counts.clear()
        return counts

    def take_mixed_sessions(self) -> list[str]:
        """Return the latest few sessions, since the last call, in which a thread began that seems unrelated."""
        found = list(dict.fromkeys(self._output.mixed_sessions))
        self._output.mixed_sessions.clear()
        return found

    def trace(self) -> list[Decision]:
        """Add what becomes of each item to this list, from now on. The caller empties it."""
        self._output.decisions = []
        return self._output.decisions

    def fold(self, record: Record) -> Outcome:
        """Fold one record. Bad input never raises: it comes back as a dead letter."""
        self._output.counts["input_bytes",] += len(record.value or b"")
        if record.session and is_short_delta(record) and (outcome := self._fold_cached_delta(record)):
            return outcome
        message = read_or_refuse(record, self.settings)
        if not record.session:
            record, message = self._with_a_session(record, message)
        if isinstance(message, Unused):
            return self._ignored(record.session, message.method, message.why)
        session = self._sessions.get(record.session) if record.session else None
        if session and _is_surely_its_own(session, record):
            return self._fold_into(session, record, message)
        return self._fold_for_its_owner(session, record, message)

    # Whose the record is

    def _with_a_session(self, record: Record, message: Read | Unused) -> tuple[Record, Read | Unused]:
        """A record without a key belongs to a session named after its thread."""
        self._output.counts["keyless_records",] += 1
        thread = None if isinstance(message, Unused) else _thread_of(record, message)
        if isinstance(message, Defect) and not (dead_letters.damage(record) or self._tombstone_for(thread or "", {})):
            thread = None
        if thread is None and isinstance(message, Incoming) and message.method != REPLY:
            message = Defect("no_session", "the record has no key and names no thread")
        return replace(record, session=thread), message

    def _fold_for_its_owner(self, first: Session | None, record: Record, message: Read) -> Outcome:
        """Fold a record into the session of its owner, unless that has been erased. `first` is the one with its key."""
        requested = record.session
        if not (requested and is_session_id(requested)):
            defect = Defect("wrong_shape", SESSION_ID_RULE) if requested else message
            return self._fold_into(None, replace(record, session=None), defect)
        try:
            labels = labels_of(record)
        except BadRecord as error:
            labels, message = {}, error.defect
        if first and not labels:
            labels = self._owners.claimed_labels(first, record.connection, _thread_of(record, message)) or {}
        session_id = self._owners.session_for(requested, labels) if labels else requested
        record = replace(record, session=session_id, labels=labels)
        if tombstone := self._tombstone_for(requested, labels, session_id):
            return self._fold_erased(record, message, tombstone)
        if first and session_id != requested:
            return self._fold_diverted(first, session_id, record, message)
        if (session := self._sessions.get(requested)) and labels.items() <= session.head.labels.items():
            session.accepted_labels = labels
        return self._fold_into(session, record, message)

    @property
    def _owners(self) -> Owners:
        return Owners(self._sessions, self._output)

    def _fold_diverted(self, first: Session, session_id: str, record: Record, message: Read) -> Outcome:
        labels = record.labels or {}
        is_new = self._owners.divert(session_id, labels, self._seen_ms(0, record))
        if isinstance(message, Incoming) and _repeats_a_turn_of(first, message):
            record, message = dead_letters.in_place_of_anothers_turn(record)
        outcome = self._fold_into(self._sessions.get(session_id), record, message)
        if is_new:
            self._output.counts["dead_letters", _DIVERTED.reason] += 1
            claim = replace(record, value=labels_message(labels), defect=None)
            letter = dead_letters.dead_letter(claim, session_id, _DIVERTED, self.settings.max_event_bytes)
            outcome.events.append(("dead-letters", letter))
        return outcome

    # Into its session

    def _fold_into(self, stored: Session | None, record: Record, incoming: Read) -> Outcome:
        """`stored` is what there is under the record's session id, which may be a stub."""
        if isinstance(incoming, Defect):
            return self._reject(stored, record, incoming)
        session_id, method = record.session, incoming.method
        if session_id and method in _OUTSIDE_THE_SEQUENCE:
            return self._fold_aside(stored, session_id, record, incoming)
        session = stored if stored and stored.head.epoch else None
        if session and self._is_redelivery(session, record):
            return self._ignored(session_id, method, _REDELIVERY)
        is_stray_reply = method == REPLY and type(incoming.params) is not ThreadOpened and record.previous is None
        if not session_id or (session is None and is_stray_reply):
            return self._ignored(session_id, method, "a reply to nothing that is waiting")

        self._begin(record, incoming)
        if method != methods.SESSION_CLOSED:
            current = session or self._new_session(session_id, record, stored)
            return self._apply_rule(current, record, incoming, is_new=session is None)
        if stored:
            self._close(stored, "closed")
        return self._outcome(session_id, method, self._output.verdict())

    def _begin(self, record: Record, incoming: Incoming) -> None:
        time_ms, incoming.timestamp_ms = incoming.message.emitted_at_ms, record.timestamp_ms
        incoming.is_chained = record.previous is not None
        self._output.begin(record.timestamp_ms if time_ms is None else time_ms)

    def _apply_rule(self, session: Session, record: Record, incoming: Incoming, *, is_new: bool) -> Outcome:
        if not is_new and record.labels and record.labels != session.accepted_labels:
            add_labels(session, record.labels)
        if session.head.has_full_digests and len(record.value or b"") > LONG:
            for copy in incoming.copies:
                copy.use_full_digest(partial(session.has_digest, copy.call_id))
        is_chained = record.previous is not None and (not is_new or methods.is_link(incoming.method))
        if is_chained:
            self._check_previous(session, record, partial(order_sensitivity, incoming))
        is_dropped = incoming.method == methods.RAW_ITEM and drop_if_due_echo(session, incoming)
        if not is_dropped and (failure := self._attempt(session, route, incoming)):
            return self._give_up(session, record, failure, is_new=is_new)
        session.memo = cache_delta(record, incoming.message) if is_short_delta(record) else None
        if not is_new or self._open_unless_stray(session, is_chained):
            self._note_arrival(session, record)
        return self._outcome(session.id, incoming.method, self._output.verdict())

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
            return Defect.of_failure(error)
        return None

    @staticmethod
    def _check_previous(session: Session, record: Record, sensitivity: Callable[[], OrderSensitivity]) -> None:
        if record.connection is not None and record.sequence is not None:
            missing_records.check_previous(session, record, sensitivity)

    def _fold_cached_delta(self, record: Record) -> Outcome | None:
        """Take the short way for a delta that goes on with the one before it. If this gives None, nothing changed."""
        session = self._sessions.get(record.session or "") if self.settings.deltas else None
        if not (session and type(delta_cache := session.memo) is DeltaCache and _is_surely_its_own(session, record)):
            return None
        if not is_acceptable(record, self.settings) or (delta := delta_cache.next_delta(record)) is None:
            return None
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

    def _fold_aside(self, stored: Session | None, session_id: str, record: Record, incoming: Incoming) -> Outcome:
        """Fold a record that takes no sequence and begins no epoch."""
        self._output.begin(record.timestamp_ms)
        if incoming.method == methods.LABELS:
            return self._label(session_id, record, incoming.params.labels)
        if incoming.method == methods.SESSION_ERASED:
            self._erase(stored, session_id, record, ErasureScope(incoming.params.labels, incoming.params.epochs))
        elif stored and delete_thread(stored, incoming.params.thread_id):
            self._erase(stored, session_id, record, ErasureScope(stored.head.labels, []))
        return self._outcome(session_id, incoming.method, self._output.verdict())

    def _label(self, session_id: str, record: Record, labels: dict[str, str]) -> Outcome:
        """A session has the same public ids with labels or without."""
        is_own = self._owners.session_for(session_id, labels) == session_id
        if (session := self._sessions.get(session_id)) is None:
            session = self._sessions[session_id] = Session(session_id, Head(""), {}, self._output)
        session.head.seen_ms = self._seen_ms(session.head.seen_ms, record)
        add_labels(session, record.labels or {})
        if defect := why_not_its_labels(session, labels):
            self._dead_letter(record, defect)
        elif is_own:
            add_labels(session, labels)
        if not record.labels:
            is_anothers = defect.reason == "label_conflict" if defect else not is_own
            note_claim(session, record.connection, labels if is_anothers else None)
        return self._outcome(session_id, methods.LABELS, "rejected" if defect else self._output.verdict())

    # Opening and closing

    def _new_session(self, session_id: str, first: Record, stub: Session | None = None) -> Session:
        head = replace(stub.head, seq=Head("").seq, threads={}, requests=[]) if stub else Head("")
        head.epoch = derive_epoch(self.settings.namespace, session_id, first)
        head.has_full_digests = False
        head.labels = dict(sorted((head.labels | (first.labels or {})).items()))
        return Session(session_id, head, {}, self._output)

    def _open_unless_stray(self, session: Session, is_link: bool = False) -> bool:
        """A stray record, such as a result that comes after the close, must not bring a session back."""
        if not (is_link or session.rows or session.head.seq["items"]):
            return False
        self._opened(session)
        return True

    def _opened(self, session: Session) -> None:
        self._sessions[session.id] = session
        self._output.gauges.sessions += 1
        announce_labels(session)

    def _close(self, session: Session, reason: CloseReason, only: ErasureScope | None = None) -> None:
        if session.is_open:
            self._output.journal.clear()
            self._attempt(session, _release_all, None)
            announce_close(session, reason, only)
            self._output.gauges.sessions -= 1
            self._output.counts["sessions_closed", reason] += 1
            self._output.rules.append(f"session {reason}")
        self._owners.forget(session, max(self._time.now_ms, session.head.seen_ms))

    def _seen_ms(self, previous_ms: int, record: Record) -> int:
        return self._time.last_seen(previous_ms, record.timestamp_ms or 0)

    def _note_arrival(self, session: Session, record: Record) -> None:
        if record.sequence is not None and record.connection is not None:
            redelivery.note_sequence(session, record.connection, record.sequence)
            if session.head.missing:
                missing_records.note_arrival(session, session.head.missing, record)
        session.head.seen_ms = self._time.last_seen(session.head.seen_ms, record.timestamp_ms or 0)

    def _is_redelivery(self, session: Session, record: Record) -> bool:
        if record.sequence is None or record.connection is None:
            return False
        row = session.connections.get(record.connection)
        if row is None or record.sequence > row.highest or redelivery.was_missing(session, row, record.sequence):
            return False
        self._output.counts["redeliveries",] += 1
        return True

    # Erasure

    def _erase(self, stored: Session | None, session_id: str, record: Record, scope: ErasureScope) -> None:
        """Erase what one owner has under a session id or, if the scope has no labels, all that is there."""
        only = scope if scope.labels else None
        erased = stored if stored and (only is None or only.covers(stored.head.epoch, stored.head.labels)) else None
        if erased and erased.is_open:
            running = meter.running_turns(erased)
            self._close(erased, "erased", only and replace(only, epochs=sorted({*only.epochs, erased.head.epoch})))
            if erased.thread_rows:
                with self._output.uncounted():
                    meter.hand_over(erased, running, self._meter(session_id, record))
        else:
            if erased:
                self._close(erased, "erased")
            self._announce_erasure(session_id, record, only)
            self._output.counts["sessions_closed", "erased"] += 1
        self._tombstones.add(session_id, scope.labels, max(record.timestamp_ms or 0, self._time.now_ms))

    def _announce_erasure(self, session_id: str, record: Record, only: ErasureScope | None) -> None:
        announce_close(self._new_session(session_id, replace(record, labels=None)), "erased", only)

    def _tombstone_for(self, requested: str, labels: dict[str, str], session_id: str | None = None) -> Tombstone | None:
        if not self._tombstones.any:
            return None
        session = self._sessions.get(session_id or requested)
        is_open = bool(session and (session.head.epoch or session.head.labels))
        if session and is_open and labels.items() <= session.head.labels.items():
            return None
        return self._tombstones.refusing(requested, labels, is_open=is_open or session_id not in (None, requested))

    def _fold_erased(self, record: Record, incoming: Read, tombstone: Tombstone) -> Outcome:
        """Drop a record of an erased session, but for its usage."""
        session_id = record.session or ""
        if isinstance(incoming, Incoming) and _is_beyond_an_erasure(incoming, tombstone, session_id):
            return self._fold_aside(self._sessions.get(session_id), session_id, record, incoming)
        if isinstance(incoming, Incoming) and (counted := meter.without_content(incoming)):
            self._fold_metered(session_id, record, counted)
        else:
            self._output.begin(record.timestamp_ms)
        self._output.counts["erased_records",] += 1
        self._output.rules[:] = ["its session is erased"]
        if has_stored_blobs(record.value):
            self._announce_erasure(session_id, record, None if tombstone.is_for_all else ErasureScope({}, []))
        return self._outcome(session_id, None, "emitted" if self._output.events else "ignored")

    def _meter(self, session_id: str, record: Record) -> Session:
        name = meter_id(session_id)
        if (session := self._sessions.get(name)) is None:
            session = self._sessions[name] = self._new_session(name, replace(record, labels=None))
        session.head.seen_ms = self._seen_ms(session.head.seen_ms, record)
        return session

    def _fold_metered(self, session_id: str, record: Record, incoming: Incoming) -> None:
        session, output = self._meter(session_id, record), self._output
        self._begin(record, incoming)
        with output.uncounted():
            if not self._is_redelivery(session, record) and not self._attempt(session, apply_rule, incoming):
                meter.end_counted_responses(session)
                self._note_arrival(session, record)
        output.events = meter.metered(session, output.events, session_id, record.labels or {})

    # Bad input

    def _reject(self, stored: Session | None, record: Record, defect: Defect) -> Outcome:
        damage, defect = dead_letters.damage(record), dead_letters.as_publisher_says(record) or defect
        if not has_usable_headers(record):
            record = replace(record, connection=None, sequence=None)
        session = stored if stored and stored.head.epoch else None
        if session and self._is_redelivery(session, record):
            return self._ignored(record.session, None, _REDELIVERY)
        self._output.begin(record.timestamp_ms)
        if session:
            session.memo = None
        self._dead_letter(record, defect)
        if record.session and (session or damage or record.previous):
            current = session or self._new_session(record.session, record, stored)
            if record.previous is not None:
                self._check_previous(current, record, lambda: OrderSensitivity.ANYWHERE)
            thread = dead_letters.thread_named_in(record) if damage else None
            if damage and thread is None and dead_letters.is_loss_marker(record):
                current.mark_all_incomplete(damage)
            elif damage:
                for timeline in threads.timelines_of(current, thread):
                    current.mark_incomplete(timeline, damage)
            if session or self._open_unless_stray(current, record.previous is not None):
                self._note_arrival(current, record)
        return self._outcome(record.session, None, "rejected")

    def _give_up(self, session: Session, record: Record, failure: Defect, *, is_new: bool) -> Outcome:
        self._output.rules.clear()
        self._dead_letter(record, failure)
        session.mark_all_incomplete("dead_letter")
        if is_new:
            self._opened(session)
        self._note_arrival(session, record)
        return self._outcome(session.id, None, "rejected")

    def _dead_letter(self, record: Record, defect: Defect) -> None:
        self._output.counts["dead_letters", defect.reason] += 1
        self._output.rules.append(f"{defect.reason}: {defect.detail}")
        letter = dead_letters.dead_letter(record, record.session or None, defect, self.settings.max_event_bytes)
        self._output.events.append(("dead-letters", letter))

    def _ignored(self, session_id: str | None, method: str | None, why: str) -> Outcome:
        self._output.counts["records", "ignored"] += 1
        return Outcome(session_id, method, "ignored", [why], [])

    def _outcome(self, session_id: str | None, method: str | None, verdict: Verdict) -> Outcome:
        output = self._output
        output.counts["records", verdict] += 1
        rules = output.rules or [_PASSED_ON if output.events else "noted, with nothing to emit"]
        return Outcome(session_id, method, verdict, rules, output.events)


def _thread_of(record: Record, message: Read) -> str | None:
    return (message.thread_id if isinstance(message, Incoming) else dead_letters.thread_named_in(record)) or None


def _is_surely_its_own(session: Session, record: Record) -> bool:
    return session.is_open and (record.labels == session.accepted_labels if record.labels else not session.head.claims)


def _release_all(session: Session, _: None) -> None:
    for thread in session.active.all():
        threads.release_thread(session, thread)


def _repeats_a_turn_of(session: Session, incoming: Incoming) -> bool:
    """Whether a rollout tells a turn that this session has, as when one owner resumes or forks another's thread."""
    rollout, is_its_thread = incoming.message.rollout, incoming.thread_id in session.thread_rows
    return bool(rollout and is_its_thread and (not rollout.turn or (None, rollout.turn) in session.turn_rows))


def _is_beyond_an_erasure(incoming: Incoming, tombstone: Tombstone, session_id: str) -> bool:
    """Whoever asks for an erasure again waits for its announcement. And labels can show that another owner has come."""
    if incoming.method == methods.LABELS:
        return not tombstone.refuses(session_id, incoming.params.labels, is_open=False)
    return incoming.method == methods.SESSION_ERASED
