"""Every event that itemfold emits. Field order is part of the output's bytes."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from itemfold.wire.codex import methods
from itemfold.wire.records import DeadLetterReason

Topic = Literal["items", "identities", "activity", "results", "dead-letters"]
OUTPUT_TOPICS: tuple[Topic, ...] = ("items", "identities", "activity", "results", "dead-letters")

MAIN = "main"
CLOSED_METHOD = methods.SESSION_CLOSED
"""That of the last event of an epoch on `activity`."""
TURN_ENDED_METHOD = methods.TURN_COMPLETED

ItemClass = Literal["history", "context", "trajectory"]
Origin = Literal["provider", "harness"]
IdKind = Literal["thread", "turn", "response", "item", "call"]
RetractReason = Literal["revert", "rollback", "replaced", "superseded"]
BranchReason = Literal["fork", "sub_agent", "concurrent", "superseded"]
CloseReason = Literal["closed", "expired", "restarted", "erased"]
IncompleteReason = Literal[
    "missing_raw_items",
    "dead_letter",
    "revert_without_request",
    "unknown_cut",
    "unknown_fork_point",
    "injection_not_echoed",
    "input_gap",
    "out_of_order",
    "records_missing",
    "limit_reached",
    "unknown_beginning",
]
RejectReason = Literal[
    "provider_id",
    "unknown_id",
    "not_waiting",
    "already_answered",
    "answered_directly",
    "turn_ended",
    "thread_ended",
    "wrong_shape",
]
HasBlobs = bool | UnsetType
"""Present, and true, only where some strings are references to blobs."""


class SessionEvent(Struct, kw_only=True, tag_field="type", gc=False):
    """The fields that the session stamps on an event as it is emitted. All are always present."""

    v: Literal[1] = 1
    session: str = ""
    epoch: str = ""
    seq: int = 0
    time_ms: int | None = None


class ItemEvent(SessionEvent, kw_only=True):
    """What an added and a revised item have in common."""

    timeline: str
    position: int | None
    revision: int
    item_class: ItemClass = field(name="class")
    origin: Origin
    item_id: str
    call_id: str | None
    turn_id: str | None
    response_id: str | None
    orphan: bool
    typed: bool = False
    """It reads like Codex's own context, but a person typed it."""
    item: dict[str, Any]
    blobs: HasBlobs = UNSET


class ItemAdded(ItemEvent, tag="item.added", kw_only=True):
    """A distinct item. Only `history` items have a position. `orphan` marks an output with no call."""


class ItemRevised(ItemEvent, tag="item.revised", kw_only=True):
    """New content for the item with this `item_id`, which keeps its position."""


class ItemsRetracted(SessionEvent, tag="items.retracted", kw_only=True):
    """Everything from `position` on is gone.

    With the reason `replaced`, so is what a fork took from its parent, and the timeline is complete again.
    With `moved_to`, nothing is taken back: the items, turns and compactions go to the end of that timeline.
    """

    timeline: str
    position: int
    reason: RetractReason
    undone_compactions: list[str] = field(default_factory=list)
    turn_ids: list[str] = field(default_factory=list)
    """The turns that were taken back or moved, also those with no items."""
    moved_to: str | UnsetType = UNSET
    moved_position: int | UnsetType = UNSET
    """The position that the first of the items has there."""


class Usage(Struct, gc=False):
    """Token counts. Cached and cache-written tokens are part of the input, and reasoning tokens part of the output."""

    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_output_tokens: int = 0
    total_tokens: int = 0
    cache_write_input_tokens: int = 0


class ResponseCompleted(SessionEvent, tag="response.completed", kw_only=True):
    """One model reply has ended. The status is `incomplete` where the server never confirmed it.

    `key` is the same wherever the response comes again, in any session or epoch.
    """

    timeline: str
    thread_id: str
    turn_id: str
    response_id: str
    status: Literal["completed", "incomplete"]
    model: str | None
    usage: Usage | None
    service_tier: str | None = None
    key: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


class ResponseMetered(SessionEvent, tag="response.metered", kw_only=True):
    """The usage of a reply in a session that has been erased. It has no public id, and its time is a whole hour."""

    key: str
    status: Literal["completed", "incomplete"]
    model: str | None
    usage: Usage
    service_tier: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


class TurnError(Struct, gc=False):
    """Why a turn failed: Codex's name for the cause, and its message."""

    code: str | None
    message: str | None


class TurnCompleted(SessionEvent, tag="turn.completed", kw_only=True):
    """A turn has ended, with the server's status. Its usage is the sum of its responses'."""

    timeline: str
    thread_id: str
    turn_id: str
    status: str | None
    model: str | None
    usage: Usage | None
    service_tier: str | None = None
    error: TurnError | None = None
    labels: dict[str, str] = field(default_factory=dict)
    session_echoes: int = 0
    session_saved_bytes: int = 0
    """These two count from the epoch's start."""
    earlier_usage: Usage | UnsetType = UNSET
    """A turn that was given up for dead, and went on, ends again. This is what its earlier ends reported in all."""


class TimelineStarted(SessionEvent, tag="timeline.started", kw_only=True):
    """A branch begins.

    One with a `parent_position` starts with all that its parent inherited, and then so many of the parent's own items.
    """

    timeline: str
    reason: BranchReason
    parent: str | None
    parent_position: int | None
    role: str | None = None
    name: str | None = None
    undone_compactions: list[str] = field(default_factory=list)
    """The parent's compactions that came after the fork's starting point."""


