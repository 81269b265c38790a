"""The parts of each input message that the rules read. Any other field is allowed."""

from typing import Annotated, Any

from msgspec import Meta, field

from itemfold.wire.codex import methods
from itemfold.wire.events import TurnError, Usage
from itemfold.wire.labels import Labels, LabelValue
from itemfold.wire.positions import RolloutPosition
from itemfold.wire.shapes import MAX_ID_LENGTH, Count, Id, Item, RpcId, Shape

MAX_ERROR_CHARACTERS = 2000

Digest = Annotated[str, Meta(pattern=r"^(?:[0-9a-f]{32})?$")]


class Message(Shape, kw_only=True):
    """A JSON-RPC request, notification or reply."""

    id: RpcId | None = None
    method: Id | None = None
    params: Any = None
    result: Any = None
    error: Any = None
    emitted_at_ms: Count | None = None
    rollout: RolloutPosition | None = None
    blobs: bool = False
    """Its long strings are references."""


class AboutThread(Shape, kw_only=True):
    thread_id: Id


class RawItem(AboutThread, kw_only=True):
    turn_id: Id
    item: Item


class _OnlyRawItem(RawItem, forbid_unknown_fields=True, kw_only=True):
    pass


class PlainRawItem(Message, forbid_unknown_fields=True, kw_only=True):
    """The commonest message, as servers send it. Decoding it skips no field, so all of it gets checked."""

    params: _OnlyRawItem
    result: None = None
    error: None = None
    rollout: None = None
    jsonrpc: str | None = None


class TokenCounts(Shape, kw_only=True):
    input_tokens: Count | None = None
    cached_input_tokens: Count | None = None
    output_tokens: Count | None = None
    reasoning_output_tokens: Count | None = None
    total_tokens: Count | None = None
    cache_write_input_tokens: Count | None = None

    def as_usage(self) -> Usage:
        return Usage(
            input_tokens=self.input_tokens or 0,
            cached_input_tokens=self.cached_input_tokens or 0,
            output_tokens=self.output_tokens or 0,
            reasoning_output_tokens=self.reasoning_output_tokens or 0,
            total_tokens=self.total_tokens or 0,
            cache_write_input_tokens=self.cache_write_input_tokens or 0,
        )


class RawResponse(AboutThread, kw_only=True):
    turn_id: Id
    response_id: Id | None = None
    usage: TokenCounts | None = None

    @property
    def used(self) -> Usage | None:
        return self.usage.as_usage() if self.usage else None


class TokenUsage(Shape, kw_only=True):
    total: TokenCounts
    last: TokenCounts


class TokenUsageUpdated(AboutThread, kw_only=True):
    turn_id: Id | None = None
    token_usage: TokenUsage


def spawned_by(source: Any) -> str | None:
    """Return the parent that a sub-agent's `source` names, as the wire or a rollout spells it."""
    match source:
        case {"subAgent": {"thread_spawn": spawn}} | {"subagent": {"thread_spawn": spawn}} if type(spawn) is dict:
            parent = spawn.get("parent_thread_id")
            return parent if type(parent) is str and len(parent) <= MAX_ID_LENGTH else None
    return None


class ThreadInfo(Shape, kw_only=True):
    id: Id
    forked_from_id: Id | None = None
    parent_thread_id: Id | None = None
    model: Id | None = None
    source: Any = None
    agent_role: Id | None = None
    agent_nickname: Id | None = None


class ThreadOpened(Shape, kw_only=True):
    """`thread/started`, or the result of starting, resuming or forking a thread."""

    thread: ThreadInfo
    model: Id | None = None
    service_tier: Id | None = None


class ModelSettings(Shape, kw_only=True):
    model: Id | None = None
    service_tier: Id | None = None


class SettingsUpdated(AboutThread, kw_only=True):
    thread_settings: ModelSettings


class CollaborationMode(Shape, kw_only=True):
    settings: ModelSettings | None = None


class Following(AboutThread, kw_only=True):
    """The thread sends no raw items. `found` says whether the tap will read them from its rollout."""

    found: bool


class CaughtUp(AboutThread, kw_only=True):
    """A rollout ends, for now, in the middle of a turn."""


class Compacted(AboutThread, kw_only=True):
    """A compaction's replacement history, or null where the rollout has none that can be sent."""

    items: list[Item] | None = None


class RolloutChunk(AboutThread, kw_only=True):
    """The lines of a thread's log between two digests. `turnId` is the last turn that has begun by their end."""

    after: Digest
    digest: Digest
    turn_id: Id | None = None
    lines: list[list[str]]


class Barrier(Shape, kw_only=True):
    """A mark in a partition. Whoever sees it come out knows that all before it has been folded."""

    id: Id


class ThreadNamed(AboutThread, kw_only=True):
    thread_name: str | None = None


class ModelRerouted(AboutThread, kw_only=True):
    to_model: Id


class RequestResolved(AboutThread, kw_only=True):
    request_id: RpcId


class InjectItems(AboutThread, kw_only=True):
    items: list[Item]


class Revert(AboutThread, kw_only=True):
    before_turn_id: Id


class Rollback(AboutThread, kw_only=True):
    num_turns: Count


class Fork(AboutThread, kw_only=True):
    before_turn_id: Id | None = None
    last_turn_id: Id | None = None


class StartTurn(AboutThread, kw_only=True):
    model: Id | None = None
    service_tier: Id | None = None
    service_tier_for_turn: Id | None = None
    collaboration_mode: CollaborationMode | None = None
    additional_context: dict[Id, Any] | None = None


class Sample(AboutThread, kw_only=True):
    model: Id | None = None


