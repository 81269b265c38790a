"""Each record names the one before it of the same owner, so that the operator can see when one is missing."""

from typing import Literal

from itemfold.wire.codex import methods
from itemfold.wire.records import NO_PREVIOUS, Record

Link = tuple[str, int]
"""A record's connection and sequence."""
Role = Literal["link", "aside", "end"]
"""Whether the next record names these, names the same one as they do, or names none."""


def role_of(method: str | None) -> Role:
    return "end" if method == methods.SESSION_CLOSED else "link" if methods.is_link(method) else "aside"


def chain(records: list[Record], role: Role, link: Link | None) -> Link | None:
    """Set their `previous`, and return the link for the next."""
    for record in records:
        assert record.connection is not None and record.sequence is not None
        if record.session and link is None:
            record.previous = NO_PREVIOUS
        elif record.session and link:
            record.previous = str(link[1]) if link[0] == record.connection else f"{link[1]}@{link[0]}"
        if role != "aside":
            link = (record.connection, record.sequence) if role == "link" else None
    return link
