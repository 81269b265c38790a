"""Folding a record into the session that it belongs to."""

from functools import partial

from itemfold.core.codex.deltas import DeltaCache, cache_delta, is_short_delta
from itemfold.core.codex.dispatch import drop_if_due_echo, route
from itemfold.core.codex.reading import (
    REPLY,
    Incoming,
    Read,
    order_sensitivity,
)
from itemfold.core.delivery import missing_records
from itemfold.core.folder.erasing import erase
from itemfold.core.folder.rejecting import add_dead_letter, give_up, reject
from itemfold.core.folder.state import PASSED_ON, REDELIVERY, FolderState
from itemfold.core.lifecycle.closing import delete_thread
from itemfold.core.lifecycle.labels import add_labels, why_not_its_labels
from itemfold.core.lifecycle.owners import Sender, is_named_by, note_claim, note_member
from itemfold.core.model.open_work import Head
from itemfold.core.model.outcome import Outcome
from itemfold.core.model.session import Session
from itemfold.wire.codex import methods
from itemfold.wire.codex.messages import ThreadOpened
from itemfold.wire.events import Activity, ErasureScope
from itemfold.wire.records import Defect, Record
from itemfold.wire.references import LONG

_OUTSIDE_THE_SEQUENCE = frozenset({methods.LABELS, methods.SESSION_ERASED, methods.THREAD_DELETED})


def fold_into(state: FolderState, stored: Session | None, record: Record, incoming: Read) -> Outcome:
    """Fold a record into what is `stored` under its session id, which may be a stub or nothing."""
    if isinstance(incoming, Defect):
        return reject(state, stored, record, incoming)
    session_id, method = record.session, incoming.method
    if session_id and method in _OUTSIDE_THE_SEQUENCE:
        return _fold_aside(state, stored, session_id, record, incoming)
    session = stored if stored and stored.head.epoch else None
    if session and state.is_redelivery(session, record):
        return state.ignored(session_id, method, REDELIVERY)
    is_stray_reply = method == REPLY and type(incoming.params) is not ThreadOpened and record.previous is None
    if not session_id or (session is None and is_stray_reply):
        return state.ignored(session_id, method, "a reply to nothing that is waiting")

    state.begin(record, incoming)
    if method != methods.SESSION_CLOSED:
        if session and session.head.missing and _makes_up_for_its_beginning(session, incoming):
            return _apply_rule(state, state.restart(session, record), record, incoming, is_new=True)
        current = session or state.new_session(session_id, record, stored)
        return _apply_rule(state, current, record, incoming, is_new=session is None)
    if session:
        missing_records.check_previous(session, record, partial(order_sensitivity, incoming))
        state.note_arrival(session, record)
    if stored:
        state.close(stored, "closed")
    return state.outcome(session_id, method, state.output.verdict())


def _apply_rule(state: FolderState, session: Session, record: Record, incoming: Incoming, *, is_new: bool) -> Outcome:
    if not is_new and record.labels and record.labels != session.accepted_labels:
        add_labels(session, record.labels)
    if session.head.has_full_digests and len(record.value or b"") > LONG:
        for copy in incoming.copies:
            copy.use_full_digest(partial(session.has_digest, copy.call_id))
    is_chained = record.previous is not None and (not is_new or methods.is_link(incoming.method))
    if is_chained and not (is_new and _begins_a_whole_past(incoming)):
        missing_records.check_previous(session, record, partial(order_sensitivity, incoming), is_first=is_new)
    is_dropped = incoming.method == methods.RAW_ITEM and drop_if_due_echo(session, incoming)
    if not is_dropped and (failure := state.attempt(session, route, incoming)):
        return give_up(state, session, record, failure, is_new=is_new)
    # The short way skips the check of `previous`, so it may only follow a delta that had it.
    may_cache = (is_chained or record.previous is None) and not incoming.copies
    session.memo = cache_delta(record, state.output.events) if may_cache and is_short_delta(record) else None
    if not is_new or state.open_unless_stray(session, is_chained):
        state.note_arrival(session, record)
    return state.outcome(session.id, incoming.method, state.output.verdict())


def _begins_a_whole_past(incoming: Incoming) -> bool:
    """Whether a tap tells a thread from its start, so that the records which a closed session had are not missed."""
    rollout = incoming.message.rollout
    return incoming.method == methods.THREAD_STARTED and rollout is not None and rollout.by == "catch_up"


