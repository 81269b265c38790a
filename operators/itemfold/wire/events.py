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
"""What an item is to the conversation.

- `history`: Part of the conversation. Only these items have a position, and only these are replayed.
- `context`: Something that a new thread adds again by itself, such as instructions. Each is emitted once in a session.
- `trajectory`: Codex's own bookkeeping, such as a compaction item or a snapshot of the workspace.
"""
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
    "misplaced_item",
]
"""Why the operator marks a timeline incomplete.

- `missing_raw_items`: A turn's items, or a prompt's images, came neither as raw events nor from a rollout.
- `dead_letter`: A record that would have changed the history was rejected.
- `revert_without_request`: `thread/reverted` came without the request that says which turns were taken back.
- `unknown_cut`: It is not known where a revert or rollback cut the history, or a server went on from a rollout that
  still has the turns that were taken back.
- `unknown_fork_point`: A fork's source, or the turn that it starts from, is not known, or a branch has inherited items
  that its model never saw.
- `injection_not_echoed`: An item was injected during a turn, and the server never showed where it went. It is kept.
- `input_gap`: The operator was told, with `--accept-input-gap`, to go on past input that it never read.
- `out_of_order`: A rollout supplied missing items after later ones had come, so they are in the wrong place.
- `records_missing`: A record's `previous` header names a record that never came. If that record comes late, and the
  order is still right, the gap is filled.
- `limit_reached`: More than 1,024 calls were open in a turn, or as many reverts and forks waited for replies.
- `unknown_beginning`: The session has only the later part of a thread, as after a close, or nothing shows what a
  sub-agent began with. Publishing the thread's whole rollout mends the first case.
- `misplaced_item`: Several servers wrote the conversation, and their records came in an order that could not be
  untangled. The timeline is not in the order in which one of them sent its items.
"""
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
"""Why an answer to a call is rejected.

- `provider_id`: The answer names the call by the provider's id. It must use the public id.
- `unknown_id`: The session has no such id, or has closed. The answer does not open it again, and the rejection has an
  epoch of its own.
- `not_waiting`: The server has not asked about this call.
- `already_answered`: Another answer to the call has been accepted.
- `answered_directly`: The harness answered the call itself, or the server went on without an answer. The oldest request
  is also given up like this when more than 1,024 wait in one turn.
- `turn_ended`: The call's turn has ended.
- `thread_ended`: The call's thread has closed, or a rebuild has replaced it.
- `wrong_shape`: The id is right, but the server would not accept this result for its request.
"""
HasBlobs = bool | UnsetType
"""Present, and true, only where some strings are references to blobs."""


class SessionEvent(Struct, kw_only=True, tag_field="type", gc=False):
    """The fields that every event but a dead letter has.

    - `type`: The kind of event. Later releases may add types, fields and reasons, so ignore those that you do not know.
    - `v`: The version of the format, which is 1.
    - `session`: The session's id, which is also the record's key.
    - `epoch`: An opaque id for this life of the session. A session that goes on after a close gets a new one.
    - `seq`: Counts 0, 1, 2 and so on, for each epoch and topic.
    - `time_ms`: The message's `emittedAtMs`, or else the record's timestamp, in milliseconds since 1970.
    """

    v: Literal[1] = 1
    session: str = ""
    epoch: str = ""
    seq: int = 0
    time_ms: int | None = None


class ItemEvent(SessionEvent, kw_only=True):
    """What an added and a revised item have in common.

    - `timeline`: `main`, or a branch's name.
    - `position`: The item's place among the timeline's own `history` items, from 0. It is null for other classes.
    - `revision`: 0 when the item is added, and one more at each revision.
    - `class`: What the item is to the conversation. In Python, the field is `item_class`.
    - `origin`: Whether the item came from the model's provider or from the harness.
    - `item_id`: The item's public id, which stays the same through echoes and revisions.
    - `call_id`: The public id that a tool call shares with its approvals and outputs.
    - `turn_id`, `response_id`: The public ids of the turn and the model response that the item belongs to.
    - `orphan`: True for a tool's output that has no call.
    - `typed`: True for a prompt that reads like Codex's own context, although a person typed it.
    - `item`: The Responses API item. Its `id`, if it had one, and its `call_id` are public ids, and
      `internal_chat_message_metadata_passthrough` is removed. All other values are unchanged.
    - `blobs`: True if some long strings are references to blobs, written as `itemfold-blob:sha256:DIGEST`.
    """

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
    item: dict[str, Any]
    blobs: HasBlobs = UNSET


class ItemAdded(ItemEvent, tag="item.added", kw_only=True):
    """An item that the session has not had before."""


class ItemRevised(ItemEvent, tag="item.revised", kw_only=True):
    """New content for the item with this `item_id`, which keeps its position. The fields are those of `item.added`."""


