"""Finding whose a record is: its key's session, another owner's, or an erased one's."""

from msgspec.structs import replace

from itemfold.core import dead_letters
from itemfold.core.codex.reading import (
    REPLY,
    SESSION_ID_RULE,
    Incoming,
    Read,
    Unused,
    is_session_id,
    labels_of,
)
from itemfold.core.delivery.tombstones import Tombstone
from itemfold.core.folder.applying import fold_into
from itemfold.core.folder.erasing import fold_erased, tombstone_for
from itemfold.core.folder.state import FolderState
from itemfold.core.lifecycle.owners import Sender, is_named_by, note_member
from itemfold.core.model.outcome import Outcome
from itemfold.core.model.session import Session
from itemfold.wire.codex import methods
from itemfold.wire.codex.messages import ThreadOpened, spawned_by
from itemfold.wire.jsontext import BadRecord
from itemfold.wire.labels import labels_message
from itemfold.wire.records import Defect, Record

_DIVERTED = Defect("label_conflict", "another owner has the session id, so this conversation has a session of its own")


def with_a_session(state: FolderState, record: Record, message: Read | Unused) -> tuple[Record, Read | Unused]:
    """Give a record without a key the session that is named after its thread."""
    state.output.counts["keyless_records",] += 1
    thread = None if isinstance(message, Unused) else _thread_of(record, message)
    if isinstance(message, Defect) and not (dead_letters.damage(record) or tombstone_for(state, thread or "", {})):
        thread = None
    if thread is None and isinstance(message, Incoming) and message.method != REPLY:
        message = Defect("no_session", "the record has no key and names no thread")
    return replace(record, session=thread), message


def fold_for_its_owner(state: FolderState, first: Session | None, record: Record, message: Read) -> Outcome:
    """Fold a record into the session of its owner, unless that has been erased. `first` is the one with its key."""
    requested = record.session
    if not (requested and is_session_id(requested)):
        defect = Defect("wrong_shape", SESSION_ID_RULE) if requested else message
        return fold_into(state, None, replace(record, session=None), defect)
    try:
        labels = labels_of(record)
    except BadRecord as error:
        labels, message = {}, error.defect
    if first and not labels:
        labels = state.owners.claimed_labels(first, record.connection, _thread_of(record, message)) or {}
    sender = Sender(labels, record.connection, _threads_of(record, message), _is_labelling(message))
    session_id = state.owners.session_for(requested, sender)
    record = replace(record, session=session_id, labels=labels)
    tombstone = tombstone_for(state, requested, labels, session_id)
    if tombstone and not _is_beyond_an_erasure(message, tombstone, session_id):
        return fold_erased(state, record, message, tombstone)
    if (session := state.sessions.get(session_id)) and not is_named_by(session, labels) and sender.threads:
        note_member(session, record.connection, labels)
    if first and session_id != requested:
        return _fold_diverted(state, first, session_id, record, message)
    if session and session.is_open and not session.head.diverted and is_named_by(session, labels):
        session.accepted_labels = labels if labels.items() <= session.head.labels.items() else None
    return fold_into(state, session, record, message)


def _fold_diverted(state: FolderState, first: Session, session_id: str, record: Record, message: Read) -> Outcome:
    labels = record.labels or {}
    is_new = state.owners.divert(session_id, labels, state.seen_ms(0, record))
    if isinstance(message, Incoming) and _repeats_a_turn_of(first, message):
        record, message = dead_letters.in_place_of_anothers_turn(record)
    outcome = fold_into(state, state.sessions.get(session_id), record, message)
    if is_new:
        state.output.counts["dead_letters", _DIVERTED.reason] += 1
        claim = replace(record, value=labels_message(labels), defect=None)
        letter = dead_letters.dead_letter(claim, session_id, _DIVERTED, state.settings.max_event_bytes)
        outcome.events.append(("dead-letters", letter))
    return outcome


def _thread_of(record: Record, message: Read) -> str | None:
    return (message.thread_id if isinstance(message, Incoming) else dead_letters.thread_named_in(record)) or None


def _threads_of(record: Record, message: Read) -> tuple[str, ...]:
    names = [_thread_of(record, message)]
    if isinstance(message, Incoming) and type(message.params) is ThreadOpened:
        thread = message.params.thread
        names += thread.forked_from_id, thread.parent_thread_id, spawned_by(thread.source)
    return tuple(filter(None, names))


def _is_labelling(message: Read) -> bool:
    return isinstance(message, Incoming) and message.method == methods.LABELS


def _repeats_a_turn_of(session: Session, incoming: Incoming) -> bool:
    """Whether a rollout tells a turn that this session has, as when one owner resumes or forks another's thread."""
    rollout, is_its_thread = incoming.message.rollout, incoming.thread_id in session.thread_rows
    if incoming.method == methods.CHUNK:
        return is_its_thread or (None, incoming.params.turn_id) in session.turn_rows
    return bool(rollout and is_its_thread and (not rollout.turn or (None, rollout.turn) in session.turn_rows))


def _is_beyond_an_erasure(incoming: Read, tombstone: Tombstone, session_id: str) -> bool:
    """Whether a record asks for the erasure again, or has labels which show that another owner has come."""
    if isinstance(incoming, Defect):
        return False
    if incoming.method == methods.LABELS:
        return not tombstone.refuses(session_id, incoming.params.labels, is_open=False)
    return incoming.method == methods.SESSION_ERASED
