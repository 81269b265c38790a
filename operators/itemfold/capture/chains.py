"""Each record names the one before it of the same owner, so that the operator can see when one is missing."""

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct

from itemfold.capture.owners import Owner
from itemfold.capture.sent import SentMark
from itemfold.wire.codex import methods
from itemfold.wire.records import NO_PREVIOUS, Record

Link = tuple[str, int]
"""A record's connection and sequence."""
Role = Literal["link", "aside", "end"]
"""A record's place in its chain. The next record names a `link`, passes over an `aside`, and names none after `end`."""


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


def link_up(
    batch: list[Outgoing], latest: Callable[[Owner], Link | None], owners_of: Callable[[str], Iterable[Owner]]
) -> dict[Owner, Link | None]:
    """Set each record's `previous`, and return the links that the next records of their owners are to name.

    `latest` gives an owner's link before this batch, and `owners_of` all who have one under a session's id.
    """
    links: dict[Owner, Link | None] = {}
    for each in batch:
        owner, record = each.owner, each.record
        assert record.connection is not None and record.sequence is not None
        link = links[owner] = links[owner] if owner in links else latest(owner)
        if record.session:
            record.previous = f"{link[1]}@{link[0]}".removesuffix(f"@{record.connection}") if link else NO_PREVIOUS
        if each.role == "link":
            links[owner] = record.connection, record.sequence
        elif each.role == "end":
            links |= dict.fromkeys(filter(owner.shares_session_with, {*links, *owners_of(owner.session)}))
    return links
