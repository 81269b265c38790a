"""Keeping apart the conversations of owners who use one session id.

The first owner has the id. A record joins its session only if something shows it to be that owner's: a thread that the
session has, or labels that name the owner. Any other goes to a diverted session, and keeps going there for as long as
that is open. A session that has diverted others leaves a stub when it closes, to say so.
"""

from typing import NamedTuple

from msgspec.structs import replace

from itemfold.core.lifecycle.labels import add_labels, why_not_its_labels
from itemfold.core.model.open_work import Claim, Head, push
from itemfold.core.model.outcome import Output
from itemfold.core.model.session import Session, Sessions
from itemfold.wire.labels import names_the_owner
from itemfold.wire.session_ids import diverted_id, requested_id

MAX_MEMBERS = 16


class Sender(NamedTuple):
    """What a record shows of whose it is."""

    labels: dict[str, str]
    connection: str | None
    threads: tuple[str, ...] = ()
    """Its thread, and any that the thread was forked or spawned from."""
    is_labelling: bool = False

    @property
    def speaks_to_the_id(self) -> bool:
        """Whether it is about whichever session has the id, as a backend's result, close or new label is."""
        return self.is_labelling or not (self.labels or self.threads)


def is_named_by(session: Session, labels: dict[str, str]) -> bool:
    """Whether these labels alone show a record to be the owner's."""
    head = session.head
    if not head.epoch:
        return not head.labels or names_the_owner(labels, {}, head.labels)
    return names_the_owner(labels, head.labels if head.first_labels is None else head.first_labels, head.labels)


def _has_thread(session: Session, sender: Sender) -> bool:
    return any(thread in session.thread_rows for thread in sender.threads)


def _is_owner(session: Session, sender: Sender) -> bool:
    if (sender.connection, sender.labels) in session.head.members:
        return True
    if not sender.labels and session.head.first_labels is None and sender.connection in session.connections:
        return True
    return bool(sender.labels or sender.threads) and is_named_by(session, sender.labels)


def _has_connection(session: Session, sender: Sender) -> bool:
    return sender.speaks_to_the_id and sender.connection in session.connections


class Owners:
    def __init__(self, sessions: Sessions, output: Output) -> None:
        self._sessions, self._output = sessions, output

    def session_for(self, session_id: str, sender: Sender) -> str:
        """Return the id of the session that a record with this key belongs to."""
        while session := self._sessions.get(session_id):
            own = [each for each in (*self._diverted(session, sender), session) if _may_be_its(each, sender)]
            for shows_it in (_has_thread, _is_owner, _has_connection):
                if found := next((each for each in own if shows_it(each, sender)), None):
                    return found.id
            if session in own and sender.speaks_to_the_id:
                break
            session_id = diverted_id(session_id, sender.labels)
        return session_id

    def _diverted(self, first: Session, sender: Sender) -> list[Session]:
        """Return the sessions that were diverted by these labels, or by some of them."""
        if not first.head.diverted:
            return []
        fewer = (labels for labels in first.head.diverted_labels if labels.items() < sender.labels.items())
        found = (self._sessions.get(diverted_id(first.id, labels)) for labels in (sender.labels, *fewer))
        return [session for session in found if session and session.head.is_diverted]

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
            first.accepted_labels = None
            push(first.head.diverted_labels, labels)
        self._output.counts["diverted_sessions",] += 1
        return True

    def forget(self, session: Session, now_ms: int) -> None:
        """Delete a session's state, but for what the sessions that it diverted still need."""
        head = session.head
        del self._sessions[session.id]
        if head.diverted:
            stub = replace(stub_of(head), seen_ms=now_ms, labels={}, first_labels=None, members=[])
            self._sessions[session.id] = Session(session.id, stub, {}, self._output)
        elif head.is_diverted and (first := self._sessions.get(requested_id(session.id))):
            first.head.diverted -= 1
            others = first.head.diverted_labels
            others[:] = [labels for labels in others if diverted_id(first.id, labels) != session.id]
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
    stub.diverted, stub.diverted_labels, stub.is_diverted = head.diverted, head.diverted_labels, head.is_diverted
    stub.first_labels, stub.members = head.first_labels, head.members
    return stub


def _may_be_its(session: Session, sender: Sender) -> bool:
    return why_not_its_labels(session, sender.labels) is None


def note_member(session: Session, connection: str | None, labels: dict[str, str]) -> None:
    """Remember that a connection's records with these labels are the owner's, though the labels do not say so."""
    if (connection, labels) not in session.head.members:
        session.head.members = [*session.head.members, (connection, labels)][-MAX_MEMBERS:]


def note_claim(session: Session, connection: str | None, refused: dict[str, str] | None) -> None:
    """Remember a connection's latest `harness/labels`, if they were refused as another owner's."""
    claims = session.head.claims = [
        Claim(claim.connection, claim.labels, claim.is_latest and claim.connection != connection)
        for claim in session.head.claims
        if (claim.connection, claim.labels) != (connection, refused)
    ]
    if refused and (connection or session.head.epoch):
        push(claims, Claim(connection, refused, is_latest=True))
