"""Telling consumers that a session is over."""

from itemfold.core.model.session import Session
from itemfold.wire.events import CLOSED_METHOD, Activity, CloseReason, SessionClosed, Topic

_TOLD_OF_EVERY_CLOSE: tuple[Topic, ...] = ("items", "identities")


def announce_close(session: Session, reason: CloseReason) -> None:
    head = session.head
    session.emit("activity", Activity(method=CLOSED_METHOD, params={"reason": reason}))
    for topic in _TOLD_OF_EVERY_CLOSE:
        event = SessionClosed(reason=reason, session_echoes=head.echoes, session_saved_bytes=head.saved_bytes)
        session.emit(topic, event)
