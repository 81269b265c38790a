"""A session's index: ids and digests, never payloads. It lasts as long as the session.

Rows are stored by position, so a field is only ever added last, with a default. Any other change, or one to how
digests are made, needs a new format, a migration and a fixture in tests/state. Each has its own number
in the index as `row`, and refers to others by theirs. They are frozen: `Session.change` changes and saves one.
"""

from typing import Literal

from msgspec import Struct

from itemfold.core.item.copy import Kind
from itemfold.wire.codex import answers, methods, views
from itemfold.wire.events import ItemClass, Usage


class Row(Struct, frozen=True, array_like=True, omit_defaults=True, tag_field="tag", gc=False):
    row: int


class Entry(Row, tag=0, frozen=True):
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
    step: int | None = None
    """Its index in its turn, once a rollout has told it."""
    unheard: bool = False
    """A rollout told it, and the wire has not."""
    instructs: bool = False
    """It is a developer or system message."""
    typed: bool = False
    """It reads like context, but a person typed it."""
    stands_for: int | None = None
    """Set if only a compaction's result holds it: how many of the timeline's items a replay has passed with it."""


Source = Literal["wire", "rollout", "nowhere"]
"""Where a thread's items are expected from."""


class ThreadRow(Row, tag=1, frozen=True):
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
    opening: bool = False
    """It has had no prompt yet."""
    injected: bool = True
    """The wire showed a replay before its first turn. Assumed of a thread that version 0.1 stored."""
    connection: int | None = None
    """A checksum of the connection on which it was last opened."""
    service_tier: str | None = None
    tier_for_next_turn: str | None = None
    source: Source = "wire"
    told: bool = False
    """A rollout has told something of it."""
    replaced: bool = False
    """Its timeline was replaced after it had begun."""
    reverted_early: bool = False
    """A revert has taken effect at its reply, ahead of its `thread/reverted`."""
    deleted: bool = False


class TurnRow(Row, tag=2, frozen=True):
    thread: int
    provider_id: str
    public_id: str | None = None
    position: int | None = None
    """Where its items begin. None before it opens, and once that place is gone."""
    completed: bool = False
    responses: bytes | None = None
    """A mark for each response that has been counted. None in a turn that version 0.1 stored."""
    injected: bool = True
    """The wire showed a replay between this turn and the next."""
    gap: bool = False
    """Its items are known to be missing."""
    gone: bool = False
    """It was taken back."""
    run: int = 0
    """How many earlier turns of its thread had the same id."""
    usage: Usage | None = None
    """What it had used when it was let go without an end."""
    unheard: bool = False
    """A rollout told of it, and the wire has not."""
    told: int = 0
    """How many items a rollout has told, with none left out, of it and of the pause after it."""
    whole: bool = False
    """A rollout has told all of it."""
    unheard_responses: bytes = b""
    counted_unmarked: int = 0
    """How many responses version 0.1 counted."""
    out_of_order: bool = False
    unheard_cut: bool = False
    """A backfill took the history back to before this turn, and the wire has not."""
    after: int | None = None


class Link(Row, tag=3, frozen=True):
    """The public id behind an id that `item/*` messages use in one turn."""

    turn: int
    provider_id: str
    public_id: str
    type: str
    signature: bytes | None
    stage: Literal["mentioned", "started", "completed"]

    @property
    def shows_a_prompt(self) -> bool:
        return self.type == views.PROMPT

    @property
    def shows_a_tool(self) -> bool:
        return self.type in views.TOOLS

    @property
    def shows_a_command(self) -> bool:
        return self.type == views.COMMAND

    @property
    def shows_a_compaction(self) -> bool:
        return self.type == views.COMPACTION

    @property
    def has_a_raw_item(self) -> bool:
        return self.type in views.OF_RAW_ITEMS

    @property
    def item_type(self) -> str | None:
        """The type of the raw item that it shows, if that is no prompt and no call."""
        return views.RAW_TYPES.get(self.type)


RequestState = Literal["waiting", "resolved", "already_answered", "answered_directly", "turn_ended", "thread_ended"]


class Request(Row, tag=4, frozen=True):
    """A server request about a call. It is `resolved` when the server moved on, whoever answered."""

    turn: int
    rpc_id: int | str
    connection: str | None
    method: str
    public_call_id: str
    call_id: str
    state: RequestState = "waiting"

    @property
    def asks_for_an_output(self) -> bool:
        return methods.asks_for_an_output(self.method)

    def takes(self, result: object) -> bool:
        return answers.fits(self.method, result)


class ConnectionRow(Row, tag=5, frozen=True):
    name: str
    highest: int
    gaps: tuple[tuple[int, int], ...]
    """The latest ranges of sequences below the highest that have not been seen, each from and up to."""
    older: tuple[int, int] = (0, 0)
    """The range in which there are older gaps. A table has what was seen there."""


AnyRow = Entry | ThreadRow | TurnRow | Link | Request | ConnectionRow
