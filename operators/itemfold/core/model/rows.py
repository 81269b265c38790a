"""A session's index: ids and digests, never payloads. It lasts as long as the session.

Rows are stored by position, so a field is only ever added last, with a default. Any other change, or one to how
digests are made, needs a new format, a migration and a fixture in tests/state. Each has its own number
in the index as `row`, and refers to others by theirs. They are frozen: `Session.change` changes and saves one.
"""

from typing import Literal

from msgspec import Struct

from itemfold.core.item.incoming import Kind
from itemfold.wire.codex import answers, methods, views
from itemfold.wire.events import ItemClass, Usage
from itemfold.wire.positions import BACKFILL_CONNECTION


class Row(Struct, frozen=True, array_like=True, omit_defaults=True, tag_field="tag", gc=False):
    row: int


class ItemRow(Row, tag=0, frozen=True):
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
    metadata_checksum: int
    turn: int | None
    response_id: str | None
    thread: int | None
    """The thread in which it arrived live."""
    harness_supplied: bool
    """Whether `harness/item` gave it."""
    revision: int = 0
    step: int | None = None
    """Its index in its turn, once it has come from a rollout."""
    rollout_only: bool = False
    """It came from a rollout, and has not been seen live."""
    instructs: bool = False
    """It is a developer or system message."""
    typed: bool = False
    """It reads like context, but a person typed it."""
    stands_for: int | None = None
    """Set if only a compaction's result holds it: how many of the timeline's items a replay has passed with it."""
    pause: int | None = None
    """Outside any turn: the turn after which a rollout first had it, or the thread that was rebuilt with it."""
    follows: int | None = None
    """The entry that its server sent before it."""
    follows_in_rollout: int | None = None
    """The entry before it in a rollout that another server loaded. It differs if two servers wrote that file."""
    is_placed_by_harness: bool = False
    """It is part of a replacement, or a replay had it ahead of known items and it could only be added after them."""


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
    has_rollout: bool = False
    """Something of it has come from a rollout."""
    replaced: bool = False
    """Its timeline was replaced after it had begun."""
    reverted_early: bool = False
    """A revert has taken effect at its reply, ahead of its `thread/reverted`."""
    deleted: bool = False
    rebuilt: bool = False
    """It began with a replay, so it goes on with its timeline's conversation."""
    stands_in: bool = False
    """The row is for the turns that the thread has on one superseded branch. Its first row is for all others."""
    origin: int | None = None
    """The last entry that such a branch inherits."""
    writer: int | None = None
    """The writer whose settings the row has."""
    is_ahead: bool = False
    """A backfill has given more of it than the wire, which may yet come to the same injections and cuts."""
    opening_end: int | None = None
    """The last entry that it had before its first turn."""
    lacks_past: str | None = None
    """The session first met it at this turn, and has nothing of it from before."""
    may_inherit: bool = False
    """It is a sub-agent of a kind that can begin with its parent's items, and no rollout has said if it did."""
    title: int = 0
    """A checksum of the name that a person gave it."""
    inherits: bool = False
    """It is a fork, and its timeline began with its source's items."""

    @property
    def name(self) -> str:
        """What the rules find it by."""
        return f"{self.provider_id}\0{self.row}" if self.stands_in else self.provider_id


class TurnRow(Row, tag=2, frozen=True):
    thread: int
    provider_id: str
    public_id: str | None = None
    position: int | None = None
    """Where its items begin. None before it opens, and once that place is gone."""
    completed: bool = False
    responses: bytes | None = None
    """A mark for each response that has been counted. None only until state/migrations.py has seen it."""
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
    rollout_only: bool = False
    """It came from a rollout, and has not been seen live."""
    rollout_items: int = 0
    """How many items have come from a rollout, with none left out, of it and of the pause after it."""
    whole: bool = False
    """All of it has come from a rollout."""
    rollout_only_responses: bytes = b""
    counted_unmarked: int = 0
    """How many of its first responses were counted with no mark."""
    out_of_order: bool = False
    rollout_only_cut: bool = False
    """A backfill took the history back to before this turn, and the wire has not."""
    after: int | None = None
    """The turn before it in its thread's rollout."""
    after_items: int | None = None
    """How many items of that turn the rollout has."""
    started_ms: int | None = None
    presumed_dead: bool = False
    """It was ended as interrupted without its own server's word, and may go on."""
    cut_off: bool = False
    """Another writer has gone on from it, so whatever more it says belongs on a branch."""
    reported: Usage | None = None
    """What its ends so far have reported, if it may end again."""
    counters: tuple[bool, int | None] = (False, None)
    """Its `usage_counted` and `total_tokens`, likewise."""
    writer: int | None = None
    """Whose wire began it."""
    alias: str | None = None
    """Its other id, if its rollout has been migrated."""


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


ThreadSettings = tuple[str | None, str | None, str | None, Source, int | None]
"""A thread's model, tier, tier for the next turn, source and total tokens."""
NOTHING = -1
"""In place of an entry: the start of a timeline."""
CUT = -1
"""In place of a number of items: the turn was taken back."""


class WriterRow(Row, tag=6, frozen=True):
    """One server's hold on a thread, from the moment that it opened it."""

    thread: int
    connection: str | None
    rank: int
    """Its place among the writers, in the order of their records."""
    writes_as: int
    """The thread's row, or a stand-in."""
    opened_ms: int | None = None
    """By the publisher's clock."""
    server_ms: int | None = None
    """By the server's clock, at its first message that has a time."""
    holds: str | None = None
    """The timeline that it is the writer of."""
    lost: bool = False
    """A later writer has the thread's timeline."""
    last_entry: int | None = None
    """The last that its model saw, once others have written. It can be NOTHING."""
    loaded: tuple[str, int, int | None] | None = None
    """Where the rollout that it loaded ends: a turn's id, its run, and a number of its items, None for all, or CUT."""
    settings: ThreadSettings | None = None
    """Its own, while the thread's row has another writer's."""
    has_injected: bool = False
    """Its requests to inject are captured, so their echoes say nothing new."""
    last_sent: int | None = None
    """The last entry that its own records have shown its model to have seen. The head can have a later one."""
    began_by: Literal["start", "catch_up"] | None = None
    """Whether it started the thread, or loaded it from a rollout, if its records show either."""
    total_tokens: int | None = None
    """The thread's total in its server's last report."""
    settled: int | None = None
    """Its timeline has the order of its rollout up to this turn, so the next resume need look no further back."""

    @property
    def is_rollout(self) -> bool:
        """Whether it stands for whoever wrote the thread's rollout, unseen by any tap."""
        return self.connection is not None and self.connection.startswith(BACKFILL_CONNECTION)


class ChunkRow(Row, tag=7, frozen=True):
    """A chunk of a rollout that a backfill has sent, and would send again."""

    checksum: bytes


AnyRow = ItemRow | ThreadRow | TurnRow | Link | Request | ConnectionRow | WriterRow | ChunkRow
