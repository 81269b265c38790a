"""A session's index: ids and digests, never payloads. It lasts as long as the session.

Rows are stored by position, so a field is only ever added last, with a default. Each has its own number
in the index as `row`, and refers to others by theirs.
"""

from typing import Literal

from msgspec import Struct

from itemfold.core.copies import Kind
from itemfold.wire.events import ItemClass


class Row(Struct, array_like=True, tag_field="tag", gc=False):
    row: int


class Entry(Row, tag=0):
    """A distinct item. Its position is None unless it is in its timeline's history now."""

    timeline: str
    position: int | None
    item_class: ItemClass
    kind: Kind
    type: str
    public_id: str
    provider_id: str | None
    public_call_id: str | None
    call_id: str | None
    digest: bytes
    strippable: tuple[str, ...]
    blanks: int
    stamp: int
    turn: int | None
    response_id: str | None
    thread: int | None
    """The thread in which it arrived live."""
    stated: bool
    """Whether `harness/item` gave it."""
    revision: int = 0


class ThreadRow(Row, tag=1):
    provider_id: str
    public_id: str | None = None
    timeline: str | None = None
    """None while the thread has only been mentioned."""
    parent_timeline: str | None = None
    model: str | None = None
    fresh: bool = True
    """It has had no turn and no replay, so a replay now would be a rebuild."""
    last_position: int = -1
    total_tokens: int | None = None


class TurnRow(Row, tag=2):
    thread: int
    provider_id: str
    public_id: str | None = None
    position: int | None = None
    """Where its items begin. None before it opens, and once that place is gone."""
    completed: bool = False


class Link(Row, tag=3):
    """The public id behind an id that `item/*` messages use in one turn."""

    turn: int
    provider_id: str
    public_id: str
    type: str
    signature: bytes | None
    stage: Literal["mentioned", "started", "completed"]


RequestState = Literal["waiting", "resolved", "already_answered", "answered_directly", "turn_ended", "thread_ended"]


class Request(Row, tag=4):
    """A server request about a call. It is `resolved` when the server moved on, whoever answered."""

    turn: int
    rpc_id: int | str
    connection: str | None
    method: str
    public_call_id: str
    call_id: str
    state: RequestState = "waiting"


class ConnectionRow(Row, tag=5):
    name: str
    highest: int
    gaps: list[tuple[int, int]]
    """The latest ranges of sequences below the highest that have not been seen, each from and up to."""


AnyRow = Entry | ThreadRow | TurnRow | Link | Request | ConnectionRow
