"""Erasing a session, and what becomes of the records that it goes on to send."""

from msgspec.structs import replace

from itemfold.core.codex import meter
from itemfold.core.codex.dispatch import apply_rule
from itemfold.core.codex.reading import (
    Incoming,
    Read,
)
from itemfold.core.delivery.tombstones import Tombstone, has_stored_blobs, meter_id
from itemfold.core.folder.state import FolderState
from itemfold.core.lifecycle.closing import announce_close
from itemfold.core.model.outcome import Outcome
from itemfold.core.model.session import Session
from itemfold.wire.events import ErasureScope
from itemfold.wire.records import Record


def erase(
    state: FolderState, stored: Session | None, session_id: str, record: Record, only: ErasureScope | None
) -> None:
    """Erase what one owner has under a session id or, with no scope, all that is there."""
    erased = stored if stored and (only is None or only.covers(stored.head.epoch, stored.head.labels)) else None
    if erased and erased.is_open:
        running = meter.running_turns(erased)
        state.close(erased, "erased", only and replace(only, epochs=sorted({*only.epochs, erased.head.epoch})))
        if erased.thread_rows:
            with state.output.uncounted():
                meter.hand_over(erased, running, _meter(state, session_id, record))
    else:
        if erased:
            state.close(erased, "erased")
        _announce_erasure(state, session_id, record, only)
        state.output.counts["sessions_closed", "erased"] += 1
    state.tombstones.add(session_id, only, max(record.timestamp_ms or 0, state.time.now_ms))


def _announce_erasure(state: FolderState, session_id: str, record: Record, only: ErasureScope | None) -> None:
    announce_close(state.new_session(session_id, replace(record, labels=None)), "erased", only)


def tombstone_for(
    state: FolderState, requested: str, labels: dict[str, str], session_id: str | None = None
) -> Tombstone | None:
    if not state.tombstones.any:
        return None
    session = state.sessions.get(session_id or requested)
    is_open = bool(session and (session.head.epoch or session.head.labels))
    if session and is_open and labels.items() <= session.head.labels.items():
        return None
    return state.tombstones.refusing(requested, labels, is_open=is_open or session_id not in (None, requested))


def fold_erased(state: FolderState, record: Record, incoming: Read, tombstone: Tombstone) -> Outcome:
    """Drop a record of an erased session, but for its usage."""
    session_id = record.session or ""
    if isinstance(incoming, Incoming) and (counted := meter.without_content(incoming)):
        _fold_metered(state, session_id, record, counted)
    else:
        state.output.begin(record.timestamp_ms)
    state.output.counts["erased_records",] += 1
    state.output.rules[:] = ["its session is erased"]
    if has_stored_blobs(record.value):
        _announce_erasure(state, session_id, record, None if tombstone.is_for_all else ErasureScope({}, []))
    return state.outcome(session_id, None, "emitted" if state.output.events else "ignored")


def _meter(state: FolderState, session_id: str, record: Record) -> Session:
    name = meter_id(session_id)
    if (session := state.sessions.get(name)) is None:
        session = state.sessions[name] = state.new_session(name, replace(record, labels=None))
    session.head.seen_ms = state.seen_ms(session.head.seen_ms, record)
    return session


def _fold_metered(state: FolderState, session_id: str, record: Record, incoming: Incoming) -> None:
    session, output = _meter(state, session_id, record), state.output
    state.begin(record, incoming)
    with output.uncounted():
        if not state.is_redelivery(session, record) and not state.attempt(session, apply_rule, incoming):
            meter.end_counted_responses(session)
            state.note_arrival(session, record)
    output.events = meter.metered(session, output.events, session_id, record.labels or {})