class ItemsRetracted(SessionEvent, tag="items.retracted", kw_only=True):
    """A timeline's items from `position` on are taken back, or move to another timeline.

    With the reason `replaced`, what a fork inherited goes too, and the timeline is complete again. The items that
    follow may then repeat earlier `item_id`s.

    With `moved_to`, nothing is taken back. The items, turns and compactions go to the end of that timeline, and keep
    their ids. Items can move to a branch, and from a branch to `main`.

    - `timeline`: The timeline that loses the items.
    - `position`: The position of the first item that goes.
    - `reason`: A client's revert or rollback, a `harness/historyReplaced`, or another server taking the timeline over.
    - `undone_compactions`: The ids of the compactions that go with the items.
    - `turn_ids`: The turns that go, including those with no items.
    - `moved_to`: The timeline that the items move to.
    - `moved_position`: The position that the first of the items has there.
    """

    timeline: str
    position: int
    reason: RetractReason
    undone_compactions: list[str] = field(default_factory=list)
    turn_ids: list[str] = field(default_factory=list)
    moved_to: str | UnsetType = UNSET
    moved_position: int | UnsetType = UNSET


class Usage(Struct, gc=False):
    """Token counts.

    - `input_tokens`: All tokens of the input.
    - `cached_input_tokens`: The part of the input that was read from the provider's prompt cache.
    - `cache_write_input_tokens`: The part of the input that was written to that cache.
    - `output_tokens`: All tokens of the output.
    - `reasoning_output_tokens`: The part of the output that was reasoning.
    - `total_tokens`: The total that the provider reported.
    """

    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_output_tokens: int = 0
    total_tokens: int = 0
    cache_write_input_tokens: int = 0


