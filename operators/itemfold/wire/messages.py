"""The parts of each input message that the rules read. Any other field is allowed."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_ID_LENGTH = 1024

Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
Count = Annotated[int, Meta(ge=0, lt=2**53)]
RpcId = Id | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Item = dict[str, Any]
"""A Responses API item. It has a `type`; its `id` and `call_id` are strings where present."""


class Shape(Struct, rename="camel", kw_only=True, gc=False):
    pass


class Telling(Shape, kw_only=True, omit_defaults=True):
    """Where in a rollout a message comes from. Whoever reads that rollout finds the same place."""

    by: Literal["backfill", "catch_up", "follower"]
    """A tap catches up with a thread's past as it opens, and is its follower from then on."""
    turn: Id = ""
    """The turn that it is in or follows. For a cut, the earliest turn taken back."""
    run: Count = 0
    """How many earlier turns of the thread had that id."""
    index: Count = 0
    """How many items there have been since that turn began."""
    response: Count = 0
    """How many of the turn's responses have ended."""
    repeat: Count = 0
    """For a response, how many of those had equal usage. For a compaction, how many the turn has had."""
    model: Id | None = None
    service_tier: Id | None = None
    typed: bool = False
    summary: bool = False
    """The item is what the model wrote for a compaction."""
    implied: bool = False
    """The rollout has no turn events, so the turn's id is made up."""
    review: Id | None = None
    """The thread is a reviewer, whom the wire knows by this turn id alone."""


class Message(Shape, kw_only=True):
    """A JSON-RPC request, notification or reply."""

    id: RpcId | None = None
    method: Id | None = None
    params: Any = None
    result: Any = None
    error: Any = None
    emitted_at_ms: Count | None = None
    rollout: Telling | None = None


class AboutThread(Shape, kw_only=True):
    thread_id: Id


class RawItem(AboutThread, kw_only=True):
    turn_id: Id
    item: Item


class TokenCounts(Shape, kw_only=True):
    input_tokens: Count | None = None
    cached_input_tokens: Count | None = None
    output_tokens: Count | None = None
    reasoning_output_tokens: Count | None = None
    total_tokens: Count | None = None
    cache_write_input_tokens: Count | None = None


class RawResponse(AboutThread, kw_only=True):
    turn_id: Id
    response_id: Id | None = None
    usage: TokenCounts | None = None


class TokenUsage(Shape, kw_only=True):
    total: TokenCounts
    last: TokenCounts


class TokenUsageUpdated(AboutThread, kw_only=True):
    turn_id: Id | None = None
    token_usage: TokenUsage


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


PARAMS: dict[str, type[Shape]] = {
    "rawResponseItem/completed": RawItem,
    "rawResponse/completed": RawResponse,
    "thread/started": ThreadOpened,
    "thread/closed": AboutThread,
    "thread/reverted": AboutThread,
    "thread/tokenUsage/updated": TokenUsageUpdated,
    "thread/settings/updated": SettingsUpdated,
    "model/rerouted": ModelRerouted,
    "serverRequest/resolved": RequestResolved,
    "turn/started": TurnLifecycle,
    "turn/completed": TurnLifecycle,
    "item/started": ItemLifecycle,
    "item/completed": ItemLifecycle,
    "thread/inject_items": InjectItems,
    "thread/revert": Revert,
    "thread/rollback": Rollback,
    "thread/fork": Fork,
    "turn/start": StartTurn,
    "rollout/following": Following,
    "rollout/caughtUp": CaughtUp,
    "rollout/compacted": Compacted,
    "harness/item": HarnessItem,
    "harness/snapshot": HarnessItems,
    "harness/historyReplaced": HarnessItems,
    "harness/toolResult": ToolResult,
    "harness/sessionClosed": FromHarness,
}
"""The shape of each method's params. Activity that is not listed has the shape AnyActivity."""
