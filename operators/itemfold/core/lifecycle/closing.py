"""When a session is over, and telling consumers so."""

from msgspec import UNSET, to_builtins

from itemfold.core.model.session import Session
from itemfold.wire.events import CLOSED_METHOD, Activity, CloseReason, ErasureScope, SessionClosed, Topic

_TOLD_OF_EVERY_CLOSE: tuple[Topic, ...] = ("items", "identities")
_TOLD_OF_AN_ERASURE: tuple[Topic, ...] = (*_TOLD_OF_EVERY_CLOSE, "results", "dead-letters")
_LATEST_CONNECTIONS = 8


def announce_close(session: Session, reason: CloseReason, only: ErasureScope | None = None) -> None:
    head, scope = session.head, {"only": to_builtins(only)} if only else {}
    session.emit("activity", Activity(method=CLOSED_METHOD, params={"reason": reason, **scope}))
    for topic in _TOLD_OF_AN_ERASURE if reason == "erased" else _TOLD_OF_EVERY_CLOSE:
        head.seq.setdefault(topic, 0)
        event = SessionClosed(reason=reason, session_echoes=head.echoes, session_saved_bytes=head.saved_bytes)
        event.only = only or UNSET
        if topic == "items" and reason != "erased":
            event.last_sequences = _last_sequences(session) or UNSET
        session.emit(topic, event)


def _last_sequences(session: Session) -> dict[str, int]:
    """Return where the latest connections stand, but for those whose servers have lost all that they wrote."""
    found = {}
    for row in list(session.connections.values())[-_LATEST_CONNECTIONS:]:
        writers = session.writers_of.get(row.name, ())
        if not any(writer.lost for writer in writers) or any(writer.holds and not writer.lost for writer in writers):
            found[row.name] = row.highest
    return found


def delete_thread(session: Session, provider_id: str) -> bool:
    """Return whether it was the last. An inline reviewer is known by its turn's id, and is no thread to Codex."""
    if (row := session.thread_rows.get(provider_id)) is None or row.timeline is None:
        return False
    session.change(row, deleted=True)
    placed = (row for row in session.thread_rows.values() if row.timeline and not row.stands_in)
    return all(row.deleted or (row.row, row.provider_id) in session.turn_rows for row in placed)