class ResponseCompleted(SessionEvent, tag="response.completed", kw_only=True):
    """One reply of the model has ended. Bill from this event and from `response.metered`.

    - `timeline`: The timeline that the response belongs to.
    - `thread_id`, `turn_id`, `response_id`: Public ids. A `thread/sample` names the turn that it was taken after.
    - `status`: `incomplete` if the server never confirmed the end of the response.
    - `model`: The model that answered.
    - `usage`: The tokens that the response used.
    - `service_tier`: The tier that Codex asked for. It is null if Codex's model list shows that the model lacks it.
    - `key`: The same whenever this response comes again, in any session or epoch. Bill each key once.
    - `labels`: The session's labels.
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
    """The usage of a response in a session that was erased and keeps running.

    The event has no public id, and its time is a whole hour.

    - `key`, `status`, `model`, `usage`, `service_tier`: As in `response.completed`.
    - `labels`: The labels that the session's records carry.
    """

    key: str
    status: Literal["completed", "incomplete"]
    model: str | None
    usage: Usage
    service_tier: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


class TurnError(Struct, gc=False):
    """Why a turn failed.

    - `code`: Codex's name for the cause.
    - `message`: Codex's message.
    """

    code: str | None
    message: str | None


class TurnCompleted(SessionEvent, tag="turn.completed", kw_only=True):
    """A turn has ended.

    A turn whose server died ends as `interrupted` when its rollout is read, or when another server takes its timeline
    over. If the first server proves to be alive, the turn ends a second time, and the later status counts.

    - `timeline`: The timeline that the turn belongs to.
    - `thread_id`, `turn_id`: Public ids.
    - `status`: The server's status, such as `completed`, `interrupted` or `failed`.
    - `model`, `service_tier`: As in `response.completed`.
    - `usage`: The sum over the turn's responses, without any `thread/sample`. At a second end, it is what the turn has
      used since the first.
    - `error`: Why the turn failed, if it did.
    - `labels`: The session's labels.
    - `session_echoes`, `session_saved_bytes`: How many echoes the epoch has dropped so far, and their size.
    - `earlier_usage`: At a second end, all that the turn's earlier ends reported.
    """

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
    earlier_usage: Usage | UnsetType = UNSET


class TimelineStarted(SessionEvent, tag="timeline.started", kw_only=True):
    """A branch begins. The timeline `main` has no such event.

    Suppose that `main` has the items a, b and c. F forks from it with a `parent_position` of 2, and adds d and e, so
    its history is a, b, d, e. G forks from F with a `parent_position` of 1, and adds f, so its history is a, b, d, f.

    So a fork inherits all that its parent inherited, and then the parent's first `parent_position` own items, as they
    were at the fork. A sub-agent inherits nothing: the items that it was started with are its own first ones.

    - `timeline`: The branch's name, which is the public id of its thread.
    - `reason`: `concurrent` is a thread that ran beside the one that writes `main`. `superseded` holds the turns of a
      server that lost its timeline to another, and inherits as a fork does.
    - `parent`: The timeline that the branch came from.
    - `parent_position`: How many of the parent's own items the branch inherits.
    - `role`, `name`: A sub-agent's role and name.
    - `undone_compactions`: The parent's compactions that came after the starting point. A fork inherits the others.
    """

    timeline: str
    reason: BranchReason
    parent: str | None
    parent_position: int | None
    role: str | None = None
    name: str | None = None
    undone_compactions: list[str] = field(default_factory=list)


class TimelineIncomplete(SessionEvent, tag="timeline.incomplete", kw_only=True):
    """The timeline may lack items that the model saw, or keep items that were taken back.

    This holds until `harness/historyReplaced`, or a `timeline.filled` with the same reason.

    - `timeline`: The timeline. A fork that is taken from it later is incomplete too.
    - `reason`: The cause.
    - `turn_id`: The turn that has the gap.
    - `follows`: With `records_missing`, if all that is missing came before the epoch's first record: the record that
      this one names, as `SEQUENCE@CONNECTION`. Nothing is lost if an earlier epoch's `last_sequences` covers it.
    """

    timeline: str
    reason: IncompleteReason
    turn_id: str | None
    follows: str | UnsetType = UNSET


class TimelineFilled(SessionEvent, tag="timeline.filled", kw_only=True):
    """A timeline's own gaps have been filled. A gap that a fork inherited stays.

    - `timeline`: The timeline.
    - `reason`: The reason of `timeline.incomplete` that no longer holds.
    """

    timeline: str
    reason: IncompleteReason


class ReplacementItem(Struct, gc=False):
    """An item of a compaction's result.

    - `item_id`, `call_id`, `item`, `blobs`: As in `item.added`.
    """

    item_id: str
    call_id: str | None
    item: dict[str, Any]
    blobs: HasBlobs = UNSET


class TimelineCompacted(SessionEvent, tag="timeline.compacted", kw_only=True):
    """Codex has compacted what the model sees. The history itself stays as it is.

    - `timeline`: The timeline.
    - `compaction_id`: The compaction's id.
    - `position`: From now on, the model sees `items` in place of all that came before this position.
    - `turn_id`: The turn in which Codex compacted.
    - `items`: The compaction's result. It is null until a rollout supplies it, in another event with the same
      `compaction_id`.
    """

    timeline: str
    compaction_id: str
    position: int
    turn_id: str | None
    items: list[ReplacementItem] | None


class RolloutRecorded(SessionEvent, tag="rollout.recorded", kw_only=True):
    """A chunk of a thread's rollout, from which the thread can be restored.

    - `provider_thread_id`, `provider_turn_id`: Codex's own ids of the thread and the turn.
    - `after`: The `digest` of the chunk before this one. It is empty for the first.
    - `digest`: The digest of all lines up to the end of this chunk.
    - `lines`: Each line is JSON text in pieces. Between two pieces stands the digest of a string that an item has, or
      that came earlier in the chunk.
    - `blobs`: As in `item.added`.
    """

    provider_thread_id: str
    provider_turn_id: str | None
    after: str
    digest: str
    lines: list[list[str]]
    blobs: HasBlobs = UNSET


class BarrierReached(SessionEvent, tag="barrier.reached", kw_only=True):
    """The operator has folded all that came before a `tap/barrier` on this partition. A restore waits for this.

    The event belongs to no session. Its record has no key, `session` is empty, and `epoch` is the barrier's id.
    """


class SessionLabelled(SessionEvent, tag="session.labelled", kw_only=True):
    """The session has gained a label. A label never changes once it is set.

    - `labels`: All of the session's labels.
    """

    labels: dict[str, str]


class ErasureScope(Struct, gc=False):
    """One owner's part of a session id that other owners may have used too.

    - `labels`: Delete every epoch that has all of these labels. If there are none, this selects no epoch.
    - `epochs`: Delete these epochs too, and the event's own.
    - `at_most`: If true, `labels` instead selects each epoch that has some of those labels and no other. If there are
      none, it selects the epochs that have no labels.
    """

    labels: dict[str, str]
    epochs: list[str]
    at_most: bool | UnsetType = UNSET

    def covers(self, epoch: str, labels: dict[str, str]) -> bool:
        if self.at_most:
            return epoch in self.epochs or (labels.items() <= self.labels.items() and bool(labels) == bool(self.labels))
        return epoch in self.epochs or (bool(self.labels) and self.labels.items() <= labels.items())


class SessionClosed(SessionEvent, tag="session.closed", kw_only=True):
    """The operator has forgotten the session. This is the epoch's last event on `items` and on `identities`.

    With the reason `erased`, the event is on `results` and `dead-letters` too, and can come more than once. Delete your
    copy of a session for that reason, and for no other.

    - `reason`: `closed` by the harness, `expired` after a long idle time, `restarted` because a rollout gave the whole
      of a thread that the epoch had only the end of, or `erased`.
    - `session_echoes`, `session_saved_bytes`: As in `turn.completed`.
    - `only`: Limits an erasure to one owner. Without it, an erasure is of all the session's epochs.
    - `last_sequences`: On `items`, the highest `sequence` that the epoch took from each of its latest connections.
    """

    reason: CloseReason
    session_echoes: int = 0
    session_saved_bytes: int = 0
    only: ErasureScope | UnsetType = UNSET
    last_sequences: dict[str, int] | UnsetType = UNSET


class IdentityAssigned(SessionEvent, tag="identity.assigned", kw_only=True):
    """What a public id stands for. Each id has exactly one such event.

    A public id is an opaque UUID. The same input under the same `--namespace` gives the same ids, and no id is ever
    given to something else. A file and a topic with the same messages give different ids. Ids derive from no secret, so
    knowing one authorises nothing.

    - `kind`: What the id names. A tool call has both an `item` id and a `call` id. A response's event comes after its
      items, when the provider's id is known.
    - `public_id`: The id that `items` and `activity` show.
    - `provider_id`: The provider's id, if there was one. For an item that Codex showed before it came as a raw event,
      this is the id that it was shown under.
    - `provider_thread_id`, `provider_turn_id`: Codex's own ids of the thread and the turn.
    """

    kind: IdKind
    public_id: str
    provider_id: str | None
    provider_thread_id: str | None
    provider_turn_id: str | None


class Activity(SessionEvent, tag="activity", kw_only=True):
    """A message that Codex sent its client, under public ids.

    The topic has every `item/*` message, the `turn/*` and `hook/*` notifications, `mcpServer/elicitation/request`,
    `serverRequest/resolved`, and `thread/name/updated` with the first 200 characters of the name. An epoch's last event
    has the method `harness/sessionClosed`, with `reason` and any `only` in its params.

    `--no-deltas` leaves out the methods that end in `/delta`, `Delta`, `/summaryPartAdded`, `/progress` or
    `/patchUpdated`.

    These ids are replaced: `threadId`, `turnId`, `itemId`, `callId`, `targetItemId` and `reviewId` in the params, `id`
    and `rootTurnId` in a turn, and `id` in a hook's run. In an item, they are `id`, `senderThreadId`, `agentThreadId`,
    `receiverThreadIds`, the keys of `agentsStates`, `memoryCitation.threadIds` and `fragments[].hookRunId`. A user's
    text or a tool's data may still mention a provider's id.

    - `method`: The JSON-RPC method.
    - `params`: Codex's params. An item has the same id here as on `items`, and a tool's item has its public call id. An
      elicitation gains the `callId` of the tool that is running.
    - `request_id`: Set if the server waits for an answer. It is itemfold's own number, not the JSON-RPC id, and is the
      `requestId` of the `serverRequest/resolved` that follows the answer.
    - `timeline`: The timeline that the thread was writing. It is null for a close, for a hook that runs before its
      thread has a timeline, and in events that version 0.2 wrote.
    - `blobs`: As in `item.added`.
    """

    method: str
    params: dict[str, Any]
    request_id: int | None = None
    timeline: str | None = None
    blobs: HasBlobs = UNSET


class ResultAccepted(SessionEvent, tag="result.accepted", kw_only=True):
    """A `harness/toolResult` has answered a waiting call.

    - `call_id`: The call's public id.
    - `provider_thread_id`, `provider_turn_id`, `provider_call_id`: Codex's own ids.
    - `connection`: The server process that asked.
    - `reply`: The JSON-RPC message that `tap --answer`, or your harness, writes to that server.
    - `request_id`: The `request_id` of the request on `activity`.
    - `answer_id`: The answer's `answerId`.
    - `blobs`: As in `item.added`.
    """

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
    """A `harness/toolResult` was rejected, and changed nothing.

    - `call_id`: The id that the answer gave.
    - `reason`: The cause.
    - `answer_id`: The answer's `answerId`.
    """

    call_id: str
    reason: RejectReason
    answer_id: str | None = None


class Source(Struct, gc=False):
    """Where a record came from.

    - `topic`, `partition`, `offset`: The record's place in Kafka.
    - `file`, `line`: The record's place in a file.
    """

    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    file: str | None = None
    line: int | None = None


class DeadLetter(Struct, tag="dead_letter", tag_field="type", kw_only=True, gc=False):
    """A record could not be used, and none of it was applied. The event has no `epoch` and no `seq`.

    - `type`, `v`, `time_ms`: As in other events.
    - `session`: The record's session, if it is known.
    - `reason`: The cause.
    - `detail`: A sentence about the cause. It never quotes the record.
    - `source`: Where the record came from.
    - `size`: The record's whole size in bytes.
    - `truncated`: True if `original` has only the start of the record.
    - `original`: Up to the first 64 KiB of the record, in base64.
    """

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