class Sampled(Shape, kw_only=True):
    """The result of `thread/sample`, which is the only place that has its usage."""

    response_id: Id
    source_turn_id: Id
    input_tokens: Count | None = None
    cached_input_tokens: Count | None = None
    output_tokens: Count | None = None


class ServiceTiers(AboutThread, kw_only=True):
    """The tiers that the server's model list gives these models. It sends no other to the provider."""

    models: Annotated[dict[Id, Annotated[list[Id], Meta(max_length=16)]], Meta(max_length=256)]


class Citation(Shape, kw_only=True):
    thread_ids: list[Id] | None = None


class HookFragment(Shape, kw_only=True):
    hook_run_id: Id | None = None


class View(Shape, kw_only=True):
    """An item as `item/*` messages show it."""

    type: Id
    id: Id | None = None
    sender_thread_id: Id | None = None
    agent_thread_id: Id | None = None
    agent_path: Any = None
    model: Any = None
    delivery: Any = None
    receiver_thread_ids: list[Id] | None = None
    agents_states: dict[Id, Any] | None = None
    memory_citation: Citation | None = None
    fragments: list[HookFragment] | None = None


class TurnInfo(Shape, kw_only=True):
    id: Id
    root_turn_id: Id | None = None
    status: Id | None = None
    items: list[View] | None = None
    error: Any = None

    @property
    def cause(self) -> TurnError | None:
        if type(self.error) is not dict:
            return None
        code, message = self.error.get("codexErrorInfo"), self.error.get("message")
        if type(code) is dict:  # A cause with details, such as an HTTP status, is their key.
            code = next(iter(code), None)
        code, message = (text[:MAX_ERROR_CHARACTERS] if type(text) is str else None for text in (code, message))
        return TurnError(code, message)


class HookRun(Shape, kw_only=True):
    id: Id | None = None


class AnyActivity(Shape, kw_only=True):
    """Any `item/*`, `turn/*` or `hook/*` message: every field in which one can carry an id."""

    thread_id: Id | None = None
    turn_id: Id | None = None
    item_id: Id | None = None
    call_id: Id | None = None
    target_item_id: Id | None = None
    review_id: Id | None = None
    item: View | None = None
    turn: TurnInfo | None = None
    run: HookRun | None = None


class ItemLifecycle(AnyActivity, kw_only=True):
    thread_id: Id
    item: View


class TurnLifecycle(AnyActivity, kw_only=True):
    thread_id: Id
    turn: TurnInfo


class FromHarness(Shape, kw_only=True):
    thread_id: Id | None = None


class HarnessItem(FromHarness, kw_only=True):
    item: Item


class HarnessItems(FromHarness, kw_only=True):
    items: list[Item]


class ToolResult(FromHarness, kw_only=True):
    call_id: Id
    result: Any
    request_id: Count | None = None
    """From the activity event. It tells apart two requests about one call."""
    answer_id: Id | None = None
    """Comes back on `results`, so that an executor knows its own answer's outcome."""


class SessionLabels(Shape, kw_only=True):
    labels: dict[str, LabelValue]


class Erasure(FromHarness, kw_only=True):
    """With `labels`, only that owner's epochs are erased. `epochs` names those that are known to have closed."""

    labels: Labels = field(default_factory=dict)
    epochs: list[Id] = field(default_factory=list)


PARAMS: dict[str, type[Shape]] = {
    methods.RAW_ITEM: RawItem,
    methods.RAW_RESPONSE: RawResponse,
    methods.THREAD_STARTED: ThreadOpened,
    methods.THREAD_CLOSED: AboutThread,
    methods.THREAD_DELETED: AboutThread,
    methods.THREAD_REVERTED: AboutThread,
    methods.TOKEN_USAGE: TokenUsageUpdated,
    methods.SETTINGS_UPDATED: SettingsUpdated,
    methods.THREAD_NAMED: ThreadNamed,
    methods.MODEL_REROUTED: ModelRerouted,
    methods.REQUEST_RESOLVED: RequestResolved,
    methods.TURN_STARTED: TurnLifecycle,
    methods.TURN_COMPLETED: TurnLifecycle,
    methods.ITEM_STARTED: ItemLifecycle,
    methods.ITEM_COMPLETED: ItemLifecycle,
    methods.INJECT: InjectItems,
    methods.REVERT: Revert,
    methods.ROLLBACK: Rollback,
    methods.FORK: Fork,
    methods.START_TURN: StartTurn,
    methods.SAMPLE: Sample,
    methods.SERVICE_TIERS: ServiceTiers,
    methods.FOLLOWING: Following,
    methods.CAUGHT_UP: CaughtUp,
    methods.COMPACTED: Compacted,
    methods.CHUNK: RolloutChunk,
    methods.BARRIER: Barrier,
    methods.HARNESS_ITEM: HarnessItem,
    methods.SNAPSHOT: HarnessItems,
    methods.HISTORY_REPLACED: HarnessItems,
    methods.TOOL_RESULT: ToolResult,
    methods.LABELS: SessionLabels,
    methods.SESSION_CLOSED: FromHarness,
    methods.SESSION_ERASED: Erasure,
}
"""The shape of each method's params. Activity that is not listed has the shape AnyActivity."""

_ANSWER_FIELDS = frozenset({"contentItems", "success", "decision", "answers", "permissions", "action"})


def looks_like_an_answer(result: Any) -> bool:
    """Whether a result is a client's answer.

    The two sides' request ids overlap, so without a direction only its shape says whose reply this is.
    """
    return type(result) is dict and not _ANSWER_FIELDS.isdisjoint(result)