class TimelineIncomplete(SessionEvent, tag="timeline.incomplete", kw_only=True):
    """The timeline may lack items that the model saw, or keep items that were taken back."""

    timeline: str
    reason: IncompleteReason
    turn_id: str | None
    follows: str | UnsetType = UNSET
    """`SEQUENCE@CONNECTION`, where all that is missing is what the epoch's first record follows, as after a close."""


class TimelineFilled(SessionEvent, tag="timeline.filled", kw_only=True):
    """The timeline's own gaps with this reason are filled. One that a fork inherited stays."""

    timeline: str
    reason: IncompleteReason


class ReplacementItem(Struct, gc=False):
    """An item of a compaction's result, under public ids."""

    item_id: str
    call_id: str | None
    item: dict[str, Any]
    blobs: HasBlobs = UNSET


class TimelineCompacted(SessionEvent, tag="timeline.compacted", kw_only=True):
    """From here on, the model sees `items` in place of all before `position`. The history itself stays as it is.

    `items` is null while they have not been captured. They may follow under the same `compaction_id`.
    """

    timeline: str
    compaction_id: str
    position: int
    turn_id: str | None
    items: list[ReplacementItem] | None


class RolloutRecorded(SessionEvent, tag="rollout.recorded", kw_only=True):
    """Lines of a thread's rollout, under the provider's ids, from which the thread can be restored.

    They go on from the chunk whose `digest` is `after`, or from the start if that is empty. Each line is JSON text in
    pieces, with the key of a string between each two.
    """

    provider_thread_id: str
    provider_turn_id: str | None
    after: str
    digest: str
    lines: list[list[str]]
    blobs: HasBlobs = UNSET


class BarrierReached(SessionEvent, tag="barrier.reached", kw_only=True):
    """All that came before a tap's barrier on this partition has been folded. It belongs to no session.

    `session` is empty, and `epoch` is the barrier's id.
    """


class SessionLabelled(SessionEvent, tag="session.labelled", kw_only=True):
    """All of the session's labels, whenever it gains one. None ever changes."""

    labels: dict[str, str]


class ErasureScope(Struct, gc=False):
    """One owner's part of a session id that others may have used too: these epochs, and any with all these labels."""

    labels: dict[str, str]
    epochs: list[str]
    at_most: bool | UnsetType = UNSET
    """Present, and true, where the epochs have some of these labels and no other. If there are none, they have none."""

    def covers(self, epoch: str, labels: dict[str, str]) -> bool:
        if self.at_most:
            return epoch in self.epochs or (labels.items() <= self.labels.items() and bool(labels) == bool(self.labels))
        return epoch in self.epochs or (bool(self.labels) and self.labels.items() <= labels.items())


class SessionClosed(SessionEvent, tag="session.closed", kw_only=True):
    """The operator has forgotten the session. The last event of its epoch on `items` and on `identities`.

    With the reason `erased` it is on `results` and `dead-letters` too, and is about all of the session's epochs,
    unless it has `only`.
    """

    reason: CloseReason
    session_echoes: int = 0
    session_saved_bytes: int = 0
    only: ErasureScope | UnsetType = UNSET
    last_sequences: dict[str, int] | UnsetType = UNSET
    """On `items`, the highest sequence that the epoch took from each connection that can go on from it."""


class IdentityAssigned(SessionEvent, tag="identity.assigned", kw_only=True):
    """What a public id stands for. Sent once for each id."""

    kind: IdKind
    public_id: str
    provider_id: str | None
    provider_thread_id: str | None
    provider_turn_id: str | None


class Activity(SessionEvent, tag="activity", kw_only=True):
    """A lifecycle message under public ids. `request_id` is set where the server waits for an answer.

    `timeline` is the one that its thread was writing then. It is null for a close, and where that is not known.
    """

    method: str
    params: dict[str, Any]
    request_id: int | None = None
    timeline: str | None = None
    blobs: HasBlobs = UNSET


class ResultAccepted(SessionEvent, tag="result.accepted", kw_only=True):
    """An answer to a waiting call. `reply` is the JSON-RPC message to write to the server."""

    call_id: str
    provider_thread_id: str
    provider_turn_id: str | None
    provider_call_id: str
    connection: str | None
    reply: dict[str, Any]
    request_id: int | None = None
    answer_id: str | None = None
    blobs: HasBlobs = UNSET


class ResultRejected(SessionEvent, tag="result.rejected", kw_only=True):
    """An answer that settled nothing. `call_id` is as the application gave it."""

    call_id: str
    reason: RejectReason
    answer_id: str | None = None


class Source(Struct, gc=False):
    """Where a record came from: a topic, partition and offset, or a file and line."""

    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    file: str | None = None
    line: int | None = None


class DeadLetter(Struct, tag="dead_letter", tag_field="type", kw_only=True, gc=False):
    """A record that could not be used. `original` is its first bytes, in base64; `size` counts them all."""

    v: Literal[1] = 1
    session: str | None
    time_ms: int | None
    reason: DeadLetterReason
    detail: str
    source: Source
    size: int
    truncated: bool
    original: bytes | None


ItemsEvent = (
    ItemAdded
    | ItemRevised
    | ItemsRetracted
    | ResponseCompleted
    | ResponseMetered
    | TurnCompleted
    | TimelineStarted
    | TimelineIncomplete
    | TimelineFilled
    | TimelineCompacted
    | RolloutRecorded
    | BarrierReached
    | SessionLabelled
    | SessionClosed
)
IdentitiesEvent = IdentityAssigned | SessionClosed
ResultsEvent = ResultAccepted | ResultRejected | SessionClosed
DeadLettersEvent = DeadLetter | SessionClosed
Event = SessionEvent | DeadLetter
