"""Each record names the one before it of the same owner, so that the operator can see when one is missing."""

from typing import Literal

from msgspec import Struct

from itemfold.capture.owners import Owner
from itemfold.capture.sent import SentMark
from itemfold.wire.codex import methods
from itemfold.wire.records import NO_PREVIOUS, Record

Link = tuple[str, int]
"""A record's connection and sequence."""
Role = Literal["link", "aside", "end"]
"""Whether the next record names this one, names the same one as it does, or names none."""


class Outgoing(Struct):
    """A record on its way into a sink."""

    owner: Owner
    record: Record
    role: Role
    thread: str | None = None
    mark: SentMark | None = None
    """How much of the thread's rollout is sent once this record is."""


def role_of(method: str | None) -> Role:
    return "end" if method == methods.SESSION_CLOSED else "link" if methods.is_link(method) else "aside"


def chain(record: Record, role: Role, link: Link | None) -> Link | None:
    """Set the record's `previous`, and return the link for the next."""
    assert record.connection is not None and record.sequence is not None
    if record.session and link is None:
        record.previous = NO_PREVIOUS
    elif record.session and link:
        record.previous = str(link[1]) if link[0] == record.connection else f"{link[1]}@{link[0]}"
    return link if role == "aside" else (record.connection, record.sequence) if role == "link" else None
