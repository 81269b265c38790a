"""What a session keeps only while something is under way. Stored by position, like the index's rows."""

from typing import Literal, TypeVar

from msgspec import Struct, field

from itemfold.wire.events import Usage

MAX_OPEN = 1024
"""The most that any list here holds, which bounds what one event rewrites."""

Value = TypeVar("Value")


def push(values: list[Value], value: Value) -> Value | None:
    """Append, and return the oldest value if it had to make room."""
    values.append(value)
    return values.pop(0) if len(values) > MAX_OPEN else None


class Stored(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class OpenCall(Stored, eq=False):
    """A call without an output. A held one has its copy parked, and `entry` is the call that it repeats."""

    call_id: str
    entry: int
    response_id: str | None = None
    parked: int | None = None
    has_view: bool = False


class Turn(Stored):
    row: int
    announced: bool = False
    """Whether `turn/started` opened it, and not merely one of its events."""
    model: str | None = None
    response_id: str | None = None
    response_usage: Usage | None = None
    last_provider_response_id: str | None = None
    after_output: bool = False
    usage: Usage | None = None
    usage_counted: bool = False
    """The next `thread/tokenUsage/updated` repeats what `rawResponse/completed` has said."""
    total_tokens: int | None = None
    compacting: bool = False
    has_raw_items: bool = False
    calls: list[OpenCall] = field(default_factory=list)
    prompts: list[tuple[int, int]] = field(default_factory=list)
    """User messages that came raw and are not shown yet, each with a checksum of its text."""
    awaiting_items: list[int] = field(default_factory=list)
    """Links whose raw item has not come."""
    waiting: list[int] = field(default_factory=list)
    prompted: bool = False
    response_repeat: int = 0
    """How many earlier responses of the turn had the usage of the open one."""
    service_tier: str | None = None
    followed: bool = False
    """A tap reads its items and usage from the rollout."""
    reported_usage: list[Usage] = field(default_factory=list)
    """What the wire says of a followed turn, in case its rollout fails."""
    awaiting_views: list[int] = field(default_factory=list)
    """Items with no id that came ahead of their views."""
    notes: list[int] = field(default_factory=list)
    """Checksums of the notes that hooks have added, other than at the start of a session."""
    after_start_hook: bool | None = None
    """Whether the latest hook ran at the start of a session. None before any hook."""
    compactions: int | None = None
    """How many the wire has shown to complete. None until one starts."""
    stays_incomplete: bool = False
    """More raw items would not mend it: only its rollout can."""
    review: Literal["entered", "running", "over"] | None = None
    reviewer: int | None = None
    """The thread that stands for an inline review."""
    served_by: str | None = None
    """The model that the provider put in place of the one asked for."""


class ReplayPosition(Stored):
    """How far a replay has come. Only `Cursor` moves it."""

    last_match: int = -1
    last_live: int = -1
    after_new: bool = False
    calls: list[OpenCall] = field(default_factory=list)


class Expected(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An injected item whose echo is due. Injected during a turn, it is parked until then."""

    type: str
    id: str | None
    call_id: str | None
    echo_checksum: int
    entry: int | None = None
    parked: int | None = None
    cancelled: bool = False


class ThreadState(Stored):
    row: int
    place: ReplayPosition
    turn: Turn | None = None
    next_expected: int = 0
    turns_to_expect: int = 0
    """How many more turn ends the expected echoes outlive."""
    revert_before: str | None = None
    revert_confirmed: bool = False
    reverted_early: bool = False
    """These two only keep their places in the stored form. state/migrations.py clears them."""
    aside: Turn | None = None
    """A turn other than the open one, while a rollout or a late record adds to it."""


class ClientRequest(Stored, eq=False):
    """A client request whose reply matters."""

    rpc_id: int | str | None
    connection: str | None
    method: str
    thread: int
    count: int | None = None
    """The turns of a rollback, the position of a fork, or the items of an injection."""
    first_expected: int = 0
    last_match: int = -1
    undone_compactions: list[str] = field(default_factory=list)
    earlier_settings: tuple[str | None, str | None] | None = None
    """The model and tier to go back to if a turn is refused. For a sample, its own."""


class MissingRecords(Stored):
    """Records that later ones have named, and that have not come."""

    awaited: list[tuple[str, int]]
    latest: tuple[str, int]
    """The last record that came in its order."""
    has_gone_on: bool = False
    """The history may have changed since, so a late record would be out of its place."""
    is_lasting: bool = False
    is_beginning: bool = False
    """All that is missing came before the epoch's first record, so an earlier epoch may have it."""


class Claim(Stored):
    """Labels that a connection gave, and that were refused as another owner's."""

    connection: str | None
    labels: dict[str, str]
    is_latest: bool


class Head(Stored):
    epoch: str
    """Empty in a stub, which has only labels or the count of diverted sessions."""
    seen_ms: int = 0
    ids_assigned: int = 0
    items_parked: int = 0
    reuses_ids: bool = False
    seq: dict[str, int] = field(default_factory=lambda: {"items": 0, "identities": 0, "activity": 0, "results": 0})
    threads: dict[int, ThreadState] = field(default_factory=dict)
    requests: list[ClientRequest] = field(default_factory=list)
    context_kinds: list[str] = field(default_factory=list)
    """Unlisted kinds that have opened a thread."""
    application_tags: list[str] = field(default_factory=list)
    """The tags under which the client has given context of its own."""
    missing: MissingRecords | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """Replaced and never changed, since events share it."""
    echoes: int = 0
    saved_bytes: int = 0
    diverted: int = 0
    """How many open sessions of other owners have asked for this id."""
    is_diverted: bool = False
    claims: list[Claim] = field(default_factory=list)
    service_tiers: dict[str, list[str]] = field(default_factory=dict)
    """What the server's model list gives the models that are in use."""
    has_full_digests: bool = True
    """It began in format 1, where a long string counted itself and not its reference."""
    first_labels: dict[str, str] | None = None
    """Those that its first record came with. None in a stub, and where an earlier release has not noted them."""
    members: list[tuple[str | None, dict[str, str]]] = field(default_factory=list)
    """The latest connections that have shown their records with these labels to be its owner's in another way."""
    diverted_labels: list[dict[str, str]] = field(default_factory=list)
    """The labels by which the open sessions of other owners were diverted."""
    misplaced: dict[str, int] = field(default_factory=dict)
    """For each timeline that fails its audit, an entry that shows it. Replaced and never changed, to be undone."""
    last_sent: tuple[int, int | None] | None = None
    """The writer that sent the latest item, and its `last_sent`, which is kept here so that its page stays as it is."""