def _makes_up_for_its_beginning(session: Session, incoming: Incoming) -> bool:
    """Whether a rollout is about to tell the whole of a thread to an epoch that began in the middle.

    Its past cannot go in front of what the epoch has, so it gets an epoch of its own, unless a server waits for an
    answer that only this one can take.
    """
    is_known = incoming.method == methods.THREAD_STARTED and incoming.thread_id in session.thread_rows
    is_whole = _begins_a_whole_past(incoming) or (incoming.is_backfill and is_known)
    if not (is_whole and session.head.missing and session.head.missing.is_beginning):
        return False
    return not any(request.state == "waiting" for request in session.requests_by_rpc_id.values())


def fold_cached_delta(state: FolderState, record: Record) -> Outcome | None:
    """Take the short way for a delta that goes on with the one before it. If this gives None, nothing changed."""
    session = state.sessions.get(record.session or "") if state.settings.deltas else None
    if not (session and type(delta_cache := session.memo) is DeltaCache):
        return None
    if not is_surely_its_own(session, record, delta_cache):
        return None
    if (delta := delta_cache.next_delta(record, state.settings)) is None:
        return None
    if state.is_redelivery(session, record):
        return state.ignored(session.id, delta.method, REDELIVERY)
    state.note_arrival(session, record)
    state.output.counts["records", "emitted"] += 1
    seq = session.head.seq
    event = Activity(
        session=session.id,
        epoch=session.head.epoch,
        seq=seq["activity"],
        time_ms=record.timestamp_ms if delta.emitted_at_ms is None else delta.emitted_at_ms,
        method=delta.method,
        params=delta.params,
        timeline=delta_cache.timeline,
    )
    seq["activity"] += 1
    return Outcome(session.id, delta.method, "emitted", [PASSED_ON], [("activity", event)])


def _fold_aside(
    state: FolderState, stored: Session | None, session_id: str, record: Record, incoming: Incoming
) -> Outcome:
    """Fold a record that takes no sequence and begins no epoch."""
    state.output.begin(record.timestamp_ms)
    if incoming.method == methods.LABELS:
        return _label(state, session_id, record, incoming.params.labels)
    if incoming.method == methods.SESSION_ERASED:
        labels = incoming.params.labels or record.labels or {}  # An owner's own request is about its own part.
        erase(state, stored, session_id, record, ErasureScope(labels, incoming.params.epochs) if labels else None)
    elif stored and delete_thread(stored, incoming.params.thread_id):
        erase(state, stored, session_id, record, ErasureScope(stored.head.labels, [], at_most=True))
    return state.outcome(session_id, incoming.method, state.output.verdict())


def _label(state: FolderState, session_id: str, record: Record, labels: dict[str, str]) -> Outcome:
    """Add labels to a session, which has the same public ids with them or without."""
    if (session := state.sessions.get(session_id)) is None:
        session = state.sessions[session_id] = Session(session_id, Head(""), {}, state.output)
    session.head.seen_ms = state.seen_ms(session.head.seen_ms, record)
    is_named = is_named_by(session, labels)
    # A connection that opens with this message, and has no header, is binding the thread that comes next.
    is_binding = not record.labels and record.connection is not None and record.connection not in session.connections
    sender = Sender(labels, record.connection, is_labelling=not is_binding)
    is_own = bool(record.labels) or state.owners.session_for(session_id, sender) == session_id
    add_labels(session, record.labels or {})
    if defect := why_not_its_labels(session, labels):
        add_dead_letter(state, record, defect)
    elif is_own:
        add_labels(session, labels)
    if not record.labels:
        is_anothers = defect.reason == "label_conflict" if defect else not is_own
        note_claim(session, record.connection, labels if is_anothers else None)
        if is_own and is_named and not defect:
            note_member(session, record.connection, {})
    return state.outcome(session_id, methods.LABELS, "rejected" if defect else state.output.verdict())


def is_surely_its_own(session: Session, record: Record, message: Read | DeltaCache) -> bool:
    """Whether a record needs no search for its owner."""
    head = session.head
    if record.labels:
        return session.is_open and record.labels == session.accepted_labels
    is_alone = not (head.diverted or head.labels)
    return session.is_open and not head.claims and (is_alone or _is_member(session, record, message))


def _is_member(session: Session, record: Record, message: Read | DeltaCache) -> bool:
    if isinstance(message, DeltaCache):  # It is of the thread and the connection that came just before.
        return True
    is_admitted = session.head.first_labels == {} or (record.connection, {}) in session.head.members
    return is_admitted and isinstance(message, Incoming) and message.thread_id in session.thread_rows
