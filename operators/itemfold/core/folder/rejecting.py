"""What becomes of a record that cannot be used: a dead letter, and a mark on the history that it was for."""

from msgspec.structs import replace

from itemfold.core import dead_letters
from itemfold.core.codex.reading import (
    has_usable_headers,
)
from itemfold.core.delivery import missing_records
from itemfold.core.folder.state import REDELIVERY, FolderState
from itemfold.core.lifecycle import threads
from itemfold.core.model.outcome import Outcome
from itemfold.core.model.session import Session
from itemfold.wire.records import Defect, OrderSensitivity, Record


def reject(state: FolderState, stored: Session | None, record: Record, defect: Defect) -> Outcome:
    damage, defect = dead_letters.damage(record), dead_letters.as_publisher_says(record) or defect
    if not has_usable_headers(record):
        record = replace(record, connection=None, sequence=None)
    session = stored if stored and stored.head.epoch else None
    if session and state.is_redelivery(session, record):
        return state.ignored(record.session, None, REDELIVERY)
    state.output.begin(record.timestamp_ms)
    if session:
        session.memo = None
    add_dead_letter(state, record, defect)
    if record.session and (session or damage or record.previous):
        current = session or state.new_session(record.session, record, stored)
        missing_records.check_previous(current, record, lambda: OrderSensitivity.ANYWHERE)
        thread = dead_letters.thread_named_in(record) if damage else None
        if damage and thread is None and dead_letters.is_loss_marker(record):
            current.mark_all_incomplete(damage)
        elif damage:
            for timeline in threads.timelines_of(current, thread):
                current.mark_incomplete(timeline, damage)
        if session or state.open_unless_stray(current, record.previous is not None):
            state.note_arrival(current, record)
    return state.outcome(record.session, None, "rejected")


def give_up(state: FolderState, session: Session, record: Record, failure: Defect, *, is_new: bool) -> Outcome:
    state.output.rules.clear()
    add_dead_letter(state, record, failure)
    session.mark_all_incomplete("dead_letter")
    if is_new:
        state.open(session)
    state.note_arrival(session, record)
    return state.outcome(session.id, None, "rejected")


def add_dead_letter(state: FolderState, record: Record, defect: Defect) -> None:
    state.output.counts["dead_letters", defect.reason] += 1
    state.output.rules.append(f"{defect.reason}: {defect.detail}")
    letter = dead_letters.dead_letter(record, record.session or None, defect, state.settings.max_event_bytes)
    state.output.events.append(("dead-letters", letter))
