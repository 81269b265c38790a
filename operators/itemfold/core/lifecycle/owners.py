"""Keeping apart the conversations of owners who use one session id.

The first owner has the id. Records whose labels conflict with that session's go to a diverted session, and keep going
there for as long as it is open. A session that has diverted others leaves a stub when it closes, to say so.
"""

from itemfold.core.lifecycle.labels import add_labels, why_not_its_labels
from itemfold.core.model.open_work import Claim, Head, push
from itemfold.core.model.outcome import Output
from itemfold.core.model.session import Session, Sessions
from itemfold.wire.session_ids import diverted_id, requested_id


class Owners:
    def __init__(self, sessions: Sessions, output: Output) -> None:
        self._sessions, self._output = sessions, output

    def session_for(self, session_id: str, labels: dict[str, str]) -> str:
        """Return the id of the session that records with this key and these labels belong to."""
        while session := self._sessions.get(session_id):
            own = self._sessions.get(diverted_id(session_id, labels)) if session.head.diverted else None
            if not ((own and own.head.is_diverted) or why_not_its_labels(session, labels)):
                break
            session_id = diverted_id(session_id, labels)
        return session_id

    def divert(self, session_id: str, labels: dict[str, str], now_ms: int) -> bool:
        """Keep a place for this diverted session, and return whether it is new."""
        session = self._sessions.get(session_id)
        if session and session.head.is_diverted:
            return False
        if session is None:
            session = self._sessions[session_id] = Session(session_id, Head("", now_ms), {}, self._output)
            add_labels(session, labels)
        session.head.is_diverted = True
        if first := self._sessions.get(requested_id(session_id)):
            first.head.diverted += 1
        self._output.counts["diverted_sessions",] += 1
        return True

    def forget(self, session: Session, now_ms: int) -> None:
        """Delete a session's state, but for what the sessions that it diverted still need."""
        head = session.head
        del self._sessions[session.id]
        if head.diverted:
            stub = Head("", now_ms, diverted=head.diverted, claims=head.claims, is_diverted=head.is_diverted)
            self._sessions[session.id] = Session(session.id, stub, {}, self._output)
        elif head.is_diverted and (first := self._sessions.get(requested_id(session.id))):
            first.head.diverted -= 1
            if not (first.head.epoch or first.head.labels):
                self.forget(first, first.head.seen_ms)

    def claimed_labels(self, session: Session, connection: str | None, thread: str | None) -> dict[str, str] | None:
        """Find whose a record without labels is, from the `harness/labels` of its connection that were refused.

        A thread stays where it is known. A new one belongs to the labels that its connection gave last.
        """
        if thread in session.thread_rows or not (thread or connection):
            return None
        claims = [claim for claim in session.head.claims if claim.connection == connection]
        for claim in claims:
            other = self._sessions.get(diverted_id(session.id, claim.labels))
            if other and (thread in other.thread_rows if thread else claim.is_latest):
                return claim.labels
        return next((claim.labels for claim in claims if claim.is_latest and thread), None)


def stub_of(head: Head) -> Head:
    """Return a head with no epoch, and with all that this one knows of its owner and of others."""
    stub = Head("", head.seen_ms, labels=head.labels, claims=head.claims)
    stub.diverted, stub.is_diverted = head.diverted, head.is_diverted
    return stub


def note_claim(session: Session, connection: str | None, refused: dict[str, str] | None) -> None:
    """Remember a connection's latest `harness/labels`, if they were refused as another owner's."""
    claims = session.head.claims = [
        Claim(claim.connection, claim.labels, claim.is_latest and claim.connection != connection)
        for claim in session.head.claims
        if (claim.connection, claim.labels) != (connection, refused)
    ]
    if refused and (connection or session.head.epoch):
        push(claims, Claim(connection, refused, is_latest=True))
